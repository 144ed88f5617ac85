//! The network's kernels, on the CPU.

use std::slice;

use super::layout::{Board, EXACT, Grain, Greeting, HEAD_SIZES, Leg, Phase, Relay, cargo_at, padded_sizes};
use crate::{
    base::matrix::Matrix,
    exchange::{
        config::experts_of,
        fault::{Cause, Excess, GRAIN},
        intranode::cpu::{entry, entry_mut, for_each_row, put_row, sum_token},
        layout::{Fault, Header, Note, Operands, Panel, Step},
    },
};

pub(super) struct Job<'a> {
    step: &'a Step,
    operands: &'a Operands,
    relay: &'a Relay,
    seats: &'a [[u32; 3]],
}

#[allow(unsafe_op_in_unsafe_fn, reason = "each method has the contract of `new`, and does little else")]
impl<'a> Job<'a> {
    /// # Safety
    /// The step's tables, the operands and the relay's memory are valid host memory, which no other thread is using.
    pub unsafe fn new(step: &'a Step, operands: &'a Operands, relay: &'a Relay) -> Self {
        Self { step, operands, relay, seats: entry(relay.seats, 0, step.team.sources as usize) }
    }

    unsafe fn board<'m>(&self) -> (&'m mut Board, &'m mut [Greeting], &'m mut [Greeting], &'m [u32]) {
        let count = self.relay.peer_count as usize;
        let (to, from) = entry_mut(self.relay.board + size_of::<Board>() as u64, 0, 2 * count).split_at_mut(count);
        (&mut entry_mut(self.relay.board, 0, 1)[0], to, from, entry(self.relay.peers, 0, count))
    }

    unsafe fn report(&self, fault: &Fault) {
        Panel::report_far(self.step.team.panel, fault);
    }

    unsafe fn stream_sizes<'m>(&self) -> &'m mut [[u32; 3]] {
        entry_mut(self.step.tables.stream_sizes, 0, self.relay.nodes as usize)
    }

    unsafe fn legs<'m>(&self, token: usize) -> &'m mut [Leg] {
        entry_mut(self.step.tables.slots, token, self.step.header.top_k as usize)
    }

    fn node_of(&self, expert: i32) -> Option<usize> {
        self.step.team.rank_of(expert).map(|rank| self.seats[rank][0] as usize)
    }

    /// The columns of a note's ids.
    fn columns(&self) -> usize {
        let Header { top_k, carried, .. } = self.step.header;
        (if self.operands.destinations.is_some() { carried } else { top_k }) as usize
    }

    /// A note, its ids and its destinations.
    unsafe fn note<'m>(&self, place: usize) -> (&'m mut Note, &'m mut [i32], &'m mut [u8]) {
        let (bytes, id_bytes) = (self.relay.note_bytes as usize, 4 * self.columns());
        let [note, ids, goes] = [0, size_of::<Note>(), size_of::<Note>() + id_bytes]
            .map(|offset| self.relay.notes + (place * bytes + offset) as u64);
        let rest = bytes - size_of::<Note>() - id_bytes;
        (&mut entry_mut(note, 0, 1)[0], entry_mut(ids, 0, self.columns()), entry_mut(goes, 0, rest))
    }

    pub unsafe fn write_greetings(&self) {
        let (step, (board, to, from, peers)) = (self.step, self.board());
        board.number = board.number.wrapping_add(1);
        let mut header = Header { number: board.number, ..step.header };
        let has_route = !step.signals() && self.relay.phase == Phase::Greeting as u32;
        match (has_route, step.starts_route()) {
            (true, true) => entry_mut(step.tables.id, 0, 1)[0] = board.number,
            (true, false) => header.route = entry(step.tables.id, 0, 1)[0],
            _ => {}
        }
        for (index, &peer) in peers.iter().enumerate() {
            let node = self.seats[peer as usize][0] as usize;
            let sizes = if has_route && step.starts_route() { self.stream_sizes()[node] } else { [0; 3] };
            // A CPU rank that has failed sends nothing more.
            to[index] = Greeting { header, grain: self.relay.grain, failed: 0, sizes };
            if peer == step.team.rank {
                from[index] = to[index];
            }
        }
        board.phase = self.relay.phase;
    }

    pub unsafe fn read_greetings(&self) {
        let (board, to, from, peers) = self.board();
        for ((mine, theirs), &peer) in to.iter().zip(&*from).zip(peers) {
            let grains = (mine.grain != theirs.grain).then_some((GRAIN, mine.grain, theirs.grain));
            if let Some((field, mine, theirs)) = mine.header.disagreement(&theirs.header).or(grains) {
                return self.report(&Fault {
                    far: peer + 1,
                    field,
                    mine,
                    theirs,
                    ..*Fault::new(Cause::Disagreement, [])
                });
            }
        }
        (board.sent_bytes, board.phase) = (board.sent_bytes + self.relay.bytes, self.relay.next_phase);
    }

    pub unsafe fn survey(&self) {
        let (step, relay) = (self.step, self.relay);
        let first = entry::<u32>(relay.first_member, 0, relay.nodes as usize + 1);
        let members = entry::<u32>(relay.members, 0, self.seats.len());
        (0..step.header.tokens as usize).for_each(|token| self.legs(token).fill(Leg { expert: -1, places: [0; 3] }));
        for (node, ends) in first.windows(2).enumerate() {
            self.survey_node(node, &members[ends[0] as usize..ends[1] as usize]);
        }
    }

    unsafe fn survey_node(&self, node: usize, members: &[u32]) {
        let (team, given, top_k) = (&self.step.team, self.operands, self.step.header.top_k);
        let of_rank = |&rank: &u32| experts_of(rank as usize, team.ranks as usize, team.experts as usize);
        let experts: Vec<usize> = members.iter().flat_map(of_rank).collect();
        let head = entry_mut::<u32>(self.relay.heads, node, self.relay.head_words as usize);
        head.fill(0);
        let (of_expert, of_member) = head[HEAD_SIZES..].split_at_mut(experts.len());
        let (first_note, mut sizes) = (node * self.relay.stream_notes as usize, [0; 3]);
        for token in 0..self.step.header.tokens as usize {
            let expert = |slot| given.ids.map_or(-1, |ids| team.expert(ids.index(token, slot)));
            let local = |slot| experts.binary_search(&(expert(slot) as usize)).ok();
            let index = |slot| local(slot).and(team.rank_of(expert(slot))).map(|rank| self.seats[rank][1]);
            let visited: u128 = match given.destinations {
                Some(goes) => {
                    (0..members.len()).map(|i| u128::from(*goes.at::<u8>(token, members[i] as usize) != 0) << i).sum()
                }
                None => (0..top_k as usize).filter_map(index).fold(0, |visited, index| visited | 1 << index),
            };
            if visited == 0 {
                continue;
            }
            let (note, ids, goes) = self.note(first_note + sizes[0] as usize);
            *note = Note { rank: team.rank, token: token as u32, places: [sizes[1], sizes[2]] };
            ids.iter_mut().enumerate().for_each(|(slot, id)| *id = local(slot).map_or(-1, |local| local as i32));
            goes.iter_mut().enumerate().for_each(|(index, goes)| *goes = (visited >> index & 1) as u8);
            (0..members.len()).for_each(|index| of_member[index] += (visited >> index & 1) as u32);
            if given.destinations.is_some() {
                let Some(leg) = self.legs(token).iter_mut().find(|leg| leg.expert < 0) else {
                    return self.report(&Fault::overflow(Excess::Destinations, top_k, 0));
                };
                *leg = Leg { expert: experts[0] as i32, places: sizes };
            }
            for slot in (0..top_k as usize).filter(|_| given.destinations.is_none()) {
                let Some((local, index)) = local(slot).zip(index(slot)) else { continue };
                let visit = sizes[1] + (visited & ((1 << index) - 1)).count_ones();
                self.legs(token)[slot] = Leg { expert: expert(slot), places: [sizes[0], visit, sizes[2]] };
                (of_expert[local], sizes[2]) = (of_expert[local] + 1, sizes[2] + 1);
            }
            (sizes[0], sizes[1]) = (sizes[0] + 1, sizes[1] + visited.count_ones());
        }
        if self.step.header.batch != EXACT {
            for place in sizes[0]..self.step.header.batch {
                let (_, ids, goes) = self.note(first_note + place as usize);
                ids.fill(-1);
                goes.fill(0);
            }
            sizes = padded_sizes(&self.step.header, members.len());
        }
        if let Some(counts) = given.counts {
            of_expert.iter_mut().zip(&experts).for_each(|(count, &expert)| *count = counts.index(0, expert) as u32);
        }
        head[..3].copy_from_slice(&sizes);
        self.stream_sizes()[node] = sizes;
    }

    /// Gives the place of a leg's cargo or term among those of all streams.
    unsafe fn places(&self) -> impl Fn(&Leg) -> Option<usize> + Sync {
        let (grain, mut starts) = (self.relay.grain as usize, vec![0]);
        for sizes in self.stream_sizes() {
            starts.push(starts[starts.len() - 1] + sizes[grain] as usize);
        }
        move |leg| Some(starts[self.node_of(leg.expert)?] + leg.places[grain] as usize)
    }

    pub unsafe fn pack(&self) {
        let (header, given, place_of) = (&self.step.header, self.operands, self.places());
        let cargo = cargo_at(self.relay.cargo, self.step, 0);
        for_each_row(0..header.tokens as usize, given.row_bytes(), |token| {
            let mut places: Vec<usize> = self.legs(token).iter().filter_map(&place_of).collect();
            places.sort_unstable();
            places.dedup();
            for place in places {
                put_row(header, given, token, &cargo.rows, cargo.scales.as_ref(), place);
                if let Some((weights, to)) = given.weights.zip(cargo.weights) {
                    weights.read_floats(token, 0, slice::from_raw_parts_mut(to.at(place, 0), to.cols));
                }
            }
        });
    }

    pub unsafe fn sum(&self) {
        let (team, out, place_of) = (&self.step.team, self.operands, self.places());
        let row_stride = self.relay.pitch as usize / out.rows.dtype.bytes();
        let terms = Matrix { address: self.relay.cargo as usize, row_stride, ..out.rows };
        let by_node = self.relay.grain == Grain::Node as u32;
        for_each_row(0..self.step.header.tokens as usize, out.row_bytes(), |token| {
            let legs = &*self.legs(token);
            let sent: Vec<i32> = legs.iter().map(|leg| leg.expert).collect();
            let owner = |expert| if by_node { self.node_of(expert) } else { team.rank_of(expert) };
            sum_token(self.step, out, token, &terms, &sent, owner, |_, slot| place_of(&legs[slot]).unwrap_or(0));
        });
    }

    pub unsafe fn unpack(&self) {
        let (batch, mut starts) = (self.operands, [0; 3]);
        let Some(totals) = batch.guest_counts else { return };
        let row = |guest| entry_mut::<u32>(totals.address as u64, guest, totals.cols);
        row(0).fill(0);
        for guest in 0..totals.rows - 1 {
            let head = entry::<u32>(self.relay.heads, guest, self.relay.head_words as usize);
            for (column, total) in row(guest + 1).iter_mut().enumerate() {
                *total = row(guest)[column].wrapping_add(head[HEAD_SIZES + column]);
            }
            for place in starts[0] as usize..(starts[0] + head[0]) as usize {
                let (note, ids, goes) = self.note(place);
                let places = [1, 2].map(|grain| note.places[grain - 1].wrapping_add(starts[grain]));
                entry_mut(self.step.tables.notes, place, 1)[0] = Note { places, ..*note };
                batch.ids.inspect(|to| to.at::<i32>(place, 0).copy_from(ids.as_ptr(), to.cols));
                batch.destinations.inspect(|to| to.at::<u8>(place, 0).copy_from(goes.as_ptr(), to.cols));
            }
            starts = [0, 1, 2].map(|grain| starts[grain] + head[grain]);
        }
    }

    pub unsafe fn order_sources(&self) {
        let (team, tables) = (&self.step.team, &self.step.tables);
        let (columns, width) = (1 + team.local_experts as usize, (team.experts + team.ranks) as usize);
        let number = (*team.control(team.rank as usize)).progress.received;
        entry_mut(tables.starts, 0, columns).fill(0u32);
        for (source, &[_, index, place]) in self.seats.iter().enumerate() {
            let host = (index % team.ranks) as usize;
            let [before, after] =
                [0, 1].map(|next| entry::<u32>(team.guest_counts(host, number), place as usize + next, width));
            for column in 0..columns {
                let (at, in_node) = match column {
                    0 => ((team.experts + team.rank) as usize, entry(tables.first_of_rank, host, 1)[0]),
                    _ => (team.first_expert as usize + column - 1, 0u32),
                };
                let start = entry::<u32>(tables.starts, source, columns)[column].wrapping_sub(before[at]);
                entry_mut(tables.starts, source + 1, columns)[column] = start.wrapping_add(after[at]);
                entry_mut(tables.shifts, source, columns)[column] = start.wrapping_sub(in_node);
            }
        }
    }
}
