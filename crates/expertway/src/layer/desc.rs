//! A layer, as the back ends are given it.

use crate::base::{Matrix, Scales};
use crate::gemm::{Invariance, Projection};
use crate::numeric::DType;

/// An [`Mlp`](super::mlp::Mlp) whose weights have been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct MlpDesc {
    /// The type of the result, of unquantised weights, and of the rows unless those are FP8.
    pub dtype: DType,
    pub gate_up: Projection,
    pub down: Projection,
    pub output_scale: f32,
    pub invariance: Invariance,
}

impl MlpDesc {
    pub fn experts(&self) -> usize {
        self.down.weights.groups
    }
}

/// An [`Experts`](super::Experts) whose inputs have been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layer {
    /// `[tokens, hidden]`.
    pub x: Matrix,
    /// Present when a dispatch has already cast `x` to FP8.
    pub x_scales: Option<Scales>,
    /// `[tokens, top_k]`, dense, int32 or int64.
    pub ids: Matrix,
    /// `[1, global experts]`, int32 or int64.
    pub expert_map: Option<Matrix>,
    /// `[tokens, top_k]`, dense, any float type.
    pub topk_weights: Matrix,
    pub mlp: MlpDesc,
    /// At most this many slots are used.
    pub most_rows: usize,
    /// About this many are, which only guides the plan.
    pub likely_rows: usize,
    /// Whether a GPU's down GEMM writes each row to an address of its own, for a direct combine. It needs an invariance.
    pub scatters: bool,
}

impl Layer {
    /// Tokens times top-k.
    pub fn slots(&self) -> usize {
        self.ids.rows * self.ids.cols
    }
}
