//! The control block at the start of a window, and the ranks that map one another's windows.

use std::ptr::with_exposed_provenance_mut;

use expertway_jit::params;

use super::header::Header;
use crate::runtime::argument::MAX_EXPERTS;

/// The most ranks in a node.
pub const MAX_NODE_RANKS: usize = 72;
/// How many steps may be sent and not yet received.
pub(crate) const DEPTH: usize = 2;
params! {
    /// How far a rank has come. Only it reads and writes this.
    pub(crate) struct Progress {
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
    pub(crate) struct Control {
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
    /// A node, as one of its ranks sees it. In the outer step of an exchange across nodes it is the whole group, and its
    /// windows are not used.
    pub(crate) struct Team {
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

    pub fn window_bytes(&self) -> usize {
        self.first_buffer as usize + DEPTH * self.buffer_bytes as usize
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
