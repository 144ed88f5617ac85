//! One round of an exchange, and the tables that hold its route.

use super::buffer::BufferLayout;
use super::header::{Header, Kind};
use super::window::Comm;
pub(crate) use crate::params::{Metadata, Origin, Step, Tables};

impl Step {
    pub fn new(comm: Comm, tables: Tables, layout: BufferLayout, header: Header, most_tokens: u32) -> Self {
        let step = Self { comm, tables, layout, header, most_tokens, ..Self::default() };
        Self { likely_tokens: u32::MAX, token_capacity: u32::MAX, row_capacity: u32::MAX, ..step }
    }

    pub fn first_token(&self) -> usize {
        self.header.round as usize * self.layout.capacity as usize
    }

    /// How many of a batch of `tokens` are in this round.
    pub fn share(&self, tokens: u32) -> usize {
        (tokens as usize).saturating_sub(self.first_token()).min(self.layout.capacity as usize)
    }

    pub fn rounds(&self) -> u32 {
        self.most_tokens.div_ceil(self.layout.capacity).max(1)
    }

    pub fn likely_rounds(&self) -> u32 {
        self.most_tokens.min(self.likely_tokens).div_ceil(self.layout.capacity).max(1)
    }

    /// A token's entries in a dispatch's buffer: the slots that route it, those that it carries, and any metadata.
    pub fn staged_slots(&self) -> usize {
        (self.header.top_k + self.header.carried) as usize + usize::from(self.comm.spans_nodes())
    }

    pub fn is(&self, kind: Kind) -> bool {
        self.header.kind == kind as u32
    }

    pub fn combines(&self) -> bool {
        self.is(Kind::CombineRanks) || self.is(Kind::CombineSlots)
    }

    /// Whether the step moves no rows.
    pub fn is_barrier(&self) -> bool {
        self.is(Kind::Barrier) || self.is(Kind::Refusal)
    }

    pub fn tells_counts(&self) -> bool {
        self.row_capacity == u32::MAX
    }

    /// Which of a token's buffer rows holds the partial sum of `rank` whose last slot is `slot`.
    pub fn partial_position(&self, rank: usize, slot: usize) -> usize {
        if self.layout.partials < self.header.top_k { rank } else { slot }
    }

    /// Whether this is the step that works out a route.
    pub fn starts_route(&self) -> bool {
        self.is(Kind::Dispatch) && self.header.round == 0
    }

    /// Whether a rank may be masked now. After a dispatch's first round, its rows have been counted already.
    pub fn may_mask(&self) -> bool {
        self.comm.masks != 0 && (!self.is(Kind::Dispatch) || self.header.round == 0)
    }
}
