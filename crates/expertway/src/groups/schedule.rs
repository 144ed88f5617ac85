//! The table that tells a grouped GEMM which rows belong to which group, and the kernel that makes it from counts.

use super::counts::most_tiles;
use crate::base::{Array, Matrix, Result, Scratch};
use crate::numeric::BLOCK;
pub(crate) use crate::params::{ScheduleParams, TileTable};
use crate::runtime::{Cuda, Grid, kernel};

const ENTRY_BYTES: usize = 16;
/// A group's extent is one swizzle group of all its rows.
pub(crate) const EXTENT_BYTES: usize = ENTRY_BYTES;
const MOST_SWIZZLE_TILES: u32 = 16;

impl TileTable {
    /// Room for the table of `rows` rows in `groups` groups. A kernel has yet to fill it.
    pub fn reserve(scratch: &mut Scratch, tile_rows: u32, rows: usize, groups: usize) -> Self {
        let entries = most_tiles(rows, groups, tile_rows);
        let (swizzle_groups, tile_counters) = (scratch.take(entries * ENTRY_BYTES), scratch.take(2 * size_of::<u32>()));
        Self { swizzle_groups, tile_counters, entries: entries as u32, tile_rows, swizzle_tiles: MOST_SWIZZLE_TILES }
    }

    /// With swizzle groups so high that the `resident` tiles which run together form a square, and so read the fewest rows
    /// and weights.
    pub fn swizzled_for(self, resident: u32, tile_outputs: u32) -> Self {
        Self { swizzle_tiles: (resident * tile_outputs / self.tile_rows).isqrt().clamp(2, MOST_SWIZZLE_TILES), ..self }
    }

    /// One group, which needs no memory.
    pub fn dense(tile_rows: u32, rows: usize) -> Self {
        Self { entries: most_tiles(rows, 1, tile_rows) as u32, tile_rows, ..Self::default() }
    }

    /// The counter by which the table's first or `second` GEMM hands out its tiles. A dense one has none.
    pub(crate) fn tile_counter(&self, second: bool) -> u64 {
        if self.tile_counters == 0 { 0 } else { self.tile_counters + u64::from(second) * size_of::<u32>() as u64 }
    }
}

kernel!(ScheduleKernel for ScheduleParams => ("groups/schedule.cu", "schedule_groups", 512));

/// Fills `table` from the `counts` of `rows` rows, and the rows of `out` that no group owns.
///
/// # Safety
/// All must be memory of this GPU that stays valid until the stream has run the call.
pub(crate) unsafe fn from_counts(
    cuda: &Cuda,
    counts: &Matrix,
    rows: usize,
    table: TileTable,
    out: Option<&Matrix>,
) -> Result<()> {
    let (groups, rows, width) = (counts.cols as u32, rows as u32, out.map_or(0, |out| out.cols as u32));
    let out = out.map(Array::from).unwrap_or_default();
    let params = ScheduleParams { counts: counts.into(), out, table, extents: 0, groups, rows, width };
    // SAFETY: the caller's promise.
    unsafe { launch(cuda, rows.div_ceil(16).clamp(1, cuda.sms), &params) }
}

/// Writes each group's extent, counting tiles of 128 rows.
///
/// # Safety
/// As for [`from_counts`].
pub(crate) unsafe fn extents_from_counts(cuda: &Cuda, counts: &Matrix, rows: usize, extents: u64) -> Result<()> {
    let (table, groups, rows) = (TileTable::dense(BLOCK as u32, 0), counts.cols as u32, rows as u32);
    let params = ScheduleParams { counts: counts.into(), table, extents, groups, rows, ..Default::default() };
    // SAFETY: the caller's promise.
    unsafe { launch(cuda, 1, &params) }
}

unsafe fn launch(cuda: &Cuda, blocks: u32, params: &ScheduleParams) -> Result<()> {
    // SAFETY: the callers' promise.
    unsafe { cuda.launch(ScheduleKernel, Grid { blocks, smem_bytes: 2 * (params.groups + 1) * 4 }, params) }
}
