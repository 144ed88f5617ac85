//! The GEMM kernels' parameters. `params.cuh` describes each field.

use crate::base::Scales;
pub(crate) use crate::params::{
    EpilogueParams, FewRowsParams, GemmParams, OverlapParams, RingParams, RowParams, ScaleArray, Schedule, Slots,
    SmallMParams, WeightParams, WgradParams,
};

impl From<Option<Scales>> for ScaleArray {
    fn from(scales: Option<Scales>) -> Self {
        let Some(Scales { address, block_lines, strides }) = scales else { return Self::default() };
        let [group_stride, line_stride, k_block_stride] = strides.map(|stride| stride as u64);
        Self { data: address as u64, group_stride, line_stride, k_block_stride, block_lines: block_lines as u32 }
    }
}

impl Slots {
    /// One for each lane of a warp.
    pub const MOST: usize = 32;
}
