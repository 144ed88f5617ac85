//! The backward pass between a layer's two GEMMs.

mod cpu;
mod cuda;
pub(crate) mod fused;
mod operands;

pub(crate) use self::cuda::ActivationGradientKernel;
use self::operands::Operands;
use crate::base::{Activation, Result, Tensor, TensorMut};
use crate::numeric::DType;
use crate::permute::steps::{dense_rows, slot_shape};
use crate::runtime::{Argument, Device, FLOATS, Target, compute_dtypes};

/// Takes gradients back through the routing weights and the activation, which it computes again.
///
/// A clamp passes a gradient up to and including its bounds. No two slots may name the same row.
#[derive(Clone, Copy, Debug)]
pub struct ActivationGradient<'a> {
    /// `[rows, outputs]`, contiguous: the values before the activation.
    pub pre_activation: Tensor<'a>,
    /// `[rows, intermediate]`, contiguous and of the same type: the gradient of each weighted activation.
    pub grads: Tensor<'a>,
    /// `[tokens, top_k]`.
    pub row_of_slot: Tensor<'a>,
    /// `[tokens, top_k]`.
    pub topk_weights: Tensor<'a>,
    /// As in the forward pass.
    pub activation: Activation,
    /// Whether gates and ups alternate in `pre_activation`.
    pub interleaved: bool,
}

impl ActivationGradient<'_> {
    /// Writes the row of each used slot in `pre_activation_grads` (like `pre_activation`) and in `weighted` (like `grads`), which is the
    /// activation times the slot's weight. `topk_weight_grads` is float32, and gets 0 for an unused slot.
    pub fn run(
        &self,
        device: &Device,
        pre_activation_grads: TensorMut<'_>,
        weighted: TensorMut<'_>,
        topk_weight_grads: TensorMut<'_>,
    ) -> Result<()> {
        let operands = self.check(device, [&pre_activation_grads.0, &weighted.0, &topk_weight_grads.0])?;
        match &device.0 {
            _ if operands.row_of_slot.rows == 0 => Ok(()),
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::run(&operands) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::run(gpu, &operands) },
        }
    }

    fn check(
        &self,
        device: &Device,
        [pre_activation_grads, weighted, topk_weight_grads]: [&Tensor<'_>; 3],
    ) -> Result<Operands> {
        let (Self { activation, interleaved, .. }, dtype) = (*self, [self.pre_activation.dtype()]);
        activation.check_interleaved(interleaved)?;
        let pre_activation = Argument::new("pre_activation", &self.pre_activation, device, compute_dtypes(device))?;
        let grads = Argument::new("grads", &self.grads, device, &dtype)?;
        let row_of_slot = Argument::new("row_of_slot", &self.row_of_slot, device, &[DType::I32])?;
        let topk_weights = Argument::new("topk_weights", &self.topk_weights, device, FLOATS)?;
        let inputs = [pre_activation, grads, row_of_slot, topk_weights];
        let output = |name, tensor, dtype: &[DType]| Argument::new(name, tensor, device, dtype)?.apart_from(inputs);
        let pre_activation_grads = output("pre_activation_grads", pre_activation_grads, &dtype)?;
        let weighted = output("weighted", weighted, &dtype)?.apart_from([pre_activation_grads])?;
        let topk_weight_grads = output("topk_weight_grads", topk_weight_grads, &[DType::F32])?
            .apart_from([pre_activation_grads, weighted])?;

        let ([rows, width], slots) = (grads.dims(["rows", "intermediate"])?, slot_shape(row_of_slot)?);
        let wide = [rows, width.saturating_mul(if activation.is_gated() { 2 } else { 1 })];
        Ok(Operands {
            grads: dense_rows(grads)?,
            pre_activation: dense_rows(
                pre_activation.shaped(&wide, "[rows, outputs] for these `grads` and this activation")?,
            )?,
            row_of_slot: row_of_slot.dense()?,
            topk_weights: topk_weights.shaped(&slots, "the shape of `row_of_slot`")?.dense()?,
            activation,
            interleaved,
            pre_activation_grads: dense_rows(pre_activation_grads.shaped(&wide, "the shape of `pre_activation`")?)?,
            weighted: dense_rows(weighted.shaped(&[rows, width], "the shape of `grads`")?)?,
            topk_weight_grads: topk_weight_grads.shaped(&slots, "the shape of `row_of_slot`")?.dense()?,
        })
    }
}
