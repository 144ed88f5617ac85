//! Everything that can go wrong between a kernel's source and its launch.

use std::path::PathBuf;

use crate::{Arch, Target, Version};

/// The result of any fallible call in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to find, compile, load or launch.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("no NVIDIA driver could be opened ({reason})")]
    NoDriver { reason: String },

    #[error("`{entry}` needs an NVIDIA driver for CUDA {needed} or later; this driver, for CUDA {found}, lacks it")]
    MissingEntryPoint { entry: &'static str, needed: Version, found: Version },

    #[error("{call} failed with {name} ({code}): {description}")]
    Driver { call: &'static str, code: i32, name: String, description: String },

    #[error("there is no GPU {ordinal}: the driver sees {count}")]
    NoSuchGpu { ordinal: usize, count: usize },

    #[error("{name} is {arch}, older than the sm_75 that Expertway's kernels need, so use the CPU back end")]
    GpuTooOld { name: String, arch: Arch },

    #[error("`{argument}` is {found}, but must be {expected}")]
    Invalid { argument: &'static str, found: String, expected: String },

    #[error("{} cannot be used as NVRTC: {reason}", path.display())]
    BadNvrtc { path: PathBuf, reason: String },

    #[error("no usable NVRTC for {arch}{}; {remedy}", in_brackets(rejected))]
    NoNvrtc { arch: Arch, rejected: Vec<String>, remedy: String },

    #[error("NVRTC {nvrtc} could not compile `{kernel}` for {target}: {first_error}")]
    Compile { kernel: String, nvrtc: Version, target: Target, first_error: String, log: String },

    #[error("the NVSHMEM transport needs {needed}, and none was found{}; {remedy}", in_brackets(rejected))]
    NoNvshmem { needed: String, rejected: Vec<String>, remedy: String },

    #[error("nvJitLink {linker} could not link `{kernel}` to NVSHMEM for {target}: {reason}")]
    Link { kernel: String, linker: Version, target: Target, reason: String },

    #[error("kernel `{kernel}` {action}: {cause}")]
    Kernel { kernel: String, action: String, cause: Box<Error> },

    #[error("could not {action}: {reason}")]
    System { action: String, reason: String },
}

impl Error {
    pub(crate) fn invalid(argument: &'static str, found: impl ToString, expected: impl ToString) -> Self {
        Self::Invalid { argument, found: found.to_string(), expected: expected.to_string() }
    }

    pub(crate) fn system(action: impl ToString, reason: impl ToString) -> Self {
        Self::System { action: action.to_string(), reason: reason.to_string() }
    }
}

fn in_brackets(reasons: &[String]) -> String {
    if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join("; ")) }
}
