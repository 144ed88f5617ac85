//! The sizes of a kernel's tile and block, which every planner gives.

/// The N of the tile of weights that one warpgroup multiplies.
pub const TILE_N: u32 = 128;
/// What a pipeline stage holds of each output and each row: one k-block.
pub const LINE_BYTES: u32 = 128;
/// The epilogue's staging buffers for sixteen rows, two for each of two warpgroups.
pub const STAGING_BYTES: u32 = 2 * 2 * 16 * (LINE_BYTES + 16);
/// What the system keeps of an SM's shared memory for each block.
pub const RESERVED_BYTES: u32 = 1024;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    /// The most rows that a block takes at once.
    pub tile_m: u32,
    pub tile_n: u32,
    pub threads: u32,
    pub smem_bytes: u32,
    /// The blocks of a cluster, which split its rows.
    pub cluster_blocks: u32,
}

impl Shape {
    /// The most rows that a cluster takes at once.
    pub fn cluster_m(&self) -> u32 {
        self.tile_m * self.cluster_blocks
    }
}
