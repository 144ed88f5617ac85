//! The layer on the CPU: a counting sort, then the two GEMMs and the weighted sum as phases of one team.

use std::{ptr::with_exposed_provenance_mut, slice};

use super::desc::Layer;
use crate::base::{Matrix, Result, Scratch};
use crate::gemm::cpu::{Gemm, Rows, team_for};
use crate::permute::cpu::{Sum, sort};

/// The token of each sorted row and the sorted row of each slot, then the activations and the experts' results.
fn lay_out(layer: &Layer, scratch: &mut Scratch) -> ([u64; 2], [Matrix; 2]) {
    let indices = [(); 2].map(|()| scratch.take(layer.slots() * size_of::<u32>()));
    (indices, [layer.gate_up.width(), layer.x.cols].map(|cols| scratch.matrix(layer.x.dtype, layer.most_rows, cols)))
}

pub(super) fn scratch_bytes(layer: &Layer) -> usize {
    Scratch::measure(|scratch| lay_out(layer, scratch))
}

/// # Safety
/// The operands must be host memory that is valid for the call, and `scratch` must hold [`scratch_bytes`].
pub(super) unsafe fn run(layer: &Layer, out: &Matrix, scratch: usize) -> Result<()> {
    let (indices, [activations, results]) = lay_out(layer, &mut Scratch::at(scratch));
    // SAFETY: these two parts of the scratch are aligned, apart, and hold an index for each slot.
    let [tokens, rows] =
        indices.map(|at| unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(at as usize), layer.slots()) });

    // SAFETY: the ids are valid.
    let counts = unsafe { sort(&layer.ids, layer.down.weights.groups, tokens, rows) }?;
    let team = team_for(&layer.gate_up, layer.likely_rows);
    let x = Rows { matrix: layer.x, gather: Some(tokens) };
    // SAFETY: the weights are valid, and there is a count for each expert.
    let gate_up = unsafe { Gemm::new(x, &layer.gate_up, &counts, activations, team, false) }?;
    // SAFETY: likewise.
    let down =
        unsafe { Gemm::new(Rows { matrix: activations, gather: None }, &layer.down, &counts, results, team, false) }?;
    let sum =
        Sum { rows: results, row_of_slot: rows, top_k: layer.ids.cols, weights: Some(layer.topk_weights), out: *out };
    team.run(&[
        // SAFETY: the operands are valid, and the team gives each task to one thread.
        (gate_up.tasks(), &|task| unsafe { gate_up.run(task) }),
        // SAFETY: likewise, and the phase before has written every row that this one reads.
        (down.tasks(), &|task| unsafe { down.run(task) }),
        // SAFETY: likewise.
        (sum.tasks(), &|task| unsafe { sum.run(task) }),
    ]);
    Ok(())
}
