//! Divides scratch memory among a call's intermediate results.

use super::matrix::Matrix;
use crate::numeric::DType;

/// Hands out aligned parts of the caller's scratch memory.
pub(crate) struct Scratch {
    next: usize,
}

impl Scratch {
    const ALIGNMENT: usize = 256;

    pub fn at(address: usize) -> Self {
        Self { next: address }
    }

    /// The bytes that `lay_out` needs, wherever they start.
    pub fn measure<T>(lay_out: impl FnOnce(&mut Self) -> T) -> usize {
        let mut worst_start = Self::at(1);
        lay_out(&mut worst_start);
        worst_start.next - 1
    }

    pub fn matrix(&mut self, dtype: DType, rows: usize, cols: usize) -> Matrix {
        Matrix::dense(self.take(rows * cols * dtype.bytes()) as usize, dtype, rows, cols)
    }

    pub fn take(&mut self, bytes: usize) -> u64 {
        let address = self.next.next_multiple_of(Self::ALIGNMENT);
        self.next = address + bytes;
        address as u64
    }
}
