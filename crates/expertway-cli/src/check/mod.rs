//! `expertway check`: compiles kernels across compilers and architectures, with no GPU.

mod compile;
mod grid;
mod link;
mod sample;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use expertway::internal::{kernel_sources, nvshmem_sources};
use expertway_jit::{Arch, GpuInfo, Nvrtc, Source, Target, parallel_map};
use serde_json::json;

use self::compile::recall_or_build;
use self::grid::Cell;
use crate::nvshmem::Need;
use crate::{Output, Result};

const USUAL_ARCHS: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];
const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Arguments {
    /// A CUDA file that includes no header, in place of Expertway's kernels
    #[arg(value_name = "FILE.cu")]
    file: Option<PathBuf>,
    /// An NVRTC library file; may be repeated [default: every version found]
    #[arg(long, value_name = "LIB")]
    nvrtc: Vec<PathBuf>,
    /// An architecture; may be repeated [default: sm_75, 80, 86, 89, 90a, 100 and 120]
    #[arg(long, value_name = "sm_XX", value_delimiter = ',')]
    arch: Vec<Arch>,
    /// Every architecture from sm_75 on that one of the compilers knows
    #[arg(long, conflicts_with = "arch")]
    all_archs: bool,
    /// Compile each kernel in one cell only, and in each cell a kernel of every source file
    #[arg(long, conflicts_with = "file")]
    sample: bool,
    /// What to do about the kernels that are linked to NVSHMEM
    #[arg(long, value_enum, default_value_t, value_name = "WHEN")]
    nvshmem: Need,
    /// Keep passing results in this folder, and reuse them while nothing that decides them changes
    #[arg(long, value_name = "FOLDER", hide = true)]
    remember: Option<PathBuf>,
}

pub fn main(arguments: &Arguments, output: Output) -> Result<()> {
    let file = arguments.file.as_deref().map(read_source).transpose()?;
    if let Some(folder) = &arguments.remember {
        fs::create_dir_all(folder).map_err(|error| format!("cannot create {}: {error}", folder.display()))?;
    }
    let compiles = arguments.nvshmem != Need::Only;
    let compilers = if compiles || arguments.all_archs { compilers(&arguments.nvrtc)? } else { Vec::new() };
    let archs = archs(arguments, &compilers);
    // A file is taken for one that calls NVSHMEM only if the option says so.
    let links = file.is_none() || arguments.nvshmem != Need::Auto;
    let linkers = if links { arguments.nvshmem.linkers(&archs, None, output)? } else { Vec::new() };

    let mut cells =
        if compiles { compile_rows(arguments, file.as_ref(), &compilers, &archs, output)? } else { Vec::new() };
    let compiled_cells = cells.len();
    if let Some(linker) = linkers.iter().flatten().next() {
        let sources = file.map_or_else(nvshmem_sources, |file| vec![file]);
        let times = plural(sources.len() * linkers.iter().flatten().count(), "time");
        output.line(format_args!("linking to NVSHMEM {times} with nvJitLink {}\n", linker.version()))?;
        cells.extend(link::row(&archs, &linkers, &sources, arguments.remember.as_deref()));
    }

    let failed = cells.iter().filter(|cell| cell.failed()).count();
    grid::print(&cells, archs.len(), output)?;
    let (compiled, linked) = cells.split_at(compiled_cells);
    let nvshmem = json!({ "cells": linked, "problem": linkers.iter().find_map(|linker| linker.as_ref().err()) });
    output.report(&json!({ "ok": failed == 0, "cells": compiled, "nvshmem": nvshmem }))?;
    if failed == 0 { Ok(()) } else { Err(format!("{} failed", plural(failed, "cell")).into()) }
}

/// For each compiler, a cell for each architecture.
fn compile_rows(
    arguments: &Arguments,
    file: Option<&Source>,
    compilers: &[&'static Nvrtc],
    archs: &[Arch],
    output: Output,
) -> Result<Vec<Cell>> {
    let (mut cells, mut sources) = (Vec::new(), Vec::new());
    for &nvrtc in compilers {
        for &arch in archs {
            let kernels = match file {
                Some(file) => vec![file.clone()],
                None => kernel_sources(&GpuInfo::typical(arch)?),
            };
            sources.push(if nvrtc.archs().contains(&arch) { kernels } else { Vec::new() });
            cells.push((nvrtc, arch));
        }
    }
    let every = |(cell, kernels): (usize, &Vec<Source>)| (0..kernels.len()).map(move |kernel| (cell, kernel));
    let jobs =
        if arguments.sample { sample::cover(&sources) } else { sources.iter().enumerate().flat_map(every).collect() };
    if jobs.is_empty() {
        let known = compilers.iter().map(|nvrtc| {
            let archs: Vec<_> = nvrtc.archs().iter().map(Arch::to_string).collect();
            format!("NVRTC {} knows {}", nvrtc.version(), archs.join(", "))
        });
        return Err(format!("no compiler knows any `--arch` given: {}", known.collect::<Vec<_>>().join("; ")).into());
    }

    output.line(format_args!(
        "compiling {} times with {} of NVRTC\n",
        jobs.len(),
        plural(compilers.len(), "version")
    ))?;
    let results = parallel_map(&jobs, |&(cell, kernel)| {
        let ((nvrtc, arch), source) = (cells[cell], &sources[cell][kernel]);
        let passes = arguments.remember.as_deref();
        recall_or_build(passes, source, || nvrtc.fingerprint(source, arch), || nvrtc.compile(source, arch))
    });
    let mut by_cell = vec![Vec::new(); cells.len()];
    for (&(cell, _), result) in jobs.iter().zip(results) {
        by_cell[cell].push(result);
    }
    let cell = |((nvrtc, arch), kernels)| Cell::new(nvrtc, Target::Cubin(arch), kernels);
    Ok(cells.into_iter().zip(by_cell).map(cell).collect())
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn read_source(path: &Path) -> Result<Source> {
    let mut bytes = Vec::new();
    fs::File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    if bytes.len() as u64 > MAX_FILE_BYTES || bytes.contains(&0) {
        return Err(format!("{} must be a text file of at most {} MiB", path.display(), MAX_FILE_BYTES >> 20).into());
    }
    let name = path.file_stem().unwrap_or_default().to_string_lossy().into();
    Ok(Source { name, text: String::from_utf8_lossy(&bytes).into(), headers: &[] })
}

/// Those named, or else one copy of each usable version found; oldest first.
fn compilers(named: &[PathBuf]) -> Result<Vec<&'static Nvrtc>> {
    let mut compilers = named.iter().map(Nvrtc::open).collect::<expertway_jit::Result<Vec<_>>>()?;
    if named.is_empty() {
        // With none usable, this is the error that says how to get one.
        Nvrtc::find(Arch::HOPPER, None)?;
        let usable = Nvrtc::candidates().filter(|candidate| candidate.target(Arch::HOPPER, None).is_ok());
        compilers.extend(usable.filter_map(|candidate| candidate.nvrtc.ok()));
    }
    compilers.sort_by_key(|nvrtc| nvrtc.version());
    compilers.dedup_by(|a, b| a.path() == b.path() || (named.is_empty() && a.version() == b.version()));
    Ok(compilers)
}

fn archs(arguments: &Arguments, compilers: &[&Nvrtc]) -> Vec<Arch> {
    let mut archs = if arguments.all_archs {
        compilers.iter().flat_map(|nvrtc| nvrtc.archs()).copied().filter(|&arch| arch >= Arch::OLDEST).collect()
    } else if arguments.arch.is_empty() {
        USUAL_ARCHS.map(Arch).into()
    } else {
        arguments.arch.clone()
    };
    archs.sort();
    archs.dedup();
    archs
}
