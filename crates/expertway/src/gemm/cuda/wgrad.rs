//! A weight gradient (wgrad) as a launch of the GEMM. Operand `b` stands for the weights, the columns of `a`
//! are M, and a group's rows are K.

use super::common::operands::{MainLoop, Operands};
use super::common::params::WgradParams;
use super::common::problem::Problem;
use super::kernel::GemmKernel;
use super::launch::{Gemm, launch};
use super::plan::Plan;
use super::sm90::tensor_maps::{rows_map, tensor_map, weights_map};
use crate::base::{Matrix, Result, Scratch};
use crate::gemm::desc::{GemmDesc, Projection, WgradDesc};
use crate::groups::{EXTENT_BYTES, TileTable, extents_from_counts};
use crate::quant::weights::Weights;
use crate::runtime::Cuda;

/// The rows in a k-block of 16-bit operands.
const BLOCK_K: usize = 64;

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
    let WgradDesc { mut b, mut a, gather, scales, counts, out, adds } = *desc;
    let (main_loop, rows) = if scales.is_some() { (MainLoop::Fp8, b.cols) } else { (MainLoop::Wgrad, b.rows) };
    if rows == 0 {
        // Nothing is read, but a tensor map needs an address and a size.
        let stand_in = |matrix: Matrix| Matrix { address: out.address, rows: 1, cols: 16, row_stride: 16, ..matrix };
        (b, a) = (stand_in(b), stand_in(a));
    }
    let weights =
        Weights { outputs: out.inputs, inputs: rows.max(1), transposed: scales.is_none(), ..Weights::plain(&b) };
    let weights = weights.with_scales(scales.map(|[scales, _]| scales));
    let (projection, operands) = (Projection::plain(weights, None), Operands::new(main_loop, cuda.capabilities()));
    let problem = Problem::new(&projection, a.dtype, out.outputs, cuda.capabilities());
    let plan = Plan::choose(
        cuda.info(),
        cuda.sms,
        &Problem { operands, allows_small_m: false, allows_few_rows: false, ..problem },
    );
    let gemm = GemmDesc { x_scales: scales.map(|[_, scales]| scales), gather, ..GemmDesc::new(a, projection) };
    let matrix =
        Matrix { address: out.address, dtype: out.dtype, rows: out.outputs, cols: out.inputs, row_stride: out.stride };
    let table = TileTable::dense(plan.shape().cluster_m(), out.outputs);
    let mut params = Gemm::new(plan, table, gemm, (matrix, out.dtype)).params();
    params.k = rows as u32;
    let (extents, out_group_stride) = (extents(desc, &mut Scratch::at(scratch)), out.group_stride as u64);
    params.wgrad = WgradParams { extents, out_group_stride, out_transposed: out.transposed.into(), adds: adds.into() };
    params.coarse_scales = scales.is_some_and(|[_, scales]| scales.strides[1] == 0).into();
    params.schedule.dense_groups = out.groups as u32;
    if let (Plan::Sm90(plan), Some(_)) = (plan, scales) {
        params.weights_map = weights_map(cuda, &Weights { group_stride: b.rows * b.row_stride, ..weights }, 1)?;
        params.rows_map = rows_map(cuda, &a, plan.box_rows)?;
    } else if let Plan::Sm90(_) = plan {
        // The box at (x, n - BLOCK_K, row) holds zeros and then n rows from `row` on, wherever a group ends.
        let (start, dims) = ((b.address, b.dtype), [b.cols, BLOCK_K, b.rows]);
        params.weights_map = tensor_map(cuda, start, dims, [b.row_stride; 2], BLOCK_K as u32)?;
    }
    // SAFETY: the caller's promise. The extents are filled first, on the same stream.
    unsafe {
        if let Some(counts) = &counts {
            extents_from_counts(cuda, counts, rows, extents)?;
        }
        launch(cuda, plan, GemmKernel::wgrad(plan, a.dtype), &params)
    }
}
