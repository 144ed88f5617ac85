//! Rounds floats to low-bit weights, each to the nearest code.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{ops::Range, ptr::with_exposed_provenance};

use super::Packing;
use super::layout::STRIP_OUTPUTS;
use super::rows::{Row, in_parallel};
use crate::base::{Error, Matrix, Result, Tensor, require};
use crate::numeric::{DType, widen};
use crate::quant::codec::{Quantizer, Scaling, amax, extremes};
use crate::quant::formats::LowBit;
use crate::runtime::{Argument, Device, FLOATS};

impl Packing {
    /// Quantises `weight`, which is finite floats on the host with any strides, into `out`, which holds
    /// [`bytes`](Self::bytes). After an error, `out` holds nothing of use.
    pub fn quantize(&self, weight: Tensor<'_>, out: &mut [u8]) -> Result<()> {
        self.quantize_blocks(weight, 1, out)
    }

    /// The same, where each `block_rows` outputs of FP8 share their scales.
    #[doc(hidden)]
    pub fn quantize_blocks(&self, weight: Tensor<'_>, block_rows: usize, out: &mut [u8]) -> Result<()> {
        let Self { format, outputs, inputs, group_size, scale_dtype, zeros, .. } = *self;
        let (blocks, dtype) = (self.check_quantizing(&weight, block_rows, &Device::cpu())?, weight.dtype());
        let (data, amaxes) = (self.start_writing(out)?, Vec::from_iter((0..blocks.count).map(|_| AtomicU32::new(0))));
        if blocks.count > 0 {
            in_parallel(outputs, inputs, |outputs| {
                for_each_row(&weight, outputs, |output, values| {
                    for (group, values) in values.chunks(group_size.saturating_mul(blocks.groups)).enumerate() {
                        amaxes[blocks.index(output, group * blocks.groups)].fetch_max(amax(values).to_bits(), Relaxed);
                    }
                    Ok(())
                })
            })?;
        }
        in_parallel(outputs, inputs, |outputs| {
            let mut row = Row::new(*self);
            for_each_row(&weight, outputs, |output, values| {
                let groups = values.chunks(group_size).zip(row.codes.chunks_mut(group_size));
                for (group, ((values, codes), bits)) in groups.zip(&mut row.groups).enumerate() {
                    let block_amax =
                        (blocks.count > 0).then(|| f32::from_bits(amaxes[blocks.index(output, group)].load(Relaxed)));
                    let quantizer = Quantizer { dtype, scale_dtype, zeros, block_amax };
                    *bits = (format.codec().quantize)(quantizer, values, codes).ok_or_else(|| {
                        let (low, high) = extremes(values);
                        Error::Value(format!(
                            "`weight` runs from {low:e} to {high:e} in row {output}, which overflows {scale_dtype} \
                             scales; use smaller weights, or scales with a wider range"
                        ))
                    })?;
                }
                row.global_scale = row.groups[0][1];
                // SAFETY: each output belongs to one task.
                unsafe { row.write(&data, output) };
                Ok(())
            })
        })
    }

    pub(crate) fn check_quantizing(&self, weight: &Tensor<'_>, block_rows: usize, device: &Device) -> Result<Blocks> {
        let Self { format, outputs, inputs, .. } = *self;
        require!(!self.reordered, "the packing is `reordered`, but quantising keeps the inputs' order; leave that out");
        Argument::new("weight", weight, device, FLOATS)?.shaped(&[outputs, inputs], "the packing's")?;
        let is_fp8 = format == LowBit::Fp8Groups;
        require!(
            block_rows == 1 || is_fp8 && block_rows > 0,
            "`block_rows` is {block_rows}, but must be 1 for {format}"
        );
        require!(
            !is_fp8 || self.scale_dtype == DType::F32,
            "`scale_dtype` is {}, but quantising to {format} needs float32",
            self.scale_dtype
        );
        Ok(self.blocks(block_rows))
    }

    pub(crate) fn blocks(&self, block_rows: usize) -> Blocks {
        let is_nv = self.scaling() == Scaling::Nv;
        let (rows, groups) = if is_nv { (self.outputs, self.groups()) } else { (block_rows.clamp(1, self.outputs), 1) };
        let across = self.groups() / groups;
        Blocks { rows, groups, across, count: if rows > 1 || is_nv { self.outputs.div_ceil(rows) * across } else { 0 } }
    }
}

/// The blocks of several groups whose greatest magnitudes must be found first.
#[derive(Clone, Copy)]
pub(crate) struct Blocks {
    pub rows: usize,
    /// The groups of a row in one block.
    pub groups: usize,
    /// The blocks along a row.
    pub across: usize,
    /// 0 if each group stands alone.
    pub count: usize,
}

impl Blocks {
    fn index(&self, output: usize, group: usize) -> usize {
        output / self.rows * self.across + group / self.groups
    }
}

/// Calls `visit` with each of `outputs` and its values, which are finite.
fn for_each_row(
    weight: &Tensor<'_>,
    outputs: Range<usize>,
    mut visit: impl FnMut(usize, &[f32]) -> Result<()>,
) -> Result<()> {
    let inputs = weight.shape()[1];
    let mut strip = vec![0.0; STRIP_OUTPUTS.min(outputs.len()) * inputs];
    for first in outputs.clone().step_by(STRIP_OUTPUTS) {
        let outputs = first..outputs.end.min(first + STRIP_OUTPUTS);
        read_rows(weight, outputs.clone(), &mut strip);
        for (output, values) in outputs.zip(strip.chunks(inputs)) {
            check_finite(values, output).and_then(|()| visit(output, values))?;
        }
    }
    Ok(())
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
