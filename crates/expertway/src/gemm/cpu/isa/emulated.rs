//! The AVX-512 and AMX instructions that we use, in scalar code. Built with `--cfg emulate_avx512`, they stand in for
//! the real ones, so that a processor with only AVX2 can run the tests on those instruction sets.
#![allow(non_camel_case_types, unsafe_op_in_unsafe_fn, clippy::undocumented_unsafe_blocks)]

pub(super) use std::arch::x86_64::*;
use std::{array::from_fn, cell::RefCell, mem::transmute};

pub(super) type __m512 = [f32; 16];
pub(super) type __m512i = __m512;
pub(super) type __m512bh = [u16; 32];

macro_rules! lanewise {
    ($($name:ident $(<$imm:ident>)? ($($arg:ident: $type:ty),+) = |$i:pat_param| $lane:expr;)+) => {$(
        pub(super) unsafe fn $name $(<const $imm: i32>)? ($($arg: $type),+) -> __m512 {
            from_fn(|$i| $lane)
        }
    )+};
}

lanewise! {
    _mm512_set1_ps(word: f32) = |_| word;
    _mm512_loadu_ps(at: *const f32) = |i| at.add(i).read_unaligned();
    _mm512_castsi512_ps(a: __m512) = |i| a[i];
    _mm512_cvtepu16_epi32(a: __m256i) = |i| f32::from_bits(transmute::<__m256i, [u16; 16]>(a)[i].into());
    _mm512_cvtph_ps(a: __m256i) = |i| transmute::<__m256i, [half::f16; 16]>(a)[i].to_f32();
    _mm512_slli_epi32<BITS>(a: __m512) = |i| f32::from_bits(a[i].to_bits() << BITS);
    _mm512_or_ps(a: __m512, b: __m512) = |i| f32::from_bits(a[i].to_bits() | b[i].to_bits());
    _mm512_and_ps(a: __m512, b: __m512) = |i| f32::from_bits(a[i].to_bits() & b[i].to_bits());
    _mm512_andnot_ps(a: __m512, b: __m512) = |i| f32::from_bits(!a[i].to_bits() & b[i].to_bits());
    _mm512_set1_epi32(word: i32) = |_| f32::from_bits(word as u32);
    _mm512_castps_si512(a: __m512) = |i| a[i];
    _mm512_sllv_epi32(a: __m512, bits: __m512) = |i| f32::from_bits(a[i].to_bits() << bits[i].to_bits());
    _mm512_srlv_epi32(a: __m512, bits: __m512) = |i| f32::from_bits(a[i].to_bits() >> bits[i].to_bits());
    _mm512_castps128_ps512(a: __m128) = |i| if i < 4 { quad(a)[i] } else { f32::NAN };
    _mm512_insertf32x4<QUAD>(a: __m512, b: __m128) = |i| if i / 4 == QUAD as usize { quad(b)[i % 4] } else { a[i] };
    _mm512_permutexvar_ps(at: __m512, a: __m512) = |i| a[at[i].to_bits() as usize % 16];
    _mm512_permutex2var_ps(a: __m512, at: __m512, b: __m512) = |i| word_of([&a, &b], at[i].to_bits());
    _mm512_permutexvar_epi16(at: __m512, a: __m512) = |i| halves_of([&a, &a], at[i].to_bits());
    _mm512_permutex2var_epi16(a: __m512, at: __m512, b: __m512) = |i| halves_of([&a, &b], at[i].to_bits());
    _mm512_add_ps(a: __m512, b: __m512) = |i| a[i] + b[i];
    _mm512_mul_ps(a: __m512, b: __m512) = |i| a[i] * b[i];
    _mm512_fmadd_ps(a: __m512, b: __m512, c: __m512) = |i| a[i].mul_add(b[i], c[i]);
    _mm512_unpacklo_ps(a: __m512, b: __m512) = |i| [a, b][i % 2][i / 4 * 4 + i % 4 / 2];
    _mm512_unpackhi_ps(a: __m512, b: __m512) = |i| [a, b][i % 2][i / 4 * 4 + i % 4 / 2 + 2];
    _mm512_shuffle_ps<ORDER>(a: __m512, b: __m512) = |i| [a, b][i % 4 / 2][i / 4 * 4 + field(ORDER, i % 4)];
    _mm512_shuffle_f32x4<ORDER>(a: __m512, b: __m512) = |i| [a, b][i / 8][field(ORDER, i / 4) * 4 + i % 4];
    _mm512_dpbf16_ps(sums: __m512, a: __m512bh, b: __m512bh) = |i| add_pair(sums[i], &a[2 * i..], &b[2 * i..]);
}

fn field(order: i32, index: usize) -> usize {
    (order >> (2 * index) & 3) as usize
}

unsafe fn quad(a: __m128) -> [f32; 4] {
    transmute(a)
}

fn word_of(tables: [&__m512; 2], index: u32) -> f32 {
    tables[index as usize / 16 % 2][index as usize % 16]
}

/// Each half of `indices` picks one of the tables' 64 halves.
fn halves_of(tables: [&__m512; 2], indices: u32) -> f32 {
    let half = |index: u32| word_of(tables, index / 2).to_bits() >> (index % 2 * 16) & 0xffff;
    f32::from_bits(half(indices) | half(indices >> 16) << 16)
}

pub(super) unsafe fn _mm512_cvtne2ps_pbh(high: __m512, low: __m512) -> __m512bh {
    from_fn(|i| half::bf16::from_f32(if i < 16 { low[i] } else { high[i - 16] }).to_bits())
}

fn add_pair(sum: f32, a: &[u16], b: &[u16]) -> f32 {
    let widen = crate::numeric::float::widen_bf16;
    sum + widen(a[1]) * widen(b[1]) + widen(a[0]) * widen(b[0])
}

pub(super) unsafe fn _mm512_storeu_ps(at: *mut f32, a: __m512) {
    at.cast::<__m512>().write_unaligned(a);
}

pub(super) unsafe fn _mm512_extractf32x8_ps<const HALF: usize>(a: __m512) -> __m256 {
    _mm256_loadu_ps(a[8 * HALF..].as_ptr())
}

thread_local! {
    /// `None` until they are configured.
    static TILES: RefCell<Option<[[__m512; 16]; 8]>> = const { RefCell::new(None) };
}

pub mod tile {
    use super::*;

    pub unsafe fn configure<Config>(_: &Config) {
        TILES.set(Some([[[0.0; 16]; 16]; 8]));
    }

    pub unsafe fn release() {
        TILES.set(None);
    }

    pub unsafe fn load<const TILE: usize>(at: *const f32, stride: usize) {
        TILES.with_borrow_mut(|tiles| {
            tiles.as_mut().unwrap()[TILE] = from_fn(|row| _mm512_loadu_ps(at.add(row * stride)))
        });
    }

    pub unsafe fn store<const TILE: usize>(at: *mut f32, stride: usize) {
        let rows = TILES.with_borrow(|tiles| tiles.as_ref().unwrap()[TILE]);
        (0..16).for_each(|row| _mm512_storeu_ps(at.add(row * stride), rows[row]));
    }

    pub unsafe fn multiply_add<const SUMS: usize, const A: usize, const B: usize>() {
        TILES.with_borrow_mut(|tiles| {
            let tiles = tiles.as_mut().unwrap();
            let [a, b] = [A, B].map(|tile| transmute::<[__m512; 16], [__m512bh; 16]>(tiles[tile]));
            for (sums, a) in tiles[SUMS].iter_mut().zip(&a) {
                for (col, sum) in sums.iter_mut().enumerate() {
                    *sum = (0..16).fold(*sum, |sum, word| add_pair(sum, &a[2 * word..], &b[word][2 * col..]));
                }
            }
        });
    }
}
