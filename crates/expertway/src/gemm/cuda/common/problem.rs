//! All that a plan depends on, apart from the GPU.

use super::operands::{MainLoop, Operands};
use crate::gemm::desc::Projection;
use crate::numeric::DType;
use crate::runtime::Capabilities;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub operands: Operands,
    /// Those of the small-M kernel, for which a cast would only add to the time of 4-bit weights.
    pub small_m_operands: Operands,
    /// The rows of all groups. Only the device knows how they are spread.
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub groups: usize,
    /// Of a result row.
    pub width: usize,
    /// Whether the weights are stored as `[K, N]`.
    pub transposed: bool,
    pub allows_small_m: bool,
}

impl Problem {
    /// For `m` rows of `dtype`.
    pub fn new(projection: &Projection, dtype: DType, m: usize, capabilities: Capabilities) -> Self {
        let (weights, width) = (&projection.weights, projection.width());
        let (n, k, groups, transposed) = (weights.outputs, weights.inputs, weights.groups, weights.transposed);
        let operands = Operands::of(weights, dtype, capabilities);
        let small_m_operands = Operands::new(MainLoop::of(weights, dtype), capabilities);
        Self { operands, small_m_operands, m, n, k, groups, width, transposed, allows_small_m: true }
    }

    /// The most rows with which one tile of `tile_m` rows is likely to hold each group. A mean of at most `mean_m` rows
    /// leaves room for uneven groups.
    pub fn most_fitting(&self, tile_m: u32, mean_m: u32) -> usize {
        (self.groups * mean_m as usize).max(tile_m as usize)
    }

    pub fn fits(&self, tile_m: u32, mean_m: u32) -> bool {
        self.m <= self.most_fitting(tile_m, mean_m)
    }
}
