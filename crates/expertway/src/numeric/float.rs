//! Conversions between FP32 and the 16-bit floats.

use half::{bf16, f16};

use super::dtype::DType;

/// A BF16 is the upper half of an FP32.
#[inline(always)]
pub(crate) fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to nearest even, with no branch, so that a loop of these is vectorised.
#[inline(always)]
pub(crate) fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
    (if value.is_nan() { u32::from(bf16::NAN.to_bits()) } else { rounded }) as u16
}

/// The bits of the nearest float of `dtype`.
#[inline(always)]
pub(crate) fn narrow(value: f32, dtype: DType) -> u32 {
    match dtype {
        DType::BF16 => round_to_bf16(value).into(),
        DType::F16 => f16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The float of `dtype` that has these bits.
#[inline(always)]
pub(crate) fn widen(bits: u32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => widen_bf16(bits as u16),
        DType::F16 => f16::from_bits(bits as u16).to_f32(),
        _ => f32::from_bits(bits),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounding_agrees_with_the_half_crate() {
        for upper in 0..=u32::from(u16::MAX) {
            for lower in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(upper << 16 | lower);
                let want = if value.is_nan() { bf16::NAN } else { bf16::from_f32(value) };
                assert_eq!(round_to_bf16(value), want.to_bits(), "{:#x}", value.to_bits());
            }
        }
    }
}
