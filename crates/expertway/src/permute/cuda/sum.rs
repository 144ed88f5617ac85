//! Launches the weighted sum of each token's expert rows.

use expertway_jit::GpuInfo;

use crate::base::{Array, Matrix, Result};
use crate::params::SumParams;
use crate::runtime::{Cuda, Entry, Grid, Half, Kernel};

const BLOCK_WARPS: u32 = 4;
const BLOCKS_PER_SM: u32 = 64;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct SumKernel(pub Half);

impl Kernel for SumKernel {
    type Params = SumParams;

    fn all(_: &GpuInfo) -> Vec<Self> {
        Half::ALL.map(Self).into()
    }

    fn threads(&self) -> u32 {
        32 * BLOCK_WARPS
    }

    fn entry(&self) -> Entry {
        let Self(element) = self;
        Entry {
            name: format!("expertway_sum_slots_{element:?}").to_lowercase(),
            file: "permute/cuda/sum.cu",
            config: String::new(),
            function: format!("sum_slots<{element:?}>"),
        }
    }
}

/// `rows` is dense, and `row_of_slot` has each slot's row of it. Without `weights`, every weight is 1; `scale` multiplies each. It `starts_early`
/// if the previous kernel writes only `rows`, and has waited for those before it.
///
/// # Safety
/// All must be memory of this GPU that stays valid until the stream has run the call.
pub(crate) unsafe fn launch(
    cuda: &Cuda,
    rows: &Matrix,
    row_of_slot: &Matrix,
    (weights, scale): (Option<&Matrix>, f32),
    out: &Matrix,
    starts_early: bool,
) -> Result<()> {
    let params = SumParams {
        rows: rows.address as u64,
        row_of_slot: row_of_slot.address as u64,
        topk_weights: weights.map(Array::from).unwrap_or_default(),
        out: out.into(),
        scale,
        tokens: out.rows as u32,
        top_k: row_of_slot.cols as u32,
        row_count: rows.rows as u32,
        row_pieces: out.cols as u32 / 8,
        starts_early: starts_early.into(),
    };
    let warps = out.rows * params.row_pieces.div_ceil(32) as usize;
    let blocks = warps.div_ceil(BLOCK_WARPS as usize).min((cuda.sms * BLOCKS_PER_SM) as usize) as u32;
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(SumKernel(Half::of(out.dtype)), Grid { blocks, smem_bytes: 0 }, &params) }
}
