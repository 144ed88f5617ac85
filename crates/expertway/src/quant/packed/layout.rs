//! Where a packed matrix keeps its values in memory. This is no storage format, and may change in any release.
//!
//! Outputs are padded to strips of 8, and inputs to steps of 64. Padding decodes to finite values. The parts are:
//!
//! | Part | Shape | Type |
//! |---|---|---|
//! | codes | `[strips, steps, 8 outputs, 4 lanes, words]` | `u32`; 2 words, or 3 for FP6 |
//! | scales | `[groups, padded outputs]`; for MXFP4 `[steps, padded outputs, 2]` | the scales' |
//! | zeros | as the scales, unless symmetric | the scales', integer ones too |
//! | positions | `[inputs]`, if reordered: where each input is stored | `u32` |
//!
//! A lane holds the inputs `8 * eighth + 2 * lane + odd` of a step, which is what a matrix instruction asks of a thread.
//!
//! - 4 bits: in nibble `eighth % 4 + 4 * odd` of word `eighth / 4`.
//! - 6 bits: in the high bits of byte `eighth % 2 + 2 * odd` of word `eighth / 2`. Word 3 is not stored: the low two bits
//!   of that byte in words 0, 1 and 2 hold its code, highest bits first.

use super::{LowBit, Packing, Zeros};

pub(crate) const STRIP_OUTPUTS: usize = 8;
pub(crate) const STEP_INPUTS: usize = 64;
/// The fewest inputs that share a scale.
pub(crate) const SCALE_INPUTS: usize = 32;

/// Sizes, and offsets in bytes. The codes come first.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    pub padded_outputs: usize,
    pub steps: usize,
    /// Of one output's codes in a step.
    pub line_bytes: usize,
    /// A row of scales serves a group, or for MXFP4 a step.
    pub scale_row_bytes: usize,
    pub scales: usize,
    pub zeros: usize,
    pub positions: usize,
    pub bytes: usize,
}

impl Packing {
    pub(crate) fn is_fp6(&self) -> bool {
        matches!(self.format, LowBit::Fp6E3M2 | LowBit::Fp6E2M3)
    }

    pub(crate) fn layout(&self) -> Layout {
        let (padded_outputs, steps) = (self.outputs.next_multiple_of(STRIP_OUTPUTS), self.inputs.div_ceil(STEP_INPUTS));
        let line_bytes = STEP_INPUTS * if self.is_fp6() { 6 } else { 4 } / 8;
        let (scale_rows, scale_bytes) = match self.format {
            LowBit::Mxfp4 => (steps, 2),
            _ => (self.inputs.div_ceil(self.group_size), self.scale_dtype.bytes()),
        };
        let (scales, scale_row_bytes) = (padded_outputs * steps * line_bytes, padded_outputs * scale_bytes);
        let zeros = scales + scale_rows * scale_row_bytes;
        let positions = zeros + if self.zeros == Zeros::Symmetric { 0 } else { zeros - scales };
        let bytes = positions + if self.reordered { 4 * self.inputs } else { 0 };
        Layout { padded_outputs, steps, line_bytes, scale_row_bytes, scales, zeros, positions, bytes }
    }
}

impl Layout {
    /// The offset of an output's codes in a step.
    pub fn line(&self, output: usize, step: usize) -> usize {
        ((output / STRIP_OUTPUTS * self.steps + step) * STRIP_OUTPUTS + output % STRIP_OUTPUTS) * self.line_bytes
    }
}
