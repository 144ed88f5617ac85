//! `expertway warm-up`: fills the kernel cache, for GPUs that need not be present.

use std::path::PathBuf;

use expertway::internal::{kernel_sources, nvshmem_sources};
use expertway_jit::{Arch, Cache, DriverReport, GpuInfo, Nvrtc, NvshmemLinker, Version};
use serde_json::{Value, json};

use crate::nvshmem::Need;
use crate::{Output, Result};

/// Kernels depend on the architecture alone, so a name is only a way to spell one.
const GPUS: &[(u32, &[&str])] = &[
    (75, &["t4", "rtx2080"]),
    (80, &["a30", "a100", "a800"]),
    (86, &["a10", "a10g", "a40", "a6000", "rtx3090"]),
    (89, &["l4", "l20", "l40", "l40s", "rtx4090"]),
    (90, &["h20", "h100", "h200", "h800", "gh200"]),
    (100, &["b100", "b200", "gb200"]),
    (103, &["b300", "gb300"]),
    (120, &["rtx5090", "rtxpro6000"]),
    (121, &["gb10"]),
];

#[derive(clap::Args)]
pub struct Arguments {
    /// A GPU such as h100, or an architecture such as sm_90; may be repeated [default: the GPUs present]
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = named_gpu)]
    gpu: Vec<Arch>,
    /// The CUDA version of the oldest driver that must run the kernels, such as 12.4
    #[arg(long, value_name = "VERSION")]
    driver: Option<Version>,
    /// The NVRTC library file to compile with [default: the one a layer call would choose]
    #[arg(long, value_name = "LIB")]
    nvrtc: Option<PathBuf>,
    /// What to do about the kernels that are linked to NVSHMEM
    #[arg(long, value_enum, default_value_t, value_name = "WHEN")]
    nvshmem: Need,
}

fn named_gpu(text: &str) -> std::result::Result<Arch, String> {
    let name = text.to_lowercase().replace([' ', '-'], "");
    let by_name = GPUS.iter().find(|(_, names)| names.contains(&name.as_str())).map(|&(arch, _)| Arch(arch));
    by_name.or(name.parse().ok()).ok_or_else(|| {
        let names: Vec<_> = GPUS.iter().flat_map(|(_, names)| *names).copied().collect();
        format!("it must be an architecture such as sm_90, or one of {}", names.join(", "))
    })
}

/// The GPUs to compile for, and the driver that must run the result.
fn machine(arguments: &Arguments) -> Result<(Vec<GpuInfo>, Option<Version>)> {
    if !arguments.gpu.is_empty() {
        let gpus = arguments.gpu.iter().map(|&arch| GpuInfo::typical(arch)?.for_kernels());
        return Ok((gpus.collect::<expertway_jit::Result<_>>()?, arguments.driver));
    }
    let advise = |problem: String| format!("{problem}; name a GPU to compile for, as in `--gpu h100`");
    let driver = DriverReport::gather().map_err(|error| advise(error.to_string()))?;
    let usable: Vec<_> = driver.gpus.iter().filter(|gpu| gpu.problem.is_none()).map(|gpu| gpu.info.clone()).collect();
    if usable.is_empty() {
        let problem = driver.gpus.iter().find_map(|gpu| gpu.problem.as_ref());
        return Err(advise(problem.map_or("the driver sees no GPU".into(), ToString::to_string)).into());
    }
    Ok((usable, arguments.driver.or(Some(driver.cuda))))
}

pub fn main(arguments: &Arguments, output: Output) -> Result<()> {
    let (mut gpus, driver) = machine(arguments)?;
    gpus.sort_by_key(|gpu| gpu.arch);
    gpus.dedup_by_key(|gpu| gpu.arch);
    if let Some(driver) = driver.filter(|driver| !(12..100).contains(&driver.0)) {
        let expected = "12.0 or later: the CUDA version that nvidia-smi shows, not the driver's release";
        return Err(format!("`--driver` is {driver}, but must be {expected}").into());
    }
    let cache = Cache::from_env();
    let archs: Vec<_> = gpus.iter().map(|gpu| gpu.arch).collect();
    let linkers = arguments.nvshmem.linkers(&archs, driver, output)?;
    let (mut filled, mut linked) = (Vec::new(), Vec::new());
    for (gpu, linker) in gpus.iter().zip(&linkers) {
        if arguments.nvshmem != Need::Only {
            filled.push(compile(arguments, &cache, gpu, driver, output)?);
        }
        if let Ok(linker) = linker {
            linked.push(link(linker, &cache, gpu, output)?);
        }
    }
    let folder = cache.folder().map(|folder| folder.display().to_string());
    output.line(format_args!("cache     {}", folder.as_deref().unwrap_or_default()))?;
    let nvshmem = json!({ "gpus": linked, "problem": linkers.iter().find_map(|linker| linker.as_ref().err()) });
    output.report(&json!({ "cache": folder, "gpus": filled, "nvshmem": nvshmem }))
}

fn compile(
    arguments: &Arguments,
    cache: &Cache,
    gpu: &GpuInfo,
    driver: Option<Version>,
    output: Output,
) -> Result<Value> {
    let (nvrtc, target) = match &arguments.nvrtc {
        None => Nvrtc::find(gpu.arch, driver)?,
        Some(path) => {
            let nvrtc = Nvrtc::open(path)?;
            let unfit = |why| format!("`--nvrtc` {} cannot serve {}: {why}", path.display(), gpu.arch);
            (nvrtc, nvrtc.target(gpu.arch, driver).map_err(unfit)?)
        }
    };
    let sources = kernel_sources(gpu);
    let compiled = cache.fill(&sources, gpu.source_arch, nvrtc, target)?;
    let (version, oldest_driver) = (nvrtc.version(), target.oldest_driver(nvrtc.version()));
    output.line(format_args!(
        "{:<9} {} kernels ({compiled} new) as {target} by NVRTC {version}, for drivers from CUDA {oldest_driver} on",
        gpu.arch,
        sources.len(),
    ))?;
    Ok(json!({
        "arch": gpu.arch.to_string(),
        "target": target.to_string(),
        "nvrtc": version.to_string(),
        "oldest_driver": oldest_driver.to_string(),
        "kernels": sources.len(),
        "compiled": compiled,
    }))
}

fn link(linker: &NvshmemLinker, cache: &Cache, gpu: &GpuInfo, output: Output) -> Result<Value> {
    let (sources, target, version) = (nvshmem_sources(), linker.target, linker.version());
    let (linked, oldest_driver) = (linker.fill(cache, &sources, gpu.source_arch)?, target.oldest_driver(version));
    output.line(format_args!(
        "{:<9} {} linked to NVSHMEM ({linked} new) as {target} by nvJitLink {version}, for drivers from CUDA {oldest_driver} on",
        gpu.arch,
        sources.len(),
    ))?;
    Ok(json!({
        "arch": gpu.arch.to_string(),
        "target": target.to_string(),
        "nvjitlink": version.to_string(),
        "oldest_driver": oldest_driver.to_string(),
        "kernels": sources.len(),
        "linked": linked,
    }))
}
