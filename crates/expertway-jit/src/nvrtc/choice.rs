//! Which compiler suits a GPU and a driver. Nothing here touches the system.

use crate::{Arch, Target, Version};

/// The oldest NVRTC that the kernels are written for.
const OLDEST_NVRTC: Version = Version(12, 1);

/// What the choice needs to know about a copy of NVRTC.
#[derive(Clone, Debug)]
pub(crate) struct Compiler {
    pub version: Version,
    pub archs: Vec<Arch>,
}

impl Compiler {
    /// What this compiler would build for a GPU, or why it cannot serve. With no driver given, any will do.
    pub(crate) fn target(&self, gpu: Arch, driver: Option<Version>) -> Result<Target, String> {
        if self.version < OLDEST_NVRTC {
            return Err(format!("the kernels need NVRTC {OLDEST_NVRTC} or later"));
        }
        let Some(&nearest) = self.archs.iter().filter(|&&arch| arch <= gpu).max() else {
            return Err(format!("it no longer compiles for {gpu}"));
        };
        let target = if nearest.major() == gpu.major() { Target::Cubin(nearest) } else { Target::Ptx(nearest) };
        match driver {
            Some(driver) if !driver_loads(driver, self.version, target) => Err(match target {
                Target::Cubin(_) => format!("a CUDA {driver} driver cannot run CUDA {} cubins", self.version.0),
                Target::Ptx(_) => format!("it does not know {gpu}, and a CUDA {driver} driver cannot read its PTX"),
            }),
            _ => Ok(target),
        }
    }
}

/// A driver runs cubins up to its own major version, but reads PTX only up to its own minor version.
pub(crate) fn driver_loads(driver: Version, nvrtc: Version, target: Target) -> bool {
    match target {
        Target::Cubin(_) => nvrtc.0 <= driver.0,
        Target::Ptx(_) => nvrtc <= driver,
    }
}

/// The first candidate that makes a cubin, or else the first that makes PTX. Looks no further than it must.
pub(crate) fn choose<T>(candidates: impl IntoIterator<Item = (T, Target)>) -> Option<(T, Target)> {
    let mut fallback = None;
    for (candidate, target) in candidates {
        match target {
            Target::Cubin(_) => return Some((candidate, target)),
            Target::Ptx(_) => fallback = fallback.or(Some((candidate, target))),
        }
    }
    fallback
}

/// The command that installs a compiler for this GPU and driver.
pub(crate) fn install_line(gpu: Arch, driver: Option<Version>) -> String {
    // Each family of GPUs, by the first CUDA version that knew it.
    let oldest = match gpu.major() {
        ..=9 => OLDEST_NVRTC,
        10 | 12 => Version(12, 8),
        _ => Version(13, 0),
    };
    match driver.map_or(oldest.0, |driver| driver.0) {
        ..=12 => format!("pip install \"nvidia-cuda-nvrtc-cu12>={}\"", oldest.min(Version(12, 8))),
        major => format!("pip install \"nvidia-cuda-nvrtc=={major}.*\""),
    }
}
