//! Devices, kernel launches, CPU threads and the checks of arguments.

pub(crate) mod argument;
pub(crate) mod capabilities;
pub(crate) mod cuda;
pub(crate) mod device;
pub(crate) mod kernel;
pub(crate) mod pass;
pub(crate) mod threads;

pub(crate) use self::argument::{
    Argument, FLOATS, INDICES, MAX_EXPERTS, MAX_FEATURES, MAX_ROWS, MAX_TOP_K, check_ids, check_scales_shape,
    check_top_k, compute_dtypes, require_matrices, valid_ids,
};
pub(crate) use self::capabilities::Capabilities;
pub(crate) use self::cuda::{Cuda, Grid};
pub use self::device::{Backend, Device};
pub(crate) use self::device::{Owner, Target};
pub(crate) use self::kernel::{Entry, Half, Kernel, half_kernel, kernel};
pub use self::pass::{Allocate, Pass};
pub use self::threads::set_cpu_threads;
pub(crate) use self::threads::{Phase, Team};
