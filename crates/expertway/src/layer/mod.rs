//! The experts of one layer: sort, gate/up GEMM and activation, down GEMM, weighted sum.

pub(crate) mod activation_gradient;
pub(crate) mod backward;
mod cpu;
mod cuda;
mod desc;
mod expert_parallel;
pub(crate) mod forward;
mod gradients;
pub(crate) mod linear;
pub(crate) mod pointwise;
pub(crate) mod recipe;
mod steps;
pub(crate) mod training;

use self::desc::Layer;
use crate::base::{Activation, Matrix, Result, Tensor, TensorMut, require, setters};
use crate::gemm::Projection;
use crate::numeric::DType;
use crate::quant::format::InputFormat;
use crate::quant::formats::fp8::FP8_STEP;
use crate::quant::weight::Weight;
use crate::runtime::{Argument, Device, FLOATS, INDICES, MAX_ROWS, Target, check_top_k, compute_dtypes};

/// Sends each token through its experts and sums the results by their weights.
///
/// A slot is skipped, whatever its weight, if its id is negative or equals the number of experts. A larger id is an
/// error on the CPU, and makes its token NaN on a GPU. An id named twice in a token counts twice.
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a> {
    x: Tensor<'a>,
    ids: Tensor<'a>,
    topk_weights: Tensor<'a>,
    gate_up: Weight<'a>,
    down: Weight<'a>,
    activation: Activation,
    interleaved: bool,
    gate_up_bias: Option<Tensor<'a>>,
    down_bias: Option<Tensor<'a>>,
    input_format: Option<InputFormat>,
    most_rows: Option<usize>,
    number: u32,
    exchange_sms: Option<usize>,
}

impl Layer {
    fn scratch_bytes(&self, device: &Device) -> usize {
        device.gpu().map_or_else(|| cpu::scratch_bytes(self), |gpu| cuda::scratch_bytes(gpu, self))
    }

    /// # Safety
    /// The operands, and [`Self::scratch_bytes`] at `scratch`, must be valid on `device` until it has run the call.
    unsafe fn run(&self, device: &Device, out: &Matrix, scratch: usize) -> Result<()> {
        match &device.0 {
            _ if out.rows == 0 => Ok(()),
            // SAFETY: the caller's promise.
            Target::Cpu => unsafe { cpu::run(self, out, scratch) },
            // SAFETY: likewise.
            Target::Cuda(gpu) => unsafe { cuda::run(gpu, self, out, scratch) },
        }
    }
}

impl<'a> Experts<'a> {
    /// `x` is `[T, H]`, `ids` and `topk_weights` are `[T, k]`, `gate_up` is `[E, 2I, H]` with the gate rows first
    /// (`[E, I, H]` for an ungated activation), and `down` is `[E, H, I]`. Each weight may be in either storage
    /// order, or quantised.
    pub fn new(
        x: Tensor<'a>,
        ids: Tensor<'a>,
        topk_weights: Tensor<'a>,
        gate_up: impl Into<Weight<'a>>,
        down: impl Into<Weight<'a>>,
    ) -> Self {
        let activation = Activation::default();
        Self {
            x,
            ids,
            topk_weights,
            gate_up: gate_up.into(),
            down: down.into(),
            activation,
            interleaved: false,
            gate_up_bias: None,
            down_bias: None,
            input_format: None,
            most_rows: None,
            number: 0,
            exchange_sms: None,
        }
    }

    setters! {
        /// Replaces plain SwiGLU.
        pub fn activation(activation: Activation);
        /// Says that even rows of `gate_up` (and of its bias) are gates, and odd rows are ups.
        pub fn interleaved(interleaved: bool);
        /// Adds a bias, `[E, rows of gate_up]`, before the activation.
        pub fn gate_up_bias(gate_up_bias: impl Into<Option<Tensor<'a>>>);
        /// Adds a bias, `[E, H]`, before the routing weight is applied.
        pub fn down_bias(down_bias: impl Into<Option<Tensor<'a>>>);
        /// Bounds the used slots, for training with expert parallelism. It also makes the GEMMs of [`forward`](Self::forward)
        /// batch-invariant. Inference ignores it.
        #[doc(hidden)]
        pub fn most_rows(most_rows: Option<usize>);
    }

    /// Casts the activations that meet 4-bit weights.
    #[must_use]
    pub fn input_format(mut self, input_format: impl Into<Option<InputFormat>>) -> Self {
        self.input_format = input_format.into();
        for weight in [&mut self.gate_up, &mut self.down] {
            weight.input_format = self.input_format.filter(|_| weight.format().takes_fp8_inputs());
        }
        self
    }

    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        Ok(self.check(device)?.0.scratch_bytes(device))
    }

    /// Compiles now, in parallel, all that these weights need at any number of tokens.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        let (layer, _) = self.check(device)?;
        device.gpu().map_or(Ok(()), |gpu| gpu.load(&cuda::sources(gpu, &layer)))
    }

    /// Writes `out`, of `x`'s shape and type. `scratch` is bytes whose contents do not matter.
    pub fn run(&self, device: &Device, out: TensorMut<'_>, scratch: TensorMut<'_>) -> Result<()> {
        let (layer, inputs) = self.check(device)?;
        let out = self.check_out(device, &out.0, inputs.clone())?;
        let scratch = Argument::new("scratch", &scratch.0, device, &[DType::U8])?
            .apart_from(inputs.chain([out]))?
            .scratch(layer.scratch_bytes(device))?;
        // SAFETY: the operands were checked against views, which are borrowed for this call and on a GPU promise to
        // stay valid until the stream is done with them.
        unsafe { layer.run(device, &out.vector_rows()?, scratch) }
    }

    fn check_out<'t>(
        &self,
        device: &Device,
        out: &'t Tensor<'t>,
        inputs: impl Iterator<Item = Argument<'t>>,
    ) -> Result<Argument<'t>> {
        Argument::new("out", out, device, &[self.x.dtype()])?
            .shaped(self.x.shape(), "the shape of `x`")?
            .apart_from(inputs)
    }

    pub(crate) fn check(&self, device: &Device) -> Result<(Layer, impl Iterator<Item = Argument<'_>> + Clone)> {
        let x = Argument::new("x", &self.x, device, compute_dtypes(device))?;
        let ids = Argument::new("ids", &self.ids, device, INDICES)?;
        let topk_weights = Argument::new("topk_weights", &self.topk_weights, device, FLOATS)?;
        let gate_up = self.gate_up.argument(["gate_up", "gate_up.scales"], device, self.x.dtype())?;
        let down = self.down.argument(["down", "down.scales"], device, self.x.dtype())?;
        let gate_up_bias = Argument::optional("gate_up_bias", &self.gate_up_bias, device, FLOATS)?;
        let down_bias = Argument::optional("down_bias", &self.down_bias, device, FLOATS)?;

        let [tokens, hidden] = x.dims(["tokens", "hidden"])?;
        let [_, top_k] = ids.dims(["tokens", "top_k"])?;
        let [experts, _, intermediate] = down.data.dims(["experts", "hidden", "intermediate"])?;
        check_top_k(top_k)?;
        require!(
            tokens <= MAX_ROWS / top_k,
            "`x` has {tokens} tokens, but at most {} fit in one call with {top_k} slots each; split it",
            MAX_ROWS / top_k
        );
        InputFormat::check(self.input_format, "`gate_up` or `down`", &[self.gate_up.format(), self.down.format()])?;
        require!(
            gate_up.scales.is_none() || intermediate.is_multiple_of(FP8_STEP),
            "`down` has shape {:?}, but with an FP8 `gate_up` its last dimension must be a multiple of {FP8_STEP}",
            down.data.tensor.shape()
        );
        let (projected, meaning) = match self.activation.is_gated() {
            true => (intermediate.saturating_mul(2), "[experts, 2 * intermediate, hidden] for this `x` and `down`"),
            false => (intermediate, "[experts, intermediate, hidden] for this `x`, `down` and ungated activation"),
        };
        let bias = |bias: Option<Argument<'_>>, width, meaning| {
            bias.map(|bias| bias.shaped(&[experts, width], meaning)?.matrix()).transpose()
        };
        down.data.shaped(&[experts, hidden, intermediate], "[experts, hidden, intermediate] for this `x`")?;
        let second = Projection::plain(down.weights()?, bias(down_bias, hidden, "[experts, hidden]")?);
        gate_up.data.shaped(&[experts, projected, hidden], meaning)?;
        let first =
            Projection::plain(gate_up.weights()?, bias(gate_up_bias, projected, "[experts, rows of `gate_up`]")?);
        let layer = Layer {
            gate_up: first.activated(self.activation, self.interleaved)?,
            down: second,
            dtype: self.x.dtype(),
            x: x.vector_rows()?,
            x_scales: None,
            ids: ids.shaped(&[tokens, top_k], "[tokens of `x`, top_k]")?.dense()?,
            topk_weights: topk_weights.shaped(&[tokens, top_k], "the shape of `ids`")?.dense()?,
            most_rows: tokens * top_k,
            likely_rows: tokens * top_k,
            batch_invariant: false,
            scatters: false,
        };
        let optional = [gate_up.scales, down.scales, gate_up.packed, down.packed, gate_up_bias, down_bias];
        Ok((layer, [x, ids, topk_weights, gate_up.data, down.data].into_iter().chain(optional.into_iter().flatten())))
    }
}
