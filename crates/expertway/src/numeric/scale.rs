//! How the greatest magnitude in a block becomes its scale. `scale.cuh` is the same on a GPU.

use half::{bf16, f16};

use super::dtype::DType;
pub(crate) use crate::params::ScaleRule;
impl ScaleRule {
    /// DeepEP's cast to E4M3, which is how activations meet FP8 weights outside training.
    pub const fn deep_ep(power_of_two: bool) -> Self {
        Self {
            largest: 448.0,
            least_magnitude: 1e-4,
            overflow: f32::MAX,
            infinite_scale: f32::INFINITY,
            power_of_two: power_of_two as u32,
            deep_ep: 1,
        }
    }

    /// `overflow` is the greatest finite value of the input's type for blocks, and of FP32 for a whole tensor.
    pub const fn transformer_engine(largest: f32, epsilon: f32, overflow: f32, power_of_two: bool) -> Self {
        Self {
            largest,
            least_magnitude: epsilon,
            overflow,
            infinite_scale: 1.0,
            power_of_two: power_of_two as u32,
            deep_ep: 0,
        }
    }

    /// The rule of training. An infinity's code saturates, so its scale is NaN, and no product of it is finite.
    pub const fn passing_overflow(self) -> Self {
        Self { infinite_scale: f32::NAN, ..self }
    }

    /// What a block's values are multiplied by before they are rounded, and the scale that restores them.
    pub fn scaling(&self, magnitude: f32) -> (f32, f32) {
        let magnitude = magnitude.max(self.least_magnitude);
        let quotient = self.largest / magnitude;
        if self.deep_ep != 0 {
            let scale = magnitude * (1.0 / self.largest);
            let raised = f32::from_bits((scale.to_bits() + 0x7f_ffff) & 0x7f80_0000);
            return if self.power_of_two != 0 { (1.0 / raised, raised) } else { (quotient, scale) };
        }
        if magnitude == 0.0 || magnitude.is_infinite() {
            return (1.0, if magnitude == 0.0 { 1.0 } else { self.infinite_scale });
        }
        let finite = if quotient.is_infinite() { self.overflow } else { quotient };
        let multiplier = if self.power_of_two != 0 { f32::from_bits(finite.to_bits() & 0x7f80_0000) } else { finite };
        (multiplier, 1.0 / multiplier)
    }
}

/// Of a float type.
pub(crate) fn greatest_finite(dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => bf16::MAX.to_f32(),
        DType::F16 => f16::MAX.to_f32(),
        _ => f32::MAX,
    }
}

/// MXFP8's scale for a block: the byte `b` that stands for 2^(b - 127).
pub(crate) fn mx_exponent(magnitude: f32, largest: f32) -> u8 {
    let bits = (magnitude * (1.0 / largest)).to_bits();
    if bits <= 0x40_0000 { 0 } else { ((bits + 0x7f_ffff) >> 23).min(0xfe) as u8 }
}

/// 2^(byte - 127), or NaN for 0xff.
pub(crate) fn mx_value(byte: u8) -> f32 {
    f32::from_bits(u32::from(byte) << 23 | if byte == 0 || byte == 0xff { 0x40_0000 } else { 0 })
}
