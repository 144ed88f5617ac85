//! AVX-512 with BF16 dot products.
#![expect(unsafe_op_in_unsafe_fn, reason = "every function has the contract of `Simd`, and needs nothing else")]

#[cfg(not(emulate_avx512))]
use std::arch::x86_64::*;
use std::mem::transmute;

use half::{bf16, f16};

use super::avx2::Avx2;
#[cfg(emulate_avx512)]
use super::emulated::*;
use super::{MAX_LANES, Pairs, Simd, avx2, operations};
use crate::quant::codec::Element;

pub fn is_available() -> bool {
    let has_avx512 = is_x86_feature_detected!("avx512f")
        && is_x86_feature_detected!("avx512bw")
        && is_x86_feature_detected!("avx512dq")
        && is_x86_feature_detected!("avx512vl")
        && is_x86_feature_detected!("avx512bf16");
    avx2::is_available() && (has_avx512 || cfg!(emulate_avx512))
}

pub struct Avx512;

impl Simd for Avx512 {
    type Vector = __m512;
    const LANES: usize = 16;
    const REGISTERS: usize = 32;

    #[cfg_attr(not(emulate_avx512), target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"))]
    unsafe fn enter(work: impl FnOnce()) {
        work();
    }

    operations! {
        splat(word: f32) -> __m512 = _mm512_set1_ps(word);
        load(at: *const f32) -> __m512 = _mm512_loadu_ps(at);
        load_f16(at: *const f16) -> __m512 = _mm512_cvtph_ps(_mm256_loadu_si256(at.cast()));
        store(at: *mut f32, vector: __m512) = _mm512_storeu_ps(at, vector);
        add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        multiply(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        multiply_add(a: __m512, b: __m512, sums: __m512) -> __m512 = _mm512_fmadd_ps(a, b, sums);
    }

    #[inline(always)]
    unsafe fn load_bf16(at: *const bf16) -> __m512 {
        _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(at.cast()))))
    }

    /// As on AVX2.
    #[inline(always)]
    unsafe fn load_e4m3(at: *const u8) -> __m512 {
        let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(_mm_loadu_si128(at.cast())));
        let flip = _mm256_and_si256(_mm256_add_epi16(shifted, _mm256_set1_epi16(1 << 7)), _mm256_set1_epi16(1 << 14));
        _mm512_mul_ps(_mm512_cvtph_ps(_mm256_xor_si256(shifted, flip)), Self::splat(256.0))
    }

    #[inline(always)]
    unsafe fn store_transposed(square: &[__m512; MAX_LANES], at: *mut f32, stride: usize) {
        const EVEN_QUADS: i32 = 0x88;
        const ODD_QUADS: i32 = 0xdd;
        let (a, b) = (transpose_quads(&square[..4]), transpose_quads(&square[4..8]));
        let (c, d) = (transpose_quads(&square[8..12]), transpose_quads(&square[12..]));
        // Quad `q` of each of a[i], b[i], c[i] and d[i], in that order, makes up lane `4q + i`.
        for i in 0..4 {
            let (ab_02, ab_13) =
                (_mm512_shuffle_f32x4::<EVEN_QUADS>(a[i], b[i]), _mm512_shuffle_f32x4::<ODD_QUADS>(a[i], b[i]));
            let (cd_02, cd_13) =
                (_mm512_shuffle_f32x4::<EVEN_QUADS>(c[i], d[i]), _mm512_shuffle_f32x4::<ODD_QUADS>(c[i], d[i]));
            Self::store(at.add(i * stride), _mm512_shuffle_f32x4::<EVEN_QUADS>(ab_02, cd_02));
            Self::store(at.add((4 + i) * stride), _mm512_shuffle_f32x4::<EVEN_QUADS>(ab_13, cd_13));
            Self::store(at.add((8 + i) * stride), _mm512_shuffle_f32x4::<ODD_QUADS>(ab_02, cd_02));
            Self::store(at.add((12 + i) * stride), _mm512_shuffle_f32x4::<ODD_QUADS>(ab_13, cd_13));
        }
    }

    #[inline(always)]
    unsafe fn sum(vector: __m512) -> f32 {
        Avx2::sum(_mm256_add_ps(_mm512_extractf32x8_ps::<0>(vector), _mm512_extractf32x8_ps::<1>(vector)))
    }

    #[inline(always)]
    unsafe fn load_quads([first, second]: [*const u8; 2], line_bytes: usize) -> [__m512; 4] {
        let mut lines = [Self::splat(0.0); 4];
        for (line, quads) in lines.iter_mut().enumerate() {
            let (near, far) = (line * line_bytes, (line + 4) * line_bytes);
            *quads = _mm512_castps128_ps512(_mm_loadu_ps(first.add(near).cast()));
            *quads = _mm512_insertf32x4::<1>(*quads, _mm_loadu_ps(first.add(far).cast()));
            *quads = _mm512_insertf32x4::<2>(*quads, _mm_loadu_ps(second.add(near).cast()));
            *quads = _mm512_insertf32x4::<3>(*quads, _mm_loadu_ps(second.add(far).cast()));
        }
        transpose_quads(&lines)
    }

    #[inline(always)]
    unsafe fn shift_left(words: __m512, bits: usize) -> __m512 {
        _mm512_castsi512_ps(_mm512_sllv_epi32(_mm512_castps_si512(words), _mm512_set1_epi32(bits as i32)))
    }

    #[inline(always)]
    unsafe fn merge(a: __m512, b: __m512, mask: u8) -> __m512 {
        let mask = Self::splat(f32::from_ne_bytes([mask; 4]));
        _mm512_or_ps(_mm512_and_ps(mask, a), _mm512_andnot_ps(mask, b))
    }

    #[inline(always)]
    unsafe fn nibble(table: &Element, words: __m512, index: usize) -> __m512 {
        _mm512_permutexvar_ps(shift_right(words, 4 * index), Self::load(table.floats.as_ptr()))
    }

    #[inline(always)]
    unsafe fn sextet(table: &Element, words: __m512, index: usize) -> __m512 {
        let (low, high) = (Self::load(table.floats.as_ptr()), Self::load(table.floats[16..].as_ptr()));
        let sign = _mm512_and_ps(Self::shift_left(words, 24 - 8 * index), Self::splat(-0.0));
        _mm512_or_ps(_mm512_permutex2var_ps(low, shift_right(words, 8 * index + 2), high), sign)
    }
}

impl Pairs for Avx512 {
    #[inline(always)]
    unsafe fn load_pairs(first: *const bf16, second: *const bf16) -> __m512 {
        let low = _mm512_castsi512_ps(_mm512_cvtepu16_epi32(_mm256_loadu_si256(first.cast())));
        _mm512_or_ps(low, Self::load_bf16(second))
    }

    #[inline(always)]
    unsafe fn multiply_add_pairs(a: __m512, b: __m512, sums: __m512) -> __m512 {
        _mm512_dpbf16_ps(sums, transmute::<__m512, __m512bh>(a), transmute::<__m512, __m512bh>(b))
    }

    #[inline(always)]
    unsafe fn round_pairs(first: __m512, second: __m512) -> __m512 {
        const ALTERNATE: [u16; 32] = [
            0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14,
            30, 15, 31,
        ];
        let rounded = transmute::<__m512bh, __m512i>(_mm512_cvtne2ps_pbh(second, first));
        _mm512_castsi512_ps(_mm512_permutexvar_epi16(load_halves(&ALTERNATE), rounded))
    }

    #[inline(always)]
    unsafe fn nibble_pairs(table: &Element, words: __m512, index: usize) -> __m512 {
        _mm512_castsi512_ps(_mm512_permutexvar_epi16(shift_right(words, 4 * index), load_halves(&table.bf16_bits)))
    }

    #[inline(always)]
    unsafe fn sextet_pairs(table: &Element, words: __m512, index: usize) -> __m512 {
        let (low, high) = (load_halves(&table.bf16_bits), load_halves(&table.bf16_bits[32..]));
        _mm512_castsi512_ps(_mm512_permutex2var_epi16(low, shift_right(words, 8 * index + 2), high))
    }
}

#[inline(always)]
unsafe fn shift_right(words: __m512, bits: usize) -> __m512i {
    _mm512_srlv_epi32(_mm512_castps_si512(words), _mm512_set1_epi32(bits as i32))
}

/// The first 32.
#[inline(always)]
unsafe fn load_halves(halves: &[u16]) -> __m512i {
    _mm512_castps_si512(Avx512::load(halves.as_ptr().cast()))
}

/// Transposes each 128-bit quad of four vectors by itself.
#[inline(always)]
unsafe fn transpose_quads(v: &[__m512]) -> [__m512; 4] {
    let (low_01, high_01) = (_mm512_unpacklo_ps(v[0], v[1]), _mm512_unpackhi_ps(v[0], v[1]));
    let (low_23, high_23) = (_mm512_unpacklo_ps(v[2], v[3]), _mm512_unpackhi_ps(v[2], v[3]));
    [
        _mm512_shuffle_ps::<0x44>(low_01, low_23),
        _mm512_shuffle_ps::<0xee>(low_01, low_23),
        _mm512_shuffle_ps::<0x44>(high_01, high_23),
        _mm512_shuffle_ps::<0xee>(high_01, high_23),
    ]
}
