//! Launches the weighted sum of each token's expert rows.

use expertway_jit::GpuInfo;

use crate::{
    cuda::{
        Cuda, Grid,
        kernel::{Entry, Half, Kernel},
        params::{Array, params},
    },
    error::Result,
    operand::Matrix,
};

const BLOCK_WARPS: u32 = 4;
const BLOCKS_PER_SM: u32 = 64;

params! {
    pub(crate) struct SumParams {
        rows: u64,
        row_of_slot: u64,
        topk_weights: Array,
        out: Array,
        tokens: u32,
        top_k: u32,
        row_count: u32,
        row_pieces: u32,
    }
    nests Array
}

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
            file: "layer/cuda/sum.cu",
            config: String::new(),
            function: format!("sum_slots<{element:?}>"),
        }
    }
}

/// `rows` is dense, and `row_of_slot` is the address of each slot's row in it.
///
/// # Safety
/// All must be memory of this GPU that stays valid until the stream has run the call.
pub(super) unsafe fn launch(
    cuda: &Cuda,
    rows: &Matrix,
    row_of_slot: u64,
    weights: &Matrix,
    out: &Matrix,
) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { launch_with(cuda, rows, row_of_slot, weights.cols, Some(weights), out) }
}

/// The same with optional `weights`, without which every weight is 1.
///
/// # Safety
/// As for [`launch`].
pub(crate) unsafe fn launch_with(
    cuda: &Cuda,
    rows: &Matrix,
    row_of_slot: u64,
    top_k: usize,
    weights: Option<&Matrix>,
    out: &Matrix,
) -> Result<()> {
    let params = SumParams {
        rows: rows.address as u64,
        row_of_slot,
        topk_weights: weights.map(Array::from).unwrap_or_default(),
        out: out.into(),
        tokens: out.rows as u32,
        top_k: top_k as u32,
        row_count: rows.rows as u32,
        row_pieces: out.cols as u32 / 8,
    };
    let warps = out.rows * params.row_pieces.div_ceil(32) as usize;
    let blocks = warps.div_ceil(BLOCK_WARPS as usize).min((cuda.sms * BLOCKS_PER_SM) as usize) as u32;
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(SumKernel(Half::of(out.dtype)), Grid { blocks, smem_bytes: 0 }, &params) }
}
