//! How a step divides a buffer, and how many tokens fit.

use super::window::Comm;
use crate::base::{Result, require};
pub(crate) use crate::params::{BufferLayout, Slot};
use crate::runtime::MAX_TOP_K;

/// Each part of a window starts on a multiple of this.
pub(crate) const ALIGNMENT: usize = 256;
/// The bytes of weights that a partial sum carries after its row: one for each of the most slots.
pub(crate) const CARRIED_BYTES: usize = MAX_TOP_K * size_of::<f32>();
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
