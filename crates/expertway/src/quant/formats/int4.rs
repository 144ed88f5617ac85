//! int4, with a scale and optionally a zero for each group of inputs.

use crate::numeric::DType;
use crate::quant::codec::{Codec, Decoder, Element, Quantizer, Scaling, Zeros, encode, extremes, rounded};

pub(super) static INT4: Codec = Codec {
    names: &["int4"],
    saved_number: 1,
    element: Element::INT4,
    scaling: Scaling::PerGroup,
    quantize,
    decoder: DECODER,
    mixed_decoder: Some(Decoder { name: "Int4Mixed", staged_scale_bytes: 16, ..DECODER }),
};
const DECODER: Decoder =
    Decoder { name: "Int4", header: "quant/formats/int4.cuh", code_bits: 4, staged_scale_bytes: 8 };

/// Adding this leaves a small number, rounded to nearest even, in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
const F16_LEAST: f32 = 1.0 / (1 << 24) as f32;

fn quantize(quantizer: Quantizer, values: &[f32], codes: &mut [u8]) -> Option<[u32; 2]> {
    let (low, high) = extremes(values);
    quantizer.stored(match quantizer.zeros {
        Zeros::Float => with_float_zero(quantizer, [low, high], values, codes),
        Zeros::Integer => {
            let (low, high) = (low.min(0.0), high.max(0.0));
            let scale = scale_for(f64::from(high) - f64::from(low), quantizer.scale_dtype);
            with_integer_zero(quantizer, scale, nearest(-low / scale, [0.0, 15.0]), values, codes)
        }
        Zeros::Symmetric => {
            let scale = scale_for(2.0 * f64::from(high.abs().max(low.abs())), quantizer.scale_dtype);
            with_integer_zero(quantizer, scale, 8, values, codes)
        }
    })
}

fn with_integer_zero(quantizer: Quantizer, scale: f32, zero: u8, values: &[f32], codes: &mut [u8]) -> [f32; 2] {
    let range = finite_range(quantizer, [-f32::from(zero), f32::from(15 - zero)], scale, 0.0);
    encode(values, codes, |value| nearest(value / scale, range).wrapping_add(zero));
    [scale, zero.into()]
}

fn with_float_zero(quantizer: Quantizer, [low, high]: [f32; 2], values: &[f32], codes: &mut [u8]) -> [f32; 2] {
    let Quantizer { dtype, scale_dtype, .. } = quantizer;
    let bf16 = |value| rounded(value, DType::BF16);
    // To give torchao's bits, BF16 is rounded after every operation.
    let as_torchao = dtype == DType::BF16 && scale_dtype == DType::BF16;
    let scale = scale_for(f64::from(if as_torchao { bf16(high - low) } else { high - low }), scale_dtype);
    let zero = rounded(low + 8.0 * scale, scale_dtype);
    let (range, least) = (finite_range(quantizer, [-8.0, 7.0], scale, zero).map(|end| end + 8.0), zero - 8.0 * scale);
    if as_torchao {
        let least = bf16(least);
        encode(values, codes, |value| nearest(bf16(bf16(value - least) / scale), range));
    } else {
        encode(values, codes, |value| nearest((value - least) / scale, range));
    }
    [scale, zero]
}

/// The scale with which 16 codes span `range`.
fn scale_for(range: f64, scale_dtype: DType) -> f32 {
    let scale = (range / 15.0) as f32;
    if scale_dtype == DType::F16 && scale < half::f16::MIN_POSITIVE.to_f32() {
        // Subnormals are so far apart that rounding down would clip much of the range.
        return (scale / F16_LEAST).ceil().max(1.0) * F16_LEAST;
    }
    rounded(scale, scale_dtype).max(f32::MIN_POSITIVE)
}

/// Narrows a range of multiples of `scale` to those that do not overflow.
fn finite_range(quantizer: Quantizer, [mut low, mut high]: [f32; 2], scale: f32, offset: f32) -> [f32; 2] {
    while low < 0.0 && quantizer.overflows(low.mul_add(scale, offset)) {
        low += 1.0;
    }
    while high > 0.0 && quantizer.overflows(high.mul_add(scale, offset)) {
        high -= 1.0;
    }
    [low, high]
}

/// The nearest whole number from `low` to `high`, in two's complement.
#[inline(always)]
fn nearest(value: f32, [low, high]: [f32; 2]) -> u8 {
    let above = if value > low { value } else { low };
    (if above < high { above } else { high } + ROUNDER).to_bits() as u8
}
