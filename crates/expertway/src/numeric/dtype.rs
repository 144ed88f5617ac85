//! The element types of tensors.

use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// bfloat16.
    BF16,
    /// IEEE half precision.
    F16,
    /// IEEE single precision.
    F32,
    /// 32-bit signed integers.
    I32,
    /// 64-bit signed integers.
    I64,
    /// Bytes, as scratch memory is given.
    U8,
    /// 8-bit floats with 4 exponent bits and no infinity, as PyTorch's `float8_e4m3fn`.
    F8E4M3,
    /// 8-bit floats with 5 exponent bits, as PyTorch's `float8_e5m2`.
    F8E5M2,
}

impl DType {
    /// The size of one element.
    pub const fn bytes(self) -> usize {
        match self {
            Self::U8 | Self::F8E4M3 | Self::F8E5M2 => 1,
            Self::BF16 | Self::F16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// PyTorch's name for it.
    pub const fn name(self) -> &'static str {
        match self {
            Self::BF16 => "bfloat16",
            Self::F16 => "float16",
            Self::F32 => "float32",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::U8 => "uint8",
            Self::F8E4M3 => "float8_e4m3fn",
            Self::F8E5M2 => "float8_e5m2",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Kernels name a type by its position here.
pub const DTYPE_CODES: [DType; 8] =
    [DType::BF16, DType::F16, DType::F32, DType::I32, DType::I64, DType::U8, DType::F8E4M3, DType::F8E5M2];

pub(crate) fn dtype_code(dtype: DType) -> u32 {
    DTYPE_CODES.iter().take_while(|&&known| known != dtype).count() as u32
}
