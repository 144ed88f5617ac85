//! The control block at the start of a window, and the ranks that map one another's windows.

use std::{ops::Range, ptr::with_exposed_provenance_mut};

pub(crate) use crate::params::{Comm, Control, Progress};

/// The most ranks in a node.
pub const MAX_NODE_RANKS: usize = crate::params::kMaxRanks;
/// How many steps may be sent and not yet received.
pub(crate) const DEPTH: usize = crate::params::kDepth;

impl Comm {
    /// The same ranks, sharing that many experts.
    pub fn with_experts(self, experts: usize) -> Self {
        self.sharing(experts as u32, (experts as u32).div_ceil(self.ranks))
    }

    /// The same ranks, as a node that holds `experts` of those of `world`.
    pub fn within(self, world: &Self, experts: usize) -> Self {
        self.sharing(experts as u32, world.rank_experts)
    }

    fn sharing(self, experts: u32, rank_experts: u32) -> Self {
        let comm = Self { experts, rank_experts, ..self };
        let own = comm.experts_of(self.rank as usize);
        Self { first_expert: own.start as u32, local_experts: own.len() as u32, ..comm }
    }

    /// The experts of `rank`, split as by PyTorch's `Shard(0)`: the last ranks may hold fewer than the others, or none.
    pub fn experts_of(&self, rank: usize) -> Range<usize> {
        let first = |rank: usize| (self.experts as usize).min(rank * self.rank_experts as usize);
        first(rank)..first(rank + 1)
    }

    /// The expert that a slot names, or -1 if it is unused.
    pub fn expert(&self, id: i64) -> i32 {
        if (0..i64::from(self.experts)).contains(&id) { id as i32 } else { -1 }
    }

    /// The index of `expert` among this rank's own.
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

    pub fn spans_nodes(&self) -> bool {
        self.relay_bytes != 0
    }

    /// The address of the running totals of the counts that `relay` has received for a step.
    pub fn relay_counts(&self, relay: usize, step: u64) -> u64 {
        self.buffer(relay, step) as u64 + self.buffer_bytes - self.relay_bytes
    }

    pub fn control(&self, rank: usize) -> *mut Control {
        with_exposed_provenance_mut(self.windows[rank] as usize)
    }

    /// The address of `rank`'s buffer for a step.
    pub fn buffer(&self, rank: usize, step: u64) -> usize {
        (self.windows[rank] + self.first_buffer + step % DEPTH as u64 * self.buffer_bytes) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_ranks_hold_what_is_left() {
        let split = |ranks, experts| Comm { ranks, ..Comm::default() }.with_experts(experts);
        assert_eq!([0, 5, 6, 7].map(|rank| split(8, 30).experts_of(rank)), [0..4, 20..24, 24..28, 28..30]);
        assert_eq!([0, 1, 2, 3].map(|rank| split(4, 5).experts_of(rank)), [0..2, 2..4, 4..5, 5..5]);
    }
}
