//! `expertway doctor`: what this machine has, what Expertway makes of it, and whether that works.

use expertway::Backend;
use expertway::internal::network::{find_nodes, machine_name};
use expertway_jit::{Arch, Cache, Candidate, DriverReport, Error, GpuReport, NcclReport, Nvrtc, Target, Version};
use serde_json::{Value, json};

use crate::integrations::{Python, describe_deep_ep, describe_engines};
use crate::layer::Layer;
use crate::machine::{Choice, Machine};
use crate::run::{Worker, upload_banks};
use crate::verify::Check;
use crate::{Output, Result, nvshmem};

const FEATURES: [&str; 5] = ["route", "experts", "grouped_linear", "linear", "exchange"];
/// No size is a whole number of tiles, and the token counts reach the plans for few and for many rows.
const TEST_LAYER: &str = "264x136x8x2";
const TEST_TOKENS: [usize; 2] = [3, 777];

pub fn main(python: Option<&Python>, output: Output) -> Result<()> {
    let version = env!("CARGO_PKG_VERSION");
    output.line(format_args!("expertway {version}"))?;
    let gathered = DriverReport::gather();
    let driver = describe_driver(&gathered, output)?;
    let (cuda, gpus) = gathered.as_ref().map_or((None, &[][..]), |driver| (Some(driver.cuda), &driver.gpus));
    let gpu_facts = gpus.iter().enumerate().map(|(ordinal, gpu)| describe_gpu(ordinal, gpu, output));
    let gpu_facts = gpu_facts.collect::<Result<Vec<_>>>()?;
    let nvrtc = describe_compilers(gpus, cuda, output)?;
    let nccl = describe_nccl(output)?;
    let nvshmem = nvshmem::describe(&archs_to_serve(gpus).0, cuda, output)?;
    let cache = describe_cache(output)?;
    let topology = describe_topology(gpus, output)?;
    let deep_ep = describe_deep_ep(python.map(|python| &python.deep_ep), output)?;
    let engines = describe_engines(python.map(|python| &python.engines[..]), output)?;

    // An old GPU, like no GPU, is a fact about the machine and not a fault to be mended.
    let new_enough = |&ordinal: &usize| !matches!(gpus[ordinal].problem, Some(Error::GpuTooOld { .. }));
    let choices = (0..gpus.len()).filter(new_enough).map(Choice::Cuda).chain([Choice::Cpu]);
    let devices = choices.map(|choice| try_device(choice, output)).collect::<Result<Vec<_>>>()?;
    let failed = devices.iter().filter(|device| !device["problem"].is_null()).count();
    let problem = match gathered {
        Err(Error::NoDriver { .. }) | Ok(_) => (failed > 0).then(|| "a self-test failed".to_owned()),
        Err(error) => Some(error.to_string()),
    };
    output.report(&json!({
        "version": version,
        "ok": problem.is_none(),
        "driver": driver,
        "gpus": gpu_facts,
        "nvrtc": nvrtc,
        "nccl": nccl,
        "nvshmem": nvshmem,
        "topology": topology,
        "cache": cache,
        "deep_ep": deep_ep,
        "engines": engines,
        "devices": devices,
    }))?;
    problem.map_or(Ok(()), |problem| Err(problem.into()))
}

fn describe_driver(driver: &expertway_jit::Result<DriverReport>, output: Output) -> Result<Value> {
    match driver {
        Ok(DriverReport { cuda, release, gpus }) => {
            let named = release.as_ref().map(|release| format!("{release}, ")).unwrap_or_default();
            let idle = if gpus.is_empty() { "; it sees no GPU" } else { "" };
            output.line(format_args!("driver    {named}for CUDA {cuda}{idle}"))?;
            Ok(json!({ "cuda": cuda.to_string(), "release": release, "problem": null }))
        }
        Err(error) => {
            output.line(format_args!("driver    {error}"))?;
            Ok(json!({ "cuda": null, "release": null, "problem": error.to_string() }))
        }
    }
}

fn describe_gpu(ordinal: usize, GpuReport { info, problem, peers }: &GpuReport, output: Output) -> Result<Value> {
    let forced = if info.source_arch == info.arch { String::new() } else { format!(" run as {}", info.source_arch) };
    output.line(format_args!(
        "GPU {ordinal:<5} {}, {}{forced}, {} SMs, {} KiB of shared memory a block, {:.0} GiB; peer access to {}",
        info.name,
        info.arch,
        info.sms,
        info.smem_per_block >> 10,
        info.memory_bytes as f64 / f64::from(1 << 30),
        if peers.is_empty() { "no other GPU".into() } else { format!("GPUs {peers:?}") },
    ))?;
    problem.iter().try_for_each(|problem| output.line(format_args!("          {problem}")))?;
    Ok(json!({
        "name": info.name,
        "arch": info.arch.to_string(),
        "source_arch": info.source_arch.to_string(),
        "sms": info.sms,
        "smem_per_block": info.smem_per_block,
        "memory_bytes": info.memory_bytes,
        "peers": peers,
        "problem": problem.as_ref().map(Error::to_string),
    }))
}

/// Each kind of GPU present, or an H100 if there is none; and the words that say so.
fn archs_to_serve(gpus: &[GpuReport]) -> (Vec<Arch>, &'static str) {
    let mut archs: Vec<_> = gpus.iter().map(|gpu| gpu.info.arch).filter(|&arch| arch >= Arch::OLDEST).collect();
    archs.sort();
    archs.dedup();
    if archs.is_empty() { (vec![Arch::HOPPER], "if there were an ") } else { (archs, "") }
}

/// Every copy found, with its verdict for each kind of GPU.
fn describe_compilers(gpus: &[GpuReport], driver: Option<Version>, output: Output) -> Result<Value> {
    let (archs, supposing) = archs_to_serve(gpus);
    let choices: Vec<_> = archs.iter().map(|&arch| Nvrtc::find(arch, driver).map(|(nvrtc, _)| nvrtc)).collect();

    let mut found = Vec::new();
    for candidate in Nvrtc::candidates() {
        let Candidate { path, origin, nvrtc } = &candidate;
        let version = nvrtc.as_ref().ok().map(|nvrtc| nvrtc.version().to_string());
        let named = version.as_deref().unwrap_or("unreadable");
        output.line(format_args!("NVRTC     {named} from {origin}: {}", path.display()))?;
        let mut verdicts = Vec::new();
        for (&arch, choice) in archs.iter().zip(&choices) {
            let (chosen, reason) = verdict(&candidate, choice.as_ref().ok().copied(), arch, driver);
            let label = if chosen { "chosen" } else { "not chosen" };
            output.line(format_args!("          {supposing}{arch}: {label}, as {reason}"))?;
            verdicts.push(json!({ "arch": arch.to_string(), "chosen": chosen, "reason": reason }));
        }
        let (path, origin) = (path.display().to_string(), origin.to_string());
        found.push(json!({ "path": path, "origin": origin, "version": version, "verdicts": verdicts }));
    }
    let mut problems = Vec::new();
    for error in choices.iter().filter_map(|choice| choice.as_ref().err()) {
        // The reasons have been given above, copy by copy.
        let Error::NoNvrtc { arch, remedy, .. } = error else { return Err(error.clone().into()) };
        let problem = format!("none is usable for {arch}; {remedy}");
        output.line(format_args!("NVRTC     {problem}"))?;
        problems.push(problem);
    }
    Ok(json!({ "found": found, "problems": problems }))
}

fn verdict(candidate: &Candidate, choice: Option<&Nvrtc>, arch: Arch, driver: Option<Version>) -> (bool, String) {
    let target = match candidate.target(arch, driver) {
        Ok(target) => target,
        Err(why) => return (false, why),
    };
    match choice {
        Some(choice) if candidate.nvrtc.as_ref().is_ok_and(|nvrtc| nvrtc.path() == choice.path()) => {
            (true, format!("it is the first that builds {target}"))
        }
        Some(choice) if choice.target(arch, driver) != Ok(target) && matches!(target, Target::Ptx(_)) => {
            (false, format!("it does not know {arch}, and would build only {target}"))
        }
        _ => (false, "an earlier one fits too".into()),
    }
}

fn describe_nccl(output: Output) -> Result<Value> {
    let Some(NcclReport { path, origin, version }) = NcclReport::gather() else {
        output.line("NCCL      not found; only GPUs of several nodes need it")?;
        return Ok(Value::Null);
    };
    let named = version.clone().unwrap_or_else(|problem| format!("unusable ({problem})"));
    output.line(format_args!("NCCL      {named} from {origin}: {}", path.display()))?;
    let (path, origin) = (path.display().to_string(), origin.to_string());
    Ok(json!({ "path": path, "origin": origin, "version": version.as_ref().ok(), "problem": version.as_ref().err() }))
}

/// The nodes that a rank on each GPU would form.
fn describe_topology(gpus: &[GpuReport], output: Output) -> Result<Value> {
    let nodes = find_nodes(gpus.len(), |a, b| gpus[a].peers.contains(&b) && gpus[b].peers.contains(&a));
    let name = machine_name();
    output.line(format_args!("node      ranks may share memory with those that also print: {name}"))?;
    if !gpus.is_empty() {
        output.line(format_args!(
            "          its GPUs form the nodes {nodes:?}: peer access within each, NCCL between them"
        ))?;
    }
    Ok(json!({ "name": name, "gpu_nodes": nodes }))
}

fn describe_cache(output: Output) -> Result<Value> {
    let cache = Cache::from_env();
    let (folder, state) = (cache.folder().map(|folder| folder.display().to_string()), cache.state());
    output.line(format_args!(
        "cache     {}: {} kernels, {} of {} MiB",
        folder.as_deref().unwrap_or("nowhere"),
        state.entries,
        state.bytes.div_ceil(1 << 20),
        state.limit_bytes >> 20
    ))?;
    if let Some(problem) = &state.problem {
        output.line(format_args!("          new kernels are kept in memory only: {problem}"))?;
    }
    let mut facts = json!(state);
    facts["folder"] = json!(folder);
    Ok(facts)
}

/// Says which back end the features get on a device, and tests them there.
fn try_device(choice: Choice, output: Output) -> Result<Value> {
    let name = if let Choice::Cuda(ordinal) = choice { format!("cuda:{ordinal}") } else { "cpu".into() };
    let mut backend: Option<Backend> = None;
    let check = Machine::open(choice).and_then(|machine| {
        backend = Some(machine.device.backend());
        self_test(&machine)
    });
    let problem = match &check {
        Ok(check) if check.matches => None,
        Ok(check) => Some(format!("the layer's error is {:.4}, above {:.4}", check.error, check.tolerance)),
        Err(error) => Some(error.to_string()),
    };
    let gets = backend.map_or("no back end".into(), |backend| format!("the {backend} back end"));
    output.line(format_args!("{name:<9} {} get {gets}", FEATURES.join(", ")))?;
    match &problem {
        None => output.line("          self-test passed: a small layer matches float64")?,
        Some(problem) => output.line(format_args!("          self-test FAILED: {problem}"))?,
    }
    let features = FEATURES.map(|feature| (feature.to_owned(), json!(backend.map(|backend| backend.to_string()))));
    Ok(json!({ "device": name, "backends": Value::from_iter(features), "self_test": check.ok(), "problem": problem }))
}

fn self_test(machine: &Machine) -> Result<Check> {
    let layer = Layer::random(&TEST_LAYER.parse()?)?;
    let banks = upload_banks(machine, None, &layer)?;
    let [few, many] = TEST_TOKENS.map(|tokens| -> Result<Check> {
        let mut worker = Worker::new(machine, None, &layer, &banks, tokens)?;
        worker.queue()?;
        Ok(worker.check(&layer)?.0)
    });
    Ok(few?.and(many?))
}
