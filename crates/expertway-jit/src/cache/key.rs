//! What names an entry of the cache.

use std::path::Path;

use crate::source::{Digest256, digest, hex};
use crate::{Arch, Source, Target, Version};

/// A source, and the fingerprint of all that goes into it.
#[derive(Clone, Copy)]
pub(crate) struct Key<'a> {
    pub source: &'a Source,
    pub fingerprint: Digest256,
}

/// What tells apart the images of one source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub target: Target,
    /// For a linked image, the version of nvJitLink, which makes its machine code.
    pub nvrtc: Version,
}

impl<'a> Key<'a> {
    pub(crate) fn new(source: &'a Source, source_arch: Arch) -> Self {
        Self { source, fingerprint: source.fingerprint(source_arch) }
    }

    pub(super) fn folder_name(&self) -> String {
        let label = self.source.name.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '_').take(100);
        format!("{}-{}", label.collect::<String>(), hex(&self.fingerprint[..16]))
    }

    pub(super) fn checksum(&self, variant: Variant, image: &[u8]) -> Digest256 {
        digest([&self.fingerprint, variant.file_name("bin").as_bytes(), image])
    }
}

impl Variant {
    pub(super) fn file_name(self, extension: &str) -> String {
        format!("{}-{}.{extension}", self.target, self.nvrtc)
    }

    pub(super) fn of_file(path: &Path) -> Option<Self> {
        let (target, nvrtc) = path.file_name()?.to_str()?.strip_suffix(".bin")?.split_once('-')?;
        let target = match target.strip_prefix("compute_") {
            Some(number) => Target::Ptx(Arch(number.parse().ok()?)),
            None => Target::Cubin(target.parse().ok()?),
        };
        Some(Self { target, nvrtc: nvrtc.parse().ok()? })
    }

    pub(super) fn runs_on(self, gpu: Arch, driver: Version) -> bool {
        self.target.runs_on(gpu) && driver >= self.target.oldest_driver(self.nvrtc)
    }
}
