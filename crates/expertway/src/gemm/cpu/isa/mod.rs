//! The instruction sets.

#[cfg(target_arch = "x86_64")]
pub(super) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(super) mod avx512;
#[cfg(all(target_arch = "x86_64", emulate_avx512))]
pub(super) mod emulated;
pub(super) mod plain;

use crate::quant::codec::Element;
use half::{bf16, f16};

pub(super) const CACHE_LINE: usize = 64;
/// The most words in a vector.
pub(super) const MAX_LANES: usize = 16;

/// Operations on vectors of 32-bit words.
///
/// Each needs the processor to have the instructions, and its pointers to be valid for a vector's worth of elements.
/// They need no alignment.
pub(super) trait Simd {
    type Vector: Copy;
    const LANES: usize;
    const REGISTERS: usize;
    /// The power of two that [`nibble`](Self::nibble) multiplies values by.
    const NIBBLE_GAIN: f32 = 1.0;

    /// Calls `work`, which is compiled for this instruction set if it is `#[inline(always)]`, as must be all that it
    /// calls on the way to the other functions here.
    unsafe fn enter(work: impl FnOnce());

    unsafe fn splat(word: f32) -> Self::Vector;
    unsafe fn load(at: *const f32) -> Self::Vector;
    unsafe fn load_bf16(at: *const bf16) -> Self::Vector;
    unsafe fn load_f16(at: *const f16) -> Self::Vector;
    /// Exactly, subnormals and NaNs included.
    unsafe fn load_e4m3(at: *const u8) -> Self::Vector;
    unsafe fn store(at: *mut f32, vector: Self::Vector);
    /// Stores lane `i` of the first [`LANES`](Self::LANES) vectors of `square` at `at + i * stride`, for every `i`.
    unsafe fn store_transposed(square: &[Self::Vector; MAX_LANES], at: *mut f32, stride: usize);
    unsafe fn add(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    unsafe fn multiply(a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + sums`.
    unsafe fn multiply_add(a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector;
    /// Adds the lanes, in a fixed order.
    unsafe fn sum(vector: Self::Vector) -> f32;

    /// Four words of each of [`LANES`](Self::LANES) lines, a line to a lane. Eight lines start at each of `strips`.
    unsafe fn load_quads(strips: [*const u8; 2], line_bytes: usize) -> [Self::Vector; 4];
    unsafe fn shift_left(words: Self::Vector, bits: usize) -> Self::Vector;
    /// In each byte, the bits of `a` that `mask` has, and the others of `b`.
    unsafe fn merge(a: Self::Vector, b: Self::Vector, mask: u8) -> Self::Vector;
    /// The value of the 4-bit code in nibble `index` of each word.
    unsafe fn nibble(table: &Element, words: Self::Vector, index: usize) -> Self::Vector;
    /// The value of the 6-bit code at the top of byte `index` of each word.
    unsafe fn sextet(table: &Element, words: Self::Vector, index: usize) -> Self::Vector;

    /// Applies `change` to the bits of each word. With no branch in that, the compiler keeps them in a vector.
    #[inline(always)]
    unsafe fn map(words: Self::Vector, change: impl Fn(u32) -> f32) -> Self::Vector {
        let mut lanes = [0.0; MAX_LANES];
        // SAFETY: by the trait's contract.
        unsafe {
            Self::store(lanes.as_mut_ptr(), words);
            for lane in &mut lanes[..Self::LANES] {
                *lane = change(lane.to_bits());
            }
            Self::load(lanes.as_ptr())
        }
    }

    #[inline(always)]
    unsafe fn add_to(at: *mut f32, vector: Self::Vector) {
        // SAFETY: by the trait's contract.
        unsafe { Self::store(at, Self::add(Self::load(at), vector)) }
    }
}

/// Implements the operations that map straight onto an instruction or two.
macro_rules! operations {
    ($($name:ident($($argument:ident: $type:ty),+) $(-> $result:ty)? = $body:expr;)+) => {$(
        #[inline(always)]
        unsafe fn $name($($argument: $type),+) $(-> $result)? {
            $body
        }
    )+};
}
use operations;

/// Runs an expression through [`Simd::enter`], so that it is compiled for that instruction set.
macro_rules! enter {
    ($isa:ty, $work:expr) => {
        <$isa as $crate::gemm::cpu::isa::Simd>::enter(
            #[inline(always)]
            || $work,
        )
    };
}
pub(super) use enter;

/// Operations on words that hold two BF16, the first in the low half.
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub(super) trait Pairs: Simd {
    /// Pairs each element at `first` with the one in the same place at `second`.
    unsafe fn load_pairs(first: *const bf16, second: *const bf16) -> Self::Vector;
    /// Adds both products of each lane to its FP32 sum.
    unsafe fn multiply_add_pairs(a: Self::Vector, b: Self::Vector, sums: Self::Vector) -> Self::Vector;
    /// Rounds to nearest even, and pairs each lane of `first` with that of `second`.
    unsafe fn round_pairs(first: Self::Vector, second: Self::Vector) -> Self::Vector;
    /// As [`nibble`](Simd::nibble), in each half of a word and with no gain.
    unsafe fn nibble_pairs(table: &Element, words: Self::Vector, index: usize) -> Self::Vector;
    /// As [`sextet`](Simd::sextet), in each half of a word.
    unsafe fn sextet_pairs(table: &Element, words: Self::Vector, index: usize) -> Self::Vector;
}

/// Asks for the cache line at any address, valid or not, to be brought near.
#[inline(always)]
pub(super) fn prefetch(at: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(at.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = at;
}
