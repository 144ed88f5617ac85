//! The casts on a GPU.

use expertway_jit::{GpuInfo, Source};

pub(crate) fn all_sources(_gpu: &GpuInfo) -> Vec<Source> {
    Vec::new()
}
