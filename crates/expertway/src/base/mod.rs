//! Errors, views of memory and activations, which every operation uses.

pub(crate) mod activation;
pub(crate) mod buffer;
pub(crate) mod error;
pub(crate) mod matrix;
pub(crate) mod scratch;
pub(crate) mod tensor;
