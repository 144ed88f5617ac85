//! A checked matrix, as the CPU reads and writes it and as a kernel is given it.

use std::{ptr::with_exposed_provenance_mut, slice};

use half::{f16, slice::HalfFloatSliceExt};

use crate::numeric::{DType, dtype_code, round_to_bf16, widen_bf16};
pub(crate) use crate::params::Array;

/// GPU kernels move 16 bytes at a time.
pub(crate) const VECTOR_BYTES: usize = 16;

/// Rows whose elements are adjacent. A vector is one row.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub address: usize,
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
    /// In elements.
    pub row_stride: usize,
}

/// A matrix with no rows, one vector wide.
impl Default for Matrix {
    fn default() -> Self {
        Self { address: 0, dtype: DType::BF16, rows: 0, cols: 8, row_stride: 8 }
    }
}

impl Matrix {
    /// One with no gaps between its rows.
    pub fn dense(address: usize, dtype: DType, rows: usize, cols: usize) -> Self {
        Self { address, dtype, rows, cols, row_stride: cols }
    }

    /// Whether every row starts and ends on a 16-byte boundary.
    pub fn is_vector_aligned(&self) -> bool {
        let bytes = self.dtype.bytes();
        [self.address, self.row_stride * bytes, self.cols * bytes].iter().all(|n| n.is_multiple_of(VECTOR_BYTES))
    }
}

/// The FP32 multipliers that restore FP8 values: one for each `block_lines` rows (or outputs) by 128 inputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scales {
    pub address: usize,
    pub block_lines: usize,
    /// Elements to the next group, the next block of lines and the next block of inputs. Where one is 0, they share.
    pub strides: [usize; 3],
}

impl From<&Matrix> for Array {
    fn from(matrix: &Matrix) -> Self {
        Self { data: matrix.address as u64, row_stride: matrix.row_stride as u64, dtype: dtype_code(matrix.dtype) }
    }
}

// These are always inlined, and so compiled for the instruction set of their caller.
impl Matrix {
    /// Where element (`row`, `col`) lies.
    #[inline(always)]
    pub fn at<T>(&self, row: usize, col: usize) -> *mut T {
        with_exposed_provenance_mut(self.address + (row * self.row_stride + col) * self.dtype.bytes())
    }

    /// Fills `values` from `row`, starting at `col`.
    ///
    /// # Safety
    /// Those elements must be readable floats.
    #[inline(always)]
    pub unsafe fn read_floats(&self, row: usize, col: usize, values: &mut [f32]) {
        let (start, len) = (self.at::<u8>(row, col), values.len());
        // SAFETY: by this function's contract.
        unsafe {
            match self.dtype {
                DType::BF16 => {
                    for (value, &bits) in values.iter_mut().zip(slice::from_raw_parts(start.cast(), len)) {
                        *value = widen_bf16(bits);
                    }
                }
                DType::F16 => slice::from_raw_parts(start.cast::<f16>(), len).convert_to_f32_slice(values),
                _ => values.copy_from_slice(slice::from_raw_parts(start.cast(), len)),
            }
        }
    }

    /// Rounds `values` to nearest even into `row`, starting at `col`.
    ///
    /// # Safety
    /// Those elements must be writable floats that nothing else is using.
    #[inline(always)]
    pub unsafe fn write_floats(&self, row: usize, col: usize, values: &[f32]) {
        let (start, len) = (self.at::<u8>(row, col), values.len());
        // SAFETY: by this function's contract.
        unsafe {
            match self.dtype {
                DType::BF16 => {
                    for (bits, &value) in slice::from_raw_parts_mut(start.cast(), len).iter_mut().zip(values) {
                        *bits = round_to_bf16(value);
                    }
                }
                DType::F16 => slice::from_raw_parts_mut(start.cast::<f16>(), len).convert_from_f32_slice(values),
                _ => slice::from_raw_parts_mut(start.cast(), len).copy_from_slice(values),
            }
        }
    }

    /// # Safety
    /// The element must be a readable int32 or int64.
    #[inline(always)]
    pub unsafe fn index(&self, row: usize, col: usize) -> i64 {
        // SAFETY: by this function's contract.
        unsafe { if self.dtype == DType::I32 { i64::from(*self.at::<i32>(row, col)) } else { *self.at(row, col) } }
    }

    /// # Safety
    /// The element must be a writable int32 or int64.
    #[inline(always)]
    pub unsafe fn set_index(&self, row: usize, col: usize, value: i32) {
        // SAFETY: by this function's contract.
        unsafe {
            if self.dtype == DType::I32 { *self.at(row, col) = value } else { *self.at(row, col) = i64::from(value) }
        }
    }
}
