//! The GEMM kernels' parameters. `params.cuh` describes each field.

use crate::base::Scales;
use crate::gemm::desc::LowRank;
pub(crate) use crate::params::{
    EpilogueParams, FewRowsParams, GemmParams, LowRankParams, OverlapParams, RingParams, RowParams, ScaleArray,
    Schedule, Slots, SmallMParams, WeightParams, WgradParams,
};

impl From<Option<Scales>> for ScaleArray {
    fn from(scales: Option<Scales>) -> Self {
        let Some(Scales { address, block_lines, strides }) = scales else { return Self::default() };
        let [group_stride, line_stride, k_block_stride] = strides.map(|stride| stride as u64);
        Self { data: address as u64, group_stride, line_stride, k_block_stride, block_lines: block_lines as u32 }
    }
}

impl From<Option<LowRank>> for LowRankParams {
    fn from(low_rank: Option<LowRank>) -> Self {
        let Some(LowRank { rows, weights, group_stride }) = low_rank else { return Self::default() };
        Self {
            rows: rows.address as u64,
            weights: weights.address as u64,
            group_stride: group_stride as u64,
            row_stride: rows.row_stride as u32,
            rank: rows.cols as u32,
        }
    }
}

impl Slots {
    /// One for each lane of a warp.
    pub const MOST: usize = 32;
}
