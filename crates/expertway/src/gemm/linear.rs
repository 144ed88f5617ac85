//! The public GEMMs.

use super::GemmCall;
use crate::{
    base::{
        error::Result,
        tensor::{Tensor, TensorMut},
    },
    quant::weight::Weight,
    runtime::device::Device,
};

/// `x * w^T + bias`, accumulated in FP32.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a>(GemmCall<'a>);

impl<'a> Linear<'a> {
    /// `x` is `[rows, inputs]` and `w` is `[outputs, inputs]`, in either storage order.
    pub fn new(x: Tensor<'a>, w: impl Into<Weight<'a>>) -> Self {
        Self(GemmCall::new(x.into(), w.into()))
    }

    /// Adds `bias`, `[outputs]`.
    #[must_use]
    pub fn bias(self, bias: impl Into<Option<Tensor<'a>>>) -> Self {
        Self(GemmCall { bias: bias.into(), ..self.0 })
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
        // SAFETY: nothing is gathered, and nothing but `out` is written.
        unsafe { self.0.run(device, out, scratch) }
    }
}

/// A [`Linear`] for each expert, over rows that are sorted by expert.
///
/// Rows beyond the sum of the counts come out as zeros. A negative count, or a sum above the number of rows, is an
/// error on the CPU; a GPU cannot report it without a wait, and fills `out` with NaN.
#[derive(Clone, Copy, Debug)]
pub struct GroupedLinear<'a>(GemmCall<'a>);

impl<'a> GroupedLinear<'a> {
    /// `x` is `[rows, inputs]`, `w` is `[experts, outputs, inputs]`, and `counts`, `[experts]`, gives each expert's rows.
    pub fn new(x: Tensor<'a>, w: impl Into<Weight<'a>>, counts: Tensor<'a>) -> Self {
        Self(GemmCall { counts: Some(counts), ..GemmCall::new(x.into(), w.into()) })
    }

    /// Adds `bias`, `[experts, outputs]`.
    #[must_use]
    pub fn bias(self, bias: impl Into<Option<Tensor<'a>>>) -> Self {
        Self(GemmCall { bias: bias.into(), ..self.0 })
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
        // SAFETY: nothing is gathered, and nothing but `out` is written.
        unsafe { self.0.run(device, out, scratch) }
    }
}
