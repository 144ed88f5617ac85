//! Rounds floats to low-bit weights, each to the nearest code.

use std::{ops::Range, ptr::with_exposed_provenance};

use super::Packing;
use super::layout::STRIP_OUTPUTS;
use super::rows::{Row, in_parallel};
use crate::base::{Error, Matrix, Result, Tensor, require};
use crate::numeric::{DType, widen};
use crate::quant::codec::{Quantizer, extremes};
use crate::runtime::{Argument, Device, FLOATS};

impl Packing {
    /// Quantises `weight`, which is finite floats on the host with any strides, into `out`, which holds
    /// [`bytes`](Self::bytes). After an error, `out` holds nothing of use.
    pub fn quantize(&self, weight: Tensor<'_>, out: &mut [u8]) -> Result<()> {
        let Self { format, outputs, inputs, group_size, scale_dtype, zeros, .. } = *self;
        require!(!self.reordered, "the packing is `reordered`, but quantising keeps the inputs' order; leave that out");
        Argument::new("weight", &weight, &Device::cpu(), FLOATS)?.shaped(&[outputs, inputs], "the packing's")?;
        let (data, quantizer) = (self.start_writing(out)?, Quantizer { dtype: weight.dtype(), scale_dtype, zeros });
        in_parallel(outputs, inputs, |outputs| {
            let (mut row, mut strip) = (Row::new(*self), vec![0.0; STRIP_OUTPUTS.min(outputs.len()) * inputs]);
            for first in outputs.clone().step_by(STRIP_OUTPUTS) {
                let outputs = first..outputs.end.min(first + STRIP_OUTPUTS);
                read_rows(&weight, outputs.clone(), &mut strip);
                for (output, values) in outputs.zip(strip.chunks(inputs)) {
                    check_finite(values, output)?;
                    let groups = values.chunks(group_size).zip(row.codes.chunks_mut(group_size));
                    for ((values, codes), bits) in groups.zip(&mut row.groups) {
                        *bits = (format.codec().quantize)(quantizer, values, codes).ok_or_else(|| {
                            let (low, high) = extremes(values);
                            Error::Value(format!(
                                "`weight` runs from {low:e} to {high:e} in row {output}, which overflows {scale_dtype} \
                                 scales; use smaller weights, or scales with a wider range"
                            ))
                        })?;
                    }
                    // SAFETY: each output belongs to one task.
                    unsafe { row.write(&data, output) };
                }
            }
            Ok(())
        })
    }
}

/// Widens some rows of a matrix of floats on the host.
fn read_rows(weight: &Tensor<'_>, rows: Range<usize>, values: &mut [f32]) {
    let (address, dtype, shape, strides) = (weight.address, weight.dtype(), weight.shape(), weight.strides());
    assert!(rows.end <= shape[0]);
    if strides[1] == 1 {
        let matrix = Matrix { address, dtype, rows: shape[0], cols: shape[1], row_stride: strides[0] };
        // SAFETY: the view has these rows.
        return rows.zip(values.chunks_mut(shape[1])).for_each(|(row, to)| unsafe { matrix.read_floats(row, 0, to) });
    }
    // Going down the columns uses more of each cache line of a transposed matrix.
    for col in 0..shape[1] {
        for (index, row) in rows.clone().enumerate() {
            let at = with_exposed_provenance::<u16>(address + (row * strides[0] + col * strides[1]) * dtype.bytes());
            // SAFETY: the view has this element.
            let bits = unsafe { if dtype == DType::F32 { *at.cast() } else { u32::from(*at) } };
            values[index * shape[1] + col] = widen(bits, dtype);
        }
    }
}

fn check_finite(values: &[f32], row: usize) -> Result<()> {
    // This form has no early exit, and so is vectorised.
    if !values.iter().fold(true, |all, value| all & value.is_finite()) {
        for (col, value) in values.iter().enumerate() {
            require!(value.is_finite(), "`weight` is {value} at [{row}, {col}], but must be finite");
        }
    }
    Ok(())
}
