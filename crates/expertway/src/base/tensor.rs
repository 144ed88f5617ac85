//! Borrowed views of the caller's memory.

use std::{marker::PhantomData, ops::Range};

use half::{bf16, f16};

use super::error::{Result, require};
use crate::numeric::{DType, F8E4M3, F8E5M2};

const MAX_RANK: usize = 3;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed + Copy + Send + Sync + 'static {
    /// The matching [`DType`].
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}
elements!(bf16 => BF16, f16 => F16, f32 => F32, i32 => I32, i64 => I64, u8 => U8, F8E4M3 => F8E4M3, F8E5M2 => F8E5M2);

/// Where an address points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// Ordinary memory of this process.
    Host,
    /// Memory of the GPU that the operation runs on.
    Cuda,
}

/// A read-only view of up to three dimensions, with strides counted in elements.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    pub(crate) memory: Memory,
    pub(crate) address: usize,
    dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    span_bytes: usize,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Tensor<'a> {
    /// Views a slice as a row-major tensor.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        Self::over_slice(data.as_ptr(), data.len(), shape)
    }

    /// Views memory by its address. `strides` of `None` means row-major.
    ///
    /// # Safety
    /// Every element must be readable and left unchanged during `'a`, and on a GPU until the stream has finished each
    /// operation that was given the view.
    pub unsafe fn from_raw(
        memory: Memory,
        address: usize,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Self> {
        let rank = shape.len();
        require!(rank <= MAX_RANK, "`shape` is {shape:?}, but a tensor has at most {MAX_RANK} dimensions");
        let (mut sizes, mut steps) = ([1; MAX_RANK], [1usize; MAX_RANK]);
        sizes[..rank].copy_from_slice(shape);
        if let Some(strides) = strides {
            require!(strides.len() == rank, "`strides` is {strides:?}, but must be as long as `shape`, {shape:?}");
            steps[..rank].copy_from_slice(strides);
        } else {
            for dim in (1..rank).rev() {
                steps[dim - 1] = steps[dim].saturating_mul(sizes[dim].max(1));
            }
        }
        let span_bytes = span_bytes(shape, &steps, dtype).filter(|&span| address.checked_add(span).is_some());
        let Some(span_bytes) = span_bytes else {
            return Err(crate::Error::Value(format!("`shape` is {shape:?}, which is larger than the address space")));
        };
        require!(
            span_bytes == 0 || (address != 0 && address.is_multiple_of(dtype.bytes())),
            "`address` is {address:#x}, but must be a non-zero multiple of {} for {dtype}",
            dtype.bytes()
        );
        Ok(Self { memory, address, dtype, rank, shape: sizes, strides: steps, span_bytes, borrow: PhantomData })
    }

    fn over_slice<T: Element>(start: *const T, len: usize, shape: &[usize]) -> Result<Self> {
        let elements = shape.iter().try_fold(1usize, |product, &size| product.checked_mul(size));
        require!(elements == Some(len), "`shape` is {shape:?}, but its product must be the slice's length, {len}");
        // SAFETY: the shape covers exactly the slice, which both callers keep borrowed for `'a`.
        unsafe { Self::from_raw(Memory::Host, start.expose_provenance(), T::DTYPE, shape, None) }
    }

    /// The same memory with its last two dimensions swapped: how a weight stored as `[.., in, out]` is passed.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        if self.rank >= 2 {
            self.shape.swap(self.rank - 2, self.rank - 1);
            self.strides.swap(self.rank - 2, self.rank - 1);
        }
        self
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// The elements from one index to the next in each dimension.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        let mut dims = self.shape().iter().zip(self.strides()).rev();
        dims.try_fold(1, |dense, (&size, &stride)| (size == 1 || stride == dense).then_some(dense * size)).is_some()
    }

    /// Whether its columns are contiguous, and its rows are not.
    pub(crate) fn is_transposed(&self) -> bool {
        matches!(self.strides(), [.., 1, step] if *step != 1)
    }

    /// The shape, with leading ones, and the strides, with 0 for a dimension that is never stepped along.
    pub(crate) fn in_three_dimensions(&self) -> ([usize; MAX_RANK], [usize; MAX_RANK]) {
        let (mut shape, mut strides) = ([1; MAX_RANK], [0; MAX_RANK]);
        for (dim, (&size, &stride)) in (MAX_RANK - self.rank..).zip(self.shape().iter().zip(self.strides())) {
            (shape[dim], strides[dim]) = (size, if size > 1 && self.span_bytes > 0 { stride } else { 0 });
        }
        (shape, strides)
    }

    /// The same matrix, or the matrices of three dimensions as one, if their rows are evenly spaced.
    pub(crate) fn flattened(self) -> Option<Self> {
        let ([matrices, rows, cols], [outer, inner, step]) = (self.shape, self.strides);
        if self.rank < MAX_RANK {
            return Some(self);
        }
        let row_stride = if self.span_bytes == 0 {
            cols
        } else if rows == 1 {
            outer
        } else {
            inner
        };
        let is_even = matrices == 1 || self.span_bytes == 0 || rows.checked_mul(row_stride) == Some(outer);
        let (shape, strides) = ([matrices.checked_mul(rows)?, cols, 1], [row_stride, step, 1]);
        is_even.then_some(Self { rank: 2, shape, strides, ..self })
    }

    /// `len` indices of `dim`, from `start` on.
    pub(crate) fn narrow(mut self, dim: usize, start: usize, len: usize) -> Self {
        assert!(start + len <= self.shape()[dim]);
        self.shape[dim] = len;
        self.span_bytes = span_bytes(self.shape(), self.strides(), self.dtype).unwrap_or(0);
        self.address += if self.span_bytes > 0 { start * self.strides[dim] * self.dtype.bytes() } else { 0 };
        self
    }

    /// One index of `dim`, without that dimension.
    pub(crate) fn select(self, dim: usize, index: usize) -> Self {
        let mut part = self.narrow(dim, index, 1);
        part.shape[dim..].rotate_left(1);
        part.strides[dim..].rotate_left(1);
        Self { rank: self.rank - 1, ..part }
    }

    /// The addresses from the first element to the end of the last.
    pub(crate) fn span(&self) -> Range<usize> {
        self.address..self.address + self.span_bytes
    }
}

fn span_bytes(shape: &[usize], strides: &[usize], dtype: DType) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    let mut dims = shape.iter().zip(strides);
    let elements = dims.try_fold(1usize, |sum, (size, stride)| sum.checked_add((size - 1).checked_mul(*stride)?))?;
    elements.checked_mul(dtype.bytes()).filter(|&bytes| bytes <= isize::MAX as usize)
}

/// A view that an operation writes to.
#[derive(Debug)]
pub struct TensorMut<'a>(pub(crate) Tensor<'a>);

impl<'a> TensorMut<'a> {
    /// Views a slice as a row-major tensor.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        Tensor::over_slice(data.as_mut_ptr().cast_const(), data.len(), shape).map(Self)
    }

    /// Views memory by its address. `strides` of `None` means row-major.
    ///
    /// # Safety
    /// Every element must be writable and used by nothing else during `'a`, and on a GPU until the stream has finished
    /// each operation that was given the view.
    pub unsafe fn from_raw(
        memory: Memory,
        address: usize,
        dtype: DType,
        shape: &[usize],
        strides: Option<&[usize]>,
    ) -> Result<Self> {
        // SAFETY: this function's contract includes `Tensor::from_raw`'s.
        unsafe { Tensor::from_raw(memory, address, dtype, shape, strides) }.map(Self)
    }

    /// A view of the same memory to read.
    pub fn as_tensor(&self) -> Tensor<'_> {
        self.0
    }
}
