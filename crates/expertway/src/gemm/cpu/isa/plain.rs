//! Any processor: arrays of four, which the compiler turns into its baseline vectors (SSE2, NEON).
#![expect(unsafe_op_in_unsafe_fn, reason = "every function has the contract of `Simd`, and needs nothing else")]

use std::array::from_fn;

use half::{bf16, f16};

use super::{MAX_LANES, Simd, operations};
use crate::numeric::widen_bf16;
use crate::quant::codec::Element;

pub struct Plain;

impl Simd for Plain {
    type Vector = [f32; 4];
    const LANES: usize = 4;
    const REGISTERS: usize = 16;

    #[inline(never)]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    operations! {
        splat(word: f32) -> [f32; 4] = [word; 4];
        load(at: *const f32) -> [f32; 4] = at.cast::<[f32; 4]>().read_unaligned();
        store(at: *mut f32, vector: [f32; 4]) = at.cast::<[f32; 4]>().write_unaligned(vector);
        add(a: [f32; 4], b: [f32; 4]) -> [f32; 4] = from_fn(|lane| a[lane] + b[lane]);
        multiply(a: [f32; 4], b: [f32; 4]) -> [f32; 4] = from_fn(|lane| a[lane] * b[lane]);
        sum(vector: [f32; 4]) -> f32 = (vector[0] + vector[2]) + (vector[1] + vector[3]);
        nibble(table: &Element, words: [f32; 4], index: usize) -> [f32; 4] = look_up(table, words, 4 * index);
        sextet(table: &Element, words: [f32; 4], index: usize) -> [f32; 4] = look_up(table, words, 8 * index + 2);
    }

    #[inline(always)]
    unsafe fn load_bf16(at: *const bf16) -> [f32; 4] {
        let [a, b, c, d] = at.cast::<[u16; 4]>().read_unaligned();
        [widen_bf16(a), widen_bf16(b), widen_bf16(c), widen_bf16(d)]
    }

    #[inline(always)]
    unsafe fn load_f16(at: *const f16) -> [f32; 4] {
        let [a, b, c, d] = at.cast::<[u16; 4]>().read_unaligned();
        [widen_f16(a), widen_f16(b), widen_f16(c), widen_f16(d)]
    }

    #[inline(always)]
    unsafe fn load_e4m3(at: *const u8) -> [f32; 4] {
        let [a, b, c, d] = at.cast::<[u8; 4]>().read_unaligned();
        [widen_e4m3(a), widen_e4m3(b), widen_e4m3(c), widen_e4m3(d)]
    }

    #[inline(always)]
    unsafe fn store_transposed(square: &[[f32; 4]; MAX_LANES], at: *mut f32, stride: usize) {
        (0..4).for_each(|lane| Self::store(at.add(lane * stride), from_fn(|vector| square[vector][lane])));
    }

    #[inline(always)]
    unsafe fn multiply_add(a: [f32; 4], b: [f32; 4], sums: [f32; 4]) -> [f32; 4] {
        [
            multiply_add(a[0], b[0], sums[0]),
            multiply_add(a[1], b[1], sums[1]),
            multiply_add(a[2], b[2], sums[2]),
            multiply_add(a[3], b[3], sums[3]),
        ]
    }

    #[inline(always)]
    unsafe fn load_quads([strip, _]: [*const u8; 2], line_bytes: usize) -> [[f32; 4]; 4] {
        let lines: [_; 4] = from_fn(|line| Self::load(strip.add(line * line_bytes).cast()));
        from_fn(|word| from_fn(|line| f32::from_bits(u32::from_le(lines[line][word].to_bits()))))
    }

    #[inline(always)]
    unsafe fn shift_left(words: [f32; 4], bits: usize) -> [f32; 4] {
        from_fn(|lane| f32::from_bits(words[lane].to_bits() << bits))
    }

    #[inline(always)]
    unsafe fn merge(a: [f32; 4], b: [f32; 4], mask: u8) -> [f32; 4] {
        let mask = u32::from_ne_bytes([mask; 4]);
        from_fn(|lane| f32::from_bits(a[lane].to_bits() & mask | b[lane].to_bits() & !mask))
    }
}

#[inline(always)]
fn look_up(table: &Element, [a, b, c, d]: [f32; 4], first_bit: usize) -> [f32; 4] {
    let value = |word: f32| table.floats[(word.to_bits() >> first_bit) as usize % table.floats.len()];
    [value(a), value(b), value(c), value(d)]
}

/// Fused where that is sure to be an instruction, and not a call.
#[inline(always)]
fn multiply_add(a: f32, b: f32, sum: f32) -> f32 {
    if cfg!(target_arch = "aarch64") { a.mul_add(b, sum) } else { a * b + sum }
}

/// With no branch or call, unlike `f16::to_f32`.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const EXPONENT_ONE: u32 = 1 << 23;
    let (sign, shifted) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
    // The exponent's bias goes from 15 to 127, and its largest value from 31 to 255.
    let normal = shifted + if shifted >= 31 * EXPONENT_ONE { 224 } else { 112 } * EXPONENT_ONE;
    let subnormal = f32::from_bits(shifted + 113 * EXPONENT_ONE) - f32::from_bits(113 * EXPONENT_ONE);
    f32::from_bits(sign | if shifted < EXPONENT_ONE { subnormal.to_bits() } else { normal })
}

/// A code shifted into an FP16's place is 2^-8 of its value.
#[inline(always)]
fn widen_e4m3(code: u8) -> f32 {
    let (sign, magnitude) = (u16::from(code & 0x80) << 8, u16::from(code & 0x7f) << 7);
    if code & 0x7f == 0x7f { f32::NAN } else { 256.0 * widen_f16(sign | magnitude) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_f16_widens_as_in_the_half_crate() {
        for bits in 0..=u16::MAX {
            let (got, want) = (widen_f16(bits), f16::from_bits(bits).to_f32());
            assert!(got.to_bits() == want.to_bits() || (got.is_nan() && want.is_nan()), "{bits:#x}");
        }
    }
}
