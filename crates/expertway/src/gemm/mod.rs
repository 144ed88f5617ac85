//! The grouped GEMM behind every projection.

pub(crate) mod cpu;
pub(crate) mod cuda;
mod desc;
pub(crate) mod epilogue;
mod gradient;
mod inputs;
mod linear;

pub(crate) use desc::{GemmDesc, Projection, WgradDesc};
pub use gradient::WeightGradient;
pub use inputs::{Operand, ProductInputs};
pub use linear::{GroupedLinear, Linear};
