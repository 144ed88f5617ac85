//! Lays out a route's tables in the caller's memory.

use super::cuda::Placement;
use crate::base::Scratch;
use crate::exchange::layout::{Comm, Metadata, Origin, Slot, Tables};

impl Tables {
    /// The tables whose sizes are known before anything is sent.
    pub fn for_sending(scratch: &mut Scratch, comm: &Comm, slots: usize, alignment: usize) -> Self {
        let (ranks, experts) = (comm.ranks as usize, comm.local_experts as usize);
        Self {
            part_counts: scratch.take(Placement::new(comm, slots).scratch_bytes()),
            slots: scratch.take(slots * size_of::<Slot>()),
            id: scratch.take(2 * size_of::<u32>()),
            first_of_rank: scratch.take((ranks + 1) * size_of::<u32>()),
            counts: scratch.take(experts * size_of::<u32>()),
            first_of_expert: scratch.take((experts + 1) * size_of::<u32>()),
            earlier_rows: scratch.take(ranks * experts * size_of::<u32>()),
            send_sizes: if comm.spans_nodes() { scratch.take(3 * ranks * size_of::<u32>()) } else { 0 },
            used_sizes: if comm.spans_nodes() { scratch.take(6 * ranks * size_of::<u32>()) } else { 0 },
            alignment: alignment as u32,
            rounding: alignment.max(1) as u32,
            ..Self::default()
        }
    }

    /// The same, with the tables of a relay rank whose batch has `tokens`.
    pub fn for_relaying(self, scratch: &mut Scratch, comm: &Comm, tokens: usize) -> Self {
        let words = (comm.world_ranks as usize + 1) * (1 + comm.local_experts as usize);
        let [starts, shifts] = [(); 2].map(|()| scratch.take(words * size_of::<u32>()));
        Self { metadata: scratch.take(tokens * size_of::<Metadata>()), starts, shifts, ..self }
    }

    /// The same, with the tables for `tokens` received tokens.
    pub fn for_receiving(self, scratch: &mut Scratch, tokens: usize, top_k: usize) -> Self {
        let origins = scratch.take(tokens * size_of::<Origin>());
        Self { origins, rows: scratch.take(tokens * top_k * size_of::<i32>()), ..self }
    }
}
