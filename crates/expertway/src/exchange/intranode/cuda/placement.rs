//! How the work of `placement.cu` is divided.

use crate::exchange::layout::Comm;

/// The warps of each block, in all kernels of the exchange.
pub(super) const BLOCK_WARPS: u32 = 32;
/// The shared memory in which a block's warps count.
const COUNTER_BYTES: u32 = 48 << 10;
/// Up to this many passes of each warp, `wait_to_send` alone is quicker than two more launches.
const ONE_BLOCK_PASSES: usize = 8;
/// Each part adds up the counts of all before it, so more or smaller parts gain nothing.
const PART_PASSES: usize = 2;
const MOST_PARTS: usize = 32;

pub(crate) struct Placement {
    /// With 1, `wait_to_send` places the slots itself.
    pub(super) most_parts: u32,
    pub(super) most_warps: u32,
    pub(super) warp_bytes: u32,
}

impl Placement {
    pub fn new(comm: &Comm, slots: usize) -> Self {
        let warp_bytes = 4 * (comm.experts + comm.ranks);
        let most_warps = (COUNTER_BYTES / warp_bytes).clamp(1, BLOCK_WARPS);
        let passes = slots.div_ceil(32 * most_warps as usize);
        let most_parts = if passes <= ONE_BLOCK_PASSES { 1 } else { passes.div_ceil(PART_PASSES).min(MOST_PARTS) };
        Self { most_parts: most_parts as u32, most_warps, warp_bytes }
    }

    /// The size of `part_counts`.
    pub fn scratch_bytes(&self) -> usize {
        if self.most_parts == 1 { 0 } else { (self.most_parts * (self.warp_bytes + 4)) as usize }
    }
}
