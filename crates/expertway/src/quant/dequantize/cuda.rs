//! The kernel that decodes low-bit weights.

use crate::base::{Matrix, Result};
use crate::params::DequantizeParams;
use crate::quant::weights::Weights;
use crate::runtime::{Cuda, Grid, kernel};

kernel!(DequantizeKernel for DequantizeParams => ("quant/dequantize/dequantize.cu", "dequantize_weights", 256));

/// Writes the inputs from `first_input` on to `out`, which has a row for each output of each matrix.
///
/// # Safety
/// Both must be memory of this GPU that stays valid until the stream has run the call.
pub(crate) unsafe fn dequantize(cuda: &Cuda, weights: &Weights, first_input: usize, out: &Matrix) -> Result<()> {
    let params = DequantizeParams {
        codes: weights.address as u64,
        group_stride: weights.group_stride as u64,
        packed: weights.into(),
        out: out.into(),
        matrices: weights.groups as u32,
        outputs: weights.outputs as u32,
        first_input: first_input as u32,
        pieces: (out.cols / 8) as u32,
    };
    let blocks = (out.rows.div_ceil(8) * out.cols / 8).div_ceil(256).clamp(1, 256 * cuda.sms as usize) as u32;
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(DequantizeKernel, Grid { blocks, smem_bytes: 0 }, &params) }
}
