//! What plans need to know about a GPU.

use crate::{Arch, Error, Result};

/// The facts about a GPU that plans and reports use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GpuInfo {
    /// The product name.
    pub name: String,
    /// The GPU's own architecture, which binaries are built for.
    pub arch: Arch,
    /// The architecture whose source path kernels take (`EW_ARCH`): lower than `arch` if `EXPERTWAY_ARCH` says so.
    pub source_arch: Arch,
    /// Streaming multiprocessors.
    pub sms: u32,
    /// The most shared memory a block can opt in to, in bytes, on both `arch` and `source_arch`.
    pub smem_per_block: u32,
    /// Shared memory of one multiprocessor, in bytes, on both `arch` and `source_arch`.
    pub smem_per_sm: u32,
    /// Size of the L2 cache.
    pub l2_bytes: u64,
    /// Size of device memory.
    pub memory_bytes: u64,
    /// Peak clock of the multiprocessors.
    pub clock_khz: u32,
    /// Peak clock of the memory, which transfers twice a cycle.
    pub memory_clock_khz: u32,
    /// Width of the memory bus.
    pub memory_bus_bits: u32,
}

/// Architecture, name, SMs, shared KiB per SM, L2 MiB, memory GiB, SM MHz, memory MHz, bus bits.
type Model = (u32, &'static str, u32, u32, u64, u64, u32, u32, u32);

const MODELS: [Model; 9] = [
    (75, "T4", 40, 64, 4, 16, 1590, 5001, 256),
    (80, "A100", 108, 164, 40, 80, 1410, 1593, 5120),
    (86, "A10", 72, 100, 6, 24, 1695, 6251, 384),
    (87, "Orin", 16, 164, 4, 64, 1300, 3200, 256),
    (89, "L40S", 142, 100, 96, 48, 2520, 9001, 384),
    (90, "H100", 132, 228, 50, 80, 1980, 2619, 5120),
    (100, "B200", 148, 228, 126, 180, 1965, 3996, 7680),
    (110, "Thor", 20, 228, 32, 128, 1575, 4266, 256),
    (120, "RTX 5090", 170, 100, 96, 32, 2407, 14001, 512),
];

impl GpuInfo {
    /// A common GPU of this architecture, or of the nearest older one known, for planning with none present.
    pub fn typical(arch: Arch) -> Result<Self> {
        let Some(&(_, name, sms, smem_kib, l2_mib, memory_gib, mhz, memory_mhz, memory_bus_bits)) =
            MODELS.iter().rfind(|model| model.0 <= arch.0 && (model.0 != 87 || arch.0 == 87))
        else {
            return Err(Error::GpuTooOld { name: "this GPU".into(), arch });
        };
        // From sm_80 on, the system keeps 1 KiB for each block.
        let reserved_kib = u32::from(arch >= Arch(80));
        Ok(Self {
            name: format!("{arch} like the {name}"),
            arch,
            source_arch: arch,
            sms,
            smem_per_block: (smem_kib - reserved_kib) << 10,
            smem_per_sm: smem_kib << 10,
            l2_bytes: l2_mib << 20,
            memory_bytes: memory_gib << 30,
            clock_khz: mhz * 1000,
            memory_clock_khz: memory_mhz * 1000,
            memory_bus_bits,
        })
    }

    /// Peak memory bandwidth.
    pub fn memory_bytes_per_second(&self) -> f64 {
        2e3 * f64::from(self.memory_clock_khz) * f64::from(self.memory_bus_bits) / 8.0
    }

    /// This GPU, taking the source path and shared memory limits of an older one.
    pub fn with_source_arch(mut self, source_arch: Arch) -> Result<Self> {
        let refuse = |expected: String| Err(Error::invalid("EXPERTWAY_ARCH", source_arch, expected));
        if !(Arch::OLDEST..=self.arch).contains(&source_arch) {
            return refuse(format!("from {} to this GPU's {}", Arch::OLDEST, self.arch));
        }
        if source_arch == Arch::HOPPER && self.arch != Arch::HOPPER {
            return refuse(format!("another, such as sm_80: sm_90 code runs only on sm_90, and this is {}", self.arch));
        }
        if source_arch != self.arch {
            let older = Self::typical(source_arch)?;
            self.smem_per_block = self.smem_per_block.min(older.smem_per_block);
            self.smem_per_sm = self.smem_per_sm.min(older.smem_per_sm);
        }
        self.source_arch = source_arch;
        Ok(self)
    }

    /// Refuses a GPU that is too old, and applies `EXPERTWAY_ARCH`.
    pub fn for_kernels(self) -> Result<Self> {
        if self.arch < Arch::OLDEST {
            return Err(Error::GpuTooOld { name: self.name, arch: self.arch });
        }
        let Some(text) = std::env::var_os("EXPERTWAY_ARCH").filter(|text| !text.is_empty()) else { return Ok(self) };
        let misspelt = |_| Error::invalid("EXPERTWAY_ARCH", format!("{text:?}"), "written like sm_80");
        self.with_source_arch(text.to_string_lossy().parse().map_err(misspelt)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shared_memory_limits_are_those_of_the_programming_guide() {
        for (arch, kib) in
            [(75, 64), (80, 163), (86, 99), (87, 163), (88, 99), (89, 99), (90, 227), (103, 227), (121, 99)]
        {
            assert_eq!(GpuInfo::typical(Arch(arch)).unwrap().smem_per_block, kib << 10, "sm_{arch}");
        }
        assert!(matches!(GpuInfo::typical(Arch(70)), Err(Error::GpuTooOld { .. })));
    }

    #[test]
    fn a_source_path_must_be_one_the_gpu_can_run() {
        let forced = |gpu, source| GpuInfo::typical(Arch(gpu)).unwrap().with_source_arch(Arch(source));
        let turing = forced(90, 75).unwrap();
        assert_eq!((turing.arch, turing.source_arch, turing.smem_per_block), (Arch(90), Arch(75), 64 << 10));
        assert_eq!(turing.smem_per_sm, 64 << 10);
        let smaller = forced(86, 80).unwrap();
        assert_eq!((smaller.smem_per_block, smaller.smem_per_sm), (99 << 10, 100 << 10));
        for (gpu, source) in [(80, 86), (100, 90), (90, 70)] {
            assert!(forced(gpu, source).unwrap_err().to_string().contains("EXPERTWAY_ARCH"));
        }
    }
}
