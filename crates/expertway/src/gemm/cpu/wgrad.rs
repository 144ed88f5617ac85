//! The grouped weight gradient (wgrad): a GEMM whose sums run over a group's rows.

use std::{cmp::Reverse, ops::Range};

use super::block::COL_STEP;
use super::isa::MAX_LANES;
use super::select;
use super::tasks::{PARALLEL_MULTIPLIES, Rows, TASKS_PER_THREAD, even_part, group_rows, read_gather};
use super::tile::{MANY_ROWS_OUTPUTS, TILE_ROWS};
use super::wgrad_tile::WgradTile;
use crate::base::{Matrix, Result};
use crate::gemm::desc::WgradDesc;
use crate::runtime::Team;

/// Tiles start on a multiple of this many lines: a multiple of every row step and vector.
const LINE_STEP: usize = 96;
const _: () = assert!(TILE_ROWS.is_multiple_of(LINE_STEP) && LINE_STEP.is_multiple_of(MAX_LANES));

/// # Safety
/// The operands must be host memory that is valid for the call.
pub(crate) unsafe fn run(desc: &WgradDesc) -> Result<()> {
    let &WgradDesc { b, a, gather, counts, out, adds, .. } = desc;
    // SAFETY: by this function's contract.
    let counts = unsafe { group_rows(counts, b.rows) }?;
    let used_rows: usize = counts.iter().sum();
    // SAFETY: likewise, and the gather has an index for each row.
    let gather = unsafe { read_gather(&gather, used_rows, a.rows) }?;
    let (b, a) = (Rows { matrix: b, gather: None }, Rows { matrix: a, gather });
    let (left, right, lines, cols) =
        if out.transposed { (b, a, out.inputs, out.outputs) } else { (a, b, out.outputs, out.inputs) };

    let ranges = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end));
    let mut groups: Vec<(usize, Range<usize>)> = ranges.enumerate().collect();
    groups.sort_by_key(|(_, rows)| Reverse(rows.len()));

    let kernel = select::kernel(b.matrix.dtype, None)?;
    let team = Team::new((used_rows + groups.len()).saturating_mul(lines * cols) >= PARALLEL_MULTIPLIES);
    let tile_lines = even_part(lines, TILE_ROWS, LINE_STEP);
    let row_tiles = lines.div_ceil(tile_lines);
    let balanced = (cols / (TASKS_PER_THREAD * team.size()).div_ceil(groups.len() * row_tiles)).max(1);
    let tile_cols = even_part(cols, MANY_ROWS_OUTPUTS.min(balanced.next_multiple_of(COL_STEP)), COL_STEP);
    let tiles = row_tiles * cols.div_ceil(tile_cols);
    let run = |task: usize| {
        let ((group, rows), tile) = (groups[task / tiles].clone(), task % tiles);
        let (line, col) = (tile % row_tiles * tile_lines, tile / row_tiles * tile_cols);
        let address = out.address + group * out.group_stride * out.dtype.bytes();
        let out = Matrix { address, dtype: out.dtype, rows: lines, cols, row_stride: out.stride };
        let (lines, cols) = (line..lines.min(line + tile_lines), col..cols.min(col + tile_cols));
        // SAFETY: the tile lies within the operands and the kernel's limits, and is this task's alone.
        unsafe { kernel.run_wgrad(&WgradTile { left, right, rows, out, lines, cols, adds }) }
    };
    team.run(&[(groups.len() * tiles, &run)]);
    Ok(())
}
