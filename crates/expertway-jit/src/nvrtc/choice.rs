//! Which compiler suits a GPU and a driver. Nothing here touches the system.

use crate::{Arch, Target, Version};

/// The oldest NVRTC that the kernels are written for.
const OLDEST_NVRTC: Version = Version(12, 1);

/// What the choice needs to know about a copy of NVRTC.
#[derive(Clone, Debug)]
pub(crate) struct Compiler {
    pub version: Version,
    /// Oldest first.
    pub archs: Vec<Arch>,
}

impl Compiler {
    /// What this compiler would build for a GPU, or why it cannot serve. With no driver given, any will do.
    pub(crate) fn target(&self, gpu: Arch, driver: Option<Version>) -> Result<Target, String> {
        if self.version < OLDEST_NVRTC {
            return Err(format!("the kernels need NVRTC {OLDEST_NVRTC} or later"));
        }
        let best = |kind: fn(Arch) -> Target| {
            self.archs.iter().rev().map(|&arch| kind(arch)).find(|target| target.runs_on(gpu))
        };
        let Some(target) = best(Target::Cubin).or_else(|| best(Target::Ptx)) else {
            return Err(format!("it no longer compiles for {gpu}"));
        };
        match driver {
            Some(driver) if driver < target.oldest_driver(self.version) => Err(match target {
                Target::Cubin(_) => format!("a CUDA {driver} driver cannot run CUDA {} cubins", self.version.0),
                Target::Ptx(_) => format!("it does not know {gpu}, and a CUDA {driver} driver cannot read its PTX"),
            }),
            _ => Ok(target),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    /// A release of NVRTC, with the architectures from sm_70 on that it reports.
    fn release(version: &str) -> Compiler {
        let version = version.parse().unwrap();
        let archs: &[u32] = match version {
            Version(11, 8) | Version(12, ..=7) => &[70, 72, 75, 80, 86, 87, 89, 90],
            Version(12, 8) => &[70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120],
            Version(12, 9) => &[70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121],
            Version(13, _) => &[75, 80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121],
            _ => &[80, 90, 100, 120, 130],
        };
        Compiler { version, archs: archs.iter().copied().map(Arch).collect() }
    }

    fn chosen(compilers: &[&str], driver: &str, gpu: u32) -> String {
        let fit = |&name| Some((name, release(name).target(Arch(gpu), driver.parse().ok()).ok()?));
        choose(compilers.iter().filter_map(fit)).map_or("none".into(), |(name, target)| format!("{name} {target}"))
    }

    #[test]
    fn the_choice_over_compilers_drivers_and_gpus() {
        let table: &[(&[&str], &str, u32, &str)] = &[
            // The first that fits, whatever its age.
            (&["12.1", "13.0"], "13.0", 90, "12.1 sm_90a"),
            (&["13.0", "12.1"], "13.0", 75, "13.0 sm_75"),
            // A cubin needs a driver of its major version, but not of its minor version.
            (&["12.8"], "12.0", 80, "12.8 sm_80"),
            (&["13.5"], "13.0", 89, "13.5 sm_89"),
            (&["13.0", "12.4"], "12.9", 86, "12.4 sm_86"),
            (&["13.0"], "12.9", 90, "none"),
            (&["13.0"], "any", 90, "13.0 sm_90a"),
            // A newer GPU takes a cubin of its own family, or else PTX, which is the last choice.
            (&["12.8"], "13.0", 103, "12.8 sm_100"),
            (&["12.8"], "13.0", 121, "12.8 sm_120"),
            (&["12.4", "12.1"], "12.8", 100, "12.4 compute_90"),
            (&["12.4", "12.8"], "12.8", 120, "12.8 sm_120"),
            (&["12.9"], "13.0", 110, "12.9 compute_103"),
            (&["13.0"], "13.2", 130, "13.0 compute_121"),
            // PTX needs a driver as new as the compiler.
            (&["13.5", "13.0"], "13.2", 130, "13.0 compute_121"),
            (&["13.5"], "13.2", 130, "none"),
            // Too old for the kernels, and too new for the GPU.
            (&["11.8", "12.0"], "12.4", 80, "none"),
            (&["14.0", "13.0"], "14.0", 75, "13.0 sm_75"),
            (&[], "13.0", 90, "none"),
        ];
        for &(compilers, driver, gpu, want) in table {
            assert_eq!(chosen(compilers, driver, gpu), want, "{compilers:?}, driver {driver}, sm_{gpu}");
        }
    }

    #[test]
    fn the_install_line_admits_only_compilers_that_make_a_cubin() {
        let cuda_12 = "pip install \"nvidia-cuda-nvrtc-cu12>=12.1\"";
        let blackwell = "pip install \"nvidia-cuda-nvrtc-cu12>=12.8\"";
        let cuda_13 = "pip install \"nvidia-cuda-nvrtc==13.*\"";
        for (gpu, driver, line, admitted) in [
            (75, "12.0", cuda_12, ["12.1", "12.9"]),
            (90, "12.4", cuda_12, ["12.1", "12.9"]),
            (90, "any", cuda_12, ["12.1", "12.9"]),
            (100, "12.8", blackwell, ["12.8", "12.9"]),
            (120, "any", blackwell, ["12.8", "12.9"]),
            (80, "13.0", cuda_13, ["13.0", "13.5"]),
            (110, "any", cuda_13, ["13.0", "13.5"]),
        ] {
            assert_eq!(install_line(Arch(gpu), driver.parse().ok()), line);
            for compiler in admitted {
                assert!(chosen(&[compiler], driver, gpu).contains("sm_"), "{compiler}, driver {driver}, sm_{gpu}");
            }
        }
    }
}
