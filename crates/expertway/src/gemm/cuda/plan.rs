//! Chooses a GEMM's kernel and tiles. Planners are pure: they see only the problem and the facts about the GPU.

use expertway_jit::GpuInfo;

use super::common::operands::{Operands, RowOrder};
use super::common::problem::Problem;
use super::common::shape::Shape;
use super::{sm80, sm90, small_m};
use crate::runtime::Capabilities;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Plan {
    SmallM(Operands),
    Sm80(sm80::Plan),
    Sm90(sm90::Plan),
}

impl Plan {
    /// The plans for few and for many rows per group, apart from the small-M one.
    pub fn candidates(gpu: &GpuInfo, operands: Operands) -> [Self; 2] {
        match Capabilities::of(gpu).has_wgmma {
            true => sm90::Plan::candidates(gpu, operands).map(Self::Sm90),
            false => sm80::Plan::candidates(gpu, operands).map(Self::Sm80),
        }
    }

    /// Those plans, and the most rows for which the first is the better on `sms` SMs.
    fn crossover(gpu: &GpuInfo, sms: u32, problem: &Problem) -> ([Self; 2], usize) {
        if Capabilities::of(gpu).has_wgmma {
            let plans = sm90::Plan::candidates(gpu, problem.operands);
            (plans.map(Self::Sm90), sm90::Plan::crossover(plans, sms, problem))
        } else {
            let plans = sm80::Plan::candidates(gpu, problem.operands);
            (plans.map(Self::Sm80), sm80::Plan::crossover(plans, problem))
        }
    }

    /// The best plan on `sms` SMs.
    pub fn choose(gpu: &GpuInfo, sms: u32, problem: &Problem) -> Self {
        let plan = if small_m::is_best(gpu, sms, problem) {
            Self::SmallM(problem.small_m_operands)
        } else {
            let ([few, many], most_rows) = Self::crossover(gpu, sms, problem);
            if problem.m <= most_rows { few } else { many }
        };
        tracing::trace!(?problem, sms, ?plan, "GEMM plan");
        plan
    }

    /// If this is the plan for many rows: the plan for few, which gives the same bits, and the most rows that it suits.
    pub fn for_fewer_rows(self, gpu: &GpuInfo, sms: u32, problem: &Problem) -> Option<(Self, usize)> {
        let ([few, _], most_rows) = Self::crossover(gpu, sms, problem);
        (!self.is_small_m() && self != few).then_some((few, most_rows))
    }

    pub fn is_small_m(&self) -> bool {
        matches!(self, Self::SmallM(_))
    }

    pub fn operands(&self) -> Operands {
        match *self {
            Self::SmallM(operands)
            | Self::Sm80(sm80::Plan { operands, .. })
            | Self::Sm90(sm90::Plan { operands, .. }) => operands,
        }
    }

    /// The order of its rows, if they must be cast to FP8 before it runs. The small-M kernel casts its own.
    pub fn row_order(&self) -> Option<RowOrder> {
        self.operands().row_order().filter(|_| !self.is_small_m())
    }

    pub fn shape(&self) -> Shape {
        match self {
            Self::SmallM(_) => small_m::SHAPE,
            Self::Sm80(plan) => plan.shape(),
            Self::Sm90(plan) => plan.shape(),
        }
    }

    /// The blocks that `sms` SMs run at once. No block waits for one outside its cluster, so this affects only speed.
    pub fn resident_blocks(&self, gpu: &GpuInfo, sms: u32) -> u32 {
        match self {
            Self::SmallM(operands) => sms * small_m::sm_blocks(*operands),
            Self::Sm80(plan) => plan.resident_blocks(gpu, sms),
            Self::Sm90(plan) => plan.resident_blocks(gpu, sms),
        }
    }
}

#[cfg(test)]
mod tests {
    use expertway_jit::Arch;

    use super::*;
    use crate::catalogue::kernel_sources;
    use crate::gemm::cuda::common::operands::MainLoop;
    use crate::groups::most_tiles;

    fn candidates(gpu: &GpuInfo, main_loop: MainLoop) -> [Plan; 2] {
        Plan::candidates(gpu, Operands::new(main_loop, Capabilities::of(gpu)))
    }

    fn choose(gpu: &GpuInfo, sms: u32, main_loop: MainLoop, (m, groups): (usize, usize)) -> Plan {
        let (operands, [n, k, width]) = (Operands::new(main_loop, Capabilities::of(gpu)), [1024; 3]);
        Plan::choose(
            gpu,
            sms,
            &Problem {
                operands,
                small_m_operands: operands,
                m,
                n,
                k,
                groups,
                width,
                transposed: false,
                allows_small_m: false,
            },
        )
    }

    #[test]
    fn plans_fit_every_gpu_and_sm_budget() {
        for arch in [75, 80, 86, 87, 89, 90, 100, 120].map(Arch) {
            let native = GpuInfo::typical(arch).unwrap();
            let forced = native.clone().with_source_arch(Arch(75)).unwrap();
            for (gpu, main_loop) in
                [&native, &forced].into_iter().flat_map(|gpu| MainLoop::all().map(|each| (gpu.clone(), each)))
            {
                for plan in candidates(&gpu, main_loop) {
                    assert!(plan.shape().smem_bytes <= gpu.smem_per_block, "{plan:?} on {arch}");
                    assert_eq!(matches!(plan, Plan::Sm90(_)), gpu.source_arch == Arch::HOPPER);
                }
                for sms in [1, 2, 15, 16, 78].into_iter().filter(|&sms| sms < gpu.sms) {
                    for plan in [1, 100_000].map(|rows| choose(&gpu, sms, main_loop, (rows, 8))) {
                        let whole_clusters = if plan.shape().cluster_blocks == 2 && sms == 15 { 14 } else { sms };
                        assert_eq!(plan.resident_blocks(&gpu, sms), whole_clusters, "{plan:?} on {sms} SMs");
                        assert_eq!(whole_clusters % plan.shape().cluster_blocks, 0);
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
                let plans = |gpu| candidates(gpu, main_loop).map(|plan| (plan, plan.resident_blocks(gpu, h100.sms)));
                assert_eq!(plans(&forced), plans(&real), "{arch}");
            }
            let texts = |gpu| Vec::from_iter(kernel_sources(gpu).into_iter().map(|source| source.text));
            assert!(texts(&forced) == texts(&real), "{arch}");
        }
    }

    #[test]
    fn few_rows_per_group_get_the_deep_pipeline() {
        let gpu = GpuInfo::typical(Arch::HOPPER).unwrap();
        let [few, many] = candidates(&gpu, MainLoop::Plain);
        assert!(matches!([few, many], [Plan::Sm90(few), Plan::Sm90(many)] if few.stages > many.stages));
        assert_eq!(
            [(8, 128), (32, 1), (33, 1), (8192, 128)].map(|sizes| choose(&gpu, gpu.sms, MainLoop::Plain, sizes)),
            [few, few, many, many]
        );
    }

    #[test]
    fn only_dense_fp8_gemms_get_clusters() {
        let gpu = GpuInfo::typical(Arch::HOPPER).unwrap();
        let cluster_blocks = |sizes| choose(&gpu, gpu.sms, MainLoop::Fp8, sizes).shape().cluster_blocks;
        assert_eq!([(128, 1), (129, 1), (65536, 32)].map(cluster_blocks), [1, 2, 1]);
    }

    #[test]
    fn the_bound_on_row_tiles_is_reached_and_never_passed() {
        let tile_m = candidates(&GpuInfo::typical(Arch::HOPPER).unwrap(), MainLoop::Plain)[0].shape().tile_m;
        let tiles = |rows: usize| rows.div_ceil(tile_m as usize);
        for rows in 0..140 {
            let splits = (0..=rows).flat_map(|a| (0..=rows - a).map(move |b| [a, b, rows - a - b]));
            let most = splits.map(|counts| counts.map(tiles).iter().sum::<usize>()).max();
            assert_eq!(Some(most_tiles(rows, 3, tile_m)), most, "{rows} rows");
            assert_eq!(most_tiles(rows, 1, tile_m), tiles(rows));
        }
    }
}
