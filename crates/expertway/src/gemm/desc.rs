//! Descriptions of GEMMs whose operands have been checked.

use crate::{
    base::{
        activation::Activation,
        error::Result,
        matrix::{Matrix, Scales},
    },
    numeric::scale::ScaleRule,
    quant::weights::Weights,
};

/// What happens to a row on its way through one group's weights: `activation(row * W^T + bias)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Projection {
    pub weights: Weights,
    /// `[groups, outputs]`, any float type.
    pub bias: Option<Matrix>,
    pub activation: Option<Activation>,
    /// For a gated activation: whether gate and up outputs alternate, or all the gates come first.
    pub interleaved: bool,
}

impl Projection {
    pub fn plain(weights: Weights, bias: Option<Matrix>) -> Self {
        Self { weights, bias, activation: None, interleaved: false }
    }

    /// Checks that the outputs can be paired as `interleaved` says.
    pub fn activated(self, activation: Activation, interleaved: bool) -> Result<Self> {
        activation.check_interleaved(interleaved)?;
        Ok(Self { activation: Some(activation), interleaved, ..self })
    }

    pub fn is_gated(&self) -> bool {
        self.activation.is_some_and(|activation| activation.is_gated())
    }

    /// The length of a result row.
    pub fn width(&self) -> usize {
        self.weights.outputs / if self.is_gated() { 2 } else { 1 }
    }
}

/// A grouped GEMM whose inputs have been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GemmDesc {
    /// `[rows, inputs]`, of the weights' type unless that is FP8.
    pub x: Matrix,
    /// Present when `x` is FP8, which only Hopper multiplies.
    pub x_scales: Option<Scales>,
    pub projection: Projection,
    /// `[1, groups]`, int32 or int64, with values not yet checked. `None` puts every row in the one group.
    pub counts: Option<Matrix>,
    /// `[1, rows]`, int32: each row's row of `x`. With it, results that no group owns are left as they are.
    pub gather: Option<Matrix>,
    /// `[rows, outputs]`: gets the values before the activation.
    pub pre_activation: Option<Matrix>,
    /// On Hopper, casts the activation to E4M3, and writes its scales here.
    pub cast: Option<(Scales, ScaleRule)>,
    /// Whether a row must get the same bits whatever the number of rows, which rules out the small-M kernel.
    pub batch_invariant: bool,
}

impl GemmDesc {
    /// One group, with nothing gathered or kept.
    pub fn new(x: Matrix, projection: Projection) -> Self {
        Self {
            x,
            x_scales: None,
            projection,
            counts: None,
            gather: None,
            pre_activation: None,
            cast: None,
            batch_invariant: false,
        }
    }

    pub fn rows(&self) -> usize {
        self.gather.map_or(self.x.rows, |gather| gather.cols)
    }
}

/// A weight gradient (wgrad) whose inputs have been checked: for each group, `out[i][j]` is the sum over its rows of
/// `other[row][i] * sorted[row][j]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WgradDesc {
    /// `[rows, out.inputs]`.
    pub sorted: Matrix,
    /// `[rows, out.outputs]`, of the same type. Both widths are multiples of 8.
    pub other: Matrix,
    /// `[1, rows]`, int32: each row's row of `other`.
    pub gather: Option<Matrix>,
    /// On Hopper, those of `sorted` and `other`, which are then FP8 and transposed, with each group padded to 128 rows.
    pub scales: Option<[Scales; 2]>,
    /// As for a [`GemmDesc`].
    pub counts: Option<Matrix>,
    /// In either storage order, and of the operands' type unless that is FP8.
    pub out: Weights,
}
