//! Floats of 8, 6 and 4 bits whose kind is known only at run time. `small.cuh` is the same on a GPU.

pub(crate) use crate::params::SmallFloat;

impl SmallFloat {
    pub const E4M3: Self = Self { largest: 448.0, least_normal: 1.0 / 64.0, dropped_bits: 20, bits: 8 };
    pub const E5M2: Self = Self { largest: 57344.0, least_normal: 1.0 / 16384.0, dropped_bits: 21, bits: 8 };
    pub const E3M2: Self = Self { largest: 28.0, least_normal: 0.25, dropped_bits: 21, bits: 6 };
    pub const E2M3: Self = Self { largest: 7.5, least_normal: 1.0, dropped_bits: 20, bits: 6 };
    pub const E2M1: Self = Self { largest: 6.0, least_normal: 1.0, dropped_bits: 22, bits: 4 };

    pub const fn exponent_bits(self) -> u32 {
        self.bits - 1 - (23 - self.dropped_bits)
    }

    pub fn per_byte(self) -> usize {
        8 / self.bits as usize
    }

    /// Rounds to nearest even, and saturates. NaN becomes the highest positive code, which in E2M1 is 6.
    ///
    /// It has no branch, so that a loop of these is vectorised.
    #[inline(always)]
    pub fn round(self, value: f32) -> u8 {
        let sign_bit = 1 << (self.bits - 1);
        let magnitude = if value.abs() < self.largest { value.abs() } else { self.largest };
        let normal = if magnitude > self.least_normal { magnitude } else { self.least_normal };
        let binade = normal.to_bits() & 0x7f80_0000;
        // The last place of `shifter` is the spacing of the codes in this binade, so the sum does the rounding.
        let shifter = binade + (self.dropped_bits << 23);
        let steps = (magnitude + f32::from_bits(shifter)).to_bits() - shifter;
        let code = steps + ((binade - self.least_normal.to_bits()) >> self.dropped_bits);
        (if value.is_nan() { sign_bit - 1 } else { code | value.to_bits() >> (32 - self.bits) & sign_bit }) as u8
    }

    /// The exact value of the code in the low bits.
    pub fn value(self, code: u8) -> f32 {
        match self {
            Self::E4M3 if code & 0x7f == 0x7f => f32::NAN,
            Self::E5M2 => half::f16::from_bits(u16::from(code) << 8).to_f32(),
            _ => self.finite_value(code),
        }
    }

    /// The same for a code that is a number, as all are in the kinds of fewer than 8 bits.
    pub const fn finite_value(self, code: u8) -> f32 {
        let (sign_bit, binade_codes) = (1 << (self.bits - 1), 1 << (23 - self.dropped_bits));
        let steps = code as u32 & (sign_bit - 1);
        let magnitude = if steps < binade_codes {
            self.least_normal * steps as f32 / binade_codes as f32
        } else {
            f32::from_bits(self.least_normal.to_bits() + ((steps - binade_codes) << self.dropped_bits))
        };
        if code as u32 & sign_bit == 0 { magnitude } else { -magnitude }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_round_to_the_nearest_code_and_ties_to_the_even_one() {
        let finite = [(SmallFloat::E3M2, 31), (SmallFloat::E2M3, 31), (SmallFloat::E2M1, 7)];
        for (kind, last) in [(SmallFloat::E4M3, 0x7e), (SmallFloat::E5M2, 0x7b)].into_iter().chain(finite) {
            let sign = 1 << (kind.bits - 1);
            for code in (0..last).chain(sign..sign + last) {
                let [low, high] = [code, code + 1].map(|code| kind.value(code));
                let middle = ((low + high) / 2.0).to_bits();
                let rounded = [low.to_bits(), middle - 1, middle, middle + 1].map(|x| kind.round(f32::from_bits(x)));
                assert_eq!(rounded, [code, code, code + code % 2, code + 1]);
            }
            let extremes = [kind.largest, f32::MAX, f32::NEG_INFINITY, -f32::NAN].map(|value| kind.round(value));
            assert_eq!(extremes, [last, last, sign + last, sign - 1]);
        }
    }
}
