//! What [`Experts`](super::Experts) and [`GroupedExperts`](super::grouped::GroupedExperts) share: the weights, and the
//! options that go with them.

use super::desc::MlpDesc;
use crate::base::{Activation, Result, Tensor, require};
use crate::gemm::{Invariance, Projection};
use crate::numeric::DType;
use crate::quant::format::InputFormat;
use crate::quant::formats::fp8::FP8_STEP;
use crate::quant::weight::Weight;
use crate::runtime::{Argument, Device, FLOATS};

#[derive(Clone, Copy, Debug)]
pub(super) struct Mlp<'a> {
    pub gate_up: Weight<'a>,
    pub down: Weight<'a>,
    pub activation: Activation,
    pub interleaved: bool,
    pub gate_up_bias: Option<Tensor<'a>>,
    pub down_bias: Option<Tensor<'a>>,
    pub input_format: Option<InputFormat>,
    pub output_scale: f32,
    pub batch_invariant: bool,
}

/// Declares the builder methods of a type that has an `mlp`.
macro_rules! mlp_setters {
    () => {
        mlp_setters! {
            /// Replaces plain SwiGLU.
            activation: $crate::Activation;
            /// Says that even rows of `gate_up` (and of its bias) are gates, and odd rows are ups.
            interleaved: bool;
            /// Adds a bias, `[E, rows of gate_up]`, before the activation.
            gate_up_bias: impl Into<Option<Tensor<'a>>>;
            /// Adds a bias, `[E, H]`, before the routing weight is applied.
            down_bias: impl Into<Option<Tensor<'a>>>;
            /// Multiplies every routing weight, in FP32.
            output_scale: f32;
            /// Gives a token the same bits whatever else is in its batch, which is slower for few tokens.
            batch_invariant: bool;
        }

        /// Casts the activations that meet 4-bit weights.
        #[must_use]
        pub fn input_format(mut self, input_format: impl Into<Option<$crate::InputFormat>>) -> Self {
            self.mlp.set_input_format(input_format.into());
            self
        }
    };
    ($($(#[$meta:meta])* $name:ident: $type:ty;)+) => {$(
        $(#[$meta])*
        #[must_use]
        pub fn $name(mut self, $name: $type) -> Self {
            self.mlp.$name = $name.into();
            self
        }
    )+};
}
pub(super) use mlp_setters;

impl<'a> Mlp<'a> {
    pub fn new(gate_up: Weight<'a>, down: Weight<'a>) -> Self {
        Self {
            gate_up,
            down,
            activation: Activation::default(),
            interleaved: false,
            gate_up_bias: None,
            down_bias: None,
            input_format: None,
            output_scale: 1.0,
            batch_invariant: false,
        }
    }

    pub fn set_input_format(&mut self, input_format: Option<InputFormat>) {
        self.input_format = input_format;
        for weight in [&mut self.gate_up, &mut self.down] {
            weight.input_format = input_format.filter(|_| weight.format().takes_fp8_inputs());
        }
    }

    /// For rows of `hidden` values. The result is of `dtype`.
    pub fn check(
        &self,
        device: &Device,
        dtype: DType,
        hidden: usize,
    ) -> Result<(MlpDesc, impl Iterator<Item = Argument<'_>> + Clone)> {
        let gate_up = self.gate_up.argument(["gate_up", "gate_up.scales"], device, dtype)?;
        let down = self.down.argument(["down", "down.scales"], device, dtype)?;
        let gate_up_bias = Argument::optional("gate_up_bias", &self.gate_up_bias, device, FLOATS)?;
        let down_bias = Argument::optional("down_bias", &self.down_bias, device, FLOATS)?;

        let [experts, _, intermediate] = down.data.dims(["experts", "hidden", "intermediate"])?;
        let output_scale = self.output_scale;
        require!(output_scale.is_finite(), "`output_scale` is {output_scale}, but must be finite in float32");
        InputFormat::check(self.input_format, "`gate_up` or `down`", &[self.gate_up.format(), self.down.format()])?;
        require!(
            gate_up.scales.is_none() || intermediate.is_multiple_of(FP8_STEP),
            "`down` has shape {:?}, but with an FP8 `gate_up` its last dimension must be a multiple of {FP8_STEP}",
            down.data.tensor.shape()
        );
        let (projected, meaning) = match self.activation.is_gated() {
            true => (intermediate.saturating_mul(2), "[experts, 2 * intermediate, hidden] for these rows and `down`"),
            false => (intermediate, "[experts, intermediate, hidden] for these rows, `down` and ungated activation"),
        };
        let bias = |bias: Option<Argument<'_>>, width, meaning| {
            bias.map(|bias| bias.shaped(&[experts, width], meaning)?.matrix()).transpose()
        };
        down.data.shaped(&[experts, hidden, intermediate], "[experts, hidden, intermediate] for these rows")?;
        let second = Projection::plain(down.weights()?, bias(down_bias, hidden, "[experts, hidden]")?);
        gate_up.data.shaped(&[experts, projected, hidden], meaning)?;
        let first =
            Projection::plain(gate_up.weights()?, bias(gate_up_bias, projected, "[experts, rows of `gate_up`]")?);
        let desc = MlpDesc {
            dtype,
            gate_up: first.activated(self.activation, self.interleaved)?,
            down: second,
            output_scale,
            invariance: if self.batch_invariant { Invariance::Batch } else { Invariance::None },
        };
        let optional = [gate_up.scales, down.scales, gate_up.packed, down.packed, gate_up_bias, down_bias];
        Ok((desc, [gate_up.data, down.data].into_iter().chain(optional.into_iter().flatten())))
    }
}
