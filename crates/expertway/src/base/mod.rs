//! Errors, views of memory and activations, which every operation uses.

pub(crate) mod activation;
pub(crate) mod buffer;
pub(crate) mod error;
pub(crate) mod matrix;
pub(crate) mod scratch;
pub(crate) mod setters;
pub(crate) mod strided;
pub(crate) mod tensor;

pub use self::activation::{ACTIVATIONS, Activation};
pub use self::buffer::Buffer;
pub(crate) use self::error::require;
pub use self::error::{Error, GroupError, Result};
pub(crate) use self::matrix::{Array, Matrix, Scales, VECTOR_BYTES};
pub(crate) use self::scratch::Scratch;
pub(crate) use self::setters::setters;
pub(crate) use self::strided::Strided;
pub use self::tensor::{Element, Memory, Tensor, TensorMut};
