//! The inner loops of low-bit weights.
//!
//! Few rows multiply the codes' values in registers, and scale each group's sum. Many rows multiply a panel of weights,
//! as they do in every other format.

use std::ops::Range;

use super::column::{Column, FromCodes, HALF_EIGHTHS, KBlock, Packed, SEATS, Terms};
use crate::gemm::cpu::block::{Block, WORD_STEP};
use crate::gemm::cpu::decode::{Vector, Widened};
use crate::gemm::cpu::few_rows::ROW_STRIDE;
use crate::gemm::cpu::isa::Simd;
use crate::gemm::cpu::many_rows::{Ahead, MicroKernel, Strip};
use crate::quant::codec::Zeros;
use crate::quant::packed::layout::{MIN_GROUP_SIZE, PACKED_K, STRIP_OUTPUTS};

/// The most groups that a block of few rows can touch.
pub(super) const BLOCK_GROUPS: usize = 2 * ROW_STRIDE / MIN_GROUP_SIZE;

/// The groups that a block touches, each with its halves of k-blocks, which are counted from the block's first.
#[derive(Clone)]
struct Groups {
    group: usize,
    halves: Range<usize>,
    group_halves: usize,
    block_halves: usize,
}

impl Groups {
    fn new(matrix: &Packed, block: &Block) -> Self {
        let size = matrix.packing.group_size.max(MIN_GROUP_SIZE);
        Self {
            group: block.first_input / size,
            halves: 0..(size - block.first_input % size) / MIN_GROUP_SIZE,
            group_halves: size / MIN_GROUP_SIZE,
            block_halves: block.inputs.div_ceil(MIN_GROUP_SIZE),
        }
    }
}

impl Iterator for Groups {
    type Item = (usize, Range<usize>);

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let (group, Range { start, end }) = (self.group, self.halves.clone());
        (self.group, self.halves) = (group + 1, end..end + self.group_halves);
        (start < self.block_halves).then_some((group, start..end.min(self.block_halves)))
    }
}

/// Readies few staged rows: adds up each group's inputs for its zero to multiply, and undoes the codes' gain.
///
/// # Safety
/// See [`Block`]. `totals` must hold [`BLOCK_GROUPS`] for each row.
#[inline(always)]
pub(super) unsafe fn prepare_few<D: FromCodes>(matrix: &Packed, block: &Block, totals: *mut f32) {
    let (lanes, half_vectors) = (D::Isa::LANES, MIN_GROUP_SIZE / D::VECTOR_INPUTS);
    for row in 0..block.rows {
        // SAFETY: by this function's contract.
        unsafe {
            let staged = block.staged.add(row * ROW_STRIDE).cast_mut();
            if matrix.packing.zeros != Zeros::Symmetric {
                for (index, (_, halves)) in Groups::new(matrix, block).enumerate() {
                    let mut total = D::Isa::splat(0.0);
                    for vector in halves.start * half_vectors..halves.end * half_vectors {
                        total =
                            D::multiply_add(D::Isa::load(staged.add(vector * lanes)), D::Isa::splat(D::ONES), total);
                    }
                    *totals.add(row * BLOCK_GROUPS + index) = D::Isa::sum(total);
                }
            }
            if D::NIBBLE_GAIN != 1.0 && matrix.table.bits == 4 {
                for input in 0..block.inputs {
                    *staged.add(input) *= 1.0 / D::NIBBLE_GAIN;
                }
            }
        }
    }
}

/// # Safety
/// As for [`prepare_few`], which must have run.
pub(super) unsafe fn multiply_few<D: FromCodes, const BITS: usize>(matrix: &Packed, block: &Block, totals: *const f32) {
    let groups = Groups::new(matrix, block);
    for output in (0..block.outputs).step_by(D::Isa::LANES) {
        for row in (0..block.rows).step_by(4) {
            let dot = match block.rows - row {
                1 => dot::<D, BITS, 1, 4>,
                2 => dot::<D, BITS, 2, 4>,
                3 => dot::<D, BITS, 3, 2>,
                _ => dot::<D, BITS, 4, 2>,
            };
            // SAFETY: by this function's contract.
            unsafe { dot(matrix, block, &groups, totals, [row, output]) };
        }
    }
}

/// Adds the products of `ROWS` rows and one column to their sums, while fetching the next column.
///
/// Each row has `CHAINS` sums that grow side by side, so that a multiplication need not wait for the one before. The
/// even ones take the first 16 inputs of each half of a k-block, and the odd ones the rest.
unsafe fn dot<D: FromCodes, const BITS: usize, const ROWS: usize, const CHAINS: usize>(
    matrix: &Packed,
    block: &Block,
    groups: &Groups,
    totals: *const f32,
    [first_row, output]: [usize; 2],
) {
    // SAFETY: as for `multiply_few`.
    unsafe {
        D::Isa::enter(
            #[inline(always)]
            move || {
                let (matrix, first_k_block) = (*matrix, block.first_input / PACKED_K);
                let (column, zero) = (Column::new(&matrix, block.first_output + output), D::Isa::splat(0.0));
                let staged = block.staged.add(first_row * ROW_STRIDE);
                let (mut sums, mut k_block) = ([zero; ROWS], KBlock::new());
                for (index, (group, halves)) in groups.clone().enumerate() {
                    let mut parts = [[zero; CHAINS]; ROWS];
                    for half in halves {
                        if half % 2 == 0 {
                            column.fetch_next::<D::Isa, BITS>(first_k_block + half / 2);
                            column.read::<D::Isa, BITS>(first_k_block + half / 2, &mut k_block);
                        }
                        let staged = staged.add(half * MIN_GROUP_SIZE / D::WORD_INPUTS);
                        dot_half::<D, BITS, ROWS, CHAINS>(&matrix, &k_block, half % 2, staged, &mut parts);
                    }
                    let terms = column.terms::<D::Isa>(group);
                    for (row, sums) in sums.iter_mut().enumerate() {
                        let [mut early, mut late] = [parts[row][0], parts[row][1]];
                        for others in &parts[row].as_chunks::<2>().0[1..] {
                            (early, late) = (D::Isa::add(early, others[0]), D::Isa::add(late, others[1]));
                        }
                        match terms.late_scale {
                            Some(scale) => *sums = D::Isa::multiply_add(late, scale, *sums),
                            None => early = D::Isa::add(early, late),
                        }
                        *sums = terms.add_scaled(early, totals.add((first_row + row) * BLOCK_GROUPS + index), *sums);
                    }
                }
                for (row, sums) in sums.into_iter().enumerate() {
                    D::Isa::add_to(block.sums.add((first_row + row) * block.sums_stride + output), sums);
                }
            },
        );
    }
}

/// Adds the unscaled products of half a k-block to `parts`.
#[inline(always)]
unsafe fn dot_half<D: FromCodes, const BITS: usize, const ROWS: usize, const CHAINS: usize>(
    matrix: &Packed,
    k_block: &KBlock<D::Isa>,
    half: usize,
    staged: *const f32,
    parts: &mut [[Vector<D>; CHAINS]; ROWS],
) {
    for seat in 0..SEATS {
        for odd in 0..2 / D::WORD_INPUTS {
            for eighth in 0..HALF_EIGHTHS {
                // SAFETY: staged rows are padded to whole halves.
                unsafe {
                    let values = D::codes::<BITS>(matrix.table, k_block.word::<BITS>(half, eighth, seat), eighth, odd);
                    let staged = staged.add((8 * eighth + 2 * seat + odd) / D::WORD_INPUTS);
                    for (row, parts) in parts.iter_mut().enumerate() {
                        let part = &mut parts[(eighth / 2 + eighth % 2 * 2) % CHAINS];
                        *part = D::multiply_add(values, D::Isa::splat(*staged.add(row * ROW_STRIDE)), *part);
                    }
                }
            }
        }
    }
}

/// The codes of the panel of `block` that starts at its output `output`.
pub(super) fn panel_ahead<D: FromCodes>(matrix: &Packed, block: &Block, output: usize) -> Ahead {
    let strips = (2 * D::Isa::LANES).min(block.outputs - output).div_ceil(STRIP_OUTPUTS);
    let first = matrix.line(block.first_output + output, block.first_input / PACKED_K);
    Ahead::lines(first, matrix.strip_bytes(), matrix.layout.line(0, block.inputs.div_ceil(PACKED_K)), strips)
}

/// `after` is the first panel of the next block.
///
/// # Safety
/// As for [`many_rows::multiply`](crate::gemm::cpu::many_rows::multiply).
pub(super) unsafe fn multiply_many<D: FromCodes, P: MicroKernel<D>, const BITS: usize>(
    matrix: &Packed,
    block: &Block,
    panel: *mut f32,
    after: Ahead,
) {
    let (&Block { staged, sums, sums_stride, rows, outputs, .. }, lanes) = (block, D::Isa::LANES);
    let steps = (block.inputs / D::WORD_INPUTS).div_ceil(WORD_STEP);
    for output in (0..outputs).step_by(2 * lanes) {
        let next = output + 2 * lanes;
        let ahead = if next < outputs { panel_ahead::<D>(matrix, block, next) } else { after };
        // SAFETY: by this function's contract.
        unsafe {
            // A panel's right half repeats its left if the block ends there, and those sums are dropped.
            for (side, output) in [(0, output), (lanes, if output + lanes < outputs { output + lanes } else { output })]
            {
                fill_panel::<D, BITS>(matrix, block, output, panel.add(side));
            }
            let strip = Strip { staged, panel, steps, sums: sums.add(output), sums_stride };
            P::multiply(strip, rows, ahead.spread_over(steps * rows.div_ceil(P::ROW_STEP)));
        }
    }
}

/// Decodes one column into its half of a panel.
unsafe fn fill_panel<D: FromCodes, const BITS: usize>(matrix: &Packed, block: &Block, output: usize, panel: *mut f32) {
    // SAFETY: as for `multiply_many`. A panel holds whole steps.
    unsafe {
        D::Isa::enter(
            #[inline(always)]
            move || {
                let (matrix, first_k_block) = (*matrix, block.first_input / PACKED_K);
                let (column, mut k_block) = (Column::new(&matrix, block.first_output + output), KBlock::new());
                let unit = D::Isa::splat(if BITS == 4 { 1.0 / D::Isa::NIBBLE_GAIN } else { 1.0 });
                let (zero, stride) = (D::Isa::splat(0.0), 2 * D::Isa::LANES);
                for (group, halves) in Groups::new(&matrix, block) {
                    let Terms { scale, late_scale, shift, offset } = column.terms::<D::Isa>(group);
                    let scales = [scale, late_scale.unwrap_or(scale)];
                    let (shift, offset) = (shift.unwrap_or(zero), offset.unwrap_or(zero));
                    for half in halves {
                        if half % 2 == 0 {
                            column.read::<D::Isa, BITS>(first_k_block + half / 2, &mut k_block);
                        }
                        for seat in 0..SEATS {
                            for eighth in 0..HALF_EIGHTHS {
                                let (word, mut weights) = (k_block.word::<BITS>(half % 2, eighth, seat), [zero; 2]);
                                for (odd, weight) in weights.iter_mut().enumerate() {
                                    let value = Widened::<D::Isa, f32>::codes::<BITS>(matrix.table, word, eighth, odd);
                                    *weight = D::Isa::multiply_add(
                                        D::Isa::multiply_add(value, unit, shift),
                                        scales[eighth / 2],
                                        offset,
                                    );
                                }
                                let input = half * MIN_GROUP_SIZE + 8 * eighth + 2 * seat;
                                D::store_weights(weights, panel.add(input / D::WORD_INPUTS * stride), stride);
                            }
                        }
                    }
                }
            },
        );
    }
}
