//! How a step divides a buffer, and how many tokens fit.

use expertway_jit::params;

use super::window::Team;
use crate::{
    base::error::{Result, require},
    runtime::argument::MAX_TOP_K,
};

/// Each part of a window starts on a multiple of this.
pub(crate) const ALIGNMENT: usize = 256;
/// What a term's weights take up after its row: one for each of the most slots.
pub(crate) const CARRIED_BYTES: usize = MAX_TOP_K * size_of::<f32>();
params! {
    /// One of a token's slots, as its source sees it.
    pub(crate) struct Slot {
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
    /// How a step divides a buffer.
    ///
    /// A dispatch stages, in the sender's own: a count for each expert and then for each rank; each token's slots,
    /// followed by those that it carries and any `Note`; its scales; and its row. A combine pushes `terms` rows for each token into the
    /// buffer of the token's source, each followed by the weights that it carries.
    pub(crate) struct Parts {
        pub slots: u64,
        pub scales: u64,
        pub rows: u64,
        pub pitch: u32,
        pub terms: u32,
        // The tokens of one rank that fit. A larger batch goes in rounds.
        pub capacity: u32,
    }
}

/// What one token takes up in a buffer.
#[derive(Clone, Copy)]
pub(crate) struct Load {
    pub row_bytes: usize,
    pub rows: usize,
    pub slots: usize,
    pub scales: usize,
}

impl Load {
    pub fn part_bytes(self) -> [usize; 3] {
        [self.slots * size_of::<Slot>(), self.scales * size_of::<f32>(), self.rows * self.pitch()]
    }

    fn pitch(self) -> usize {
        self.row_bytes.next_multiple_of(16)
    }

    /// The parts of `team`'s buffers, for tokens like this.
    pub fn parts(self, team: &Team) -> Result<Parts> {
        let counts = counts_bytes(team.experts as usize, team.ranks as usize);
        let ([slots, scales, _], each) = (self.part_bytes(), self.part_bytes().iter().sum::<usize>());
        let room = (team.buffer_bytes - team.guest_bytes) as usize - counts - 2 * ALIGNMENT;
        let capacity = (room / each).min(1 << 30);
        require!(
            capacity > 0,
            "one token takes {each} bytes, but the group's window has room for {room}; make the group with {}",
            if team.any_shape != 0 { "more bytes" } else { "this `hidden` and `top_k`" }
        );
        let scales_at = counts + (capacity * slots).next_multiple_of(ALIGNMENT);
        Ok(Parts {
            slots: counts as u64,
            scales: scales_at as u64,
            rows: (scales_at + (capacity * scales).next_multiple_of(ALIGNMENT)) as u64,
            pitch: self.pitch() as u32,
            terms: self.rows as u32,
            capacity: capacity as u32,
        })
    }
}

pub(crate) fn counts_bytes(experts: usize, ranks: usize) -> usize {
    ((experts + ranks) * size_of::<u32>()).next_multiple_of(ALIGNMENT)
}
