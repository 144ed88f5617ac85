//! Structs that Rust fills and CUDA reads.

/// A `#[repr(C)]` struct with a CUDA twin of the same name.
pub trait Params {
    /// The struct's name in both languages.
    const NAME: &'static str;

    /// `static_assert`s that fail unless the twin's fields have the same names, offsets and sizes.
    fn layout_checks() -> String;
}

/// Declares a [`Params`] struct. Fields that are such structs themselves are listed after `nests`.
#[macro_export]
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

        impl $crate::Params for $name {
            const NAME: &'static str = stringify!($name);

            fn layout_checks() -> String {
                let mut checks = format!("static_assert(sizeof({}) == {});\n", Self::NAME, size_of::<Self>());
                $(checks += &format!(
                    "EW_CHECK_FIELD({}, {}, {}, {});\n",
                    Self::NAME, stringify!($field), std::mem::offset_of!(Self, $field), size_of::<$type>()
                );)+
                $($(checks += &<$nested as $crate::Params>::layout_checks();)+)?
                checks
            }
        }
    };
}
