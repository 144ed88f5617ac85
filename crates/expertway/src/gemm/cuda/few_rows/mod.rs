//! Plans for Hopper's few-rows kernel. Its tiles are parameters, so a plan also lays out its shared memory.

mod groups;

use expertway_jit::GpuInfo;

pub(super) use self::groups::Groups;
use super::common::operands::{MainLoop, Operands, RowOrder};
use super::common::params::{FewRowsParams, RingParams};
use super::common::problem::Problem;
use super::common::shape::{LINE_BYTES, Shape, TILE_N};
use crate::runtime::Capabilities;

const THREADS: u32 = 640;
const ROW_STEP: u32 = 16;
/// As in `pipeline.cuh`.
const SLOT_BYTES: u32 = 48;
const MOST_STAGES: u32 = 12;
/// The weights that a block claims at once, at least. Loading them hides the wait for the next claim.
const CLAIMED_BYTES: usize = 96 << 10;
/// A tile with no more weights than this ends before the previous one's results have left, and so needs a second buffer.
const SHORT_TILE_BYTES: usize = 64 << 10;

/// What the kernel multiplies by, in place of dividing by `divisor`.
pub(super) fn reciprocal(divisor: u32) -> u32 {
    (1u32 << 31).div_ceil(divisor.max(1))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub operands: Operands,
    tile_m: u32,
    /// The tiles of 128 outputs that a block multiplies at once.
    weight_tiles: u32,
    /// Those that it claims at once.
    span: u32,
    stages: u32,
    result_buffers: u32,
}

impl Plan {
    /// The tallest tile whose sums fit a thread's registers, beside any decoded weights or a k-block's sums.
    fn tallest(operands: Operands) -> u32 {
        if operands.main_loop == MainLoop::Plain { 96 } else { 80 }
    }

    pub fn exists(gpu: &GpuInfo, operands: Operands) -> bool {
        Capabilities::of(gpu).has_wgmma && operands.main_loop != MainLoop::Wgrad
    }

    pub fn can_run(gpu: &GpuInfo, problem: &Problem) -> bool {
        Self::exists(gpu, problem.operands) && problem.allows_few_rows
    }

    /// The most rows for which it beats the kernel for many. A group that needs two tiles reads its weights twice, so the
    /// tallest tile must lie two standard deviations above the mean.
    pub fn most_rows(problem: &Problem) -> usize {
        let tallest = Self::tallest(problem.operands);
        problem.most_fitting(tallest, tallest - 2 * (tallest - 1).isqrt())
    }

    /// The plan that stands for all those with these operands, since they share a kernel.
    pub fn compiled(operands: Operands) -> Self {
        Self { operands, tile_m: Self::tallest(operands), weight_tiles: 2, span: 2, stages: 2, result_buffers: 1 }
    }

    pub fn choose(gpu: &GpuInfo, sms: u32, problem: &Problem) -> Self {
        let &Problem { m, n, k, groups, width, .. } = problem;
        let operands = if problem.keeps_activations() { problem.small_m_operands } else { problem.operands };
        // A tile costs only as much as the rows that it has. Spare ones take only the shared memory of further stages.
        let roomy = (2 * m / groups.max(1) + ROW_STEP as usize).min(m).min(Self::tallest(operands) as usize);
        let tile_m = (roomy.max(1) as u32).next_multiple_of(ROW_STEP);
        // Half as wide a tile fills more SMs, and reads 16-bit weights in longer runs. But it has too few warps to hide
        // decoding, and too few gated outputs to cast.
        let wide_tiles = groups.min(m) * n.div_ceil(2 * TILE_N as usize);
        let is_wide = operands.main_loop != MainLoop::Plain && 2 * wide_tiles > sms as usize;
        let weight_tiles = if is_wide || operands.row_order().is_some() && width < n { 2 } else { 1 };
        let tile_bytes = ((weight_tiles * TILE_N) as usize * k * operands.main_loop.weight_bits() / 8).max(1);
        let spare_tiles = (wide_tiles / (2 * sms as usize)).max(1);
        let span = weight_tiles * CLAIMED_BYTES.div_ceil(tile_bytes).min(spare_tiles) as u32;

        let deepest = |result_buffers, least_stages| {
            let plan = |stages| Self { operands, tile_m, weight_tiles, span, stages, result_buffers };
            (least_stages..=MOST_STAGES).rev().map(plan).find(|plan| plan.shape().smem_bytes <= gpu.smem_per_block)
        };
        let with_two = (tile_bytes <= SHORT_TILE_BYTES).then(|| deepest(2, 4)).flatten();
        with_two.or_else(|| deepest(1, 2)).unwrap_or(Self::compiled(operands))
    }

    pub fn shape(&self) -> Shape {
        let (tile_n, smem_bytes) = (self.span * TILE_N, self.params().results.end_slot);
        Shape { tile_m: self.tile_m, tile_n, threads: THREADS, smem_bytes, cluster_blocks: 1 }
    }

    /// The tiles that a row tile makes with `n` outputs.
    pub fn tiles_across(&self, n: usize) -> u32 {
        n.div_ceil((self.weight_tiles * TILE_N) as usize) as u32
    }

    /// All that follows from the plan alone.
    pub fn params(&self) -> FewRowsParams {
        let Self { operands, tile_m, weight_tiles, span, stages, result_buffers, .. } = *self;
        // A k-block of low-bit weights has 128 inputs, which in 16 bits are two lines.
        let (row_lines, output_bytes, weight_scale_bytes) = match operands.main_loop {
            MainLoop::Packed(decoder) => {
                let lines = 2 / operands.packed_blocks();
                (lines, 16 * decoder.code_bits, lines * 2 * TILE_N * decoder.staged_scale_bytes)
            }
            _ => (1, LINE_BYTES, operands.row_order().map_or(0, |_| 2 * TILE_N / 8 * 4)),
        };
        let rows_offset = weight_tiles * TILE_N * output_bytes;
        let weight_scales_offset = rows_offset + tile_m * row_lines * LINE_BYTES;
        let row_scales_offset = weight_scales_offset + weight_scale_bytes;
        let stage_bytes = (row_scales_offset + operands.row_order().map_or(0, |_| 4 * tile_m)).next_multiple_of(1024);
        // The padding spreads the rows over all banks.
        let result_pitch = weight_tiles * TILE_N * 2 + 16;
        let ring = |first_buffer, buffer_bytes, first_slot, count| RingParams {
            first_buffer,
            buffer_bytes,
            first_slot,
            end_slot: first_slot + count * SLOT_BYTES,
        };
        let first_slot = stages * stage_bytes + result_buffers * tile_m * result_pitch;
        let stage_ring = ring(0, stage_bytes, first_slot, stages);
        FewRowsParams {
            stages: stage_ring,
            results: ring(stages * stage_bytes, tile_m * result_pitch, stage_ring.end_slot, result_buffers),
            rows_offset,
            weight_scales_offset,
            row_scales_offset,
            result_pitch,
            weight_tiles,
            span,
            ..FewRowsParams::default()
        }
    }

    /// Its own members of the kernel's `Config`.
    pub fn config(&self, Groups { are_long, are_symmetric }: Groups) -> String {
        let name = match (self.operands.main_loop, self.operands.row_order()) {
            (_, Some(RowOrder::Natural)) => "Fp8",
            (_, Some(RowOrder::Interleaved)) => "PackedFp8",
            (MainLoop::Packed(_), None) => "Packed",
            _ => "Plain",
        };
        format!(
            "static constexpr bool kLongGroups = {are_long}, kSymmetric = {are_symmetric};
    template <class Cfg> using Loop = {name}Loop<Cfg>;"
        )
    }
}
