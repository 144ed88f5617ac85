//! The results of `expertway check`, and how they are printed.

use std::io::{self, IsTerminal};

use expertway_jit::{Nvrtc, NvshmemLinker, Target};
use serde::Serialize;

use super::compile::KernelResult;
use crate::{Output, Result};

const LABEL_WIDTH: usize = 12;
const CELL_WIDTH: usize = 10;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Status {
    Ok,
    Failed,
    /// The compiler does not know the architecture.
    Unsupported,
}

/// One compiler and one architecture.
#[derive(Serialize)]
pub struct Cell {
    #[serde(skip)]
    label: String,
    nvrtc: String,
    /// The version of the linker, for kernels that call NVSHMEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    nvjitlink: Option<String>,
    library: String,
    arch: String,
    status: Status,
    /// The most of any kernel, like the spills.
    registers: u32,
    spill_bytes: u32,
    first_error: Option<String>,
    kernels: Vec<KernelResult>,
}

impl Cell {
    pub fn new(nvrtc: &Nvrtc, target: Target, kernels: Vec<KernelResult>) -> Self {
        let first_error = kernels.iter().find_map(|kernel| kernel.error.clone());
        Self {
            label: format!("NVRTC {}", nvrtc.version()),
            nvrtc: nvrtc.version().to_string(),
            nvjitlink: None,
            library: nvrtc.path().display().to_string(),
            arch: target.to_string(),
            status: match first_error {
                Some(_) => Status::Failed,
                None if kernels.is_empty() => Status::Unsupported,
                None => Status::Ok,
            },
            registers: kernels.iter().map(|kernel| kernel.usage.registers).max().unwrap_or(0),
            spill_bytes: kernels.iter().map(|kernel| kernel.usage.spill_bytes).max().unwrap_or(0),
            first_error,
            kernels,
        }
    }

    pub fn linked(linker: &NvshmemLinker, target: Target, kernels: Vec<KernelResult>) -> Self {
        let nvjitlink = Some(linker.version().to_string());
        Self { label: "NVSHMEM".into(), nvjitlink, ..Self::new(linker.nvrtc, target, kernels) }
    }

    pub fn failed(&self) -> bool {
        self.status == Status::Failed
    }

    fn summary(&self, in_colour: bool) -> String {
        const RED: u8 = 31;
        const GREEN: u8 = 32;
        const YELLOW: u8 = 33;
        let (text, colour) = match self.status {
            Status::Unsupported => ("-".into(), 0),
            Status::Failed => ("FAILED".into(), RED),
            Status::Ok => {
                (format!("{}/{}", self.registers, self.spill_bytes), if self.spill_bytes > 0 { YELLOW } else { GREEN })
            }
        };
        if in_colour { format!("\x1b[{colour}m{text:>CELL_WIDTH$}\x1b[0m") } else { format!("{text:>CELL_WIDTH$}") }
    }

    /// For each of errors, spills and warnings that the cell has, one kernel's, and how many others share the fault.
    fn notes(&self) -> impl Iterator<Item = String> {
        type Describe = fn(&KernelResult) -> Option<String>;
        const FAULTS: [Describe; 3] = [
            |kernel| Some(format!("fails:\n    {}", kernel.error.as_ref()?.replace('\n', "\n    "))),
            |kernel| (kernel.usage.spill_bytes > 0).then(|| format!("spills {} bytes", kernel.usage.spill_bytes)),
            |kernel| Some(format!("warns:\n    {}", kernel.usage.warnings.first()?)),
        ];
        FAULTS.into_iter().filter_map(|describe| {
            let mut faults = self.kernels.iter().filter_map(|kernel| Some((&kernel.name, describe(kernel)?)));
            let (name, fault) = faults.next()?;
            let others = match faults.count() {
                0 => String::new(),
                count => format!(" (like {count} more)"),
            };
            Some(format!("{}, {}: {name}{others} {fault}", self.label, self.arch))
        })
    }
}

/// `cells` holds a row of `columns` architectures for each compiler.
pub fn print(cells: &[Cell], columns: usize, output: Output) -> Result<()> {
    let in_colour = io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    let heading: String = cells[..columns].iter().map(|cell| format!("{:>CELL_WIDTH$}", cell.arch)).collect();
    output.line(format_args!("{:LABEL_WIDTH$}{heading}", ""))?;
    for row in cells.chunks(columns) {
        let summaries: String = row.iter().map(|cell| cell.summary(in_colour)).collect();
        output.line(format_args!("{:LABEL_WIDTH$}{summaries}", row[0].label))?;
    }
    output.line("\nmost registers/most spilled bytes of any kernel; - where the compiler does not know the GPU")?;
    cells.iter().flat_map(Cell::notes).try_for_each(|note| output.line(format_args!("\n{note}")))
}
