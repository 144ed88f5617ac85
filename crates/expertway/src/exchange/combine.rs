//! Sending the experts' results back, and summing them for each token.

use std::str::FromStr;

use super::deep_ep::StepOptions;
use super::group::ExpertGroup;
use super::group::call::{Call, Crossing, PendingExchange};
use super::internode::Granularity;
use super::intranode::cpu;
use super::intranode::cuda::send_directly;
use super::intranode::overlap::push_rows;
use super::layout::{CARRIED_BYTES, Header, Kind, Operands, RowProgress, Step, TokenLayout, movable_rows};
use super::route::ExchangeRoute;
use crate::base::{Error, Matrix, Memory, Result, Tensor, TensorMut, require, setters};
use crate::numeric::{DType, dtype_code};
use crate::runtime::{Argument, Cuda, Device, FLOATS, INDICES, check_top_k, compute_dtypes};

/// Which partial sums make up a token's result, and in which order they are added. Across nodes, each node first adds
/// its ranks' partial sums by the same rule, and rounds the result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Terms {
    /// One for each rank, in the order of ranks. A rank first sums its own experts' rows, and rounds the result.
    #[default]
    Ranks,
    /// The same partial sums, in the order of the last slot that names one of each rank's experts.
    RanksBySlot,
    /// One for each slot, in their order. The rows must be sorted by expert.
    Slots,
}

impl FromStr for Terms {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "ranks" => Ok(Self::Ranks),
            "ranks_by_slot" => Ok(Self::RanksBySlot),
            "slots" => Ok(Self::Slots),
            _ => {
                Err(Error::Value(format!("`terms` is {name:?}, but must be \"ranks\", \"ranks_by_slot\" or \"slots\"")))
            }
        }
    }
}

/// Sends rows back along a route, and sums them in FP32 for each token: first the biases, then the partial sums.
#[derive(Clone, Debug)]
pub struct Combine<'a> {
    rows: Tensor<'a>,
    route: ExchangeRoute<'a>,
    terms: Terms,
    row_weights: Option<Tensor<'a>>,
    topk_weights: Option<Tensor<'a>>,
    biases: [Option<Tensor<'a>>; 2],
    extras: CombineExtras<'a>,
    /// Each received slot's row and weight, if the rows have yet to be summed for each token.
    slots: Option<(Matrix, Option<Matrix>)>,
}

/// Internal options of a [`Combine`], for backward passes and `deep_ep`.
#[derive(Clone, Copy, Debug, Default)]
pub struct CombineExtras<'a> {
    /// With [`Terms::Slots`], `[T, k]`: the experts to sum, if they differ from the dispatch's. An expert that the
    /// token was not dispatched to makes the token NaN.
    pub ids: Option<Tensor<'a>>,
    /// `f32` weights to send with the rows, `[rows, n]` or `[rows]` for rows sorted by expert; and the output, `[T,
    /// n]`, which gets their sum for each token.
    pub carried: Option<(Tensor<'a>, Tensor<'a>)>,
    /// Gives each slot the carried weight of its own partial sum, in place of the sum.
    pub selects: bool,
    /// Across nodes, sends each rank's partial sum to its source, in place of each node's sum.
    pub flat: bool,
    /// Across nodes, with `flat` or [`Terms::Slots`]: adds each node's terms first, in FP32, and then the nodes' sums in
    /// the order of nodes. That still rounds only once, and lets a relay rank send one sum in place of padded terms.
    pub by_node: bool,
    /// Masks, wait statistics and the limit on rounds.
    pub options: StepOptions<'a>,
}

impl<'a> Combine<'a> {
    /// `rows` has a row for each that the dispatch received, of any width. Padding and unused rows are not read.
    pub fn new(rows: Tensor<'a>, route: &ExchangeRoute<'a>) -> Self {
        let (terms, extras) = Default::default();
        Self {
            rows,
            route: route.clone(),
            terms,
            row_weights: None,
            topk_weights: None,
            biases: [None; 2],
            extras,
            slots: None,
        }
    }

    setters! {
        /// Replaces [`Terms::Ranks`].
        pub fn terms(terms: Terms);
        /// Multiplies each row by its weight, `[rows]`, before it is sent. The rows must be sorted by expert.
        pub fn row_weights(row_weights: impl Into<Option<Tensor<'a>>>);
        /// Multiplies each partial sum by its slot's weight, `[T, k]`, as it is summed. This needs [`Terms::Slots`].
        pub fn topk_weights(topk_weights: impl Into<Option<Tensor<'a>>>);
        #[doc(hidden)]
        pub fn extras(extras: CombineExtras<'a>);
    }

    /// Starts the sums from up to two tensors of the result's shape and type.
    #[must_use]
    pub fn biases(self, first: impl Into<Option<Tensor<'a>>>, second: impl Into<Option<Tensor<'a>>>) -> Self {
        Self { biases: [first.into(), second.into()], ..self }
    }

    /// Makes each token's partial sum the weighted sum of its slots' rows. `rows` may then have any length.
    ///
    /// # Safety
    /// The route has a row for each token. Both are `[those rows, top_k]`, and valid on a GPU until it has run the
    /// exchange. `row_of_slot` is int32, and names only rows that exist, or -1. Only [`Self::run_behind`] can do without
    /// weights, or carry any.
    pub(crate) unsafe fn of_slots(self, row_of_slot: Matrix, weights: Option<Matrix>) -> Self {
        Self { slots: Some((row_of_slot, weights)), ..self }
    }

    /// Sends and receives. `out` is `[T, width of the rows]`.
    pub fn run(&self, group: &ExpertGroup, device: &Device, out: TensorMut<'_>) -> Result<()> {
        self.send(group, device).inspect_err(|error| poison(device, &out.0, error))?.receive(device, out)
    }

    /// The send phase. It waits only for ranks that are two exchanges behind, and across nodes for those of its node.
    pub fn send(&self, group: &ExpertGroup, device: &Device) -> Result<SentCombine<'a>> {
        group.0.send(device, |call| {
            let (step, sent, summed) = self.check(call)?;
            let (route, granularity) = (self.route.internode.as_ref(), self.granularity());
            let terms = (granularity, self.extras.by_node && granularity != Granularity::Node);
            // SAFETY: the operands were checked against views that the result keeps borrowed, as it does the route.
            let pending = unsafe { call.send(step, sent, Crossing::Combine { route, summed: &summed, terms }) }?;
            Ok(SentCombine { pending, combine: self.clone(), summed })
        })
    }

    /// As [`run`](Self::run), where [`Extent::allows_direct`](super::Extent::allows_direct). `rows` is not read:
    /// `write` queues kernels that store each row at its address in `row_addresses`.
    ///
    /// # Safety
    /// This is a combine [of slots](Self::of_slots). `row_addresses` has room for a `u64` for each of their rows, on
    /// `device`, until it has run the exchange.
    pub(crate) unsafe fn run_directly(
        &self,
        group: &ExpertGroup,
        device: &Device,
        out: TensorMut<'_>,
        row_addresses: u64,
        write: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        self.run_with_gemm(group, device, out, |cuda, step, sent| {
            step.header.direct = 1;
            // SAFETY: the caller's promise, and the route is borrowed.
            unsafe { send_directly(cuda, step, &Operands { row_addresses, ..sent }, write) }
        })
    }

    /// As [`run`](Self::run), where [`Extent::allows_overlap`](super::Extent::allows_overlap). `multiply` queues the GEMM
    /// that makes `rows`, and `blocks` blocks send them as it goes.
    ///
    /// # Safety
    /// This is a combine [of slots](Self::of_slots). `overlap` describes that GEMM, and is valid on `device` until it has
    /// run the exchange.
    pub(crate) unsafe fn run_behind(
        &self,
        group: &ExpertGroup,
        device: &Device,
        out: TensorMut<'_>,
        (overlap, blocks): (RowProgress, u32),
        multiply: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise, and the route is borrowed.
        self.run_with_gemm(group, device, out, |cuda, step, sent| unsafe {
            push_rows(cuda, (step, &Operands { overlap, ..sent }), blocks, multiply)
        })
    }

    /// `send` queues the whole send phase.
    fn run_with_gemm(
        &self,
        group: &ExpertGroup,
        device: &Device,
        out: TensorMut<'_>,
        send: impl FnOnce(&Cuda, &mut Step, Operands) -> Result<()>,
    ) -> Result<()> {
        let cuda = device.gpu().ok_or_else(|| Error::Value("only a GPU combines as it multiplies".into()))?;
        let sent = group.0.send(device, |call| {
            let (step, sent, summed) = self.check(call)?;
            let mut step = call.assign_ticket(step)?;
            send(cuda, &mut step, sent)?;
            Ok(SentCombine { pending: call.track(step, sent, None), combine: self.clone(), summed })
        });
        sent?.receive(device, out)
    }

    fn granularity(&self) -> Granularity {
        match self.terms {
            Terms::Slots => Granularity::Slot,
            _ if self.extras.flat => Granularity::Rank,
            _ => Granularity::Node,
        }
    }

    /// The rows, and then both kinds of weights and both biases.
    fn inputs(&self, device: &Device) -> Result<(Argument<'_>, [Option<Argument<'_>>; 4])> {
        let dtype = [self.rows.dtype()];
        let rows = Argument::new("rows", &self.rows, device, compute_dtypes(device))?;
        let others = [
            Argument::optional("row_weights", &self.row_weights, device, FLOATS)?,
            Argument::optional("topk_weights", &self.topk_weights, device, FLOATS)?,
            Argument::optional("bias", &self.biases[0], device, &dtype)?,
            Argument::optional("bias", &self.biases[1], device, &dtype)?,
        ];
        Ok((rows, others))
    }

    /// The step, and the operands of its send and receive phases. `receive` later puts the output into the latter.
    fn check(&self, call: &Call<'_>) -> Result<(Step, Operands, Operands)> {
        let (device, route) = (call.device, &self.route);
        route.check_group(call.group.id)?;
        let comm = call.group.world.with_experts(route.header.experts as usize);
        let (rows, [row_weights, topk_weights, biases @ ..]) = self.inputs(device)?;
        let mut sent = Operands::new(movable_rows("rows", rows, device)?);
        let (width, dtype, per_slot) = (sent.rows.cols, sent.rows.dtype, self.terms == Terms::Slots);
        if self.slots.is_none() {
            rows.shaped(&[route.rows, width], "[rows that the dispatch received, hidden]")?;
        }
        require!(
            route.tables.alignment != 0 || (!per_slot && row_weights.is_none()),
            "{} needs rows that are sorted by expert, but the route has one for each token; dispatch `by_expert`",
            if per_slot { "a partial sum for each slot" } else { "`row_weights`" }
        );
        require!(
            per_slot || topk_weights.is_none(),
            "`topk_weights` is given, but a rank's partial sum holds several slots; set `terms` to slots, or use \
             `row_weights`"
        );
        sent.weights = row_weights.map(|weights| weights.shaped(&[route.rows], "[rows]")?.dense()).transpose()?;
        if let Some((row_of_slot, weights)) = self.slots {
            (sent.slot_rows, sent.weights) = (Some(row_of_slot), weights);
        }

        let mut summed = Operands { by_rank: self.terms == Terms::Ranks, ..Operands::new(sent.rows) };
        let slots = [route.tokens(), route.top_k()];
        summed.weights = topk_weights.map(|weights| weights.shaped(&slots, "[tokens, top_k]")?.dense()).transpose()?;
        for (matrix, bias) in summed.biases.iter_mut().zip(biases) {
            *matrix = bias
                .map(|bias| bias.shaped(&[route.tokens(), width], "[tokens, hidden]")?.vector_rows())
                .transpose()?;
        }
        if let Some(ids) = Argument::optional("ids", &self.extras.ids, device, INDICES)? {
            require!(per_slot, "`ids` is given, but a rank's partial sum holds several slots");
            summed.ids = Some(ids.shaped(&slots, "[tokens, top_k]")?.dense()?);
        }
        let carried = self.check_carried(device, &mut sent, &mut summed)?;

        let kind = if per_slot { Kind::CombineSlots } else { Kind::CombineRanks };
        let header =
            Header { dtype: dtype_code(dtype), width: width as u32, carried: carried as u32, ..route.header_of(kind) };
        let row_bytes = sent.row_bytes() + if carried > 0 { CARRIED_BYTES } else { 0 };
        let partials = if per_slot { route.top_k() } else { route.top_k().min(comm.ranks as usize) };
        let layout = TokenLayout::of_combine(row_bytes, partials).layout(&comm)?;
        let step = Step::new(comm, route.tables, layout, header, route.most_tokens);
        let step = Step { likely_tokens: route.likely_tokens, ..step };
        Ok((self.extras.options.apply(device, step)?, sent, summed))
    }

    /// Returns how many weights go with each partial sum.
    fn check_carried(&self, device: &Device, sent: &mut Operands, summed: &mut Operands) -> Result<usize> {
        let (Some((given, out)), route) = (&self.extras.carried, &self.route) else { return Ok(0) };
        let (given, out) = (
            Argument::new("carried", given, device, &[DType::F32])?,
            Argument::new("out", out, device, &[DType::F32])?,
        );
        let ([_, columns], by_expert) = (out.dims(["tokens", "top_k"])?, route.tables.alignment != 0);
        let columns = if by_expert || self.extras.selects { route.top_k() } else { columns };
        check_top_k(columns)?;
        let shape = [route.rows, columns];
        sent.carried = Some(given.shaped(&shape[..if by_expert { 1 } else { 2 }], "one for each slot")?.dense()?);
        summed.carried = Some(out.shaped(&[route.tokens(), columns], "[tokens, top_k]")?.dense()?);
        summed.output.selects = self.extras.selects.into();
        Ok(columns)
    }
}

/// On the CPU, leaves NaN in the result of an exchange that has failed, as a GPU's kernels do.
pub(crate) fn poison(device: &Device, out: &Tensor<'_>, error: &Error) {
    if let (Memory::Host, Error::Group(_)) = (device.memory(), error)
        && let Ok(out) = Argument::new("out", out, device, FLOATS).and_then(Argument::matrix)
    {
        // SAFETY: callers pass a view that they may write to.
        unsafe { cpu::fill_rows(&out, 0..out.rows, 0xff) };
    }
}

/// A [`Combine`] that has been sent. Dropping it ends the group.
#[derive(Debug)]
#[must_use = "every rank waits until this one has received the exchange"]
pub struct SentCombine<'a> {
    pending: PendingExchange,
    combine: Combine<'a>,
    summed: Operands,
}

impl SentCombine<'_> {
    /// Waits, on the device, until every rank has sent, and writes the sums to `out`, `[T, width of the rows]`.
    pub fn receive(mut self, device: &Device, out: TensorMut<'_>) -> Result<()> {
        let (group, combine) = (self.pending.group.clone(), &self.combine);
        let outcome = group.with_call(device, |call| {
            let (sent, others) = combine.inputs(device)?;
            // The rows of a single round have all been read by now.
            let sent = (!combine.extras.options.one_round).then_some(sent);
            let rows = Argument::new("out", &out.0, device, &[combine.rows.dtype()])?
                .shaped(&[combine.route.tokens(), self.summed.rows.cols], "[tokens, hidden]")?
                .apart_from(sent.into_iter().chain(others.into_iter().flatten()))?
                .vector_rows()?;
            call.begin_receive(&mut self.pending)?;
            // SAFETY: the operands were checked against views that are still borrowed.
            unsafe { call.finish_receive(&mut self.pending, &Operands { rows, ..self.summed }) }
        });
        outcome.inspect_err(|error| poison(device, &out.0, error))
    }
}
