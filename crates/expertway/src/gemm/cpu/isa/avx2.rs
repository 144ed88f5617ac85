//! AVX2 with FMA and F16C.
#![expect(unsafe_op_in_unsafe_fn, reason = "every function has the contract of `Simd`, and needs nothing else")]

use std::arch::x86_64::*;

use half::{bf16, f16};

use super::{MAX_LANES, Simd};

pub(super) fn is_available() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

pub(super) struct Avx2;

impl Simd for Avx2 {
    type Vector = __m256;
    const LANES: usize = 8;
    const REGISTERS: usize = 16;

    #[target_feature(enable = "avx2,fma,f16c")]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    #[inline(always)]
    unsafe fn splat(word: f32) -> __m256 {
        _mm256_set1_ps(word)
    }

    #[inline(always)]
    unsafe fn load(at: *const f32) -> __m256 {
        _mm256_loadu_ps(at)
    }

    #[inline(always)]
    unsafe fn load_bf16(at: *const bf16) -> __m256 {
        _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(at.cast()))))
    }

    #[inline(always)]
    unsafe fn load_f16(at: *const f16) -> __m256 {
        _mm256_cvtph_ps(_mm_loadu_si128(at.cast()))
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
    unsafe fn store(at: *mut f32, vector: __m256) {
        _mm256_storeu_ps(at, vector);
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
    unsafe fn add_to(at: *mut f32, vector: __m256) {
        Self::store(at, _mm256_add_ps(Self::load(at), vector));
    }

    #[inline(always)]
    unsafe fn multiply(a: __m256, b: __m256) -> __m256 {
        _mm256_mul_ps(a, b)
    }

    #[inline(always)]
    unsafe fn multiply_add(a: __m256, b: __m256, sums: __m256) -> __m256 {
        _mm256_fmadd_ps(a, b, sums)
    }

    #[inline(always)]
    unsafe fn sum(vector: __m256) -> f32 {
        let four = _mm_add_ps(_mm256_castps256_ps128(vector), _mm256_extractf128_ps::<1>(vector));
        let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
        _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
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
