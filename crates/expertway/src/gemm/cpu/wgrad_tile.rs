//! One tile of a wgrad.
//!
//! Each stored line of the result belongs to a column of one operand, which is staged transposed. The other operand's
//! rows make the panels, as transposed weights do, and [`many_rows`] multiplies the two.

use std::{ops::Range, slice};

use super::block::{COL_STEP, WORD_STEP};
use super::decode::{Decoder, Vector};
use super::isa::{CACHE_LINE, MAX_LANES, Simd, enter, prefetch};
use super::many_rows;
use super::many_rows::{Ahead, DEPTH, MicroKernel, Strip};
use super::tasks::Rows;
use super::tile::Buffers;
use crate::base::Matrix;

/// Part of one group's result: `out[line][col]` is the sum over `rows` of `left[row][line] * right[row][col]`.
pub(super) struct WgradTile<'a> {
    pub left: Rows<'a>,
    pub right: Rows<'a>,
    pub rows: Range<usize>,
    pub out: Matrix,
    pub lines: Range<usize>,
    pub cols: Range<usize>,
    /// Whether the sums are added to `out`, which is then FP32.
    pub adds: bool,
}

/// # Safety
/// As for `Kernel::run_wgrad`.
pub(super) unsafe fn compute<D: Decoder, P: MicroKernel<D>>(tile: &WgradTile<'_>, buffers: &mut Buffers) {
    let WgradTile { left, right, rows, out, lines, cols, adds } = tile;
    let (width, sums_stride) = (2 * D::Isa::LANES, cols.len().next_multiple_of(COL_STEP) + WORD_STEP);
    buffers.sums[..lines.len() * sums_stride].fill(0.0);
    let (staged, panel, sums) = (buffers.staged.as_mut_ptr(), buffers.panel.as_mut_ptr(), buffers.sums.as_mut_ptr());
    // SAFETY: by this function's contract. A tile fits the buffers as a tile of many rows does.
    unsafe {
        for first in rows.clone().step_by(DEPTH * D::WORD_INPUTS) {
            let rows = first..rows.end.min(first + DEPTH * D::WORD_INPUTS);
            let steps = rows.len().div_ceil(D::WORD_INPUTS * WORD_STEP);
            let (left, right) = (Slab::new(left, rows.clone(), lines), Slab::new(right, rows, cols));
            enter!(D::Isa, left.stage::<D>(steps * WORD_STEP, staged));
            for col in (0..cols.len()).step_by(width) {
                enter!(D::Isa, right.pack::<D>(col, steps * WORD_STEP, panel));
                let strip = Strip { staged, panel, steps, sums: sums.add(col), sums_stride };
                P::multiply(strip, lines.len(), Ahead::NOTHING);
            }
        }
        D::Isa::enter(
            #[inline(always)]
            || {
                for (line, sums) in lines.clone().zip(buffers.sums.chunks(sums_stride)) {
                    if *adds {
                        let totals = slice::from_raw_parts_mut(out.at::<f32>(line, cols.start), cols.len());
                        totals.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
                    } else {
                        out.write_floats(line, cols.start, &sums[..cols.len()]);
                    }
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
