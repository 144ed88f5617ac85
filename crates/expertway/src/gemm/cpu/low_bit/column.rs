//! Reads a packed matrix a column at a time: as many outputs as a vector has lanes, each output in its own lane.
//!
//! The words of a k-block are transposed while they are still packed, which is an eighth of the work of transposing
//! weights. Scales then load as they are stored, and a row's inputs are broadcast in their natural order.

use half::{bf16, f16};

use crate::gemm::cpu::decode::{Decoder, Paired, Vector, Widened};
use crate::gemm::cpu::isa::{CACHE_LINE, Pairs, Simd, prefetch};
use crate::numeric::{DType, SmallFloat, mx_value};
use crate::quant::codec::{Element, Zeros};
use crate::quant::packed::Packing;
use crate::quant::packed::layout::{Layout, STRIP_OUTPUTS};

/// The GPU lanes of the packed layout. They are called seats here, since "lane" means an element of a vector.
pub(super) const SEATS: usize = 4;
/// Eighths in half a k-block, which is the step in which the loops change scales.
pub(super) const HALF_EIGHTHS: usize = 4;

/// A [`Decoder`] whose words can also be made from codes. The functions need its instruction set.
pub(in crate::gemm::cpu) trait FromCodes: Decoder {
    /// A word whose inputs are all 1.
    const ONES: f32;
    /// What [`codes`](Self::codes) multiplies the values of 4-bit codes by.
    const NIBBLE_GAIN: f32;

    /// The unscaled word that starts at the even or the `odd` input of an eighth, from the packed `word` that has it.
    unsafe fn codes<const BITS: usize>(table: &Element, word: Vector<Self>, eighth: usize, odd: usize) -> Vector<Self>;

    /// Stores the weights of an even input and of the next as words that lie `stride` apart.
    unsafe fn store_weights(weights: [Vector<Self>; 2], at: *mut f32, stride: usize);
}

impl<S: Simd> FromCodes for Widened<S, f32> {
    const ONES: f32 = 1.0;
    const NIBBLE_GAIN: f32 = S::NIBBLE_GAIN;

    #[inline(always)]
    unsafe fn codes<const BITS: usize>(table: &Element, word: S::Vector, eighth: usize, odd: usize) -> S::Vector {
        // SAFETY: by the trait's contract.
        unsafe {
            let shift = 8 * (eighth % 2 * 2 + odd);
            match BITS {
                4 => S::nibble(table, word, eighth + 4 * odd),
                6 => S::sextet(table, word, eighth % 2 + 2 * odd),
                _ if table.is_integer() => S::map(
                    word,
                    #[inline(always)]
                    |bits| ((bits >> shift & 0xff) as i32 - 128) as f32,
                ),
                _ => S::map(
                    word,
                    #[inline(always)]
                    |bits| e4m3_value(bits >> shift),
                ),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_weights([even, odd]: [S::Vector; 2], at: *mut f32, stride: usize) {
        // SAFETY: by the trait's contract.
        unsafe {
            S::store(at, even);
            S::store(at.add(stride), odd);
        }
    }
}

impl<S: Pairs> FromCodes for Paired<S> {
    const ONES: f32 = f32::from_bits(0x3f80_3f80);
    const NIBBLE_GAIN: f32 = 1.0;

    #[inline(always)]
    unsafe fn codes<const BITS: usize>(table: &Element, word: S::Vector, eighth: usize, _odd: usize) -> S::Vector {
        // SAFETY: by the trait's contract.
        unsafe {
            match BITS {
                4 => S::nibble_pairs(table, word, eighth),
                6 => S::sextet_pairs(table, word, eighth % 2),
                _ => S::round_pairs(
                    Widened::<S, f32>::codes::<BITS>(table, word, eighth, 0),
                    Widened::<S, f32>::codes::<BITS>(table, word, eighth, 1),
                ),
            }
        }
    }

    #[inline(always)]
    unsafe fn store_weights([even, odd]: [S::Vector; 2], at: *mut f32, _stride: usize) {
        // SAFETY: by the trait's contract.
        unsafe { S::store(at, S::round_pairs(even, odd)) }
    }
}

/// The value of the E4M3 code in the low byte, with no branch.
#[inline(always)]
fn e4m3_value(bits: u32) -> f32 {
    let normal = f32::from_bits(((bits & 0x7f) << 20) + (120 << 23));
    // Read as a normal number, a subnormal one is the mean of its value and the least normal one.
    let subnormal = 2.0 * normal - SmallFloat::E4M3.least_normal;
    let magnitude = if subnormal < normal { subnormal } else { normal };
    f32::from_bits(magnitude.to_bits() | (bits & 0x80) << 24 | if bits & 0x7f == 0x7f { u32::MAX } else { 0 })
}

/// One group's packed matrix.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    pub data: *const u8,
    pub packing: Packing,
    pub layout: Layout,
    pub table: &'static Element,
}

impl Packed {
    /// Where an output's codes of a k-block lie, or would lie if they are out of range.
    #[inline(always)]
    pub fn line(&self, output: usize, k_block: usize) -> *const u8 {
        self.data.wrapping_add(self.layout.line(output, k_block))
    }

    #[inline(always)]
    pub fn strip_bytes(&self) -> usize {
        self.layout.line(STRIP_OUTPUTS, 0)
    }
}

/// The packed words of one k-block of a column.
pub(super) struct KBlock<S: Simd>([S::Vector; 4 * SEATS]);

impl<S: Simd> KBlock<S> {
    /// # Safety
    /// The processor must have the instruction set.
    #[inline(always)]
    pub unsafe fn new() -> Self {
        // SAFETY: by this function's contract.
        Self([unsafe { S::splat(0.0) }; 4 * SEATS])
    }

    /// The word that has a seat's inputs of an eighth of one `half`.
    #[inline(always)]
    pub fn word<const BITS: usize>(&self, half: usize, eighth: usize, seat: usize) -> S::Vector {
        let word = if BITS == 4 { half } else { 2 * half + eighth / 2 };
        self.0[if BITS != 6 || word < 3 { seat * BITS / 2 + word } else { 3 * SEATS + seat }]
    }
}

/// With these, a group's weights are `(value + shift) * scale + offset`.
pub(super) struct Terms<S: Simd> {
    pub scale: S::Vector,
    /// For NVFP4, whose groups the loops take in pairs: the scale of the second.
    pub late_scale: Option<S::Vector>,
    pub shift: Option<S::Vector>,
    pub offset: Option<S::Vector>,
}

impl<S: Simd> Terms<S> {
    /// Adds a row's products with the group to `sums`. `part` has its products with the codes' values.
    ///
    /// # Safety
    /// The processor must have the instruction set. With a zero, `total` must point to the sum of the inputs.
    #[inline(always)]
    pub unsafe fn add_scaled(&self, mut part: S::Vector, total: *const f32, mut sums: S::Vector) -> S::Vector {
        // SAFETY: by this function's contract.
        unsafe {
            if let Some(shift) = self.shift {
                part = S::multiply_add(shift, S::splat(*total), part);
            }
            if let Some(offset) = self.offset {
                sums = S::multiply_add(offset, S::splat(*total), sums);
            }
            S::multiply_add(part, self.scale, sums)
        }
    }
}

/// A vector's worth of outputs. Lanes past the matrix's last strip hold anything.
///
/// The unsafe functions need the instruction set, and the matrix to be readable and to have what they name.
#[derive(Clone, Copy)]
pub(super) struct Column<'a> {
    matrix: &'a Packed,
    /// The first output's first scale.
    scales: *const u8,
    /// Outputs from this column's first to the end of the last strip.
    stored: usize,
    /// The first line of the column's first strip, and of its second if it has one.
    strips: [*const u8; 2],
}

impl<'a> Column<'a> {
    /// `output` is a multiple of a strip, or of the lanes if they are fewer.
    #[inline(always)]
    pub fn new(matrix: &'a Packed, output: usize) -> Self {
        let stored = matrix.layout.padded_outputs - output;
        let second = if stored > STRIP_OUTPUTS { output + STRIP_OUTPUTS } else { output };
        let scales = matrix.data.wrapping_add(matrix.layout.scales + output * matrix.layout.scale_bytes);
        Self { matrix, scales, stored, strips: [matrix.line(output, 0), matrix.line(second, 0)] }
    }

    /// Asks for the same k-block of the next column.
    #[inline(always)]
    pub fn fetch_next<S: Simd, const BITS: usize>(&self, k_block: usize) {
        let (strips, k_block_bytes) = (S::LANES.div_ceil(STRIP_OUTPUTS), STRIP_OUTPUTS * 8 * BITS);
        for strip in &self.strips[..strips] {
            let next = strip.wrapping_add(strips * self.matrix.strip_bytes() + k_block * k_block_bytes);
            for line in 0..k_block_bytes / CACHE_LINE {
                prefetch(next.wrapping_add(line * CACHE_LINE));
            }
        }
    }

    #[inline(always)]
    pub unsafe fn read<S: Simd, const BITS: usize>(&self, k_block: usize, KBlock(words): &mut KBlock<S>) {
        let line_bytes = 8 * BITS;
        // SAFETY: see the type.
        unsafe {
            for quad in 0..BITS / 2 {
                let offset = k_block * STRIP_OUTPUTS * line_bytes + quad * 16;
                let strips = [self.strips[0].add(offset), self.strips[1].add(offset)];
                words.as_chunks_mut().0[quad] = S::load_quads(strips, line_bytes);
            }
            for seat in 0..if BITS == 6 { SEATS } else { 0 } {
                let high = S::merge(S::shift_left(words[3 * seat], 6), S::shift_left(words[3 * seat + 1], 4), 0xc0);
                words[3 * SEATS + seat] = S::merge(high, S::shift_left(words[3 * seat + 2], 2), 0xf0);
            }
        }
    }

    /// Also asks for those of the columns that follow.
    #[inline(always)]
    pub unsafe fn terms<S: Simd>(&self, group: usize) -> Terms<S> {
        let Packed { packing, layout, .. } = self.matrix;
        // SAFETY: see the type.
        unsafe {
            let dtype = packing.scale_dtype;
            if dtype == DType::U8 {
                let pairs = self.floats::<S>(self.scales.add(group / 2 * layout.scale_row_bytes), DType::BF16);
                let scale = S::map(
                    pairs,
                    #[inline(always)]
                    |bits| mx_value((bits >> (16 + group % 2 * 8)) as u8),
                );
                return Terms { scale, late_scale: None, shift: None, offset: None };
            }
            if dtype == DType::F8E4M3 {
                let fours = self.floats::<S>(self.scales.add(group / 2 * layout.scale_row_bytes), DType::F32);
                let global = self.floats::<S>(self.scales.add(layout.global_scales - layout.scales), DType::F32);
                let early = S::map(
                    fours,
                    #[inline(always)]
                    |bits| e4m3_value(bits >> (group % 2 * 16)),
                );
                let late = S::map(
                    fours,
                    #[inline(always)]
                    |bits| e4m3_value(bits >> (group % 2 * 16 + 8)),
                );
                let (scale, late_scale) = (S::multiply(early, global), Some(S::multiply(late, global)));
                return Terms { scale, late_scale, shift: None, offset: None };
            }
            let at = self.scales.add(group * layout.scale_row_bytes);
            let mut terms = Terms { scale: self.floats::<S>(at, dtype), late_scale: None, shift: None, offset: None };
            if packing.zeros != Zeros::Symmetric {
                let zero = self.floats::<S>(at.add(layout.zeros - layout.scales), dtype);
                match packing.zeros {
                    Zeros::Integer => {
                        terms.shift =
                            Some(S::multiply_add(zero, S::splat(-1.0), S::splat(self.matrix.table.middle().into())))
                    }
                    _ => terms.offset = Some(zero),
                }
            }
            terms
        }
    }

    #[inline(always)]
    unsafe fn floats<S: Simd>(&self, at: *const u8, dtype: DType) -> S::Vector {
        prefetch(at.wrapping_add(2 * CACHE_LINE));
        let stored = if S::LANES <= STRIP_OUTPUTS { S::LANES } else { self.stored };
        // SAFETY: see the type.
        unsafe {
            match dtype {
                DType::BF16 => Widened::<S, bf16>::interleave(at, at, stored),
                DType::F16 => Widened::<S, f16>::interleave(at, at, stored),
                _ => Widened::<S, f32>::interleave(at, at, stored),
            }
        }
    }
}
