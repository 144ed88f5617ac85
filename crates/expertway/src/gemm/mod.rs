//! The grouped GEMM behind every projection.

mod call;
pub(crate) mod cpu;
pub(crate) mod cuda;
mod desc;
mod wgrad;

pub use call::{GemmCall, Operand};
pub use cuda::Launcher;
pub use desc::Invariance;
pub(crate) use desc::{GemmDesc, LowRank, Projection, Store, WgradDesc};
pub(crate) use wgrad::WgradCall;
