//! Descriptions of GEMMs whose operands have been checked.

use crate::base::{Activation, Matrix, Result, Scales};
use crate::numeric::ScaleRule;
pub(crate) use crate::params::Gating;
use crate::params::RowGradientParams;
use crate::quant::weights::Weights;

/// What becomes of a GEMM's FP32 sums, in the order of the fields. The default only stores them.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Epilogue {
    /// `[groups, N]`, any float type.
    pub bias: Option<Matrix>,
    pub low_rank: Option<LowRank>,
    /// `[M, N]`: gets the values before the activation.
    pub pre_activation: Option<Matrix>,
    pub activation: Option<Activation>,
    /// For a gated activation: whether gate and up outputs alternate, or all the gates come first.
    pub interleaved: bool,
    /// Casts the activation to E4M3, and writes its scales here. The plan must have such an epilogue.
    pub cast: Option<(Scales, ScaleRule)>,
    /// Takes the sums, which are the gradient of this activation, back through it. The result is then the weighted
    /// activation. The plan must have such an epilogue.
    pub gradient: Option<(Activation, RowGradientParams)>,
    pub store: Store,
}

/// A product that is added to a GEMM's sums: `rows * weights^T`. Both are of the type that the GEMM rounds to.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LowRank {
    /// `[M, rank]`, where the rank is a multiple of [`Self::RANK_STEP`].
    pub rows: Matrix,
    /// `[N, rank]`, dense: those of the first group.
    pub weights: Matrix,
    /// In elements.
    pub group_stride: usize,
}

impl LowRank {
    /// The ranks that one MMA takes.
    pub const RANK_STEP: usize = 16;
}

/// Where result rows go.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Store {
    #[default]
    Contiguous,
    /// To the addresses in the `u64[M]` at this address. A row whose address is 0 is left out. The device must be able
    /// to scatter, and the GEMM have an [`Invariance`], with a 16-bit result and no gather.
    Scatter(u64),
}

impl Store {
    /// 0 unless it scatters.
    pub fn row_addresses(self) -> u64 {
        if let Self::Scatter(addresses) = self { addresses } else { 0 }
    }
}

/// One group's weights and what follows them: a row becomes `activation(row * W^T + bias)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Projection {
    pub weights: Weights,
    pub epilogue: Epilogue,
}

impl Projection {
    pub fn plain(weights: Weights, bias: Option<Matrix>) -> Self {
        Self { weights, epilogue: Epilogue { bias, ..Epilogue::default() } }
    }

    /// Checks that the outputs can be paired as `interleaved` says.
    pub fn activated(self, activation: Activation, interleaved: bool) -> Result<Self> {
        activation.check_interleaved(interleaved)?;
        Ok(Self { epilogue: Epilogue { activation: Some(activation), interleaved, ..self.epilogue }, ..self })
    }

    pub fn gating(&self) -> Gating {
        match self.epilogue.activation {
            Some(activation) if activation.is_gated() && self.epilogue.interleaved => Gating::Interleaved,
            Some(activation) if activation.is_gated() => Gating::Halves,
            _ => Gating::None,
        }
    }

    /// The length of a result row.
    pub fn width(&self) -> usize {
        self.weights.outputs / if self.gating() == Gating::None { 1 } else { 2 }
    }
}

/// What a row's bits must not depend on. The kernels for few rows add their sums in an order of their own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Invariance {
    /// They may depend on anything in the call.
    #[default]
    None,
    /// The number of spare rows, which across ranks differs between exact and worst-case sizes.
    SpareRows,
    /// Any other row.
    Batch,
}

/// A grouped GEMM, `out[M, N] = epilogue(x[M, K] * weights[N, K]^T)`. N counts the weights' outputs, and K their inputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GemmDesc {
    /// Of the weights' type, unless that is FP8 or low-bit.
    pub x: Matrix,
    /// Present when `x` is FP8, which the device must be able to multiply.
    pub x_scales: Option<Scales>,
    /// `[1, M]`, int32: each row's row of `x`. With it, results that no group owns are left as they are.
    pub gather: Option<Matrix>,
    pub weights: Weights,
    /// `[1, groups]`, int32 or int64, with values not yet checked. `None` puts every row in the one group.
    pub counts: Option<Matrix>,
    pub epilogue: Epilogue,
    pub invariance: Invariance,
}

impl GemmDesc {
    /// One group, with no gather.
    pub fn new(x: Matrix, Projection { weights, epilogue }: Projection) -> Self {
        Self { x, x_scales: None, gather: None, weights, counts: None, epilogue, invariance: Invariance::None }
    }

    pub fn projection(&self) -> Projection {
        Projection { weights: self.weights, epilogue: self.epilogue }
    }

    pub fn rows(&self) -> usize {
        self.gather.map_or(self.x.rows, |gather| gather.cols)
    }
}

/// A weight gradient (wgrad): each group's `out[i][j]` is the sum over its rows of `a[row][i] * b[row][j]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WgradDesc {
    /// `[rows, out.inputs]`.
    pub b: Matrix,
    /// `[rows, out.outputs]`, of the same type. Both widths are multiples of 8.
    pub a: Matrix,
    /// `[1, rows]`, int32: each row's row of `a`.
    pub gather: Option<Matrix>,
    /// Those of `b` and `a`, which are then FP8 and transposed, with each group padded to 128 rows.
    pub scales: Option<[Scales; 2]>,
    /// As for a [`GemmDesc`].
    pub counts: Option<Matrix>,
    /// In either storage order, and of the operands' type unless that is FP8 or it `adds`.
    pub out: Weights,
    /// Whether the sums are added to `out`, which is then FP32.
    pub adds: bool,
}
