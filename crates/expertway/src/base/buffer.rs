//! Tensors that own their memory.

use std::{any::Any, ptr::with_exposed_provenance, slice};

use super::error::{Error, Result, require};
use super::matrix::{Matrix, VECTOR_BYTES};
use super::tensor::{Element, Memory, Tensor, TensorMut};
use crate::numeric::DType;

/// A tensor with the owner of its memory. Training asks an allocator for its results and temporaries in this form.
#[derive(Debug)]
pub struct Buffer {
    view: Tensor<'static>,
    owner: Box<dyn Any + Send + Sync>,
}

impl Buffer {
    /// Row-major zeros in host memory. This function is an allocator for the CPU.
    pub fn host(dtype: DType, shape: &[usize]) -> Result<Self> {
        let too_large = || Error::Value(format!("`shape` is {shape:?}, which is more {dtype} than fits in memory"));
        let bytes = shape.iter().try_fold(dtype.bytes(), |bytes, &size| bytes.checked_mul(size));
        let (mut words, len) = (Vec::<u128>::new(), bytes.ok_or_else(too_large)?.div_ceil(VECTOR_BYTES));
        words.try_reserve_exact(len).map_err(|_| too_large())?;
        words.resize(len, 0);
        // SAFETY: the words hold the shape, and stay where they are until the buffer drops them.
        unsafe {
            let view = TensorMut::from_raw(Memory::Host, words.as_mut_ptr().expose_provenance(), dtype, shape, None)?;
            Ok(Self::from_raw(view, words))
        }
    }

    /// Joins a view to whatever keeps its memory allocated.
    ///
    /// # Safety
    /// The view must be initialised, and valid until `owner` is dropped. After that, GPU memory may be reused only by
    /// work that follows what is already queued on the device's stream.
    pub unsafe fn from_raw(view: TensorMut<'static>, owner: impl Any + Send + Sync) -> Self {
        Self { view: view.0, owner: Box::new(owner) }
    }

    /// A view to read.
    pub fn tensor(&self) -> Tensor<'_> {
        self.view
    }

    /// A view to write.
    pub fn tensor_mut(&mut self) -> TensorMut<'_> {
        TensorMut(self.view)
    }

    /// The elements of a buffer in host memory, in the order in which they are stored.
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        let (span, dtype) = (self.view.span(), self.view.dtype());
        require!(self.view.memory == Memory::Host, "the buffer is on a GPU, but only host memory makes a slice");
        require!(dtype == T::DTYPE, "the buffer is {dtype}, but a slice of {} was asked for", T::DTYPE);
        Ok(match span.len() / dtype.bytes() {
            0 => &[],
            // SAFETY: the span is initialised and aligned, and nothing writes to it while `self` is borrowed.
            len => unsafe { slice::from_raw_parts(with_exposed_provenance(span.start), len) },
        })
    }

    /// The `owner` that [`from_raw`](Self::from_raw) was given.
    pub fn into_owner(self) -> Box<dyn Any + Send + Sync> {
        self.owner
    }

    /// Another view of the same memory.
    pub(crate) fn viewed(self, change: impl FnOnce(Tensor<'static>) -> Tensor<'static>) -> Self {
        Self { view: change(self.view), ..self }
    }

    /// A new buffer of one or two dimensions, as the back ends take it.
    pub(crate) fn matrix(&self) -> Matrix {
        let ([_, rows, cols], _) = self.view.in_three_dimensions();
        Matrix::dense(self.view.address, self.view.dtype(), rows, cols)
    }
}
