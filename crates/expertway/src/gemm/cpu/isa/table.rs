//! What each code stands for before it is scaled, in the forms that the instruction sets look it up in.

use crate::{numeric::small::SmallFloat, quant::packed::LowBit};

const CODES: usize = 64;

/// Every value is exact in each form. Those of 4-bit codes repeat, so that the bits above a code do not matter.
#[repr(C, align(64))]
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(in crate::gemm::cpu) struct Table {
    pub floats: [f32; CODES],
    pub bf16_bits: [u16; CODES],
    /// Twice the value of each 4-bit code.
    pub doubled: [i8; 16],
    /// Of a 6-bit code.
    pub exponent_bits: u32,
}

impl Table {
    pub fn of(format: LowBit) -> &'static Self {
        match format {
            LowBit::Int4 => &const { Self::new(None, 0) },
            LowBit::Fp6E3M2 => &const { Self::new(Some(SmallFloat::E3M2), 3) },
            LowBit::Fp6E2M3 => &const { Self::new(Some(SmallFloat::E2M3), 2) },
            LowBit::Mxfp4 => &const { Self::new(Some(SmallFloat::E2M1), 2) },
        }
    }

    /// Without a `kind`, the values are -8 to 7.
    const fn new(kind: Option<SmallFloat>, exponent_bits: u32) -> Self {
        let mut table = Self { floats: [0.0; CODES], bf16_bits: [0; CODES], doubled: [0; 16], exponent_bits };
        let mut code = 0;
        while code < CODES {
            let value = match kind {
                Some(kind) => kind.finite_value(code as u8),
                None => (code % 16) as f32 - 8.0,
            };
            table.floats[code] = value;
            table.bf16_bits[code] = (value.to_bits() >> 16) as u16;
            table.doubled[code % 16] = (2.0 * value) as i8;
            code += 1;
        }
        table
    }
}
