//! Reads and writes single numbers in host memory, whatever their type.

use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};

use half::{bf16, f16};

use crate::{operand::Matrix, tensor::DType};

/// Element `index` of the floats at `address`.
///
/// # Safety
/// That element must be readable host memory.
#[inline]
pub(crate) unsafe fn read_float(address: usize, dtype: DType, index: usize) -> f32 {
    let start = with_exposed_provenance::<u8>(address);
    // SAFETY: by this function's contract.
    unsafe {
        match dtype {
            DType::BF16 => start.cast::<bf16>().add(index).read().to_f32(),
            DType::F16 => start.cast::<f16>().add(index).read().to_f32(),
            _ => start.cast::<f32>().add(index).read(),
        }
    }
}

/// Each of these needs `row` and `col` in range, of a matrix in host memory that has the right kind of element.
impl Matrix {
    /// Where element (`row`, `col`) lies.
    #[inline]
    pub fn at<T>(&self, row: usize, col: usize) -> *mut T {
        with_exposed_provenance_mut(self.address + (row * self.row_stride + col) * self.dtype.bytes())
    }

    /// # Safety
    /// The element must be a readable float.
    #[inline]
    pub unsafe fn float(&self, row: usize, col: usize) -> f32 {
        // SAFETY: by this function's contract.
        unsafe { read_float(self.address, self.dtype, row * self.row_stride + col) }
    }

    /// # Safety
    /// The element must be a readable int32 or int64.
    #[inline]
    pub unsafe fn index(&self, row: usize, col: usize) -> i64 {
        // SAFETY: by this function's contract.
        unsafe { if self.dtype == DType::I32 { i64::from(*self.at::<i32>(row, col)) } else { *self.at(row, col) } }
    }

    /// Rounds to nearest even.
    ///
    /// # Safety
    /// The element must be a writable float.
    #[inline]
    pub unsafe fn set_float(&self, row: usize, col: usize, value: f32) {
        // SAFETY: by this function's contract.
        unsafe {
            match self.dtype {
                DType::BF16 => *self.at(row, col) = bf16::from_f32(value),
                DType::F16 => *self.at(row, col) = f16::from_f32(value),
                _ => *self.at(row, col) = value,
            }
        }
    }

    /// # Safety
    /// The element must be a writable int32 or int64.
    #[inline]
    pub unsafe fn set_index(&self, row: usize, col: usize, value: i32) {
        // SAFETY: by this function's contract.
        unsafe {
            if self.dtype == DType::I32 { *self.at(row, col) = value } else { *self.at(row, col) = i64::from(value) }
        }
    }
}
