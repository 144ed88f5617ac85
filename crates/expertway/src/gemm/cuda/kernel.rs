//! The GEMM kernels' variants and parameters.

use expertway_jit::{GpuInfo, TensorMap, params};

use super::{MainLoop, Plan, SmallM};
use crate::{
    base::{
        activation::ActivationKind,
        matrix::{Array, Scales},
    },
    gemm::{
        GemmDesc, WgradDesc,
        epilogue::gate::{Gate, GateParams},
    },
    groups::schedule::TileTable,
    numeric::{dtype::DType, scale::ScaleRule},
    quant::packed::cuda::PackedParams,
    runtime::{
        device::Backend,
        kernel::{Entry, Half, Kernel},
    },
};

params! {
    pub(super) struct Schedule {
        pub table: TileTable,
        pub tile_counter: u64,
        pub rows: u32,
        pub n_tiles: u32,
        pub dense_groups: u32,
    }
    nests TileTable
}

params! {
    /// The default is no scales.
    pub(super) struct ScaleArray {
        data: u64,
        group_stride: u64,
        line_stride: u64,
        k_block_stride: u64,
        block_lines: u32,
    }
}

impl From<Option<Scales>> for ScaleArray {
    fn from(scales: Option<Scales>) -> Self {
        let Some(Scales { address, block_lines, strides }) = scales else { return Self::default() };
        let [group_stride, line_stride, k_block_stride] = strides.map(|stride| stride as u64);
        Self { data: address as u64, group_stride, line_stride, k_block_stride, block_lines: block_lines as u32 }
    }
}

params! {
    /// The default is for a GEMM whose rows are in its table.
    pub(crate) struct Slots {
        pub ids: Array,
        pub rows: u64,
        pub count: u32,
        pub top_k: u32,
        pub groups: u32,
    }
}

impl Slots {
    /// One for each lane of a warp.
    pub const MOST: usize = 32;
}

params! {
    pub(crate) struct GemmParams {
        pub(super) weights_map: TensorMap,
        pub(super) rows_map: TensorMap,
        pub(super) weights: u64,
        pub(super) weight_stride: u64,
        pub(super) group_stride: u64,
        pub(super) x: u64,
        pub(super) token_of_row: u64,
        pub(super) row_addresses: u64,
        pub(super) extents: u64,
        pub(super) out_group_stride: u64,
        pub(super) weight_scales: ScaleArray,
        pub(super) row_scales: ScaleArray,
        pub(super) out_scales: ScaleArray,
        pub(super) packed: PackedParams,
        pub(super) bias: Array,
        pub(super) pre_activation: Array,
        pub(super) out: Array,
        pub(super) schedule: Schedule,
        pub(super) gate: GateParams,
        pub(super) rule: ScaleRule,
        pub(super) x_row_bytes: u32,
        pub(super) k: u32,
        pub(super) n: u32,
        pub(super) width: u32,
        pub(super) out_aligned: u32,
        pub(super) out_transposed: u32,
        pub(super) activates: u32,
        pub(super) coarse_scales: u32,
        pub(super) rounds_to_bf16: u32,
        pub(super) starts_early: u32,
        pub(super) slots: Slots,
        pub(super) epilogue: u32,
        pub(super) splits: u32,
    }
    nests ScaleArray, PackedParams, Schedule, GateParams, ScaleRule, Slots
}

/// What a kernel does with its accumulators. `gemm.cuh` describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Epilogue {
    Plain,
    Float,
    Wgrad,
    Ungated,
    Halves,
    Interleaved,
}

impl Epilogue {
    pub fn of(desc: &GemmDesc, out_dtype: DType) -> Self {
        match desc.projection.activation.map(|activation| activation.kind) {
            None if out_dtype == DType::F32 => Self::Float,
            None if desc.gather.is_none() => Self::Plain,
            None | Some(ActivationKind::Relu2) => Self::Ungated,
            Some(_) if desc.projection.interleaved => Self::Interleaved,
            Some(_) => Self::Halves,
        }
    }
}

/// The type of the rows. Each prints as its name in CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Element {
    BF16,
    F16,
    E4M3,
    E5M2,
}

impl Element {
    fn of(dtype: DType) -> Self {
        match (dtype, Half::of(dtype)) {
            (DType::F8E4M3, _) => Self::E4M3,
            (DType::F8E5M2, _) => Self::E5M2,
            (_, Half::BF16) => Self::BF16,
            (_, Half::F16) => Self::F16,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GemmKernel {
    pub(super) plan: Plan,
    element: Element,
    transposed: bool,
    epilogue: Epilogue,
    gate: Gate,
}

impl GemmKernel {
    /// `dtype` is what 16-bit values are rounded to.
    pub fn new(plan: Plan, desc: &GemmDesc, out_dtype: DType, dtype: DType) -> Self {
        let (projection, epilogue) = (&desc.projection, Epilogue::of(desc, out_dtype));
        if plan.small_m {
            return Self::small_m(plan, Element::of(dtype));
        }
        // A kernel for the sigmoid takes plain SwiGLU too.
        let gate = projection.activation.map(Gate::of).filter(|&gate| gate == Gate::Erf).unwrap_or(Gate::Sigmoid);
        Self { plan, element: Element::of(desc.x.dtype), transposed: projection.weights.transposed, epilogue, gate }
    }

    /// Its epilogue is a parameter.
    fn small_m(plan: Plan, element: Element) -> Self {
        Self { plan, element, transposed: false, epilogue: Epilogue::Plain, gate: Gate::Sigmoid }
    }

    pub(super) fn for_wgrad(plan: Plan, desc: &WgradDesc) -> Self {
        let (element, transposed) = (Element::of(desc.other.dtype), plan.main_loop == MainLoop::Wgrad);
        Self { plan, element, transposed, epilogue: Epilogue::Wgrad, gate: Gate::Sigmoid }
    }

    /// Whether some call can choose this combination.
    fn is_used(&self) -> bool {
        let Self { plan, element, transposed, epilogue, gate } = *self;
        let (is_fp8, is_gradient) = (matches!(element, Element::E4M3 | Element::E5M2), epilogue == Epilogue::Wgrad);
        let suits_loop = match plan.main_loop {
            MainLoop::Plain => !is_fp8 && !is_gradient,
            MainLoop::Wgrad => !is_fp8 && is_gradient && transposed,
            MainLoop::Scaled if plan.multiplies_fp8() => is_fp8 && !transposed,
            MainLoop::Scaled | MainLoop::Packed(_) => !is_fp8 && !is_gradient && !transposed,
        };
        match epilogue {
            Epilogue::Halves | Epilogue::Interleaved => suits_loop && element != Element::E5M2,
            Epilogue::Float if element == Element::E5M2 => false,
            _ => suits_loop && gate == Gate::Sigmoid,
        }
    }
}

impl Kernel for GemmKernel {
    type Params = GemmParams;

    fn all(gpu: &GpuInfo) -> Vec<Self> {
        use Epilogue::*;
        let mut plans = Vec::from_iter(MainLoop::all().flat_map(|each| Plan::candidates(gpu, each)));
        plans.dedup();
        let mut kernels = Vec::new();
        for epilogue in [Plain, Float, Wgrad, Ungated, Halves, Interleaved] {
            for (&plan, gate) in plans.iter().flat_map(|plan| [(plan, Gate::Sigmoid), (plan, Gate::Erf)]) {
                for element in [Element::BF16, Element::F16, Element::E4M3, Element::E5M2] {
                    kernels.extend([false, true].map(|transposed| Self { plan, element, transposed, epilogue, gate }));
                }
            }
        }
        kernels.retain(Self::is_used);
        let thin_plans = MainLoop::all().filter_map(|each| SmallM::candidate(gpu, each));
        kernels.extend(thin_plans.flat_map(|plan| [Element::BF16, Element::F16].map(|each| Self::small_m(plan, each))));
        kernels
    }

    fn threads(&self) -> u32 {
        self.plan.threads()
    }

    fn least_blocks(&self) -> u32 {
        self.plan.least_blocks()
    }

    fn cluster(&self) -> u32 {
        self.plan.cluster_blocks()
    }

    fn entry(&self) -> Entry {
        let Self { plan, element, transposed, epilogue, gate } = *self;
        let Plan { backend, small_m, main_loop, tile_m, stages, cooperative, cluster, box_rows, staged_steps } = plan;
        let (smem_bytes, rows, threads) = (plan.smem_bytes(), plan.cluster_m(), plan.threads());
        let casts_rows = backend == Backend::Hopper;
        let (kind, file) = match backend {
            _ if small_m => ("small_m", "gemm/cuda/small_m/gemm.cu"),
            Backend::Hopper => ("sm90", "gemm/cuda/sm90/gemm.cu"),
            _ => ("sm80", "gemm/cuda/sm80/gemm.cu"),
        };
        let (main_loop, decoder, weights) = match main_loop {
            MainLoop::Packed(decoder) => ("Packed".into(), decoder.name, format!("_{}", decoder.name)),
            MainLoop::Scaled if !plan.multiplies_fp8() => ("Scaled".into(), "None", "_fp8".into()),
            other => (format!("{other:?}"), "None", String::new()),
        };
        let suffixes = [(gate == Gate::Erf, "_erf"), (transposed, "_transposed"), (true, &weights)];
        let suffix: String = suffixes.iter().filter(|(applies, _)| *applies).map(|(_, suffix)| *suffix).collect();
        Entry {
            name: format!("expertway_{kind}_gemm_{rows}_{element:?}_{epilogue:?}{suffix}").to_lowercase(),
            file,
            config: format!(
                "struct Config {{
    using Element = {element:?};
    static constexpr u32 kTileM = {tile_m}, kBoxRows = {box_rows}, kStages = {stages}, kSmemBytes = {smem_bytes};
    static constexpr u32 kStagedSteps = {staged_steps}, kThreads = {threads};
    static constexpr bool kCooperative = {cooperative}, kCluster = {cluster}, kTransposed = {transposed}, kCastsRows = {casts_rows};
    static constexpr MainLoop kMainLoop = MainLoop::k{main_loop};
    static constexpr Decoder kDecoder = Decoder::k{decoder};
    static constexpr Epilogue kEpilogue = Epilogue::k{epilogue:?};
    static constexpr Gate kGate = Gate::k{gate:?};
}};
"
            ),
            function: format!("{kind}_gemm<Config>"),
        }
    }
}
