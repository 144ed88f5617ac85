//! All that a plan depends on, apart from the GPU.

use super::operands::Operands;
use crate::gemm::desc::Projection;
use crate::numeric::DType;
use crate::quant::packed::layout::MIN_GROUP_SIZE;
use crate::runtime::Capabilities;

/// The few-rows kernel finds an input's group with a reciprocal. That is exact if K times the group size is at most this.
const RECIPROCAL_RANGE: usize = (1 << 31) * MIN_GROUP_SIZE * MIN_GROUP_SIZE;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Problem {
    pub operands: Operands,
    /// Those that it has if it [`keeps_activations`](Self::keeps_activations).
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
    /// The few-rows kernel reads no E5M2, and no packed weights beyond [`RECIPROCAL_RANGE`].
    pub allows_few_rows: bool,
    /// Whether a row must get the same bits whatever `m` is.
    pub batch_invariant: bool,
}

impl Problem {
    /// For `m` rows of `dtype`.
    pub fn new(projection: &Projection, dtype: DType, m: usize, capabilities: Capabilities) -> Self {
        let (weights, width) = (&projection.weights, projection.width());
        let (n, k, groups, transposed) = (weights.outputs, weights.inputs, weights.groups, weights.transposed);
        let operands = Operands::of(weights, dtype, capabilities);
        let small_m_operands = Operands::unasked(weights, dtype, capabilities);
        let finds_groups = weights.packing().is_none_or(|packing| k * packing.group_size <= RECIPROCAL_RANGE);
        Self {
            operands,
            small_m_operands,
            m,
            n,
            k,
            groups,
            width,
            transposed,
            allows_small_m: true,
            allows_few_rows: dtype != DType::F8E5M2 && finds_groups,
            batch_invariant: false,
        }
    }

    /// The most rows of `groups` groups for which a cast would only add to the time of 4-bit weights.
    pub fn most_uncast(groups: usize) -> usize {
        (4 * groups).max(8)
    }

    pub fn keeps_activations(&self) -> bool {
        self.allows_small_m && !self.batch_invariant && self.m <= Self::most_uncast(self.groups)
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
