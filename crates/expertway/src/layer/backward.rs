//! The layer's backward pass.

use super::Experts;
use super::activation_gradient::ActivationGradient;
use super::forward::Saved;
use super::gradients::{Grouping, trained};
use super::recipe::Role;
use super::training::{Held, Training};
use crate::base::{Buffer, Result, Tensor};
use crate::gemm::{GemmCall, Invariance, Operand};
use crate::numeric::DType;
use crate::runtime::{Argument, Pass};

/// Something for each argument of [`Experts`] that has a gradient: whether that is wanted, or the gradient itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are named after the arguments")]
pub struct ExpertsGradients<T> {
    pub x: T,
    pub topk_weights: T,
    pub gate_up: T,
    pub down: T,
    pub gate_up_bias: T,
    pub down_bias: T,
    /// This and the next three are the factors of each [`Lora`](crate::Lora).
    pub gate_up_a: T,
    pub gate_up_b: T,
    pub down_a: T,
    pub down_b: T,
}

impl Experts<'_> {
    /// The `wanted` gradients, given `grad`, that of the result. Each has its argument's type, and a weight's has its
    /// storage order too. A quantised weight has none, and what was left out gets `None`.
    ///
    /// The values of `x` are read only for the gradients of `gate_up` and `gate_up_a`, and those of `ids` only with a `down_bias`.
    pub fn backward(
        &self,
        training: &Training<'_>,
        saved: &Saved,
        grad: Tensor<'_>,
        wanted: ExpertsGradients<bool>,
    ) -> Result<ExpertsGradients<Option<Buffer>>> {
        let (pass, dtype, Saved { pre_activation, shrunk, sorted }) = (training.pass, self.x.dtype(), saved);
        let (counts, row_of_slot) = (Some(sorted.counts.tensor()), sorted.row_of_slot.tensor());
        self.check_for_training(training)?;
        Argument::new("grad", &grad, pass.device, &[dtype])?
            .shaped(self.x.shape(), "the shape of `x`")?
            .vector_rows()?;
        Argument::new("saved", &row_of_slot, pass.device, &[DType::I32])?
            .shaped(self.ids.shape(), "the shape of `ids`")?;
        Argument::new("saved", &shrunk.tensor(), pass.device, &[dtype])?
            .shaped(&[sorted.token_of_row.matrix().cols, self.lora.widths().iter().sum()], "[rows, ranks of `lora`]")?;
        let gate_up = trained("gate_up", &self.mlp.gate_up, wanted.gate_up)?;
        let down = trained("down", &self.mlp.down, wanted.down)?;
        let gate_up_bias = self.mlp.gate_up_bias.filter(|_| wanted.gate_up_bias);
        let by_row = Grouping::new(counts);
        // SAFETY: the sort made the gather from slots of this shape, so it names rows of `x` and of `grad`.
        let by_token = unsafe { by_row.gathered(sorted.token_of_row.tensor()) };
        // SAFETY: likewise, and the terms have been checked.
        let lora = unsafe { self.lora.rows(pass, sorted, dtype, Invariance::SpareRows) };
        let gathered = |tokens| Operand { gather: Some(sorted.token_of_row.tensor()), ..Operand::from(tokens) };
        let [first_shrunk, second_shrunk] = self.lora.split(shrunk.tensor());
        let mut gradients = ExpertsGradients::default();

        if let Some(bias) = self.mlp.down_bias.filter(|_| wanted.down_bias) {
            let factors =
                pass.row_factors(sorted.token_of_row.matrix().cols, dtype, Some([self.topk_weights, row_of_slot]))?;
            gradients.down_bias = Some(training.bias_gradient(grad, by_token, Some(factors), bias)?);
        }
        if let Some(term) = self.lora.down.filter(|_| wanted.down_b) {
            let weights = pass.row_weights(sorted.token_of_row.matrix().cols, self.topk_weights, row_of_slot)?;
            gradients.down_b =
                Some(lora.gradient_of_b(term, (second_shrunk, Some(weights.tensor())), gathered(grad))?);
        }
        if (ExpertsGradients { down_bias: false, down_b: false, ..wanted }) == ExpertsGradients::default() {
            return Ok(gradients);
        }

        // The routing weight commutes with the down GEMM. So it is applied after this dgrad, and the result of the down
        // GEMM need not be saved.
        let product = self.lora.down.map(|term| lora.product(term.transposed(), gathered(grad), None)).transpose()?;
        let activation_grads = training.dgrad(
            Role::Down,
            training.cast_tokens(Role::Grads, grad, row_of_slot)?,
            by_token,
            (self.mlp.down, product.as_ref()),
            dtype,
        )?;
        let [pre_activation_grads, weighted, topk_weight_grads] = pass.activation_gradient(ActivationGradient {
            pre_activation: pre_activation.tensor(),
            grads: activation_grads.tensor(),
            row_of_slot,
            topk_weights: self.topk_weights,
            activation: self.mlp.activation,
            interleaved: self.mlp.interleaved,
        })?;
        drop(activation_grads);
        if wanted.topk_weights {
            gradients.topk_weights = Some(self.topk_weights_gradient(pass, topk_weight_grads, grad)?);
        }
        if let Some((term, product)) = self.lora.down.zip(product).filter(|_| wanted.down_a) {
            gradients.down_a = Some(lora.gradient_of_a(term, product.operands()[0], weighted.tensor().into())?);
        }
        let weighted = down.map(|_| training.cast_columnwise(Role::Weighted, weighted.into(), by_row)).transpose()?;
        if let Some((down, weighted)) = down.zip(weighted) {
            let grads = training.cast_columnwise(Role::Grads, Held::Borrowed(grad), by_token)?;
            gradients.down = Some(training.wgrad(&grads, &weighted, down)?);
        }

        if let Some(bias) = gate_up_bias {
            gradients.gate_up_bias = Some(training.bias_gradient(pre_activation_grads.tensor(), by_row, None, bias)?);
        }
        let grads = Operand::from(pre_activation_grads.tensor());
        if let Some(term) = self.lora.gate_up.filter(|_| wanted.gate_up_b) {
            gradients.gate_up_b = Some(lora.gradient_of_b(term, (first_shrunk, None), grads)?);
        }
        let term = self.lora.gate_up.filter(|_| wanted.x || wanted.gate_up_a);
        let product = term.map(|term| lora.product(term.transposed(), grads, None)).transpose()?;
        if let Some((term, product)) = term.zip(product.as_ref()).filter(|_| wanted.gate_up_a) {
            gradients.gate_up_a = Some(lora.gradient_of_a(term, product.operands()[0], gathered(self.x))?);
        }
        let (rows, columns) = training.cast_both_ways(
            Role::PreActivationGrads,
            pre_activation_grads.into(),
            by_row,
            [wanted.x, wanted.gate_up],
        )?;
        // The [rows, hidden] temporary comes and goes before the largest gradient is made.
        if let Some(rows) = rows {
            let rows = training.dgrad(Role::GateUp, rows, by_row, (self.mlp.gate_up, product.as_ref()), dtype)?;
            gradients.x = Some(pass.sum(rows.tensor(), row_of_slot, None)?);
        }
        if let Some((gate_up, columns)) = gate_up.zip(columns) {
            let x = training.cast_columnwise(Role::X, Held::Borrowed(self.x), by_token)?;
            gradients.gate_up = Some(training.wgrad(&columns, &x, gate_up)?);
        }
        Ok(gradients)
    }

    /// Adds the down bias's term, `dot(grad[token], down_bias[id])`, to the gradient of the routing weights.
    fn topk_weights_gradient(&self, pass: Pass<'_>, topk_weight_grads: Buffer, grad: Tensor<'_>) -> Result<Buffer> {
        let dtype = self.topk_weights.dtype();
        let Some(bias) = self.mlp.down_bias else {
            return if dtype == DType::F32 {
                Ok(topk_weight_grads)
            } else {
                pass.copy(topk_weight_grads.tensor(), dtype, self.ids.shape())
            };
        };
        let bias = pass.copy(bias, grad.dtype(), bias.shape())?;
        let call = GemmCall { invariance: Invariance::SpareRows, ..GemmCall::new(grad.into(), bias.tensor().into()) };
        // SAFETY: nothing is gathered, and nothing but the result is written.
        let dots = unsafe { pass.gemm(call, DType::F32) }?;
        pass.add_gathered(topk_weight_grads.tensor(), dots.tensor(), self.ids, dtype)
    }
}
