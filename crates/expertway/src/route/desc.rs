//! Routing and its gradient, as the back ends are given them.

use crate::base::{Error, Matrix, Result};

/// How logits become scores.
// In the same order as in `score.cuh`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Score {
    /// A softmax over all experts.
    #[default]
    Softmax,
    /// The sigmoid of each logit.
    Sigmoid,
    /// The square root of each logit's softplus, `sqrt(ln(1 + exp(logit)))`.
    SqrtSoftplus,
}

impl Score {
    pub(super) const ALL: [Self; 3] = [Self::Softmax, Self::Sigmoid, Self::SqrtSoftplus];

    /// The name that [`str::parse`] takes.
    pub fn name(self) -> &'static str {
        ["softmax", "sigmoid", "sqrtsoftplus"][self as usize]
    }
}

impl std::str::FromStr for Score {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|score| score.name() == name).ok_or_else(|| {
            Error::Value(format!("`score` is {name:?}, but must be \"softmax\", \"sigmoid\" or \"sqrtsoftplus\""))
        })
    }
}

/// A [`Route`](super::Route) whose arguments have been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Routing {
    /// `[tokens, experts]`, any float type.
    pub logits: Matrix,
    /// `[1, experts]`, any float type.
    pub bias: Option<Matrix>,
    pub score: Score,
    pub renormalize: bool,
    /// Whether experts are ranked by their logits and not by score plus bias.
    pub ranks_logits: bool,
    /// 1 whenever no group is dropped.
    pub groups: usize,
    pub keep_groups: usize,
    pub scale: f32,
    /// `[tokens, top_k]`, dense, int32 or int64.
    pub ids: Matrix,
    /// `[tokens, top_k]`, dense, float32.
    pub weights: Matrix,
}

/// The checked arguments of a backward pass.
pub(super) struct Backward {
    pub logits: Matrix,
    /// Dense.
    pub ids: Matrix,
    pub grads: Matrix,
    pub score: Score,
    pub renormalize: bool,
    pub scale: f32,
    pub out: Matrix,
}
