//! The structs and enums that Rust and CUDA share. Each is declared once, in a CUDA file, with the mark `EW_REPR_C`.
//!
//! `build.rs` writes their twins here. A field that is a pointer becomes a `u64`, and one that is an enum a `u32`.
#![allow(non_upper_case_globals, reason = "the sizes of arrays keep their names from CUDA")]

use expertway_jit::TensorMap;

/// A `#[repr(C)]` twin of a CUDA struct. Its default is all zeros, which stands for operands that were left out.
pub(crate) trait Params {
    /// The struct's name in both languages.
    const NAME: &'static str;

    /// `static_assert`s that fail unless the CUDA struct, and those that it names, have the same offsets and sizes.
    fn layout_checks() -> String;
}

macro_rules! params {
    (enum $name:ident { $($variant:ident,)+ }) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[allow(dead_code, reason = "some values occur only on a GPU")]
        pub(crate) enum $name { $($variant),+ }
    };
    ($name:ident { $($field:ident: $type:ty,)+ } names [$($named:ty),*]) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        #[repr(C)]
        pub(crate) struct $name { $(pub $field: $type,)+ }

        impl Default for $name {
            fn default() -> Self {
                // SAFETY: such a struct holds only numbers.
                unsafe { std::mem::zeroed() }
            }
        }

        impl Params for $name {
            const NAME: &'static str = stringify!($name);

            fn layout_checks() -> String {
                let mut checks = format!("static_assert(sizeof({}) == {});\n", Self::NAME, size_of::<Self>());
                $(checks += &format!(
                    "EW_CHECK_FIELD({}, {}, {}, {});\n",
                    Self::NAME, stringify!($field), std::mem::offset_of!(Self, $field), size_of::<$type>()
                );)+
                checks $(+ &<$named>::layout_checks())*
            }
        }
    };
}

include!(concat!(env!("OUT_DIR"), "/params.rs"));
