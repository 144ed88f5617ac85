//! Number formats.

pub(crate) mod fp8;
pub(crate) mod host;
pub(crate) mod scale;
pub(crate) mod small;
