//! The kernel for dense GEMMs that are too small to give every SM a tile of the other kernels.

use crate::base::{Array, Matrix, Result};
use crate::gemm::desc::{GemmDesc, Invariance};
use crate::params::NarrowParams;
use crate::quant::format::WeightFormat;
use crate::runtime::{Cuda, Grid, Half, half_kernel};

/// A block's tile, as in `narrow.cu`.
const TILE: [usize; 2] = [16, 8];
/// Every block reads its rows and its weights from L2, so with more blocks than this for each SM, larger tiles win.
const SM_BLOCKS: usize = 4;

half_kernel!(NarrowKernel for NarrowParams => ("gemm/cuda/narrow.cu", "narrow_gemm", 512), least_blocks: 1);

impl NarrowKernel {
    fn blocks(rows: usize, outputs: usize) -> usize {
        rows.div_ceil(TILE[0]) * outputs.div_ceil(TILE[1])
    }

    /// The kernel, if it is the best for `rows` rows. Its blocks would not keep to a budget of SMs.
    pub fn choose(cuda: &Cuda, desc: &GemmDesc, rows: usize) -> Option<Self> {
        let GemmDesc { weights, epilogue, .. } = desc;
        let is_dense = desc.counts.is_none() && desc.gather.is_none() && weights.groups == 1;
        let is_plain = matches!(weights.format, WeightFormat::Plain) && !weights.transposed;
        let can_run = is_dense && is_plain && epilogue.activation.is_none() && desc.invariance == Invariance::None;
        let is_narrow = weights.outputs <= TILE[1] * cuda.sms as usize
            && Self::blocks(rows, weights.outputs) <= SM_BLOCKS * cuda.sms as usize;
        (can_run && is_narrow && cuda.sms == cuda.info().sms).then(|| Self(Half::of(weights.dtype)))
    }

    /// # Safety
    /// The operands must be memory of this GPU that stays valid until the stream has run the call.
    pub unsafe fn launch(self, cuda: &Cuda, desc: &GemmDesc, out: &Matrix) -> Result<()> {
        let GemmDesc { x, weights, epilogue, .. } = desc;
        let params = NarrowParams {
            x: x.into(),
            weights: Array::from(&Matrix { address: weights.address, row_stride: weights.stride, ..*x }),
            bias: epilogue.bias.as_ref().map(Array::from).unwrap_or_default(),
            out: out.into(),
            rows: out.rows as u32,
            n: weights.outputs as u32,
            k: weights.inputs as u32,
        };
        let blocks = Self::blocks(out.rows, weights.outputs) as u32;
        // SAFETY: the caller's promise.
        unsafe { cuda.launch(self, Grid { blocks, smem_bytes: 0 }, &params) }
    }
}
