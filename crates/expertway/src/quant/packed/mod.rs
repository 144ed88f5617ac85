//! Low-bit matrices in the layout that every back end multiplies.

mod codes;
pub(crate) mod cuda;
pub(crate) mod layout;
mod packing;
pub(crate) mod quantize;
pub(crate) mod rows;
pub(crate) mod tiled;
mod unpacked;

pub use packing::Packing;
pub use unpacked::{PARTS, Unpacked};
