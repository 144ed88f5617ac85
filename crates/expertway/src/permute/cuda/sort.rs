//! Launches the sort of the slots by expert.

use crate::base::{Matrix, Result, Scratch};
use crate::groups::TileTable;
use crate::params::{ExpertMap, SortParams};
use crate::runtime::{Cuda, Grid, kernel};

const BLOCK_WARPS: u32 = 16;
/// Up to this many slots, it is quicker for each block to count them all than to wait for a second launch.
const MOST_RECOUNTED_SLOTS: u32 = 8192;
/// Every block reads the counts of all the others.
const MOST_BLOCKS: u32 = 64;
/// Each ranking warp keeps a counter for every expert in shared memory.
const MOST_COUNTERS: u32 = 8192;

kernel!(CountKernel for SortParams => ("permute/cuda/sort.cu", "count_slots", 32 * BLOCK_WARPS));
kernel!(SortKernel for SortParams => ("permute/cuda/sort.cu", "sort_slots", 32 * BLOCK_WARPS));

impl From<Option<Matrix>> for ExpertMap {
    fn from(map: Option<Matrix>) -> Self {
        map.map_or_else(Self::default, |map| Self { local_ids: (&map).into(), size: map.cols as u32 })
    }
}

/// A sort that has its memory.
pub(crate) struct Sort {
    pub params: SortParams,
    blocks: u32,
}

impl Sort {
    /// A sort of at most `rows` used slots, which also fills `table`. Its outputs lie in `scratch`.
    pub fn lay_out(
        cuda: &Cuda,
        ids: &Matrix,
        experts: usize,
        rows: usize,
        table: TileTable,
        scratch: &mut Scratch,
    ) -> Self {
        let Self { params, blocks } = Self::without_outputs(cuda, ids, experts, rows, scratch);
        let (token_of_row, row_of_slot) = (scratch.take(rows * 4), scratch.take(ids.rows * ids.cols * 4));
        Self { params: SortParams { table, token_of_row, row_of_slot, ..params }, blocks }
    }

    /// A sort with no tile table, into the caller's counts, token of each row and row of each slot.
    pub fn alone(cuda: &Cuda, ids: &Matrix, outputs: [&Matrix; 3], scratch: &mut Scratch) -> Self {
        let Self { params, blocks } = Self::without_outputs(cuda, ids, outputs[0].cols, outputs[1].cols, scratch);
        let [counts, token_of_row, row_of_slot] = outputs.map(|output| output.address as u64);
        Self { params: SortParams { counts, token_of_row, row_of_slot, ..params }, blocks }
    }

    fn without_outputs(cuda: &Cuda, ids: &Matrix, experts: usize, rows: usize, scratch: &mut Scratch) -> Self {
        let (slots, experts) = ((ids.rows * ids.cols) as u32, experts as u32);
        let blocks = slots.div_ceil(32 * BLOCK_WARPS).clamp(1, MOST_BLOCKS).min(cuda.sms);
        let ranking_warps = slots.div_ceil(32).clamp(1, BLOCK_WARPS).min(MOST_COUNTERS / experts.max(1));
        let params = SortParams {
            ids: ids.into(),
            table: TileTable::dense(1, 0),
            block_counts: if slots > MOST_RECOUNTED_SLOTS { scratch.take((blocks * experts) as usize * 4) } else { 0 },
            rows: rows as u32,
            slots,
            top_k: ids.cols as u32,
            experts,
            ranking_warps,
            warp_slots: slots.div_ceil(blocks * ranking_warps).next_multiple_of(32),
            ..SortParams::default()
        };
        Self { params, blocks }
    }

    /// # Safety
    /// The ids and the scratch must be memory of this GPU that stays valid until the stream has run the call.
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        let Self { params, blocks } = *self;
        let array_bytes = (params.experts + 1) * 4;
        // SAFETY: the caller's promise.
        unsafe {
            if params.block_counts != 0 {
                cuda.launch(CountKernel, Grid { blocks, smem_bytes: array_bytes }, &params)?;
            }
            cuda.launch(SortKernel, Grid { blocks, smem_bytes: (3 + params.ranking_warps) * array_bytes }, &params)
        }
    }
}
