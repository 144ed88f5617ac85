//! What a kernel multiplies: the weights' format, and apart from it the activations' quantisation.

use super::shape::LINE_BYTES;
use crate::numeric::DType;
use crate::quant::codec::Decoder;
use crate::quant::format::WeightFormat;
use crate::quant::formats::LowBit;
use crate::quant::packed::layout::PACKED_K;
use crate::quant::weights::Weights;
use crate::runtime::Capabilities;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Operands {
    pub main_loop: MainLoop,
    pub quant: ActivationQuant,
}

/// What the rows are quantised to before they are multiplied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ActivationQuant {
    None,
    /// With a scale for each row in each k-block.
    Fp8,
}

impl Operands {
    /// For rows of `dtype`.
    pub fn of(weights: &Weights, dtype: DType, capabilities: Capabilities) -> Self {
        Self::new(MainLoop::of(weights, dtype), capabilities)
    }

    /// This alone decides which weights meet quantised activations.
    pub fn new(main_loop: MainLoop, capabilities: Capabilities) -> Self {
        let is_fp8 = main_loop == MainLoop::Fp8 && capabilities.multiplies_fp8;
        Self { main_loop, quant: if is_fp8 { ActivationQuant::Fp8 } else { ActivationQuant::None } }
    }
}

/// The main loops, which need different tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MainLoop {
    Plain,
    /// FP8 weights. Each k-block's sums are scaled before they are added, which takes a second set of accumulators.
    Fp8,
    /// A 16-bit weight gradient, whose rows lie across the lines of a stage, 64 to a line.
    Wgrad,
    /// Low-bit weights, which are decoded in registers.
    Packed(&'static Decoder),
}

impl MainLoop {
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Plain, Self::Fp8, Self::Wgrad].into_iter().chain(LowBit::decoders().into_iter().map(Self::Packed))
    }

    fn of(weights: &Weights, dtype: DType) -> Self {
        match weights.format {
            WeightFormat::Plain => Self::Plain,
            WeightFormat::Fp8 { .. } => Self::Fp8,
            WeightFormat::Packed(packing) => Self::Packed(packing.decoder(dtype)),
        }
    }

    pub fn weight_bits(self) -> usize {
        match self {
            Self::Plain | Self::Wgrad => 16,
            Self::Fp8 => 8,
            Self::Packed(decoder) => decoder.code_bits as usize,
        }
    }

    /// What a stage holds for each output: its weights, and low-bit ones' scales.
    pub fn output_bytes(self) -> u32 {
        match self {
            Self::Packed(decoder) => PACKED_K as u32 * decoder.code_bits / 8 + decoder.staged_scale_bytes,
            _ => LINE_BYTES,
        }
    }
}
