//! `expertway run`: one whole layer, checked and timed.

use std::path::PathBuf;

use expertway::{StoredLayer, bf16};
use serde_json::json;

use crate::{
    Output, Result,
    layer::Layer,
    limit::{Limit, Work, three_digits},
    machine::{Choice, Machine, require_host_memory},
    measure::Stopwatch,
    models::{self, Model},
    random::{self, Slots},
    verify,
    workload::{DeviceSlots, ExpertsCall, RouterCall},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A model's folder or hub id, in place of the built-in layer with random weights
    #[arg(long, value_name = "FOLDER_OR_HUB_ID", requires = "layer")]
    model: Option<PathBuf>,
    /// Which of the model's layers, counted from 0
    #[arg(long, value_name = "N", requires = "model")]
    layer: Option<usize>,
    /// How many random tokens go in [default: 1024 on a GPU, 128 on the CPU]
    #[arg(long, value_name = "T", value_parser = token_count)]
    tokens: Option<usize>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Choice,
}

pub fn token_count(text: &str) -> std::result::Result<usize, String> {
    const MAX_TOKENS: usize = 1 << 20;
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_TOKENS).contains(count));
    count.ok_or_else(|| format!("it must be a whole number from 1 to {MAX_TOKENS}"))
}

/// Normal values for `tokens` rows.
pub fn random_tokens(tokens: usize, hidden: usize) -> Result<Vec<bf16>> {
    // A copy of the output comes back to the host as well.
    require_host_memory(2 * tokens * hidden * size_of::<bf16>())?;
    Ok(random::normal(tokens * hidden, 1.0, 0))
}

/// Prints which device is used, and why it is not the GPU if there is one.
pub fn announce(machine: &Machine, output: Output) -> Result<()> {
    if let Some(problem) = &machine.gpu_problem {
        output.line(format_args!("no GPU    {problem}"))?;
    }
    output.line(format_args!("back end  {} ({})", machine.device.backend(), machine.name()))
}

pub fn main(arguments: &Arguments, output: Output) -> Result<()> {
    let machine = Machine::open(arguments.device)?;
    let (built_in, default_tokens) =
        if machine.cuda.is_some() { (models::QWEN3, 1024) } else { (models::GRANITE, 128) };
    let (name, layer) = match arguments.model.as_ref().zip(arguments.layer) {
        Some((model, n)) => (format!("{}, layer {n}", model.display()), Layer::read(&StoredLayer::open(model, n)?)?),
        None => (format!("random weights shaped like {built_in}"), Layer::random(&built_in.parse::<Model>()?)?),
    };
    let (config, tokens) = (layer.config, arguments.tokens.unwrap_or(default_tokens));
    announce(&machine, output)?;
    output.line(format_args!("layer     {name}: {}", models::describe(&config)))?;
    output.line(format_args!("input     {tokens} random tokens in bfloat16"))?;

    let host_x = random_tokens(tokens, config.hidden)?;
    let x = machine.upload(&host_x, &[tokens, config.hidden])?;
    let host_banks: Vec<_> = [&layer.routed].into_iter().chain(&layer.shared).collect();
    let banks = host_banks.iter().map(|bank| bank.try_map(|stack| machine.upload_stack(stack)));
    let banks = banks.collect::<Result<Vec<_>>>()?;
    let slots = [
        DeviceSlots::poisoned(&machine, tokens, config.top_k)?,
        DeviceSlots::upload(&machine, &Slots::shared(tokens), tokens)?,
    ];
    let calls = banks.iter().zip(slots).map(|(bank, slots)| ExpertsCall::new(&machine, config, bank, &x, slots));
    let mut calls = calls.collect::<Result<Vec<_>>>()?;
    let mut router = RouterCall::new(&machine, &layer, &x)?;
    let queue = |router: &mut RouterCall<'_>, calls: &mut [ExpertsCall<'_>]| {
        router.queue(&x, &mut calls[0].slots)?;
        calls.iter_mut().try_for_each(|call| call.queue(&x))
    };
    queue(&mut router, &mut calls)?;

    let mut check = verify::router(&layer, &host_x, &router.logits()?, &calls[0].slots.download()?);
    let mut work = Work::product(tokens, 1, config.experts * config.hidden);
    for (bank, call) in host_banks.iter().zip(&calls) {
        let slots = call.slots.download()?;
        check = check.and(verify::experts(&config, bank, &host_x, &slots, &call.out.download()?)?);
        work = work + Work::experts(bank, &slots);
    }
    output.line(format_args!(
        "error     {:.4}, at most {:.4} allowed: {} float64 on {} sampled tokens",
        check.error,
        check.tolerance,
        if check.matches { "matches" } else { "DOES NOT MATCH" },
        check.sampled_tokens
    ))?;

    let stopwatch = Stopwatch::new(&machine)?;
    let limit = Limit::new(&stopwatch);
    let timing = check.matches.then(|| stopwatch.time(|| queue(&mut router, &mut calls))).transpose()?;
    let speed = timing.map(|timing| limit.speed(work, timing));
    if let Some(speed) = &speed {
        let [time, bandwidth, rate] = [speed.timing.median_us, speed.gb_per_s, speed.tflop_per_s].map(three_digits);
        output.line(format_args!("time      {time} us (median of {} {})", speed.timing.runs, stopwatch.method()))?;
        output.line(format_args!("speed     {bandwidth} GB/s of weights, {rate} TFLOP/s: {} limit", speed.share()))?;
        output.line(format_args!("limit     {limit}"))?;
    }
    output.report(&json!({
        "backend": machine.device.backend().to_string(),
        "device": machine.name(),
        "gpu_problem": machine.gpu_problem,
        "limit": limit,
        "method": stopwatch.method(),
        "model": name,
        "shape": models::sizes(&config),
        "tokens": tokens,
        "check": check,
        "speed": speed,
    }))?;
    if check.matches { Ok(()) } else { Err("the layer does not match float64".into()) }
}
