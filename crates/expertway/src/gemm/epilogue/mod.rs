//! What follows a GEMM's sums.

pub(crate) mod activate;
pub(crate) mod gate;
pub(crate) mod gradient;
