//! int4 and int8, with a scale and optionally a zero for each group of inputs.

use crate::numeric::DType;
use crate::quant::codec::{Codec, Decoder, Element, Quantizer, Scaling, Zeros, encode, extremes, rounded};

pub(super) static INT4: Codec = Codec {
    names: &["int4"],
    saved_number: 1,
    element: Element::INT4,
    scaling: Scaling::PerGroup,
    quantize: quantize::<8>,
    decoder: INT4_DECODER,
    mixed_decoder: Some(Decoder { name: "Int4Mixed", staged_scale_bytes: 16, suits_small_m: true, ..INT4_DECODER }),
    fp8_decoder: Some(Decoder { name: "Int4Fp8", staged_scale_bytes: 16, ..INT4_DECODER }),
};
pub(crate) const INT4_DECODER: Decoder = Decoder {
    name: "Int4",
    header: "quant/formats/int4.cuh",
    code_bits: 4,
    staged_scale_bytes: 8,
    suits_small_m: false,
};

pub(super) static INT8: Codec = Codec {
    names: &["int8"],
    saved_number: 7,
    element: Element::INT8,
    scaling: Scaling::PerGroup,
    quantize: quantize::<128>,
    decoder: Decoder {
        name: "Int8",
        header: "quant/formats/bytes.cuh",
        code_bits: 8,
        staged_scale_bytes: 16,
        suits_small_m: true,
    },
    mixed_decoder: None,
    fp8_decoder: None,
};

/// Adding this leaves a small number, rounded to nearest even, in the low bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;
const F16_LEAST: f32 = 1.0 / (1 << 24) as f32;

/// `MIDDLE` is half of the number of codes.
fn quantize<const MIDDLE: u8>(quantizer: Quantizer, values: &[f32], codes: &mut [u8]) -> Option<[u32; 2]> {
    let ((low, high), last) = (extremes(values), 2.0 * f32::from(MIDDLE) - 1.0);
    let (scale, zero) = match quantizer.zeros {
        Zeros::Float => return quantizer.stored(with_float_zero(quantizer, [low, high], values, codes)),
        Zeros::Integer => {
            let (low, high) = (low.min(0.0), high.max(0.0));
            let scale = scale_for(f64::from(high) - f64::from(low), last, quantizer.scale_dtype);
            (scale, nearest(-low / scale, [0.0, last]))
        }
        Zeros::Symmetric => {
            (scale_for(2.0 * f64::from(high.abs().max(low.abs())), last, quantizer.scale_dtype), MIDDLE)
        }
    };
    let range = finite_range(quantizer, [-f32::from(zero), last - f32::from(zero)], scale, 0.0);
    encode(values, codes, |value| nearest(value / scale, range).wrapping_add(zero));
    quantizer.stored([scale, zero.into()])
}

/// For int4.
fn with_float_zero(quantizer: Quantizer, [low, high]: [f32; 2], values: &[f32], codes: &mut [u8]) -> [f32; 2] {
    let Quantizer { dtype, scale_dtype, .. } = quantizer;
    let bf16 = |value| rounded(value, DType::BF16);
    // To give torchao's bits, BF16 is rounded after every operation.
    let as_torchao = dtype == DType::BF16 && scale_dtype == DType::BF16;
    let scale = scale_for(f64::from(if as_torchao { bf16(high - low) } else { high - low }), 15.0, scale_dtype);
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

/// The scale with which the codes up to `last` span `range`.
fn scale_for(range: f64, last: f32, scale_dtype: DType) -> f32 {
    let scale = (range / f64::from(last)) as f32;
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
