//! The modules that each of compressed-tensors' groups names.
//!
//! They are needed only where tensors cannot tell: an int4 module that has lost its zero points looks symmetric.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;

use super::format::Format;
use crate::checkpoint::source::Shards;

/// The first of these that names a module gives its format.
#[derive(Default)]
pub struct Targets {
    names: BTreeMap<String, Format>,
    patterns: Vec<(Regex, Format)>,
    linear: Option<Format>,
}

impl Targets {
    /// They name nothing if a pattern uses syntax that only Python has.
    pub fn new(mut declared: BTreeMap<&str, Format>, shards: &Shards<'_>) -> Self {
        let modules: BTreeSet<_> = shards.names().filter_map(|name| Some(name.rsplit_once('.')?.0)).collect();
        let mut targets = Self { linear: declared.remove("Linear"), ..Self::default() };
        for (target, format) in declared {
            let is_found = if let Some(pattern) = target.strip_prefix("re:") {
                let Ok(pattern) = Regex::new(&format!("^(?:{pattern})")) else { return Self::default() };
                let is_found = modules.iter().any(|module| pattern.is_match(module));
                targets.patterns.push((pattern, format));
                is_found
            } else {
                targets.names.insert(target.into(), format);
                modules.contains(target)
            };
            // The files may call this target's modules something else, so it is unknown which are left for `Linear`.
            targets.linear.take_if(|_| !is_found);
        }
        targets
    }

    pub fn format_of(&self, module: &str) -> Option<&Format> {
        let by_pattern = || self.patterns.iter().find(|(pattern, _)| pattern.is_match(module)).map(|(_, found)| found);
        self.names.get(module).or_else(by_pattern).or(self.linear.as_ref())
    }
}
