//! Compiles one kernel. Passes can be remembered, so that a later check repeats only those that could end differently.

use std::fs;
use std::path::{Path, PathBuf};

use expertway_jit::{Arch, Error, Nvrtc, Source};
use serde::{Deserialize, Serialize};

use crate::Result;

#[derive(Clone, Deserialize, Serialize)]
pub struct KernelResult {
    pub name: String,
    pub registers: u32,
    pub spill_bytes: u32,
    pub stack_bytes: u32,
    pub warnings: Vec<String>,
    pub error: Option<String>,
}

pub fn compile(nvrtc: &Nvrtc, arch: Arch, source: &Source) -> KernelResult {
    let (usage, error) = match nvrtc.compile(source, arch) {
        // The compiler drops whatever no kernel calls, so such a file would pass whatever it held.
        Ok(compiled) if compiled.usage.registers == 0 => {
            (compiled.usage, Some("no `__global__` function was compiled, so nothing was checked".into()))
        }
        Ok(compiled) => (compiled.usage, None),
        Err(Error::Compile { first_error, .. }) => (Default::default(), Some(first_error)),
        Err(other) => (Default::default(), Some(other.to_string())),
    };
    KernelResult {
        name: source.name.clone(),
        registers: usage.registers,
        spill_bytes: usage.spill_bytes,
        stack_bytes: usage.stack_bytes,
        warnings: usage.warnings,
        error,
    }
}

/// A folder with a file for each pass. It is safe to delete at any time.
pub struct Passes(PathBuf);

impl Passes {
    pub fn at(folder: &Path) -> Result<Self> {
        fs::create_dir_all(folder).map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
        Ok(Self(folder.into()))
    }

    pub fn recall_or_compile(&self, nvrtc: &Nvrtc, arch: Arch, source: &Source) -> KernelResult {
        let Some(name) = nvrtc.fingerprint(source, arch) else { return compile(nvrtc, arch, source) };
        let file = self.0.join(name);
        // A file that was cut off does not parse, and is a miss.
        if let Some(result) = fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
            return result;
        }
        let result = compile(nvrtc, arch, source);
        if let (None, Ok(bytes)) = (&result.error, serde_json::to_vec(&result)) {
            let _ = fs::write(file, bytes);
        }
        result
    }
}
