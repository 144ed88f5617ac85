//! The inner loops for few rows. They read each weight once, in the order it is stored, at the speed of memory.

use super::block::{Block, WORD_STEP};
use super::decode::{Decoder, Vector};
use super::isa::{CACHE_LINE, Simd, enter, prefetch};

/// Words from one staged row to the next.
pub(super) const ROW_STRIDE: usize = 4096 + WORD_STEP;
/// Outputs whose dot products are taken together. With four rows, that fills 16 registers.
const DOT_OUTPUTS: usize = 3;
/// Transposed lines that are read side by side. The number of inputs is a multiple of it.
const SWEEP_INPUTS: usize = 8;

/// # Safety
/// See [`Block`].
pub(super) unsafe fn multiply<D: Decoder>(block: &Block) {
    // SAFETY: by this function's contract.
    unsafe {
        if block.transposed {
            return enter!(D::Isa, sweep::<D>(*block));
        }
        for output in (0..block.outputs).step_by(DOT_OUTPUTS) {
            for row in (0..block.rows).step_by(4) {
                match block.rows - row {
                    1 => enter!(D::Isa, dot::<D, 1>(block, row, output)),
                    2 => enter!(D::Isa, dot::<D, 2>(block, row, output)),
                    3 => enter!(D::Isa, dot::<D, 3>(block, row, output)),
                    _ => enter!(D::Isa, dot::<D, 4>(block, row, output)),
                }
            }
        }
    }
}

/// Adds the dot products of `ROWS` rows with up to [`DOT_OUTPUTS`] lines, while fetching the lines after those.
#[inline(always)]
unsafe fn dot<D: Decoder, const ROWS: usize>(block: &Block, first_row: usize, first_output: usize) {
    let &Block { lines, first_input, inputs, .. } = block;
    // Past the block's end the last line is taken again, and its sums are dropped.
    let outputs: [usize; DOT_OUTPUTS] =
        std::array::from_fn(|index| block.first_output + (first_output + index).min(block.outputs - 1));
    let starts = outputs.map(|output| lines.at::<D>(output, first_input));
    let scales = outputs.map(|output| lines.scales::<D>(output));
    let ahead = lines.stride_bytes.wrapping_mul(DOT_OUTPUTS);
    let cache_line_inputs = CACHE_LINE * 8 / D::BITS;
    let whole = inputs - inputs % cache_line_inputs;
    // SAFETY: see `Block`. Only `along` reads near the end of a line, and it stops there.
    unsafe {
        let staged = block.staged.add(first_row * ROW_STRIDE);
        let mut weights = [D::Isa::splat(0.0); DOT_OUTPUTS];
        let mut sums = [weights; ROWS];
        for cache_line in 0..whole / cache_line_inputs {
            for start in starts {
                prefetch(start.wrapping_add(ahead).wrapping_add(cache_line * CACHE_LINE));
            }
            // A cache line's worth of inputs never crosses from one block of scales to the next.
            let scales = scales.map(|scales| scales.at(first_input + cache_line * cache_line_inputs));
            for vector in 0..cache_line_inputs / D::VECTOR_INPUTS {
                let input = cache_line * cache_line_inputs + vector * D::VECTOR_INPUTS;
                for ((weights, start), scale) in weights.iter_mut().zip(starts).zip(scales) {
                    *weights = D::decode(start.add(D::bytes(input)), scale);
                }
                dot_step::<D, ROWS>(staged.add(input / D::WORD_INPUTS), &weights, &mut sums);
            }
        }
        for input in (whole..inputs).step_by(D::VECTOR_INPUTS) {
            for (weights, output) in weights.iter_mut().zip(outputs) {
                *weights = D::along(lines, output, first_input + input, inputs - input);
            }
            dot_step::<D, ROWS>(staged.add(input / D::WORD_INPUTS), &weights, &mut sums);
        }
        for (row, sums) in sums.into_iter().enumerate() {
            for (index, sums) in sums.into_iter().enumerate() {
                if first_output + index < block.outputs {
                    *block.sums.add((first_row + row) * block.sums_stride + first_output + index) += D::Isa::sum(sums);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn dot_step<D: Decoder, const ROWS: usize>(
    staged: *const f32,
    weights: &[Vector<D>; DOT_OUTPUTS],
    sums: &mut [[Vector<D>; DOT_OUTPUTS]; ROWS],
) {
    for (row, sums) in sums.iter_mut().enumerate() {
        // SAFETY: staged rows are padded to whole vectors.
        unsafe {
            let x = D::Isa::load(staged.add(row * ROW_STRIDE));
            for (sums, &weights) in sums.iter_mut().zip(weights) {
                *sums = D::multiply_add(x, weights, *sums);
            }
        }
    }
}

/// Goes along [`SWEEP_INPUTS`] transposed lines at a time, adding them to each row's sums and fetching the next ones.
#[inline(always)]
unsafe fn sweep<D: Decoder>(block: Block) {
    let whole = block.outputs - block.outputs % D::Isa::LANES;
    for input in (0..block.inputs).step_by(SWEEP_INPUTS) {
        for output in (0..whole).step_by(D::Isa::LANES) {
            if D::bytes(output).is_multiple_of(CACHE_LINE) {
                for line in SWEEP_INPUTS..2 * SWEEP_INPUTS {
                    prefetch(block.lines.at::<D>(block.first_input + input + line, block.first_output + output));
                }
            }
            // SAFETY: see `Block`.
            unsafe { sweep_step::<D>(&block, input, output, D::Isa::LANES) };
        }
        if whole < block.outputs {
            // SAFETY: see `Block`.
            unsafe { sweep_step::<D>(&block, input, whole, block.outputs - whole) };
        }
    }
}

#[inline(always)]
unsafe fn sweep_step<D: Decoder>(block: &Block, input: usize, output: usize, outputs: usize) {
    // SAFETY: see `Block`.
    unsafe {
        let zero = D::Isa::splat(0.0);
        let weights = &mut [zero; SWEEP_INPUTS][..SWEEP_INPUTS / D::WORD_INPUTS];
        for (word, weights) in weights.iter_mut().enumerate() {
            let line = block.first_input + input + word * D::WORD_INPUTS;
            *weights = D::across(block.lines, line, block.first_output + output, outputs);
        }
        for row in 0..block.rows {
            let x = block.staged.add(row * ROW_STRIDE + input / D::WORD_INPUTS);
            let mut part = zero;
            for (word, &weights) in weights.iter().enumerate() {
                part = D::multiply_add(D::Isa::splat(*x.add(word)), weights, part);
            }
            D::Isa::add_to(block.sums.add(row * block.sums_stride + output), part);
        }
    }
}
