//! The CUDA driver: every call into `libcuda.so.1` is made from this folder.

pub(crate) mod api;
pub(crate) mod device;
pub(crate) mod gpu;
pub(crate) mod kernel;
pub(crate) mod memory;
mod owned;
pub(crate) mod shared;
pub(crate) mod stream;
pub(crate) mod tensor_map;
