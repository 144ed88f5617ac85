//! Quantised weights, and the casts of activations and gradients.

pub(crate) mod cast;
pub(crate) mod codec;
pub(crate) mod dequantize;
pub(crate) mod format;
pub(crate) mod formats;
pub(crate) mod packed;
pub(crate) mod repack;
pub(crate) mod saved;
pub(crate) mod weight;
pub(crate) mod weights;
