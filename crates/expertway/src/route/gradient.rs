//! The gradient of the logits, from that of the chosen experts' weights.

use super::{Score, cpu, cuda, logits_shape};
use crate::{
    base::{
        error::{Result, require},
        matrix::Matrix,
        tensor::{Tensor, TensorMut},
    },
    runtime::{
        argument::{Argument, FLOATS, INDICES, check_top_k},
        device::{Device, Target},
    },
};

/// The backward pass of a [`Route`](super::Route). Its bias and groups only choose the ids, and so play no part.
#[derive(Clone, Copy, Debug)]
pub struct RouteGradient<'a> {
    /// `[tokens, experts]`.
    pub logits: Tensor<'a>,
    /// `[tokens, top_k]`. A slot whose id names no expert is left out.
    pub ids: Tensor<'a>,
    /// `[tokens, top_k]`: the gradient of the weights.
    pub grads: Tensor<'a>,
    /// As in the forward pass.
    pub score: Score,
    /// Likewise.
    pub renormalize: bool,
    /// Likewise.
    pub scale: f32,
}

/// A [`RouteGradient`] and its output, checked.
pub(super) struct Backward {
    pub logits: Matrix,
    /// Dense.
    pub ids: Matrix,
    pub grads: Matrix,
    pub score: Score,
    pub renormalize: bool,
    pub scale: f32,
    pub out: Matrix,
}

impl RouteGradient<'_> {
    /// Writes `out`, of the logits' shape and type.
    pub fn run(&self, device: &Device, out: TensorMut<'_>) -> Result<()> {
        let backward = self.check(device, &out.0)?;
        match &device.0 {
            _ if backward.out.rows == 0 => Ok(()),
            Target::Cpu => {
                // SAFETY: the operands were checked against views that are borrowed for this call.
                unsafe { cpu::run_gradient(&backward) };
                Ok(())
            }
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::run_gradient(gpu, &backward) },
        }
    }

    fn check(&self, device: &Device, out: &Tensor<'_>) -> Result<Backward> {
        let Self { score, renormalize, scale, .. } = *self;
        let logits = Argument::new("logits", &self.logits, device, FLOATS)?;
        let ids = Argument::new("ids", &self.ids, device, INDICES)?;
        let grads = Argument::new("grads", &self.grads, device, FLOATS)?;
        let out = Argument::new("out", out, device, &[self.logits.dtype()])?.apart_from([logits, ids, grads])?;
        let ([tokens, experts], [_, top_k]) = (logits_shape(logits)?, ids.dims(["tokens", "top_k"])?);
        check_top_k(top_k)?;
        require!(scale.is_finite(), "`scale` is {scale}, but must be finite");
        Ok(Backward {
            logits: logits.matrix()?,
            ids: ids.shaped(&[tokens, top_k], "[tokens of `logits`, top_k]")?.dense()?,
            grads: grads.shaped(&[tokens, top_k], "the shape of `ids`")?.matrix()?,
            score,
            renormalize,
            scale,
            out: out.shaped(&[tokens, experts], "the shape of `logits`")?.distinct_rows()?,
        })
    }
}
