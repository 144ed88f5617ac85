//! What a command prints, and how it fails.

use std::fmt::Display;
use std::io;
use std::io::Write;

use serde::Serialize;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Standard output, which gets either lines of text or one JSON object.
#[derive(Clone, Copy)]
pub struct Output {
    pub json: bool,
}

impl Output {
    /// Prints a line, unless JSON was asked for.
    pub fn line(self, text: impl Display) -> Result<()> {
        if !self.json {
            writeln!(io::stdout(), "{text}")?;
        }
        Ok(())
    }

    /// Prints the report, if JSON was asked for.
    pub fn report(self, report: &impl Serialize) -> Result<()> {
        if self.json {
            writeln!(io::stdout(), "{}", serde_json::to_string_pretty(report)?)?;
        }
        Ok(())
    }
}
