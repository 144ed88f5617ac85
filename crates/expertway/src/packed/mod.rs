//! Weights of 4 and 6 bits: their formats, and the layout that every back end multiplies.

pub(crate) mod cuda;
pub(crate) mod layout;
mod packing;

pub use packing::{LowBit, Packing, Zeros};
