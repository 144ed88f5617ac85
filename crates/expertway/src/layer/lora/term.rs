//! One projection's low-rank term, and its checks.

use crate::base::{Result, Tensor, require};
use crate::gemm::LowRank;
use crate::runtime::{Argument, Device, FLOATS};

/// The greatest rank, of all adapters together.
const MAX_RANK: usize = 1 << 14;
/// The most elements in one expert's factor.
const MAX_FACTOR_ELEMENTS: usize = 1 << 30;

/// Makes a weight `w`, `[E, outputs, inputs]`, act as `w + scale * b * a`. That sum is never formed.
///
/// The factors may have any strides and any float type. They are rounded to the type of the rows.
#[derive(Clone, Copy, Debug)]
pub struct Lora<'a> {
    /// `[E, rank, inputs]`.
    pub a: Tensor<'a>,
    /// `[E, outputs, rank]`.
    pub b: Tensor<'a>,
    /// Usually LoRA's alpha over its rank.
    pub scale: f32,
}

impl Lora<'_> {
    /// `weight` is the shape of the weight that it adapts.
    pub(super) fn check(
        &self,
        [a, b]: [&'static str; 2],
        device: &Device,
        weight: &[usize],
        adapters: usize,
    ) -> Result<()> {
        let (name, a, b) = (a, Argument::new(a, &self.a, device, FLOATS)?, Argument::new(b, &self.b, device, FLOATS)?);
        let ([_, rank, _], scale) = (a.dims(["experts", "rank", "inputs"])?, self.scale);
        a.shaped(&[weight[0], rank, weight[2]], "[experts, rank, inputs] for its weight")?;
        b.shaped(&[weight[0], weight[1], rank], "[experts, outputs, rank] for its weight and its other factor")?;
        let most = MAX_RANK.min(MAX_FACTOR_ELEMENTS / weight[1].max(weight[2]));
        require!((1..=most).contains(&rank), "`{name}` has rank {rank}, but must have 1 to {most}");
        require!(
            rank.is_multiple_of(adapters),
            "`{name}` has rank {rank}, but must have the same rank for each of the {adapters} adapters"
        );
        require!(scale.is_finite(), "`lora.scale` is {scale}, but must be finite in float32");
        Ok(())
    }

    /// The term of the transposed weight, which a dgrad multiplies by.
    pub(in crate::layer) fn transposed(self) -> Self {
        Self { a: self.b.transposed(), b: self.a.transposed(), ..self }
    }

    /// The width of its shrunk rows.
    pub(super) fn padded_rank(&self) -> usize {
        self.a.shape()[1].next_multiple_of(LowRank::RANK_STEP)
    }
}
