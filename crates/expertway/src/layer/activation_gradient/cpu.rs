//! The activation's gradient on the CPU.

use super::operands::Operands;
use crate::base::{Result, require};
use crate::permute::cpu::used_row;
use crate::permute::steps::read_rows;
use crate::runtime::Team;

/// Activations in one task: enough to pay for waking a thread.
const TASK_ELEMENTS: usize = 1 << 14;
/// The dot product's partial sums. Rows are a multiple of it.
const SUM_LANES: usize = 8;

/// # Safety
/// The operands must be host memory that is valid for the call, with at least one slot.
pub(super) unsafe fn run(operands: &Operands) -> Result<()> {
    let Operands { pre_activation, grads, row_of_slot, topk_weight_grads, .. } = operands;
    // SAFETY: by this function's contract.
    let row_of_slot = unsafe { read_rows(row_of_slot, pre_activation.rows) }?;
    let mut named = vec![false; pre_activation.rows];
    for row in row_of_slot.iter().filter_map(|&row| used_row(row)) {
        require!(!named[row], "`row_of_slot` names row {row} twice, but each slot must have a row of its own");
        named[row] = true;
    }
    let task_slots = TASK_ELEMENTS.div_ceil(grads.cols);
    let tasks = row_of_slot.len().div_ceil(task_slots);
    let run_task = |task: usize| {
        let mut buffers = [2, 2, 1, 1].map(|rows| vec![0.0; rows * grads.cols]);
        for (slot, &row) in row_of_slot.iter().enumerate().skip(task * task_slots).take(task_slots) {
            // SAFETY: the slot and its row exist, and are this task's alone. Dense slots are all in the first row.
            unsafe {
                let sum = used_row(row).map_or(0.0, |row| run_slot(operands, slot, row, &mut buffers));
                topk_weight_grads.write_floats(0, slot, &[sum]);
            }
        }
    };
    Team::new(tasks > 1).run(&[(tasks, &run_task)]);
    Ok(())
}

/// Writes a slot's rows, and returns the gradient of its weight.
///
/// # Safety
/// As for [`run`], and nothing else may use this row of the outputs.
unsafe fn run_slot(operands: &Operands, slot: usize, row: usize, buffers: &mut [Vec<f32>; 4]) -> f32 {
    let ([stored, halves, grads, results], mut weight) = (buffers, [0.0]);
    let (width, outputs) = (operands.grads.cols, operands.pre_activation.cols);
    // SAFETY: the slot and the row are in range.
    unsafe {
        operands.topk_weights.read_floats(0, slot, &mut weight);
        operands.grads.read_floats(row, 0, grads);
        operands.pre_activation.read_floats(row, 0, if operands.interleaved { stored } else { &mut halves[..outputs] });
    }
    let ((gates, ups), pairs, [weight]) = (halves.split_at_mut(width), stored.as_chunks_mut::<2>().0, weight);
    if operands.interleaved {
        gates.iter_mut().zip(&mut *ups).zip(&*pairs).for_each(|((gate, up), pair)| [*gate, *up] = *pair);
    }
    operands.activation.differentiate(grads, weight, [gates, ups, results]);
    if operands.interleaved {
        gates.iter().zip(&*ups).zip(pairs).for_each(|((&gate, &up), pair)| *pair = [gate, up]);
    }
    let mut sums = [0.0; SUM_LANES];
    for (results, grads) in results.as_chunks_mut::<SUM_LANES>().0.iter_mut().zip(grads.as_chunks::<SUM_LANES>().0) {
        for ((sum, result), grad) in sums.iter_mut().zip(results).zip(grads) {
            *sum += grad * *result;
            *result *= weight;
        }
    }
    // SAFETY: the row is in range, and the caller's alone.
    unsafe {
        operands.pre_activation_grads.write_floats(
            row,
            0,
            if operands.interleaved { stored } else { &halves[..outputs] },
        );
        operands.weighted.write_floats(row, 0, results);
    }
    sums.iter().sum()
}
