//! The inter-node kernels, on the CPU.

use std::slice;

use super::layout::{
    EXACT, Granularity, Handshake, NetworkContext, NetworkSlot, NetworkState, NetworkStatus, SUMMARY_SIZES,
    USED_TOKENS, field_at, padded_sizes, payload_at,
};
use crate::exchange::fault::{Cause, Excess, GRANULARITY};
use crate::exchange::intranode::cpu::{entry, entry_mut, for_each_row, put_row, sum_token};
use crate::exchange::layout::{Fault, Header, Kind, Metadata, Operands, StatusBlock, Step};
use crate::numeric::DType;

pub(super) struct Job<'a> {
    step: &'a Step,
    operands: &'a Operands,
    context: &'a NetworkContext,
    locations: &'a [[u32; 3]],
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method has the contract of `new`, and does little else")]
impl<'a> Job<'a> {
    /// # Safety
    /// The step's tables, the operands and the context's memory are valid host memory, which no other thread is using.
    pub unsafe fn new(step: &'a Step, operands: &'a Operands, context: &'a NetworkContext) -> Self {
        Self { step, operands, context, locations: entry(context.locations, 0, step.comm.world_ranks as usize) }
    }

    unsafe fn status<'m>(&self) -> (&'m mut NetworkStatus, &'m mut [Handshake], &'m mut [Handshake], &'m [u32]) {
        let count = self.context.peer_count as usize;
        let (to, from) =
            entry_mut(self.context.status + size_of::<NetworkStatus>() as u64, 0, 2 * count).split_at_mut(count);
        (&mut entry_mut(self.context.status, 0, 1)[0], to, from, entry(self.context.peers, 0, count))
    }

    unsafe fn report(&self, fault: &Fault) {
        StatusBlock::report_network_fault(self.step.comm.status, fault);
    }

    unsafe fn send_sizes<'m>(&self) -> &'m mut [[u32; 3]] {
        entry_mut(self.step.tables.send_sizes, 0, self.context.nodes as usize)
    }

    unsafe fn used_sizes<'m>(&self) -> &'m mut [[u32; 3]] {
        entry_mut(self.step.tables.used_sizes, 0, 2 * self.locations.len())
    }

    unsafe fn net_slots<'m>(&self, token: usize) -> &'m mut [NetworkSlot] {
        entry_mut(self.step.tables.slots, token, self.step.header.top_k as usize)
    }

    fn node_of(&self, expert: i32) -> Option<usize> {
        self.step.comm.rank_of(expert).map(|rank| self.locations[rank][0] as usize)
    }

    /// How many ids follow a token's metadata.
    fn columns(&self) -> usize {
        let Header { top_k, carried, .. } = self.step.header;
        (if self.operands.destinations.is_some() { carried } else { top_k }) as usize
    }

    /// A token's metadata, ids and destinations.
    unsafe fn meta<'m>(&self, position: usize) -> (&'m mut Metadata, &'m mut [i32], &'m mut [u8]) {
        let (bytes, id_bytes) = (self.context.metadata_bytes as usize, 4 * self.columns());
        let [meta, ids, goes] = [0, size_of::<Metadata>(), size_of::<Metadata>() + id_bytes]
            .map(|offset| self.context.metadata + (position * bytes + offset) as u64);
        let rest = bytes - size_of::<Metadata>() - id_bytes;
        (&mut entry_mut(meta, 0, 1)[0], entry_mut(ids, 0, self.columns()), entry_mut(goes, 0, rest))
    }

    pub unsafe fn write_handshakes(&self) {
        let (step, (status, to, from, peers)) = (self.step, self.status());
        status.number = status.number.wrapping_add(1);
        let mut header = Header { number: status.number, ..step.header };
        let has_route = !step.is_barrier() && self.context.state == NetworkState::Handshake as u32;
        match (has_route, step.starts_route()) {
            (true, true) => entry_mut(step.tables.id, 0, 1)[0] = status.number,
            (true, false) => header.route = entry(step.tables.id, 0, 1)[0],
            _ => {}
        }
        for (index, &peer) in peers.iter().enumerate() {
            let node = self.locations[peer as usize][0] as usize;
            let sizes = if has_route && step.starts_route() { self.used_sizes()[node] } else { [0; 3] };
            // A CPU rank that has failed sends nothing more.
            to[index] = Handshake { header, granularity: self.context.format(), failed: 0, sizes };
            if peer == step.comm.rank {
                from[index] = to[index];
            }
        }
        status.state = self.context.state;
    }

    pub unsafe fn read_handshakes(&self) {
        let (status, to, from, peers) = self.status();
        for ((mine, theirs), &peer) in to.iter().zip(&*from).zip(peers) {
            let granularities =
                (mine.granularity != theirs.granularity).then_some((GRANULARITY, mine.granularity, theirs.granularity));
            if let Some((field, mine, theirs)) = mine.header.disagreement(&theirs.header).or(granularities) {
                let fault = Fault { field, mine, theirs, ..*Fault::new(Cause::Disagreement, []) };
                return self.report(&Fault { remote: peer + 1, ..fault });
            }
            if self.step.starts_route() && self.context.state == NetworkState::Handshake as u32 {
                self.used_sizes()[self.locations.len() + peer as usize] = theirs.sizes;
            }
        }
        (status.sent_bytes, status.state) = (status.sent_bytes + self.context.bytes, self.context.next_state);
    }

    pub unsafe fn dispatch_layout(&self) {
        let (step, context) = (self.step, self.context);
        let first = entry::<u32>(context.first_member, 0, context.nodes as usize + 1);
        let members = entry::<u32>(context.members, 0, self.locations.len());
        (0..step.header.tokens as usize)
            .for_each(|token| self.net_slots(token).fill(NetworkSlot { expert: -1, offsets: [0; 3] }));
        for (node, ends) in first.windows(2).enumerate() {
            self.lay_out_node(node, &members[ends[0] as usize..ends[1] as usize]);
        }
    }

    unsafe fn lay_out_node(&self, node: usize, members: &[u32]) {
        let (comm, given, top_k) = (&self.step.comm, self.operands, self.step.header.top_k);
        let experts: Vec<usize> = members.iter().flat_map(|&rank| comm.experts_of(rank as usize)).collect();
        let summary = entry_mut::<u32>(self.context.summaries, node, self.context.summary_words as usize);
        summary.fill(0);
        let (summary_sizes, counts) = summary.split_at_mut(SUMMARY_SIZES);
        let (of_expert, of_member) = counts.split_at_mut(experts.len());
        let (first_meta, mut sizes) = (node * self.context.metadata_capacity as usize, [0; 3]);
        for token in 0..self.step.header.tokens as usize {
            let expert = |slot| given.ids.map_or(-1, |ids| comm.expert(ids.index(token, slot)));
            let local = |slot| experts.binary_search(&(expert(slot) as usize)).ok();
            let index = |slot| local(slot).and(comm.rank_of(expert(slot))).map(|rank| self.locations[rank][1]);
            let visited: u128 = match given.destinations {
                Some(goes) => {
                    (0..members.len()).map(|i| u128::from(*goes.at::<u8>(token, members[i] as usize) != 0) << i).sum()
                }
                None => (0..top_k as usize).filter_map(index).fold(0, |visited, index| visited | 1 << index),
            };
            if visited == 0 {
                continue;
            }
            let (meta, ids, goes) = self.meta(first_meta + sizes[0] as usize);
            *meta = Metadata { rank: comm.rank, token: token as u32, offsets: [sizes[1], sizes[2]] };
            ids.iter_mut().enumerate().for_each(|(slot, id)| *id = local(slot).map_or(-1, |local| local as i32));
            goes.iter_mut().enumerate().for_each(|(index, goes)| *goes = (visited >> index & 1) as u8);
            (0..members.len()).for_each(|index| of_member[index] += (visited >> index & 1) as u32);
            if given.destinations.is_some() {
                let Some(net_slot) = self.net_slots(token).iter_mut().find(|net_slot| net_slot.expert < 0) else {
                    return self.report(&Fault::overflow(Excess::Destinations, top_k, 0));
                };
                *net_slot = NetworkSlot { expert: experts[0] as i32, offsets: sizes };
            }
            for slot in (0..top_k as usize).filter(|_| given.destinations.is_none()) {
                let Some((local, index)) = local(slot).zip(index(slot)) else { continue };
                let visit = sizes[1] + (visited & ((1 << index) - 1)).count_ones();
                self.net_slots(token)[slot] =
                    NetworkSlot { expert: expert(slot), offsets: [sizes[0], visit, sizes[2]] };
                (of_expert[local], sizes[2]) = (of_expert[local] + 1, sizes[2] + 1);
            }
            (sizes[0], sizes[1]) = (sizes[0] + 1, sizes[1] + visited.count_ones());
        }
        (self.used_sizes()[node], summary_sizes[USED_TOKENS]) = (sizes, sizes[0]);
        if self.step.header.batch != EXACT {
            sizes = padded_sizes(&self.step.header, members.len());
        }
        if let Some(counts) = given.counts {
            of_expert.iter_mut().zip(&experts).for_each(|(count, &expert)| *count = counts.index(0, expert) as u32);
        }
        summary_sizes[..3].copy_from_slice(&sizes);
        self.send_sizes()[node] = sizes;
    }

    /// Returns a function that gives the row of a slot's payload or partial sum, counted over all send buffers.
    unsafe fn offsets(&self) -> impl Fn(&NetworkSlot) -> Option<usize> + Sync {
        let (granularity, mut starts) = (self.context.granularity as usize, vec![0]);
        for sizes in self.send_sizes() {
            starts.push(starts[starts.len() - 1] + sizes[granularity] as usize);
        }
        move |net_slot| Some(starts[self.node_of(net_slot.expert)?] + net_slot.offsets[granularity] as usize)
    }

    pub unsafe fn pack(&self) {
        let (header, given, position_of) = (&self.step.header, self.operands, self.offsets());
        let payload = payload_at(self.context.payload, self.step, 0);
        for_each_row(0..header.tokens as usize, given.row_bytes(), |token| {
            let mut offsets: Vec<usize> = self.net_slots(token).iter().filter_map(&position_of).collect();
            offsets.sort_unstable();
            offsets.dedup();
            for position in offsets {
                put_row(header, given, token, &payload.rows, payload.scales.as_ref(), position);
                if let Some((weights, to)) = given.weights.zip(payload.weights) {
                    weights.read_floats(token, 0, slice::from_raw_parts_mut(to.at(position, 0), to.cols));
                }
            }
        });
    }

    pub unsafe fn pack_terms(&self) {
        let (comm, given, Header { top_k, batch, .. }) = (&self.step.comm, self.operands, self.step.header);
        let (top_k, slots) = (top_k as usize, (self.context.nodes * batch * top_k) as usize);
        let (ids, weights) = (entry_mut::<i32>(self.context.terms, 0, slots), entry_mut(self.context.terms, 1, slots));
        ids.fill(-1);
        weights.fill(1.0);
        let position_of = self.offsets();
        for token in 0..self.step.header.tokens as usize {
            let net_slots = &*self.net_slots(token);
            for (sent, position) in net_slots.iter().filter_map(|sent| Some((sent, position_of(sent)?))) {
                let record = position * top_k..(position + 1) * top_k;
                given.weights.inspect(|given| given.read_floats(token, 0, &mut weights[record.clone()]));
                for (slot, id) in ids[record].iter_mut().enumerate() {
                    let expert = given.ids.map_or(net_slots[slot].expert, |ids| comm.expert(ids.index(token, slot)));
                    let rank = comm.rank_of(expert).filter(|_| self.node_of(expert) == self.node_of(sent.expert));
                    let shift = |rank: usize| (self.locations[rank][1] as i32 - rank as i32) * comm.rank_experts as i32;
                    *id = rank.map_or(-1, |rank| expert + shift(rank));
                }
            }
        }
    }

    /// With `by_node`, each node's terms are added first, in FP32, unless its relay rank has done that.
    pub unsafe fn sum(&self, by_node: bool) {
        let (comm, position_of) = (&self.step.comm, self.offsets());
        let (mut step, mut out) = (*self.step, *self.operands);
        let mut dtype = out.rows.dtype;
        if self.context.float_sums != 0 {
            (step.header.kind, out.weights, out.by_rank, dtype) = (Kind::CombineRanks as u32, None, true, DType::F32);
        }
        let shape = [out.rows.rows, out.rows.cols];
        let partials = field_at(self.context.payload as usize, self.context.pitch as usize, dtype, shape);
        let are_sums = self.context.granularity == Granularity::Node as u32;
        let node_of = |rank: usize| self.locations[rank][0] as usize;
        for_each_row(0..self.step.header.tokens as usize, out.row_bytes(), |token| {
            let net_slots = &*self.net_slots(token);
            let sent: Vec<i32> = net_slots.iter().map(|net_slot| net_slot.expert).collect();
            let owner = |expert| if are_sums { self.node_of(expert) } else { comm.rank_of(expert) };
            let group_of = (by_node && !are_sums).then_some(&node_of as &dyn Fn(usize) -> usize);
            sum_token(&step, &out, token, &partials, &sent, (owner, group_of), |_, slot| {
                position_of(&net_slots[slot]).unwrap_or(0)
            });
        });
    }

    pub unsafe fn unpack(&self) {
        let (batch, mut starts) = (self.operands, [0; 3]);
        let Some(totals) = batch.relay_counts else { return };
        let row = |source| entry_mut::<u32>(totals.address as u64, source, totals.cols);
        row(0).fill(0);
        for source in 0..totals.rows - 1 {
            let summary = entry::<u32>(self.context.summaries, source, self.context.summary_words as usize);
            for (column, total) in row(source + 1).iter_mut().enumerate() {
                *total = row(source)[column].wrapping_add(summary[SUMMARY_SIZES + column]);
            }
            for position in starts[0] as usize..(starts[0] + summary[0]) as usize {
                let (meta, ids, goes) = self.meta(position);
                // Padding has no ids and no destinations, and may not have been sent.
                if position >= (starts[0] + summary[USED_TOKENS]) as usize {
                    ids.fill(-1);
                    goes.fill(0);
                }
                let offsets = [1, 2].map(|granularity| meta.offsets[granularity - 1].wrapping_add(starts[granularity]));
                entry_mut(self.step.tables.metadata, position, 1)[0] = Metadata { offsets, ..*meta };
                batch.ids.inspect(|to| to.at::<i32>(position, 0).copy_from(ids.as_ptr(), to.cols));
                batch.destinations.inspect(|to| to.at::<u8>(position, 0).copy_from(goes.as_ptr(), to.cols));
            }
            starts = [0, 1, 2].map(|granularity| starts[granularity] + summary[granularity]);
        }
    }

    pub unsafe fn order_sources(&self) {
        let (comm, tables) = (&self.step.comm, &self.step.tables);
        let (columns, width) = (1 + comm.local_experts as usize, (comm.experts + comm.ranks) as usize);
        let number = (*comm.control(comm.rank as usize)).progress.received;
        entry_mut(tables.starts, 0, columns).fill(0u32);
        for (source, &[_, index, position]) in self.locations.iter().enumerate() {
            let relay = (index % comm.ranks) as usize;
            let [before, after] =
                [0, 1].map(|next| entry::<u32>(comm.relay_counts(relay, number), position as usize + next, width));
            for column in 0..columns {
                let (at, in_node) = match column {
                    0 => ((comm.experts + comm.rank) as usize, entry(tables.first_of_rank, relay, 1)[0]),
                    _ => (comm.first_expert as usize + column - 1, 0u32),
                };
                let start = entry::<u32>(tables.starts, source, columns)[column].wrapping_sub(before[at]);
                entry_mut(tables.starts, source + 1, columns)[column] = start.wrapping_add(after[at]);
                entry_mut(tables.shifts, source, columns)[column] = start.wrapping_sub(in_node);
            }
        }
    }
}
