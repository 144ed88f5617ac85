//! The text of a kernel, and the options it is compiled with.

use sha2::{Digest, Sha256};

use crate::Arch;

/// A file that a [`Source`] may include.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The name as written in `#include "ptx/copy.cuh"`.
    pub name: &'static str,
    /// Its contents.
    pub text: &'static str,
}

/// CUDA C++ for one kernel, which includes no toolkit header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    /// Labels the kernel, and is its `extern "C" __global__` entry point.
    pub name: String,
    /// The translation unit.
    pub text: String,
    /// Everything it may include.
    pub headers: &'static [Header],
}

impl Source {
    /// The name that compiler messages give to [`Source::text`].
    pub(crate) fn file_name(&self) -> String {
        format!("{}.cu", self.name)
    }

    /// The headers that the text includes, directly or through others. The compiler is given only these, so no file
    /// outside the cache key can change the binary.
    ///
    /// A header's name in quotes counts wherever it stands, even in a comment or a skipped branch.
    pub fn includes(&self) -> Vec<&'static Header> {
        let (mut unseen, mut reached): (Vec<_>, _) = (self.headers.iter().collect(), Vec::new());
        let mut texts = vec![self.text.as_str()];
        while let Some(text) = texts.pop() {
            for quoted in text.split('"') {
                for header in unseen.extract_if(.., |header| header.name == quoted) {
                    texts.push(header.text);
                    reached.push(header);
                }
            }
        }
        reached
    }

    /// The text, then each header it includes in a block that the preprocessor skips: all a reader needs, in one file.
    pub(crate) fn listing(&self) -> String {
        let skipped = |header: &Header| format!("\n#if 0  // {}\n{}\n#endif\n", header.name, header.text);
        self.text.clone() + &self.includes().into_iter().map(skipped).collect::<String>()
    }

    /// Covers everything that changes the binary but the compiler and its target, which a cache entry's name holds.
    pub(crate) fn fingerprint(&self, source_arch: Arch) -> Digest256 {
        let options = options(source_arch).join(" ");
        let headers = self.includes().into_iter().flat_map(|header| [header.name, header.text]);
        digest([options.as_str(), &self.name, &self.text].into_iter().chain(headers).map(str::as_bytes))
    }
}

/// The options of every compile, whatever the compiler and target.
pub(crate) fn options(source_arch: Arch) -> [String; 4] {
    ["-std=c++17".into(), format!("-DEW_ARCH={}", source_arch.0), "-default-device".into(), "--ptxas-options=-v".into()]
}

pub(crate) type Digest256 = [u8; 32];

/// SHA-256 of a list. Lengths are hashed too, so moving a byte from one part to the next changes the result.
pub(crate) fn digest<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Digest256 {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize().into()
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
