//! The grouped weight gradient: a product whose sums run over a group's rows.
//!
//! Each stored line of the result belongs to a column of one operand, which is staged transposed. The other operand's
//! rows make the panels, as transposed weights do, and [`many_rows`] multiplies the two.

use std::{cmp::Reverse, ops::Range};

use super::{
    CACHE_LINE, COL_STEP, PARALLEL_MULTIPLIES, Rows, TASKS_PER_THREAD,
    decode::{Decoder, Vector},
    even_part, group_rows,
    isa::{self, MAX_LANES, Simd, prefetch},
    many_rows::{self, Ahead, DEPTH, PanelProduct, Strip},
    read_gather,
    tile::{Buffers, MANY_ROWS_OUTPUTS, TILE_ROWS, WORD_STEP},
};
use crate::{
    base::{error::Result, matrix::Matrix},
    gemm::Gradient,
    runtime::threads::Team,
};

/// Tiles start on a multiple of this many lines: a multiple of every row step and vector.
const LINE_STEP: usize = 96;
const _: () = assert!(TILE_ROWS.is_multiple_of(LINE_STEP) && LINE_STEP.is_multiple_of(MAX_LANES));

/// Part of one group's result: `out[line][col]` is the sum over `rows` of `left[row][line] * right[row][col]`.
pub(super) struct Patch<'a> {
    left: Rows<'a>,
    right: Rows<'a>,
    rows: Range<usize>,
    out: Matrix,
    lines: Range<usize>,
    cols: Range<usize>,
}

/// # Safety
/// The operands must be host memory that is valid for the call.
pub(in crate::gemm) unsafe fn run_gradient(gradient: &Gradient) -> Result<()> {
    let &Gradient { sorted, other, gather, counts, out, .. } = gradient;
    // SAFETY: by this function's contract.
    let counts = unsafe { group_rows(counts, sorted.rows) }?;
    let used_rows: usize = counts.iter().sum();
    // SAFETY: likewise, and the gather has an index for each row.
    let gather = unsafe { read_gather(&gather, used_rows, other.rows) }?;
    let (sorted, other) = (Rows { matrix: sorted, gather: None }, Rows { matrix: other, gather });
    let (left, right, lines, cols) = if out.transposed {
        (sorted, other, out.inputs, out.outputs)
    } else {
        (other, sorted, out.outputs, out.inputs)
    };

    let ranges = counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count)..*end));
    let mut groups: Vec<(usize, Range<usize>)> = ranges.enumerate().collect();
    groups.sort_by_key(|(_, rows)| Reverse(rows.len()));

    let kernel = isa::kernel(out.dtype, None)?;
    let team = Team::new((used_rows + groups.len()).saturating_mul(lines * cols) >= PARALLEL_MULTIPLIES);
    let tile_lines = even_part(lines, TILE_ROWS, LINE_STEP);
    let bands = lines.div_ceil(tile_lines);
    let balanced = (cols / (TASKS_PER_THREAD * team.size()).div_ceil(groups.len() * bands)).max(1);
    let tile_cols = even_part(cols, MANY_ROWS_OUTPUTS.min(balanced.next_multiple_of(COL_STEP)), COL_STEP);
    let tiles = bands * cols.div_ceil(tile_cols);
    let run = |task: usize| {
        let ((group, rows), tile) = (groups[task / tiles].clone(), task % tiles);
        let (line, col) = (tile % bands * tile_lines, tile / bands * tile_cols);
        let address = out.address + group * out.group_stride * out.dtype.bytes();
        let out = Matrix { address, dtype: out.dtype, rows: lines, cols, row_stride: out.stride };
        let (lines, cols) = (line..lines.min(line + tile_lines), col..cols.min(col + tile_cols));
        // SAFETY: the patch lies within the operands and the kernel's limits, and is this task's alone.
        unsafe { kernel.run_patch(&Patch { left, right, rows, out, lines, cols }) }
    };
    team.run(&[(groups.len() * tiles, &run)]);
    Ok(())
}

/// # Safety
/// As for [`Kernel::run_patch`](super::tile::Kernel::run_patch).
pub(super) unsafe fn compute<D: Decoder, P: PanelProduct<D>>(patch: &Patch<'_>, buffers: &mut Buffers) {
    let Patch { left, right, rows, out, lines, cols } = patch;
    let (width, sums_stride) = (2 * D::Isa::LANES, cols.len().next_multiple_of(COL_STEP) + WORD_STEP);
    buffers.sums[..lines.len() * sums_stride].fill(0.0);
    let (staged, panel, sums) = (buffers.staged.as_mut_ptr(), buffers.panel.as_mut_ptr(), buffers.sums.as_mut_ptr());
    // SAFETY: by this function's contract. A patch fits the buffers as a tile of many rows does.
    unsafe {
        for first in rows.clone().step_by(DEPTH * D::WORD_INPUTS) {
            let rows = first..rows.end.min(first + DEPTH * D::WORD_INPUTS);
            let steps = rows.len().div_ceil(D::WORD_INPUTS * WORD_STEP);
            let (left, right) = (Slab::new(left, rows.clone(), lines), Slab::new(right, rows, cols));
            D::Isa::enter(
                #[inline(always)]
                || left.stage::<D>(steps * WORD_STEP, staged),
            );
            for col in (0..cols.len()).step_by(width) {
                D::Isa::enter(
                    #[inline(always)]
                    || right.pack::<D>(col, steps * WORD_STEP, panel),
                );
                let strip = Strip { staged, panel, steps, sums: sums.add(col), sums_stride };
                P::multiply(strip, lines.len(), Ahead::NOTHING);
            }
        }
        D::Isa::enter(
            #[inline(always)]
            || {
                for (line, sums) in lines.clone().zip(buffers.sums.chunks(sums_stride)) {
                    out.write_floats(line, cols.start, &sums[..cols.len()]);
                }
            },
        );
    }
}

/// Some columns of up to [`DEPTH`] words' worth of an operand's rows.
///
/// The unsafe functions need the decoder's instruction set, those elements to be readable, and room for what they write.
struct Slab {
    starts: [*const u8; 2 * DEPTH],
    rows: usize,
    cols: usize,
}

impl Slab {
    fn new(operand: &Rows<'_>, rows: Range<usize>, cols: &Range<usize>) -> Self {
        let mut slab = Self { starts: [std::ptr::null(); 2 * DEPTH], rows: rows.len(), cols: cols.len() };
        for (start, row) in slab.starts.iter_mut().zip(rows) {
            *start = operand.matrix.at(operand.source(row), cols.start);
        }
        slab
    }

    /// Word `word` of each column from `col` on, with zeros past the last row or column.
    #[inline(always)]
    unsafe fn words<D: Decoder>(&self, word: usize, col: usize) -> Vector<D> {
        static ZEROS: [u32; MAX_LANES] = [0; MAX_LANES];
        let row = word * D::WORD_INPUTS;
        // SAFETY: see the type.
        unsafe {
            if row >= self.rows || col >= self.cols {
                return D::Isa::splat(0.0);
            }
            let [first, last] = [row, row + D::WORD_INPUTS - 1].map(
                #[inline(always)]
                |row| if row < self.rows { self.starts[row].add(D::bytes(col)) } else { ZEROS.as_ptr().cast() },
            );
            prefetch(first.wrapping_add(CACHE_LINE));
            if D::WORD_INPUTS > 1 {
                prefetch(last.wrapping_add(CACHE_LINE));
            }
            D::interleave(first, last, self.cols - col)
        }
    }

    /// Stages each column as a row `words` deep.
    #[inline(always)]
    unsafe fn stage<D: Decoder>(&self, words: usize, staged: *mut f32) {
        let lanes = D::Isa::LANES;
        for word in (0..words).step_by(lanes) {
            for col in (0..self.cols).step_by(lanes) {
                // SAFETY: see the type.
                unsafe {
                    let mut square = [D::Isa::splat(0.0); MAX_LANES];
                    for (index, vector) in square[..lanes].iter_mut().enumerate() {
                        *vector = self.words::<D>(word + index, col);
                    }
                    let at = staged.add(col * many_rows::ROW_STRIDE + word);
                    D::Isa::store_transposed(&square, at, many_rows::ROW_STRIDE);
                }
            }
        }
    }

    /// Fills a panel `words` deep with the columns from `col` on.
    #[inline(always)]
    unsafe fn pack<D: Decoder>(&self, col: usize, words: usize, panel: *mut f32) {
        let lanes = D::Isa::LANES;
        for word in 0..words {
            for half in [0, lanes] {
                // SAFETY: see the type.
                unsafe { D::Isa::store(panel.add(word * 2 * lanes + half), self.words::<D>(word, col + half)) };
            }
        }
    }
}
