//! The experts of one layer: sort, gate/up GEMM and activation, down GEMM, weighted sum.

pub(crate) mod across;
pub(crate) mod activation_gradient;
pub(crate) mod backward;
mod cpu;
mod cuda;
mod desc;
mod expert_parallel;
pub(crate) mod forward;
mod gemms;
mod gradients;
pub(crate) mod grouped;
pub(crate) mod linear;
pub(crate) mod lora;
mod mlp;
mod overlap;
pub(crate) mod pointwise;
pub(crate) mod recipe;
mod steps;
pub(crate) mod training;
mod weight_cast;

use self::desc::Layer;
use self::lora::{Lora, Terms};
use self::mlp::{Mlp, mlp_setters};
use crate::base::{Matrix, Result, Tensor, TensorMut, require, setters};
use crate::gemm::cuda::Plan;
use crate::numeric::DType;
use crate::quant::weight::Weight;
use crate::runtime::{Argument, Cuda, Device, FLOATS, INDICES, MAX_ROWS, check_top_k, compute_dtypes};

/// The most entries in an expert map.
const MAX_GLOBAL_EXPERTS: usize = 1 << 24;

/// Sends each token through its experts and sums the results by their weights.
///
/// A slot is skipped, whatever its weight, if its id is negative or equals the number of experts. A larger id is an
/// error on the CPU, and makes its token NaN on a GPU. An id named twice in a token counts twice.
#[derive(Clone, Copy, Debug)]
pub struct Experts<'a> {
    x: Tensor<'a>,
    ids: Tensor<'a>,
    topk_weights: Tensor<'a>,
    expert_map: Option<Tensor<'a>>,
    mlp: Mlp<'a>,
    lora: Terms<'a>,
    most_rows: Option<usize>,
    number: u32,
    exchange_sms: Option<usize>,
}

/// A layer, and on a GPU the plans of its two GEMMs.
struct Planned<'d> {
    layer: Layer,
    gpu: Option<(&'d Cuda, [Plan; 2])>,
}

impl Layer {
    fn plan(self, device: &Device) -> Planned<'_> {
        Planned { gpu: device.gpu().map(|gpu| (gpu, cuda::plans(gpu, &self))), layer: self }
    }
}

impl Planned<'_> {
    fn scratch_bytes(&self) -> usize {
        let layer = &self.layer;
        self.gpu.map_or_else(|| cpu::scratch_bytes(layer), |(gpu, plans)| cuda::scratch_bytes(gpu, layer, plans))
    }

    /// # Safety
    /// The operands, and [`Self::scratch_bytes`] at `scratch`, must be valid on the device until it has run the call.
    unsafe fn run(&self, out: &Matrix, scratch: usize) -> Result<()> {
        match self.gpu {
            _ if out.rows == 0 => Ok(()),
            // SAFETY: the caller's promise.
            None => unsafe { cpu::run(&self.layer, out, scratch) },
            // SAFETY: likewise.
            Some((gpu, plans)) => unsafe { cuda::run(gpu, &self.layer, plans, out, scratch) },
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
        let mlp = Mlp::new(gate_up.into(), down.into());
        let lora = Terms::default();
        Self { x, ids, topk_weights, expert_map: None, mlp, lora, most_rows: None, number: 0, exchange_sms: None }
    }

    mlp_setters!();

    setters! {
        /// Says that `ids` count more experts than the weights hold. The map gives each of those its id here, or -1.
        pub fn expert_map(expert_map: impl Into<Option<Tensor<'a>>>);
        /// Bounds the used slots, for training with expert parallelism. The bits of [`forward`](Self::forward) then do not
        /// depend on the bound. Inference ignores it.
        #[doc(hidden)]
        pub fn most_rows(most_rows: Option<usize>);
    }

    /// Adds a low-rank term to either weight. Only the passes of [`Training`](crate::Training) take them, so inference
    /// uses [`forward`](Self::forward).
    #[must_use]
    pub fn lora(mut self, gate_up: Option<Lora<'a>>, down: Option<Lora<'a>>) -> Self {
        (self.lora.gate_up, self.lora.down) = (gate_up, down);
        self
    }

    /// Says that the ranks of each [`Lora`] are those of so many `adapters`, one after another. `ids`, `[T]`, gives each
    /// token's adapter, or is negative for none. A larger id is an error on the CPU, and makes its token NaN on a GPU.
    #[must_use]
    pub fn adapter_ids(mut self, ids: Tensor<'a>, adapters: usize) -> Self {
        self.lora.adapter_ids = Some((ids, adapters));
        self
    }

    /// The size of the `scratch` that [`run`](Self::run) needs.
    pub fn scratch_bytes(&self, device: &Device) -> Result<usize> {
        Ok(self.check(device)?.0.plan(device).scratch_bytes())
    }

    /// Compiles now, in parallel, all that these weights need at any number of tokens.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        let (layer, _) = self.check(device)?;
        device.gpu().map_or(Ok(()), |gpu| gpu.load(&cuda::sources(gpu, &layer)))
    }

    /// Writes `out`, of `x`'s shape and type. `scratch` is bytes whose contents do not matter.
    pub fn run(&self, device: &Device, out: TensorMut<'_>, scratch: TensorMut<'_>) -> Result<()> {
        let (_, run) = self.prepare(device, &out)?;
        run(scratch)
    }

    /// [`scratch_bytes`](Self::scratch_bytes), and the rest of [`run`](Self::run), for one check and one plan.
    #[doc(hidden)]
    pub fn prepare<'t>(
        &'t self,
        device: &'t Device,
        out: &'t TensorMut<'t>,
    ) -> Result<(usize, impl FnOnce(TensorMut<'_>) -> Result<()>)> {
        let (layer, inputs) = self.check(device)?;
        let out = self.check_out(device, &out.0, inputs.clone())?;
        let planned = layer.plan(device);
        let bytes = planned.scratch_bytes();
        let run = move |scratch: TensorMut<'_>| {
            let scratch = Argument::new("scratch", &scratch.0, device, &[DType::U8])?;
            let start = scratch.apart_from(inputs.chain([out]))?.scratch(bytes)?;
            // SAFETY: the operands were checked against views, which are borrowed for this call and on a GPU promise to
            // stay valid until the stream is done with them.
            unsafe { planned.run(&out.vector_rows()?, start) }
        };
        Ok((bytes, run))
    }

    fn check_out<'t>(
        &self,
        device: &Device,
        out: &'t Tensor<'t>,
        inputs: impl Iterator<Item = Argument<'t>>,
    ) -> Result<Argument<'t>> {
        require!(self.lora.is_empty(), "`lora` is given, but only `forward` applies it; call that");
        Argument::new("out", out, device, &[self.x.dtype()])?
            .shaped(self.x.shape(), "the shape of `x`")?
            .apart_from(inputs)
    }

    pub(crate) fn check(&self, device: &Device) -> Result<(Layer, impl Iterator<Item = Argument<'_>> + Clone)> {
        let x = Argument::new("x", &self.x, device, compute_dtypes(device))?;
        let ids = Argument::new("ids", &self.ids, device, INDICES)?;
        let topk_weights = Argument::new("topk_weights", &self.topk_weights, device, FLOATS)?;
        let expert_map = Argument::optional("expert_map", &self.expert_map, device, INDICES)?;

        let [tokens, hidden] = x.dims(["tokens", "hidden"])?;
        let [_, top_k] = ids.dims(["tokens", "top_k"])?;
        check_top_k(top_k)?;
        require!(
            tokens <= MAX_ROWS / top_k,
            "`x` has {tokens} tokens, but at most {} fit in one call with {top_k} slots each; split it",
            MAX_ROWS / top_k
        );
        let (mlp, weights) = self.mlp.check(device, self.x.dtype(), hidden)?;
        let (slots, mut likely_rows) = (tokens * top_k, tokens * top_k);
        if let Some(expert_map) = expert_map {
            let [all] = expert_map.dims(["global experts"])?;
            require!(
                (1..=MAX_GLOBAL_EXPERTS).contains(&all),
                "`expert_map` has {all} entries, but must have 1 to {MAX_GLOBAL_EXPERTS}"
            );
            // A dispatch sends a token only where it has a slot.
            likely_rows = (slots * mlp.experts() / all).clamp(tokens, slots);
        }
        let layer = Layer {
            x: x.vector_rows()?,
            x_scales: None,
            ids: ids.shaped(&[tokens, top_k], "[tokens of `x`, top_k]")?.dense()?,
            expert_map: expert_map.map(Argument::dense).transpose()?,
            topk_weights: topk_weights.shaped(&[tokens, top_k], "the shape of `ids`")?.dense()?,
            mlp,
            most_rows: slots,
            likely_rows,
            allows_small_m: true,
            scatters: false,
        };
        Ok((layer, [x, ids, topk_weights].into_iter().chain(expert_map).chain(weights)))
    }

    /// Only the kernels of [`run`](Self::run) apply these.
    pub(crate) fn refuse_serving_options(&self, purpose: &str) -> Result<()> {
        let scale = self.mlp.output_scale;
        require!(self.expert_map.is_none(), "`expert_map` is given, but {purpose} takes none; map the `ids` first");
        require!(scale == 1.0, "`output_scale` is {scale}, but must be 1 in {purpose}; multiply `topk_weights` by it");
        Ok(())
    }
}
