//! The piece of a tile that one pass of an inner loop takes.

use super::decode::Lines;
use super::isa::MAX_LANES;

/// Tiles start on a multiple of this many columns.
pub(super) const COL_STEP: usize = 32;
/// Staged rows are padded with zeros to a multiple of this many words, and rows of both buffers lie this much further
/// apart than their length, so that they fall in different cache sets.
pub(super) const WORD_STEP: usize = MAX_LANES;

/// The work of one pass of an inner loop: `sums += staged * weights[outputs, inputs]^T`.
///
/// A function that takes one needs its decoder's instruction set, those weights to be readable, and buffers laid out
/// as `tile::compute` lays them out.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub lines: Lines,
    pub transposed: bool,
    pub first_output: usize,
    pub outputs: usize,
    pub first_input: usize,
    pub inputs: usize,
    pub rows: usize,
    /// The words of each row, at the stride of the loop that reads them.
    pub staged: *const f32,
    /// Each row has room for `outputs` rounded up to [`COL_STEP`].
    pub sums: *mut f32,
    pub sums_stride: usize,
}
