//! Routing on the CPU.

use super::Routing;
use crate::error::Result;

/// # Safety
/// The operands must be host memory that is valid for the call.
pub(super) unsafe fn run(_routing: &Routing) -> Result<()> {
    todo!()
}
