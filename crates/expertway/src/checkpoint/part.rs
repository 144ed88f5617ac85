//! The tensors of a layer as they are handed out, whatever the checkpoint's layout.

use std::ops::Range;

use super::error::refuse;
use super::join::{common_packing, fp8_packing, gcd};
use super::piece::{Content, Piece};
use super::scales::STEP;
use crate::base::Result;
use crate::numeric::BLOCK;
use crate::quant::formats::LowBit;
use crate::quant::packed::Packing;

/// A tensor of a layer. The letters are the sizes in [`LayerConfig`](crate::LayerConfig).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Part {
    /// `[E + Z, H]`, the weight that gives the logits.
    Router,
    /// `[E]`, added to the logits. Optional.
    RouterBias,
    /// `[E + Z]`, added to the scores for ranking only; read it as `f32`. Optional.
    CorrectionBias,
    /// `[E, 2I, H]`, gate rows first, or `[E, I, H]` if the activation has no gate.
    GateUp,
    /// `[E, 2I]`, gates first. Optional.
    GateUpBias,
    /// `[E, H, I]`.
    Down,
    /// `[E, H]`. Optional.
    DownBias,
    /// `[1, 2S, H]` or `[1, S, H]`, likewise. Optional.
    SharedGateUp,
    /// `[1, H, S]`. Optional.
    SharedDown,
    /// `[E, ceil(2I / block_rows), ceil(H / 128)]`; read it as `f32`. Present when `GateUp` is plain FP8.
    ///
    /// With a `block_rows` of 1, the last size is 1.
    GateUpScales,
    /// `[E, ceil(H / block_rows), ceil(I / 128)]`, likewise.
    DownScales,
    /// `[1, ceil(2S / block_rows), ceil(H / 128)]`, likewise.
    SharedGateUpScales,
    /// `[1, ceil(H / block_rows), ceil(S / 128)]`, likewise.
    SharedDownScales,
    /// `[1, H]`. The sigmoid of its product with a token is the weight of the shared expert. Optional, as are the rest.
    SharedGate,
    /// `[L, H]`, which projects tokens for the routed experts. Those then have L in place of H.
    ToLatent,
    /// `[H, L]`, which projects the routed experts' sum back.
    FromLatent,
    /// `[E]`, a factor of the weight of each slot that names the expert.
    ExpertFactors,
    /// `[vocabulary, top_k]`, the experts of each token id, which the router only weights; read it as `i32`.
    TokenExperts,
    /// `[H]`, the weight of an RMS norm on the router's input, which is also divided by the root of H.
    RouterNorm,
    /// `[H]`, the weight of an RMS norm on the routed experts' input.
    RoutedInputNorm,
    /// `[H]`, the same for their sum.
    RoutedOutputNorm,
    /// `[H]`, the same for the shared expert's input.
    SharedInputNorm,
    /// `[H]`, the same for its result.
    SharedOutputNorm,
    /// `[H]`, the same for the layer's result.
    OutputNorm,
    /// `[H]`, added to the layer's result.
    OutputBias,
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
            Self::SharedGate => "shared_gate",
            Self::ToLatent => "to_latent",
            Self::FromLatent => "from_latent",
            Self::ExpertFactors => "expert_factors",
            Self::TokenExperts => "token_experts",
            Self::RouterNorm => "router_norm",
            Self::RoutedInputNorm => "routed_input_norm",
            Self::RoutedOutputNorm => "routed_output_norm",
            Self::SharedInputNorm => "shared_input_norm",
            Self::SharedOutputNorm => "shared_output_norm",
            Self::OutputNorm => "output_norm",
            Self::OutputBias => "output_bias",
        }
    }
}

/// A part, as the pieces whose concatenation it is.
pub struct Stored {
    pub shape: Vec<usize>,
    pub pieces: Vec<Piece>,
    /// Present if the part can be read as FP8, with its scales as another part.
    pub block_rows: Option<usize>,
    /// Present if the part can be read in packed form.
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

    /// Lets a stack of matrices be read with its own codes, if one format holds them all. Returns any separate scales.
    ///
    /// `is_aligned` says that the kernels for plain FP8 take its shape. A mix of FP8 and wider floats is left to be decoded.
    pub fn keep_codes(&mut self, is_aligned: bool) -> Result<Option<Self>> {
        let scales = self.pieces.iter().map(|piece| match &piece.content {
            Content::Fp8(scales) => Some(scales),
            _ => None,
        });
        let (outputs, inputs) = (self.shape[1], self.shape[2]);
        let Some(scales) = scales.collect::<Option<Vec<_>>>() else {
            let common = common_packing(&self.pieces).or_else(|[one, other]| {
                refuse!(
                    "`{}` and `{}` are not quantised alike; one projection of the routed experts cannot mix formats, \
                     types of scales or orders",
                    one.tensor.name,
                    other.tensor.name
                )
            })?;
            self.packing = common.map(|packing| Packing { outputs, ..packing });
            return Ok(None);
        };
        let group_size = scales.iter().map(|own| own.size[1]).filter(|&size| size < inputs).reduce(gcd);
        let packing = fp8_packing(&scales, [outputs, inputs], group_size.unwrap_or(inputs))
            .or_else(|why| refuse!("`{}` cannot be held in FP8: {why}", self.pieces[0].tensor.name))?;
        let pairs = || self.pieces.iter().zip(&scales);
        let rows = pairs().map(|(piece, own)| own.block_rows(piece.rows, piece.rows < outputs)).fold(BLOCK, usize::min);
        let is_coarse = rows >= STEP && group_size.is_none_or(|size| size.is_multiple_of(BLOCK));
        if !is_aligned || packing.format == LowBit::Mxfp8 || !is_coarse && group_size.is_some() {
            self.packing = Some(packing);
            return Ok(None);
        }
        let (block_rows, cols) = if is_coarse { (rows, inputs.div_ceil(BLOCK)) } else { (1, 1) };
        let pieces = pairs().map(|(piece, &scales)| {
            let content = Content::ScalesOnly { scales: scales.clone(), block_rows };
            Piece { rows: piece.rows.div_ceil(block_rows), cols, content, ..piece.clone() }
        });
        let separate = Self::new(&[self.shape[0], outputs.div_ceil(block_rows), cols], pieces.collect());
        self.block_rows = Some(block_rows);
        Ok(Some(separate))
    }

    /// If it is kept in 4 bits, whether the checkpoint quantises the inputs of all of its matrices.
    pub fn quantises_inputs(&self) -> Option<bool> {
        let declares = |piece: &Piece| matches!(&piece.content, Content::LowBit(codes) if codes.quantises_inputs);
        self.packing.filter(|packing| packing.element().bits == 4).map(|_| self.pieces.iter().all(declares))
    }
}
