//! The plain structs that Rust and CUDA share. `layout.cuh` declares them, and says what each field means.
//!
//! A window is a [`Control`] block and then [`DEPTH`] buffers. Step `s` of the group uses buffer `s % DEPTH`.

mod buffer;
mod header;
mod operands;
mod status;
mod step;
mod window;

pub(crate) use self::buffer::*;
pub use self::header::*;
pub(crate) use self::operands::*;
pub(crate) use self::status::*;
pub(crate) use self::step::*;
pub use self::window::*;
