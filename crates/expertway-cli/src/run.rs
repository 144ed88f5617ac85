//! `expertway run`: one whole layer, checked and timed.

use std::path::PathBuf;

use expertway::internal::MAX_NODE_RANKS;
use expertway::{ExpertGroup, HubOptions, LowBit, Part, StoredLayer, bf16};
use serde_json::{Value, json};

use crate::layer::{Bank, Layer};
use crate::limit::{Limit, Work, three_digits};
use crate::machine::{Array, Choice, Machine};
use crate::measure::Stopwatch;
use crate::memory::require_host_memory;
use crate::models::{MAX_TOKENS, Model, count_up_to};
use crate::random::Slots;
use crate::ranks::Ranks;
use crate::verify::Check;
use crate::workload::{DeviceSlots, ExpertsCall, RouterCall};
use crate::{Output, Result, models, random, verify};

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's folder or hub id, in place of the built-in layer with random weights
    #[arg(long, value_name = "FOLDER_OR_HUB_ID", requires = "layer")]
    model: Option<PathBuf>,
    /// Which of the model's layers, counted from 0
    #[arg(long, value_name = "N", requires = "model")]
    layer: Option<usize>,
    /// The model's branch, tag or commit on the hub [default: main]
    #[arg(long, requires = "model")]
    revision: Option<String>,
    /// Quantise the model's experts to a low-bit format, such as int4, nvfp4 or int8, while loading them
    #[arg(long, value_name = "FORMAT", requires = "model")]
    quantize: Option<LowBit>,
    /// How many random tokens go in [default: 1024 on a GPU, 128 on the CPU]
    #[arg(long, value_name = "T", value_parser = count_up_to::<MAX_TOKENS>)]
    tokens: Option<usize>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Choice,
    /// Spread the experts over this many ranks, each with its own tokens
    #[arg(long, value_name = "R", value_parser = count_up_to::<MAX_NODE_RANKS>)]
    ranks: Option<usize>,
}

/// How the experts of `stored` will be held, as the end of a sentence about the layer.
fn held_as(stored: &StoredLayer, quantize: Option<LowBit>) -> Result<String> {
    const UNQUANTISED: &str = "in bfloat16";
    let held = |part| match (stored.packing(part).map(|packing| packing.format()), quantize) {
        (Some(own), Some(other)) if own != other && own != LowBit::Fp8Groups => {
            Err(format!("`--quantize` is {other}, but the experts are {own} already; leave it out"))
        }
        (own, Some(format)) if own != quantize => Ok(format!("quantised to {format}")),
        (Some(LowBit::Fp8Groups), _) => Ok("in FP8 as stored".into()),
        (Some(own), _) => Ok(format!("in {own} as stored")),
        _ if stored.block_rows(part).is_some() => Ok("decoded from FP8 to bfloat16".into()),
        _ => Ok(UNQUANTISED.into()),
    };
    Ok(match [held(Part::GateUp)?, held(Part::Down)?] {
        [first, second] if first != second => format!(", gate and up {first}, down {second}"),
        [both, _] if both == UNQUANTISED => String::new(),
        [both, _] => format!(", {both}"),
    })
}

/// Normal values for `tokens` rows.
pub fn random_tokens(tokens: usize, hidden: usize, rank: usize) -> Result<Vec<bf16>> {
    // A copy of the output comes back to the host as well.
    require_host_memory(2 * tokens * hidden * size_of::<bf16>())?;
    Ok(random::normal(tokens * hidden, 1.0, (rank as u64) << 32))
}

/// Prints which device is used, and why it is not the GPU if there is one.
pub fn announce(machine: &Machine, output: Output) -> Result<()> {
    if let Some(problem) = &machine.gpu_problem {
        output.line(format_args!("no GPU    {problem}"))?;
    }
    output.line(format_args!("back end  {} ({})", machine.device.backend(), machine.name()))
}

/// Prints the JSON object `facts`, with those that [`announce`] gives as text.
pub fn report(machine: &Machine, output: Output, mut facts: Value) -> Result<()> {
    facts["backend"] = json!(machine.device.backend().to_string());
    facts["device"] = json!(machine.name());
    facts["gpu_problem"] = json!(machine.gpu_problem);
    output.report(&facts)
}

/// One rank's whole layer.
pub struct Worker<'m> {
    host_x: Vec<bf16>,
    x: Array<'m>,
    router: RouterCall<'m>,
    /// The routed experts, and then the shared one.
    calls: Vec<ExpertsCall<'m>>,
}

impl<'m> Worker<'m> {
    pub fn new(
        machine: &'m Machine,
        group: Option<&'m ExpertGroup>,
        layer: &Layer,
        banks: &'m [Bank<Array<'m>>],
        tokens: usize,
    ) -> Result<Self> {
        let config = layer.config;
        let host_x = random_tokens(tokens, config.hidden, group.map_or(0, ExpertGroup::rank))?;
        let x = machine.upload(&host_x, &[tokens, config.hidden])?;
        let slots = [
            (group, DeviceSlots::poisoned(machine, tokens, config.top_k)?),
            (None, DeviceSlots::upload(machine, &Slots::shared(tokens), tokens)?),
        ];
        let calls = banks
            .iter()
            .zip(slots)
            .map(|(bank, (group, slots))| ExpertsCall::new(group, machine, config, bank, &x, slots));
        let calls = calls.collect::<Result<_>>()?;
        let mut worker = Self { router: RouterCall::new(machine, layer, &x)?, calls, host_x, x };
        // Loading a kernel can block behind another rank's waiting kernel, so all are loaded before the first exchange.
        worker.queue_own()?;
        Ok(worker)
    }

    fn queue_own(&mut self) -> Result<()> {
        self.router.queue(&self.x, &mut self.calls[0].slots)?;
        self.calls[1..].iter_mut().try_for_each(|call| call.queue(&self.x))
    }

    pub fn queue(&mut self) -> Result<()> {
        self.queue_own()?;
        self.calls[0].queue(&self.x)
    }

    pub fn check(&self, layer: &Layer) -> Result<(Check, Work)> {
        let config = layer.config;
        let mut check = verify::router(layer, &self.host_x, &self.router.logits()?, &self.calls[0].slots.download()?);
        let mut work = Work::gemm(self.host_x.len() / config.hidden, 1, config.experts * config.hidden);
        for (bank, call) in [&layer.routed].into_iter().chain(&layer.shared).zip(&self.calls) {
            let slots = call.slots.download()?;
            check = check.and(verify::experts(&config, bank, &self.host_x, &slots, &call.out.download()?)?);
            work = work.and(Work::experts(bank, &slots));
        }
        Ok((check, work))
    }
}

pub fn upload_banks<'m>(
    machine: &'m Machine,
    group: Option<&ExpertGroup>,
    layer: &Layer,
) -> Result<Vec<Bank<Array<'m>>>> {
    let routed = layer.routed.try_map(|stack| match group {
        Some(group) => {
            require_host_memory(group.local_experts().len() * stack.elements_each() * size_of::<bf16>())?;
            machine.upload_stack(&stack.part(group.local_experts()))
        }
        None => machine.upload_stack(stack),
    });
    [routed]
        .into_iter()
        .chain(layer.shared.iter().map(|bank| bank.try_map(|stack| machine.upload_stack(stack))))
        .collect()
}

pub fn main(arguments: &Arguments, hub: HubOptions, output: Output) -> Result<()> {
    let ranks = Ranks::open(arguments.device, arguments.ranks.unwrap_or(1))?;
    let machine = &ranks.machines[0];
    let (built_in, default_tokens) =
        if machine.cuda.is_some() { (models::QWEN3, 1024) } else { (models::GRANITE, 128) };
    let (name, layer) = match arguments.model.as_ref().zip(arguments.layer) {
        Some((model, n)) => {
            let hub = arguments.revision.iter().fold(hub, HubOptions::revision);
            let stored = StoredLayer::open_with(model, n, &hub)?;
            let held = held_as(&stored, arguments.quantize)?;
            (format!("{}, layer {n}{held}", model.display()), Layer::read(&stored, arguments.quantize)?)
        }
        None => (format!("random weights shaped like {built_in}"), Layer::random(&built_in.parse::<Model>()?)?),
    };
    let (config, tokens) = (layer.config, arguments.tokens.unwrap_or(default_tokens));
    announce(machine, output)?;
    output.line(format_args!("layer     {name}: {}", models::describe(&config)))?;
    output.line(format_args!("input     {tokens} random tokens in bfloat16"))?;
    let groups = if arguments.ranks.is_some() { ranks.join(&config, tokens)? } else { Vec::new() };
    if let Some(group) = groups.first() {
        let (experts, mebibytes) = (group.local_experts().len(), group.window_bytes().div_ceil(1 << 20));
        output.line(format_args!(
            "ranks     {ranks}, each with that input, up to {experts} experts and a window of {mebibytes} MiB"
        ))?;
    }

    let machines = || ranks.machines.iter().enumerate().map(|(rank, machine)| (machine, groups.get(rank)));
    let banks = machines().map(|(machine, group)| upload_banks(machine, group, &layer)).collect::<Result<Vec<_>>>()?;
    let workers =
        machines().zip(&banks).map(|((machine, group), banks)| Worker::new(machine, group, &layer, banks, tokens));
    let mut workers = workers.collect::<Result<Vec<_>>>()?;
    ranks.run(&groups, &mut workers, Worker::queue)?;
    let (mut check, work) = workers[0].check(&layer)?;
    for worker in &workers[1..] {
        check = check.and(worker.check(&layer)?.0);
    }
    output.line(format_args!(
        "error     {:.4}, at most {:.4} allowed: {} float64 on {} sampled tokens",
        check.error,
        check.tolerance,
        if check.matches { "matches" } else { "DOES NOT MATCH" },
        check.sampled_tokens
    ))?;

    let stopwatch = Stopwatch::new(machine, workers.len())?;
    let limit = Limit::new(&stopwatch);
    let timing =
        check.matches.then(|| ranks.time(&stopwatch, &groups, &mut workers, true, Worker::queue)).transpose()?;
    if let Some(timing) = timing {
        output.line(format_args!(
            "time      {} us (median of {} {})",
            three_digits(timing.median_us),
            timing.runs,
            stopwatch.method()
        ))?;
    }
    // One rank's work says nothing about the limits of a device that several share.
    let speed = timing.filter(|_| groups.is_empty()).map(|timing| limit.speed(work, timing));
    if let Some(speed) = &speed {
        let [bandwidth, rate] = [speed.gb_per_s, speed.tflop_per_s].map(three_digits);
        output.line(format_args!("speed     {bandwidth} GB/s of weights, {rate} TFLOP/s: {} limit", speed.share()))?;
        output.line(format_args!("limit     {limit}"))?;
    }
    let facts = json!({
        "limit": limit,
        "method": stopwatch.method(),
        "model": name,
        "shape": models::sizes(&config),
        "tokens": tokens,
        "check": check,
        "ranks": arguments.ranks,
        "timing": timing,
        "speed": speed,
    });
    report(machine, output, facts)?;
    if check.matches { Ok(()) } else { Err("the layer does not match float64".into()) }
}
