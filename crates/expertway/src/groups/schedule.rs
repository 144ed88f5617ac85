//! The table that tells a grouped GEMM which rows belong to which group, and the kernel that makes it from counts.

use std::ops::RangeInclusive;

use super::counts::most_tiles;
use crate::base::{Array, Matrix, Result, Scratch};
use crate::numeric::BLOCK;
use crate::params::RangedTable;
pub(crate) use crate::params::{ScheduleParams, TileTable, UsedRows};
use crate::runtime::{Cuda, Grid, kernel};

const ENTRY_BYTES: usize = 16;
/// A group's extent is one swizzle group of all its rows.
pub(crate) const EXTENT_BYTES: usize = ENTRY_BYTES;
const MOST_SWIZZLE_TILES: u32 = 16;

impl TileTable {
    /// Room for the table of `rows` rows in `groups` groups. A kernel has yet to fill it.
    pub fn reserve(scratch: &mut Scratch, tile_rows: u32, rows: usize, groups: usize) -> Self {
        let entries = most_tiles(rows, groups, tile_rows);
        let swizzle_groups = scratch.take(entries * ENTRY_BYTES);
        let counters = scratch.take((2 + entries) * size_of::<u32>());
        Self { swizzle_groups, counters, entries: entries as u32, tile_rows, swizzle_tiles: MOST_SWIZZLE_TILES }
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
        if self.counters == 0 { 0 } else { self.counters + u64::from(second) * size_of::<u32>() as u64 }
    }

    /// The counters by which a GEMM tells the next what it has finished. There is one for each entry.
    pub(crate) fn finished_tiles(&self) -> u64 {
        self.counters + 2 * size_of::<u32>() as u64
    }
}

kernel!(ScheduleKernel for ScheduleParams => ("groups/schedule.cu", "schedule_groups", 512));

impl ScheduleParams {
    /// For the `counts` of `rows` rows, with no table yet. The rows of `out` that no group owns are filled.
    pub fn new(counts: &Matrix, rows: usize, out: Option<&Matrix>) -> Self {
        let (groups, rows, width) = (counts.cols as u32, rows as u32, out.map_or(0, |out| out.cols as u32));
        Self {
            counts: counts.into(),
            out: out.map(Array::from).unwrap_or_default(),
            groups,
            rows,
            width,
            ..Self::default()
        }
    }

    /// Adds a table, which stays empty unless the number of rows in use is among `rows`.
    pub fn add(&mut self, table: TileTable, rows: RangeInclusive<usize>) {
        let (least_rows, most_rows) = (*rows.start() as u32, *rows.end() as u32);
        self.tables[self.table_count as usize] = RangedTable { table, least_rows, most_rows };
        self.table_count += 1;
    }

    /// # Safety
    /// All must be memory of this GPU that stays valid until the stream has run the call.
    pub unsafe fn launch(&self, cuda: &Cuda) -> Result<()> {
        let blocks = if self.extents == 0 { self.rows.div_ceil(16).clamp(1, cuda.sms) } else { 1 };
        // SAFETY: the caller's promise.
        unsafe { cuda.launch(ScheduleKernel, Grid { blocks, smem_bytes: 3 * (self.groups + 1) * 4 }, self) }
    }
}

/// Fills `table` from the `counts` of `rows` rows, and the rows of `out` that no group owns.
///
/// # Safety
/// As for [`ScheduleParams::launch`].
pub(crate) unsafe fn from_counts(
    cuda: &Cuda,
    counts: &Matrix,
    rows: usize,
    table: TileTable,
    out: Option<&Matrix>,
) -> Result<()> {
    let mut params = ScheduleParams::new(counts, rows, out);
    params.add(table, 0..=rows);
    // SAFETY: the caller's promise.
    unsafe { params.launch(cuda) }
}

/// Writes each group's extent, counting tiles of 128 rows.
///
/// # Safety
/// As for [`ScheduleParams::launch`].
pub(crate) unsafe fn extents_from_counts(cuda: &Cuda, counts: &Matrix, rows: usize, extents: u64) -> Result<()> {
    let mut params = ScheduleParams { extents, ..ScheduleParams::new(counts, rows, None) };
    params.add(TileTable::dense(BLOCK as u32, 0), 0..=rows);
    // SAFETY: the caller's promise.
    unsafe { params.launch(cuda) }
}
