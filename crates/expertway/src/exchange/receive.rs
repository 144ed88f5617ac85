//! The receive phase of a dispatch: learning its size, and pulling its rows.

use std::marker::PhantomData;

use super::config::Sizes;
use super::deep_ep::ReceivedExtras;
use super::group::ExpertGroup;
use super::group::call::{Call, PendingExchange};
use super::layout::{Comm, Operands, Step, Tables, TokenLayout, movable_rows};
use super::overlap::LateRows;
use super::route::ExchangeRoute;
use crate::base::{Memory, Result, Scratch, TensorMut, require, setters};
use crate::numeric::{DTYPE_CODES, DType};
use crate::runtime::{Argument, Device, INDICES};

/// With [`Sizes::Auto`], the host does not wait where a row for every slot of every rank would take no more than this.
const SMALL_BYTES: usize = 256 << 20;

/// A [`Dispatch`](super::Dispatch) that has been sent. Dropping it ends the group.
#[derive(Debug)]
#[must_use = "every rank waits until this one has received the exchange"]
pub struct SentDispatch<'a, 'r> {
    pub(super) pending: PendingExchange,
    pub(super) route: Option<ExchangeRoute<'r>>,
    pub(super) exact: bool,
    pub(super) inputs: PhantomData<&'a [u8]>,
}

impl<'a, 'r> SentDispatch<'a, 'r> {
    /// Waits, on the device, until every rank has sent. For exact sizes the host waits too.
    pub fn arrive(mut self, device: &Device) -> Result<Arrival<'a, 'r>> {
        let (group, mut counts) = (self.pending.group.clone(), Vec::new());
        let extent = group.with_call(device, |call| {
            call.begin_receive(&mut self.pending)?;
            if let Some(route) = &self.route {
                return Ok(Extent { rows: route.rows, batch: route.most_tokens as usize, ..Extent::default() });
            }
            let (outer, step) = (*self.pending.outer(), &mut self.pending.step);
            let mut extent = Extent::worst_of(&outer);
            if self.exact {
                let totals;
                (totals, counts) = call.totals(step)?;
                if step.most_tokens == u32::MAX {
                    step.most_tokens = totals.most_tokens;
                }
                let [tokens, rows, slots] = [totals.tokens, totals.rows, totals.slots].map(|count| count as usize);
                let batch = step.most_tokens as usize;
                extent = Extent { batch, tokens, rows, most_slots: slots, likely_slots: slots, route_bytes: 0 };
            }
            if step.row_capacity != u32::MAX {
                (extent.tokens, extent.rows) = (step.token_capacity as usize, step.row_capacity as usize);
            }
            Ok(Extent { route_bytes: route_bytes(extent.tokens, step.header.top_k as usize), ..extent })
        })?;
        Ok(Arrival { sent: self, extent, counts })
    }
}

/// Whether the host waits to learn the sizes of a new route.
pub(crate) fn has_exact_sizes(call: &Call<'_>, step: &Step) -> bool {
    if step.row_capacity != u32::MAX {
        // Send buffers of a fixed size need a bound on every batch.
        return step.comm.spans_nodes() && step.likely_tokens < step.most_tokens && !call.captured;
    }
    match call.group.config.sizes {
        Sizes::Auto if call.device.memory() == Memory::Host => true,
        Sizes::Auto => !call.captured && Extent::worst_of(step).most_slots * step.layout.pitch as usize > SMALL_BYTES,
        sizes => sizes == Sizes::Exact,
    }
}

/// How much a rank must have room for.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Extent {
    /// A bound on every rank's tokens.
    batch: usize,
    tokens: usize,
    pub rows: usize,
    /// The slots that name this rank's experts: a bound, and their number if the load is even.
    pub most_slots: usize,
    pub likely_slots: usize,
    pub route_bytes: usize,
}

impl Extent {
    fn worst(comm: &Comm, batch: usize, top_k: usize, alignment: usize) -> Self {
        let tokens = comm.ranks as usize * batch;
        let (most_slots, experts) = (tokens * top_k, comm.local_experts as usize);
        let rows = match alignment {
            0 => tokens,
            _ => (most_slots + experts * (alignment - 1)) / alignment * alignment,
        };
        Self { batch, tokens, rows, most_slots, likely_slots: batch * top_k, route_bytes: route_bytes(tokens, top_k) }
    }

    fn worst_of(step: &Step) -> Self {
        Self::worst(&step.comm, step.most_tokens as usize, step.header.top_k as usize, step.tables.alignment as usize)
    }

    /// With worst-case sizes, and a row for each token.
    pub fn worst_by_token(group: &ExpertGroup, top_k: usize) -> Self {
        Self::worst(&group.0.world, group.0.config.max_tokens, top_k, 0)
    }

    /// Whether a combine can be direct, which needs a buffer row for each slot. With fewer ranks than slots it would
    /// send much more than a partial sum for each rank. A GEMM's stores cannot be paced.
    pub fn allows_direct(&self, group: &ExpertGroup, top_k: usize, row_bytes: usize) -> bool {
        let is_worthwhile = top_k <= group.ranks() && group.0.world.link_mb_per_s == 0;
        is_worthwhile && group.is_simple(self.batch, TokenLayout::of_combine(row_bytes, top_k))
    }

    pub fn allows_overlap(&self, group: &ExpertGroup, top_k: usize, row_bytes: usize) -> bool {
        group.allows_overlap(self.batch, top_k, row_bytes)
    }
}

fn route_bytes(tokens: usize, top_k: usize) -> usize {
    Scratch::measure(|scratch| Tables::default().for_receiving(scratch, tokens, top_k))
}

/// A dispatch whose size is known, and whose rows are ready to be received. Dropping it ends the group.
#[derive(Debug)]
#[must_use = "every rank waits until this one has received the exchange"]
pub struct Arrival<'a, 'r> {
    sent: SentDispatch<'a, 'r>,
    pub(crate) extent: Extent,
    counts: Vec<u32>,
}

/// Where a dispatch's results go. All are contiguous, and all but the rows are optional.
#[derive(Debug)]
pub struct Received<'o> {
    x: TensorMut<'o>,
    scales: Option<TensorMut<'o>>,
    ids: Option<TensorMut<'o>>,
    topk_weights: Option<TensorMut<'o>>,
    counts: Option<TensorMut<'o>>,
    offsets: Option<TensorMut<'o>>,
    extras: ReceivedExtras<'o>,
    clears_spare: bool,
}

impl<'o> Received<'o> {
    /// `x` is `[rows, H]`. With worst-case sizes, rows past those in use become zeros.
    pub fn new(x: TensorMut<'o>) -> Self {
        let (extras, clears_spare) = (ReceivedExtras::default(), true);
        Self { x, scales: None, ids: None, topk_weights: None, counts: None, offsets: None, extras, clears_spare }
    }

    /// For a caller that never reads the rows past those in use.
    pub(crate) fn leaving_spare(self) -> Self {
        Self { clears_spare: false, ..self }
    }

    setters! {
        /// `f32`, `[rows, scales]`. Required if there are any.
        pub fn scales(scales: impl Into<Option<TensorMut<'o>>>);
        /// `[rows, k]`: each slot's index among this rank's experts, or -1. Not for rows sorted by expert.
        pub fn ids(ids: impl Into<Option<TensorMut<'o>>>);
        /// `f32`, `[rows, k]` with 0 where the id is -1; or `[rows]` for rows sorted by expert, with 0 in the padding.
        pub fn topk_weights(topk_weights: impl Into<Option<TensorMut<'o>>>);
        /// Integers, `[local experts]`: the slots that name each.
        pub fn counts(counts: impl Into<Option<TensorMut<'o>>>);
        /// Integers: the first row of each source rank, or of each local expert for rows sorted by expert, and then the
        /// number of rows in use.
        pub fn offsets(offsets: impl Into<Option<TensorMut<'o>>>);
        #[doc(hidden)]
        pub fn extras(extras: ReceivedExtras<'o>);
    }

    fn check(&self, device: &Device, step: &Step, extent: Extent) -> Result<(Operands, Vec<Argument<'_>>)> {
        let (header, by_expert, rows) = (&step.header, step.tables.alignment != 0, extent.rows);
        let [experts, ranks] = [step.comm.local_experts, step.comm.world_ranks].map(|n| n as usize);
        let [width, scale_count, scale_block] =
            [header.width, header.scales, self.extras.scale_block.max(1)].map(|n| n as usize);
        let x = Argument::new("out", &self.x.0, device, &[DTYPE_CODES[header.dtype as usize]])?
            .shaped(&[rows, width], "[rows that arrive, hidden]")?;
        x.dense()?;
        let (mut operands, mut outputs) = (Operands::new(movable_rows("out", x, device)?), vec![x]);
        require!(
            self.scales.is_some() == (scale_count > 0),
            "each row has {scale_count} scales, but `scales` must be given exactly when there are some"
        );
        require!(self.ids.is_none() || !by_expert, "`ids` is given, but rows sorted by expert have none; leave it out");
        require!(self.topk_weights.is_none() || header.weighted != 0, "`topk_weights` is given, but none were sent");

        let slots: &[usize] = if by_expert { &[rows] } else { &[rows, header.id_columns()] };
        let scales = [rows.next_multiple_of(scale_block), scale_count];
        let parts: [(_, _, _, &[usize], _); 5] = [
            ("scales", &self.scales, &[DType::F32][..], &scales, &mut operands.scales),
            ("ids", &self.ids, INDICES, slots, &mut operands.ids),
            ("topk_weights", &self.topk_weights, &[DType::F32], slots, &mut operands.weights),
            ("counts", &self.counts, INDICES, &[experts], &mut operands.counts),
            ("offsets", &self.offsets, INDICES, &[1 + if by_expert { experts } else { ranks }], &mut operands.offsets),
        ];
        for (name, tensor, dtypes, shape, matrix) in parts {
            if let Some(TensorMut(tensor)) = tensor {
                let output = Argument::new(name, tensor, device, dtypes)?;
                *matrix = Some(output.shaped(shape, "what arrives")?.apart_from(outputs.iter().copied())?.dense()?);
                outputs.push(output);
            }
        }
        self.extras.apply(device, step, extent.tokens, &mut operands)?;
        // DeepEP does not clear the unused rows either.
        operands.output.clears_spare = (self.clears_spare && step.comm.sized_in_bytes == 0).into();
        Ok((operands, outputs))
    }
}

impl<'r> Arrival<'_, 'r> {
    /// The rows that the results must have.
    pub fn rows(&self) -> usize {
        self.extent.rows
    }

    /// The type of the rows.
    pub fn dtype(&self) -> DType {
        DTYPE_CODES[self.step().header.dtype as usize]
    }

    /// The scales of each row.
    pub fn scales(&self) -> usize {
        self.step().header.scales as usize
    }

    /// The size of the memory that [`receive`](Self::receive) needs.
    pub fn route_bytes(&self) -> usize {
        self.extent.route_bytes
    }

    /// The tokens that there must be room for and, after a wait of the host, each local expert's slots.
    #[doc(hidden)]
    pub fn tokens_and_counts(&self) -> (usize, &[u32]) {
        (self.extent.tokens, &self.counts)
    }

    fn step(&self) -> &Step {
        &self.sent.pending.step
    }

    /// Writes the results. `route_memory` is bytes whose contents do not matter, and holds the rest of the route.
    pub fn receive(self, device: &Device, out: Received<'_>, route_memory: TensorMut<'r>) -> Result<ExchangeRoute<'r>> {
        Ok(self.receive_with(device, out, route_memory, false)?.0)
    }

    /// The same but, where the exchange can run beside a GEMM, without the rows and their scales. That needs a row for
    /// each token, and ids and weights exactly if the route is new.
    ///
    /// # Safety
    /// The results stay valid until any late rows have been pulled.
    #[doc(hidden)]
    pub unsafe fn receive_ahead(
        self,
        (group, device): (&ExpertGroup, &Device),
        out: Received<'_>,
        route_memory: TensorMut<'r>,
    ) -> Result<(ExchangeRoute<'r>, Option<LateRows>)> {
        let Step { header, tables, .. } = *self.step();
        let has_slots = [out.ids.is_some(), out.topk_weights.is_some()];
        let is_plain = tables.alignment == 0
            && (has_slots == [true; 2] && self.step().starts_route()
                || has_slots == [false; 2] && self.sent.route.is_some());
        let defers = is_plain
            && device.capabilities().has_tma
            && self.extent.allows_overlap(group, header.top_k as usize, 2 * header.width as usize);
        self.receive_with(device, out, route_memory, defers).map(|(route, rows)| (route, defers.then_some(rows)))
    }

    fn receive_with(
        mut self,
        device: &Device,
        out: Received<'_>,
        route_memory: TensorMut<'r>,
        defers: bool,
    ) -> Result<(ExchangeRoute<'r>, LateRows)> {
        let (group, route_bytes, pending) =
            (self.sent.pending.group.clone(), self.route_bytes(), &mut self.sent.pending);
        group.with_call(device, |call| {
            let (mut operands, outputs) = out.check(device, &pending.step, self.extent)?;
            operands.output.defers_rows = defers.into();
            let top_k = pending.step.header.top_k as usize;
            if self.sent.route.is_none() {
                let memory = Argument::new("route_memory", &route_memory.0, device, &[DType::U8])?
                    .apart_from(outputs)?
                    .scratch(route_bytes)?;
                pending.step.tables =
                    pending.step.tables.for_receiving(&mut Scratch::at(memory), self.extent.tokens, top_k);
            }
            // SAFETY: `begin_receive` has run, and the outputs were checked against views.
            unsafe { call.finish_receive(pending, &operands) }?;
            let Step { header, tables, most_tokens, likely_tokens, .. } = *pending.outer();
            let internode = pending.internode.as_ref().and_then(|internode| internode.route(&pending.step));
            let (group, rows, memory) = (group.id, self.extent.rows, PhantomData);
            let route = ExchangeRoute { group, header, tables, rows, most_tokens, likely_tokens, internode, memory };
            Ok((route, LateRows { step: pending.step, operands }))
        })
    }
}
