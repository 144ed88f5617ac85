//! A wgrad as a launch of the GEMM: the sorted operand stands for the weights, the other one's columns for
//! the rows, and a group's rows for the inputs.

use super::{
    Gemm, GemmKernel, MainLoop, Plan, TileTable,
    launch::{launch, rows_map, tensor_map, weights_map},
};
use crate::{
    base::{error::Result, matrix::Matrix, scratch::Scratch},
    gemm::{GemmDesc, Projection, WgradDesc},
    groups::schedule::{EXTENT_BYTES, extents_from_counts},
    quant::weights::Weights,
    runtime::{cuda::Cuda, device::Backend},
};

/// The rows in a step of 16-bit operands.
const STEP_ROWS: usize = 64;

fn extents(desc: &WgradDesc, scratch: &mut Scratch) -> u64 {
    desc.counts.map_or(0, |counts| scratch.take(counts.cols * EXTENT_BYTES))
}

pub(in crate::gemm) fn scratch_bytes(desc: &WgradDesc) -> usize {
    Scratch::measure(|scratch| extents(desc, scratch))
}

/// # Safety
/// The operands, and [`scratch_bytes`] at `scratch`, must be memory of this GPU that stays valid until the stream has
/// run the call.
pub(in crate::gemm) unsafe fn run(cuda: &Cuda, desc: &WgradDesc, scratch: usize) -> Result<()> {
    let WgradDesc { mut sorted, mut other, gather, scales, counts, out } = *desc;
    let (main_loop, rows) =
        if scales.is_some() { (MainLoop::Scaled, sorted.cols) } else { (MainLoop::Wgrad, sorted.rows) };
    if rows == 0 {
        // Nothing is read, but a tensor map needs an address and a size.
        let stand_in = |matrix: Matrix| Matrix { address: out.address, rows: 1, cols: 16, row_stride: 16, ..matrix };
        (sorted, other) = (stand_in(sorted), stand_in(other));
    }
    let weights =
        Weights { outputs: out.inputs, inputs: rows.max(1), transposed: scales.is_none(), ..Weights::plain(&sorted) };
    let weights = weights.with_scales(scales.map(|[scales, _]| scales));
    let plan = Plan::choose(cuda.info(), cuda.sms, main_loop, out.outputs, 1);
    let gemm = GemmDesc::new(other, Projection::plain(weights, None));
    let gemm = GemmDesc { x_scales: scales.map(|[_, scales]| scales), gather, ..gemm };
    let matrix =
        Matrix { address: out.address, dtype: out.dtype, rows: out.outputs, cols: out.inputs, row_stride: out.stride };
    let table = TileTable::dense(plan.cluster_m(), out.outputs);
    let mut params = Gemm::new(plan, table, gemm, (matrix, out.dtype)).params();
    params.k = rows as u32;
    params.extents = extents(desc, &mut Scratch::at(scratch));
    params.out_group_stride = out.group_stride as u64;
    params.out_transposed = out.transposed.into();
    params.coarse_scales = scales.is_some_and(|[_, scales]| scales.strides[1] == 0).into();
    params.schedule.dense_groups = out.groups as u32;
    if scales.is_some() {
        params.weights_map = weights_map(cuda, &Weights { group_stride: sorted.rows * sorted.row_stride, ..weights })?;
        params.rows_map = rows_map(cuda, &other, plan.box_rows)?;
    } else if plan.backend == Backend::Hopper {
        // The box at (x, n - STEP_ROWS, row) holds zeros and then n rows from `row` on, wherever a group ends.
        let (start, dims) = ((sorted.address, sorted.dtype), [sorted.cols, STEP_ROWS, sorted.rows]);
        params.weights_map = tensor_map(cuda, start, dims, [sorted.row_stride; 2], STEP_ROWS as u32)?;
    }
    // SAFETY: the caller's promise. The extents are filled first, on the same stream.
    unsafe {
        if let Some(counts) = &counts {
            extents_from_counts(cuda, counts, rows, params.extents)?;
        }
        launch(cuda, GemmKernel::for_wgrad(plan, desc), &params)
    }
}
