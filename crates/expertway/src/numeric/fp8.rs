//! FP8 numbers, and the cast that gives each block of a row its own scale. `fp8.cuh` is the same on a GPU.

use super::scale::ScaleRule;
use super::small::SmallFloat;

/// The elements that share a scale.
pub(crate) const BLOCK: usize = 128;

/// The bits of an 8-bit float: a sign, 4 of exponent and 3 of mantissa, with no infinity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E4M3(pub u8);

impl F8E4M3 {
    /// Rounds to nearest even, and saturates at ±448.
    pub fn from_f32(value: f32) -> Self {
        Self(SmallFloat::E4M3.round(value))
    }

    /// The exact value.
    pub fn to_f32(self) -> f32 {
        SmallFloat::E4M3.value(self.0)
    }
}

/// The bits of an 8-bit float: a sign, 5 of exponent and 2 of mantissa.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct F8E5M2(pub u8);

impl F8E5M2 {
    /// The exact value.
    pub fn to_f32(self) -> f32 {
        SmallFloat::E5M2.value(self.0)
    }
}

/// Casts a block, and returns the scale that restores it, which may be raised to a power of two.
pub(crate) fn cast_block(values: &[f32], out: &mut [F8E4M3], power_of_two: bool) -> f32 {
    let magnitude = values.iter().fold(0.0, |most: f32, value| most.max(value.abs()));
    let (multiplier, scale) = ScaleRule::deep_ep(power_of_two).scaling(magnitude);
    out.iter_mut().zip(values).for_each(|(out, value)| *out = F8E4M3::from_f32(value * multiplier));
    scale
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ends_of_the_range_have_their_known_codes() {
        assert_eq!([1, 8, 0x38, 0xfe].map(|code| F8E4M3(code).to_f32()), [1.0 / 512.0, 1.0 / 64.0, 1.0, -448.0]);
        assert_eq!([465.0, f32::NEG_INFINITY, -f32::NAN].map(|value| F8E4M3::from_f32(value).0), [0x7e, 0xfe, 0x7f]);
    }
}
