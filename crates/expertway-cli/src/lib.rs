//! The `expertway` command, as a function that the binary and the Python package both call.

mod bench;
mod check;
mod doctor;
mod exchange;
mod integrations;
mod layer;
mod limit;
mod machine;
mod measure;
mod memory;
mod models;
mod nvshmem;
mod output;
mod random;
mod ranks;
mod run;
mod verify;
mod warm_up;
mod workload;

use std::ffi::OsString;
use std::io;
use std::io::Write;

use clap::{Parser, Subcommand};
use expertway::HubOptions;

pub use crate::integrations::{DeepEp, Engine, Python};
use crate::output::{Output, Result};

/// The Mixture-of-Experts layer on GPUs and CPUs, with no CUDA build.
#[derive(Parser)]
#[command(name = "expertway", bin_name = "expertway", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Run one layer, router included; check it against float64, and time it
    Run(run::Arguments),
    /// Check and time the experts of named model shapes over token counts, or the exchange between ranks
    Bench(bench::Arguments),
    /// Report the GPUs, driver, compilers, cache, active deep_ep and engines, and test each device
    Doctor,
    /// Compile kernels across NVRTC versions and architectures, with no GPU
    Check(check::Arguments),
    /// Compile every kernel into the cache, for GPUs that need not be present
    WarmUp(warm_up::Arguments),
}

/// Runs the command in `args`, whose first item is the program's name.
///
/// A Python process can tell `doctor` about its packages, and has its own way to the hub.
///
/// Returns the exit status: 0 for success, 1 for a failure or a wrong result, 2 for bad usage.
pub fn main(
    args: impl IntoIterator<Item = impl Into<OsString> + Clone>,
    python: Option<Python>,
    hub: HubOptions,
) -> u8 {
    let Arguments { command, json } = match Arguments::try_parse_from(args) {
        Ok(arguments) => arguments,
        Err(usage) => {
            let _ = usage.print();
            return if usage.use_stderr() { 2 } else { 0 };
        }
    };
    let output = Output { json };
    let outcome = match command {
        Command::Run(arguments) => run::main(&arguments, hub, output),
        Command::Bench(arguments) => bench::main(&arguments, output),
        Command::Doctor => doctor::main(python.as_ref(), output),
        Command::Check(arguments) => check::main(&arguments, output),
        Command::WarmUp(arguments) => warm_up::main(&arguments, output),
    };
    let Err(error) = outcome else { return 0 };
    if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) {
        let _ = writeln!(io::stderr(), "error: {error}");
    }
    1
}
