//! The layer on the CPU.

use super::Layer;
use crate::{error::Result, operand::Matrix};

pub(super) fn scratch_bytes(_layer: &Layer) -> usize {
    todo!()
}

/// # Safety
/// The operands must be host memory that is valid for the call, and `scratch` must hold [`scratch_bytes`].
pub(super) unsafe fn run(_layer: &Layer, _out: &Matrix, _scratch: usize) -> Result<()> {
    todo!()
}
