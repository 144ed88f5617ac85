//! What follows a GEMM's sums.

pub(crate) mod gradient;
