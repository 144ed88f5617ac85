//! The layer on the CPU: a counting sort, then the two products and the weighted sum as phases of one team.

use std::{ptr::with_exposed_provenance_mut, slice};

use super::Layer;
use crate::{
    error::Result,
    gemm::cpu::{CACHE_LINE, Gemm, Rows, team_for},
    operand::{MAX_TOP_K, Matrix},
};

/// The row of a slot whose id names no expert.
const UNUSED: u32 = u32::MAX;
/// Elements that one task of the weighted sum reads.
const SUM_TASK_ELEMENTS: usize = 1 << 16;
/// Columns that are summed at a time, on the stack.
const SUM_COLS: usize = 512;

/// The sizes of the scratch's parts: the token of each sorted row, the sorted row of each slot, the activations, and
/// the experts' results.
fn part_bytes(layer: &Layer) -> [usize; 4] {
    let (indices, column) = (layer.slots() * size_of::<u32>(), layer.most_rows * layer.x.dtype.bytes());
    [indices, indices, layer.gate_up.width() * column, layer.x.cols * column]
        .map(|bytes| bytes.next_multiple_of(CACHE_LINE))
}

pub(super) fn scratch_bytes(layer: &Layer) -> usize {
    CACHE_LINE + part_bytes(layer).iter().sum::<usize>()
}

/// # Safety
/// The operands must be host memory that is valid for the call, and `scratch` must hold [`scratch_bytes`].
pub(super) unsafe fn run(layer: &Layer, out: &Matrix, scratch: usize) -> Result<()> {
    let mut end = scratch.next_multiple_of(CACHE_LINE);
    let [tokens, rows, activations, results] = part_bytes(layer).map(|bytes| {
        end += bytes;
        end - bytes
    });
    let slots = layer.slots();
    // SAFETY: these two parts of the scratch are aligned, apart, and hold an index for each slot.
    let [tokens, rows] =
        [tokens, rows].map(|at| unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(at), slots) });
    let matrix = |address, cols| Matrix { address, dtype: out.dtype, rows: layer.most_rows, cols, row_stride: cols };
    let (activations, results) = (matrix(activations, layer.gate_up.width()), matrix(results, out.cols));

    // SAFETY: the ids are valid.
    let counts = unsafe { sort(layer, tokens, rows) };
    let team = team_for(&layer.gate_up, layer.likely_rows);
    let x = Rows { matrix: layer.x, gather: Some(tokens) };
    let gate_up = Gemm::new(x, &layer.gate_up, &counts, activations, team)?;
    let down = Gemm::new(Rows { matrix: activations, gather: None }, &layer.down, &counts, results, team)?;
    let task_tokens = SUM_TASK_ELEMENTS.div_ceil(layer.ids.cols * out.cols);
    let sum_tokens = |task: usize| {
        for token in task * task_tokens..out.rows.min((task + 1) * task_tokens) {
            // SAFETY: the down product has written the row of every used slot, and the token is this task's alone.
            unsafe { sum_slots(layer, token, rows, &results, out) };
        }
    };
    team.run(&[
        // SAFETY: the operands are valid, and the team gives each task to one thread.
        (gate_up.tasks(), &|task| unsafe { gate_up.run(task) }),
        // SAFETY: likewise, and the phase before has written every row that this one reads.
        (down.tasks(), &|task| unsafe { down.run(task) }),
        (out.rows.div_ceil(task_tokens), &sum_tokens),
    ]);
    Ok(())
}

/// Sorts the used slots by expert, and returns how many each expert has.
///
/// # Safety
/// The layer's ids must be readable.
unsafe fn sort(layer: &Layer, token_of_row: &mut [u32], row_of_slot: &mut [u32]) -> Vec<usize> {
    let mut counts = vec![0; layer.down.weights.groups];
    for (slot, expert) in row_of_slot.iter_mut().enumerate() {
        // SAFETY: the ids are dense, so a slot is an index into their first row.
        let id = unsafe { layer.ids.index(0, slot) };
        *expert = UNUSED;
        if let Some(count) = usize::try_from(id).ok().and_then(|id| counts.get_mut(id)) {
            *count += 1;
            *expert = id as u32;
        }
    }
    let mut next_row: Vec<usize> =
        counts.iter().scan(0, |end, count| Some(std::mem::replace(end, *end + count))).collect();
    for (token, slots) in row_of_slot.chunks_mut(layer.ids.cols).enumerate() {
        for slot in slots.iter_mut().filter(|slot| **slot != UNUSED) {
            let row = &mut next_row[*slot as usize];
            (token_of_row[*row], *slot) = (token as u32, *row as u32);
            *row += 1;
        }
    }
    counts
}

/// Writes the sum of a token's results times their weights, added in slot order.
///
/// # Safety
/// The matrices must be valid, and nothing else may use this row of `out`.
unsafe fn sum_slots(layer: &Layer, token: usize, row_of_slot: &[u32], results: &Matrix, out: &Matrix) {
    let top_k = layer.ids.cols;
    let (mut weights, mut values) = ([0.0; MAX_TOP_K], [0.0; SUM_COLS]);
    // SAFETY: the token, its rows and the columns are in range.
    unsafe {
        layer.topk_weights.read_floats(token, 0, &mut weights[..top_k]);
        for col in (0..out.cols).step_by(SUM_COLS) {
            let cols = SUM_COLS.min(out.cols - col);
            let mut sums = [0.0; SUM_COLS];
            for (&row, weight) in row_of_slot[token * top_k..][..top_k].iter().zip(weights) {
                if row != UNUSED {
                    results.read_floats(row as usize, col, &mut values[..cols]);
                    sums.iter_mut().zip(&values[..cols]).for_each(|(sum, value)| *sum += weight * value);
                }
            }
            out.write_floats(token, col, &sums[..cols]);
        }
    }
}
