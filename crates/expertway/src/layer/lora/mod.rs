//! LoRA: low-rank terms for a layer's two weights.
//!
//! A kernel of its own *shrinks* the rows: it multiplies them by the first factor and the scale. The GEMM of the weight
//! adds their product with the second factor in its epilogue. A dgrad does the same with the transposed factors.

mod cpu;
pub(crate) mod cuda;
mod rows;
mod steps;
mod term;

pub(super) use self::rows::Rows;
pub(super) use self::steps::Product;
pub use self::term::Lora;
use crate::base::{Result, Tensor, require};
use crate::gemm::Invariance;
use crate::numeric::DType;
use crate::permute::steps::Sorted;
use crate::runtime::{Argument, Device, INDICES, Pass};

/// All that a layer is told of LoRA.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Terms<'a> {
    pub gate_up: Option<Lora<'a>>,
    pub down: Option<Lora<'a>>,
    /// Each token's adapter, and the number of adapters.
    pub adapter_ids: Option<(Tensor<'a>, usize)>,
}

impl<'a> Terms<'a> {
    pub fn is_empty(&self) -> bool {
        self.gate_up.is_none() && self.down.is_none()
    }

    fn adapters(&self) -> usize {
        self.adapter_ids.map_or(1, |(_, adapters)| adapters)
    }

    /// For weights of these shapes.
    pub fn check(&self, device: &Device, tokens: usize, [gate_up, down]: [&[usize]; 2]) -> Result<()> {
        if let Some((ids, adapters)) = &self.adapter_ids {
            require!(*adapters > 0, "there are 0 adapters, but `adapter_ids` needs at least 1");
            Argument::new("adapter_ids", ids, device, INDICES)?.shaped(&[tokens], "[tokens of `x`]")?.dense()?;
        }
        let terms = [
            (self.gate_up, ["lora.gate_up[0]", "lora.gate_up[1]"], gate_up),
            (self.down, ["lora.down[0]", "lora.down[1]"], down),
        ];
        terms.into_iter().try_for_each(|(term, names, weight)| {
            term.map_or(Ok(()), |term| term.check(names, device, weight, self.adapters()))
        })
    }

    /// The widths of both projections' shrunk rows, which the forward pass keeps side by side.
    pub fn widths(&self) -> [usize; 2] {
        [self.gate_up, self.down].map(|term| term.map_or(0, |term| term.padded_rank()))
    }

    /// Each projection's part of those.
    pub fn split<'s>(&self, shrunk: Tensor<'s>) -> [Tensor<'s>; 2] {
        let [first, second] = self.widths();
        [shrunk.narrow(1, 0, first), shrunk.narrow(1, first, second)]
    }

    /// # Safety
    /// These terms must have passed [`check`](Self::check), and `sorted` must be the sort of as many tokens. The steps
    /// must be given operands as [`Rows`] describes them.
    pub unsafe fn rows(&self, pass: Pass<'a>, sorted: &'a Sorted, dtype: DType, invariance: Invariance) -> Rows<'a> {
        let (counts, token_of_row) = (sorted.counts.tensor(), sorted.token_of_row.tensor());
        let (adapter_ids, adapters) = (self.adapter_ids.map(|(ids, _)| ids), self.adapters());
        Rows { pass, dtype, counts, token_of_row, adapter_ids, adapters, invariance }
    }
}
