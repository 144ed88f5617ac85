//! Devices, kernel launches, CPU threads and the checks of arguments.

pub(crate) mod argument;
pub(crate) mod capabilities;
pub(crate) mod cuda;
pub(crate) mod device;
pub(crate) mod kernel;
pub(crate) mod pass;
pub(crate) mod threads;
