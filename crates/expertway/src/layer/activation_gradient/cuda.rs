//! Launches the activation's gradient.

use expertway_jit::GpuInfo;

use super::operands::Operands;
use crate::base::{Array, Result};
use crate::params::ActivationGradientParams;
use crate::runtime::{Cuda, Entry, Grid, Half, Kernel};

const BLOCK_WARPS: u32 = 4;
const BLOCKS_PER_SM: u32 = 256;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ActivationGradientKernel {
    element: Half,
    /// Whether it has code for the common nonlinearities, or for all others.
    is_common: bool,
}

impl Kernel for ActivationGradientKernel {
    type Params = ActivationGradientParams;

    fn all(_: &GpuInfo) -> Vec<Self> {
        Half::ALL.into_iter().flat_map(|element| [true, false].map(|is_common| Self { element, is_common })).collect()
    }

    fn threads(&self) -> u32 {
        32 * BLOCK_WARPS
    }

    /// Left free, the compiler takes so many registers that only three fit.
    fn least_blocks(&self) -> u32 {
        4
    }

    fn entry(&self) -> Entry {
        let Self { element, is_common } = *self;
        let (nonlinearities, suffix) = if is_common { ("Common", "") } else { ("Others", "_other") };
        Entry {
            name: format!("expertway_activation_gradient_{element:?}{suffix}").to_lowercase(),
            file: "layer/activation_gradient/gradient.cu",
            config: String::new(),
            function: format!("activation_gradient<{element:?}, Nonlinearities::k{nonlinearities}>"),
        }
    }
}

/// # Safety
/// The operands must be memory of this GPU that stays valid until the stream has run the call.
pub(super) unsafe fn run(cuda: &Cuda, operands: &Operands) -> Result<()> {
    let params = ActivationGradientParams {
        pre_activation: operands.pre_activation.address as u64,
        grads: operands.grads.address as u64,
        row_of_slot: operands.row_of_slot.address as u64,
        topk_weights: Array::from(&operands.topk_weights),
        pre_activation_grads: operands.pre_activation_grads.address as u64,
        weighted: operands.weighted.address as u64,
        topk_weight_grads: operands.topk_weight_grads.address as u64,
        activation: operands.activation.into(),
        gated: operands.activation.is_gated().into(),
        interleaved: operands.interleaved.into(),
        slots: (operands.row_of_slot.rows * operands.row_of_slot.cols) as u32,
        rows: operands.pre_activation.rows as u32,
        row_pieces: operands.grads.cols as u32 / 8,
    };
    let grid = Grid { blocks: params.slots.div_ceil(BLOCK_WARPS).min(cuda.sms * BLOCKS_PER_SM), smem_bytes: 0 };
    let (element, is_common) = (Half::of(operands.pre_activation.dtype), operands.activation.is_common());
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(ActivationGradientKernel { element, is_common }, grid, &params) }
}
