//! What GPU kernels are told of low-bit weights.

use super::Packing;
use super::layout::MIN_GROUP_SIZE;
use crate::base::{Array, Matrix};
use crate::numeric::DType;
pub(crate) use crate::params::PackedParams;
use crate::quant::codec::Scaling;

impl PackedParams {
    /// For `groups` matrices that start at `address` and lie `group_stride` bytes apart.
    pub fn new(packing: Packing, address: usize, groups: usize, group_stride: usize) -> Self {
        let (layout, Packing { scale_dtype: dtype, outputs: cols, .. }) = (packing.layout(), packing);
        let array = |offset, dtype: DType| {
            let row_stride = group_stride / dtype.bytes();
            Array::from(&Matrix { address: address + offset, dtype, rows: groups, cols, row_stride })
        };
        Self {
            scales: array(layout.scales, dtype),
            output_scales: match packing.scaling() {
                Scaling::PerRow => array(layout.scales, dtype),
                Scaling::Nv => array(layout.global_scales, DType::F32),
                Scaling::PerGroup | Scaling::Mx => Array::default(),
            },
            zeros_offset: (layout.zeros - layout.scales) as u64,
            positions_offset: if packing.reordered { (layout.positions - layout.scales) as u64 } else { 0 },
            scale_row_bytes: layout.scale_row_bytes as u32,
            group_halves: (packing.group_size / MIN_GROUP_SIZE) as u32,
            padded_outputs: layout.padded_outputs as u32,
            k_blocks: layout.k_blocks as u32,
            bits: packing.element().bits as u32,
            exponent_bits: packing.element().exponent_bits,
            zeros: packing.zeros as u32,
        }
    }
}
