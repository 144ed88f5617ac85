//! What the GEMM kernels of all architectures share.

pub(super) mod reorder;
