//! The GEMM kernels' parameters. `params.cuh` describes each field.

use expertway_jit::{TensorMap, params};

use crate::base::{ActivationParams, Array, Scales};
use crate::groups::TileTable;
use crate::numeric::ScaleRule;
use crate::quant::packed::cuda::PackedParams;

params! {
    pub(crate) struct Schedule {
        pub table: TileTable,
        pub tile_counter: u64,
        pub rows: u32,
        pub n_tiles: u32,
        pub dense_groups: u32,
    }
    nests TileTable
}

params! {
    /// The default is no scales.
    pub(crate) struct ScaleArray {
        data: u64,
        group_stride: u64,
        line_stride: u64,
        k_block_stride: u64,
        block_lines: u32,
    }
}

impl From<Option<Scales>> for ScaleArray {
    fn from(scales: Option<Scales>) -> Self {
        let Some(Scales { address, block_lines, strides }) = scales else { return Self::default() };
        let [group_stride, line_stride, k_block_stride] = strides.map(|stride| stride as u64);
        Self { data: address as u64, group_stride, line_stride, k_block_stride, block_lines: block_lines as u32 }
    }
}

params! {
    /// The default is for a GEMM whose rows are in its table.
    pub(crate) struct Slots {
        pub ids: Array,
        pub rows: u64,
        pub count: u32,
        pub top_k: u32,
        pub groups: u32,
    }
}

impl Slots {
    /// One for each lane of a warp.
    pub const MOST: usize = 32;
}

params! {
    pub(crate) struct WeightParams {
        pub data: u64,
        pub stride: u64,
        pub group_stride: u64,
        pub scales: ScaleArray,
    }
}

params! {
    pub(crate) struct RowParams {
        pub data: u64,
        pub gather: u64,
        pub scales: ScaleArray,
        pub stride: u32,
    }
}

params! {
    pub(crate) struct EpilogueParams {
        pub bias: Array,
        pub sums: Array,
        pub out: Array,
        pub row_addresses: u64,
        pub cast_scales: ScaleArray,
        pub activation: ActivationParams,
        pub cast_rule: ScaleRule,
        pub width: u32,
        pub out_aligned: u32,
        pub activates: u32,
        pub rounds_to_bf16: u32,
        pub gating: u32,
    }
    nests ActivationParams, ScaleRule
}

params! {
    pub(crate) struct WgradParams {
        pub extents: u64,
        pub out_group_stride: u64,
        pub out_transposed: u32,
    }
}

params! {
    pub(crate) struct SmallMParams {
        pub slots: Slots,
        pub starts_early: u32,
        pub splits: u32,
    }
    nests Slots
}

params! {
    pub(crate) struct GemmParams {
        pub weights_map: TensorMap,
        pub rows_map: TensorMap,
        pub weights: WeightParams,
        pub packed: PackedParams,
        pub x: RowParams,
        pub epilogue: EpilogueParams,
        pub schedule: Schedule,
        pub wgrad: WgradParams,
        pub small_m: SmallMParams,
        pub k: u32,
        pub n: u32,
        pub coarse_scales: u32,
    }
    nests ScaleArray, WeightParams, PackedParams, RowParams, EpilogueParams, Schedule, WgradParams, SmallMParams
}
