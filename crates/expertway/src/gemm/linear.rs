//! The public matrix products, and their checks.

use super::{Product, Projection, cpu, cuda};
use crate::{
    device::{Device, Target},
    error::Result,
    operand::{Argument, FLOATS, INDICES, compute_dtypes},
    tensor::{DType, Tensor, TensorMut},
};

/// `x * w^T + bias`, accumulated in FP32.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a>(Inputs<'a>);

impl<'a> Linear<'a> {
    /// `x` is `[rows, inputs]` and `w` is `[outputs, inputs]`, in either storage order.
    pub fn new(x: Tensor<'a>, w: Tensor<'a>) -> Self {
        Self(Inputs { x, w, counts: None, bias: None })
    }

    /// Adds `bias`, `[outputs]`.
    #[must_use]
    pub fn bias(self, bias: impl Into<Option<Tensor<'a>>>) -> Self {
        Self(Inputs { bias: bias.into(), ..self.0 })
    }

    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        self.0.scratch_bytes(device)
    }

    /// Compiles now, in parallel, all that these weights need at any number of rows.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        self.0.warm_up(device)
    }

    /// Writes `out`, `[rows, outputs]`, of `x`'s type or float32. `scratch` is bytes whose contents do not matter.
    pub fn run(&self, device: &Device, out: TensorMut<'_>, scratch: TensorMut<'_>) -> Result<()> {
        self.0.run(device, &out.0, &scratch.0)
    }
}

/// A [`Linear`] for each expert, over rows that are sorted by expert.
///
/// Rows beyond the sum of the counts come out as zeros. A negative count, or a sum above the number of rows, is an
/// error on the CPU; a GPU cannot report it without a wait, and fills `out` with NaN.
#[derive(Clone, Copy, Debug)]
pub struct GroupedLinear<'a>(Inputs<'a>);

impl<'a> GroupedLinear<'a> {
    /// `x` is `[rows, inputs]`, `w` is `[experts, outputs, inputs]`, and `counts`, `[experts]`, gives each expert's rows.
    pub fn new(x: Tensor<'a>, w: Tensor<'a>, counts: Tensor<'a>) -> Self {
        Self(Inputs { x, w, counts: Some(counts), bias: None })
    }

    /// Adds `bias`, `[experts, outputs]`.
    #[must_use]
    pub fn bias(self, bias: impl Into<Option<Tensor<'a>>>) -> Self {
        Self(Inputs { bias: bias.into(), ..self.0 })
    }

    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        self.0.scratch_bytes(device)
    }

    /// Compiles now, in parallel, all that these weights need at any number of rows.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        self.0.warm_up(device)
    }

    /// Writes `out`, `[rows, outputs]`, of `x`'s type or float32. `scratch` is bytes whose contents do not matter.
    pub fn run(&self, device: &Device, out: TensorMut<'_>, scratch: TensorMut<'_>) -> Result<()> {
        self.0.run(device, &out.0, &scratch.0)
    }
}

#[derive(Clone, Copy, Debug)]
struct Inputs<'a> {
    x: Tensor<'a>,
    w: Tensor<'a>,
    counts: Option<Tensor<'a>>,
    bias: Option<Tensor<'a>>,
}

impl Inputs<'_> {
    fn check(&self, device: &Device) -> Result<(Product, impl Iterator<Item = Argument<'_>> + Clone)> {
        let x = Argument::new("x", &self.x, device, compute_dtypes(device))?;
        let w = Argument::new("w", &self.w, device, &[self.x.dtype()])?;
        let counts = Argument::optional("counts", &self.counts, device, INDICES)?;
        let bias = Argument::optional("bias", &self.bias, device, FLOATS)?;
        let [rows, _] = x.dims(["rows", "inputs"])?;
        let bias_shaped = if let Some(counts) = counts {
            let [experts, outputs, _] = w.dims(["experts", "outputs", "inputs"])?;
            counts.shaped(&[experts], "[experts] of `w`")?;
            bias.map(|bias| bias.shaped(&[experts, outputs], "[experts, outputs] of `w`"))
        } else {
            let [outputs, _] = w.dims(["outputs", "inputs"])?;
            bias.map(|bias| bias.shaped(&[outputs], "[outputs] of `w`"))
        };
        let weights = w.weights()?;
        let product = Product {
            x: x.shaped(&[rows, weights.inputs], "[rows, inputs of `w`]")?.vector_rows()?,
            projection: Projection::plain(weights, bias_shaped.map(|bias| bias?.matrix()).transpose()?),
            counts: counts.map(Argument::matrix).transpose()?,
            x_scales: None,
            gather: None,
            kept: None,
            cast: None,
        };
        Ok((product, [Some(x), Some(w), counts, bias].into_iter().flatten()))
    }

    fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        Ok(scratch_bytes(&self.check(device)?.0, device))
    }

    fn warm_up(&self, device: &Device) -> Result<()> {
        let (product, _) = self.check(device)?;
        match &device.0 {
            Target::Cpu => Ok(()),
            Target::Cuda(gpu) => cuda::warm_up(gpu, &product),
        }
    }

    fn run(&self, device: &Device, out: &Tensor<'_>, scratch: &Tensor<'_>) -> Result<()> {
        let (product, inputs) = self.check(device)?;
        let out_dtypes = [product.x.dtype, DType::F32];
        let out = Argument::new("out", out, device, &out_dtypes[usize::from(product.x.dtype == DType::F32)..])?
            .shaped(&[product.x.rows, product.projection.width()], "[rows, outputs]")?
            .apart_from(inputs.clone())?;
        let scratch = Argument::new("scratch", scratch, device, &[DType::U8])?
            .apart_from(inputs.chain([out]))?
            .scratch(scratch_bytes(&product, device))?;
        let out = out.distinct_rows()?;
        match &device.0 {
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::run(&product, &out, scratch) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::run(gpu, &product, &out, scratch) },
        }
    }
}

fn scratch_bytes(product: &Product, device: &Device) -> usize {
    match &device.0 {
        Target::Cpu => cpu::scratch_bytes(product),
        Target::Cuda(gpu) => cuda::scratch_bytes(gpu, product),
    }
}
