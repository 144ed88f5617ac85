//! One round of an exchange, and the tables that hold its route.

use expertway_jit::params;

use super::{
    buffer::Parts,
    header::{Header, Kind},
    window::Team,
};

params! {
    /// Where a received token came from.
    pub(crate) struct Origin {
        pub rank: u32,
        pub token: u32,
    }
}

params! {
    /// Where a token of a host's batch came from.
    pub(crate) struct Note {
        pub rank: u32,
        pub token: u32,
        // Its first term by rank and by slot: in its stream while it crosses, and then among all that the host sends back.
        pub places: [u32; 2],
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

params! {
    /// One round of a dispatch or combine: all that its two halves need besides the caller's tensors.
    pub(crate) struct Step {
        pub team: Team,
        pub tables: Tables,
        pub parts: Parts,
        pub header: Header,
        pub ticket: u64,
        // i64[ranks], or 0: gains the time that the receiving half waits for each.
        pub waits: u64,
        // A bound on every rank's batch. The largest value stands for one not known yet.
        pub most_tokens: u32,
        // Batches beyond this take a slow way on a GPU, which spares the others idle rounds.
        pub likely_tokens: u32,
        // What a dispatch's results have room for. The largest value stands for whatever arrives.
        pub room_tokens: u32,
        pub room_rows: u32,
    }
    nests Team, Tables, Parts, Header
}

impl Step {
    pub fn new(team: Team, tables: Tables, parts: Parts, header: Header, most_tokens: u32) -> Self {
        let [likely_tokens, room_tokens, room_rows] = [u32::MAX; 3];
        Self { team, tables, parts, header, most_tokens, likely_tokens, room_tokens, room_rows, ..Self::default() }
    }

    pub fn first_token(&self) -> usize {
        self.header.round as usize * self.parts.capacity as usize
    }

    /// How many of a batch of `tokens` are in this round.
    pub fn share(&self, tokens: u32) -> usize {
        (tokens as usize).saturating_sub(self.first_token()).min(self.parts.capacity as usize)
    }

    pub fn rounds(&self) -> u32 {
        self.most_tokens.div_ceil(self.parts.capacity).max(1)
    }

    pub fn likely_rounds(&self) -> u32 {
        self.most_tokens.min(self.likely_tokens).div_ceil(self.parts.capacity).max(1)
    }

    /// What a token has in a dispatch's buffer: the slots that route it, those that it carries, and across nodes its note.
    pub fn staged_slots(&self) -> usize {
        (self.header.top_k + self.header.carried) as usize + usize::from(self.team.has_guests())
    }

    pub fn is(&self, kind: Kind) -> bool {
        self.header.kind == kind as u32
    }

    pub fn combines(&self) -> bool {
        self.is(Kind::CombineRanks) || self.is(Kind::CombineSlots)
    }

    /// Whether the step moves no rows.
    pub fn signals(&self) -> bool {
        self.is(Kind::Barrier) || self.is(Kind::Refusal)
    }

    pub fn tells_counts(&self) -> bool {
        self.room_rows == u32::MAX
    }

    /// Which of a token's places holds the term of `rank` that ends at `slot`.
    pub fn term_place(&self, rank: usize, slot: usize) -> usize {
        if self.parts.terms < self.header.top_k { rank } else { slot }
    }

    /// Whether this is the step that works out a route.
    pub fn starts_route(&self) -> bool {
        self.is(Kind::Dispatch) && self.header.round == 0
    }

    /// Whether a rank may be masked now. Half way through a dispatch, its rows have been counted already.
    pub fn may_mask(&self) -> bool {
        self.team.masks != 0 && (!self.is(Kind::Dispatch) || self.header.round == 0)
    }
}
