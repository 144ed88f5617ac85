//! Every kernel there is, so that `expertway check` and `warm-up` compile all that can run.

use expertway_jit::{GpuInfo, Source};

use crate::exchange::deep_ep::{EngramKernel, LayoutKernel, PipeKernel, SignalKernel};
use crate::exchange::internode::NetworkKernel;
use crate::exchange::intranode::cuda::{ExchangeKernel, LateKernel};
use crate::exchange::intranode::overlap::OverlapKernel;
use crate::exchange::intranode::proof::ProofKernel;
use crate::exchange::transport::nvshmem::MailboxKernel;
use crate::gemm::cuda::{GemmKernel, NarrowKernel, ReorderKernel, RowCastKernel};
use crate::groups::ScheduleKernel;
use crate::layer::activation_gradient::ActivationGradientKernel;
use crate::layer::activation_gradient::fused::CastingGradientKernel;
use crate::layer::grouped::cuda::WeighKernel;
use crate::layer::lora::cuda::{LoraPackKernel, LoraWgradKernel, ShrinkKernel};
use crate::layer::pointwise::PointwiseKernel;
use crate::permute::cuda::sort::{CountKernel, SortKernel};
use crate::permute::cuda::sum::SumKernel;
use crate::quant::cast::cuda::{CastKernel, RestoreKernel};
use crate::quant::dequantize::cuda::DequantizeKernel;
use crate::quant::repack::{PackKernel, QuantizeKernel};
use crate::route::cuda::{RouteGradientKernel, RouteKernel};
use crate::runtime::Kernel;

/// The source of every kernel that can be launched on `gpu`.
pub fn kernel_sources(gpu: &GpuInfo) -> Vec<Source> {
    fn all<K: Kernel>(gpu: &GpuInfo) -> Vec<Source> {
        K::all(gpu).iter().map(K::source).collect()
    }
    [
        all::<RouteKernel>,
        all::<CountKernel>,
        all::<SortKernel>,
        all::<ScheduleKernel>,
        all::<GemmKernel>,
        all::<NarrowKernel>,
        all::<ReorderKernel>,
        all::<RowCastKernel>,
        all::<DequantizeKernel>,
        all::<QuantizeKernel>,
        all::<PackKernel>,
        all::<SumKernel>,
        all::<WeighKernel>,
        all::<PointwiseKernel>,
        all::<ExchangeKernel>,
        all::<LateKernel>,
        all::<OverlapKernel>,
        all::<ProofKernel>,
        all::<NetworkKernel>,
        all::<LayoutKernel>,
        all::<EngramKernel>,
        all::<PipeKernel>,
        all::<SignalKernel>,
        all::<CastKernel>,
        all::<RestoreKernel>,
        all::<ActivationGradientKernel>,
        all::<CastingGradientKernel>,
        all::<RouteGradientKernel>,
        all::<LoraPackKernel>,
        all::<ShrinkKernel>,
        all::<LoraWgradKernel>,
    ]
    .iter()
    .flat_map(|sources| sources(gpu))
    .collect()
}

/// The kernels that call NVSHMEM, and so have to be linked to it.
pub fn nvshmem_sources() -> Vec<Source> {
    vec![MailboxKernel.source()]
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use expertway_jit::Arch;

    use super::*;
    use crate::runtime::kernel::HEADERS;

    fn sources(arch: u32) -> Vec<Source> {
        kernel_sources(&GpuInfo::typical(Arch(arch)).unwrap())
    }

    #[test]
    fn every_cu_file_is_some_kernels_source() {
        let sources = [sources(80), sources(90), nvshmem_sources()].concat();
        for file in HEADERS.iter().filter(|header| header.name.ends_with(".cu")) {
            assert!(sources.iter().any(|source| source.text.contains(file.name)), "{} is unused", file.name);
        }
    }

    #[test]
    fn names_are_distinct() {
        for arch in [75, 80, 86, 89, 90, 100, 120] {
            let sources = sources(arch);
            let names: HashSet<&str> = sources.iter().map(|source| source.name.as_str()).collect();
            assert_eq!(names.len(), sources.len(), "sm_{arch}");
        }
    }
}
