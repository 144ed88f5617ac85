//! The layer on the CPU: a counting sort, then the two GEMMs and the weighted sum as phases of one team.

use std::{ptr::with_exposed_provenance_mut, slice};

use super::desc::{Layer, MlpDesc};
use crate::base::{Matrix, Result, Scratch};
use crate::gemm::Invariance;
use crate::gemm::cpu::{Gemm, Rows, team_for};
use crate::permute::cpu::{Sum, sort};
use crate::runtime::Phase;

/// The token of each sorted row and the sorted row of each slot, then the activations and the experts' results.
fn lay_out(layer: &Layer, scratch: &mut Scratch) -> ([u64; 2], [Matrix; 2]) {
    let indices = [(); 2].map(|()| scratch.take(layer.slots() * size_of::<u32>()));
    (indices, lay_out_results(&layer.mlp, layer.most_rows, scratch))
}

/// What the two GEMMs write.
pub(super) fn lay_out_results(mlp: &MlpDesc, rows: usize, scratch: &mut Scratch) -> [Matrix; 2] {
    [mlp.gate_up, mlp.down].map(|projection| scratch.matrix(mlp.dtype, rows, projection.width()))
}

pub(super) fn scratch_bytes(layer: &Layer) -> usize {
    Scratch::measure(|scratch| lay_out(layer, scratch))
}

/// # Safety
/// The operands must be host memory that is valid for the call, and `scratch` must hold [`scratch_bytes`].
pub(super) unsafe fn run(layer: &Layer, out: &Matrix, scratch: usize) -> Result<()> {
    let (indices, results) = lay_out(layer, &mut Scratch::at(scratch));
    // SAFETY: these two parts of the scratch are aligned, apart, and hold an index for each slot.
    let [tokens, rows] =
        indices.map(|at| unsafe { slice::from_raw_parts_mut(with_exposed_provenance_mut(at as usize), layer.slots()) });

    // SAFETY: the ids and the map are valid.
    let counts = unsafe { sort(&layer.ids, layer.expert_map.as_ref(), layer.mlp.experts(), tokens, rows) }?;
    let (weights, scale) = (Some(layer.topk_weights), layer.mlp.output_scale);
    let sum = Sum { rows: results[1], row_of_slot: rows, top_k: layer.ids.cols, weights, scale, out: *out };
    let x = Rows { matrix: layer.x, gather: Some(tokens) };
    // SAFETY: the operands are valid, the sort has made the gather, and the GEMMs write every row that the sum reads.
    unsafe { multiply(&layer.mlp, x, &counts, results, (sum.tasks(), &|task| sum.run(task))) }
}

/// Runs both GEMMs, and then each task of `last` on one thread.
///
/// # Safety
/// The operands must be valid host memory, with a count for each expert and the rows that those name.
pub(super) unsafe fn multiply(
    mlp: &MlpDesc,
    x: Rows<'_>,
    counts: &[usize],
    [activations, results]: [Matrix; 2],
    last: Phase<'_>,
) -> Result<()> {
    let (team, batch_invariant) = (team_for(&mlp.gate_up, counts.iter().sum()), mlp.invariance == Invariance::Batch);
    let activated = Rows { matrix: activations, gather: None };
    // SAFETY: the caller's promise.
    let gate_up = unsafe { Gemm::new(x, &mlp.gate_up, counts, activations, team, batch_invariant) }?;
    // SAFETY: likewise.
    let down = unsafe { Gemm::new(activated, &mlp.down, counts, results, team, batch_invariant) }?;
    team.run(&[
        // SAFETY: the operands are valid, and the team gives each task to one thread.
        (gate_up.tasks(), &|task| unsafe { gate_up.run(task) }),
        // SAFETY: likewise, and the phase before has written every row that this one reads.
        (down.tasks(), &|task| unsafe { down.run(task) }),
        last,
    ]);
    Ok(())
}
