//! The plain structs that Rust and CUDA share. `layout.cuh` has their twins, which the compiler compares with them.
//!
//! A window is a [`Control`] block and then [`DEPTH`] buffers. Step `s` of the group uses buffer `s % DEPTH`.

mod buffer;
mod header;
mod operands;
mod status;
mod step;
mod window;

pub(crate) use self::{buffer::*, operands::*, status::*, step::*};
pub use self::{header::*, window::*};
