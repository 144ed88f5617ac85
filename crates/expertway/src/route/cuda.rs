//! Routing, and its gradient, on a GPU.

use super::desc::{Backward, Routing};
use crate::base::{Array, Result};
use crate::params::{RouteGradientParams, RouteParams};
use crate::runtime::{Cuda, Grid, kernel};

const BLOCK_WARPS: u32 = 4;
const BLOCKS_PER_SM: u32 = 16;

kernel!(RouteKernel for RouteParams => ("route/route.cu", "route_tokens", 32 * BLOCK_WARPS));

/// # Safety
/// The operands must be memory of this GPU that stays valid until the stream has run the call.
pub(super) unsafe fn run(cuda: &Cuda, routing: &Routing) -> Result<()> {
    let params = RouteParams {
        logits: Array::from(&routing.logits),
        bias: routing.bias.as_ref().map(Array::from).unwrap_or_default(),
        ids: Array::from(&routing.ids),
        weights: routing.weights.address as u64,
        tokens: routing.logits.rows as u32,
        experts: routing.logits.cols as u32,
        top_k: routing.ids.cols as u32,
        groups: routing.groups as u32,
        keep_groups: routing.keep_groups as u32,
        score: routing.score as u32,
        renormalize: routing.renormalize.into(),
        ranks_logits: routing.ranks_logits().into(),
        scale: routing.scale,
    };
    let grid = Grid {
        blocks: params.tokens.div_ceil(BLOCK_WARPS).min(cuda.sms * BLOCKS_PER_SM),
        smem_bytes: BLOCK_WARPS * (params.experts + params.groups) * 4,
    };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(RouteKernel, grid, &params) }
}

kernel!(RouteGradientKernel for RouteGradientParams => ("route/route.cu", "route_gradient", 32 * BLOCK_WARPS));

/// # Safety
/// As for [`run`].
pub(super) unsafe fn run_gradient(cuda: &Cuda, backward: &Backward) -> Result<()> {
    let params = RouteGradientParams {
        logits: Array::from(&backward.logits),
        ids: Array::from(&backward.ids),
        grads: Array::from(&backward.grads),
        out: Array::from(&backward.out),
        tokens: backward.logits.rows as u32,
        experts: backward.logits.cols as u32,
        top_k: backward.ids.cols as u32,
        score: backward.score as u32,
        renormalize: backward.renormalize.into(),
        scale: backward.scale,
    };
    let grid = Grid { blocks: params.tokens.div_ceil(BLOCK_WARPS).min(cuda.sms * BLOCKS_PER_SM), smem_bytes: 0 };
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(RouteGradientKernel, grid, &params) }
}
