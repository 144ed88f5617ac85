//! A name for the outcome of one compile, known without compiling.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::source::{digest, options};
use crate::{Arch, Header, Nvrtc, Source, Target};

impl Nvrtc {
    /// Changes with all that decides [`Nvrtc::compile`]: the text, the headers it can reach, the options, the
    /// architecture, and the compiler's version and file. `None` if that file is gone.
    pub fn fingerprint(&self, source: &Source, arch: Arch) -> Option<String> {
        let file = fs::metadata(self.path()).ok()?;
        let compiler = format!("{:?}", (self.version(), self.path(), file.len(), file.mtime(), file.mtime_nsec()));
        let options = format!("{} {}", options(arch).join(" "), Target::Cubin(arch));
        let headers = reachable(source).into_iter().flat_map(|header| [header.name, header.text]);
        let parts = [compiler.as_str(), &options, &source.name, &source.text].into_iter().chain(headers);
        Some(digest(parts.map(str::as_bytes)).map(|byte| format!("{byte:02x}")).concat())
    }
}

/// Any mention of a file's name counts, even in a comment or a skipped branch, so this errs towards too many.
fn reachable(source: &Source) -> Vec<&'static Header> {
    let mut unseen: Vec<_> = source.headers.iter().collect();
    let mut reached = Vec::new();
    let mut texts = vec![source.text.as_str()];
    while let Some(text) = texts.pop() {
        for header in unseen.extract_if(.., |header| text.contains(header.name.rsplit('/').next().unwrap_or(""))) {
            texts.push(header.text);
            reached.push(header);
        }
    }
    reached
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_are_reached_through_other_headers_and_circles_end() {
        static HEADERS: [Header; 4] = [
            Header { name: "ptx/base.cuh", text: "#include \"gemm/main.cu\"" },
            Header { name: "gemm/tile.cuh", text: "#if EW_ARCH >= 90\n#include \"ptx/base.cuh\"\n#endif" },
            Header { name: "gemm/main.cu", text: "#include \"tile.cuh\"" },
            Header { name: "route/route.cu", text: "#include \"ptx/base.cuh\"" },
        ];
        let source = Source { name: "main".into(), text: "#include \"gemm/main.cu\"".into(), headers: &HEADERS };
        let names: Vec<_> = reachable(&source).iter().map(|header| header.name).collect();
        assert_eq!(names, ["gemm/main.cu", "gemm/tile.cuh", "ptx/base.cuh"]);
    }
}
