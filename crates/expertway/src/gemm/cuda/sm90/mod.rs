//! Plans for the TMA and WGMMA kernel.

pub(super) mod tensor_maps;

use expertway_jit::GpuInfo;

use super::common::operands::{ActivationQuant, MainLoop, Operands, RowOrder};
use super::common::problem::Problem;
use super::common::shape::{LINE_BYTES, RESERVED_BYTES, Shape, TILE_N};

/// The epilogue's staging buffers for sixteen rows, two for each of two warpgroups.
const STAGING_BYTES: u32 = 2 * 2 * 16 * (LINE_BYTES + 16);
/// What tells the producers, and then the math warpgroups, which tile a stage starts.
const TASK_BYTES: u32 = 8 + 16;

/// How the two math warpgroups share the work. `gemm.cu` describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum KernelSchedule {
    PingPong,
    Cooperative,
    /// Cooperative, in clusters of two blocks.
    Multicast,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub operands: Operands,
    pub schedule: KernelSchedule,
    tile_m: u32,
    pub stages: u32,
    /// The rows that one TMA copy moves.
    pub box_rows: u32,
    /// The results that are staged at once, in steps of sixteen rows.
    staged_steps: u32,
    /// The blocks that share an SM.
    pub sm_blocks: u32,
}

impl Plan {
    /// The plans for few and for many rows per group.
    pub fn candidates(gpu: &GpuInfo, operands: Operands) -> [Self; 2] {
        use KernelSchedule::*;
        let sharing = |sm_blocks, schedule, tile_m, box_rows, staged_steps| {
            let plan = |stages| Self { operands, schedule, tile_m, stages, box_rows, staged_steps, sm_blocks };
            let budget = gpu.smem_per_block.min(gpu.smem_per_sm / sm_blocks - RESERVED_BYTES);
            (3..=8).rev().map(plan).find(|plan| plan.shape().smem_bytes <= budget).unwrap_or(plan(2))
        };
        let deepest = |schedule, tile_m, box_rows, staged_steps| sharing(1, schedule, tile_m, box_rows, staged_steps);
        match operands.main_loop {
            // Few rows leave the shared memory to weights in flight. 176 is the most that leaves room for four stages.
            MainLoop::Plain => [deepest(PingPong, 32, 8, 1), deepest(Multicast, 176, 88, 1)],
            // Decoding for few rows is a chain of short waits, which the warps of a second block fill. The taller tiles have the
            // most rows that leave registers for decoded weights, and with FP8 rows for a k-block's sums.
            MainLoop::Packed(_) => {
                let tallest = if operands.quant == ActivationQuant::Fp8 { 112 } else { 160 };
                [sharing(2, Cooperative, 32, 16, 1), deepest(Cooperative, tallest, 16, 1)]
            }
            // Neither is ping-pong, so that a warpgroup has all 128 activations that share a scale.
            MainLoop::Fp8 | MainLoop::Wgrad => [deepest(Cooperative, 128, 16, 2), deepest(Multicast, 128, 64, 2)],
        }
    }

    /// The most rows for which the first of these is the better.
    pub fn crossover([few, many]: [Self; 2], sms: u32, problem: &Problem) -> usize {
        let mean_m = if few.schedule == KernelSchedule::PingPong { few.tile_m / 2 } else { few.tile_m * 3 / 4 };
        // Grouped FP8 uses no clusters: each group's last cluster would be partly idle.
        let wastes_rows = problem.operands.row_order() == Some(RowOrder::Natural) && problem.groups > 1;
        if wastes_rows || sms < many.shape().cluster_blocks {
            usize::MAX
        } else {
            problem.most_fitting(few.tile_m, mean_m)
        }
    }

    /// Under a budget, a second block for an SM would be placed on another SM.
    pub fn resident_blocks(&self, gpu: &GpuInfo, sms: u32) -> u32 {
        (sms - sms % self.shape().cluster_blocks) * if sms < gpu.sms { 1 } else { self.sm_blocks }
    }

    pub fn shape(&self) -> Shape {
        let Self { operands, schedule, tile_m, stages, staged_steps, .. } = *self;
        let tile_n = if schedule == KernelSchedule::PingPong { TILE_N } else { 2 * TILE_N };
        let scales =
            4 * operands.row_order().map_or(0, |order| tile_m + if order == RowOrder::Natural { tile_n } else { 0 });
        let stage = tile_n * operands.output_bytes() + tile_m * LINE_BYTES + scales + TASK_BYTES;
        let smem_bytes = stages * stage + staged_steps * STAGING_BYTES + (2 * stages + 2) * 8;
        let cluster_blocks = if schedule == KernelSchedule::Multicast { 2 } else { 1 };
        Shape { tile_m, tile_n, threads: 384, smem_bytes, cluster_blocks }
    }

    /// Its own members of the kernel's `Config`.
    pub fn config(&self) -> String {
        let Self { schedule, stages, box_rows, staged_steps, sm_blocks, .. } = *self;
        let (cooperative, cluster) = (schedule != KernelSchedule::PingPong, schedule == KernelSchedule::Multicast);
        format!(
            "static constexpr u32 kStages = {stages}, kStagedSteps = {staged_steps}, kBoxRows = {box_rows}, kSmBlocks = {sm_blocks};
    static constexpr bool kCooperative = {cooperative}, kCluster = {cluster};"
        )
    }
}
