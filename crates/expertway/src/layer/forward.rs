//! The layer's forward pass in training: the steps of inference, with a recipe's casts between them.

use super::Experts;
use super::across::{Summands, with_arriving_rows};
use super::desc::Layer;
use super::lora::Product;
use super::recipe::Role;
use super::training::{Held, Training};
use crate::base::{Buffer, Result, require};
use crate::gemm::{GemmCall, Invariance, Operand};
use crate::permute::steps::Sorted;

/// What [`Experts::forward_saving`] keeps for [`Experts::backward`], besides the layer's own arguments.
#[derive(Debug)]
pub struct Saved {
    pub(super) pre_activation: Buffer,
    /// LoRA's shrunk rows.
    pub(super) shrunk: Buffer,
    pub(super) sorted: Sorted,
}

impl Saved {
    /// The pre-activation, LoRA's shrunk rows, each expert's number of rows, each row's token and each slot's row.
    pub fn into_parts(self) -> [Buffer; 5] {
        [self.pre_activation, self.shrunk, self.sorted.counts, self.sorted.token_of_row, self.sorted.row_of_slot]
    }

    /// # Safety
    /// The buffers must hold what [`into_parts`](Self::into_parts) gave.
    pub unsafe fn from_parts([pre_activation, shrunk, counts, token_of_row, row_of_slot]: [Buffer; 5]) -> Self {
        Self { pre_activation, shrunk, sorted: Sorted { counts, token_of_row, row_of_slot } }
    }
}

impl Experts<'_> {
    /// The layer's result. Without a recipe it has the bits of [`run`](Self::run).
    pub fn forward(&self, training: &Training<'_>) -> Result<Buffer> {
        Ok(self.forward_pass(training, false)?.0)
    }

    /// The same, and what [`backward`](Self::backward) needs.
    pub fn forward_saving(&self, training: &Training<'_>) -> Result<(Buffer, Saved)> {
        self.forward_pass(training, true)
    }

    pub(super) fn check_for_training(&self, training: &Training<'_>) -> Result<Layer> {
        let (layer, _) = self.check(training.pass.device)?;
        self.refuse_serving_options("training")?;
        self.lora.check(training.pass.device, layer.x.rows, [self.mlp.gate_up.shape(), self.mlp.down.shape()])?;
        training.check_weight("gate_up", &self.mlp.gate_up)?;
        training.check_weight("down", &self.mlp.down)?;
        require!(
            !layer.mlp.batch_invariant || training.recipe.is_none_or(|recipe| recipe.in_blocks),
            "`batch_invariant` is true, but this `recipe` has one scale for the whole batch; use the block recipe"
        );
        Ok(layer)
    }

    fn forward_pass(&self, training: &Training<'_>, saves: bool) -> Result<(Buffer, Saved)> {
        let (pass, dtype) = (training.pass, self.x.dtype());
        let layer = self.check_for_training(training)?;
        let least = if self.most_rows.is_some() { Invariance::SpareRows } else { Invariance::None };
        let (weights, invariance) =
            (layer.mlp.gate_up.weights, if layer.mlp.batch_invariant { Invariance::Batch } else { least });
        let rows = self.most_rows.unwrap_or(layer.slots());
        let sorted = pass.sort(self.ids, weights.groups, rows)?;
        let (counts, row_of_slot) = (Some(sorted.counts.tensor()), sorted.row_of_slot.tensor());
        let pre_activation = pass.empty(dtype, &[if saves { rows } else { 0 }, weights.outputs])?;
        let shrunk = pass.empty(dtype, &[rows, self.lora.widths().iter().sum()])?;
        let (gather, [first, second]) = (Some(sorted.token_of_row.tensor()), self.lora.split(shrunk.tensor()));
        // SAFETY: the terms have been checked, and the sort is this pass's.
        let lora = unsafe { self.lora.rows(pass, &sorted, dtype, invariance) };

        training.pull_rows_if(self.lora.gate_up.is_some(), &sorted)?;
        let product =
            self.lora.gate_up.map(|term| lora.product(term, Operand { gather, ..self.x.into() }, Some(first)));
        let (product, x) = (product.transpose()?, training.cast_tokens(Role::X, self.x, row_of_slot)?);
        let activated = with_arriving_rows(training.across, &sorted, |launcher| {
            training.with_weight(Role::GateUp, (self.mlp.gate_up, false), |w| {
                let call = GemmCall {
                    counts,
                    bias: self.mlp.gate_up_bias,
                    low_rank: product.as_ref().map(Product::operands),
                    activation: Some((self.mlp.activation, self.mlp.interleaved)),
                    pre_activation: saves.then(|| pre_activation.tensor()),
                    dtype,
                    invariance,
                    launcher,
                    ..GemmCall::new(Operand { gather, ..x.operand() }, w)
                };
                // SAFETY: the sort has made the gather, and the pre-activation is this pass's own.
                unsafe {
                    // With block scaling the epilogue casts the activation, since a tile spans whole blocks of 128. A scale
                    // for the whole tensor needs its amax first, and LoRA needs the activation uncast.
                    match training.activation_recipe().filter(|recipe| recipe.in_blocks && self.lora.down.is_none()) {
                        Some(recipe) => Ok(Held::Fp8(pass.gemm_and_cast(call, recipe.power_of_two)?.into())),
                        None => Ok(pass.gemm(call, dtype)?.into()),
                    }
                }
            })
        })?;
        drop((x, product));
        let product = self.lora.down.map(|term| lora.product(term, activated.operand(), Some(second))).transpose()?;
        let activated = training.cast_rowwise(Role::Activation, activated, counts)?;
        let summands = Summands { sorted: &sorted, topk_weights: Some(self.topk_weights), carried: None };
        let (y, _) = summands.sum(pass, training.across, (dtype, layer.x.cols), move |launcher| {
            training.with_weight(Role::Down, (self.mlp.down, false), |w| {
                let call = GemmCall {
                    counts,
                    bias: self.mlp.down_bias,
                    low_rank: product.as_ref().map(Product::operands),
                    dtype,
                    invariance,
                    launcher,
                    ..GemmCall::new(activated.operand(), w)
                };
                // SAFETY: nothing is gathered, and nothing but the result is written.
                unsafe { pass.gemm(call, dtype) }
            })
        })?;
        Ok((y, Saved { pre_activation, shrunk, sorted }))
    }
}
