//! Compiles the kernels that call NVSHMEM, and links them to it.

use std::path::Path;

use expertway_jit::{Arch, Source, Target, parallel_map};

use super::compile::recall_or_build;
use super::grid::Cell;
use crate::nvshmem::Found;

/// A cell for each architecture, or none if no architecture has a linker.
pub fn row(archs: &[Arch], linkers: &[Found], sources: &[Source], passes: Option<&Path>) -> Vec<Cell> {
    let Some(any) = linkers.iter().flatten().next() else { return Vec::new() };
    let columns: Vec<_> = archs.iter().copied().zip(linkers).collect();
    parallel_map(&columns, |&(arch, linker)| {
        let Ok(linker) = linker else { return Cell::linked(any, Target::Cubin(arch), Vec::new()) };
        let link =
            |source| recall_or_build(passes, source, || linker.fingerprint(source, arch), || linker.link(source, arch));
        Cell::linked(linker, linker.target, sources.iter().map(link).collect())
    })
}
