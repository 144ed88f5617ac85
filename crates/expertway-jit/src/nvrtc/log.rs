//! Reads what NVRTC and its assembler, ptxas, write in a log.

/// What a compiled kernel uses. A file with several kernels reports the largest of each figure.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Registers per thread; 0 for PTX, which has not been assembled.
    pub registers: u32,
    /// Bytes of registers that a thread stores to local memory.
    pub spill_bytes: u32,
    /// Bytes of local memory per thread, for spills and for arrays that registers could not hold.
    pub stack_bytes: u32,
    /// The compiler's warnings, and the assembler's notes of lost performance.
    pub warnings: Vec<String>,
}

impl Usage {
    pub(crate) fn parse(log: &str) -> Self {
        let largest = |unit: &str| {
            let number_before = |(at, _)| log[..at].rsplit(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
            log.match_indices(unit).filter_map(number_before).max().unwrap_or(0)
        };
        let warns = |line: &&str| {
            line.contains(": warning") || line.starts_with("ptxas warning") || line.contains("Performance Loss")
        };
        Self {
            registers: largest(" registers"),
            spill_bytes: largest(" bytes spill stores"),
            stack_bytes: largest(" bytes stack frame"),
            warnings: log.lines().filter(warns).map(|line| line.trim().to_owned()).collect(),
        }
    }
}

/// The first error, with the line after it, where the compiler quotes the source.
pub(crate) fn first_error(log: &str) -> Option<String> {
    let lines: Vec<_> = log.lines().skip_while(|line| !line.contains("error")).take(2).collect();
    (!lines.is_empty()).then(|| lines.join("\n"))
}
