//! The steps around a layer's products, one at a time, and their gradients. The front's autograd puts them together.
//!
//! `row_of_slot` is int32 `[tokens, top_k]` throughout, and negative for an unused slot. The CPU refuses a row that
//! does not exist. A GPU, which cannot without a wait, reads nothing there and gives NaN.

mod activation;
mod slots;

pub use activation::ActivationGradient;
use expertway_jit::{GpuInfo, Source};
pub use slots::{SlotSort, SlotSum};

use self::activation::ActivationGradientKernel;
pub use crate::route::gradient::RouteGradient;
use crate::{cuda::kernel::Kernel, route::cuda::RouteGradientKernel};

pub(crate) fn all_sources(gpu: &GpuInfo) -> Vec<Source> {
    ActivationGradientKernel::all(gpu).iter().map(Kernel::source).chain([RouteGradientKernel.source()]).collect()
}
