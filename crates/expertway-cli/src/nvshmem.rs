//! What `check`, `warm-up` and `doctor` have in common about NVSHMEM, which most machines do not need.

use expertway_jit::{Arch, Nvshmem, NvshmemLinker, Version};
use serde_json::{Value, json};

use crate::{Output, Result};

/// What a command does about the kernels of the NVSHMEM transport.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Need {
    /// Link them if NVSHMEM and its linker are installed
    #[default]
    Auto,
    /// Fail if they are not installed
    Required,
    /// Fail likewise, and leave out all other kernels
    Only,
}

/// The linker for a GPU, or why there is none.
pub type Found = std::result::Result<NvshmemLinker, String>;

pub fn linker(gpu: Arch, driver: Option<Version>) -> Found {
    Nvshmem::get().and_then(|nvshmem| nvshmem.linker(gpu, driver)).map_err(|error| error.to_string())
}

impl Need {
    /// The linker for each GPU. Lacking one is an error if it is required, and otherwise gets a line.
    pub fn linkers(self, gpus: &[Arch], driver: Option<Version>, output: Output) -> Result<Vec<Found>> {
        let linkers: Vec<_> = gpus.iter().map(|&gpu| linker(gpu, driver)).collect();
        match linkers.iter().find_map(|linker| linker.as_ref().err()) {
            Some(problem) if self != Self::Auto => return Err(problem.as_str().into()),
            Some(problem) => output.line(format_args!("NVSHMEM   left out: {problem}"))?,
            None => {}
        }
        Ok(linkers)
    }
}

/// The copy of NVSHMEM that would be used, and the linker for each kind of GPU.
pub fn describe(gpus: &[Arch], driver: Option<Version>, output: Output) -> Result<Value> {
    let nvshmem = match Nvshmem::get() {
        Ok(nvshmem) => nvshmem,
        Err(error) => {
            output.line(format_args!("NVSHMEM   optional; {error}"))?;
            let problem = error.to_string();
            return Ok(json!({ "path": null, "origin": null, "version": null, "linkers": [], "problem": problem }));
        }
    };
    let (path, origin, version) = (nvshmem.path().display(), nvshmem.origin(), nvshmem.version());
    output.line(format_args!("NVSHMEM   {version} from {origin}: {path}"))?;
    let (mut linkers, mut first_problem) = (Vec::new(), None);
    for &gpu in gpus {
        match linker(gpu, driver) {
            Ok(linker) => {
                let (path, origin, version) = (linker.path.display(), linker.origin, linker.version());
                let nvrtc = linker.nvrtc.version();
                output.line(format_args!(
                    "          {gpu}: linked with NVRTC {nvrtc} and nvJitLink {version} from {origin}: {path}"
                ))?;
                linkers.push(json!({
                    "arch": gpu.to_string(),
                    "path": path.to_string(),
                    "origin": origin.to_string(),
                    "version": version.to_string(),
                    "nvrtc": nvrtc.to_string(),
                }));
            }
            Err(problem) => {
                output.line(format_args!("          {gpu}: unless its kernels are cached, {problem}"))?;
                first_problem.get_or_insert(problem);
            }
        }
    }
    let (path, origin) = (path.to_string(), origin.to_string());
    Ok(json!({ "path": path, "origin": origin, "version": version, "linkers": linkers, "problem": first_problem }))
}
