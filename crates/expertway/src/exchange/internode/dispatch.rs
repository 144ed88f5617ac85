//! The send phase of a dispatch across nodes.

use std::sync::Arc;

use super::exchange::{InternodeExchange, InternodeRoute, SendBuffers, lengths, total};
use super::kernels::NetworkKernel;
use super::layout::{EXACT, Granularity, SUMMARY_SIZES, padded_sizes, payload_at, payload_pitch};
use super::network::Network;
use super::plan::relayed_span;
use crate::base::{Matrix, Result, Scratch};
use crate::exchange::intranode::Node;
use crate::exchange::layout::{Metadata, Operands, Step, Tables, TokenLayout};
use crate::exchange::transport::Chunk;
use crate::exchange::waiter::call_out;
use crate::numeric::DType;
use crate::runtime::{Device, MAX_TOP_K};

impl InternodeExchange {
    /// Sends the tokens to their relay ranks, along `route` or a new one. Returns the node's step, and this relay
    /// rank's batch.
    ///
    /// # Safety
    /// The outer step's tables and the operands are valid on the device until it has run the exchange.
    pub unsafe fn dispatch(
        node: &Node<'_>,
        network: &Arc<Network>,
        (outer, operands): (Step, &Operands),
        route: Option<&InternodeRoute>,
        exact: bool,
    ) -> Result<(Self, Step, Operands)> {
        let device = node.device;
        // Without a bound on the batches, fixed sizes need every rank's batch to be the same.
        let bound = if outer.likely_tokens < outer.most_tokens { outer.header.tokens } else { outer.most_tokens };
        let batch = route.map_or(if exact { EXACT } else { bound }, |route| route.buffers.batch);
        let mut internode = Self::new(network, outer, batch, Granularity::Node);
        let outer = internode.outer;
        internode.context.pitch = payload_pitch(&outer) as u32;
        let own_top_k = operands.destinations.map_or(outer.header.top_k, |_| node.comm.ranks.min(MAX_TOP_K as u32));
        let mut inner = internode.inner(node, route.map_or(own_top_k, |route| route.top_k), |step| {
            let (row_bytes, scales) = (outer.layout.pitch as usize, step.header.scales as usize);
            TokenLayout { row_bytes, rows: 1, slots: step.staged_slots(), scales }.layout(&step.comm)
        })?;

        let (buffers, described, mut together) = match route {
            Some(route) => {
                (inner.tables, inner.most_tokens) = (route.tables, route.most_tokens);
                internode.open(device, false)?;
                (route.buffers.clone(), Operands::default(), Vec::new())
            }
            // SAFETY: the caller's promise.
            None => unsafe { internode.describe(device, operands, &mut inner) }?,
        };
        if internode.is_exact() && route.is_none() {
            internode.transfer(network.record(device)?.as_ref(), &std::mem::take(&mut together))?;
            internode.marks.push_back((0, network.mark()?));
        }

        let (pitch, tokens) = (internode.context.pitch as usize, total(&buffers.relayed, Granularity::Node));
        let sizes = [total(&buffers.own, Granularity::Node), tokens];
        let payload = internode.allocate(device, |scratch| sizes.map(|tokens| scratch.take(tokens * pitch)))?;
        (internode.context.payload, inner.header.tokens) = (payload[0], tokens as u32);
        // SAFETY: the caller's promise.
        unsafe { internode.run(NetworkKernel::Pack, device, &outer, operands) }?;
        let packed = network.record(device)?;
        for stage in internode.stages(&buffers, Granularity::Node) {
            together.extend(internode.chunks(&stage, payload, (pitch, Some(Granularity::Node)), true));
            internode.transfer(packed.as_ref(), &std::mem::take(&mut together))?;
            internode.marks.push_back((relayed_span(&stage).start, network.mark()?));
        }
        // With exact sizes the node does not wait for the completion, and its results are verified afterwards.
        internode.complete(device, if internode.is_exact() { usize::MAX } else { 0 })?;
        internode.buffers = Some(buffers);
        let Operands { rows, scales, weights, .. } = payload_at(payload[1], &outer, tokens);
        Ok((internode, inner, Operands { rows, scales, weights, ..described }))
    }

    /// Lays out a new route's send buffers, and gives `inner` its tables. Returns the buffers' sizes, the operands that
    /// will route this relay rank's batch, and the transfers of summaries and metadata.
    ///
    /// # Safety
    /// As for [`Self::dispatch`].
    unsafe fn describe(
        &mut self,
        device: &Device,
        operands: &Operands,
        inner: &mut Step,
    ) -> Result<(Arc<SendBuffers>, Operands, Vec<Chunk>)> {
        let (outer, plan, by_ids) = (self.outer, self.network.plan.clone(), operands.destinations.is_none());
        let (nodes, sources, widest) = (plan.nodes.len(), plan.sources.len(), plan.widest());
        let columns = (if by_ids { outer.header.top_k } else { outer.header.carried }) as usize;
        let summary_words = SUMMARY_SIZES + widest * ((outer.comm.experts as usize).div_ceil(plan.ranks()) + 1);
        let metadata_bytes = size_of::<Metadata>() + 4 * columns + if by_ids { 0 } else { widest.next_multiple_of(4) };
        let capacity = (if self.is_exact() { outer.header.tokens } else { outer.header.batch }) as usize;
        let sizes = [4 * summary_words, capacity * metadata_bytes];
        let [summaries, metadata] = self.allocate(device, |scratch| sizes.map(|bytes| scratch.take(nodes * bytes)))?;
        (self.context.summaries, self.context.summary_words) = (summaries, summary_words as u32);
        (self.context.metadata, self.context.metadata_bytes, self.context.metadata_capacity) =
            (metadata, metadata_bytes as u32, capacity as u32);
        // SAFETY: the caller's promise.
        unsafe { self.run(NetworkKernel::DispatchLayout, device, &outer, operands) }?;
        self.open(device, self.is_exact())?;

        let sizes_of = |peer: usize, sends: bool| {
            let fixed =
                || padded_sizes(&outer.header, plan.nodes[plan.node_of(if sends { peer } else { plan.rank })].len());
            if self.is_exact() { self.network.handshake(peer, sends).sizes } else { fixed() }
        };
        let own: Vec<_> = (0..nodes).map(|node| sizes_of(plan.relay(node), true)).collect();
        let relayed: Vec<_> = plan.sources.iter().map(|&source| sizes_of(source, false)).collect();
        let (tokens, comm) = (total(&relayed, Granularity::Node), inner.comm);
        let lay_out = |scratch: &mut Scratch| {
            let own = Tables::for_sending(scratch, &comm, tokens * inner.header.top_k as usize, 0)
                .for_relaying(scratch, &comm, tokens);
            let Tables { alignment, rounding, expert_rows, .. } = outer.tables;
            Tables { alignment, rounding, expert_rows, ..own }
        };
        let (address, _memory) = call_out(|| device.allocate(Scratch::measure(lay_out), true))?;
        inner.tables = lay_out(&mut Scratch::at(address));
        inner.most_tokens = if self.is_exact() { u32::MAX } else { plan.most_sources as u32 * outer.header.batch };

        let (experts, ranks) = (comm.experts as usize, comm.ranks as usize);
        let (their_summaries, their_metadata, batch) = self.allocate(device, |scratch| {
            let totals = scratch.matrix(DType::I32, sources + 1, experts + ranks);
            let all = Matrix { address: totals.at::<u8>(sources, 0).addr(), rows: 1, cols: experts, ..totals };
            let batch = Operands {
                ids: (columns > 0).then(|| scratch.matrix(DType::I32, tokens, columns)),
                destinations: (!by_ids).then(|| scratch.matrix(DType::U8, tokens, ranks)),
                counts: (!by_ids).then_some(all),
                relay_counts: Some(totals),
                ..Operands::default()
            };
            (scratch.take(sources * 4 * summary_words), scratch.take(tokens * metadata_bytes), batch)
        })?;
        let one_each = plan.send_buffers(&vec![1; nodes], &vec![1; sources]);
        let mut described = self.chunks(&one_each, [summaries, their_summaries], (4 * summary_words, None), true);
        let mut buffers = plan.send_buffers(&lengths(&own, Granularity::Node), &lengths(&relayed, Granularity::Node));
        for segment in &mut buffers {
            segment.own = segment.own.map(|_| plan.node_of(segment.peer) * capacity);
        }
        described.extend(self.chunks(
            &buffers,
            [metadata, their_metadata],
            (metadata_bytes, Some(Granularity::Node)),
            true,
        ));
        (self.context.summaries, self.context.metadata) = (their_summaries, their_metadata);
        Ok((Arc::new(SendBuffers { own, relayed, batch: outer.header.batch, _memory }), batch, described))
    }
}
