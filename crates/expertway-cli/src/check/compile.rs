//! Builds one kernel. Passes can be remembered, so that a later check repeats only those that could end differently.

use std::fs;
use std::path::Path;

use expertway_jit::{Compiled, Error, Source, Usage};
use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, Serialize)]
pub struct KernelResult {
    pub name: String,
    #[serde(flatten)]
    pub usage: Usage,
    pub error: Option<String>,
}

fn judge(source: &Source, built: expertway_jit::Result<Compiled>) -> KernelResult {
    let (usage, error) = match built {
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
pub fn recall_or_build(
    passes: Option<&Path>,
    source: &Source,
    fingerprint: impl FnOnce() -> Option<String>,
    build: impl FnOnce() -> expertway_jit::Result<Compiled>,
) -> KernelResult {
    let file = passes.and_then(|folder| Some(folder.join(fingerprint()?)));
    let Some(file) = file else { return judge(source, build()) };
    // A file that was cut off does not parse, and is a miss.
    if let Some(result) = fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok()) {
        return result;
    }
    let result = judge(source, build());
    if let (None, Ok(bytes)) = (&result.error, serde_json::to_vec(&result)) {
        let _ = fs::write(file, bytes);
    }
    result
}
