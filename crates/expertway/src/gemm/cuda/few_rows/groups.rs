//! What a few-rows kernel knows of its weights' groups when it is compiled.

use crate::gemm::cuda::common::operands::{MainLoop, Operands};
use crate::numeric::DType;
use crate::quant::codec::Zeros;
use crate::quant::formats::INT4_DECODER;
use crate::quant::packed::layout::PACKED_K;
use crate::quant::weights::Weights;

/// The default serves any weights. int4 is bound by its decoding, and common enough to have kernels that skip steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Groups {
    /// Whether each packed k-block lies in one group.
    pub are_long: bool,
    /// Whether there are no zeros, and the scales are BF16.
    pub are_symmetric: bool,
}

impl Groups {
    /// Those that have a kernel, with rows of `dtype`.
    pub fn all(operands: Operands, dtype: DType) -> impl Iterator<Item = Self> {
        let is_int4 = operands.main_loop == MainLoop::Packed(&INT4_DECODER);
        [[false, false], [true, false], [false, true], [true, true]]
            .into_iter()
            .map(|[are_long, are_symmetric]| Self { are_long, are_symmetric })
            .filter(move |&groups| {
                groups == Self::default() || is_int4 && (!groups.are_symmetric || dtype == DType::BF16)
            })
    }

    /// The most that a kernel can know of these weights.
    pub fn of(weights: &Weights, operands: Operands, dtype: DType) -> Self {
        let Some(packing) = weights.packing() else { return Self::default() };
        let holds = |groups: &Self| {
            (!groups.are_long || packing.group_size.is_multiple_of(PACKED_K))
                && (!groups.are_symmetric || packing.zeros == Zeros::Symmetric)
        };
        Self::all(operands, dtype).filter(holds).last().unwrap_or_default()
    }
}
