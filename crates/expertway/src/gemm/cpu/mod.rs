//! The grouped matrix product on the CPU.

use super::Product;
use crate::{error::Result, operand::Matrix};

pub(super) fn scratch_bytes(_product: &Product) -> usize {
    todo!()
}

/// # Safety
/// The operands must be host memory that is valid for the call, and `scratch` must hold [`scratch_bytes`].
pub(super) unsafe fn run(_product: &Product, _out: &Matrix, _scratch: usize) -> Result<()> {
    todo!()
}
