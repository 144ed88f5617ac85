//! The steps around a layer's products, one at a time, and their gradients. The front's autograd puts them together.

use expertway_jit::{GpuInfo, Source};

pub(crate) fn all_sources(_gpu: &GpuInfo) -> Vec<Source> {
    Vec::new()
}
