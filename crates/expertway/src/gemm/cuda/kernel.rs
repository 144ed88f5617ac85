//! The GEMM kernels' variants and parameters.

use expertway_jit::{GpuInfo, TensorMap};

use super::{GateParams, Plan, schedule::BandTable};
use crate::{
    activation::ActivationKind,
    cuda::{
        kernel::{Entry, Half, Kernel},
        params::{Array, params},
    },
    device::Backend,
    gemm::Projection,
    tensor::DType,
};

params! {
    pub(super) struct Schedule {
        pub table: BandTable,
        pub rows: u32,
        pub feature_tiles: u32,
    }
    nests BandTable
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
        pub(super) bias: Array,
        pub(super) out: Array,
        pub(super) schedule: Schedule,
        pub(super) gate: GateParams,
        pub(super) x_row_bytes: u32,
        pub(super) inputs: u32,
        pub(super) outputs: u32,
        pub(super) width: u32,
        pub(super) out_aligned: u32,
    }
    nests Array, Schedule, GateParams
}

/// What a kernel does with its accumulators. `gemm.cuh` describes each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Epilogue {
    Plain,
    Float,
    Relu2,
    Halves,
    Interleaved,
}

impl Epilogue {
    /// As [`Projection::gathers`].
    fn gathers(self) -> bool {
        !matches!(self, Self::Plain | Self::Float)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Gate {
    Sigmoid,
    Erf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GemmKernel {
    plan: Plan,
    element: Half,
    transposed: bool,
    epilogue: Epilogue,
    gate: Gate,
}

impl GemmKernel {
    pub fn new(plan: Plan, projection: &Projection, out_dtype: DType) -> Self {
        let kind = projection.activation.map(|activation| activation.kind);
        let epilogue = match kind {
            None if out_dtype == DType::F32 => Epilogue::Float,
            None => Epilogue::Plain,
            Some(ActivationKind::Relu2) => Epilogue::Relu2,
            Some(_) if projection.interleaved => Epilogue::Interleaved,
            Some(_) => Epilogue::Halves,
        };
        let gate = if kind == Some(ActivationKind::Geglu) { Gate::Erf } else { Gate::Sigmoid };
        let weights = &projection.weights;
        Self { plan, element: Half::of(weights.dtype), transposed: weights.transposed, epilogue, gate }
    }
}

impl Kernel for GemmKernel {
    type Params = GemmParams;

    fn all(gpu: &GpuInfo) -> Vec<Self> {
        let ungated = [Epilogue::Plain, Epilogue::Float, Epilogue::Relu2].map(|epilogue| (epilogue, Gate::Sigmoid));
        let gated = |gate| [(Epilogue::Halves, gate), (Epilogue::Interleaved, gate)];
        let mut kernels = Vec::new();
        for (epilogue, gate) in ungated.into_iter().chain(gated(Gate::Sigmoid)).chain(gated(Gate::Erf)) {
            for plan in Plan::candidates(gpu) {
                for element in Half::ALL {
                    kernels.extend([false, true].map(|transposed| Self { plan, element, transposed, epilogue, gate }));
                }
            }
        }
        kernels
    }

    fn threads(&self) -> u32 {
        self.plan.threads()
    }

    fn cluster(&self) -> u32 {
        self.plan.cluster_blocks()
    }

    fn entry(&self) -> Entry {
        let Self { plan, element, transposed, epilogue, gate } = *self;
        let Plan { backend, tile_rows, stages, paired, box_rows } = plan;
        let (smem_bytes, gathers) = (plan.smem_bytes(), epilogue.gathers());
        let suffixes = [(gate == Gate::Erf, "_erf"), (transposed, "_transposed")];
        let suffix: String = suffixes.iter().filter(|(applies, _)| *applies).map(|(_, suffix)| *suffix).collect();
        Entry {
            name: format!("expertway_{backend}_gemm_{tile_rows}_{element:?}_{epilogue:?}{suffix}").to_lowercase(),
            file: if backend == Backend::Hopper { "gemm/cuda/hopper.cu" } else { "gemm/cuda/portable.cu" },
            config: format!(
                "struct Config {{
    using Element = {element:?};
    static constexpr u32 kTileRows = {tile_rows}, kBoxRows = {box_rows}, kStages = {stages}, kSmemBytes = {smem_bytes};
    static constexpr bool kPaired = {paired}, kTransposed = {transposed}, kGather = {gathers};
    static constexpr Epilogue kEpilogue = Epilogue::k{epilogue:?};
    static constexpr Gate kGate = Gate::k{gate:?};
}};
"
            ),
            function: format!("{backend}_gemm<Config>"),
        }
    }
}
