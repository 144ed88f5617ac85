//! What the GEMM kernels of all architectures share.

pub(super) mod operands;
pub(super) mod params;
pub(super) mod problem;
pub(super) mod reorder;
pub(super) mod row_cast;
pub(super) mod shape;
