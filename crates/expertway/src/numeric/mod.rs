//! Number formats, and the rules that choose scales.

pub(crate) mod dtype;
pub(crate) mod float;
pub(crate) mod fp8;
pub(crate) mod functions;
pub(crate) mod scale;
pub(crate) mod small;

pub(crate) use self::dtype::dtype_code;
pub use self::dtype::{DTYPE_CODES, DType};
pub(crate) use self::float::{narrow, round_to_bf16, widen, widen_bf16};
pub(crate) use self::fp8::{BLOCK, cast_block};
pub use self::fp8::{F8E4M3, F8E5M2};
pub(crate) use self::functions::{at_most, exp, normal};
pub(crate) use self::scale::{ScaleRule, greatest_finite, mx_exponent, mx_value};
pub(crate) use self::small::SmallFloat;
