//! Plans for the `mma.sync` kernel, which runs on every GPU from sm_75 on.

use expertway_jit::GpuInfo;

use super::common::operands::{MainLoop, Operands};
use super::common::problem::Problem;
use super::common::shape::{LINE_BYTES, RESERVED_BYTES, Shape, TILE_N};
use crate::runtime::Capabilities;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub operands: Operands,
    tile_m: u32,
    stages: u32,
}

impl Plan {
    /// The plans for few and for many rows per group. The first spends its shared memory on weights in flight.
    pub fn candidates(gpu: &GpuInfo, operands: Operands) -> [Self; 2] {
        // Two blocks to an SM where they fit, so that one multiplies while the other stores.
        let budget = gpu.smem_per_block.min(gpu.smem_per_sm / 2 - RESERVED_BYTES);
        let has_room = budget >= 2 * (TILE_N + 128) * LINE_BYTES;
        let tallest = if Capabilities::of(gpu).has_mma_k16 && has_room { 128 } else { 64 };
        let heights = match operands.main_loop {
            MainLoop::Plain => [32, tallest],
            MainLoop::Fp8 => [32, 64],
            MainLoop::Wgrad => [tallest; 2],
            MainLoop::Packed(_) => [64; 2],
        };
        heights.map(|tile_m| {
            let plan = |stages| Self { operands, tile_m, stages };
            [4, 3].map(plan).into_iter().find(|plan| plan.shape().smem_bytes <= budget).unwrap_or(plan(2))
        })
    }

    /// The most rows for which the first of these is the better.
    pub fn crossover([few, many]: [Self; 2], problem: &Problem) -> usize {
        if few == many { usize::MAX } else { problem.most_fitting(few.tile_m, few.tile_m / 2) }
    }

    pub fn shape(&self) -> Shape {
        let smem_bytes = self.stages * (TILE_N * self.operands.output_bytes() + self.tile_m * LINE_BYTES);
        Shape { tile_m: self.tile_m, tile_n: TILE_N, threads: 128, smem_bytes, cluster_blocks: 1 }
    }

    pub fn resident_blocks(&self, gpu: &GpuInfo, sms: u32) -> u32 {
        let per_sm = gpu.smem_per_sm / (self.shape().smem_bytes + RESERVED_BYTES);
        // Under a budget, a second block for an SM would be placed on another SM.
        if sms < gpu.sms { sms } else { sms * per_sm.clamp(1, 2) }
    }

    /// Its own members of the kernel's `Config`.
    pub fn config(&self) -> String {
        format!("static constexpr u32 kStages = {}, kStagedSteps = 1;", self.stages)
    }
}
