//! The builder methods that only store their arguments.

/// Declares methods that each return `self` with some fields replaced. An argument has its field's name, and converts
/// to that field's type.
macro_rules! setters {
    ($($(#[$meta:meta])* pub fn $name:ident($($field:ident: $type:ty),+);)+) => {$(
        $(#[$meta])*
        #[must_use]
        pub fn $name(self, $($field: $type),+) -> Self {
            Self { $($field: $field.into(),)+ ..self }
        }
    )+};
}
pub(crate) use setters;
