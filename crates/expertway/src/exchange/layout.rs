//! Where everything lies in a window. `cuda/layout.cuh` has the twins of these structs, which the compiler compares.
//!
//! A window is a [`Control`] block and then [`DEPTH`] buffers. Step `s` of the group uses buffer `s % DEPTH`.

use std::{
    mem::offset_of,
    ptr::{self, with_exposed_provenance_mut},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use super::route::Tables;
use crate::{
    base::activation::Activation,
    runtime::argument::{MAX_EXPERTS, MAX_TOP_K},
};
use expertway_jit::params;

/// The most ranks in a node.
pub const MAX_NODE_RANKS: usize = 72;
/// How many steps may be sent and not yet received.
pub(super) const DEPTH: usize = 2;
/// What a term's weights take up after its row: one for each of the most slots.
pub(super) const CARRIED_BYTES: usize = MAX_TOP_K * size_of::<f32>();
/// Across nodes, how much longer than the timeout a rank waits for one that may itself be waiting.
pub(super) const GRACE: Duration = Duration::from_secs(1);

/// What a step does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Dispatch,
    /// A dispatch along the route of an earlier one.
    Redispatch,
    CombineRanks,
    CombineSlots,
    Barrier,
    /// Stands in for a call whose arguments were refused.
    Refusal,
}

params! {
    /// What a rank tells each peer about a step. They must agree on everything before `tokens`, but from `layer`
    /// on only where neither has 0.
    pub(super) struct Header {
        pub kind: u32,
        pub dtype: u32,
        pub width: u32,
        pub scales: u32,
        pub top_k: u32,
        pub weighted: u32,
        pub round: u32,
        // The id of the route that is followed, which only the device knows.
        pub route: u32,
        pub experts: u32,
        // The slots that go with each row and have no say in its route.
        pub carried: u32,
        pub scale_format: u32,
        // The name of the group that made the route.
        pub maker: u32,
        // What the caller says that the rows hold.
        pub label: u32,
        // Across nodes, the tokens that every stream is padded to. The largest value stands for exact sizes.
        pub batch: u32,
        // The low bits of the step's number, which also only the device knows.
        pub number: u32,
        // 1 for a dispatch whose rows are sorted by expert. Ranks of a group that is sized in bytes may differ in that.
        pub by_expert: u32,
        // Of a layer's dispatch: its number, 1 more than its activation's kind, and the inverted bits of that one's floats.
        pub layer: u32,
        pub activation: u32,
        pub limit: u32,
        pub alpha: u32,
        pub tokens: u32,
        // Whether its terms of a combine arrive as a row for each slot, which their source has yet to weight and sum.
        pub direct: u32,
    }
}

type Agreed = [u32; Header::AGREED_FIELDS];

impl Header {
    pub const AGREED_FIELDS: usize = offset_of!(Self, tokens) / size_of::<u32>();
    const FIRST_OPTIONAL: usize = offset_of!(Self, layer) / size_of::<u32>();

    pub fn of(kind: Kind, team: &Team, top_k: usize, maker: u32) -> Self {
        Self { kind: kind as u32, experts: team.experts, top_k: top_k as u32, maker, ..Self::default() }
    }

    pub fn with_activation(self, activation: Activation) -> Self {
        let Activation { kind, limit, alpha } = activation;
        Self { activation: 1 + kind as u32, limit: !limit.to_bits(), alpha: !alpha.to_bits(), ..self }
    }

    /// The first field on which the two disagree, with both values.
    pub fn disagreement(&self, other: &Self) -> Option<(u32, u32, u32)> {
        // SAFETY: a header is nothing but `u32`s, and has more than this many.
        let [mine, theirs] = [self, other].map(|header| unsafe { *ptr::from_ref(header).cast::<Agreed>() });
        let is_given = |field: usize| field < Self::FIRST_OPTIONAL || (mine[field] != 0 && theirs[field] != 0);
        let field = (0..Self::AGREED_FIELDS).find(|&field| mine[field] != theirs[field] && is_given(field))?;
        Some((field as u32, mine[field], theirs[field]))
    }

    /// The columns of a dispatch's ids and weights.
    pub fn shown_slots(&self) -> usize {
        (if self.carried != 0 { self.carried } else { self.top_k }) as usize
    }
}

params! {
    /// How far a rank has come. Only it reads and writes this.
    pub(super) struct Progress {
        pub sent: u64,
        pub received: u64,
        // The id of the first route since a rank last came back, or 0.
        pub rejoined: u64,
        // Of the rows that it has pulled from other ranks of its node, or pushed to them.
        pub moved_bytes: u64,
        pub wait_ns: [u64; MAX_NODE_RANKS],
        // The value of each rank's `shut_by` at which it takes part.
        pub admitted: [u64; MAX_NODE_RANKS],
        pub masked: [u32; MAX_NODE_RANKS],
    }
}

params! {
    /// The start of a window, all zeros at first.
    pub(super) struct Control {
        // Written by peers, each in its own place: the steps it has sent, and those it has received.
        pub ready: [u64; MAX_NODE_RANKS],
        pub done: [u64; MAX_NODE_RANKS],
        pub headers: [[Header; MAX_NODE_RANKS]; DEPTH],
        // How often each has masked or unmasked this rank, and so odd while it masks it.
        pub shut_by: [u64; MAX_NODE_RANKS],
        // Written by the owner: whether it is using other ranks' windows.
        pub busy: u64,
        // The rest is the owner's alone.
        pub progress: Progress,
        pub expert_load: [u64; MAX_EXPERTS],
        // The host's name for the call that sent each step in flight.
        pub tickets: [u64; DEPTH],
        pub finished_blocks: u32,
        pub failed: u32,
    }
    nests Header, Progress
}

params! {
    /// One of a token's slots, as its source sees it.
    pub(super) struct Slot {
        // -1 if the slot is unused.
        pub expert: i32,
        // How many of the source's earlier slots name this expert.
        pub expert_place: u32,
        // How many of the source's earlier tokens go to this expert's rank.
        pub token_place: u32,
        pub weight: f32,
    }
}

params! {
    /// Why a gate stayed shut. `kind` is written last, and is 0 until then.
    pub(super) struct Fault {
        pub kind: u32,
        pub field: u32,
        pub mine: u32,
        pub theirs: u32,
        // Unless 0, 1 more than the rank of another node that is blamed.
        pub far: u32,
        pub blamed: [u32; MAX_NODE_RANKS],
    }
}

params! {
    /// What a dispatch brings to a rank.
    pub(super) struct Totals {
        pub tokens: u32,
        // Those that name one of this rank's experts.
        pub slots: u32,
        // The rows of the result, padding included.
        pub rows: u32,
        // The largest batch of any rank.
        pub most_tokens: u32,
    }
}

params! {
    /// Host memory through which a rank's host and its gates talk.
    pub(super) struct Panel {
        pub timeout_ns: u64,
        // Set by the host once a rank will send nothing more.
        pub gone: [u32; MAX_NODE_RANKS],
        pub fault: Fault,
        // The network's, which runs beside the gates.
        pub far_fault: Fault,
        pub totals: Totals,
        // Each local expert's slots, for a step that `tells_counts`.
        pub counts: [u32; MAX_EXPERTS],
    }
    nests Fault, Totals
}

impl Panel {
    /// # Safety
    /// A panel in host memory is at `address`, and no other thread is reporting to it.
    pub unsafe fn report_far(address: u64, fault: &Fault) {
        // SAFETY: the caller's promise. Readers look at the rest only once they have seen the kind.
        unsafe {
            let to = &raw mut (*with_exposed_provenance_mut::<Self>(address as usize)).far_fault;
            ((*to).field, (*to).mine, (*to).theirs, (*to).far) = (fault.field, fault.mine, fault.theirs, fault.far);
            AtomicU32::from_ptr(&raw mut (*to).kind).store(fault.kind, Ordering::Release);
        }
    }
}

params! {
    /// A node, as one of its ranks sees it. In the outer step of an exchange across nodes it is the whole group, and its
    /// windows are not used.
    pub(super) struct Team {
        pub windows: [u64; MAX_NODE_RANKS],
        pub panel: u64,
        pub first_buffer: u64,
        pub buffer_bytes: u64,
        // The end of each buffer that holds the counts of a host's guests. It is 0 in a group of one node.
        pub guest_bytes: u64,
        // i32[ranks], or 0: the caller's own record of whom to mask, which both it and the gates write.
        pub mask_table: u64,
        pub rank: u32,
        pub ranks: u32,
        pub experts: u32,
        // What each rank holds, but for the last ones.
        pub rank_experts: u32,
        pub first_expert: u32,
        pub local_experts: u32,
        pub masks: u32,
        // Whether the group is sized in bytes. Its ranks may then differ in their bounds on a batch.
        pub any_shape: u32,
        // The ranks of all nodes, and the number among those of each one here.
        pub sources: u32,
        pub members: [u16; MAX_NODE_RANKS],
    }
}

impl Team {
    /// The same ranks, sharing that many experts.
    pub fn with_experts(self, experts: usize) -> Self {
        self.sharing(experts as u32, (experts as u32).div_ceil(self.ranks))
    }

    /// The same ranks, as a node that holds `experts` of those of `world`.
    pub fn within(self, world: &Self, experts: usize) -> Self {
        self.sharing(experts as u32, world.rank_experts)
    }

    fn sharing(self, experts: u32, rank_experts: u32) -> Self {
        let [first_expert, end] = [self.rank, self.rank + 1].map(|rank| experts.min(rank * rank_experts));
        Self { experts, rank_experts, first_expert, local_experts: end - first_expert, ..self }
    }

    /// The expert that a slot names, or -1 if it is unused.
    pub fn expert(&self, id: i64) -> i32 {
        if (0..i64::from(self.experts)).contains(&id) { id as i32 } else { -1 }
    }

    /// The place of `expert` among this rank's own.
    pub fn local(&self, expert: i32) -> Option<usize> {
        let local = (expert as u32).wrapping_sub(self.first_expert);
        (local < self.local_experts).then_some(local as usize)
    }

    pub fn rank_of(&self, expert: i32) -> Option<usize> {
        usize::try_from(expert).ok().map(|expert| expert / self.rank_experts as usize)
    }

    pub fn has_guests(&self) -> bool {
        self.guest_bytes != 0
    }

    /// The address of the running totals of `host`'s guests for a step.
    pub fn guest_counts(&self, host: usize, step: u64) -> u64 {
        self.buffer(host, step) as u64 + self.buffer_bytes - self.guest_bytes
    }

    pub fn control(&self, rank: usize) -> *mut Control {
        with_exposed_provenance_mut(self.windows[rank] as usize)
    }

    /// The address of `rank`'s buffer for a step.
    pub fn buffer(&self, rank: usize, step: u64) -> usize {
        (self.windows[rank] + self.first_buffer + step % DEPTH as u64 * self.buffer_bytes) as usize
    }
}

params! {
    /// How a step divides a buffer.
    ///
    /// A dispatch stages, in the sender's own: a count for each expert and then for each rank; each token's slots,
    /// followed by those that it carries and any `Note`; its scales; and its row. A combine pushes `terms` rows for each token into the
    /// buffer of the token's source, each followed by the weights that it carries.
    pub(super) struct Parts {
        pub slots: u64,
        pub scales: u64,
        pub rows: u64,
        pub pitch: u32,
        pub terms: u32,
        // The tokens of one rank that fit. A larger batch goes in rounds.
        pub capacity: u32,
    }
}

params! {
    /// One round of a dispatch or combine: all that its two halves need besides the caller's tensors.
    pub(super) struct Step {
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
