//! One row times int4 weights on AVX2, where looking codes up and broadcasting inputs would take most of the time.
//!
//! A vector holds one output's line of a k-block, as it is stored. A nibble is masked where it lies, which leaves its
//! code times a power of 16. The row is staged in that order and divided by those powers, so eight weights cost a mask,
//! a conversion and a multiply-add. On a Zen 4 core that takes 0.7 of the time of the other loop for few rows.

use std::{arch::x86_64::*, array::from_fn, ops::Range, slice};

use super::LowBitLoops;
use super::column::{Column, Packed};
use crate::gemm::cpu::block::Block;
use crate::gemm::cpu::decode::Widened;
use crate::gemm::cpu::isa::avx2::Avx2;
use crate::gemm::cpu::isa::{CACHE_LINE, Simd, prefetch};
use crate::gemm::cpu::many_rows::Registers;
use crate::gemm::cpu::tile::{Loops, Tile};
use crate::quant::packed::layout::{MIN_GROUP_SIZE, PACKED_K, STRIP_OUTPUTS};

type Floats = Widened<Avx2, f32>;
const LINE_BYTES: usize = PACKED_K / 2;

/// The loops for int4: this module's for one row, and the usual ones for more.
pub(in crate::gemm::cpu) struct Int4Loops(LowBitLoops<Floats, Registers, 4>);

impl Loops for Int4Loops {
    type Decoder = Floats;
    type MicroKernel = Registers;

    fn new(tile: &Tile<'_>) -> Self {
        Self(LowBitLoops::new(tile))
    }

    unsafe fn prepare_few(&self, block: &Block, panel: *mut f32) {
        // SAFETY: by the trait's contract.
        unsafe {
            if block.rows == 1 {
                prepare(&self.0.matrix, block, panel.cast())
            } else {
                self.0.prepare_few(block, panel)
            }
        }
    }

    unsafe fn multiply_few(&self, block: &Block, panel: *mut f32) {
        // SAFETY: by the trait's contract.
        unsafe {
            if block.rows == 1 {
                multiply(self.0.matrix, *block, panel.cast())
            } else {
                self.0.multiply_few(block, panel)
            }
        }
    }

    unsafe fn multiply_many(&self, block: &Block, panel: *mut f32, next: Option<&Block>) {
        // SAFETY: by the trait's contract.
        unsafe { self.0.multiply_many(block, panel, next) }
    }
}

/// The k-blocks that are added up before a zero is subtracted and a scale applied. All their first halves lie in one
/// group, and so do their second halves. Codes are unsigned here, so longer runs would lose precision.
fn run_k_blocks(matrix: &Packed) -> usize {
    if matrix.packing.groups() == 1 || matrix.packing.group_size.is_multiple_of(2 * PACKED_K) { 2 } else { 1 }
}

/// Rearranges each staged k-block as eight vectors, one for each nibble of a line's words. `totals` gets the sums of
/// each run's first halves and second halves.
///
/// # Safety
/// See [`Block`]. The staged row must have room for whole k-blocks, and `totals` for every run.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn prepare(matrix: &Packed, block: &Block, totals: *mut [f32; 2]) {
    // SAFETY: by this function's contract.
    unsafe {
        let row = slice::from_raw_parts_mut(block.staged.cast_mut(), block.inputs.next_multiple_of(PACKED_K));
        row[block.inputs..].fill(0.0);
        for (run, k_blocks) in row.as_chunks_mut::<PACKED_K>().0.chunks_mut(run_k_blocks(matrix)).enumerate() {
            let mut sums = [0.0; 8];
            for k_block in k_blocks {
                let natural = *k_block;
                for (nibble, vector) in k_block.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                    let inputs: [f32; 8] =
                        from_fn(|word| natural[word % 2 * MIN_GROUP_SIZE + nibble % 4 * 8 + word / 2 * 2 + nibble / 4]);
                    sums = from_fn(|word| sums[word] + inputs[word]);
                    *vector = from_fn(|word| inputs[word] / (1 << (nibble % 4 * 4)) as f32);
                }
            }
            *totals.add(run) = from_fn(|half| (sums[half] + sums[half + 2]) + (sums[half + 4] + sums[half + 6]));
        }
    }
}

/// # Safety
/// As for [`prepare`], which must have run.
#[target_feature(enable = "avx2,fma,f16c")]
unsafe fn multiply(matrix: Packed, block: Block, totals: *const [f32; 2]) {
    let (size, last_group, run_k_blocks) =
        (matrix.packing.group_size, matrix.packing.groups() - 1, run_k_blocks(&matrix));
    let (first_k_block, k_blocks) = (block.first_input / PACKED_K, block.inputs.div_ceil(PACKED_K));
    let first_group = block.first_input / size;
    for output in (0..block.outputs).step_by(STRIP_OUTPUTS) {
        let column = Column::new(&matrix, block.first_output + output);
        let lines = matrix.line(block.first_output + output, first_k_block);
        let (mut sums, mut group) = (_mm256_setzero_ps(), first_group);
        let mut group_end = (group + 1) * size - block.first_input;
        for (run, start) in (0..k_blocks).step_by(run_k_blocks).enumerate() {
            let (k_blocks, input) = (start..k_blocks.min(start + run_k_blocks), start * PACKED_K);
            // SAFETY: see `Block`. The scales follow the codes, so there are two more bytes after every line.
            unsafe {
                let upper = four_lines(lines, matrix.strip_bytes(), block.staged, k_blocks.clone());
                let lower = four_lines(lines.add(4 * LINE_BYTES), matrix.strip_bytes(), block.staged, k_blocks);
                let ([mut part, second_part], [mut total, second_total]) = (sum_halves(upper, lower), *totals.add(run));
                if input >= group_end {
                    (group, group_end) = (group + 1, group_end + size);
                }
                if input + MIN_GROUP_SIZE >= group_end && group < last_group {
                    sums = add_scaled(&column, group, part, total, sums);
                    (group, group_end, part, total) = (group + 1, group_end + size, second_part, second_total);
                } else {
                    (part, total) = (_mm256_add_ps(part, second_part), total + second_total);
                }
                sums = add_scaled(&column, group, part, total, sums);
            }
        }
        // SAFETY: see `Block`.
        unsafe { Avx2::add_to(block.sums.add(output), sums) };
    }
}

/// The products of the row with four lines of each of `k_blocks`, as many as fit in the registers, while fetching those
/// that lie `ahead`. Each half of a result has two lines' sums, as even lanes and odd. It reads two bytes past each
/// line.
#[inline(always)]
unsafe fn four_lines(lines: *const u8, ahead: usize, staged: *const f32, k_blocks: Range<usize>) -> [__m256; 2] {
    // SAFETY: the caller has AVX2, the lines and the k-blocks.
    unsafe {
        let mut parts = [_mm256_setzero_ps(); 4];
        for k_block in k_blocks {
            let (lines, staged) = (lines.add(k_block * STRIP_OUTPUTS * LINE_BYTES), staged.add(k_block * PACKED_K));
            prefetch(lines.wrapping_add(ahead));
            prefetch(lines.wrapping_add(ahead + CACHE_LINE));
            for nibble in 0..8 {
                let (mask, inputs) = (_mm256_set1_epi32(15 << (nibble % 4 * 4)), Avx2::load(staged.add(8 * nibble)));
                for (line, part) in parts.iter_mut().enumerate() {
                    let words = _mm256_loadu_si256(lines.add(line * LINE_BYTES + nibble / 4 * 2).cast());
                    *part = _mm256_fmadd_ps(_mm256_cvtepi32_ps(_mm256_and_si256(words, mask)), inputs, *part);
                }
            }
        }
        let [a, b, c, d] = parts;
        [
            _mm256_add_ps(_mm256_blend_ps::<0xcc>(a, b), _mm256_shuffle_ps::<0x4e>(a, b)),
            _mm256_add_ps(_mm256_blend_ps::<0xcc>(c, d), _mm256_shuffle_ps::<0x4e>(c, d)),
        ]
    }
}

/// The sums of the k-blocks' first halves and those of their second halves, with a lane for each line.
#[inline(always)]
unsafe fn sum_halves([a, c]: [__m256; 2], [b, d]: [__m256; 2]) -> [__m256; 2] {
    // SAFETY: the caller has AVX2.
    unsafe {
        let first = _mm256_add_ps(_mm256_blend_ps::<0xf0>(a, b), _mm256_permute2f128_ps::<0x21>(a, b));
        let second = _mm256_add_ps(_mm256_blend_ps::<0xf0>(c, d), _mm256_permute2f128_ps::<0x21>(c, d));
        [_mm256_shuffle_ps::<0x88>(first, second), _mm256_shuffle_ps::<0xdd>(first, second)]
    }
}

/// `part` comes from a group's unsigned codes, and from inputs whose sum is `total`.
#[inline(always)]
unsafe fn add_scaled(column: &Column<'_>, group: usize, part: __m256, total: f32, sums: __m256) -> __m256 {
    // SAFETY: the caller has AVX2, and the matrix has this group.
    unsafe { column.terms::<Avx2>(group).add_scaled(_mm256_add_ps(part, Avx2::splat(-8.0 * total)), &total, sums) }
}
