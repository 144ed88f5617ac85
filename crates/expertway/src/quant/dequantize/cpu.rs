//! Decodes low-bit weights on the CPU.

use crate::base::{Matrix, Result};
use crate::numeric::{mx_value, widen};
use crate::quant::codec::{CODES, Zeros};
use crate::quant::packed::Packing;
use crate::quant::packed::rows::{Row, in_parallel};
use crate::quant::weights::Weights;

/// # Safety
/// The operands must be valid host memory, with a row of `out` for each output of each group, and the inputs in range.
pub(crate) unsafe fn dequantize(weights: &Weights, packing: Packing, first_input: usize, out: &Matrix) -> Result<()> {
    let Packing { outputs, inputs, group_size, reordered, .. } = packing;
    let wanted = first_input..first_input + out.cols;
    let stored = if reordered { 0..inputs } else { wanted.clone() };
    // SAFETY: by this function's contract.
    let matrices: Vec<_> = (0..weights.groups).map(|group| unsafe { weights.packed_bytes(&packing, group) }).collect();
    let positions = matrices.iter().map(|data| packing.positions(data)).collect::<Result<Vec<_>>>()?;
    in_parallel(out.rows, stored.len(), |rows| {
        let (mut row, mut table) = (Row::new(packing), [0.0; CODES]);
        let (mut values, mut natural) = (vec![0.0; stored.len()], Vec::new());
        for index in rows {
            row.read(matrices[index / outputs], index % outputs, stored.clone());
            for group in stored.start / group_size..stored.end.div_ceil(group_size) {
                fill_table(&packing, row.groups[group], &mut table);
                let run = stored.start.max(group * group_size)..stored.end.min((group + 1) * group_size);
                for (value, &code) in values[run.start - stored.start..].iter_mut().zip(&row.codes[run]) {
                    *value = table[usize::from(code) % CODES];
                }
            }
            if reordered {
                natural.clear();
                natural.extend(positions[index / outputs][wanted.clone()].iter().map(|&at| values[at as usize]));
            }
            // SAFETY: the row is this task's alone.
            unsafe { out.write_floats(index, 0, if reordered { &natural } else { &values }) };
        }
        Ok(())
    })
}

/// The weight that each code stands for in a group.
fn fill_table(packing: &Packing, [scale, zero]: [u32; 2], table: &mut [f32; CODES]) {
    let scale = if packing.has_mx_scales() { mx_value(scale as u8) } else { widen(scale, packing.scale_dtype) };
    let zero = widen(zero, packing.scale_dtype);
    let entries = table[..1 << packing.element().bits].iter_mut().zip(&packing.element().floats);
    match packing.zeros {
        Zeros::Symmetric => entries.for_each(|(weight, value)| *weight = value * scale),
        Zeros::Integer => entries.for_each(|(weight, value)| *weight = (value + 8.0 - zero) * scale),
        Zeros::Float => entries.for_each(|(weight, value)| *weight = value.mul_add(scale, zero)),
    }
}
