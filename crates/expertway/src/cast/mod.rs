//! Casts to 8 and 4 bits, and back.

pub(crate) mod cuda;

pub(crate) mod public {}
pub(crate) mod internal {}
