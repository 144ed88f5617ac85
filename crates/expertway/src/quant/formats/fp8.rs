//! FP8: E4M3 values in plain rows, with a separate tensor of FP32 scales, one for each `block_rows` by 128 values
//! or one for each output.
//!
//! Tensor cores multiply E4M3 as it is stored, so this format has main loops of its own in the GEMMs, and no codec.

use std::fmt::Display;

use crate::base::{Result, require};
use crate::numeric::BLOCK;
use crate::runtime::{check_scales_shape, require_matrices};

pub(crate) const NAME: &str = "fp8";
pub(crate) const SAVED_NUMBER: i64 = 0;
/// The inputs that share a scale, and by default the outputs too.
pub const FP8_BLOCK: usize = BLOCK;
/// A row starts on a 16-byte boundary, and the 16 outputs of a warp share a scale.
pub const FP8_STEP: usize = 16;

pub(crate) fn check_block_rows(block_rows: impl TryInto<u32> + Display + Copy) -> Result<usize> {
    let rows = block_rows.try_into().map_or(0, |rows| rows as usize);
    require!(
        rows == 1 || (1..1 << 31).contains(&rows) && rows.is_multiple_of(FP8_STEP),
        "`block_rows` is {block_rows}, but must be 1, or a positive multiple of {FP8_STEP} below 2^31"
    );
    Ok(rows)
}

/// Checks the shapes of the values and of their scales.
pub fn check_fp8_shapes(data: &[usize], scales: &[usize], block_rows: usize) -> Result<()> {
    require_matrices("data", data)?;
    check_scales_shape("scales", scales, data, check_block_rows(block_rows)?)?;
    check_channels("scales", scales, block_rows)
}

/// An output that has a scale of its own has only that one. `shape` is that of the scales.
pub(crate) fn check_channels(name: &str, shape: &[usize], block_rows: usize) -> Result<()> {
    require!(
        block_rows > 1 || shape.last() == Some(&1),
        "`{name}` has shape {shape:?}, but with `block_rows` of 1 its last dimension must be 1"
    );
    Ok(())
}
