//! Chooses a GEMM's tiles. Pure: it sees only sizes and the facts about the GPU.

use expertway_jit::{Arch, GpuInfo};

use super::small_m;
use crate::{
    numeric::dtype::DType,
    quant::{codec::Decoder, format::WeightFormat, formats::LowBit, packed::layout::STEP_INPUTS, weights::Weights},
    runtime::device::Backend,
};

/// Outputs of the weights in one tile.
pub(super) const TILE_N: u32 = 128;
/// What a pipeline stage holds of each output's and each row's inputs.
pub(super) const LINE_BYTES: u32 = 128;
/// The sm90 kernel's staging buffers for sixteen rows, two for each of two warpgroups.
const STAGING_BYTES: u32 = 2 * 2 * 16 * (LINE_BYTES + 16);
/// What tells its producers, and then its other warpgroups, which tile a stage starts.
const TASK_BYTES: u32 = 8 + 16;
/// What the system keeps of an SM's shared memory for each block.
const RESERVED_BYTES: u32 = 1024;
/// The rows of a tile in the plan for few rows per group, which spends its shared memory on weights in flight.
const FEW_ROWS: u32 = 32;

/// The main loops, which need different tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum MainLoop {
    Plain,
    /// FP8 weights. Each step's sums are scaled before they are added, which takes a second set of accumulators.
    Scaled,
    /// A 16-bit weight gradient, whose rows lie across the lines of a stage, 64 to a line.
    Wgrad,
    /// Low-bit weights, which are decoded in registers.
    Packed(&'static Decoder),
}

impl MainLoop {
    pub fn all() -> impl Iterator<Item = Self> {
        [Self::Plain, Self::Scaled, Self::Wgrad].into_iter().chain(LowBit::decoders().into_iter().map(Self::Packed))
    }

    /// For rows of `dtype`.
    pub fn of(weights: &Weights, dtype: DType) -> Self {
        match weights.format {
            WeightFormat::Plain => Self::Plain,
            WeightFormat::Fp8 { .. } => Self::Scaled,
            WeightFormat::Packed(packing) => Self::Packed(packing.decoder(dtype)),
        }
    }

    pub(super) fn weight_bits(self) -> usize {
        match self {
            Self::Plain | Self::Wgrad => 16,
            Self::Scaled => 8,
            Self::Packed(decoder) => decoder.code_bits as usize,
        }
    }

    /// What a stage holds for each output: its weights, and low-bit ones' scales.
    fn output_bytes(self) -> u32 {
        match self {
            Self::Packed(decoder) => STEP_INPUTS as u32 * decoder.code_bits / 8 + decoder.staged_scale_bytes,
            _ => LINE_BYTES,
        }
    }
}

/// The tiles and pipeline of a GEMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Plan {
    pub backend: Backend,
    /// Whether it is for the small-M kernel, which has no stages.
    pub small_m: bool,
    pub main_loop: MainLoop,
    /// The most rows in a tile.
    pub tile_m: u32,
    pub stages: u32,
    /// Whether a stage holds a tile of weights for each of two warpgroups.
    pub cooperative: bool,
    /// Whether a cluster of two blocks shares those.
    pub cluster: bool,
    /// The rows that one tensor copy moves.
    pub box_rows: u32,
    /// How many times sixteen rows of results are staged at once.
    pub staged_steps: u32,
}

impl Plan {
    /// The plans for few and for many rows per group.
    pub fn candidates(gpu: &GpuInfo, main_loop: MainLoop) -> [Self; 2] {
        if gpu.source_arch == Arch::HOPPER {
            let plan = |tile_m| Self::plain(Backend::Hopper, main_loop, tile_m);
            let plans = match main_loop {
                // 176 rows is the most that leaves room for four stages.
                MainLoop::Plain => [
                    Self { box_rows: 8, ..plan(FEW_ROWS) },
                    Self { cooperative: true, cluster: true, box_rows: 88, ..plan(176) },
                ],
                MainLoop::Packed(_) => {
                    // 160 rows is the most that leaves registers for a step's decoded weights.
                    let plan = Self { cooperative: true, box_rows: 16, ..plan(160) };
                    [plan; 2]
                }
                MainLoop::Scaled | MainLoop::Wgrad => {
                    // Both are wide, so that a warpgroup has all 128 activations that share a scale.
                    let few = Self { cooperative: true, box_rows: 16, staged_steps: 2, ..plan(128) };
                    [few, Self { cluster: true, box_rows: 64, ..few }]
                }
            };
            return plans.map(|plan| plan.deepest(8, gpu.smem_per_block));
        }
        // Two blocks to an SM where they fit, so that one multiplies while the other stores.
        let budget = gpu.smem_per_block.min(gpu.smem_per_sm / 2 - RESERVED_BYTES);
        let widest = if gpu.source_arch >= Arch(80) && budget >= 2 * stage_bytes(128) { 128 } else { 64 };
        let rows = match main_loop {
            MainLoop::Plain => [FEW_ROWS, widest],
            MainLoop::Scaled => [FEW_ROWS, 64],
            MainLoop::Wgrad => [widest; 2],
            MainLoop::Packed(_) => [64; 2],
        };
        rows.map(|tile_m| Self::plain(Backend::Portable, main_loop, tile_m).deepest(4, budget))
    }

    /// The plan for `rows` rows spread over `groups` groups in a way that only the device knows, on `sms` SMs.
    pub fn choose(gpu: &GpuInfo, sms: u32, main_loop: MainLoop, rows: usize, groups: usize) -> Self {
        let [few, many] = Self::candidates(gpu, main_loop);
        // A tile that is not full on average leaves room for uneven groups.
        let average = if few.cooperative { few.tile_m * 3 / 4 } else { few.tile_m / 2 };
        let fits = rows <= (groups * average as usize).max(few.tile_m as usize);
        // A pair of upright tiles costs as much as the fuller one, and each group ends in a short pair.
        let wastes_rows = many.multiplies_fp8() && groups > 1;
        if fits || wastes_rows || sms < many.cluster_blocks() { few } else { many }
    }

    pub(super) fn plain(backend: Backend, main_loop: MainLoop, tile_m: u32) -> Self {
        Self {
            backend,
            small_m: false,
            main_loop,
            tile_m,
            stages: 2,
            cooperative: false,
            cluster: false,
            box_rows: tile_m,
            staged_steps: 1,
        }
    }

    fn deepest(self, most_stages: u32, smem_bytes: u32) -> Self {
        let plan = |stages| Self { stages, ..self };
        (3..=most_stages).rev().map(plan).find(|plan| plan.smem_bytes() <= smem_bytes).unwrap_or(plan(2))
    }

    pub fn smem_bytes(&self) -> u32 {
        if self.small_m {
            return 0;
        }
        let stage = self.cluster_n() * self.main_loop.output_bytes() + self.tile_m * LINE_BYTES;
        if self.backend != Backend::Hopper {
            return self.stages * stage;
        }
        let scales = if self.main_loop == MainLoop::Scaled { 4 * (self.cluster_n() + self.tile_m) } else { 0 };
        self.stages * (stage + scales + TASK_BYTES) + self.staged_steps * STAGING_BYTES + (2 * self.stages + 2) * 8
    }

    /// Whether the rows must be FP8 too.
    pub fn multiplies_fp8(&self) -> bool {
        self.main_loop == MainLoop::Scaled && self.backend == Backend::Hopper && !self.small_m
    }

    pub fn threads(&self) -> u32 {
        match self.backend {
            _ if self.small_m => small_m::BLOCK_WARPS * 32,
            Backend::Hopper => 384,
            _ => 128,
        }
    }

    /// The blocks that must fit an SM at once.
    pub fn least_blocks(&self) -> u32 {
        if self.small_m { small_m::SM_BLOCKS } else { 1 }
    }

    pub fn cluster_blocks(&self) -> u32 {
        if self.cluster { 2 } else { 1 }
    }

    /// The most rows that a cluster takes at once.
    pub fn cluster_m(&self) -> u32 {
        self.tile_m * self.cluster_blocks()
    }

    /// The outputs that a cluster takes at once.
    pub fn cluster_n(&self) -> u32 {
        if self.cooperative { 2 * TILE_N } else { TILE_N }
    }

    /// The blocks that `sms` SMs run at once. No block waits for one outside its cluster, so this affects only speed.
    pub fn resident_blocks(&self, gpu: &GpuInfo, sms: u32) -> u32 {
        let per_sm = gpu.smem_per_sm / (self.smem_bytes() + RESERVED_BYTES);
        // Under a budget, a second block for an SM would be placed on another SM.
        let blocks = if self.backend == Backend::Hopper || sms < gpu.sms { sms } else { sms * per_sm.clamp(1, 2) };
        blocks - blocks % self.cluster_blocks()
    }
}

fn stage_bytes(tile_m: u32) -> u32 {
    (TILE_N + tile_m) * LINE_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{catalogue::kernel_sources, groups::counts::most_tiles};

    #[test]
    fn plans_fit_every_gpu_and_sm_budget() {
        for arch in [75, 80, 86, 87, 89, 90, 100, 120].map(Arch) {
            let native = GpuInfo::typical(arch).unwrap();
            let forced = native.clone().with_source_arch(Arch(75)).unwrap();
            for (gpu, main_loop) in
                [&native, &forced].into_iter().flat_map(|gpu| MainLoop::all().map(|each| (gpu.clone(), each)))
            {
                for plan in Plan::candidates(&gpu, main_loop) {
                    assert!(plan.smem_bytes() <= gpu.smem_per_block, "{plan:?} on {arch}");
                    assert_eq!(plan.backend == Backend::Hopper, gpu.source_arch == Arch::HOPPER);
                }
                for sms in [1, 2, 15, 16, 78].into_iter().filter(|&sms| sms < gpu.sms) {
                    for plan in [1, 100_000].map(|rows| Plan::choose(&gpu, sms, main_loop, rows, 8)) {
                        let whole_clusters = if plan.cluster && sms == 15 { 14 } else { sms };
                        assert_eq!(plan.resident_blocks(&gpu, sms), whole_clusters, "{plan:?} on {sms} SMs");
                        assert_eq!(whole_clusters % plan.cluster_blocks(), 0);
                    }
                }
            }
        }
    }

    #[test]
    fn an_h100_that_is_told_to_be_an_older_gpu_gets_its_plans_and_kernels() {
        let h100 = GpuInfo::typical(Arch::HOPPER).unwrap();
        for arch in [75, 80, 86, 87, 89].map(Arch) {
            let real = GpuInfo { sms: h100.sms, ..GpuInfo::typical(arch).unwrap() };
            let forced = h100.clone().with_source_arch(arch).unwrap();
            for main_loop in MainLoop::all() {
                let plans =
                    |gpu| Plan::candidates(gpu, main_loop).map(|plan| (plan, plan.resident_blocks(gpu, h100.sms)));
                assert_eq!(plans(&forced), plans(&real), "{arch}");
            }
            let texts = |gpu| Vec::from_iter(kernel_sources(gpu).into_iter().map(|source| source.text));
            assert!(texts(&forced) == texts(&real), "{arch}");
        }
    }

    #[test]
    fn few_rows_per_group_get_the_deep_pipeline() {
        let gpu = GpuInfo::typical(Arch::HOPPER).unwrap();
        let [few, many] = Plan::candidates(&gpu, MainLoop::Plain);
        assert!(few.stages > many.stages);
        assert_eq!(
            [(8, 128), (32, 1), (33, 1), (8192, 128)].map(|(r, g)| Plan::choose(&gpu, gpu.sms, MainLoop::Plain, r, g)),
            [few, few, many, many]
        );
    }

    #[test]
    fn only_dense_fp8_products_are_paired() {
        let gpu = GpuInfo::typical(Arch::HOPPER).unwrap();
        let is_paired = |(rows, groups)| Plan::choose(&gpu, gpu.sms, MainLoop::Scaled, rows, groups).cluster;
        assert_eq!([(128, 1), (129, 1), (65536, 32)].map(is_paired), [false, true, false]);
    }

    #[test]
    fn the_bound_on_row_tiles_is_reached_and_never_passed() {
        let plan = Plan::candidates(&GpuInfo::typical(Arch::HOPPER).unwrap(), MainLoop::Plain)[0];
        let tiles = |rows: usize| rows.div_ceil(plan.tile_m as usize);
        for rows in 0..140 {
            let splits = (0..=rows).flat_map(|a| (0..=rows - a).map(move |b| [a, b, rows - a - b]));
            let most = splits.map(|counts| counts.map(tiles).iter().sum::<usize>()).max();
            assert_eq!(Some(most_tiles(rows, 3, plan.tile_m)), most, "{rows} rows");
            assert_eq!(most_tiles(rows, 1, plan.tile_m), tiles(rows));
        }
    }
}
