//! Chooses a GEMM's kernel and tiles. Planners are pure: they see only the problem and the facts about the GPU.

use expertway_jit::GpuInfo;

use super::common::operands::{MainLoop, Operands, RowOrder};
use super::common::problem::Problem;
use super::common::shape::Shape;
use super::{few_rows, sm80, sm90, small_m};
use crate::runtime::Capabilities;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Plan {
    SmallM(small_m::Plan),
    FewRows(few_rows::Plan),
    Sm80(sm80::Plan),
    Sm90(sm90::Plan),
}

impl Plan {
    /// A plan for each kernel that these operands can get, apart from the small-M ones.
    pub fn candidates(gpu: &GpuInfo, operands: Operands) -> Vec<Self> {
        let mut plans = match Capabilities::of(gpu).has_wgmma {
            true => Vec::from(sm90::Plan::candidates(gpu, operands).map(Self::Sm90)),
            false => Vec::from(sm80::Plan::candidates(gpu, operands).map(Self::Sm80)),
        };
        plans.dedup();
        plans.extend(few_rows::Plan::exists(gpu, operands).then(|| Self::FewRows(few_rows::Plan::compiled(operands))));
        plans
    }

    /// The best plan on `sms` SMs.
    pub fn choose(gpu: &GpuInfo, sms: u32, problem: &Problem) -> Self {
        let plan = if let Some(plan) = small_m::Plan::choose(gpu, sms, problem) {
            Self::SmallM(plan)
        } else if problem.m <= Self::most_for_few(gpu, sms, problem) {
            Self::for_few(gpu, sms, problem)
        } else if Capabilities::of(gpu).has_wgmma {
            Self::Sm90(sm90::Plan::choose(gpu, sms, problem))
        } else {
            Self::Sm80(sm80::Plan::candidates(gpu, problem.operands)[1])
        };
        tracing::trace!(?problem, sms, ?plan, "GEMM plan");
        plan
    }

    /// The plan for few rows in each group.
    fn for_few(gpu: &GpuInfo, sms: u32, problem: &Problem) -> Self {
        if !Capabilities::of(gpu).has_wgmma {
            Self::Sm80(sm80::Plan::candidates(gpu, problem.operands)[0])
        } else if few_rows::Plan::can_run(gpu, problem) {
            Self::FewRows(few_rows::Plan::choose(gpu, sms, problem))
        } else {
            Self::Sm90(sm90::Plan::choose(gpu, sms, problem))
        }
    }

    /// The most rows for which that is the better plan.
    fn most_for_few(gpu: &GpuInfo, sms: u32, problem: &Problem) -> usize {
        let lacks_sms = |plan: sm90::Plan| plan.resident_blocks(sms) == 0;
        match Capabilities::of(gpu).has_wgmma {
            true if lacks_sms(sm90::Plan::candidates(gpu, problem.operands)[0]) => usize::MAX,
            true => few_rows::Plan::most_rows(problem),
            false => sm80::Plan::crossover(sm80::Plan::candidates(gpu, problem.operands), problem),
        }
    }

    /// If this is a plan for many rows: the plan for few, which gives the same bits, and the most rows that it suits.
    pub fn for_fewer_rows(self, gpu: &GpuInfo, sms: u32, problem: &Problem) -> Option<(Self, usize)> {
        let most_rows = Self::most_for_few(gpu, sms, problem);
        let is_for_many = !self.is_small_m() && problem.m > most_rows;
        let fewer = Problem { m: most_rows, allows_small_m: false, ..*problem };
        is_for_many.then(|| (Self::for_few(gpu, sms, &fewer), most_rows))
    }

    pub fn is_small_m(&self) -> bool {
        matches!(self, Self::SmallM(_))
    }

    pub fn operands(&self) -> Operands {
        match *self {
            Self::SmallM(small_m::Plan { operands, .. })
            | Self::FewRows(few_rows::Plan { operands, .. })
            | Self::Sm80(sm80::Plan { operands, .. })
            | Self::Sm90(sm90::Plan { operands, .. }) => operands,
        }
    }

    /// The order of its rows, if they must be cast to FP8 before it runs. The small-M kernel casts its own.
    pub fn row_order(&self) -> Option<RowOrder> {
        self.operands().row_order().filter(|_| !self.is_small_m())
    }

    /// The order in which its epilogue can cast activations to FP8. A gated sm80 tile has only half a block of scales.
    pub fn cast_order(&self) -> Option<RowOrder> {
        self.row_order().filter(|_| !matches!(self, Self::Sm80(_)))
    }

    /// Whether its epilogue can go on through the gradient of an activation.
    pub fn differentiates(&self) -> bool {
        matches!(self, Self::Sm90(plan) if plan.operands.main_loop == MainLoop::Plain)
    }

    pub fn shape(&self) -> Shape {
        match self {
            Self::SmallM(_) => small_m::SHAPE,
            Self::FewRows(plan) => plan.shape(),
            Self::Sm80(plan) => plan.shape(),
            Self::Sm90(plan) => plan.shape(),
        }
    }

    /// The blocks that `sms` SMs run at once. No kernel needs them all to be running, so a smaller GPU is only slower.
    pub fn resident_blocks(&self, gpu: &GpuInfo, sms: u32) -> u32 {
        match self {
            Self::SmallM(plan) => sms * plan.sm_blocks(),
            Self::FewRows(_) => sms,
            Self::Sm80(plan) => plan.resident_blocks(gpu, sms),
            Self::Sm90(plan) => plan.resident_blocks(sms),
        }
    }
}

#[cfg(test)]
mod tests {
    use expertway_jit::Arch;

    use super::*;
    use crate::base::Matrix;
    use crate::catalogue::kernel_sources;
    use crate::gemm::desc::Projection;
    use crate::groups::most_tiles;
    use crate::numeric::DType;
    use crate::quant::format::WeightFormat;
    use crate::quant::weights::Weights;
    use crate::{LowBit, Packing};

    fn candidates(gpu: &GpuInfo, main_loop: MainLoop) -> Vec<Plan> {
        Plan::candidates(gpu, Operands::new(main_loop, Capabilities::of(gpu)))
    }

    fn problem(operands: Operands, (m, groups): (usize, usize), [n, k]: [usize; 2]) -> Problem {
        Problem {
            operands,
            small_m_operands: operands,
            m,
            n,
            k,
            groups,
            width: n,
            transposed: false,
            allows_small_m: false,
            allows_few_rows: true,
            batch_invariant: false,
        }
    }

    fn choose(gpu: &GpuInfo, sms: u32, main_loop: MainLoop, sizes: (usize, usize)) -> Plan {
        Plan::choose(gpu, sms, &problem(Operands::new(main_loop, Capabilities::of(gpu)), sizes, [1024; 2]))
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
                    assert_eq!(matches!(plan, Plan::Sm90(_) | Plan::FewRows(_)), gpu.source_arch == Arch::HOPPER);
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
                let plans = |gpu| {
                    let with_blocks = |plan: Plan| (plan, plan.resident_blocks(gpu, h100.sms));
                    Vec::from_iter(candidates(gpu, main_loop).into_iter().map(with_blocks))
                };
                assert_eq!(plans(&forced), plans(&real), "{arch}");
            }
            let texts = |gpu| Vec::from_iter(kernel_sources(gpu).into_iter().map(|source| source.text));
            assert!(texts(&forced) == texts(&real), "{arch}");
        }
    }

    #[test]
    fn fp8_weights_meet_fp8_rows_from_sm_89_on() {
        for arch in [75, 80, 86, 87, 89, 100, 120].map(Arch) {
            let gpu = GpuInfo::typical(arch).unwrap();
            let operands = Operands::new(MainLoop::Fp8, Capabilities::of(&gpu));
            let [few, many] = [1, 100_000].map(|m| {
                let problem = problem(operands, (m, 8), [1024; 2]);
                Plan::choose(&gpu, gpu.sms, &Problem { allows_small_m: true, batch_invariant: true, ..problem })
            });
            assert_eq!(many.row_order(), (arch >= Arch(89)).then_some(RowOrder::Natural), "{arch}");
            assert_eq!(many.cast_order(), None, "{arch}");
            if arch >= Arch(89) {
                assert_eq!(few, many, "{arch}");
                assert_eq!(many.resident_blocks(&gpu, gpu.sms), 2 * gpu.sms, "{arch}");
            }
        }
    }

    #[test]
    fn groups_that_fit_one_tile_get_the_few_rows_kernel() {
        let gpu = GpuInfo::typical(Arch::HOPPER).unwrap();
        let is_for_few = |sms, sizes| matches!(choose(&gpu, sms, MainLoop::Plain, sizes), Plan::FewRows(_));
        let sizes = [(8, 128), (96, 1), (97, 1), (8192, 128), (16384, 128)];
        assert_eq!(sizes.map(|sizes| is_for_few(gpu.sms, sizes)), [true, true, false, true, false]);
        assert!(is_for_few(1, (16384, 128)), "one SM cannot run a cluster");
    }

    #[test]
    fn every_few_rows_plan_fits_and_has_a_pipeline() {
        let gpu = GpuInfo::typical(Arch::HOPPER).unwrap();
        for operands in Operands::all(Capabilities::of(&gpu)).filter(|&each| few_rows::Plan::exists(&gpu, each)) {
            for (m, groups) in [0, 1, 17, 70, 500, 9000].into_iter().flat_map(|m| [0, 1, 128].map(|groups| (m, groups)))
            {
                for matrix in [[8, 8], [4096, 128], [4096, 256], [1536, 2048], [28672, 8192]] {
                    let plan = few_rows::Plan::choose(&gpu, gpu.sms, &problem(operands, (m, groups), matrix));
                    let params = plan.params();
                    assert!(plan.shape().smem_bytes <= gpu.smem_per_block, "{plan:?}");
                    assert!(params.results.first_buffer >= 3 * params.stages.buffer_bytes, "{plan:?}");
                    assert!(params.span.is_multiple_of(params.weight_tiles), "{plan:?}");
                }
            }
        }
    }

    #[test]
    fn the_few_rows_kernel_gets_only_rows_whose_groups_it_finds() {
        let gpu = GpuInfo::typical(Arch::HOPPER).unwrap();
        let sizes = [(7168, 96), (1 << 24, 96), (1 << 20, 1 << 20), (1_485_120, 1_485_120), (1 << 24, 4_000_000)];
        let are_for_few = sizes.map(|(k, group_size)| {
            let packing = Packing::new(LowBit::Int4, [16, k]).unwrap().group_size(group_size).unwrap();
            let matrix = Matrix { address: 0, dtype: DType::U8, rows: 16, cols: k, row_stride: 0 };
            let weights = Weights { format: WeightFormat::Packed(packing), ..Weights::plain(&matrix) };
            let problem = Problem::new(&Projection::plain(weights, None), DType::BF16, 12, Capabilities::of(&gpu));
            let is_for_few = matches!(Plan::choose(&gpu, gpu.sms, &problem), Plan::FewRows(_));

            // As `scales.cuh` computes it.
            let (halves, group_halves) = (k as u64 / 32, group_size as u64 / 32);
            let reciprocal = u64::from(few_rows::reciprocal(group_halves as u32));
            let is_exact = (0..halves).all(|half| (2 * half * reciprocal) >> 32 == half / group_halves);
            assert!(is_exact || !is_for_few, "K {k} in groups of {group_size}");
            is_for_few
        });
        assert_eq!(are_for_few, [true, true, true, false, false]);
    }

    #[test]
    fn only_dense_fp8_gemms_get_clusters() {
        let gpu = GpuInfo::typical(Arch::HOPPER).unwrap();
        let cluster_blocks = |sizes| choose(&gpu, gpu.sms, MainLoop::Fp8, sizes).shape().cluster_blocks;
        assert_eq!([(128, 1), (129, 1), (65536, 32)].map(cluster_blocks), [1, 2, 1]);
    }

    #[test]
    fn the_bound_on_row_tiles_is_reached_and_never_passed() {
        let tile_m = 32;
        let tiles = |rows: usize| rows.div_ceil(tile_m as usize);
        for rows in 0..140 {
            let splits = (0..=rows).flat_map(|a| (0..=rows - a).map(move |b| [a, b, rows - a - b]));
            let most = splits.map(|counts| counts.map(tiles).iter().sum::<usize>()).max();
            assert_eq!(Some(most_tiles(rows, 3, tile_m)), most, "{rows} rows");
            assert_eq!(most_tiles(rows, 1, tile_m), tiles(rows));
        }
    }
}
