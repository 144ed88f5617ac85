//! The modules that each of compressed-tensors' groups names.
//!
//! They are needed only where tensors cannot tell: an int4 module that has lost its zero points looks symmetric, int4
//! in bytes looks like int8, and no tensor shows whether activations are quantised.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::Regex;

use super::format::Format;
use crate::checkpoint::source::Shards;

/// The end of a name in the files, and what llm-compressor may have called that module or its first part.
const RENAMED: [(&str, &str); 6] = [
    ("experts.gate_up_proj", "experts.0.gate_proj"),
    ("experts.up_proj", "experts.0.up_proj"),
    ("experts.down_proj", "experts.0.down_proj"),
    (".w1", ".gate_proj"),
    (".w2", ".down_proj"),
    (".w3", ".up_proj"),
];

/// The first of these that names a module gives its format.
#[derive(Default)]
pub struct Targets {
    names: BTreeMap<String, Format>,
    patterns: Vec<(Regex, Format)>,
    linear: Option<Format>,
}

impl Targets {
    /// They name nothing if a pattern has syntax that only Python knows, or if the modules that tensors cannot tell from
    /// others cannot be found.
    pub fn new(mut declared: BTreeMap<&str, Format>, formats: &[Format], shards: &Shards<'_>) -> Self {
        let modules: BTreeSet<_> = shards.names().filter_map(|name| Some(name.rsplit_once('.')?.0)).collect();
        let mut targets = Self { linear: declared.remove("Linear"), ..Self::default() };
        for (target, format) in declared {
            let must_be_found = formats.iter().any(|other| format.extends(other) || format.has_weights_of(other));
            let is_found = if let Some(pattern) = target.strip_prefix("re:") {
                let Ok(pattern) = Regex::new(&format!("^(?:{pattern})")) else { return Self::default() };
                let is_found = must_be_found && modules.iter().any(|module| pattern.is_match(module));
                targets.patterns.push((pattern, format));
                is_found
            } else {
                targets.names.insert(target.into(), format);
                modules.contains(target)
            };
            if must_be_found && !is_found {
                return Self::default();
            }
        }
        targets
    }

    /// Whether `module` has `format`, under each of its names that a target knows.
    pub fn gives(&self, module: &str, format: &Format) -> bool {
        let renamed = RENAMED.iter().find_map(|(end, old)| Some(format!("{}{old}", module.strip_suffix(end)?)));
        let by_pattern = |name| self.patterns.iter().find(|(pattern, _)| pattern.is_match(name)).map(|(_, own)| own);
        let names = [Some(module), renamed.as_deref()].into_iter().flatten();
        let found: Vec<_> = names.filter_map(|name| self.names.get(name).or_else(|| by_pattern(name))).collect();
        if found.is_empty() { self.linear.as_ref() == Some(format) } else { found.iter().all(|own| *own == format) }
    }
}
