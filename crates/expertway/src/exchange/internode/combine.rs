//! The sending half of a combine across nodes, which includes the node's whole exchange.

use std::sync::Arc;

use super::{
    exchange::{Crossing, FarRoute, total, transfers},
    layout::{Grain, field_at},
    network::Lane,
    plan::hosted_span,
};
use crate::{
    base::error::Result,
    exchange::{
        intranode::Node,
        layout::{Load, Operands, Step, Style},
    },
    numeric::dtype::DType,
};

impl Crossing {
    /// Gathers the node's terms at their hosts, and sends them on to their sources. `summed` says how those will sum.
    ///
    /// # Safety
    /// The route's tables and `sent` are valid on the device until it has run the exchange.
    pub unsafe fn combine(
        node: &Node<'_>,
        lane: &Arc<Lane>,
        (outer, sent, summed): (Step, &Operands, &Operands),
        route: &FarRoute,
        grain: Grain,
    ) -> Result<Self> {
        let (device, streams, carried) = (node.device, &route.streams, outer.header.carried as usize);
        let mut crossing = Self::new(lane, outer, streams.batch, grain);
        let mut inner = crossing.inner(node, route.top_k, |step| {
            let terms = if grain == Grain::Slot { route.top_k } else { route.top_k.min(step.team.ranks) };
            Load { row_bytes: outer.parts.pitch as usize, rows: terms as usize, slots: 0, scales: 0 }.parts(&step.team)
        })?;
        (inner.tables, inner.most_tokens) = (route.tables, route.most_tokens);
        inner.header.tokens = total(&streams.hosted, Grain::Node) as u32;

        let pitch = sent.row_bytes() + (4 * carried).next_multiple_of(16);
        let [own, hosted] = [&streams.own, &streams.hosted].map(|sizes| total(sizes, grain));
        // A slot that has no term still reads the first.
        let terms =
            crossing.allocate(device, |scratch| [own.max(1), hosted].map(|terms| scratch.take(terms * pitch)))?;
        (crossing.relay.cargo, crossing.relay.pitch) = (terms[0], pitch as u32);
        let part = |offset: usize, dtype, cols| field_at(terms[1] as usize + offset, pitch, dtype, [hosted, cols]);
        let gathered = Operands {
            carried: (carried > 0).then(|| part(sent.row_bytes(), DType::F32, carried)),
            by_rank: summed.by_rank || grain == Grain::Rank,
            style: Style { forwards: grain as u32, ..summed.style },
            ..Operands::new(part(0, sent.rows.dtype, sent.rows.cols))
        };

        crossing.open(device, false)?;
        // Only the device knows which terms of another grain a round has finished, and a graph may run in any order.
        let (overlaps, mut rounds) = (crossing.is_exact() && grain == Grain::Node && !node.captured, Vec::new());
        let mut note_round = |tokens: usize| {
            if overlaps {
                rounds.push((tokens, lane.note(device)?));
            }
            Ok(())
        };
        // SAFETY: the caller's promise, and the terms are scratch.
        unsafe { node.run_rounds(inner, 0, sent, &gathered, &mut note_round) }?;
        // Transfers are queued after all rounds: where two streams share a queue of the driver, ranks that mixed them in
        // different orders would wait for one another.
        let all_rounds = lane.note(device)?;
        for stage in crossing.stages(streams, grain) {
            let needed = rounds.iter().find(|&&(tokens, _)| tokens >= hosted_span(&stage).end);
            crossing.transfer(
                needed.map_or(&all_rounds, |(_, noted)| noted).as_ref(),
                &transfers(&stage, terms, pitch, false),
            )?;
        }
        crossing.seal(device, 0)?;
        Ok(crossing)
    }
}
