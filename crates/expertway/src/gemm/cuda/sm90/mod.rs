//! Plans for Hopper's kernel for many rows.

pub(super) mod tensor_maps;

use expertway_jit::GpuInfo;

use super::common::operands::{ActivationQuant, MainLoop, Operands, RowOrder};
use super::common::problem::Problem;
use super::common::shape::{LINE_BYTES, STAGING_BYTES, Shape, TILE_N};

pub const MATH_WARPS: u32 = 8;
/// What tells the producers, and then the math warpgroups, which tile a stage starts.
const TASK_BYTES: u32 = 8 + 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub operands: Operands,
    /// 2 if they multicast their weights, and otherwise 1.
    cluster_blocks: u32,
    tile_m: u32,
    stages: u32,
    /// The rows that one TMA copy moves.
    pub box_rows: u32,
    /// The results that are staged at once, in steps of sixteen rows.
    staged_steps: u32,
}

impl Plan {
    /// The plans for fewer and for more rows. Only FP8 and wgrad have two.
    pub fn candidates(gpu: &GpuInfo, operands: Operands) -> [Self; 2] {
        let deepest = |cluster_blocks, tile_m, box_rows, staged_steps| {
            let plan = |stages| Self { operands, cluster_blocks, tile_m, stages, box_rows, staged_steps };
            (3..=8).rev().map(plan).find(|plan| plan.shape().smem_bytes <= gpu.smem_per_block).unwrap_or(plan(2))
        };
        match operands.main_loop {
            // 176 is the most that leaves room for four stages.
            MainLoop::Plain => [deepest(2, 176, 88, 1); 2],
            // These have the most rows that leave registers for decoded weights, and with FP8 rows for a k-block's sums.
            MainLoop::Packed(_) => {
                [deepest(1, if operands.quant == ActivationQuant::Fp8 { 112 } else { 160 }, 16, 1); 2]
            }
            MainLoop::Fp8 | MainLoop::Wgrad => [deepest(1, 128, 16, 2), deepest(2, 128, 64, 2)],
        }
    }

    pub fn choose(gpu: &GpuInfo, sms: u32, problem: &Problem) -> Self {
        let [fewer, more] = Self::candidates(gpu, problem.operands);
        // Grouped FP8 uses no clusters: each group's last cluster would be partly idle.
        let wastes_rows = problem.operands.row_order() == Some(RowOrder::Natural) && problem.groups > 1;
        let fits = problem.fits(fewer.tile_m, fewer.tile_m * 3 / 4);
        if fits || wastes_rows || sms < more.cluster_blocks { fewer } else { more }
    }

    pub fn resident_blocks(&self, sms: u32) -> u32 {
        sms - sms % self.cluster_blocks
    }

    pub fn shape(&self) -> Shape {
        let Self { operands, cluster_blocks, tile_m, stages, staged_steps, .. } = *self;
        let tile_n = 2 * TILE_N;
        let scales =
            4 * operands.row_order().map_or(0, |order| tile_m + if order == RowOrder::Natural { tile_n } else { 0 });
        let stage = tile_n * operands.output_bytes() + tile_m * LINE_BYTES + scales + TASK_BYTES;
        let smem_bytes = stages * stage + staged_steps * STAGING_BYTES + 2 * stages * 8;
        Shape { tile_m, tile_n, threads: 384, smem_bytes, cluster_blocks }
    }

    /// Its own members of the kernel's `Config`.
    pub fn config(&self) -> String {
        let (Self { stages, box_rows, staged_steps, .. }, cluster) = (*self, self.cluster_blocks > 1);
        format!(
            "static constexpr u32 kStages = {stages}, kStagedSteps = {staged_steps}, kBoxRows = {box_rows};
    static constexpr bool kCluster = {cluster};"
        )
    }
}
