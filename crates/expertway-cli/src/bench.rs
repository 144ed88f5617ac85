//! `expertway bench`: the experts of named shapes over token counts, each checked before it is timed.

use serde::Serialize;
use serde_json::json;

use crate::layer::Layer;
use crate::limit::{Limit, Speed, Work, three_digits};
use crate::machine::{Choice, Machine};
use crate::measure::Stopwatch;
use crate::models::{MAX_TOKENS, Model, count_up_to};
use crate::random::{Slots, Spread};
use crate::run::{announce, random_tokens, report};
use crate::verify::Check;
use crate::workload::{DeviceSlots, ExpertsCall};
use crate::{Output, Result, exchange, models, verify};

#[derive(clap::Args)]
pub struct Arguments {
    /// Shapes by name, or as HxIxExK [default: qwen3-30b-a3b,deepseek-v3-rank on a GPU, granite-1b-a400m on the CPU]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    model: Vec<Model>,
    /// Every named shape
    #[arg(long, conflicts_with_all = ["model", "exchange"])]
    all: bool,
    /// Token counts [default: 1,16,128,1024,8192 on a GPU, 1,16,512 on the CPU]
    #[arg(long, value_name = "T,...", value_delimiter = ',', value_parser = count_up_to::<MAX_TOKENS>)]
    tokens: Vec<usize>,
    /// How tokens choose their experts
    #[arg(long, value_name = "KIND,...", value_delimiter = ',', default_value = "uniform")]
    routing: Vec<Spread>,
    /// auto, cpu, cuda or cuda:N
    #[arg(long, default_value = "auto")]
    device: Choice,
    #[command(flatten)]
    exchange: exchange::Arguments,
}

#[derive(Serialize)]
struct Point {
    model: String,
    shape: serde_json::Value,
    tokens: usize,
    routing: Spread,
    /// The rows of the busiest expert over the mean.
    busiest_load: f64,
    check: Check,
    /// A wrong result is not timed.
    speed: Option<Speed>,
}

const COLUMNS: [&str; 9] =
    ["tokens", "routing", "busiest", "error", "median us", "p90 us", "GB/s", "TFLOP/s", "share of limit"];

fn table_row(cells: &[impl AsRef<str>]) -> String {
    let cells = cells.iter().zip(COLUMNS).map(|(cell, title)| format!("{:>1$}", cell.as_ref(), title.len().max(7)));
    cells.collect::<Vec<_>>().join("  ")
}

impl Point {
    fn row(&self) -> String {
        let mut cells = vec![
            self.tokens.to_string(),
            format!("{:?}", self.routing).to_lowercase(),
            format!("{:.1}x", self.busiest_load),
            format!("{:.4}", self.check.error),
        ];
        match &self.speed {
            Some(speed @ Speed { timing, .. }) => {
                cells.extend([timing.median_us, timing.p90_us, speed.gb_per_s, speed.tflop_per_s].map(three_digits));
                format!("{}  {}", table_row(&cells), speed.share())
            }
            None => format!("{}  DOES NOT MATCH float64", table_row(&cells)),
        }
    }
}

struct Sweep<'a> {
    machine: &'a Machine,
    stopwatch: &'a Stopwatch<'a>,
    limit: Limit,
    tokens: &'a [usize],
    routings: &'a [Spread],
    output: Output,
    points: Vec<Point>,
}

impl Sweep<'_> {
    fn add(&mut self, model: &Model) -> Result<()> {
        let (machine, config) = (self.machine, model.config);
        let layer = Layer::random(model)?;
        let bank = layer.routed.try_map(|stack| machine.upload_stack(stack))?;
        self.output.line(table_row(&COLUMNS))?;
        for &tokens in self.tokens {
            let host_x = random_tokens(tokens, config.hidden, 0)?;
            let x = machine.upload(&host_x, &[tokens, config.hidden])?;
            for &routing in self.routings {
                let slots = Slots::random(tokens, config.experts, config.top_k, routing)?;
                let mut call =
                    ExpertsCall::new(None, machine, config, &bank, &x, DeviceSlots::upload(machine, &slots, tokens)?)?;
                call.queue(&x)?;
                let check = verify::experts(&config, &layer.routed, &host_x, &slots, &call.out.download()?)?;
                let timing = check.matches.then(|| self.stopwatch.time(|| call.queue(&x))).transpose()?;
                let busiest = slots.loads(config.experts).into_iter().max().unwrap_or(0);
                let point = Point {
                    model: model.name.clone(),
                    shape: models::sizes(&config),
                    tokens,
                    routing,
                    busiest_load: (busiest * config.experts) as f64 / slots.ids.len() as f64,
                    check,
                    speed: timing.map(|timing| self.limit.speed(Work::experts(&layer.routed, &slots), timing)),
                };
                self.output.line(point.row())?;
                self.points.push(point);
            }
        }
        Ok(())
    }
}

pub fn main(arguments: &Arguments, output: Output) -> Result<()> {
    if arguments.exchange.exchange {
        let Arguments { exchange, model, tokens, routing, device, .. } = arguments;
        return exchange::main(exchange, model, tokens, routing, *device, output);
    }
    let machine = Machine::open(arguments.device)?;
    let (default_models, default_tokens): (&[&str], &[usize]) = match machine.cuda {
        Some(_) => (&[models::QWEN3, models::DEEPSEEK_RANK], &[1, 16, 128, 1024, 8192]),
        None => (&[models::GRANITE], &[1, 16, 512]),
    };
    let models = match arguments.model.as_slice() {
        [] => Model::all().filter(|model| arguments.all || default_models.contains(&model.name.as_str())).collect(),
        named => named.to_vec(),
    };
    let stopwatch = Stopwatch::new(&machine, 1)?;
    let mut sweep = Sweep {
        machine: &machine,
        stopwatch: &stopwatch,
        limit: Limit::new(&stopwatch),
        tokens: if arguments.tokens.is_empty() { default_tokens } else { &arguments.tokens },
        routings: &arguments.routing,
        output,
        points: Vec::new(),
    };
    announce(&machine, output)?;
    output.line(format_args!("limit     {}", sweep.limit))?;
    output.line(format_args!("timed     {}; bfloat16, without the router", stopwatch.method()))?;

    // One shape that does not fit must not cost the results of the others.
    let mut failures = Vec::new();
    for model in &models {
        output.line(format_args!("\n{}: {}", model.name, models::describe(&model.config)))?;
        if let Err(error) = sweep.add(model) {
            output.line(format_args!("failed: {error}"))?;
            failures.push(format!("{}: {error}", model.name));
        }
    }
    let wrong = sweep.points.iter().filter(|point| !point.check.matches);
    failures.extend(wrong.map(|point| format!("{} at {} tokens does not match float64", point.model, point.tokens)));
    let facts =
        json!({ "limit": sweep.limit, "method": stopwatch.method(), "points": sweep.points, "failures": failures });
    report(&machine, output, facts)?;
    if failures.is_empty() { Ok(()) } else { Err(failures.join("; ").into()) }
}
