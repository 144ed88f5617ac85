//! Routing, and its gradient, on a GPU.

use expertway_jit::GpuInfo;

use super::desc::{Backward, Routing, Score};
use crate::base::{Array, Result};
use crate::params::{RouteGradientParams, RouteParams};
use crate::runtime::{Cuda, Entry, Grid, Kernel, MAX_EXPERTS, kernel};

const BLOCK_WARPS: u32 = 4;
const BLOCKS_PER_SM: u32 = 16;
const LEAST_ROOM: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct RouteKernel {
    score: Score,
    ranks_logits: bool,
    /// The most experts that it takes, a power of two.
    room: usize,
}

impl RouteKernel {
    pub(super) fn new(score: Score, ranks_logits: bool, experts: usize) -> Self {
        Self { score, ranks_logits, room: experts.next_power_of_two().max(LEAST_ROOM) }
    }
}

impl Kernel for RouteKernel {
    type Params = RouteParams;

    fn all(_: &GpuInfo) -> Vec<Self> {
        let of_room = |room| Score::ALL.map(|score| [false, true].map(|ranks| Self::new(score, ranks, room)));
        (LEAST_ROOM.ilog2()..=MAX_EXPERTS.ilog2()).map(|power| 1usize << power).flat_map(of_room).flatten().collect()
    }

    fn threads(&self) -> u32 {
        32 * BLOCK_WARPS
    }

    fn entry(&self) -> Entry {
        let Self { score, ranks_logits, room } = *self;
        Entry {
            name: format!("expertway_route_{room}_{}{}", score.name(), if ranks_logits { "" } else { "_by_score" }),
            file: "route/route.cu",
            config: format!(
                "struct Config {{
    static constexpr u32 kScore = k{score:?}, kLaneExperts = {room} / kWarpLanes, kWarps = {BLOCK_WARPS};
    static constexpr bool kRanksLogits = {ranks_logits};
}};
"
            ),
            function: "route_tokens<Config>".into(),
        }
    }
}

/// A warp for each token, as far as the GPU has room.
fn grid(cuda: &Cuda, tokens: u32) -> Grid {
    Grid { blocks: tokens.div_ceil(BLOCK_WARPS).min(cuda.sms * BLOCKS_PER_SM), smem_bytes: 0 }
}

/// # Safety
/// The operands must be memory of this GPU that stays valid until the stream has run the call.
pub(super) unsafe fn run(cuda: &Cuda, routing: &Routing) -> Result<()> {
    let group_size = (routing.logits.cols / routing.groups) as u32;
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
        group_size,
        inverse_group_size: (1u64 << 32).div_ceil(group_size.into()) as u32,
        renormalize: routing.renormalize.into(),
        scale: routing.scale,
    };
    let kernel = RouteKernel::new(routing.score, routing.ranks_logits, routing.logits.cols);
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(kernel, grid(cuda, params.tokens), &params) }
}

kernel!(RouteGradientKernel for RouteGradientParams => ("route/gradient.cu", "route_gradient", 32 * BLOCK_WARPS));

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
    // SAFETY: the caller's promise.
    unsafe { cuda.launch(RouteGradientKernel, grid(cuda, params.tokens), &params) }
}
