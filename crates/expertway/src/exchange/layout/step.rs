//! One round of an exchange, and the tables that hold its route.

use expertway_jit::params;

use super::buffer::BufferLayout;
use super::header::{Header, Kind};
use super::window::Comm;

params! {
    /// Where a received token came from.
    pub(crate) struct Origin {
        pub rank: u32,
        pub token: u32,
    }
}

params! {
    /// Where a token of a relay rank's batch came from.
    pub(crate) struct Metadata {
        pub rank: u32,
        pub token: u32,
        // The row of its first partial sum, by rank and by slot. It counts within the send buffer on the network, and
        // within all that the relay rank sends back once it has arrived.
        pub offsets: [u32; 2],
    }
}

params! {
    /// The addresses of a route's tables, in the caller's memory.
    pub(crate) struct Tables {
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
        // Across nodes, in the outer tables: u32[nodes][3], the sizes of the send buffers. `slots` holds
        // `NetworkSlot`s.
        pub send_sizes: u64,
        // In the inner tables: Metadata[tokens of the relay rank's batch].
        pub metadata: u64,
        // u32[sources + 1][1 + local experts]: the tokens, and each expert's rows, from all lower sources.
        pub starts: u64,
        // The same shape without the last row: what to add to an offset in a relay rank's batch to get that order.
        pub shifts: u64,
        // 0 if each token has one row.
        pub alignment: u32,
        // `first_of_expert` counts each expert's rows up to a multiple of this, whichever way the rows lie.
        pub rounding: u32,
        // Unless 0, the rows from one expert's first to the next one's, however many arrive.
        pub expert_rows: u32,
    }
}

params! {
    /// One round of a dispatch or combine: all that its two phases need besides the caller's tensors.
    pub(crate) struct Step {
        pub comm: Comm,
        pub tables: Tables,
        pub layout: BufferLayout,
        pub header: Header,
        pub ticket: u64,
        // i64[ranks], or 0: gains the time that the receive phase waits for each rank.
        pub waits: u64,
        // A bound on every rank's batch. The largest value stands for one not known yet.
        pub most_tokens: u32,
        // A GPU queues rounds for batches up to this size. Larger ones finish in the slower `late_rounds` kernel.
        pub likely_tokens: u32,
        // The capacity of a dispatch's results. The largest value stands for whatever arrives.
        pub token_capacity: u32,
        pub row_capacity: u32,
    }
    nests Comm, Tables, BufferLayout, Header
}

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
