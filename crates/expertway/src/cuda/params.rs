//! Structs that Rust fills and CUDA reads.

use crate::{operand::Matrix, tensor::DType};

/// A `#[repr(C)]` struct with a CUDA twin of the same name.
pub(crate) trait Params {
    const NAME: &'static str;

    /// `static_assert`s that fail unless the twin's fields have the same names, offsets and sizes.
    fn layout_checks() -> String;
}

/// Declares a [`Params`] struct. Fields that are such structs themselves are listed after `nests`.
macro_rules! params {
    (
        $(#[$meta:meta])* $vis:vis struct $name:ident { $($field_vis:vis $field:ident: $type:ty,)+ }
        $(nests $($nested:ty),+)?
    ) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug)]
        #[repr(C)]
        $vis struct $name { $($field_vis $field: $type,)+ }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: such a struct holds only numbers.
                unsafe { std::mem::zeroed() }
            }
        }

        impl $crate::cuda::params::Params for $name {
            const NAME: &'static str = stringify!($name);

            fn layout_checks() -> String {
                let mut checks = format!("static_assert(sizeof({}) == {});\n", Self::NAME, size_of::<Self>());
                $(checks += &format!(
                    "EW_CHECK_FIELD({}, {}, {}, {});\n",
                    Self::NAME, stringify!($field), std::mem::offset_of!(Self, $field), size_of::<$type>()
                );)+
                $($(checks += &<$nested as $crate::cuda::params::Params>::layout_checks();)+)?
                checks
            }
        }
    };
}
pub(crate) use params;

params! {
    /// A matrix whose element type the kernel learns at run time. The default is an operand that was left out.
    pub(crate) struct Array {
        data: u64,
        row_stride: u64,
        dtype: u32,
    }
}

/// Kernels name a type by its position here.
pub const DTYPE_CODES: [DType; 8] =
    [DType::BF16, DType::F16, DType::F32, DType::I32, DType::I64, DType::U8, DType::F8E4M3, DType::F8E5M2];

pub(crate) fn dtype_code(dtype: DType) -> u32 {
    DTYPE_CODES.iter().take_while(|&&known| known != dtype).count() as u32
}

impl From<&Matrix> for Array {
    fn from(matrix: &Matrix) -> Self {
        Self { data: matrix.address as u64, row_stride: matrix.row_stride as u64, dtype: dtype_code(matrix.dtype) }
    }
}
