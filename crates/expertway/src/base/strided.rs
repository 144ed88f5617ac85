//! A tensor with any strides, as a kernel is given it.

use super::matrix::Matrix;
use super::tensor::Tensor;
use crate::numeric::{DTYPE_CODES, dtype_code};
pub(crate) use crate::params::Strided;

impl From<Tensor<'_>> for Strided {
    fn from(tensor: Tensor<'_>) -> Self {
        let ((shape, strides), dtype) = (tensor.in_three_dimensions(), dtype_code(tensor.dtype()));
        Self { data: tensor.address as u64, strides: strides.map(|n| n as u64), shape: shape.map(|n| n as u32), dtype }
    }
}

impl Strided {
    /// The element at `index` as a matrix of its own, unless it lies outside the shape.
    pub fn element(&self, index: [i64; 3]) -> Option<Matrix> {
        let (dtype, mut offset) = (DTYPE_CODES[self.dtype as usize], 0);
        for (dim, at) in index.into_iter().enumerate() {
            offset += u64::try_from(at).ok().filter(|&at| at < self.shape[dim].into())? * self.strides[dim];
        }
        Some(Matrix::dense(self.data as usize + offset as usize * dtype.bytes(), dtype, 1, 1))
    }
}
