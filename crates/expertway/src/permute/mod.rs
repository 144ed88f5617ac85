//! From a token's slots to rows sorted by expert, and back.
//!
//! `row_of_slot` is int32 `[tokens, top_k]` throughout, and negative for an unused slot. The CPU refuses a row that
//! does not exist. A GPU, which cannot without a wait, reads nothing there and gives NaN.

pub(crate) mod cpu;
pub(crate) mod cuda;
pub(crate) mod steps;
