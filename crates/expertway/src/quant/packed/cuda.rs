//! What GPU kernels are told of low-bit weights, and the kernel that decodes them.

use expertway_jit::{GpuInfo, params};

use super::{LowBit, Packing, Zeros, layout::SCALE_INPUTS};
use crate::{
    base::{
        error::Result,
        matrix::{Array, Matrix},
    },
    quant::weights::Weights,
    runtime::{
        cuda::{Cuda, Grid},
        kernel::{Entry, Kernel},
    },
};

params! {
    /// The default is weights that are not packed.
    pub(crate) struct PackedParams {
        scales: Array,
        zeros_offset: u64,
        positions_offset: u64,
        scale_row_bytes: u32,
        group_steps: u32,
        padded_outputs: u32,
        steps: u32,
        bits: u32,
        exponent_bits: u32,
        zeros: u32,
    }
    nests Array
}

impl From<&Weights> for PackedParams {
    fn from(weights: &Weights) -> Self {
        let Some(packing) = weights.packing else { return Self::default() };
        let (layout, Packing { scale_dtype: dtype, outputs: cols, .. }) = (packing.layout(), packing);
        let (address, row_stride) = (weights.address + layout.scales, weights.group_stride / dtype.bytes());
        let (bits, exponent_bits) = match packing.format {
            LowBit::Int4 => (4, 0),
            LowBit::Fp6E3M2 => (6, 3),
            LowBit::Fp6E2M3 => (6, 2),
            LowBit::Mxfp4 => (4, 2),
        };
        Self {
            scales: Array::from(&Matrix { address, dtype, rows: weights.groups, cols, row_stride }),
            zeros_offset: (layout.zeros - layout.scales) as u64,
            positions_offset: if packing.reordered { (layout.positions - layout.scales) as u64 } else { 0 },
            scale_row_bytes: layout.scale_row_bytes as u32,
            group_steps: (packing.group_size / SCALE_INPUTS) as u32,
            padded_outputs: layout.padded_outputs as u32,
            steps: layout.steps as u32,
            bits,
            exponent_bits,
            zeros: match packing.zeros {
                Zeros::Symmetric => 0,
                Zeros::Integer => 1,
                Zeros::Float => 2,
            },
        }
    }
}

params! {
    pub(crate) struct DequantizeParams {
        codes: u64,
        group_stride: u64,
        rows: u64,
        packed: PackedParams,
        out: Array,
        outputs: u32,
        first_input: u32,
        count: u32,
    }
    nests PackedParams
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct DequantizeKernel;

impl Kernel for DequantizeKernel {
    type Params = DequantizeParams;

    fn all(_: &GpuInfo) -> Vec<Self> {
        vec![Self]
    }

    fn threads(&self) -> u32 {
        256
    }

    fn entry(&self) -> Entry {
        Entry::plain("quant/packed/dequantize.cu", "dequantize_weights")
    }
}

/// Writes the inputs from `first_input` on to `out`, which has a row for each output of each matrix.
///
/// # Safety
/// Both must be memory of this GPU that stays valid until the stream has run the call.
pub(crate) unsafe fn dequantize(cuda: &Cuda, weights: &Weights, first_input: usize, out: &Matrix) -> Result<()> {
    let params = DequantizeParams {
        codes: weights.address as u64,
        group_stride: weights.group_stride as u64,
        rows: out.rows as u64,
        packed: weights.into(),
        out: out.into(),
        outputs: weights.outputs as u32,
        first_input: first_input as u32,
        count: out.cols as u32,
    };
    let blocks = out.rows.div_ceil(8).clamp(1, 8 * cuda.sms as usize) as u32;
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(DequantizeKernel, Grid { blocks, smem_bytes: 0 }, &params) }
}
