//! Launches the activation's gradient.

use expertway_jit::{GpuInfo, params};

use super::operands::Operands;
use crate::{
    base::{activation::ActivationKind, error::Result, matrix::Array},
    gemm::epilogue::gate::GateParams,
    runtime::{
        cuda::{Cuda, Grid},
        kernel::{Entry, Half, Kernel},
    },
};

const BLOCK_WARPS: u32 = 4;
const BLOCKS_PER_SM: u32 = 256;

params! {
    pub(crate) struct ActivationGradientParams {
        pre_activation: u64,
        grads: u64,
        row_of_slot: u64,
        topk_weights: Array,
        pre_activation_grads: u64,
        weighted: u64,
        weight_grads: u64,
        gate: GateParams,
        curve: u32,
        interleaved: u32,
        slots: u32,
        rows: u32,
        row_pieces: u32,
    }
    nests Array, GateParams
}

/// As in the kernel.
enum Curve {
    Sigmoid,
    Erf,
    Relu2,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ActivationGradientKernel(Half);

impl Kernel for ActivationGradientKernel {
    type Params = ActivationGradientParams;

    fn all(_: &GpuInfo) -> Vec<Self> {
        Half::ALL.map(Self).into()
    }

    fn threads(&self) -> u32 {
        32 * BLOCK_WARPS
    }

    fn entry(&self) -> Entry {
        let Self(element) = self;
        Entry {
            name: format!("expertway_activation_gradient_{element:?}").to_lowercase(),
            file: "gemm/epilogue/gradient/gradient.cu",
            config: String::new(),
            function: format!("activation_gradient<{element:?}>"),
        }
    }
}

/// # Safety
/// The operands must be memory of this GPU that stays valid until the stream has run the call.
pub(super) unsafe fn run(cuda: &Cuda, operands: &Operands) -> Result<()> {
    let curve = match operands.activation.kind {
        ActivationKind::Geglu => Curve::Erf,
        ActivationKind::Relu2 => Curve::Relu2,
        _ => Curve::Sigmoid,
    };
    let params = ActivationGradientParams {
        pre_activation: operands.pre_activation.address as u64,
        grads: operands.grads.address as u64,
        row_of_slot: operands.row_of_slot.address as u64,
        topk_weights: Array::from(&operands.topk_weights),
        pre_activation_grads: operands.pre_activation_grads.address as u64,
        weighted: operands.weighted.address as u64,
        weight_grads: operands.weight_grads.address as u64,
        gate: operands.activation.into(),
        curve: curve as u32,
        interleaved: operands.interleaved.into(),
        slots: (operands.row_of_slot.rows * operands.row_of_slot.cols) as u32,
        rows: operands.pre_activation.rows as u32,
        row_pieces: operands.grads.cols as u32 / 8,
    };
    let grid = Grid { blocks: params.slots.div_ceil(BLOCK_WARPS).min(cuda.sms * BLOCKS_PER_SM), smem_bytes: 0 };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(ActivationGradientKernel(Half::of(operands.pre_activation.dtype)), grid, &params) }
}
