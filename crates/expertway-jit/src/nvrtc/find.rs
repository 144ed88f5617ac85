//! Applies the choice of compiler to the copies that this machine has.

use std::path::PathBuf;

use super::choice;
use crate::system::variable;
use crate::{Arch, Error, Nvrtc, Origin, Result, Target, Version, locate};

/// A file that may be NVRTC.
#[derive(Clone, Debug)]
pub struct Candidate {
    /// Where it is.
    pub path: PathBuf,
    /// How it was found.
    pub origin: Origin,
    /// The open library, or why it would not open.
    pub nvrtc: Result<&'static Nvrtc>,
}

impl Candidate {
    /// What it would build for a GPU, or why it cannot serve. With no driver given, any will do.
    pub fn target(&self, gpu: Arch, driver: Option<Version>) -> Result<Target, String> {
        match &self.nvrtc {
            Ok(nvrtc) => nvrtc.target(gpu, driver),
            Err(Error::BadNvrtc { reason, .. }) => Err(reason.clone()),
            Err(other) => Err(other.to_string()),
        }
    }
}

impl Nvrtc {
    /// The library that `EXPERTWAY_NVRTC` names, if it is set.
    pub(crate) fn pinned() -> Option<PathBuf> {
        variable("EXPERTWAY_NVRTC")
    }

    /// The copies to choose from, most preferred first, each opened as it is reached. A pinned one stands alone.
    pub fn candidates() -> impl Iterator<Item = Candidate> {
        let pinned = Self::pinned().map(|path| (Origin::Variable, path));
        let searched = pinned.is_none().then(|| locate::libraries("libnvrtc")).into_iter().flatten();
        pinned.into_iter().chain(searched).map(|(origin, path)| Candidate { nvrtc: Self::open(&path), path, origin })
    }

    /// The compiler to use for a GPU, and what it should build. With no driver given, any will do.
    pub fn find(gpu: Arch, driver: Option<Version>) -> Result<(&'static Self, Target)> {
        let mut rejected = Vec::new();
        let usable = Self::candidates().filter_map(|candidate| match candidate.target(gpu, driver) {
            Ok(target) => Some((candidate.nvrtc.ok()?, target)),
            Err(why) => {
                rejected.push(format!("{}: {why}", candidate.path.display()));
                None
            }
        });
        choice::choose(usable).ok_or_else(|| {
            let unpin = if Self::pinned().is_some() { "correct EXPERTWAY_NVRTC, or unset it and " } else { "" };
            let remedy = format!("{unpin}install one with: {}", choice::install_line(gpu, driver));
            Error::NoNvrtc { arch: gpu, rejected, remedy }
        })
    }

    /// What this compiler would build for a GPU, or why it cannot serve. With no driver given, any will do.
    pub fn target(&self, gpu: Arch, driver: Option<Version>) -> Result<Target, String> {
        self.compiler.target(gpu, driver)
    }
}
