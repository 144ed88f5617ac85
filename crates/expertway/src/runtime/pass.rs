//! A forward or backward pass, whose steps allocate their own results.

use super::device::Device;
use crate::base::{Buffer, Result, Tensor, TensorMut, VECTOR_BYTES, require};
use crate::numeric::DType;

/// Gives a row-major [`Buffer`] of a type and a shape, on a 16-byte boundary. Its contents do not matter.
pub type Allocate<'a> = &'a dyn Fn(DType, &[usize]) -> Result<Buffer>;

/// Where the steps of a pass run, and where their memory comes from. Each step is a method, in
/// `permute/steps.rs`, `quant/cast/allocating.rs`, `layer/steps.rs` or `layer/pointwise.rs`.
#[derive(Clone, Copy)]
pub struct Pass<'a> {
    pub(crate) device: &'a Device,
    allocate: Allocate<'a>,
}

impl<'a> Pass<'a> {
    /// `allocate` gives memory of `device`.
    pub fn new(device: &'a Device, allocate: Allocate<'a>) -> Self {
        Self { device, allocate }
    }

    /// Memory for a result. Steps trust it, so what the allocator gives is checked here.
    pub(crate) fn empty(self, dtype: DType, shape: &[usize]) -> Result<Buffer> {
        let buffer = (self.allocate)(dtype, shape)?;
        let given = buffer.tensor();
        require!(
            (given.memory, given.dtype(), given.shape()) == (self.device.memory(), dtype, shape)
                && (shape.contains(&0) || given.is_contiguous() && given.address.is_multiple_of(VECTOR_BYTES)),
            "`allocate` gave {given:?}, but must give row-major {dtype} of shape {shape:?} on the device, starting on a \
             {VECTOR_BYTES}-byte boundary"
        );
        Ok(buffer)
    }

    /// Matrices of `shape`, cut from ones whose sides are multiples of `align`.
    pub(crate) fn empty_aligned(
        self,
        dtype: DType,
        shape: &[usize],
        align: [usize; 2],
        column_major: bool,
    ) -> Result<Buffer> {
        let (mut whole, rows) = (shape.to_vec(), shape.len() - 2);
        whole[rows..].iter_mut().zip(align).for_each(|(size, step)| *size = size.next_multiple_of(step));
        if column_major {
            whole.swap(rows, rows + 1);
        }
        Ok(self.empty(dtype, &whole)?.viewed(|whole| {
            let whole = if column_major { whole.transposed() } else { whole };
            whole.narrow(rows, 0, shape[rows]).narrow(rows + 1, 0, shape[rows + 1])
        }))
    }

    /// Dense matrices of the type, the shape and the storage order of `like`.
    pub(crate) fn empty_like(self, like: Tensor<'_>) -> Result<Buffer> {
        self.empty_aligned(like.dtype(), like.shape(), [1, 1], like.strides().last() != Some(&1))
    }

    /// Runs `step` with `bytes` of scratch memory.
    pub(crate) fn with_scratch(self, bytes: usize, step: impl FnOnce(TensorMut<'_>) -> Result<()>) -> Result<()> {
        match bytes {
            // SAFETY: the view has no elements.
            0 => step(unsafe { TensorMut::from_raw(self.device.memory(), 0, DType::U8, &[0], None) }?),
            _ => step(self.empty(DType::U8, &[bytes])?.tensor_mut()),
        }
    }
}
