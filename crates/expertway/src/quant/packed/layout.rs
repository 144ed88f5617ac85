//! Where a packed matrix keeps its values in memory. This is not the saved format, and may change in any release.
//!
//! Outputs are padded to strips of 8, and inputs to k-blocks of 64. Padding decodes to finite values. The parts are:
//!
//! | Part | Shape | Type |
//! |---|---|---|
//! | codes | `[strips, k_blocks, 8 outputs, 4 lanes, words]` | `u32`; 2 words, or 3 for 6-bit codes |
//! | scales | `[groups, padded outputs]`; for E8M0 `[k_blocks, padded outputs, 2]` | the scales' |
//! | zeros | as the scales, unless symmetric | the scales', integer ones too |
//! | positions | `[inputs]`, if reordered: where each input is stored | `u32` |
//!
//! A lane holds the inputs `8 * eighth + 2 * lane + odd` of a k-block, which is what an MMA needs of each thread.
//!
//! - 4 bits: in nibble `eighth % 4 + 4 * odd` of word `eighth / 4`.
//! - 6 bits: in the high bits of byte `eighth % 2 + 2 * odd` of word `eighth / 2`. Word 3 is not stored. The low two
//!   bits of that byte in words 0, 1 and 2 hold its code, highest bits first.

use crate::numeric::DType;

pub(crate) const STRIP_OUTPUTS: usize = 8;
pub(crate) const PACKED_K: usize = 64;
/// The fewest inputs that share a scale.
pub(crate) const MIN_GROUP_SIZE: usize = 32;

/// Sizes, and offsets in bytes. The codes come first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub padded_outputs: usize,
    pub k_blocks: usize,
    /// Of one output's codes in a k-block.
    pub line_bytes: usize,
    /// A row of scales serves a group, or for E8M0 a k-block.
    pub scale_row_bytes: usize,
    pub scales: usize,
    pub zeros: usize,
    pub positions: usize,
    pub bytes: usize,
}

impl Layout {
    /// For `groups` scales in each output. Scales of `U8` are E8M0.
    pub fn new(
        [outputs, inputs]: [usize; 2],
        code_bits: usize,
        groups: usize,
        scale_dtype: DType,
        has_zeros: bool,
        reordered: bool,
    ) -> Self {
        let (padded_outputs, k_blocks) = (outputs.next_multiple_of(STRIP_OUTPUTS), inputs.div_ceil(PACKED_K));
        let line_bytes = PACKED_K * code_bits / 8;
        let (scale_rows, scale_bytes) =
            if scale_dtype == DType::U8 { (k_blocks, 2) } else { (groups, scale_dtype.bytes()) };
        let (scales, scale_row_bytes) = (padded_outputs * k_blocks * line_bytes, padded_outputs * scale_bytes);
        let zeros = scales + scale_rows * scale_row_bytes;
        let positions = zeros + if has_zeros { zeros - scales } else { 0 };
        let bytes = positions + if reordered { 4 * inputs } else { 0 };
        Self { padded_outputs, k_blocks, line_bytes, scale_row_bytes, scales, zeros, positions, bytes }
    }

    /// The offset of an output's codes in a k-block.
    pub fn line(&self, output: usize, k_block: usize) -> usize {
        ((output / STRIP_OUTPUTS * self.k_blocks + k_block) * STRIP_OUTPUTS + output % STRIP_OUTPUTS) * self.line_bytes
    }
}
