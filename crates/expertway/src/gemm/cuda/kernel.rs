//! The GEMM kernels' variants, and the `Config` that each is compiled with.

use expertway_jit::GpuInfo;

use super::common::operands::{ActivationQuant, MainLoop, Operands, RowOrder};
use super::common::params::GemmParams;
use super::common::shape::Shape;
use super::plan::Plan;
use super::{few_rows, small_m};
use crate::base::ACTIVATIONS;
use crate::gemm::desc::{Gating, GemmDesc};
use crate::numeric::DType;
use crate::runtime::{Capabilities, Entry, Kernel};

/// What a kernel stores. Each prints as its name in CUDA.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Output {
    SixteenBit,
    Float,
    Wgrad,
    ActivationGradient,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GemmKernel {
    plan: Plan,
    /// Of the rows.
    element: DType,
    transposed: bool,
    gathers: bool,
    gating: Gating,
    /// Whether it has code for every nonlinearity but the common one.
    other_nonlinearities: bool,
    output: Output,
    groups: few_rows::Groups,
}

impl GemmKernel {
    /// `dtype` is what 16-bit values are rounded to.
    pub fn new(plan: Plan, desc: &GemmDesc, out_dtype: DType, dtype: DType) -> Self {
        if plan.is_small_m() {
            return Self::plain(plan, dtype);
        }
        if let Plan::FewRows(plan) = plan {
            let groups = few_rows::Groups::of(&desc.weights, plan.operands, desc.x.dtype);
            let plan = Plan::FewRows(few_rows::Plan::compiled(plan.operands));
            return Self { transposed: desc.weights.transposed, groups, ..Self::plain(plan, desc.x.dtype) };
        }
        Self {
            plan,
            element: desc.x.dtype,
            transposed: desc.weights.transposed,
            gathers: desc.gather.is_some(),
            gating: desc.projection().gating(),
            other_nonlinearities: desc.epilogue.activation.is_some_and(|activation| !activation.is_common()),
            output: match out_dtype {
                _ if desc.epilogue.gradient.is_some() => Output::ActivationGradient,
                DType::F32 => Output::Float,
                _ => Output::SixteenBit,
            },
            groups: few_rows::Groups::default(),
        }
    }

    /// The variant of a small-M or few-rows kernel, which takes its gather and epilogue as parameters.
    fn plain(plan: Plan, element: DType) -> Self {
        let (gating, output, groups) = (Gating::None, Output::SixteenBit, few_rows::Groups::default());
        Self { plan, element, transposed: false, gathers: false, gating, other_nonlinearities: false, output, groups }
    }

    /// `dtype` is that of the rows. The 16-bit loop takes its gather as a parameter.
    pub(super) fn wgrad(plan: Plan, dtype: DType) -> Self {
        let transposed = plan.operands().main_loop == MainLoop::Wgrad;
        Self { transposed, output: Output::Wgrad, ..Self::plain(plan, dtype) }
    }

    fn is_for_fp8_training(&self) -> bool {
        self.element == DType::F8E5M2 || self.element == DType::F8E4M3 && self.output == Output::Wgrad
    }

    /// Every kernel that a call can choose with this plan and rows of `dtype`.
    fn variants(plan: Plan, dtype: DType) -> Vec<Self> {
        let (plain, wgrad) = (Self::plain(plan, dtype), Self::wgrad(plan, dtype));
        let gathered = Self { gathers: true, ..plain };
        let mut kernels = vec![plain, gathered];
        // Only gradients are E5M2, and they meet no activation.
        if dtype != DType::F8E5M2 {
            kernels.push(Self { output: Output::Float, ..plain });
            for activation in ACTIVATIONS {
                let gatings =
                    if activation.is_gated() { &[Gating::Halves, Gating::Interleaved][..] } else { &[Gating::None] };
                let needed = gatings.iter().map(|&gating| Self {
                    gating,
                    other_nonlinearities: !activation.is_common(),
                    ..gathered
                });
                kernels.extend(Vec::from_iter(needed.filter(|kernel| !kernels.contains(kernel))));
            }
        }
        kernels.extend(plan.differentiates().then_some(Self { output: Output::ActivationGradient, ..gathered }));
        match plan.operands().main_loop {
            _ if plan.is_small_m() => vec![plain],
            MainLoop::Plain if matches!(plan, Plan::FewRows(_)) => vec![plain, Self { transposed: true, ..plain }],
            _ if matches!(plan, Plan::FewRows(_)) => {
                let groups = few_rows::Groups::all(plan.operands(), dtype).filter(|_| dtype != DType::F8E5M2);
                groups.map(|groups| Self { groups, ..plain }).collect()
            }
            MainLoop::Wgrad => vec![wgrad],
            MainLoop::Plain => kernels.iter().flat_map(|&each| [each, Self { transposed: true, ..each }]).collect(),
            _ => kernels.into_iter().chain((plan.row_order() == Some(RowOrder::Natural)).then_some(wgrad)).collect(),
        }
    }
}

impl Kernel for GemmKernel {
    type Params = GemmParams;

    fn all(gpu: &GpuInfo) -> Vec<Self> {
        let mut plans = Vec::new();
        let capabilities = Capabilities::of(gpu);
        for operands in Operands::all(capabilities) {
            plans.extend(Plan::candidates(gpu, operands));
            let small_m = [false, true].map(|in_order| small_m::Plan { operands, in_order });
            plans.extend(small_m.into_iter().filter(|plan| plan.exists(gpu)).map(Plan::SmallM));
        }
        let variants = |plan: Plan| {
            let dtypes = match plan.row_order() {
                None => &[DType::BF16, DType::F16][..],
                Some(RowOrder::Natural) => &[DType::F8E4M3, DType::F8E5M2],
                Some(RowOrder::Interleaved) => &[DType::F8E4M3],
            };
            dtypes.iter().flat_map(move |&dtype| Self::variants(plan, dtype))
        };
        let can_run = |kernel: &Self| capabilities.trains_in_fp8 || !kernel.is_for_fp8_training();
        plans.into_iter().flat_map(variants).filter(can_run).collect()
    }

    fn threads(&self) -> u32 {
        self.plan.shape().threads
    }

    fn least_blocks(&self) -> u32 {
        match self.plan {
            Plan::SmallM(plan) => plan.sm_blocks(),
            _ => 1,
        }
    }

    fn cluster(&self) -> u32 {
        self.plan.shape().cluster_blocks
    }

    fn entry(&self) -> Entry {
        let Self { plan, element, transposed, gathers, gating, other_nonlinearities, output, groups } = *self;
        let (shape, Operands { main_loop, quant }) = (plan.shape(), plan.operands());
        let (family, file, own_config) = match plan {
            Plan::SmallM(plan) => ("small_m", "gemm/cuda/small_m/gemm.cu", plan.config()),
            Plan::FewRows(plan) => ("few_rows", "gemm/cuda/few_rows/gemm.cu", plan.config(groups)),
            Plan::Sm80(plan) if plan.warpgroups == 2 => {
                ("sm80_cooperative", "gemm/cuda/sm80/cooperative.cu", plan.config())
            }
            Plan::Sm80(plan) => ("sm80", "gemm/cuda/sm80/gemm.cu", plan.config()),
            Plan::Sm90(plan) => ("sm90", "gemm/cuda/sm90/gemm.cu", plan.config()),
        };
        let (main_loop, decoder, weights) = match main_loop {
            MainLoop::Packed(decoder) => ("Packed".into(), Some(decoder), format!("_{}", decoder.name)),
            MainLoop::Fp8 if quant == ActivationQuant::None => ("Fp8".into(), None, "_fp8_a16".into()),
            MainLoop::Fp8 if plan.is_small_m() => ("Fp8".into(), None, "_fp8".into()),
            other => (format!("{other:?}"), None, String::new()),
        };
        let reader = if let Plan::SmallM(plan) = plan { Some(plan.header()) } else { None };
        let headers = reader.into_iter().chain(decoder.map(|decoder| decoder.header));
        let include: String = headers.map(|header| ["#include \"", header, "\"\n"].concat()).collect();
        let form = if groups.are_symmetric { "SymmetricDecoder" } else { "Decoder<Element>" };
        let decoder = decoder.map_or("DecoderBase".into(), |decoder| format!("{}{form}", decoder.name));
        let suffixes = [
            (true, weights.as_str()),
            (matches!(plan, Plan::SmallM(plan) if plan.in_order), "_in_order"),
            (groups.are_symmetric, "_symmetric"),
            (groups.are_long, "_long"),
            (transposed, "_transposed"),
            (gathers, "_gather"),
            (gating != Gating::None, "_glu"),
            (gating == Gating::Interleaved, "_interleaved"),
            (other_nonlinearities, "_other"),
            (output == Output::Float, "_f32"),
            (output == Output::Wgrad, "_wgrad"),
            (output == Output::ActivationGradient, "_dglu"),
        ];
        let suffix: String = suffixes.iter().filter(|(applies, _)| *applies).map(|(_, suffix)| *suffix).collect();
        // To keep the kernels few, one that gathers can also activate, and one that does not can also scatter.
        let nonlinearities = match gathers && element != DType::F8E5M2 {
            false => "None",
            true if other_nonlinearities => "Others",
            true => "Common",
        };
        let scatters = matches!(plan, Plan::Sm90(_)) && !gathers && output == Output::SixteenBit;
        let (Shape { tile_m, tile_n, threads, smem_bytes, .. }, casts_rows) = (shape, quant == ActivationQuant::Fp8);
        let [tile_m, tile_n] = if let Plan::Sm80(plan) = plan { plan.share() } else { [tile_m, tile_n] };
        let element = format!("{element:?}").replace("F8", "");
        Entry {
            name: format!("expertway_{family}_gemm_{}_{element}{suffix}", shape.cluster_m()).to_lowercase(),
            file,
            config: format!(
                "{include}struct Config {{
    using Element = {element};
    using Decoder = {decoder};
    static constexpr u32 kTileM = {tile_m}, kTileN = {tile_n}, kThreads = {threads}, kSmemBytes = {smem_bytes};
    {own_config}
    static constexpr MainLoop kMainLoop = MainLoop::k{main_loop};
    static constexpr bool kTransposed = {transposed}, kGathers = {gathers}, kCastsRows = {casts_rows};
    static constexpr Gating kGating = Gating::k{gating:?};
    static constexpr Nonlinearities kNonlinearities = Nonlinearities::k{nonlinearities};
    static constexpr bool kScatters = {scatters};
    static constexpr Output kOutput = Output::k{output:?};
}};
"
            ),
            function: format!("{family}_gemm<Config>"),
        }
    }
}
