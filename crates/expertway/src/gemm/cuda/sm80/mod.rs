//! Plans for the `mma.sync` kernel, which runs on every GPU from sm_75 on.

use expertway_jit::GpuInfo;

use super::common::operands::{ActivationQuant, MainLoop, Operands};
use super::common::problem::Problem;
use super::common::shape::{LINE_BYTES, RESERVED_BYTES, STAGING_BYTES, Shape, TILE_N};
use crate::runtime::Capabilities;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub operands: Operands,
    tile_m: u32,
    stages: u32,
    /// The warpgroups of a block. Two share their weights, as `cooperative.cu` describes.
    pub warpgroups: u32,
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
            // One kernel serves every batch. Two could be cached from compilers whose `mma<E4M3>` differ in their bits.
            MainLoop::Fp8 if operands.quant == ActivationQuant::Fp8 => [64; 2],
            MainLoop::Fp8 => [32, 64],
            MainLoop::Wgrad => [tallest; 2],
            MainLoop::Packed(_) => [64; 2],
        };
        let [few, many] = heights.map(|tile_m| {
            let plan = |stages| Self { operands, tile_m, stages, warpgroups: 1 };
            [4, 3].map(plan).into_iter().find(|plan| plan.shape().smem_bytes <= budget).unwrap_or(plan(2))
        });
        let cooperative = Self { operands, tile_m: 64, stages: 3, warpgroups: 2 };
        let fits = operands.main_loop == MainLoop::Plain && cooperative.shape().smem_bytes <= gpu.smem_per_block;
        [few, if fits { cooperative } else { many }]
    }

    /// The most rows for which the first of these is the better.
    pub fn crossover([few, many]: [Self; 2], problem: &Problem) -> usize {
        if few == many { usize::MAX } else { problem.most_fitting(few.tile_m, few.tile_m / 2) }
    }

    /// A warpgroup's share of a tile.
    pub fn share(&self) -> [u32; 2] {
        [self.tile_m, TILE_N]
    }

    pub fn shape(&self) -> Shape {
        let Self { operands, tile_m, stages, warpgroups, .. } = *self;
        // A lone warpgroup's epilogue borrows the stages.
        let staging = if warpgroups == 1 { 0 } else { STAGING_BYTES };
        let row_bytes = LINE_BYTES + if operands.quant == ActivationQuant::Fp8 { size_of::<f32>() as u32 } else { 0 };
        let smem_bytes = warpgroups * stages * (TILE_N * operands.output_bytes() + tile_m * row_bytes) + staging;
        let [tile_m, tile_n, threads] = [tile_m, TILE_N, 128].map(|share| share * warpgroups);
        Shape { tile_m, tile_n, threads, smem_bytes, cluster_blocks: 1 }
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
