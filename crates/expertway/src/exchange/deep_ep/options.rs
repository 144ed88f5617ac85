//! The options of a dispatch or combine that only DeepEP's interfaces have.

use crate::base::{Result, Scratch, Tensor, TensorMut, require};
use crate::exchange::layout::{Comm, Operands, OutputOptions, Records, Step, Tables};
use crate::numeric::DType;
use crate::runtime::{Argument, Device, MAX_ROWS};

/// The options of low-latency mode, which any step may have. The step writes to both tensors.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepOptions<'a> {
    /// `i32`, `[ranks]`: not 0 for each rank to go on without. The group must have `mask_failed`.
    pub masks: Option<Tensor<'a>>,
    /// `i64`, `[ranks]`: gains the clock cycles waited for each rank, times the number of local experts.
    pub waits: Option<Tensor<'a>>,
    /// Refuses an exchange that would go in rounds.
    pub one_round: bool,
}

impl StepOptions<'_> {
    pub(crate) fn apply(&self, device: &Device, mut step: Step) -> Result<Step> {
        let ranks = [step.comm.ranks as usize];
        step.comm.mask_table = address("masks", &self.masks, device, DType::I32, &ranks)?;
        step.waits = address("waits", &self.waits, device, DType::I64, &ranks)?;
        require!(self.masks.is_none() || step.comm.masks != 0, "`masks` is given, but the group masks no ranks");
        require!(
            !self.one_round || step.comm.spans_nodes() || step.rounds() == 1,
            "a batch may have {} tokens, but the buffer holds {} of this size; make it as large as its size hint",
            step.most_tokens,
            step.layout.capacity
        );
        Ok(step)
    }
}

/// The size of a dispatch's results, fixed before anything arrives. More than that ends the group.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// A bound on every rank's batch.
    pub batch: usize,
    /// On a GPU, a batch is slow if it is larger than both this and this rank's own batch.
    pub likely_batch: usize,
    /// A bound on the tokens that arrive.
    pub tokens: usize,
    /// A bound on their rows.
    pub rows: usize,
    /// Unless 0, each expert's share of the rows.
    pub expert_rows: usize,
}

impl Capacity {
    /// The route memory that the receive phase needs, if no more than `slots` route a token.
    pub fn route_bytes(&self, slots: usize) -> usize {
        Scratch::measure(|scratch| Tables::default().for_receiving(scratch, self.tokens.min(MAX_ROWS), slots))
    }

    pub(crate) fn apply(&self, mut step: Step) -> Result<Step> {
        let Self { batch, likely_batch, tokens, rows, expert_rows } = *self;
        let slots = step.header.id_columns().max(step.header.top_k as usize);
        let (most, by_expert) = (MAX_ROWS / slots, step.tables.alignment != 0);
        require!(tokens <= most, "there is to be room for {tokens} tokens, but at most {most} fit with {slots} slots");
        require!(rows <= MAX_ROWS, "there is to be room for {rows} rows, but at most {MAX_ROWS} fit");
        let shares = expert_rows.saturating_mul(step.comm.local_experts as usize);
        require!(
            if by_expert { expert_rows == 0 || shares == rows } else { expert_rows == 0 && tokens == rows },
            "{self:?} does not suit the way that the rows lie"
        );
        step.most_tokens = batch.min(most / step.comm.ranks as usize).max(step.header.tokens as usize) as u32;
        step.likely_tokens = likely_batch.min(MAX_ROWS).max(step.header.tokens as usize) as u32;
        (step.token_capacity, step.row_capacity, step.tables.expert_rows) =
            (tokens as u32, rows as u32, expert_rows as u32);
        Ok(step)
    }
}

/// DeepEP's further outputs of a dispatch, contiguous and `i32` unless stated, and its layouts of the usual ones.
#[derive(Debug, Default)]
pub struct ReceivedExtras<'o> {
    /// `[local experts]`: each expert's count is added to it.
    pub tally: Option<TensorMut<'o>>,
    /// `[ranks]`: the tokens from each rank and all lower ones.
    pub rank_ends: Option<TensorMut<'o>>,
    /// `[local experts]`: where each expert's rows end. With a row for each token, the prefix sum of the rounded
    /// counts.
    pub expert_ends: Option<TensorMut<'o>>,
    /// `i64`, `[local experts, ranks]`: `first << 32 | count` of an expert's rows from each rank.
    pub spans: Option<TensorMut<'o>>,
    /// `[rows]`: each row's token on its source.
    pub source_tokens: Option<TensorMut<'o>>,
    /// `[tokens, 2 + k]`: `rank * batch_stride + token`, `rank * k + last slot here`, and each slot's row or -1.
    pub sources: Option<TensorMut<'o>>,
    /// See `sources`.
    pub batch_stride: u32,
    /// Unless 0, scales lie column by column within each block of this many rows, and fill whole blocks.
    pub scale_block: u32,
    /// Gives the weights of other ranks' slots too.
    pub all_weights: bool,
    /// Leaves the rows between experts as they are.
    pub leaves_gaps: bool,
}

impl ReceivedExtras<'_> {
    /// Adds these to `operands`, which have room for `tokens` tokens.
    pub(crate) fn apply(&self, device: &Device, step: &Step, tokens: usize, operands: &mut Operands) -> Result<()> {
        let Comm { world_ranks: ranks, local_experts, .. } = step.comm;
        let [ranks, experts, top_k] = [ranks, local_experts, step.header.top_k].map(|count| count as usize);
        let output = |name, tensor: &Option<TensorMut<'_>>, dtype, shape: &[usize]| {
            require!(tensor.is_none() || step.starts_route(), "`{name}` is given, but only a new route has that");
            address(name, &tensor.as_ref().map(|tensor| tensor.0), device, dtype, shape)
        };
        operands.records = Records {
            tally: output("tally", &self.tally, DType::I32, &[experts])?,
            rank_ends: output("rank_ends", &self.rank_ends, DType::I32, &[ranks])?,
            expert_ends: output("expert_ends", &self.expert_ends, DType::I32, &[experts])?,
            spans: output("spans", &self.spans, DType::I64, &[experts, ranks])?,
            source_tokens: output("source_tokens", &self.source_tokens, DType::I32, &[operands.rows.rows])?,
            sources: output("sources", &self.sources, DType::I32, &[tokens, 2 + top_k])?,
            batch_stride: self.batch_stride,
        };
        let (all_weights, leaves_gaps) = (self.all_weights.into(), self.leaves_gaps.into());
        operands.output = OutputOptions { scale_block: self.scale_block, all_weights, leaves_gaps, ..operands.output };
        Ok(())
    }
}

/// The address of a contiguous tensor, or 0 if it has been left out.
fn address(
    name: &'static str,
    tensor: &Option<Tensor<'_>>,
    device: &Device,
    dtype: DType,
    shape: &[usize],
) -> Result<u64> {
    let Some(argument) = Argument::optional(name, tensor, device, &[dtype])? else { return Ok(0) };
    Ok(argument.shaped(shape, "what the exchange needs")?.dense()?.address as u64)
}
