//! Descriptors for Hopper's tensor memory accelerator.

use std::{ffi::c_uint, ptr};

use crate::{Error, Gpu, Result};

const INTERLEAVE_NONE: c_uint = 0;
const SWIZZLE_NONE: c_uint = 0;
const SWIZZLE_128_BYTES: c_uint = 3;
const L2_PROMOTION_128_BYTES: c_uint = 2;
const L2_PROMOTION_256_BYTES: c_uint = 3;
const FILL_WITH_ZEROS: c_uint = 0;

/// A three-dimensional tensor, and the box that one copy moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorMapSpec {
    /// Device address of the first element, a multiple of 16.
    pub address: u64,
    /// 1, 2 or 4.
    pub element_bytes: u32,
    /// Extents in elements, innermost first, each from 1 to 2^32.
    pub dims: [u64; 3],
    /// Strides of the outer two dimensions, multiples of 16 below 2^40.
    pub stride_bytes: [u64; 2],
    /// Extents of the box, each from 1 to 256. The innermost spans a multiple of 16 bytes.
    pub box_dims: [u32; 3],
    /// Whether boxes land with the 128-byte swizzle. Their innermost extent then spans 128 bytes at most.
    pub swizzled: bool,
    /// Whether L2 fetches 256 bytes at a time, and not 128.
    pub fetches_wide: bool,
}

/// A `CUtensorMap`, to be passed in a kernel's `__grid_constant__` parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(64))]
pub struct TensorMap([u8; 128]);

impl Default for TensorMap {
    fn default() -> Self {
        Self([0; 128])
    }
}

impl Gpu {
    /// Encodes a map that reads zeros out of bounds.
    pub fn tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        /// The hardware needs 64-byte alignment, but CUDA 13 declares the type with 128.
        #[repr(align(128))]
        struct Aligned(TensorMap);

        // Copies do no arithmetic, so the unsigned type of each width serves every format.
        let data_type = match spec.element_bytes {
            1 => 0,
            2 => 1,
            4 => 2,
            other => return Err(Error::invalid("element_bytes", other, "1, 2 or 4")),
        };
        let promotion = if spec.fetches_wide { L2_PROMOTION_256_BYTES } else { L2_PROMOTION_128_BYTES };
        let mut map = Aligned(TensorMap::default());
        let _current = self.enter()?;
        // SAFETY: the arrays have the lengths that rank 3 needs, and the address is only recorded.
        let encoded = unsafe {
            self.driver.cuTensorMapEncodeTiled(
                (&raw mut map.0).cast(),
                data_type,
                3,
                ptr::without_provenance_mut(spec.address as usize),
                spec.dims.as_ptr(),
                spec.stride_bytes.as_ptr(),
                spec.box_dims.as_ptr(),
                [1u32; 3].as_ptr(),
                INTERLEAVE_NONE,
                if spec.swizzled { SWIZZLE_128_BYTES } else { SWIZZLE_NONE },
                promotion,
                FILL_WITH_ZEROS,
            )
        };
        match encoded {
            Ok(()) => Ok(map.0),
            Err(cause @ Error::Driver { .. }) => Err(Error::system(format!("encode {spec:?}"), cause)),
            Err(other) => Err(other),
        }
    }
}
