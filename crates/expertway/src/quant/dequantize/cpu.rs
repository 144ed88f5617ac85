//! Decodes low-bit weights on the CPU.

use crate::base::{Matrix, Result};
use crate::numeric::{DType, SmallFloat, mx_value, widen};
use crate::quant::codec::Zeros;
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
        let mut row = Row::new(packing);
        let (mut values, mut natural) = (vec![0.0; stored.len()], Vec::new());
        for index in rows {
            row.read(matrices[index / outputs], index % outputs, stored.clone());
            for group in stored.start / group_size..stored.end.div_ceil(group_size) {
                let run = stored.start.max(group * group_size)..stored.end.min((group + 1) * group_size);
                decode(&packing, &row, group, &row.codes[run.clone()], &mut values[run.start - stored.start..]);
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

/// Gives `weights` the values of some `codes` of a row's `group`.
fn decode(packing: &Packing, row: &Row, group: usize, codes: &[u8], weights: &mut [f32]) {
    let ([scale, zero], element) = (row.groups[group], packing.element());
    let scale = match packing.scale_dtype {
        DType::U8 => mx_value(scale as u8),
        DType::F8E4M3 => SmallFloat::E4M3.value(scale as u8) * f32::from_bits(row.global_scale),
        dtype => widen(scale, dtype),
    };
    let (zero, middle) = (widen(zero, packing.scale_dtype), f32::from(element.middle()));
    let entries = weights.iter_mut().zip(codes.iter().map(|&code| element.floats[usize::from(code)]));
    match packing.zeros {
        Zeros::Symmetric => entries.for_each(|(weight, value)| *weight = value * scale),
        Zeros::Integer => entries.for_each(|(weight, value)| *weight = (value + middle - zero) * scale),
        Zeros::Float => entries.for_each(|(weight, value)| *weight = value.mul_add(scale, zero)),
    }
}
