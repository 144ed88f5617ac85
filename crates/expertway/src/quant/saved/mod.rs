//! The saved form of a quantised weight: a header, and tensors that depend on no device or kernel.

pub(crate) mod header;
pub(crate) mod load;
pub(crate) mod parts;
