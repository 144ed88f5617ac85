//! Grouped experts on the CPU. The GEMMs take the used rows one after another, and a last phase puts their results in place.

use std::ptr::with_exposed_provenance;

use super::desc::GroupedLayer;
use crate::base::{Matrix, Result, Scales, Scratch};
use crate::gemm::cpu::{Rows, team_for};
use crate::groups::read_counts;
use crate::layer::cpu::{lay_out_results, multiply};
use crate::numeric::{BLOCK, F8E4M3};

/// The values of FP8 rows, then what the GEMMs write.
fn lay_out(layer: &GroupedLayer, scratch: &mut Scratch) -> (Matrix, [Matrix; 2]) {
    let Matrix { rows, cols, .. } = layer.x;
    let restored = scratch.matrix(layer.mlp.dtype, layer.scales.map_or(0, |_| rows), cols);
    (restored, lay_out_results(&layer.mlp, rows, scratch))
}

pub(super) fn scratch_bytes(layer: &GroupedLayer) -> usize {
    Scratch::measure(|scratch| lay_out(layer, scratch))
}

/// # Safety
/// The operands must be host memory that is valid for the call, and `scratch` must hold [`scratch_bytes`].
pub(super) unsafe fn run(layer: &GroupedLayer, out: &Matrix, scratch: usize) -> Result<()> {
    let (restored, results) = lay_out(layer, &mut Scratch::at(scratch));
    // SAFETY: the counts are valid.
    let (counts, used) = unsafe { used_rows(layer) }?;
    let x = match &layer.scales {
        Some(scales) => {
            // SAFETY: each used row exists, and is one task's alone.
            let task = |index| unsafe { restore(layer, scales, used[index] as usize, &restored, index) };
            team_for(&layer.mlp.gate_up, used.len()).run(&[(used.len(), &task)]);
            Rows { matrix: restored, gather: None }
        }
        None => Rows { matrix: layer.x, gather: Some(&used) },
    };
    // SAFETY: the counts fit the rows, and the GEMMs write every result that is then weighed.
    unsafe {
        let task = |index| weigh(layer, &results[1], index, out, used[index] as usize);
        multiply(&layer.mlp, x, &counts, results, (used.len(), &task))?;
    }
    for row in (used.len()..out.rows).take_while(|_| layer.capacity.is_none()) {
        // SAFETY: the row is in range, and zero has no bit set in any float type.
        unsafe { out.at::<u8>(row, 0).write_bytes(0, out.cols * out.dtype.bytes()) };
    }
    Ok(())
}

/// Each expert's number of rows, and those rows.
unsafe fn used_rows(layer: &GroupedLayer) -> Result<(Vec<usize>, Vec<u32>)> {
    // SAFETY: the caller's counts are valid.
    let counts = unsafe { read_counts(&layer.counts, layer.x.rows, layer.capacity) }?;
    let used = match layer.capacity {
        Some(capacity) => {
            (0..).zip(&counts).flat_map(|(expert, &count)| (expert * capacity as u32..).take(count)).collect()
        }
        None => (0..counts.iter().sum::<usize>() as u32).collect(),
    };
    Ok((counts, used))
}

/// Writes the values of an FP8 `row` to row `index` of `restored`.
unsafe fn restore(layer: &GroupedLayer, scales: &Scales, row: usize, restored: &Matrix, index: usize) {
    let (expert, within) = layer.capacity.map_or((0, row), |capacity| (row / capacity, row % capacity));
    let first_scale = expert * scales.strides[0] + within * scales.strides[1];
    for (block, col) in (0..layer.x.cols).step_by(BLOCK).enumerate() {
        let values = &mut [0.0; BLOCK][..BLOCK.min(layer.x.cols - col)];
        // SAFETY: the caller's rows exist, with a scale for each block.
        unsafe {
            let scale = *with_exposed_provenance::<f32>(scales.address).add(first_scale + block * scales.strides[2]);
            for (i, value) in values.iter_mut().enumerate() {
                *value = (*layer.x.at::<F8E4M3>(row, col + i)).to_f32() * scale;
            }
            restored.write_floats(index, col, values);
        }
    }
}

/// Writes row `index` of `results`, times its weight, to `row` of `out`.
unsafe fn weigh(layer: &GroupedLayer, results: &Matrix, index: usize, out: &Matrix, row: usize) {
    let mut weight = [1.0];
    // SAFETY: the caller's rows exist, with a weight for each.
    unsafe {
        if let Some(weights) = layer.row_weights {
            weights.read_floats(0, row, &mut weight);
        }
        let weight = weight[0] * layer.mlp.output_scale;
        for col in (0..out.cols).step_by(BLOCK) {
            let values = &mut [0.0; BLOCK][..BLOCK.min(out.cols - col)];
            results.read_floats(index, col, values);
            values.iter_mut().for_each(|value| *value *= weight);
            out.write_floats(row, col, values);
        }
    }
}
