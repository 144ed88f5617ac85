//! Quantised weights, and the casts of activations and gradients.

pub(crate) mod cast;
pub(crate) mod packed;
pub(crate) mod weight;
pub(crate) mod weights;
