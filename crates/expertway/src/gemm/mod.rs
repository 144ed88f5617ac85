//! The grouped matrix product behind every projection.

pub(crate) mod cpu;
pub(crate) mod cuda;
mod linear;

pub use linear::{GroupedLinear, Linear};

use crate::{
    activation::Activation,
    operand::{Matrix, Weights},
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

    pub fn is_gated(&self) -> bool {
        self.activation.is_some_and(|activation| activation.is_gated())
    }

    /// Whether a GPU finds rows through their tokens. Only a layer's first product does, and only it has an activation.
    pub fn gathers(&self) -> bool {
        self.activation.is_some()
    }

    /// The length of a result row.
    pub fn width(&self) -> usize {
        self.weights.outputs / if self.is_gated() { 2 } else { 1 }
    }
}

/// A [`Linear`] or [`GroupedLinear`] whose inputs have been checked.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Product {
    /// `[rows, inputs]`, of the weights' type.
    pub x: Matrix,
    pub projection: Projection,
    /// `[1, groups]`, int32 or int64, with values not yet checked. `None` puts every row in the one group.
    pub counts: Option<Matrix>,
}

/// The most tiles of `tile_rows` that `rows` rows can make, however they fall into `groups` groups.
pub(crate) fn most_tiles(rows: usize, groups: usize, tile_rows: u32) -> usize {
    let started = groups.min(rows);
    started + (rows - started) / tile_rows as usize
}
