//! What a kernel multiplies: the weights' format, and apart from it the activations' quantisation.

use super::shape::LINE_BYTES;
use crate::numeric::DType;
use crate::quant::codec::Decoder;
use crate::quant::format::{InputFormat, WeightFormat};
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

/// The order of the inputs in an FP8 row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowOrder {
    Natural,
    /// For 4-bit weights, as `interleave.cuh` has it.
    Interleaved,
}

impl RowOrder {
    /// The length of a row of `inputs`.
    pub fn padded(self, inputs: usize) -> usize {
        if self == Self::Interleaved { inputs.next_multiple_of(32) } else { inputs }
    }
}

impl Operands {
    /// For rows of `dtype`. These constructors alone decide which weights meet quantised activations.
    pub fn of(weights: &Weights, dtype: DType, capabilities: Capabilities) -> Self {
        let is_asked = weights.input_format == Some(InputFormat::Fp8) && capabilities.multiplies_4_bit_in_fp8;
        let decoder = weights.packing().filter(|_| is_asked).and_then(|packing| packing.fp8_decoder());
        decoder.map_or_else(|| Self::unasked(weights, dtype, capabilities), Self::packed_fp8)
    }

    /// The same, were there no `input_format`.
    pub fn unasked(weights: &Weights, dtype: DType, capabilities: Capabilities) -> Self {
        let main_loop = MainLoop::of(weights, dtype);
        if weights.keeps_rows { Self::uncast(main_loop) } else { Self::new(main_loop, capabilities) }
    }

    /// Those that a main loop has unless the caller asks for others.
    pub fn new(main_loop: MainLoop, capabilities: Capabilities) -> Self {
        let is_fp8 = main_loop == MainLoop::Fp8 && capabilities.multiplies_fp8;
        Self { main_loop, quant: if is_fp8 { ActivationQuant::Fp8 } else { ActivationQuant::None } }
    }

    pub fn all(capabilities: Capabilities) -> impl Iterator<Item = Self> {
        let asked = LowBit::fp8_decoders().filter(move |_| capabilities.multiplies_4_bit_in_fp8).map(Self::packed_fp8);
        let kept = (capabilities.multiplies_fp8 && !capabilities.trains_in_fp8).then(|| Self::uncast(MainLoop::Fp8));
        MainLoop::all().map(move |main_loop| Self::new(main_loop, capabilities)).chain(asked).chain(kept)
    }

    fn uncast(main_loop: MainLoop) -> Self {
        Self { main_loop, quant: ActivationQuant::None }
    }

    fn packed_fp8(decoder: &'static Decoder) -> Self {
        Self { main_loop: MainLoop::Packed(decoder), quant: ActivationQuant::Fp8 }
    }

    /// That of the rows, if they are FP8.
    pub fn row_order(self) -> Option<RowOrder> {
        let order =
            if matches!(self.main_loop, MainLoop::Packed(_)) { RowOrder::Interleaved } else { RowOrder::Natural };
        (self.quant == ActivationQuant::Fp8).then_some(order)
    }

    /// The k-blocks of packed weights in one of the GEMM's.
    pub fn packed_blocks(self) -> u32 {
        if self.quant == ActivationQuant::Fp8 { 2 } else { 1 }
    }

    /// What a stage holds for each output: its weights, and low-bit ones' scales.
    pub fn output_bytes(self) -> u32 {
        match self.main_loop {
            MainLoop::Packed(decoder) => {
                self.packed_blocks() * PACKED_K as u32 * decoder.code_bits / 8 + decoder.staged_scale_bytes
            }
            _ => LINE_BYTES,
        }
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

    pub fn of(weights: &Weights, dtype: DType) -> Self {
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
}
