//! Reads what NVRTC and its assembler, ptxas, write in a log.

use crate::Source;

/// What a compiled kernel uses. A file with several kernels reports the largest of each figure.
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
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
            let figure = |line: &str| line[..line.find(unit)?].rsplit(' ').next()?.parse().ok();
            messages(log).filter(|line| line.starts_with("ptxas")).filter_map(figure).max().unwrap_or(0)
        };
        let warns = |line: &&str| severity(line) == Some("warning") || line.contains("Performance Loss");
        Self {
            registers: largest(" registers"),
            spill_bytes: largest(" bytes spill stores"),
            stack_bytes: largest(" bytes stack frame"),
            warnings: messages(log).filter(warns).map(str::to_owned).collect(),
        }
    }
}

/// The compiler indents the source it quotes by two spaces.
fn is_quotation(line: &str) -> bool {
    line.starts_with("  ")
}

fn messages(log: &str) -> impl Iterator<Item = &str> {
    log.lines().filter(|line| !is_quotation(line)).map(str::trim)
}

/// `"error"` or `"warning"`, whichever the message says first, so that its text cannot be taken for its kind.
fn severity(message: &str) -> Option<&'static str> {
    const MARKS: [(&str, &str); 10] = [
        (": error", "error"),
        (": catastrophic error", "error"),
        ("; error", "error"),
        ("; fatal", "error"),
        ("ptxas error", "error"),
        ("ptxas fatal", "error"),
        (": warning", "warning"),
        ("; warning", "warning"),
        ("ptxas warning", "warning"),
        (": note", "note"),
    ];
    MARKS.iter().filter_map(|&(mark, kind)| Some((message.find(mark)?, kind))).min().map(|(_, kind)| kind)
}

/// The first error, with the source that the compiler quotes under it.
pub(crate) fn first_error(log: &str) -> Option<String> {
    let mut lines = log.lines().skip_while(|line| is_quotation(line) || severity(line) != Some("error"));
    let message = lines.next()?.trim();
    Some(
        [message].into_iter().chain(lines.take_while(|line| is_quotation(line)).take(2)).collect::<Vec<_>>().join("\n"),
    )
}

/// The line of PTX that an error of the assembler points at, and the rest of its message.
pub(crate) fn ptx_error(message: &str) -> Option<(usize, &str)> {
    let (line, rest) = message.strip_prefix("ptxas")?.split_once(", line ")?.1.split_once(';')?;
    Some((line.parse().ok()?, rest.split_once(':')?.1.trim()))
}

/// Restates an error of the assembler at the source line it came from. Needs PTX compiled with `-lineinfo`.
pub(crate) fn trace_to_source(message: &str, ptx: &str, source: &Source) -> Option<String> {
    let (ptx_line, problem) = ptx_error(message)?;
    // `.loc FILE LINE COLUMN` stands before the instructions it covers, and `.file FILE "PATH"` names the file.
    let location =
        ptx.lines().take(ptx_line).filter_map(|line| line.trim().strip_prefix(".loc")?.strip_prefix([' ', '\t']));
    let mut location = location.last()?.split_whitespace();
    let (file_number, line_number) = (location.next()?, location.next()?.parse::<usize>().ok()?);
    let path = ptx.lines().find_map(|line| {
        let (number, path) = line.trim().strip_prefix(".file")?.split_once('"')?;
        (number.trim() == file_number).then(|| path.split('"').next())?
    })?;
    let main_name = source.file_name();
    let files = source.headers.iter().map(|header| (header.name, header.text)).chain([(&*main_name, &*source.text)]);
    let (name, text) =
        files.filter(|(name, _)| std::path::Path::new(path).ends_with(name)).max_by_key(|(name, _)| name.len())?;
    // An `asm` statement is placed at its last line, but its instruction is on the first.
    let lines: Vec<_> = text.lines().take(line_number).map(str::trim).collect();
    let last = lines.len().checked_sub(1)?;
    let mut statement = (0..=last).rev().take_while(|&at| at == last || !lines[at].ends_with(';'));
    let first = statement.find(|&at| lines[at].contains("asm")).unwrap_or(last);
    Some(format!("{name}({}): error: {problem}\n  {}", first + 1, lines[first..].join("\n  ")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Header;

    const WARNING: &str = "k.cu(1): warning #177-D: variable \"error\" was declared but never referenced\n  \
        int error; // ptxas: error: 255 registers\n      ^\n\nRemark: The warnings can be suppressed\n\n";

    #[test]
    fn usage_is_the_largest_over_kernels_and_ignores_quoted_source() {
        let log = format!(
            "{WARNING}ptxas info    : Function properties for k\n\
             ptxas         .     288 bytes stack frame, 176 bytes spill stores, 180 bytes spill loads\n\
             ptxas info    : Used 32 registers\n\
             ptxas info    : (C7510) Potential Performance Loss: too few registers for wgmma\n\
             ptxas         .     0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n\
             ptxas info    : Used 168 registers, used 1 barriers\n"
        );
        let usage = Usage::parse(&log);
        assert_eq!((usage.registers, usage.spill_bytes, usage.stack_bytes), (168, 176, 288));
        assert_eq!(usage.warnings.len(), 2, "{:?}", usage.warnings);
    }

    #[test]
    fn the_first_error_skips_warnings_and_keeps_its_source_line() {
        let error = "k.cu(3): error: identifier \"nope\" is undefined\n  nope();\n  ^";
        assert_eq!(first_error(&format!("{WARNING}{error}\n\nk.cu(4): error: later\n")).unwrap(), error);
        for error in ["ptxas fatal   : Unresolved extern function", "ptxas error   : too much shared data"] {
            assert_eq!(first_error(&format!("{WARNING}ptxas info    : 0 bytes gmem\n{error}\n")).unwrap(), error);
        }
        assert_eq!(first_error(WARNING), None);
    }

    #[test]
    fn an_assembler_error_is_traced_into_a_header() {
        let headers = &[
            Header { name: "copy.cuh", text: "" },
            Header { name: "ptx/copy.cuh", text: "asm(\"good;\");\n  asm(\"bad;\"\n  ::);" },
        ];
        let source = Source { name: "k".into(), text: String::new(), headers };
        let ptx = ".loc 1 9 1\n.loc 2 3 5, function_name f, inlined_at 1 9 1\n.local .b8 a;\nbad;\n.loc 1 10 1\n\
                   .file 1 \"/cwd/k.cu\"\n.file 2 \"/cwd/ptx/copy.cuh\"\n";
        let traced = trace_to_source("ptxas application ptx input, line 4; error   : Unknown: bad", ptx, &source);
        assert_eq!(traced.unwrap(), "ptx/copy.cuh(2): error: Unknown: bad\n  asm(\"bad;\"\n  ::);");
    }
}
