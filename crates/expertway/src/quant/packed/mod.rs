//! Weights of 4 and 6 bits: their formats, and the layout that every back end multiplies.

mod codes;
pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod fields;
pub(crate) mod layout;
mod packing;
mod quantize;
mod rows;
mod saved;
pub(crate) mod tiled;

pub use packing::{LowBit, Packing, Zeros};
pub use saved::Unpacked;
