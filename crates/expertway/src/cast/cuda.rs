//! The casts on a GPU.

use expertway_jit::{GpuInfo, Source};

pub(crate) fn all_sources(_gpu: &GpuInfo) -> Vec<Source> {
    Vec::new()
}
pub(crate) fn source(_: crate::DType) -> Source {
    unimplemented!()
}
pub(crate) unsafe fn cast_rows(
    _: &crate::cuda::Cuda,
    _: &crate::operand::Matrix,
    _: &crate::operand::Matrix,
    _: &crate::operand::Scales,
) -> crate::Result<()> {
    unimplemented!()
}
