//! The layer's backward pass.

use super::Experts;
use super::across::{Summands, with_arriving_rows};
use super::activation_gradient::ActivationGradient;
use super::activation_gradient::fused::Fused;
use super::forward::Saved;
use super::gradients::{Columns, Grouping};
use super::lora::{Product, Rows};
use super::mlp::Mlp;
use super::recipe::Role;
use super::training::{Held, Training};
use crate::base::{Buffer, Result, Tensor, TensorMut};
use crate::gemm::{GemmCall, Invariance, Launcher};
use crate::numeric::DType;
use crate::runtime::Argument;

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
        self.backward_adding(training, saved, grad, wanted, [None, None])
    }

    /// As [`backward`](Self::backward), but adds a wanted gradient of `gate_up` or `down` to its one of `main_grads`, if
    /// that is given, and does not return it. Those are float32, of the weights' shapes. The sums are not rounded on the way.
    pub fn backward_adding(
        &self,
        training: &Training<'_>,
        saved: &Saved,
        grad: Tensor<'_>,
        wanted: ExpertsGradients<bool>,
        [first_main_grad, second_main_grad]: [Option<TensorMut<'_>>; 2],
    ) -> Result<ExpertsGradients<Option<Buffer>>> {
        let mut pass = Backward::new(self, training, saved, grad, wanted)?;
        let gate_up =
            training.trained(["gate_up", "main_grads[0]"], &self.mlp.gate_up, wanted.gate_up, first_main_grad)?;
        let down = training.trained(["down", "main_grads[1]"], &self.mlp.down, wanted.down, second_main_grad)?;
        training.pull_rows_if(self.mlp.down_bias.is_some() || self.lora.down.is_some(), &saved.sorted)?;
        pass.after_down()?;
        if (ExpertsGradients { down_bias: false, down_b: false, ..wanted }) == ExpertsGradients::default() {
            return training.pull_rows_if(true, &saved.sorted).map(|()| pass.found);
        }

        let Between { weighted, rows, columns, product } =
            with_arriving_rows(training.across, &saved.sorted, |launcher| pass.through_activation(launcher))?;
        let Backward { by_row, by_token, mut found, .. } = pass;
        if let Some((down, weighted)) = down.zip(weighted) {
            let grads = training.cast_columnwise(Role::Grads, Held::Borrowed(grad), by_token)?;
            found.down = training.wgrad(&grads, &weighted, down)?;
        }
        // The [rows, hidden] temporary comes and goes before the largest gradient is made.
        if let Some(rows) = rows {
            let summands = Summands {
                sorted: &saved.sorted,
                topk_weights: None,
                carried: found.topk_weights.as_ref().map(Buffer::tensor),
            };
            let (x, returned) =
                summands.sum(training.pass, training.across, (grad.dtype(), grad.shape()[1]), |launcher| {
                    // A quantised weight is decoded and multiplied a part at a time.
                    let by_row = self.mlp.gate_up.plain().map_or(by_row, |_| by_row.launched_by(launcher));
                    training.dgrad(Role::GateUp, rows, by_row, (self.mlp.gate_up, product.as_ref()), grad.dtype())
                })?;
            (found.x, found.topk_weights) = (Some(x), returned.or(found.topk_weights));
        }
        if let Some((gate_up, columns)) = gate_up.zip(columns) {
            let x = training.cast_columnwise(Role::X, Held::Borrowed(self.x), by_token)?;
            found.gate_up = training.wgrad(&columns, &x, gate_up)?;
        }
        Ok(found)
    }
}

/// A pass whose arguments have been checked, and the gradients that it has found so far.
struct Backward<'a> {
    layer: &'a Experts<'a>,
    training: &'a Training<'a>,
    saved: &'a Saved,
    grad: Tensor<'a>,
    wanted: ExpertsGradients<bool>,
    by_row: Grouping<'a>,
    by_token: Grouping<'a>,
    lora: Rows<'a>,
    found: ExpertsGradients<Option<Buffer>>,
}

/// What the three GEMMs that follow the activation's gradient read, as far as they are wanted.
struct Between<'a> {
    /// The activation times its routing weight.
    weighted: Option<Columns<'a>>,
    /// The gradient of the pre-activation, as is the next.
    rows: Option<Held<'a>>,
    columns: Option<Columns<'a>>,
    /// LoRA's part of the dgrad of `gate_up`.
    product: Option<Product<'a>>,
}

impl<'a> Backward<'a> {
    fn new(
        layer: &'a Experts<'a>,
        training: &'a Training<'a>,
        saved @ Saved { pre_activation, shrunk, sorted }: &'a Saved,
        grad: Tensor<'a>,
        wanted: ExpertsGradients<bool>,
    ) -> Result<Self> {
        let (pass, dtype, rows) = (training.pass, layer.x.dtype(), sorted.token_of_row.matrix().cols);
        let outputs = layer.check_for_training(training)?.mlp.gate_up.weights.outputs;
        Argument::new("grad", &grad, pass.device, &[dtype])?
            .shaped(layer.x.shape(), "the shape of `x`")?
            .vector_rows()?;
        let parts = [
            (&sorted.row_of_slot, DType::I32, layer.ids.shape()),
            (&sorted.counts, DType::I32, &layer.mlp.down.shape()[..1]),
            (pre_activation, dtype, &[rows, outputs]),
            (shrunk, dtype, &[rows, layer.lora.widths().iter().sum()]),
        ];
        for (part, dtype, shape) in parts {
            Argument::new("saved", &part.tensor(), pass.device, &[dtype])?.shaped(shape, "what this layer saves")?;
        }
        let by_row = Grouping::new(Some(sorted.counts.tensor()));
        // SAFETY: the sort made the gather from slots of this shape, so it names rows of `x` and of `grad`. The terms of
        // LoRA have been checked.
        let (by_token, lora) = unsafe {
            (by_row.gathered(sorted.token_of_row.tensor()), layer.lora.rows(pass, sorted, dtype, Invariance::SpareRows))
        };
        Ok(Self { layer, training, saved, grad, wanted, by_row, by_token, lora, found: ExpertsGradients::default() })
    }

    /// The gradients of what is added to the result of `down`.
    fn after_down(&mut self) -> Result<()> {
        let Self { layer, training, saved, grad, wanted, by_token, .. } = *self;
        let (pass, rows, row_of_slot) =
            (training.pass, saved.pre_activation.matrix().rows, saved.sorted.row_of_slot.tensor());
        if let Some(bias) = layer.mlp.down_bias.filter(|_| wanted.down_bias) {
            let factors = pass.row_factors(rows, grad.dtype(), Some([layer.topk_weights, row_of_slot]))?;
            self.found.down_bias = Some(training.bias_gradient(grad, by_token, Some(factors), bias)?);
        }
        if let Some(term) = layer.lora.down.filter(|_| wanted.down_b) {
            let weights = pass.row_weights(rows, layer.topk_weights, row_of_slot)?;
            let shrunk = (layer.lora.split(saved.shrunk.tensor())[1], Some(weights.tensor()));
            self.found.down_b = Some(self.lora.gradient_of_b(term, shrunk, by_token.operand(grad.into()))?);
        }
        Ok(())
    }

    /// The dgrad of `down` and the activation's gradient, in as few kernels as the device has.
    ///
    /// The routing weight commutes with the down GEMM. So it is applied here, and that GEMM's result need not be saved.
    fn through_activation(&mut self, launcher: Launcher<'_>) -> Result<Between<'a>> {
        let Self { layer, training, saved, grad, wanted, by_row, by_token, lora, .. } = *self;
        let Experts { topk_weights, mlp: Mlp { down, activation, interleaved, .. }, .. } = *layer;
        let (pass, pre_activation, row_of_slot) =
            (training.pass, saved.pre_activation.tensor(), saved.sorted.row_of_slot.tensor());
        let fused = Fused { pass, pre_activation, row_of_slot, topk_weights, activation, interleaved };
        let product = layer.lora.down.map(|term| lora.product(term.transposed(), by_token.operand(grad.into()), None));
        let product = product.transpose()?;

        if let Some(down) = down.plain().filter(|_| training.recipe.is_none()) {
            let dgrad = by_token.launched_by(launcher).dgrad(
                grad.into(),
                (down.transposed().into(), product.as_ref()),
                grad.dtype(),
            );
            // SAFETY: the grouping vouches for its gather.
            if let Some(results) = unsafe { fused.in_dgrad(dgrad) }? {
                return self.before_activation(results, product);
            }
        }
        let grads = training.cast_tokens(Role::Grads, grad, row_of_slot)?;
        let grads = training.dgrad(
            Role::Down,
            grads,
            by_token.launched_by(launcher),
            (down, product.as_ref()),
            grad.dtype(),
        )?;
        let needs_16_bits = !layer.lora.is_empty() || wanted.gate_up_bias && layer.mlp.gate_up_bias.is_some();
        if let Some(recipe) =
            training.activation_recipe().filter(|recipe| recipe.in_blocks && !needs_16_bits && fused.can_cast())
        {
            let counts = saved.sorted.counts.tensor();
            let casts = [(Role::PreActivationGrads, pre_activation), (Role::Weighted, grads.tensor())]
                .map(|(role, x)| recipe.cast(role, x).of_rows(None, Some(counts)));
            let ([rows, columns, weighted], topk_weight_grads) =
                fused.with_casts(casts, counts, [wanted.x, wanted.gate_up, wanted.down])?;
            self.finish_topk_weights(topk_weight_grads)?;
            let [columns, weighted] = [columns, weighted].map(|coded| coded.map(|coded| Columns::cast(coded, by_row)));
            return Ok(Between { weighted, rows: rows.map(|rows| Held::Fp8(rows.into())), columns, product: None });
        }
        let step = ActivationGradient {
            pre_activation,
            grads: grads.tensor(),
            row_of_slot,
            topk_weights,
            activation,
            interleaved,
        };
        let results = pass.activation_gradient(step)?;
        drop(grads);
        self.before_activation(results, product)
    }

    /// Finds the small gradients that need the activation's results in 16 bits, and then casts those.
    fn before_activation(
        &mut self,
        [grads, weighted, topk_weight_grads]: [Buffer; 3],
        of_down: Option<Product<'_>>,
    ) -> Result<Between<'a>> {
        let Self { layer, training, saved, wanted, by_row, by_token, lora, .. } = *self;
        self.finish_topk_weights(topk_weight_grads)?;
        if let Some((term, product)) = layer.lora.down.zip(of_down).filter(|_| wanted.down_a) {
            self.found.down_a = Some(lora.gradient_of_a(term, product.operands()[0], weighted.tensor().into())?);
        }
        let weighted =
            wanted.down.then(move || training.cast_columnwise(Role::Weighted, weighted.into(), by_row)).transpose()?;
        if let Some(bias) = layer.mlp.gate_up_bias.filter(|_| wanted.gate_up_bias) {
            self.found.gate_up_bias = Some(training.bias_gradient(grads.tensor(), by_row, None, bias)?);
        }
        if let Some(term) = layer.lora.gate_up.filter(|_| wanted.gate_up_b) {
            let [shrunk, _] = layer.lora.split(saved.shrunk.tensor());
            self.found.gate_up_b = Some(lora.gradient_of_b(term, (shrunk, None), grads.tensor().into())?);
        }
        let term = layer.lora.gate_up.filter(|_| wanted.x || wanted.gate_up_a);
        let product = term.map(|term| lora.product(term.transposed(), grads.tensor().into(), None)).transpose()?;
        if let Some((term, product)) = term.zip(product.as_ref()).filter(|_| wanted.gate_up_a) {
            let x = by_token.operand(layer.x.into());
            self.found.gate_up_a = Some(lora.gradient_of_a(term, product.operands()[0], x)?);
        }
        let sides = [wanted.x, wanted.gate_up];
        let (rows, columns) = training.cast_both_ways(Role::PreActivationGrads, grads.into(), by_row, sides)?;
        Ok(Between { weighted, rows, columns, product })
    }

    /// Adds the down bias's term, `dot(grad[token], down_bias[id])`, to the gradient of the routing weights.
    fn finish_topk_weights(&mut self, sums: Buffer) -> Result<()> {
        let (layer, grad, pass) = (self.layer, self.grad, self.training.pass);
        let dtype = layer.topk_weights.dtype();
        self.found.topk_weights = match layer.mlp.down_bias {
            _ if !self.wanted.topk_weights => None,
            None if dtype == DType::F32 => Some(sums),
            None => Some(pass.copy(sums.tensor(), dtype, layer.ids.shape())?),
            Some(bias) => {
                let bias = pass.copy(bias, grad.dtype(), bias.shape())?;
                let call =
                    GemmCall { invariance: Invariance::SpareRows, ..GemmCall::new(grad.into(), bias.tensor().into()) };
                // SAFETY: nothing is gathered, and nothing but the result is written.
                let dots = unsafe { pass.gemm(call, DType::F32) }?;
                Some(pass.add_gathered(sums.tensor(), dots.tensor(), layer.ids, dtype)?)
            }
        };
        Ok(())
    }
}
