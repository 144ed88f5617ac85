//! The send phase of a combine across nodes, which includes the node's whole exchange.

use std::sync::Arc;

use super::exchange::{InternodeExchange, InternodeRoute, SendBuffers, lengths, total};
use super::kernels::NetworkKernel;
use super::layout::{EXACT, Granularity, field_at};
use super::network::Network;
use super::plan::relayed_span;
use crate::base::{Matrix, Result};
use crate::exchange::intranode::Node;
use crate::exchange::layout::{Operands, OutputOptions, Step, TokenLayout};
use crate::numeric::DType;
use crate::runtime::Device;

/// Where padding is not sent, terms cross the network unless the room for them is more than this, at either end.
const MOST_TERM_BYTES: usize = 1 << 30;

/// Whether the relay ranks should add their nodes' terms in FP32, in place of sending them. All ranks decide alike.
fn relays_add(network: &Network, outer: &Step, batch: u32, granularity: Granularity) -> bool {
    let (top_k, plan) = (outer.header.top_k as usize, &network.plan);
    let terms = if granularity == Granularity::Slot { top_k } else { top_k.min(plan.widest()) };
    // A rank of the smallest node relays the most send buffers.
    let narrowest = plan.nodes.iter().map(Vec::len).min().unwrap_or(1);
    let buffers: usize = plan.nodes.iter().map(|node| node.len().div_ceil(narrowest)).sum();
    let room = buffers * batch as usize * terms * outer.layout.pitch as usize;
    // One sum in FP32 takes the room of two terms.
    batch != EXACT && terms > 2 && (network.sends_padding() || room > MOST_TERM_BYTES)
}

impl InternodeExchange {
    /// Gathers the node's partial sums at their relay ranks, and sends them to their source ranks. `summed` holds the
    /// operands of the final sum. With `by_node`, that adds each node's terms first, in FP32.
    ///
    /// # Safety
    /// The route's tables and the operands are valid on the device until it has run the exchange.
    pub unsafe fn combine(
        node: &Node<'_>,
        network: &Arc<Network>,
        (outer, sent, summed): (Step, &Operands, &Operands),
        route: &InternodeRoute,
        (terms, by_node): (Granularity, bool),
    ) -> Result<Self> {
        let (device, buffers, carried) = (node.device, &route.buffers, outer.header.carried as usize);
        let float_sums = by_node && relays_add(network, &outer, buffers.batch, terms);
        let granularity = if float_sums { Granularity::Node } else { terms };
        let sends_terms = float_sums && (summed.ids.is_some() || summed.weights.is_some());
        let mut internode = Self::new(network, outer, buffers.batch, granularity);
        (internode.context.float_sums, internode.outer.header.weighted) = (float_sums.into(), sends_terms.into());
        internode.sum = if by_node { NetworkKernel::SumNodes } else { NetworkKernel::Sum };
        let mut inner = internode.inner(node, route.top_k, |step| {
            let partials = if terms == Granularity::Slot { route.top_k } else { route.top_k.min(step.comm.ranks) };
            TokenLayout::of_combine(outer.layout.pitch as usize, partials as usize).layout(&step.comm)
        })?;
        (inner.tables, inner.most_tokens) = (route.tables, route.most_tokens);
        inner.header.tokens = total(&buffers.relayed, Granularity::Node) as u32;

        let dtype = if float_sums { DType::F32 } else { sent.rows.dtype };
        let row_bytes = sent.rows.cols * dtype.bytes();
        let pitch = row_bytes + (4 * carried).next_multiple_of(16);
        let [own, relayed] = [&buffers.own, &buffers.relayed].map(|sizes| total(sizes, granularity));
        // The sum reads the first row even for a slot that has no partial sum.
        let partials = internode
            .allocate(device, |scratch| [own.max(1), relayed].map(|partials| scratch.take(partials * pitch)))?;
        (internode.context.payload, internode.context.pitch) = (partials[0], pitch as u32);
        let part = |offset: usize, dtype, cols| field_at(partials[1] as usize + offset, pitch, dtype, [relayed, cols]);
        let mut gathered = Operands {
            carried: (carried > 0).then(|| part(row_bytes, DType::F32, carried)),
            by_rank: summed.by_rank || granularity == Granularity::Rank,
            output: OutputOptions { forwards: granularity as u32, ..summed.output },
            ..Operands::new(part(0, dtype, sent.rows.cols))
        };

        internode.open(device, false)?;
        if sends_terms {
            // SAFETY: the caller's promise.
            [gathered.ids, gathered.weights] = unsafe { internode.send_terms(device, buffers, summed) }?.map(Some);
        }
        // Transfers overlap the rounds only where the host knows which partial sums a round finishes, which is by node
        // with exact sizes. A graph cannot overlap them, since it may run its branches in any order.
        let (overlaps, mut rounds) =
            (internode.is_exact() && granularity == Granularity::Node && !node.captured, Vec::new());
        let mut record_round = |tokens: usize| {
            if overlaps {
                rounds.push((tokens, network.record(device)?));
            }
            Ok(())
        };
        // SAFETY: the caller's promise, and the partial sums are scratch.
        unsafe { node.run_rounds(inner, 0, sent, &gathered, &mut record_round) }?;
        // Transfers are queued after all rounds. Two CUDA streams may share a queue of the driver, and ranks that
        // interleaved rounds and transfers differently would then deadlock.
        let all_rounds = network.record(device)?;
        for stage in internode.stages(buffers, granularity) {
            let needed = rounds.iter().find(|&&(tokens, _)| tokens >= relayed_span(&stage).end);
            internode.transfer(
                needed.map_or(&all_rounds, |(_, after)| after).as_ref(),
                &internode.chunks(&stage, partials, (pitch, Some(granularity)), false),
            )?;
        }
        internode.complete(device, 0)?;
        Ok(internode)
    }

    /// Sends the ids and weights of `summed` to the relay ranks, and returns those of this relay rank's batch.
    ///
    /// # Safety
    /// As for [`Self::combine`].
    unsafe fn send_terms(&mut self, device: &Device, buffers: &SendBuffers, summed: &Operands) -> Result<[Matrix; 2]> {
        let (top_k, sizes) = (self.outer.header.top_k as usize, [&buffers.own, &buffers.relayed]);
        let (record_bytes, [own, relayed]) = (4 * top_k, sizes.map(|sizes| total(sizes, Granularity::Node)));
        let (packed, arrived) = self.allocate(device, |scratch| {
            (
                scratch.take(2 * own * record_bytes),
                [DType::I32, DType::F32].map(|dtype| scratch.matrix(dtype, relayed, top_k)),
            )
        })?;
        self.context.terms = packed;
        // SAFETY: the caller's promise.
        unsafe { self.run(NetworkKernel::PackTerms, device, &self.outer, summed) }?;
        let [own_lengths, relayed_lengths] = sizes.map(|sizes| lengths(sizes, Granularity::Node));
        let segments = self.network.plan.send_buffers(&own_lengths, &relayed_lengths);
        let chunks = [0, 1].map(|part| {
            let ends = [packed + (part * own * record_bytes) as u64, arrived[part].address as u64];
            self.chunks(&segments, ends, (record_bytes, None), true)
        });
        self.transfer(self.network.record(device)?.as_ref(), &chunks.concat())?;
        self.network.join(device, &self.network.mark()?).map(|()| arrived)
    }
}
