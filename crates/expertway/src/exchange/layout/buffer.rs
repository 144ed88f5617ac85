//! How a step divides a buffer, and how many tokens fit.

use expertway_jit::params;

use super::window::Comm;
use crate::base::{Result, require};
use crate::runtime::MAX_TOP_K;

/// Each part of a window starts on a multiple of this.
pub(crate) const ALIGNMENT: usize = 256;
/// The bytes of weights that a partial sum carries after its row: one for each of the most slots.
pub(crate) const CARRIED_BYTES: usize = MAX_TOP_K * size_of::<f32>();
params! {
    /// One of a token's slots, as its source sees it.
    pub(crate) struct Slot {
        // -1 if the slot is unused.
        pub expert: i32,
        // How many of the source's earlier slots name this expert.
        pub expert_offset: u32,
        // How many of the source's earlier tokens go to this expert's rank.
        pub token_offset: u32,
        pub weight: f32,
    }
}

params! {
    /// How a step divides a buffer.
    ///
    /// A dispatch stages in the sender's buffer: a count for each expert and then for each rank; and for each token its
    /// slots, those that it carries, any `Metadata`, its scales and its row. A combine pushes `partials` rows for each
    /// token into its source rank's buffer, each followed by the weights that it carries.
    pub(crate) struct BufferLayout {
        pub slots: u64,
        pub scales: u64,
        pub rows: u64,
        pub pitch: u32,
        pub partials: u32,
        // The tokens of one rank that fit. A larger batch goes in rounds.
        pub capacity: u32,
    }
}

/// What one token takes up in a buffer.
#[derive(Clone, Copy)]
pub(crate) struct TokenLayout {
    pub row_bytes: usize,
    pub rows: usize,
    pub slots: usize,
    pub scales: usize,
}

impl TokenLayout {
    pub fn of_combine(row_bytes: usize, rows: usize) -> Self {
        Self { row_bytes, rows, slots: 0, scales: 0 }
    }

    pub fn part_bytes(self) -> [usize; 3] {
        [self.slots * size_of::<Slot>(), self.scales * size_of::<f32>(), self.rows * self.pitch()]
    }

    fn pitch(self) -> usize {
        self.row_bytes.next_multiple_of(16)
    }

    /// The layout of `comm`'s buffers, for tokens like this.
    pub fn layout(self, comm: &Comm) -> Result<BufferLayout> {
        let counts = counts_bytes(comm.experts as usize, comm.ranks as usize);
        let ([slots, scales, _], each) = (self.part_bytes(), self.part_bytes().iter().sum::<usize>());
        let free = (comm.buffer_bytes - comm.relay_bytes) as usize - counts - 2 * ALIGNMENT;
        let capacity = (free / each).min(1 << 30);
        require!(
            capacity > 0,
            "one token takes {each} bytes, but the group's window has room for {free}; make the group with {}",
            if comm.sized_in_bytes != 0 { "more bytes" } else { "this `hidden` and `top_k`" }
        );
        let scales_at = counts + (capacity * slots).next_multiple_of(ALIGNMENT);
        Ok(BufferLayout {
            slots: counts as u64,
            scales: scales_at as u64,
            rows: (scales_at + (capacity * scales).next_multiple_of(ALIGNMENT)) as u64,
            pitch: self.pitch() as u32,
            partials: self.rows as u32,
            capacity: capacity as u32,
        })
    }
}

pub(crate) fn counts_bytes(experts: usize, ranks: usize) -> usize {
    ((experts + ranks) * size_of::<u32>()).next_multiple_of(ALIGNMENT)
}
