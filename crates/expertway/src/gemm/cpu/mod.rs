//! The grouped GEMM on the CPU.
//!
//! A [`Gemm`] cuts its output into tiles, each a task for one thread. [`tile`] computes one, generic over an
//! instruction set ([`isa`]) and a weight format ([`decode`]), with the loops of [`few_rows`] or [`many_rows`].
//! [`wgrad`] finds weight gradients with the same loops. [`low_bit`] has those for packed weights.
//!
//! The order in which a sum is added depends on the shapes and the counts alone, never on how columns are cut into
//! tiles. So the tiles may follow the number of threads, and the bits do not.

#[cfg(target_arch = "x86_64")]
mod amx;
mod block;
mod decode;
mod few_rows;
mod isa;
mod kernel;
mod low_bit;
mod many_rows;
mod select;
mod tasks;
mod tile;
pub(crate) mod wgrad;
mod wgrad_tile;

use std::{cmp::Reverse, ops::Range};

use self::block::COL_STEP;
use self::kernel::Kernel;
pub use self::select::cpu_isa;
pub(crate) use self::tasks::Rows;
use self::tasks::{PARALLEL_MULTIPLIES, TASKS_PER_THREAD, even_part, group_rows, read_gather};
use self::tile::{TILE_ROWS, Tile};
use super::desc::{Gating, GemmDesc, Invariance, Projection};
use crate::base::{Matrix, Result};
use crate::runtime::Team;

/// The threads for putting `rows` through `projection`.
pub(crate) fn team_for(projection: &Projection, rows: usize) -> Team {
    let weights = &projection.weights;
    Team::new(rows.saturating_mul(weights.outputs).saturating_mul(weights.inputs) >= PARALLEL_MULTIPLIES)
}

/// A grouped GEMM, cut into tasks.
pub(crate) struct Gemm<'a> {
    x: Rows<'a>,
    projection: &'a Projection,
    out: Matrix,
    kernel: Kernel,
    /// A group and up to [`TILE_ROWS`] of its rows, longest first.
    row_tiles: Vec<(usize, Range<usize>)>,
    tile_cols: usize,
    /// For each group that has rows, the order in which its weights store the inputs, if it is not their own.
    orders: Vec<Vec<u32>>,
}

impl<'a> Gemm<'a> {
    /// `counts` gives each group's rows. A `batch_invariant` row gets the same bits whatever they are.
    ///
    /// # Safety
    /// The weights must be valid host memory, with a group for each count.
    pub unsafe fn new(
        x: Rows<'a>,
        projection: &'a Projection,
        counts: &[usize],
        out: Matrix,
        team: Team,
        batch_invariant: bool,
    ) -> Result<Self> {
        let weights = &projection.weights;
        let kernel = select::kernel(weights.packing().map_or(weights.dtype, |_| x.matrix.dtype), weights.packing())?
            .batch_invariant(batch_invariant);
        let mut orders = Vec::new();
        let (mut row_tiles, mut start) = (Vec::new(), 0);
        for (group, &count) in counts.iter().enumerate().filter(|&(_, &count)| count > 0) {
            let (end, rows) = (start + count, even_part(count, TILE_ROWS, kernel.row_step));
            row_tiles.extend((start..end).step_by(rows).map(|first| (group, first..end.min(first + rows))));
            start = end;
            if let Some(packing) = weights.packing().filter(|packing| packing.reordered) {
                orders.resize(group, Vec::new());
                // SAFETY: by this function's contract.
                orders.push(packing.input_order(unsafe { weights.packed_bytes(&packing, group) })?);
            }
        }
        row_tiles.sort_by_key(|(_, rows)| Reverse(rows.len()));

        let most_rows = row_tiles.first().map_or(0, |(_, rows)| rows.len());
        let widest = kernel.tile_outputs(most_rows) / if projection.gating() == Gating::None { 1 } else { 2 };
        let col_tiles = (TASKS_PER_THREAD * team.size()).div_ceil(row_tiles.len().max(1));
        let balanced = (out.cols / col_tiles).max(1).next_multiple_of(COL_STEP);
        let tile_cols = even_part(out.cols, widest.min(balanced), COL_STEP);
        Ok(Self { x, projection, out, kernel, row_tiles, tile_cols, orders })
    }

    pub fn tasks(&self) -> usize {
        self.row_tiles.len() * self.out.cols.div_ceil(self.tile_cols)
    }

    /// # Safety
    /// The operands must be valid host memory of matching shapes, with the rows that the counts and the gather name.
    /// No task may run twice at once.
    pub unsafe fn run(&self, task: usize) {
        let Self { x, projection, out, kernel, row_tiles, tile_cols, orders } = self;
        let col_tiles = out.cols.div_ceil(*tile_cols);
        let ((group, rows), col) = (row_tiles[task / col_tiles].clone(), task % col_tiles * tile_cols);
        let (cols, order) = (col..out.cols.min(col + tile_cols), orders.get(group).map_or(&[][..], Vec::as_slice));
        let few = kernel.are_few(rows.len());
        // SAFETY: the tile lies within the operands and the kernel's limits, and is this task's alone.
        unsafe { kernel.run(&Tile { x, projection, out, group, order, rows, cols, few }) }
    }
}

/// # Safety
/// The operands must be host memory that is valid for the call.
pub(super) unsafe fn run(desc: &GemmDesc, out: &Matrix) -> Result<()> {
    let (GemmDesc { x, counts, gather, .. }, projection) = (desc, &desc.projection());
    // SAFETY: by this function's contract.
    let counts = unsafe { group_rows(*counts, out.rows) }?;
    let used_rows = counts.iter().sum();
    // SAFETY: likewise, and the gather has an index for each row.
    let x = Rows { matrix: *x, gather: unsafe { read_gather(gather, used_rows, x.rows) }? };
    let team = team_for(projection, used_rows);
    // Counts leave spare rows out. Without them, those too would decide which loops run.
    let batch_invariant =
        desc.invariance >= if desc.counts.is_some() { Invariance::Batch } else { Invariance::SpareRows };
    // SAFETY: the weights are valid, and the counts are theirs.
    let gemm = unsafe { Gemm::new(x, projection, &counts, *out, team, batch_invariant) }?;
    // SAFETY: the counts fit the rows, and the team gives each task to one thread.
    team.run(&[(gemm.tasks(), &|task| unsafe { gemm.run(task) })]);
    for row in used_rows..if gather.is_some() { used_rows } else { out.rows } {
        // SAFETY: the row is in range, and zero has no bit set in any float type.
        unsafe { out.at::<u8>(row, 0).write_bytes(0, out.cols * out.dtype.bytes()) };
    }
    Ok(())
}
