//! The TMA descriptors of the operands.

use expertway_jit::{TensorMap, TensorMapSpec};

use crate::base::{Matrix, Result};
use crate::gemm::cuda::common::shape::{LINE_BYTES, TILE_N};
use crate::numeric::DType;
use crate::quant::packed::layout::STRIP_OUTPUTS;
use crate::quant::weights::Weights;
use crate::runtime::Cuda;

/// Boxes of `box_lines` lines.
fn lines((address, dtype): (usize, DType), dims: [usize; 3], strides: [usize; 2], box_lines: u32) -> TensorMapSpec {
    TensorMapSpec {
        address: address as u64,
        element_bytes: dtype.bytes() as u32,
        dims: dims.map(|size| size as u64),
        stride_bytes: strides.map(|stride| (stride * dtype.bytes()) as u64),
        box_dims: [LINE_BYTES / dtype.bytes() as u32, box_lines, 1],
        swizzled: true,
        fetches_wide: false,
    }
}

/// With many rows, the wider fetch pays in long lines that it divides evenly.
fn for_many_rows(cuda: &Cuda, spec: TensorMapSpec) -> Result<TensorMap> {
    let fetches_wide = spec.stride_bytes[0] >= 2048 && (spec.address | spec.stride_bytes[0]).is_multiple_of(256);
    Ok(cuda.gpu().tensor_map(&TensorMapSpec { fetches_wide, ..spec })?)
}

/// Boxes of `box_lines` lines.
pub fn tensor_map(
    cuda: &Cuda,
    start: (usize, DType),
    dims: [usize; 3],
    strides: [usize; 2],
    box_lines: u32,
) -> Result<TensorMap> {
    for_many_rows(cuda, lines(start, dims, strides, box_lines))
}

/// `packed_blocks` is how many k-blocks of packed weights make one of the GEMM's.
fn weights_spec(weights: &Weights, packed_blocks: u32) -> TensorMapSpec {
    let Weights { address, dtype, inputs, outputs, groups, stride, group_stride, .. } = *weights;
    if let Some(layout) = weights.packing().map(|packing| packing.layout()) {
        // A box holds one k-block of eight strips.
        let (strip_bytes, strips) = (STRIP_OUTPUTS * layout.line_bytes, layout.padded_outputs / STRIP_OUTPUTS);
        return TensorMapSpec {
            address: address as u64,
            element_bytes: 4,
            dims: [layout.k_blocks * strip_bytes / 4, strips, groups].map(|size| size as u64),
            stride_bytes: [layout.k_blocks * strip_bytes, group_stride].map(|stride| stride as u64),
            box_dims: [packed_blocks * strip_bytes as u32 / 4, TILE_N / 2 / STRIP_OUTPUTS as u32, 1],
            swizzled: false,
            fetches_wide: false,
        };
    }
    let dims = if weights.transposed { [outputs, inputs, groups] } else { [inputs, outputs, groups] };
    lines((address, dtype), dims, [stride, group_stride], TILE_N / 2)
}

pub fn weights_map(cuda: &Cuda, weights: &Weights, packed_blocks: u32) -> Result<TensorMap> {
    for_many_rows(cuda, weights_spec(weights, packed_blocks))
}

/// For the few-rows kernel, which has enough loads in flight without the wider fetch.
pub fn streamed_weights_map(cuda: &Cuda, weights: &Weights) -> Result<TensorMap> {
    Ok(cuda.gpu().tensor_map(&weights_spec(weights, 2))?)
}

pub fn rows_map(cuda: &Cuda, x: &Matrix, box_rows: u32) -> Result<TensorMap> {
    tensor_map(cuda, (x.address, x.dtype), [x.cols, x.rows, 1], [x.row_stride, x.row_stride * x.rows], box_rows)
}
