//! The send phase of a combine across nodes, which includes the node's whole exchange.

use std::sync::Arc;

use super::exchange::{InternodeExchange, InternodeRoute, total, transfers};
use super::layout::{Granularity, field_at};
use super::network::Network;
use super::plan::relayed_span;
use crate::base::Result;
use crate::exchange::intranode::Node;
use crate::exchange::layout::{Operands, OutputOptions, Step, TokenLayout};
use crate::numeric::DType;

impl InternodeExchange {
    /// Gathers the node's partial sums at their relay ranks, and sends them to their source ranks. `summed` holds the
    /// operands of the final sum.
    ///
    /// # Safety
    /// The route's tables and `sent` are valid on the device until it has run the exchange.
    pub unsafe fn combine(
        node: &Node<'_>,
        network: &Arc<Network>,
        (outer, sent, summed): (Step, &Operands, &Operands),
        route: &InternodeRoute,
        granularity: Granularity,
    ) -> Result<Self> {
        let (device, buffers, carried) = (node.device, &route.buffers, outer.header.carried as usize);
        let mut internode = Self::new(network, outer, buffers.batch, granularity);
        let mut inner = internode.inner(node, route.top_k, |step| {
            let partials =
                if granularity == Granularity::Slot { route.top_k } else { route.top_k.min(step.comm.ranks) };
            TokenLayout::of_combine(outer.layout.pitch as usize, partials as usize).layout(&step.comm)
        })?;
        (inner.tables, inner.most_tokens) = (route.tables, route.most_tokens);
        inner.header.tokens = total(&buffers.relayed, Granularity::Node) as u32;

        let pitch = sent.row_bytes() + (4 * carried).next_multiple_of(16);
        let [own, relayed] = [&buffers.own, &buffers.relayed].map(|sizes| total(sizes, granularity));
        // The sum reads the first row even for a slot that has no partial sum.
        let partials = internode
            .allocate(device, |scratch| [own.max(1), relayed].map(|partials| scratch.take(partials * pitch)))?;
        (internode.context.payload, internode.context.pitch) = (partials[0], pitch as u32);
        let part = |offset: usize, dtype, cols| field_at(partials[1] as usize + offset, pitch, dtype, [relayed, cols]);
        let gathered = Operands {
            carried: (carried > 0).then(|| part(sent.row_bytes(), DType::F32, carried)),
            by_rank: summed.by_rank || granularity == Granularity::Rank,
            output: OutputOptions { forwards: granularity as u32, ..summed.output },
            ..Operands::new(part(0, sent.rows.dtype, sent.rows.cols))
        };

        internode.open(device, false)?;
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
                &transfers(&stage, partials, pitch, false),
            )?;
        }
        internode.complete(device, 0)?;
        Ok(internode)
    }
}
