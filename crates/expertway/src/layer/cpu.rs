//! The layer on the CPU.

use super::Layer;
use crate::{
    error::Result,
    gemm::cpu::{for_each, project},
    operand::Matrix,
};

pub(super) fn scratch_bytes(_layer: &Layer) -> usize {
    0
}

/// # Safety
/// The operands must be host memory that is valid for the call, and `scratch` must hold [`scratch_bytes`].
pub(super) unsafe fn run(layer: &Layer, out: &Matrix, _scratch: usize) -> Result<()> {
    let Layer { x, ids, topk_weights, gate_up, down } = layer;
    // SAFETY: tokens, slots and experts are in range, and each task writes its own row.
    for_each(x.rows, |token| unsafe {
        let input: Vec<f32> = (0..x.cols).map(|col| x.float(token, col)).collect();
        let mut sums = vec![0.0; x.cols];
        for slot in 0..ids.cols {
            if let Some(expert) = usize::try_from(ids.index(token, slot)).ok().filter(|&id| id < down.weights.groups) {
                let result = project(down, expert, &project(gate_up, expert, &input));
                let weight = topk_weights.float(token, slot);
                sums.iter_mut().zip(result).for_each(|(sum, value)| *sum += weight * value);
            }
        }
        sums.iter().enumerate().for_each(|(col, &value)| out.set_float(token, col, value));
    });
    Ok(())
}
