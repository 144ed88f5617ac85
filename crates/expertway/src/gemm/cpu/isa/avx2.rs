//! AVX2 with FMA and F16C.
#![expect(unsafe_op_in_unsafe_fn, reason = "every function has the contract of `Simd`, and needs nothing else")]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{MAX_LANES, Simd, operations};
use crate::quant::codec::Element;

pub fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

pub struct Avx2;

impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;
    const NIBBLE_GAIN: f32 = (1 << 25) as f32;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    operations! {
        splat(word: f32) -> __m256 = _mm256_set1_ps(word);
        load(at: *const f32) -> __m256 = _mm256_loadu_ps(at);
        load_f16(at: *const f16) -> __m256 = _mm256_cvtph_ps(_mm_loadu_si128(at.cast()));
        store(at: *mut f32, vector: __m256) = _mm256_storeu_ps(at, vector);
        add(a: __m256, b: __m256) -> __m256 = _mm256_add_ps(a, b);
        multiply(a: __m256, b: __m256) -> __m256 = _mm256_mul_ps(a, b);
        multiply_add(a: __m256, b: __m256, sums: __m256) -> __m256 = _mm256_fmadd_ps(a, b, sums);
    }

    #[inline(always)]
    unsafe fn load_bf16(at: *const bf16) -> __m256 {
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast()))))
    }

    /// A code shifted into an FP16's place is 2^-8 of its value. Widening leaves a copy of the sign in the exponent's
    /// top bit, which must be set only for a NaN: the one code from which adding 1 carries into that bit.
    #[inline(always)]
    unsafe fn load_e4m3(at: *const u8) -> __m256 {
        let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_loadl_epi64(at.cast())));
        let flip = _mm_and_si128(_mm_add_epi16(shifted, _mm_set1_epi16(1 << 7)), _mm_set1_epi16(1 << 14));
        _mm256_mul_ps(_mm256_cvtph_ps(_mm_xor_si128(shifted, flip)), Self::splat(256.0))
    }

    #[inline(always)]
    unsafe fn store_transposed(square: &[__m256; MAX_LANES], at: *mut f32, stride: usize) {
        let (top, bottom) = (transpose_quads(&square[..4]), transpose_quads(&square[4..8]));
        for lane in 0..4 {
            Self::store(at.add(lane * stride), _mm256_permute2f128_ps::<0x20>(top[lane], bottom[lane]));
            Self::store(at.add((lane + 4) * stride), _mm256_permute2f128_ps::<0x31>(top[lane], bottom[lane]));
        }
    }

    #[inline(always)]
    unsafe fn sum(vector: __m256) -> f32 {
        let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
    }

    #[inline(always)]
    unsafe fn load_quads([strip, _]: [*const u8; 2], line_bytes: usize) -> [__m256; 4] {
        let mut lines = [Self::splat(0.0); 4];
        for (line, quads) in lines.iter_mut().enumerate() {
            *quads = _mm256_loadu2_m128(strip.add((line + 4) * line_bytes).cast(), strip.add(line * line_bytes).cast());
        }
        transpose_quads(&lines)
    }

    #[inline(always)]
    unsafe fn shift_left(words: __m256, bits: usize) -> __m256 {
        _mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_castps_si256(words), _mm256_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    unsafe fn merge(a: __m256, b: __m256, mask: u8) -> __m256 {
        let mask = Self::splat(f32::from_ne_bytes([mask; 4]));
        _mm256_or_ps(_mm256_and_ps(mask, a), _mm256_andnot_ps(mask, b))
    }

    /// Four nibbles of a word share the lookup. A byte that is moved to the top of its word needs no sign extension.
    #[inline(always)]
    unsafe fn nibble(table: &Element, words: __m256, index: usize) -> __m256 {
        let shifted = _mm256_srlv_epi32(_mm256_castps_si256(words), _mm256_set1_epi32(index as i32 % 2 * 4));
        let doubled = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.doubled.as_ptr().cast()));
        let bytes = _mm256_shuffle_epi8(doubled, _mm256_and_si256(shifted, _mm256_set1_epi8(15)));
        let firsts = _mm256_slli_epi32::<24>(_mm256_setr_epi32(0, 4, 8, 12, 0, 4, 8, 12));
        let to_top = _mm256_or_si256(firsts, _mm256_set1_epi32((index as i32 / 2) << 24 | 0x80_8080));
        _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, to_top))
    }

    /// A code shifted into an FP16's fields is too small by a power of two, subnormals included. Bytes `index` and
    /// `index ^ 2` share that work.
    #[inline(always)]
    unsafe fn sextet(table: &Element, words: __m256, index: usize) -> __m256 {
        let (shift, bias) = (5 - table.exponent_bits as i32, (1 << (table.exponent_bits - 1)) - 1);
        let evens = _mm256_slli_epi16::<8>(_mm256_broadcastsi128_si256(_mm_setr_epi16(0, 4, 8, 12, 2, 6, 10, 14)));
        let to_top = _mm256_or_si256(evens, _mm256_set1_epi16((index as i16 % 2) << 8));
        let halves = _mm256_permute4x64_epi64::<0xd8>(_mm256_shuffle_epi8(_mm256_castps_si256(words), to_top));
        let fields = _mm256_set1_epi16(i16::MIN | 0x7c00 >> shift);
        let halves = _mm256_and_si256(_mm256_sra_epi16(halves, _mm_cvtsi32_si128(shift)), fields);
        let halves = if index < 2 { _mm256_castsi256_si128(halves) } else { _mm256_extracti128_si256::<1>(halves) };
        _mm256_mul_ps(_mm256_cvtph_ps(halves), Self::splat((1 << (15 - bias)) as f32))
    }
}

/// Transposes each 128-bit quad of four vectors by itself.
#[inline(always)]
unsafe fn transpose_quads(v: &[__m256]) -> [__m256; 4] {
    let (low_01, high_01) = (_mm256_unpacklo_ps(v[0], v[1]), _mm256_unpackhi_ps(v[0], v[1]));
    let (low_23, high_23) = (_mm256_unpacklo_ps(v[2], v[3]), _mm256_unpackhi_ps(v[2], v[3]));
    [
        _mm256_shuffle_ps::<0x44>(low_01, low_23),
        _mm256_shuffle_ps::<0xee>(low_01, low_23),
        _mm256_shuffle_ps::<0x44>(high_01, high_23),
        _mm256_shuffle_ps::<0xee>(high_01, high_23),
    ]
}
