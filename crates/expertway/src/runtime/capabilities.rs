//! What a device's kernels can do. Other code asks this, and never compares architectures.

use expertway_jit::{Arch, GpuInfo};

/// The default has none of them, as the CPU does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Capabilities {
    /// Whether `mma.sync` multiplies 16 by 8 by 16 in one instruction, for both 16-bit types.
    pub has_mma_k16: bool,
    /// Whether it has WGMMA, and so runs the sm90 GEMM.
    pub has_wgmma: bool,
    /// Whether copies can go through TMA.
    pub has_tma: bool,
    /// Whether its GEMM multiplies FP8 weights by E4M3 rows.
    pub multiplies_fp8: bool,
    /// Whether it also multiplies 4-bit weights by them.
    pub multiplies_4_bit_in_fp8: bool,
    /// Whether it has the rest of what a recipe needs: E5M2 rows, a wgrad in FP8, and an epilogue that casts.
    pub trains_in_fp8: bool,
    /// Whether its GEMM can store each row at an address of its own.
    pub scatters: bool,
}

impl Capabilities {
    /// Later GPUs run the sm80 kernels, so they get only what those use.
    pub fn of(gpu: &GpuInfo) -> Self {
        let sm90 = gpu.source_arch == Arch::HOPPER;
        Self {
            has_mma_k16: gpu.source_arch >= Arch(80),
            has_wgmma: sm90,
            has_tma: sm90,
            multiplies_fp8: gpu.source_arch >= Arch(89),
            multiplies_4_bit_in_fp8: sm90,
            trains_in_fp8: sm90,
            scatters: sm90,
        }
    }
}
