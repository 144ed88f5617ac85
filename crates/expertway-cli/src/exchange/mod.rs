//! `expertway bench --exchange`: dispatch and combine between ranks, each checked before it is timed.

mod cluster;
mod traffic;

use expertway::internal::MAX_NODE_RANKS;
use serde::Serialize;
use serde_json::json;

use self::traffic::{Dispatched, Form, Inputs, Sender};
use crate::limit::three_digits;
use crate::machine::{Array, Choice};
use crate::measure::{Stopwatch, Timing};
use crate::models::{Model, count_up_to};
use crate::random::Spread;
use crate::ranks::Ranks;
use crate::run::{announce, report};
use crate::{Output, Result, models};

/// Up to this many tokens a rank, launching a kernel takes about as long as running it.
const GRAPH_TOKENS: usize = 512;
const GPU_TOKENS: [usize; 2] = [128, 4096];

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    /// Time dispatch and combine, in place of the experts [defaults: deepseek-v3 at 128,4096 tokens a rank on a GPU]
    #[arg(long)]
    pub exchange: bool,
    /// How many ranks exchange tokens [default: 8 on a GPU, 2 on the CPU]
    #[arg(long, value_name = "R", value_parser = count_up_to::<MAX_NODE_RANKS>, requires = "exchange")]
    ranks: Option<usize>,
    /// The SMs that each rank uses [default: 14]
    #[arg(long, value_name = "N,...", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..), requires = "exchange")]
    sms: Vec<u16>,
    /// Run nothing: time the planning for 16 to 2048 ranks, and calculate their windows and traffic
    #[arg(long, requires = "exchange", conflicts_with_all = ["ranks", "sms", "routing", "device"])]
    plan: bool,
}

#[derive(Clone, Copy, Serialize)]
struct Case<'m> {
    model: &'m str,
    tokens: usize,
    routing: Spread,
    sms: usize,
    graphs: bool,
}

#[derive(Serialize)]
struct Point<'m> {
    #[serde(flatten)]
    case: Case<'m>,
    window_bytes: usize,
    operation: &'static str,
    /// What an average rank receives, its own tokens included.
    bytes: usize,
    /// A wrong result is not timed.
    timing: Option<Timing>,
}

const HEADING: &str = " tokens  routing  SMs  operation            launch  median us     p90 us  GB/s a rank";

impl Point<'_> {
    fn row(&self) -> String {
        let Self { case: Case { tokens, routing, sms, graphs, .. }, operation, .. } = *self;
        let (routing, launch) = (format!("{routing:?}").to_lowercase(), if graphs { "graphs" } else { "eager" });
        let figures = self.timing.map_or("  IS WRONG".to_owned(), |Timing { median_us, p90_us, .. }| {
            let [median, p90, rate] = [median_us, p90_us, self.bytes as f64 / median_us / 1e3].map(three_digits);
            format!("{median:>11}{p90:>11}{rate:>13}")
        });
        format!("{tokens:>7}  {routing:>7}  {sms:>3}  {operation:<19}  {launch:>6}{figures}")
    }
}

fn all(mut checks: impl Iterator<Item = Result<bool>>) -> Result<bool> {
    checks.try_fold(true, |right, check| Ok(right && check?))
}

/// Times each operation.
fn measure<'m>(ranks: &Ranks, stopwatch: &Stopwatch<'_>, inputs: &Inputs, case: Case<'m>) -> Result<Vec<Point<'m>>> {
    let groups = ranks.join(&inputs.config, case.tokens)?;
    let (window_bytes, mut points) = (groups[0].window_bytes(), Vec::new());
    let mut add = |operation, form, timing| {
        points.push(Point { case, window_bytes, operation, bytes: inputs.bytes_each(&groups, form), timing })
    };
    for (operation, form) in
        [("dispatch FP8", Form::Fp8), ("dispatch, with cast", Form::Cast), ("dispatch BF16", Form::Bf16)]
    {
        let senders = ranks
            .machines
            .iter()
            .zip(&groups)
            .map(|(machine, group)| Sender::new(machine, group, case.sms, inputs, form));
        let mut senders = senders.collect::<Result<Vec<_>>>()?;
        let dispatch = |sender: &mut Sender<'_>| sender.dispatch().map(drop);
        ranks.run(&groups, &mut senders, dispatch)?;
        let right = all(senders.iter().map(|sender| sender.is_right(inputs)))?;
        let timing = right.then(|| ranks.time(stopwatch, &groups, &mut senders, case.graphs, dispatch));
        add(operation, form, timing.transpose()?);
        if form != Form::Bf16 {
            continue;
        }
        let outs = ranks.machines.iter().map(|machine| inputs.output(machine)).collect::<Result<Vec<_>>>()?;
        let mut returns: Vec<_> = ranks.run(&groups, &mut senders, Sender::dispatch)?.into_iter().zip(outs).collect();
        let combine = |(dispatched, out): &mut (Dispatched<'_>, Array<'_>)| dispatched.combine(out);
        ranks.run(&groups, &mut returns, combine)?;
        let right = all(returns.iter().enumerate().map(|(rank, (_, out))| inputs.is_sum(&groups, rank, out)))?;
        let timing = right.then(|| ranks.time(stopwatch, &groups, &mut returns, case.graphs, combine));
        add("combine", form, timing.transpose()?);
    }
    Ok(points)
}

pub fn main(
    arguments: &Arguments,
    shapes: &[Model],
    tokens: &[usize],
    routings: &[Spread],
    device: Choice,
    output: Output,
) -> Result<()> {
    if arguments.plan {
        let shapes = if shapes.is_empty() { vec![models::DEEPSEEK.parse()?] } else { shapes.to_vec() };
        return cluster::main(&shapes, if tokens.is_empty() { &GPU_TOKENS } else { tokens }, output);
    }
    let mut ranks = Ranks::open(device, arguments.ranks.unwrap_or(8))?;
    let on_gpu = ranks.gpus > 0;
    if !on_gpu && arguments.ranks.is_none() {
        ranks = Ranks::open(device, 2)?;
    }
    let (shape, default_tokens) = if on_gpu { (models::DEEPSEEK, GPU_TOKENS) } else { (models::GRANITE, [16, 512]) };
    let shapes = if shapes.is_empty() { vec![shape.parse()?] } else { shapes.to_vec() };
    let tokens = if tokens.is_empty() { &default_tokens } else { tokens };
    let budgets = if arguments.sms.is_empty() { &[14] } else { &arguments.sms[..] };
    let (machine, count) = (&ranks.machines[0], ranks.machines.len());
    let stopwatch = Stopwatch::new(machine, count)?;
    announce(machine, output)?;
    output.line(format_args!("ranks     {ranks}"))?;
    output.line(
        "timed     from the first rank's start to the last one's end, routing included, after a flush of the caches",
    )?;

    let mut points = Vec::new();
    for Model { name, config, .. } in &shapes {
        output.line(format_args!("\n{name}: {}\n{HEADING}", models::describe(config)))?;
        for (&tokens, &routing) in
            tokens.iter().flat_map(|tokens| routings.iter().map(move |routing| (tokens, routing)))
        {
            // The inputs take long to make, and the windows are larger.
            ranks.require_windows(config, tokens)?;
            let inputs = Inputs::new(*config, count, tokens, routing)?;
            for &sms in budgets {
                let graphs = on_gpu && tokens <= GRAPH_TOKENS;
                let case = Case { model: name, tokens, routing, sms: sms.into(), graphs };
                for point in measure(&ranks, &stopwatch, &inputs, case)? {
                    output.line(point.row())?;
                    points.push(point);
                }
            }
        }
    }
    report(machine, output, json!({ "ranks": count, "gpus": ranks.gpus, "points": points }))?;
    if points.iter().all(|point| point.timing.is_some()) {
        Ok(())
    } else {
        Err("an exchange gave a wrong result".into())
    }
}
