//! Number formats, and the rules that choose scales.

pub(crate) mod dtype;
pub(crate) mod float;
pub(crate) mod fp8;
pub(crate) mod functions;
pub(crate) mod scale;
pub(crate) mod small;
