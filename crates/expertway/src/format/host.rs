//! Reads and writes the numbers of a matrix in host memory, whatever their type.

use std::{ptr::with_exposed_provenance_mut, slice};

use half::{bf16, f16, slice::HalfFloatSliceExt};

use crate::{operand::Matrix, tensor::DType};

/// A BF16 is the upper half of an FP32.
#[inline(always)]
pub(crate) fn widen_bf16(bits: u16) -> f32 {
    f32::from_bits(u32::from(bits) << 16)
}

/// Rounds to nearest even, with no branch, so that a loop of these is vectorised.
#[inline(always)]
fn round_to_bf16(value: f32) -> u16 {
    let bits = value.to_bits();
    let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16;
    (if value.is_nan() { u32::from(bf16::NAN.to_bits()) } else { rounded }) as u16
}

/// The bits of the nearest float of `dtype`.
#[inline(always)]
pub(crate) fn narrow(value: f32, dtype: DType) -> u32 {
    match dtype {
        DType::BF16 => round_to_bf16(value).into(),
        DType::F16 => f16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The float of `dtype` that has these bits.
#[inline(always)]
pub(crate) fn widen(bits: u32, dtype: DType) -> f32 {
    match dtype {
        DType::BF16 => widen_bf16(bits as u16),
        DType::F16 => f16::from_bits(bits as u16).to_f32(),
        _ => f32::from_bits(bits),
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bf16_rounding_agrees_with_the_half_crate() {
        for upper in 0..=u32::from(u16::MAX) {
            for lower in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(upper << 16 | lower);
                let want = if value.is_nan() { bf16::NAN } else { bf16::from_f32(value) };
                assert_eq!(round_to_bf16(value), want.to_bits(), "{:#x}", value.to_bits());
            }
        }
    }
}
