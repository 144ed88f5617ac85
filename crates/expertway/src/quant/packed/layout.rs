//! Where a packed matrix keeps its values in memory. This is not the saved format, and may change in any release.
//!
//! Outputs are padded to strips of 8, and inputs to k-blocks of 64. Padding decodes to finite values. The parts are:
//!
//! | Part | Shape | Type |
//! |---|---|---|
//! | codes | `[strips, k_blocks, 8 outputs, 4 lanes, words]` | `u32`; a word for each 2 bits of a code |
//! | scales | `[groups, padded outputs]`; for bytes `[k_blocks, padded outputs, groups of a k-block]` | the scales' |
//! | zeros | as the scales, unless symmetric | the scales', integer ones too |
//! | global scales | `[padded outputs]`, for NVFP4 | `f32` |
//! | positions | `[inputs]`, if reordered: where each input is stored | `u32` |
//!
//! A lane holds the inputs `8 * eighth + 2 * lane + odd` of a k-block, which is what an MMA needs of each thread.
//!
//! - 4 bits: in nibble `eighth % 4 + 4 * odd` of word `eighth / 4`.
//! - 6 bits: in the high bits of byte `eighth % 2 + 2 * odd` of word `eighth / 2`. Word 3 is not stored. The low two
//!   bits of that byte in words 0, 1 and 2 hold its code, highest bits first.
//! - 8 bits: in byte `2 * (eighth % 2) + odd` of word `eighth / 2`.

pub(crate) const STRIP_OUTPUTS: usize = 8;
pub(crate) const PACKED_K: usize = 64;
/// The fewest inputs that share a float scale, and the step of their number.
pub(crate) const MIN_GROUP_SIZE: usize = 32;

/// Sizes, and offsets in bytes. The codes come first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub padded_outputs: usize,
    pub k_blocks: usize,
    /// Of one output's codes in a k-block.
    pub line_bytes: usize,
    /// Of one output in a row of scales. That serves a group, or a k-block if scales are bytes.
    pub scale_bytes: usize,
    pub scale_row_bytes: usize,
    pub scales: usize,
    pub zeros: usize,
    pub global_scales: usize,
    pub positions: usize,
    pub bytes: usize,
}

impl Layout {
    /// The offset of an output's codes in a k-block.
    pub fn line(&self, output: usize, k_block: usize) -> usize {
        ((output / STRIP_OUTPUTS * self.k_blocks + k_block) * STRIP_OUTPUTS + output % STRIP_OUTPUTS) * self.line_bytes
    }
}
