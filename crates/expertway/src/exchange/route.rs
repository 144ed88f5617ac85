//! What a dispatch leaves behind, so that rows can follow it again in either direction.

use std::marker::PhantomData;

use super::{
    cuda::Ranking,
    layout::{Slot, Team},
    network::{FarRoute, Note},
};
use crate::base::{
    error::{Result, require},
    scratch::Scratch,
};
use expertway_jit::params;

params! {
    /// Where a received token came from.
    pub(super) struct Origin {
        pub rank: u32,
        pub token: u32,
    }
}

params! {
    /// The addresses of a route's tables, in the caller's memory.
    pub(super) struct Tables {
        // u32[2]: the step that made the route, counted from 1, and the largest batch of any rank.
        pub id: u64,
        // Slot[tokens][top_k]: this rank's own tokens.
        pub slots: u64,
        // u32[parts][experts + ranks + 1]: a GPU's scratch while several blocks place those.
        pub part_counts: u64,
        // u32[ranks + 1]: the tokens received from all lower ranks.
        pub first_of_rank: u64,
        // u32[local experts], and u32[local experts + 1]: each one's rows, and its first row when sorted by expert.
        pub counts: u64,
        pub first_of_expert: u64,
        // u32[ranks][local experts]: an expert's rows from all lower ranks.
        pub earlier_rows: u64,
        // Origin[received tokens].
        pub origins: u64,
        // i32[received tokens][top_k]: the row that holds each slot's token, or -1 if its expert is elsewhere.
        pub rows: u64,
        // Across nodes, in the outer tables: u32[nodes][3], the sizes of this rank's streams. Its `slots` are `Leg`s.
        pub stream_sizes: u64,
        // In the inner tables: Note[tokens of the host's batch].
        pub notes: u64,
        // u32[sources + 1][1 + local experts]: the tokens, and each expert's rows, from all lower sources.
        pub starts: u64,
        // The same without its last row: what turns a source's places in its host's batch into those.
        pub shifts: u64,
        // 0 if each token has one row.
        pub alignment: u32,
        // `first_of_expert` counts each expert's rows up to a multiple of this, whichever way the rows lie.
        pub rounding: u32,
        // Unless 0, the rows from one expert's first to the next one's, however many arrive.
        pub expert_rows: u32,
    }
}

impl Tables {
    /// The tables whose sizes are known before anything is sent.
    pub fn for_sending(scratch: &mut Scratch, team: &Team, slots: usize, alignment: usize) -> Self {
        let (ranks, experts) = (team.ranks as usize, team.local_experts as usize);
        let part_counts = scratch.take(Ranking::new(team, slots).scratch_bytes());
        let slots = scratch.take(slots * size_of::<Slot>());
        let [id, first_of_rank, counts, first_of_expert, earlier_rows] =
            [2, ranks + 1, experts, experts + 1, ranks * experts].map(|words| scratch.take(words * size_of::<u32>()));
        let stream_sizes = if team.has_guests() { scratch.take(3 * ranks * size_of::<u32>()) } else { 0 };
        let (alignment, rounding) = (alignment as u32, alignment.max(1) as u32);
        Self {
            id,
            slots,
            part_counts,
            first_of_rank,
            counts,
            first_of_expert,
            earlier_rows,
            stream_sizes,
            alignment,
            rounding,
            ..Self::default()
        }
    }

    /// The same, with the tables of a host whose batch has `tokens`.
    pub fn for_hosting(self, scratch: &mut Scratch, team: &Team, tokens: usize) -> Self {
        let words = (team.sources as usize + 1) * (1 + team.local_experts as usize);
        let [starts, shifts] = [(); 2].map(|()| scratch.take(words * size_of::<u32>()));
        Self { notes: scratch.take(tokens * size_of::<Note>()), starts, shifts, ..self }
    }

    /// The same, with the tables for `tokens` received tokens.
    pub fn for_receiving(self, scratch: &mut Scratch, tokens: usize, top_k: usize) -> Self {
        let origins = scratch.take(tokens * size_of::<Origin>());
        Self { origins, rows: scratch.take(tokens * top_k * size_of::<i32>()), ..self }
    }
}

/// The way that one dispatch's tokens went. It lives in the memory that was given to that dispatch, and can be used any
/// number of times, in any order with other routes.
#[derive(Clone, Debug)]
pub struct ExchangeRoute<'r> {
    pub(super) group: u64,
    pub(super) maker: u32,
    pub(super) tables: Tables,
    pub(super) experts: usize,
    pub(super) tokens: usize,
    pub(super) top_k: usize,
    pub(super) rows: usize,
    /// A bound on every rank's batch.
    pub(super) most_tokens: usize,
    pub(super) likely_tokens: u32,
    pub(super) far: Option<FarRoute>,
    pub(super) memory: PhantomData<&'r [u8]>,
}

impl ExchangeRoute<'_> {
    pub(super) fn check_group(&self, id: u64) -> Result<()> {
        require!(self.group == id, "`route` comes from another group, but must come from this one's dispatch");
        Ok(())
    }

    /// The tokens that this rank sent.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The rows of what this rank received.
    pub fn rows(&self) -> usize {
        self.rows
    }
}
