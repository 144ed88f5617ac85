//! The tensors of a layer as they are handed out, whatever the checkpoint's layout.

use std::ops::Range;

use super::piece::{Content, Piece};
use crate::numeric::BLOCK;
use crate::quant::packed::Packing;

/// A tensor of a layer. The letters are the sizes in [`LayerConfig`](crate::LayerConfig).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Part {
    /// `[E, H]`, the weight that gives the logits.
    Router,
    /// `[E]`, added to the logits. Optional.
    RouterBias,
    /// `[E]`, added to the scores for ranking only; read it as `f32`. Optional.
    CorrectionBias,
    /// `[E, 2I, H]`, gate rows first.
    GateUp,
    /// `[E, 2I]`, gates first. Optional.
    GateUpBias,
    /// `[E, H, I]`.
    Down,
    /// `[E, H]`. Optional.
    DownBias,
    /// `[1, 2S, H]`, gate rows first. Optional.
    SharedGateUp,
    /// `[1, H, S]`. Optional.
    SharedDown,
    /// `[E, ceil(2I / block_rows), ceil(H / 128)]`; read it as `f32`. Present when the routed experts are FP8.
    GateUpScales,
    /// `[E, ceil(H / block_rows), ceil(I / 128)]`, likewise.
    DownScales,
    /// `[1, ceil(2S / block_rows), ceil(H / 128)]`; read it as `f32`. Present when the shared expert is FP8.
    SharedGateUpScales,
    /// `[1, ceil(H / block_rows), ceil(S / 128)]`, likewise.
    SharedDownScales,
}

impl Part {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Router => "router",
            Self::RouterBias => "router_bias",
            Self::CorrectionBias => "correction_bias",
            Self::GateUp => "gate_up",
            Self::GateUpBias => "gate_up_bias",
            Self::Down => "down",
            Self::DownBias => "down_bias",
            Self::SharedGateUp => "shared_gate_up",
            Self::SharedDown => "shared_down",
            Self::GateUpScales => "gate_up_scales",
            Self::DownScales => "down_scales",
            Self::SharedGateUpScales => "shared_gate_up_scales",
            Self::SharedDownScales => "shared_down_scales",
        }
    }
}

/// A part, as the pieces whose concatenation it is.
pub struct Stored {
    pub shape: Vec<usize>,
    pub pieces: Vec<Piece>,
    /// Present if the part can be read as FP8, with its scales as another part.
    pub block_rows: Option<usize>,
    /// Present if the part can be read in its low-bit form.
    pub packing: Option<Packing>,
}

impl Stored {
    pub fn new(shape: &[usize], pieces: Vec<Piece>) -> Self {
        Self { shape: shape.to_vec(), pieces, block_rows: None, packing: None }
    }

    /// The pieces of a range of experts, in a part that is a stack of matrices.
    pub fn pieces_of(&self, experts: Range<usize>) -> &[Piece] {
        let each = self.pieces.len() / self.shape[0];
        &self.pieces[experts.start * each..experts.end * each]
    }

    /// The scales of a stack of matrices and the rows that share one, if every piece is FP8.
    pub fn scales(&self) -> Option<(Self, usize)> {
        let fp8 = self.pieces.iter().map(|piece| match &piece.content {
            Content::Fp8(scales) => Some((piece, scales)),
            _ => None,
        });
        let fp8: Vec<_> = fp8.collect::<Option<_>>()?;
        let block_rows =
            fp8.iter().map(|(piece, scales)| scales.block_rows(piece.rows, piece.rows < self.shape[1])).min()?;
        let cols = self.shape[2].div_ceil(BLOCK);
        let pieces = fp8.into_iter().map(|(piece, scales)| {
            let content = Content::ScalesOnly { scales: scales.clone(), block_rows };
            Piece { rows: piece.rows.div_ceil(block_rows), cols, content, ..piece.clone() }
        });
        Some((Self::new(&[self.shape[0], self.shape[1].div_ceil(block_rows), cols], pieces.collect()), block_rows))
    }
}
