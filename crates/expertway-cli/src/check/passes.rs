//! Remembers the compiles that passed, so that a later check repeats only those that could end differently.

use std::{
    fs,
    path::{Path, PathBuf},
};

use expertway_jit::{Arch, Nvrtc, Source};

use super::{compile, grid::KernelResult};
use crate::Result;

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
