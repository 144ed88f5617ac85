//! Turns stored weights into vectors of words.
//!
//! A word is 32 bits: one FP32, or two BF16 of neighbouring inputs where the processor multiplies those in pairs. A
//! line is a run of weights that are adjacent in memory: one output's, or one input's when they are transposed.

use std::{marker::PhantomData, ptr::with_exposed_provenance};

use half::{bf16, f16};

use super::isa::{MAX_LANES, Pairs, Simd};
use crate::base::Scales;
use crate::numeric::BLOCK;
use crate::quant::weights::Weights;

/// The lines of one group's weights.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    first: *const u8,
    pub stride_bytes: usize,
    /// Starting at this group's.
    scales: Option<Scales>,
}

impl Lines {
    pub fn new(weights: &Weights, group: usize) -> Self {
        let bytes = weights.dtype.bytes();
        let first = with_exposed_provenance(weights.address + group * weights.group_stride * bytes);
        let scales = weights
            .scales()
            .map(|all| Scales { address: all.address + group * all.strides[0] * size_of::<f32>(), ..all });
        Self { first, stride_bytes: weights.stride * bytes, scales }
    }

    /// Where a weight lies, or would lie if it is out of range.
    #[inline(always)]
    pub fn at<D: Decoder>(self, line: usize, index: usize) -> *const u8 {
        self.first.wrapping_add(line.wrapping_mul(self.stride_bytes)).wrapping_add(D::bytes(index))
    }

    /// The scales along one output's line.
    #[inline(always)]
    pub fn scales<D: Decoder>(self, output: usize) -> LineScales {
        match self.scales {
            Some(Scales { address, block_lines, strides: [_, down, along] }) if D::SCALED => {
                let first = with_exposed_provenance::<f32>(address).wrapping_add(output / block_lines * down);
                LineScales { first, stride: along }
            }
            _ => LineScales { first: &1.0, stride: 0 },
        }
    }
}

/// The multiplier of each [`BLOCK`] inputs of a line.
#[derive(Clone, Copy)]
pub(super) struct LineScales {
    first: *const f32,
    stride: usize,
}

impl LineScales {
    /// # Safety
    /// The weights must have this line and `input`.
    #[inline(always)]
    pub unsafe fn at(self, input: usize) -> f32 {
        // SAFETY: by this function's contract.
        unsafe { *self.first.add(input / BLOCK * self.stride) }
    }
}

/// A weight format on an instruction set.
///
/// The unsafe functions need that instruction set, and the weights they name to be readable.
pub(super) trait Decoder: Sized {
    type Isa: Simd;
    /// The size of a stored weight.
    const BITS: usize;
    /// Whether weights come with scales.
    const SCALED: bool = false;
    /// Inputs in a word.
    const WORD_INPUTS: usize = 1;
    /// Inputs in a vector of words.
    const VECTOR_INPUTS: usize = Self::WORD_INPUTS * Self::Isa::LANES;

    #[inline(always)]
    fn bytes(weights: usize) -> usize {
        weights * Self::BITS / 8
    }

    /// The words of the next [`VECTOR_INPUTS`](Self::VECTOR_INPUTS) weights of a line, which share `scale`.
    unsafe fn decode(at: *const u8, scale: f32) -> Vector<Self>;

    /// Adds the products of each lane's words to `sums`.
    #[inline(always)]
    unsafe fn multiply_add(a: Vector<Self>, b: Vector<Self>, sums: Vector<Self>) -> Vector<Self> {
        // SAFETY: by the trait's contract.
        unsafe { Self::Isa::multiply_add(a, b, sums) }
    }

    /// One output's words from `input` on, in a line of which `inputs` are wanted. The rest are zero.
    #[inline(always)]
    unsafe fn along(lines: Lines, output: usize, input: usize, inputs: usize) -> Vector<Self> {
        let mut spare = Spare::default();
        // SAFETY: by the trait's contract.
        unsafe {
            let at = spare.pad::<Self>(lines.at::<Self>(output, input), inputs, Self::VECTOR_INPUTS);
            Self::decode(at, lines.scales::<Self>(output).at(input))
        }
    }

    /// The word at `input` of each transposed output from `output` on, of which `outputs` are wanted.
    #[inline(always)]
    unsafe fn across(lines: Lines, input: usize, output: usize, outputs: usize) -> Vector<Self> {
        let last = input + Self::WORD_INPUTS - 1;
        // SAFETY: by the trait's contract. Inputs come in multiples of 8, so a word's last line exists.
        unsafe { Self::interleave(lines.at::<Self>(input, output), lines.at::<Self>(last, output), outputs) }
    }

    /// Words whose first inputs lie along `first` and whose last along `last`, of which `words` are wanted. They have
    /// no scale.
    #[inline(always)]
    unsafe fn interleave(first: *const u8, _last: *const u8, words: usize) -> Vector<Self> {
        let mut spare = Spare::default();
        // SAFETY: by the trait's contract.
        unsafe { Self::decode(spare.pad::<Self>(first, words, Self::Isa::LANES), 1.0) }
    }
}

pub(super) type Vector<D> = <<D as Decoder>::Isa as Simd>::Vector;

/// Room for the end of a line that is shorter than a vector.
struct Spare(std::mem::MaybeUninit<[u32; MAX_LANES]>);

impl Default for Spare {
    #[inline(always)]
    fn default() -> Self {
        Self(std::mem::MaybeUninit::uninit())
    }
}

impl Spare {
    /// `at` if it has the `needed` weights, and otherwise a copy of those it `has` followed by zeros.
    #[inline(always)]
    unsafe fn pad<D: Decoder>(&mut self, at: *const u8, has: usize, needed: usize) -> *const u8 {
        if has >= needed {
            return at;
        }
        let copy = self.0.write([0; MAX_LANES]).as_mut_ptr().cast::<u8>();
        // SAFETY: the caller vouches for `has` weights, and `needed` of them fill at most a vector.
        unsafe { copy.copy_from_nonoverlapping(at, D::bytes(has)) };
        copy
    }
}

/// Floats of type `T`, each widened to FP32.
pub(super) struct Widened<S, T>(PhantomData<(S, T)>);

macro_rules! widened {
    ($($float:ty => $load:ident),+) => {$(
        impl<S: Simd> Decoder for Widened<S, $float> {
            type Isa = S;
            const BITS: usize = 8 * size_of::<$float>();

            #[inline(always)]
            unsafe fn decode(at: *const u8, _scale: f32) -> S::Vector {
                // SAFETY: by the trait's contract.
                unsafe { S::$load(at.cast()) }
            }
        }
    )+};
}
widened!(f32 => load, bf16 => load_bf16, f16 => load_f16);

/// E4M3, each times its block's scale in FP32. Such weights are never transposed.
pub(super) struct Rescaled<S>(PhantomData<S>);

impl<S: Simd> Decoder for Rescaled<S> {
    type Isa = S;
    const BITS: usize = 8;
    const SCALED: bool = true;

    #[inline(always)]
    unsafe fn decode(at: *const u8, scale: f32) -> S::Vector {
        // SAFETY: by the trait's contract.
        unsafe { S::multiply(S::load_e4m3(at), S::splat(scale)) }
    }
}

/// BF16, two to a word.
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
pub(super) struct Paired<S>(PhantomData<S>);

impl<S: Pairs> Decoder for Paired<S> {
    type Isa = S;
    const BITS: usize = 16;
    const WORD_INPUTS: usize = 2;

    #[inline(always)]
    unsafe fn decode(at: *const u8, _scale: f32) -> S::Vector {
        // SAFETY: by the trait's contract.
        unsafe { S::load(at.cast()) }
    }

    #[inline(always)]
    unsafe fn multiply_add(a: S::Vector, b: S::Vector, sums: S::Vector) -> S::Vector {
        // SAFETY: by the trait's contract.
        unsafe { S::multiply_add_pairs(a, b, sums) }
    }

    #[inline(always)]
    unsafe fn interleave(first: *const u8, last: *const u8, words: usize) -> S::Vector {
        let (mut first_spare, mut last_spare) = (Spare::default(), Spare::default());
        // SAFETY: by the trait's contract.
        unsafe {
            let first = first_spare.pad::<Self>(first, words, S::LANES);
            S::load_pairs(first.cast(), last_spare.pad::<Self>(last, words, S::LANES).cast())
        }
    }
}
