//! Grouped experts, as the back ends are given them.

use crate::base::{Matrix, Scales};
use crate::layer::desc::MlpDesc;

/// A [`GroupedExperts`](super::GroupedExperts) whose inputs have been checked.
#[derive(Clone, Copy, Debug)]
pub(super) struct GroupedLayer {
    /// `[rows, hidden]`, which with a capacity has that many rows for each expert.
    pub x: Matrix,
    /// Present when `x` is FP8. With a capacity, their strides step through experts and then through an expert's rows.
    pub scales: Option<Scales>,
    /// `[1, experts]`, int32 or int64, with values not yet checked.
    pub counts: Matrix,
    pub capacity: Option<usize>,
    /// `[1, rows]`, any float type.
    pub row_weights: Option<Matrix>,
    pub mlp: MlpDesc,
}
