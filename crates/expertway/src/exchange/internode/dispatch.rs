//! The sending half of a dispatch across nodes.

use std::sync::Arc;

use expertway_jit::Transfer;

use super::{
    exchange::{Crossing, FarRoute, Streams, lengths, total, transfers},
    kernels::NetworkKernel,
    layout::{EXACT, Grain, HEAD_SIZES, cargo_at, cargo_pitch, padded_sizes},
    network::Lane,
    plan::{Hop, hosted_span},
};
use crate::{
    base::{error::Result, matrix::Matrix, scratch::Scratch},
    exchange::{
        intranode::Node,
        layout::{Load, Note, Operands, Step, Tables},
        waiter::call_out,
    },
    numeric::dtype::DType,
    runtime::{argument::MAX_TOP_K, device::Device},
};

impl Crossing {
    /// Sends the tokens to their hosts, along `route` or a new one. Returns the node's step, and this host's batch.
    ///
    /// # Safety
    /// The outer step's tables and the operands are valid on the device until it has run the exchange.
    pub unsafe fn dispatch(
        node: &Node<'_>,
        lane: &Arc<Lane>,
        (outer, operands): (Step, &Operands),
        route: Option<&FarRoute>,
        exact: bool,
    ) -> Result<(Self, Step, Operands)> {
        let device = node.device;
        // Where nothing bounds the batches, only equal ones can have fixed sizes.
        let bound = if outer.likely_tokens < outer.most_tokens { outer.header.tokens } else { outer.most_tokens };
        let batch = route.map_or(if exact { EXACT } else { bound }, |route| route.streams.batch);
        let mut crossing = Self::new(lane, outer, batch, Grain::Node);
        let outer = crossing.outer;
        crossing.relay.pitch = cargo_pitch(&outer) as u32;
        let own_top_k = operands.destinations.map_or(outer.header.top_k, |_| node.team.ranks.min(MAX_TOP_K as u32));
        let mut inner = crossing.inner(node, route.map_or(own_top_k, |route| route.top_k), |step| {
            let (row_bytes, scales) = (outer.parts.pitch as usize, step.header.scales as usize);
            Load { row_bytes, rows: 1, slots: step.staged_slots(), scales }.parts(&step.team)
        })?;

        let (streams, described, mut together) = match route {
            Some(route) => {
                (inner.tables, inner.most_tokens) = (route.tables, route.most_tokens);
                crossing.open(device, false)?;
                (route.streams.clone(), Operands::none(), Vec::new())
            }
            // SAFETY: the caller's promise.
            None => unsafe { crossing.describe(device, operands, &mut inner) }?,
        };
        if crossing.is_exact() && route.is_none() {
            crossing.transfer(lane.note(device)?.as_ref(), &std::mem::take(&mut together))?;
            crossing.marks.push_back((0, lane.mark()?));
        }

        let (pitch, tokens) = (crossing.relay.pitch as usize, total(&streams.hosted, Grain::Node));
        let sizes = [total(&streams.own, Grain::Node), tokens];
        let cargo = crossing.allocate(device, |scratch| sizes.map(|tokens| scratch.take(tokens * pitch)))?;
        (crossing.relay.cargo, inner.header.tokens) = (cargo[0], tokens as u32);
        // SAFETY: the caller's promise.
        unsafe { crossing.run(NetworkKernel::Pack, device, &outer, operands) }?;
        let packed = lane.note(device)?;
        for stage in crossing.stages(&streams, Grain::Node) {
            together.extend(transfers(&stage, cargo, pitch, true));
            crossing.transfer(packed.as_ref(), &std::mem::take(&mut together))?;
            crossing.marks.push_back((hosted_span(&stage).start, lane.mark()?));
        }
        // With exact sizes the node works ahead of the seal, and its results are verified afterwards.
        crossing.seal(device, if crossing.is_exact() { usize::MAX } else { 0 })?;
        crossing.streams = Some(streams);
        let Operands { rows, scales, weights, .. } = cargo_at(cargo[1], &outer, tokens);
        Ok((crossing, inner, Operands { rows, scales, weights, ..described }))
    }

    /// Works out a new route's streams, and gives `inner` its tables. Returns those streams, the operands that will
    /// route this host's batch, and the transfers of heads and notes.
    ///
    /// # Safety
    /// As for [`Self::dispatch`].
    unsafe fn describe(
        &mut self,
        device: &Device,
        operands: &Operands,
        inner: &mut Step,
    ) -> Result<(Arc<Streams>, Operands, Vec<Transfer>)> {
        let (outer, plan, by_ids) = (self.outer, self.lane.plan.clone(), operands.destinations.is_none());
        let (nodes, guests, widest) = (plan.nodes.len(), plan.guests.len(), plan.widest());
        let columns = (if by_ids { outer.header.top_k } else { outer.header.carried }) as usize;
        let head_words = HEAD_SIZES + widest * ((outer.team.experts as usize).div_ceil(plan.ranks()) + 1);
        let note_bytes = size_of::<Note>() + 4 * columns + if by_ids { 0 } else { widest.next_multiple_of(4) };
        let room = (if self.is_exact() { outer.header.tokens } else { outer.header.batch }) as usize;
        let sizes = [4 * head_words, room * note_bytes];
        let [heads, notes] = self.allocate(device, |scratch| sizes.map(|bytes| scratch.take(nodes * bytes)))?;
        (self.relay.heads, self.relay.head_words) = (heads, head_words as u32);
        (self.relay.notes, self.relay.note_bytes, self.relay.stream_notes) = (notes, note_bytes as u32, room as u32);
        // SAFETY: the caller's promise.
        unsafe { self.run(NetworkKernel::Survey, device, &outer, operands) }?;
        self.open(device, self.is_exact())?;

        let sizes_of = |peer: usize, sends: bool| {
            let fixed =
                || padded_sizes(&outer.header, plan.nodes[plan.node_of(if sends { peer } else { plan.rank })].len());
            if self.is_exact() { self.lane.greeting(peer, sends).sizes } else { fixed() }
        };
        let own: Vec<_> = (0..nodes).map(|node| sizes_of(plan.host(node), true)).collect();
        let hosted: Vec<_> = plan.guests.iter().map(|&guest| sizes_of(guest, false)).collect();
        let (tokens, team) = (total(&hosted, Grain::Node), inner.team);
        let lay_out = |scratch: &mut Scratch| {
            let own = Tables::for_sending(scratch, &team, tokens * inner.header.top_k as usize, 0)
                .for_hosting(scratch, &team, tokens);
            let Tables { alignment, rounding, expert_rows, .. } = outer.tables;
            Tables { alignment, rounding, expert_rows, ..own }
        };
        let (address, _memory) = call_out(|| device.allocate(Scratch::measure(lay_out), true))?;
        inner.tables = lay_out(&mut Scratch::at(address));
        inner.most_tokens = if self.is_exact() { u32::MAX } else { plan.most_guests as u32 * outer.header.batch };

        let (experts, ranks) = (team.experts as usize, team.ranks as usize);
        let (their_heads, their_notes, batch) = self.allocate(device, |scratch| {
            let totals = scratch.matrix(DType::I32, guests + 1, experts + ranks);
            let all = Matrix { address: totals.at::<u8>(guests, 0).addr(), rows: 1, cols: experts, ..totals };
            let batch = Operands {
                ids: (columns > 0).then(|| scratch.matrix(DType::I32, tokens, columns)),
                destinations: (!by_ids).then(|| scratch.matrix(DType::U8, tokens, ranks)),
                counts: (!by_ids).then_some(all),
                guest_counts: Some(totals),
                ..Operands::none()
            };
            (scratch.take(guests * 4 * head_words), scratch.take(tokens * note_bytes), batch)
        })?;
        let mut described =
            transfers(&plan.streams(&vec![1; nodes], &vec![1; guests]), [heads, their_heads], 4 * head_words, true);
        let streams = plan.streams(&lengths(&own, Grain::Node), &lengths(&hosted, Grain::Node));
        let spaced = |hop: &Hop| Hop { own: hop.own.map(|_| plan.node_of(hop.peer) * room), ..*hop };
        described.extend(transfers(
            &streams.iter().map(spaced).collect::<Vec<_>>(),
            [notes, their_notes],
            note_bytes,
            true,
        ));
        (self.relay.heads, self.relay.notes) = (their_heads, their_notes);
        Ok((Arc::new(Streams { own, hosted, batch: outer.header.batch, _memory }), batch, described))
    }
}
