//! The table that tells a grouped GEMM which rows belong to which group, and the kernel that makes it from counts.

use expertway_jit::GpuInfo;

use crate::{
    cuda::{
        Cuda, Grid, Scratch,
        kernel::{Entry, Kernel},
        params::{Array, params},
    },
    error::Result,
    gemm::most_tiles,
    operand::Matrix,
};

const BAND_BYTES: usize = 16;

params! {
    pub(crate) struct BandTable {
        bands: u64,
        pub entries: u32,
        tile_rows: u32,
    }
}

impl BandTable {
    /// Room for the table of `rows` rows in `groups` groups. A kernel has yet to fill it.
    pub fn reserve(scratch: &mut Scratch, tile_rows: u32, rows: usize, groups: usize) -> Self {
        let entries = most_tiles(rows, groups, tile_rows);
        Self { bands: scratch.take(entries * BAND_BYTES), entries: entries as u32, tile_rows }
    }

    /// One group, which needs no memory.
    pub fn dense(tile_rows: u32, rows: usize) -> Self {
        Self { bands: 0, entries: most_tiles(rows, 1, tile_rows) as u32, tile_rows }
    }
}

params! {
    pub(crate) struct ScheduleParams {
        counts: Array,
        out: Array,
        table: BandTable,
        groups: u32,
        rows: u32,
        width: u32,
    }
    nests Array, BandTable
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct ScheduleKernel;

impl Kernel for ScheduleKernel {
    type Params = ScheduleParams;

    fn all(_: &GpuInfo) -> Vec<Self> {
        vec![Self]
    }

    fn threads(&self) -> u32 {
        512
    }

    fn entry(&self) -> Entry {
        Entry::plain("gemm/cuda/schedule.cu", "schedule_groups")
    }
}

/// Fills `table` from the `counts` of `rows` rows, and the rows of `out` that no group owns.
///
/// # Safety
/// All must be memory of this GPU that stays valid until the stream has run the call.
pub(crate) unsafe fn from_counts(
    cuda: &Cuda,
    counts: &Matrix,
    rows: usize,
    table: BandTable,
    out: Option<&Matrix>,
) -> Result<()> {
    let (groups, rows, width) = (counts.cols as u32, rows as u32, out.map_or(0, |out| out.cols as u32));
    let out = out.map(Array::from).unwrap_or_default();
    let params = ScheduleParams { counts: counts.into(), out, table, groups, rows, width };
    let grid = Grid { blocks: rows.div_ceil(16).clamp(1, cuda.sms), smem_bytes: 2 * (groups + 1) * 4 };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(ScheduleKernel, grid, &params) }
}
