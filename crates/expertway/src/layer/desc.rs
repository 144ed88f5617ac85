//! A layer, as the back ends are given it.

use crate::base::{Matrix, Scales};
use crate::gemm::Projection;
use crate::numeric::DType;

/// An [`Experts`](super::Experts) whose inputs have been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    /// The type of the result, of unquantised weights, and of `x` unless that is FP8.
    pub dtype: DType,
    /// `[tokens, hidden]`.
    pub x: Matrix,
    /// Present when a dispatch has already cast `x` to FP8.
    pub x_scales: Option<Scales>,
    /// `[tokens, top_k]`, dense, int32 or int64.
    pub ids: Matrix,
    /// `[tokens, top_k]`, dense, any float type.
    pub topk_weights: Matrix,
    pub gate_up: Projection,
    pub down: Projection,
    /// At most this many slots are used.
    pub most_rows: usize,
    /// About this many are, which only guides the plan.
    pub likely_rows: usize,
    /// Whether a token must get the same bits whatever those two are. Across ranks they depend on how sizes are found.
    pub batch_invariant: bool,
    /// Whether a GPU's down GEMM writes each row to an address of its own, for a direct combine. It is then batch-invariant.
    pub scatters: bool,
}

impl Layer {
    /// Tokens times top-k.
    pub fn slots(&self) -> usize {
        self.ids.rows * self.ids.cols
    }
}
