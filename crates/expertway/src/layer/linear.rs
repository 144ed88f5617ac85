//! Linear layers, dense and grouped.

use std::ops::Deref;

use super::gradients::Grouping;
use super::pointwise::WIDTH_STEP;
use super::recipe::Role;
use super::training::{Held, Training};
use crate::base::{Buffer, Result, Tensor, TensorMut};
use crate::gemm::GemmCall;
use crate::quant::format::InputFormat;
use crate::quant::weight::Weight;
use crate::runtime::{Argument, Device, FLOATS};

/// `x * w^T + bias`, accumulated in FP32.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a>(GemmCall<'a>);

/// Something for each argument of [`Linear`] that has a gradient: whether that is wanted, or the gradient itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields are named after the arguments")]
pub struct LinearGradients<T> {
    pub x: T,
    pub w: T,
    pub bias: T,
}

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

    /// Casts `x`, if the weights have 4 bits.
    #[must_use]
    pub fn input_format(mut self, input_format: impl Into<Option<InputFormat>>) -> Self {
        self.0.w.input_format = input_format.into();
        self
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

    /// As [`run`](Self::run), with the recipe of `training`. The backward pass needs nothing from it.
    pub fn forward(&self, training: &Training<'_>, out: TensorMut<'_>) -> Result<()> {
        let Self(call) = *self.checked(training)?;
        let x = training.cast_rowwise(Role::X, Held::Borrowed(call.x.data), call.counts)?;
        // SAFETY: nothing is gathered, and nothing but `out` is written.
        training.with_weight(Role::W, (call.w, false), |w| unsafe {
            training.pass.gemm_into(GemmCall { x: x.operand(), w, ..call }, out)
        })
    }

    /// The `wanted` gradients, given `grad`, that of the result. Each has its argument's type, and the weight's has its
    /// storage order too. A quantised weight has none, and a bias that was left out gets `None`.
    ///
    /// The rows of `x` are read only for the gradient of `w`. If that is not wanted, `x` need have none.
    pub fn backward(
        &self,
        training: &Training<'_>,
        grad: Tensor<'_>,
        wanted: LinearGradients<bool>,
    ) -> Result<LinearGradients<Option<Buffer>>> {
        self.backward_adding(training, grad, wanted, None)
    }

    /// As [`backward`](Self::backward), but adds a wanted gradient of `w` to `main_grad`, if that is given, and does not
    /// return it. That is float32, of the weight's shape. The sums are not rounded on the way.
    pub fn backward_adding(
        &self,
        training: &Training<'_>,
        grad: Tensor<'_>,
        wanted: LinearGradients<bool>,
        main_grad: Option<TensorMut<'_>>,
    ) -> Result<LinearGradients<Option<Buffer>>> {
        let (pass, Self(GemmCall { x, w, counts, bias, dtype, .. })) = (training.pass, *self.checked(training)?);
        let (weight, grouping, outputs) = (
            training.trained(["w", "main_grad"], &w, wanted.w, main_grad)?,
            Grouping::new(counts),
            w.shape()[w.shape().len() - 2],
        );
        let given = Argument::new("grad", &grad, pass.device, FLOATS)?;
        let rows = if wanted.w { x.rows() } else { given.dims(["rows", "outputs"])?[0] };
        given.shaped(&[rows, outputs], "[rows, outputs]")?;
        let grad = match grad.dtype() == dtype && outputs.is_multiple_of(WIDTH_STEP) {
            true => Held::Borrowed(grad),
            false => pass.copy(grad, dtype, &[rows, outputs.next_multiple_of(WIDTH_STEP)])?.into(),
        };

        let bias =
            bias.filter(|_| wanted.bias).map(|bias| training.bias_gradient(grad.operand().data, grouping, None, bias));
        let mut gradients = LinearGradients { bias: bias.transpose()?, ..Default::default() };
        let (rows, columns) = training.cast_both_ways(Role::Grads, grad, grouping, [wanted.x, wanted.w])?;
        gradients.x = rows.map(|rows| training.dgrad(Role::W, rows, grouping, (w, None), dtype)).transpose()?;
        if let Some((weight, columns)) = weight.zip(columns) {
            let x = training.cast_columnwise(Role::X, Held::Borrowed(x.data), grouping)?;
            gradients.w = training.wgrad(&columns, &x, weight)?;
        }
        Ok(gradients)
    }

    fn checked(&self, training: &Training<'_>) -> Result<&Self> {
        drop(self.0.check(training.pass.device)?);
        training.check_weight("w", &self.0.w).map(|()| self)
    }
}

/// A [`Linear`] for each expert, over rows that are sorted by expert. It has that type's methods.
///
/// Rows beyond the sum of the counts come out as zeros. A negative count, or a sum above the number of rows, is an
/// error on the CPU; a GPU cannot report it without a wait, and fills `out` with NaN.
#[derive(Clone, Copy, Debug)]
pub struct GroupedLinear<'a>(Linear<'a>);

impl<'a> GroupedLinear<'a> {
    /// `x` is `[rows, inputs]`, `w` is `[experts, outputs, inputs]`, and `counts`, `[experts]`, gives each expert's rows.
    pub fn new(x: Tensor<'a>, w: impl Into<Weight<'a>>, counts: Tensor<'a>) -> Self {
        Self(Linear(GemmCall { counts: Some(counts), ..GemmCall::new(x.into(), w.into()) }))
    }

    /// Adds `bias`, `[experts, outputs]`.
    #[must_use]
    pub fn bias(self, bias: impl Into<Option<Tensor<'a>>>) -> Self {
        Self(self.0.bias(bias))
    }

    /// Casts `x`, if the weights have 4 bits.
    #[must_use]
    pub fn input_format(self, input_format: impl Into<Option<InputFormat>>) -> Self {
        Self(self.0.input_format(input_format))
    }
}

impl<'a> Deref for GroupedLinear<'a> {
    type Target = Linear<'a>;

    fn deref(&self) -> &Linear<'a> {
        &self.0
    }
}
