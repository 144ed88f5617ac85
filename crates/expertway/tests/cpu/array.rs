//! Arrays of any type and layout, each ending at a page that faults when touched.

use std::ptr;

use expertway::{DType, Memory, Tensor, TensorMut, bf16, f16};

/// A multiple of every page size.
const GUARD_BYTES: usize = 1 << 16;

pub struct Array {
    dtype: DType,
    shape: Vec<usize>,
    strides: Vec<usize>,
    mapping: *mut u8,
    mapped_bytes: usize,
    start: *mut u8,
    bytes: usize,
}

impl Array {
    /// Zeros that take no memory until they are written.
    pub fn sparse(dtype: DType, shape: &[usize], strides: &[usize]) -> Self {
        let last: usize = shape.iter().zip(strides).map(|(size, stride)| size.saturating_sub(1) * stride).sum();
        let bytes = if shape.contains(&0) { 0 } else { (last + 1) * dtype.bytes() };
        let usable = bytes.next_multiple_of(GUARD_BYTES);
        let (mapped_bytes, flags) =
            (usable + GUARD_BYTES, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE);
        // SAFETY: this makes a new mapping and stays within it.
        unsafe {
            let mapping = libc::mmap(ptr::null_mut(), mapped_bytes, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
            assert_ne!(mapping, libc::MAP_FAILED);
            assert_eq!(libc::mprotect(mapping.add(usable), GUARD_BYTES, libc::PROT_NONE), 0);
            let (mapping, start) = (mapping.cast(), mapping.add(usable - bytes).cast());
            Self { dtype, shape: shape.to_vec(), strides: strides.to_vec(), mapping, mapped_bytes, start, bytes }
        }
    }

    /// Every bit set, which is NaN in each float type, with `gap` such elements after each line. If `transposed`, the
    /// last two dimensions are stored the other way round.
    pub fn stale(dtype: DType, shape: &[usize], transposed: bool, gap: usize) -> Self {
        let (rank, mut stride) = (shape.len(), 1);
        let (mut order, mut strides): (Vec<usize>, _) = ((0..rank).rev().collect(), vec![0; rank]);
        if transposed {
            order.swap(0, 1);
        }
        for dim in order {
            strides[dim] = stride;
            stride = stride * shape[dim] + gap;
        }
        let array = Self::sparse(dtype, shape, &strides);
        // SAFETY: these are the array's own bytes.
        unsafe { array.start.write_bytes(0xff, array.bytes) };
        array
    }

    pub fn dense(dtype: DType, shape: &[usize]) -> Self {
        Self::stale(dtype, shape, false, 0)
    }

    /// Stale bytes at an odd address.
    pub fn scratch(bytes: usize) -> Self {
        Self::dense(DType::U8, &[bytes | 1])
    }

    pub fn filled(mut self, mut value: impl FnMut() -> f64) -> Self {
        (0..self.len()).for_each(|index| self.set(index, value()));
        self
    }

    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Where the element with this row-major index lies.
    fn at<T>(&self, mut index: usize) -> *mut T {
        assert!(index < self.len());
        let mut offset = 0;
        for (size, stride) in self.shape.iter().zip(&self.strides).rev() {
            offset += index % size * stride;
            index /= size;
        }
        self.start.wrapping_add(offset * self.dtype.bytes()).cast()
    }

    pub fn set(&mut self, index: usize, value: f64) {
        // SAFETY: `at` checks the index.
        unsafe {
            match self.dtype {
                DType::BF16 => *self.at(index) = bf16::from_f32(value as f32),
                DType::F16 => *self.at(index) = f16::from_f32(value as f32),
                DType::F32 => *self.at(index) = value as f32,
                DType::I32 => *self.at(index) = value as i32,
                DType::I64 => *self.at(index) = value as i64,
                _ => *self.at(index) = value as u8,
            }
        }
    }

    pub fn get(&self, index: usize) -> f64 {
        // SAFETY: `at` checks the index.
        unsafe {
            match self.dtype {
                DType::BF16 => (*self.at::<bf16>(index)).into(),
                DType::F16 => (*self.at::<f16>(index)).into(),
                DType::F32 => (*self.at::<f32>(index)).into(),
                DType::I32 => (*self.at::<i32>(index)).into(),
                DType::I64 => *self.at::<i64>(index) as f64,
                _ => (*self.at::<u8>(index)).into(),
            }
        }
    }

    pub fn values(&self) -> Vec<f64> {
        (0..self.len()).map(|index| self.get(index)).collect()
    }

    /// All its memory, gaps included.
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: these are the array's own bytes.
        unsafe { std::slice::from_raw_parts(self.start, self.bytes) }
    }

    pub fn tensor(&self) -> Tensor<'_> {
        let address = self.start.expose_provenance();
        // SAFETY: the view borrows the array.
        unsafe { Tensor::from_raw(Memory::Host, address, self.dtype, &self.shape, Some(&self.strides)) }.unwrap()
    }

    pub fn tensor_mut(&mut self) -> TensorMut<'_> {
        let address = self.start.expose_provenance();
        // SAFETY: the view borrows the array.
        unsafe { TensorMut::from_raw(Memory::Host, address, self.dtype, &self.shape, Some(&self.strides)) }.unwrap()
    }
}

impl Drop for Array {
    fn drop(&mut self) {
        // SAFETY: the mapping is this array's alone.
        unsafe { libc::munmap(self.mapping.cast(), self.mapped_bytes) };
    }
}
