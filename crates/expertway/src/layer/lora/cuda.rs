//! Launches LoRA's kernels. They trust the types and shapes of their arguments, which the layer has checked.

use super::rows::Rows;
use crate::base::{Array, Matrix, Result, Tensor, TensorMut, require};
use crate::gemm::{LowRank, Operand};
use crate::groups::most_tiles;
use crate::params::{LoraPackParams, LoraWgradParams, ShrinkParams, SortedRows};
use crate::runtime::{Cuda, Grid, Half, Kernel, half_kernel};

const THREADS: u32 = 128;
/// A block's share, as in `shrink.cu` and `wgrad.cu`.
const SHRINK_ROWS: u32 = 64;
const WGRAD_COLUMNS: usize = 64;

half_kernel!(LoraPackKernel for LoraPackParams => ("layer/lora/pack.cu", "lora_pack", THREADS), least_blocks: 1);
half_kernel!(ShrinkKernel for ShrinkParams => ("layer/lora/shrink.cu", "lora_shrink", THREADS), least_blocks: 3);
half_kernel!(LoraWgradKernel for LoraWgradParams => ("layer/lora/wgrad.cu", "lora_wgrad", THREADS), least_blocks: 5);

fn array(tensor: Tensor<'_>) -> Array {
    let (_, [_, row_stride, _]) = tensor.in_three_dimensions();
    Array::from(&Matrix { row_stride, ..Matrix::dense(tensor.address, tensor.dtype(), 0, 0) })
}

fn address(tensor: Option<Tensor<'_>>) -> u64 {
    tensor.map_or(0, |tensor| tensor.address as u64)
}

fn sorted(rows: &Rows<'_>, x: Operand<'_>) -> SortedRows {
    SortedRows {
        values: array(x.data),
        gather: address(x.gather),
        counts: rows.counts.address as u64,
        experts: rows.counts.shape()[0] as u32,
        rows: x.rows() as u32,
        pieces: (x.data.shape()[1] / 8) as u32,
    }
}

unsafe fn launch<K: Kernel>(cuda: &Cuda, kernel: K, blocks: usize, params: &K::Params) -> Result<()> {
    require!(blocks < 1 << 31, "`lora` needs {blocks} blocks, but at most 2^31 fit; use a lower rank or fewer tokens");
    let grid = Grid { blocks: blocks as u32, smem_bytes: 0 };
    // SAFETY: the caller's promise.
    if blocks == 0 { Ok(()) } else { unsafe { cuda.launch(kernel, grid, params) } }
}

pub(super) fn pack(cuda: &Cuda, factor: Tensor<'_>, TensorMut(out): TensorMut<'_>) -> Result<()> {
    let ([experts, lines, columns], _) = out.in_three_dimensions();
    let (out, pieces, kernel) = (out.address as u64, columns / 8, LoraPackKernel(Half::of(out.dtype())));
    let params = LoraPackParams { factor: factor.into(), out, lines: lines as u32, pieces: pieces as u32 };
    // SAFETY: a view of GPU memory promises that it stays valid until the stream is done with it.
    unsafe { launch(cuda, kernel, experts * (lines * pieces).div_ceil(THREADS as usize), &params) }
}

/// `factor` has been packed, and has `adapter_rank` ranks for each adapter.
pub(super) fn shrink(
    cuda: &Cuda,
    rows: &Rows<'_>,
    (x, factor): (Operand<'_>, Tensor<'_>),
    (scale, adapter_rank): (f32, usize),
    TensorMut(out): TensorMut<'_>,
) -> Result<()> {
    let ([experts, rank, _], _) = factor.in_three_dimensions();
    let params = ShrinkParams {
        x: sorted(rows, x),
        factor: factor.address as u64,
        out: array(out),
        adapter_ids: rows.adapter_ids.map(array).unwrap_or_default(),
        token_of_row: rows.token_of_row.address as u64,
        adapters: rows.adapters as u32,
        adapter_rank: adapter_rank as u32,
        rank: rank as u32,
        scale,
    };
    let blocks = most_tiles(x.rows(), experts, SHRINK_ROWS) * (rank / LowRank::RANK_STEP);
    // SAFETY: as above, and `rows` vouches for the gather.
    unsafe { launch(cuda, ShrinkKernel(Half::of(rows.dtype)), blocks, &params) }
}

pub(super) fn wgrad(
    cuda: &Cuda,
    rows: &Rows<'_>,
    (shrunk, row_weights): (Tensor<'_>, Option<Tensor<'_>>),
    x: Operand<'_>,
    TensorMut(out): TensorMut<'_>,
) -> Result<()> {
    let ([experts, rank, columns], _) = out.in_three_dimensions();
    let params = LoraWgradParams {
        x: sorted(rows, x),
        shrunk: array(shrunk),
        row_weights: address(row_weights),
        out: out.into(),
    };
    let blocks = experts * columns.div_ceil(WGRAD_COLUMNS) * rank.div_ceil(LowRank::RANK_STEP);
    // SAFETY: as above, and `rows` vouches for the gather.
    unsafe { launch(cuda, LoraWgradKernel(Half::of(rows.dtype)), blocks, &params) }
}
