//! Rounds floats to low-bit weights, each to the nearest code.

use std::{ops::Range, ptr::with_exposed_provenance};

use super::{
    LowBit, Packing, Zeros,
    layout::STRIP_OUTPUTS,
    rows::{Row, in_parallel},
};
use crate::{
    base::{
        error::{Error, Result, require},
        matrix::Matrix,
        tensor::Tensor,
    },
    numeric::{
        dtype::DType,
        float::{narrow, widen},
        scale::mx_value,
        small::SmallFloat,
    },
    runtime::{
        argument::{Argument, FLOATS},
        device::Device,
    },
};

/// Adding this leaves a small number, rounded to nearest even, in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
/// An FP6 row's greatest magnitude is taken to be at least this, as in torchao.
const FP6_LEAST_MAGNITUDE: f32 = 1e-12;
const F16_LEAST: f32 = 1.0 / (1 << 24) as f32;

impl Packing {
    /// Quantises `weight`, which is finite floats on the host with any strides, into `out`, which holds
    /// [`bytes`](Self::bytes). After an error, `out` holds nothing of use.
    pub fn quantize(&self, weight: Tensor<'_>, out: &mut [u8]) -> Result<()> {
        let Self { outputs, inputs, group_size, scale_dtype, .. } = *self;
        require!(!self.reordered, "the packing is `reordered`, but quantising keeps the inputs' order; leave that out");
        Argument::new("weight", &weight, &Device::cpu(), FLOATS)?.shaped(&[outputs, inputs], "the packing's")?;
        let (data, quantizer) = (self.start_writing(out)?, Quantizer { packing: *self, dtype: weight.dtype() });
        in_parallel(outputs, inputs, |outputs| {
            let (mut row, mut strip) = (Row::new(*self), vec![0.0; STRIP_OUTPUTS.min(outputs.len()) * inputs]);
            for first in outputs.clone().step_by(STRIP_OUTPUTS) {
                let outputs = first..outputs.end.min(first + STRIP_OUTPUTS);
                read_rows(&weight, outputs.clone(), &mut strip);
                for (output, values) in outputs.zip(strip.chunks(inputs)) {
                    check_finite(values, output)?;
                    let groups = values.chunks(group_size).zip(row.codes.chunks_mut(group_size));
                    for ((values, codes), bits) in groups.zip(&mut row.groups) {
                        *bits = quantizer.group(values, codes).ok_or_else(|| {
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

/// The least and the greatest of a multiple of 8 finite values.
fn extremes(values: &[f32]) -> (f32, f32) {
    let (mut lows, mut highs) = ([f32::MAX; 8], [f32::MIN; 8]);
    for eight in values.as_chunks::<8>().0 {
        for lane in 0..8 {
            lows[lane] = if eight[lane] < lows[lane] { eight[lane] } else { lows[lane] };
            highs[lane] = if eight[lane] > highs[lane] { eight[lane] } else { highs[lane] };
        }
    }
    (lows.into_iter().fold(f32::MAX, f32::min), highs.into_iter().fold(f32::MIN, f32::max))
}

#[inline(always)]
fn rounded(value: f32, dtype: DType) -> f32 {
    widen(narrow(value, dtype), dtype)
}

#[inline(always)]
fn encode(values: &[f32], codes: &mut [u8], code: impl Fn(f32) -> u8) {
    codes.iter_mut().zip(values).for_each(|(to, &value)| *to = code(value));
}

/// The nearest whole number from `low` to `high`, in two's complement.
#[inline(always)]
fn nearest(value: f32, [low, high]: [f32; 2]) -> u8 {
    let above = if value > low { value } else { low };
    (if above < high { above } else { high } + ROUNDER).to_bits() as u8
}

struct Quantizer {
    packing: Packing,
    /// The weights' type. No code is chosen that would overflow it.
    dtype: DType,
}

impl Quantizer {
    /// Writes a group's codes, and returns the bits of its scale and zero unless they overflow.
    fn group(&self, values: &[f32], codes: &mut [u8]) -> Option<[u32; 2]> {
        let (low, high) = extremes(values);
        let magnitude = high.abs().max(low.abs());
        if self.packing.format == LowBit::Mxfp4 {
            // The greatest magnitude falls in E2M1's last binade, from 4 to 8.
            let exponent = ((magnitude.to_bits() >> 23) as u8).saturating_sub(2);
            let multiplier = mx_value(254 - exponent);
            encode(values, codes, |value| SmallFloat::E2M1.round(value * multiplier));
            return Some([exponent.into(), 0]);
        }
        let scale_and_zero = match (self.packing.small_float(), self.packing.zeros) {
            (Some(kind), _) => [self.fp6(kind, magnitude, values, codes), 0.0],
            (None, Zeros::Float) => self.float_zero(low, high, values, codes),
            (None, Zeros::Integer) => {
                let (low, high) = (low.min(0.0), high.max(0.0));
                let scale = self.int4_scale(f64::from(high) - f64::from(low));
                self.integer_zero(scale, nearest(-low / scale, [0.0, 15.0]), values, codes)
            }
            (None, Zeros::Symmetric) => {
                self.integer_zero(self.int4_scale(2.0 * f64::from(magnitude)), 8, values, codes)
            }
        };
        let bits = scale_and_zero.map(|value| narrow(value, self.packing.scale_dtype));
        scale_and_zero.iter().all(|value| value.is_finite()).then_some(bits)
    }

    fn overflows(&self, weight: f32) -> bool {
        rounded(weight, self.dtype).is_infinite()
    }

    fn fp6(&self, kind: SmallFloat, magnitude: f32, values: &[f32], codes: &mut [u8]) -> f32 {
        let scale_dtype = self.packing.scale_dtype;
        // A scale that has underflowed becomes the least there is.
        let mut bits = narrow(magnitude.max(FP6_LEAST_MAGNITUDE) / kind.largest, scale_dtype).max(1);
        if widen(bits, scale_dtype).is_finite() && self.overflows(kind.largest * widen(bits, scale_dtype)) {
            bits -= 1;
        }
        let scale = widen(bits, scale_dtype);
        encode(values, codes, |value| kind.round(value / scale));
        scale
    }

    /// The scale with which 16 codes span `range`.
    fn int4_scale(&self, range: f64) -> f32 {
        let (scale, scale_dtype) = ((range / 15.0) as f32, self.packing.scale_dtype);
        if scale_dtype == DType::F16 && scale < half::f16::MIN_POSITIVE.to_f32() {
            // Subnormals are so far apart that rounding down would clip much of the range.
            return (scale / F16_LEAST).ceil().max(1.0) * F16_LEAST;
        }
        rounded(scale, scale_dtype).max(f32::MIN_POSITIVE)
    }

    /// Narrows a range of multiples of `scale` to those that do not overflow.
    fn finite_range(&self, [mut low, mut high]: [f32; 2], scale: f32, offset: f32) -> [f32; 2] {
        while low < 0.0 && self.overflows(low.mul_add(scale, offset)) {
            low += 1.0;
        }
        while high > 0.0 && self.overflows(high.mul_add(scale, offset)) {
            high -= 1.0;
        }
        [low, high]
    }

    fn integer_zero(&self, scale: f32, zero: u8, values: &[f32], codes: &mut [u8]) -> [f32; 2] {
        let range = self.finite_range([-f32::from(zero), f32::from(15 - zero)], scale, 0.0);
        encode(values, codes, |value| nearest(value / scale, range).wrapping_add(zero));
        [scale, zero.into()]
    }

    fn float_zero(&self, low: f32, high: f32, values: &[f32], codes: &mut [u8]) -> [f32; 2] {
        let scale_dtype = self.packing.scale_dtype;
        let bf16 = |value| rounded(value, DType::BF16);
        // To give torchao's bits, BF16 is rounded after every operation.
        let as_torchao = self.dtype == DType::BF16 && scale_dtype == DType::BF16;
        let scale = self.int4_scale(f64::from(if as_torchao { bf16(high - low) } else { high - low }));
        let zero = rounded(low + 8.0 * scale, scale_dtype);
        let (range, least) = (self.finite_range([-8.0, 7.0], scale, zero).map(|end| end + 8.0), zero - 8.0 * scale);
        if as_torchao {
            let least = bf16(least);
            encode(values, codes, |value| nearest(bf16(bf16(value - least) / scale), range));
        } else {
            encode(values, codes, |value| nearest((value - least) / scale, range));
        }
        [scale, zero]
    }
}
