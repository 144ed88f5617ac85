//! Routing: from a token's logits to its experts and their weights.

mod cpu;
pub(crate) mod cuda;
mod desc;

use self::cuda::RouteKernel;
pub use self::desc::Score;
use self::desc::{Backward, Routing};
use crate::base::{Result, Tensor, TensorMut, require, setters};
use crate::numeric::DType;
use crate::runtime::{Argument, Device, FLOATS, INDICES, Kernel, MAX_EXPERTS, MAX_TOP_K, Target, check_top_k};

/// Chooses each token's `top_k` experts, in FP32.
///
/// Experts are ranked by score plus `bias` (by the logit itself when there is neither a bias nor a group to drop, so
/// scores that round alike do not tie). Slots come best first, ties go to the lower id, and NaN ranks last. A slot's
/// weight is its unbiased score, divided by the sum of the chosen scores (plus 1e-20) when renormalising, times `scale`.
#[derive(Clone, Copy, Debug)]
pub struct Route<'a> {
    logits: Tensor<'a>,
    top_k: usize,
    score: Score,
    renormalize: bool,
    bias: Option<Tensor<'a>>,
    groups: usize,
    keep_groups: usize,
    scale: f32,
}

impl<'a> Route<'a> {
    /// Routes `logits`, `[tokens, experts]`, by a renormalised softmax.
    pub fn new(logits: Tensor<'a>, top_k: usize) -> Self {
        Self {
            logits,
            top_k,
            score: Score::Softmax,
            renormalize: true,
            bias: None,
            groups: 1,
            keep_groups: 1,
            scale: 1.0,
        }
    }

    setters! {
        /// Sets how logits become scores.
        pub fn score(score: Score);
        /// Sets whether a token's weights are divided by their sum.
        pub fn renormalize(renormalize: bool);
        /// Adds `bias`, `[experts]`, to the scores for ranking only.
        pub fn bias(bias: impl Into<Option<Tensor<'a>>>);
        /// Cuts the experts into `groups` equal runs, and chooses only from the `keep_groups` runs whose two best
        /// biased scores have the largest sums.
        pub fn groups(groups: usize, keep_groups: usize);
        /// Multiplies every weight by `scale`.
        pub fn scale(scale: f32);
    }

    /// Compiles now what [`run`](Self::run) would compile on its first call.
    pub fn warm_up(&self, device: &Device) -> Result<()> {
        let [_, experts] = logits_shape(Argument::new("logits", &self.logits, device, FLOATS)?)?;
        let kernel = RouteKernel::new(self.score, self.ranks_logits(), experts);
        device.gpu().map_or(Ok(()), |gpu| gpu.load(&[kernel.source()]))
    }

    /// Writes `ids` (int32 or int64) and `topk_weights` (float32), both `[tokens, top_k]`.
    pub fn run(&self, device: &Device, ids: TensorMut<'_>, topk_weights: TensorMut<'_>) -> Result<()> {
        let routing = self.check(device, &ids.0, &topk_weights.0)?;
        match &device.0 {
            _ if routing.logits.rows == 0 => Ok(()),
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::run(&routing) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::run(gpu, &routing) },
        }
    }

    /// Writes the gradient of the logits to `out`, given `grads`, that of the weights which [`run`](Self::run) gave with
    /// `ids`. A slot whose id names no expert is left out. The bias and the groups only choose ids, and play no part.
    pub fn backward(&self, device: &Device, ids: Tensor<'_>, grads: Tensor<'_>, out: TensorMut<'_>) -> Result<()> {
        let Self { top_k, score, renormalize, scale, .. } = *self;
        let logits = Argument::new("logits", &self.logits, device, FLOATS)?;
        let ids = Argument::new("ids", &ids, device, INDICES)?;
        let grads = Argument::new("grads", &grads, device, FLOATS)?;
        let out = Argument::new("out", &out.0, device, &[self.logits.dtype()])?.apart_from([logits, ids, grads])?;
        let [tokens, experts] = logits_shape(logits)?;
        check_top_k(top_k)?;
        require!(scale.is_finite(), "`scale` is {scale}, but must be finite");
        let backward = Backward {
            logits: logits.matrix()?,
            ids: ids.shaped(&[tokens, top_k], "[tokens of `logits`, top_k]")?.dense()?,
            grads: grads.shaped(&[tokens, top_k], "the shape of `ids`")?.matrix()?,
            score,
            renormalize,
            scale,
            out: out.shaped(&[tokens, experts], "the shape of `logits`")?.distinct_rows()?,
        };
        match &device.0 {
            _ if tokens == 0 => {}
            // SAFETY: the operands were checked against views that are borrowed for this call.
            Target::Cpu => unsafe { cpu::run_gradient(&backward) },
            // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
            Target::Cuda(gpu) => unsafe { cuda::run_gradient(gpu, &backward) }?,
        }
        Ok(())
    }

    fn ranks_logits(&self) -> bool {
        self.bias.is_none() && self.keep_groups == self.groups
    }

    fn check(&self, device: &Device, ids: &Tensor<'_>, weights: &Tensor<'_>) -> Result<Routing> {
        let Self { top_k, score, renormalize, groups, keep_groups, scale, .. } = *self;
        let logits = Argument::new("logits", &self.logits, device, FLOATS)?;
        let [tokens, experts] = logits_shape(logits)?;
        require!(
            groups > 0 && experts.is_multiple_of(groups),
            "`groups` is {groups}, but must divide the number of experts, {experts}"
        );
        require!(
            (1..=groups).contains(&keep_groups),
            "`keep_groups` is {keep_groups}, but must be 1 to `groups`, {groups}"
        );
        let (groups, keep_groups) = if keep_groups == groups { (1, 1) } else { (groups, keep_groups) };
        require!(
            groups == 1 || experts / groups >= 2,
            "`groups` is {groups}, but must be at most {}: a group is ranked by its two best experts",
            experts / 2
        );
        let candidates = experts / groups * keep_groups;
        require!(
            (1..=candidates.min(MAX_TOP_K)).contains(&top_k),
            "`top_k` is {top_k}, but must be 1 to {}: there are {candidates} experts to choose from, and the limit is \
             {MAX_TOP_K}",
            candidates.min(MAX_TOP_K)
        );
        require!(scale.is_finite(), "`scale` is {scale}, but must be finite");
        let bias = Argument::optional("bias", &self.bias, device, FLOATS)?;
        let inputs = [Some(logits), bias].into_iter().flatten();
        let ids = Argument::new("ids", ids, device, INDICES)?.apart_from(inputs.clone())?;
        let weights = Argument::new("topk_weights", weights, device, &[DType::F32])?.apart_from(inputs.chain([ids]))?;
        Ok(Routing {
            logits: logits.matrix()?,
            bias: bias.map(|bias| bias.shaped(&[experts], "[experts]")?.matrix()).transpose()?,
            score,
            renormalize,
            ranks_logits: self.ranks_logits(),
            groups,
            keep_groups,
            scale,
            ids: ids.shaped(&[tokens, top_k], "[tokens, top_k]")?.dense()?,
            weights: weights.shaped(&[tokens, top_k], "[tokens, top_k]")?.dense()?,
        })
    }
}

/// The tokens and the experts.
fn logits_shape(logits: Argument<'_>) -> Result<[usize; 2]> {
    let [tokens, experts] = logits.dims(["tokens", "experts"])?;
    require!((1..=MAX_EXPERTS).contains(&experts), "`logits` has {experts} experts, but must have 1 to {MAX_EXPERTS}");
    Ok([tokens, experts])
}
