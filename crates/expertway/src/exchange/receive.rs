//! The second half of a dispatch: learning its size, and pulling its rows.

use std::marker::PhantomData;

use super::{
    config::Sizes,
    deep_ep::ReceivedExtras,
    group::{
        ExpertGroup,
        call::{Flight, Turn},
    },
    layout::{Load, Operands, Step, Tables, Team, movable_rows},
    route::ExchangeRoute,
};
use crate::{
    base::{
        error::{Result, require},
        scratch::Scratch,
        tensor::{Memory, Tensor, TensorMut},
    },
    numeric::dtype::{DTYPE_CODES, DType},
    runtime::{
        argument::{Argument, INDICES},
        device::Device,
    },
};

/// With [`Sizes::Auto`], the host does not wait where a row for every slot of every rank would take no more than this.
const SMALL_BYTES: usize = 256 << 20;

/// A [`Dispatch`](super::Dispatch) that has been sent. Dropping it ends the group.
#[derive(Debug)]
#[must_use = "every rank waits until this one has received the exchange"]
pub struct SentDispatch<'a, 'r> {
    flight: Flight,
    route: Option<ExchangeRoute<'r>>,
    exact: bool,
    inputs: PhantomData<&'a [u8]>,
}

impl<'a, 'r> SentDispatch<'a, 'r> {
    pub(crate) fn new(flight: Flight, route: Option<ExchangeRoute<'r>>, exact: bool) -> Self {
        Self { flight, route, exact, inputs: PhantomData }
    }

    /// Waits, on the device, until every rank has sent. For exact sizes the host waits too.
    pub fn arrive(mut self, device: &Device) -> Result<Arrival<'a, 'r>> {
        let (group, mut counts) = (self.flight.group.clone(), Vec::new());
        let extent = group.take_turn(device, |turn| {
            turn.approach(&mut self.flight)?;
            if let Some(route) = &self.route {
                return Ok(Extent { rows: route.rows, ..Extent::default() });
            }
            let (outer, step) = (*self.flight.outer(), &mut self.flight.step);
            let mut extent = Extent::worst_of(&outer);
            if self.exact {
                let totals = turn.totals()?;
                counts = turn.counts(step);
                if step.most_tokens == u32::MAX {
                    step.most_tokens = totals.most_tokens;
                }
                let [tokens, rows, slots] = [totals.tokens, totals.rows, totals.slots].map(|count| count as usize);
                let batch = step.most_tokens as usize;
                extent = Extent { batch, tokens, rows, most_slots: slots, likely_slots: slots, route_bytes: 0 };
            }
            if step.room_rows != u32::MAX {
                (extent.tokens, extent.rows) = (step.room_tokens as usize, step.room_rows as usize);
            }
            Ok(Extent { route_bytes: route_bytes(extent.tokens, step.header.top_k as usize), ..extent })
        })?;
        Ok(Arrival { sent: self, extent, counts })
    }
}

/// Whether the host waits to learn the sizes of a new route.
pub(crate) fn has_exact_sizes(turn: &Turn<'_>, step: &Step) -> bool {
    if step.room_rows != u32::MAX {
        // Streams of a fixed size need a bound on every batch.
        return step.team.has_guests() && step.likely_tokens < step.most_tokens && !turn.captured;
    }
    match turn.group.config.sizes {
        Sizes::Auto if turn.device.memory() == Memory::Host => true,
        Sizes::Auto => !turn.captured && Extent::worst_of(step).most_slots * step.parts.pitch as usize > SMALL_BYTES,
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
    /// Of the slots that name this rank's experts: a bound, and their number if every rank gets as many.
    pub most_slots: usize,
    pub likely_slots: usize,
    pub route_bytes: usize,
}

impl Extent {
    fn worst(team: &Team, batch: usize, top_k: usize, alignment: usize) -> Self {
        let tokens = team.ranks as usize * batch;
        let (most_slots, experts) = (tokens * top_k, team.local_experts as usize);
        let rows = match alignment {
            0 => tokens,
            _ => (most_slots + experts * (alignment - 1)) / alignment * alignment,
        };
        Self { batch, tokens, rows, most_slots, likely_slots: batch * top_k, route_bytes: route_bytes(tokens, top_k) }
    }

    fn worst_of(step: &Step) -> Self {
        Self::worst(&step.team, step.most_tokens as usize, step.header.top_k as usize, step.tables.alignment as usize)
    }

    /// With worst-case sizes, and a row for each token.
    pub fn worst_by_token(group: &ExpertGroup, top_k: usize) -> Self {
        Self::worst(&group.0.world, group.0.config.max_tokens, top_k, 0)
    }

    /// Whether a combine can be direct: one round, within a node, with a place for each slot. With fewer ranks than
    /// slots, a row for each would be much more to send than a sum for each rank. A rank that may be masked must not
    /// keep its peers' buffers for as long as its experts take.
    pub fn allows_direct(&self, group: &ExpertGroup, top_k: usize, row_bytes: usize) -> bool {
        let team = &group.0.world;
        let parts = Load { row_bytes, rows: top_k, slots: 0, scales: 0 }.parts(team);
        let is_plain = group.0.lane.is_none() && team.masks == 0 && team.any_shape == 0;
        is_plain && top_k <= team.ranks as usize && parts.is_ok_and(|parts| self.batch <= parts.capacity as usize)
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
    x: Tensor<'o>,
    scales: Option<Tensor<'o>>,
    ids: Option<Tensor<'o>>,
    topk_weights: Option<Tensor<'o>>,
    counts: Option<Tensor<'o>>,
    offsets: Option<Tensor<'o>>,
    extras: ReceivedExtras<'o>,
    clears_spare: bool,
}

impl<'o> Received<'o> {
    /// `x` is `[rows, H]`. With worst-case sizes, rows past those in use become zeros.
    pub fn new(x: TensorMut<'o>) -> Self {
        let (extras, clears_spare) = (ReceivedExtras::default(), true);
        Self { x: x.0, scales: None, ids: None, topk_weights: None, counts: None, offsets: None, extras, clears_spare }
    }

    /// For a caller that never reads the rows past those in use.
    pub(crate) fn leaving_spare(self) -> Self {
        Self { clears_spare: false, ..self }
    }

    /// `f32`, `[rows, scales]`. Required if there are any.
    #[must_use]
    pub fn scales(self, scales: impl Into<Option<TensorMut<'o>>>) -> Self {
        Self { scales: scales.into().map(|view| view.0), ..self }
    }

    /// `[rows, k]`: each slot's place among this rank's experts, or -1. Not for rows sorted by expert.
    #[must_use]
    pub fn ids(self, ids: impl Into<Option<TensorMut<'o>>>) -> Self {
        Self { ids: ids.into().map(|view| view.0), ..self }
    }

    /// `f32`, `[rows, k]` with 0 where the id is -1; or `[rows]` for rows sorted by expert, with 0 in the padding.
    #[must_use]
    pub fn topk_weights(self, topk_weights: impl Into<Option<TensorMut<'o>>>) -> Self {
        Self { topk_weights: topk_weights.into().map(|view| view.0), ..self }
    }

    /// Integers, `[local experts]`: the slots that name each.
    #[must_use]
    pub fn counts(self, counts: impl Into<Option<TensorMut<'o>>>) -> Self {
        Self { counts: counts.into().map(|view| view.0), ..self }
    }

    /// Integers: the first row of each source rank, or of each local expert for rows sorted by expert, and then the
    /// number of rows in use.
    #[must_use]
    pub fn offsets(self, offsets: impl Into<Option<TensorMut<'o>>>) -> Self {
        Self { offsets: offsets.into().map(|view| view.0), ..self }
    }

    #[doc(hidden)]
    #[must_use]
    pub fn extras(self, extras: ReceivedExtras<'o>) -> Self {
        Self { extras, ..self }
    }

    fn check(&self, device: &Device, step: &Step, extent: Extent) -> Result<(Operands, Vec<Argument<'_>>)> {
        let (header, by_expert, rows) = (&step.header, step.tables.alignment != 0, extent.rows);
        let [width, experts, ranks, scale_count, scale_block] =
            [header.width, step.team.local_experts, step.team.sources, header.scales, self.extras.scale_block.max(1)]
                .map(|n| n as usize);
        let x = Argument::new("out", &self.x, device, &[DTYPE_CODES[header.dtype as usize]])?
            .shaped(&[rows, width], "[rows that arrive, hidden]")?;
        x.dense()?;
        let (mut operands, mut outputs) = (Operands::new(movable_rows("out", x, device)?), vec![x]);
        require!(
            self.scales.is_some() == (scale_count > 0),
            "each row has {scale_count} scales, but `scales` must be given exactly when there are some"
        );
        require!(self.ids.is_none() || !by_expert, "`ids` is given, but rows sorted by expert have none; leave it out");
        require!(self.topk_weights.is_none() || header.weighted != 0, "`topk_weights` is given, but none were sent");

        let slots: &[usize] = if by_expert { &[rows] } else { &[rows, header.shown_slots()] };
        let scales = [rows.next_multiple_of(scale_block), scale_count];
        let parts: [(_, _, _, &[usize], _); 5] = [
            ("scales", &self.scales, &[DType::F32][..], &scales, &mut operands.scales),
            ("ids", &self.ids, INDICES, slots, &mut operands.ids),
            ("topk_weights", &self.topk_weights, &[DType::F32], slots, &mut operands.weights),
            ("counts", &self.counts, INDICES, &[experts], &mut operands.counts),
            ("offsets", &self.offsets, INDICES, &[1 + if by_expert { experts } else { ranks }], &mut operands.offsets),
        ];
        for (name, tensor, dtypes, shape, matrix) in parts {
            if let Some(output) = Argument::optional(name, tensor, device, dtypes)? {
                *matrix = Some(output.shaped(shape, "what arrives")?.apart_from(outputs.iter().copied())?.dense()?);
                outputs.push(output);
            }
        }
        self.extras.apply(device, step, extent.tokens, &mut operands)?;
        // DeepEP leaves them too.
        operands.style.clears_spare = (self.clears_spare && step.team.any_shape == 0).into();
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
        &self.sent.flight.step
    }

    /// Writes the results. `route_memory` is bytes whose contents do not matter, and holds the rest of the route.
    pub fn receive(
        mut self,
        device: &Device,
        out: Received<'_>,
        route_memory: TensorMut<'r>,
    ) -> Result<ExchangeRoute<'r>> {
        let (group, route_bytes, flight) = (self.sent.flight.group.clone(), self.route_bytes(), &mut self.sent.flight);
        group.take_turn(device, |turn| {
            let (operands, outputs) = out.check(device, &flight.step, self.extent)?;
            let top_k = flight.step.header.top_k as usize;
            if self.sent.route.is_none() {
                let memory = Argument::new("route_memory", &route_memory.0, device, &[DType::U8])?
                    .apart_from(outputs)?
                    .scratch(route_bytes)?;
                flight.step.tables =
                    flight.step.tables.for_receiving(&mut Scratch::at(memory), self.extent.tokens, top_k);
            }
            // SAFETY: the flight has been approached, and the outputs were checked against views.
            unsafe { turn.land(flight, &operands) }?;
            let outer = flight.outer();
            Ok(ExchangeRoute {
                group: group.id,
                maker: outer.header.maker,
                tables: outer.tables,
                experts: outer.team.experts as usize,
                tokens: outer.header.tokens as usize,
                top_k: outer.header.top_k as usize,
                rows: self.extent.rows,
                most_tokens: outer.most_tokens as usize,
                likely_tokens: outer.likely_tokens,
                far: flight.crossing.as_ref().and_then(|crossing| crossing.route(&flight.step)),
                memory: PhantomData,
            })
        })
    }
}
