//! Compiles one kernel. Passes can be remembered, so that a later check repeats only those that could end differently.

use std::fs;
use std::path::Path;

use expertway_jit::{Arch, Error, Nvrtc, Source, Usage};
use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, Serialize)]
pub struct KernelResult {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
    pub error: Option<String>,
}

fn compile(nvrtc: &Nvrtc, arch: Arch, source: &Source) -> KernelResult {
    let (usage, error) = match nvrtc.compile(source, arch) {
        // The compiler drops whatever no kernel calls, so such a file would pass whatever it held.
        Ok(compiled) if compiled.usage.registers == 0 => {
            (compiled.usage, Some("no `__global__` function was compiled, so nothing was checked".into()))
        }
        Ok(compiled) => (compiled.usage, None),
        Err(Error::Compile { first_error, .. }) => (Default::default(), Some(first_error)),
        Err(other) => (Default::default(), Some(other.to_string())),
    };
    KernelResult { name: source.name.clone(), usage, error }
}

/// `passes` is a folder with a file for each pass. It is safe to delete at any time.
pub fn recall_or_compile(passes: Option<&Path>, nvrtc: &Nvrtc, arch: Arch, source: &Source) -> KernelResult {
    let file = passes.and_then(|folder| Some(folder.join(nvrtc.fingerprint(source, arch)?)));
    let Some(file) = file else { return compile(nvrtc, arch, source) };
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
