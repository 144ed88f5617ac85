//! What `expertway doctor` says of the Python packages that can run on Expertway.

use std::{env, path::PathBuf};

use serde_json::{Value, json};

use crate::{Output, Result};

/// What a Python process finds in its environment, without importing any of it.
#[derive(Clone, Debug)]
pub struct Python {
    /// What `import deep_ep` would give.
    pub deep_ep: DeepEp,
    /// The engines that Expertway has a plugin for.
    pub engines: Vec<Engine>,
}

/// What `import deep_ep` would find in a Python process.
#[derive(Clone, Debug)]
pub struct DeepEp {
    /// Whether the package `expertway-deep-ep` is installed.
    pub installed: bool,
    /// Whether the import gives `expertway.deep_ep`.
    pub ours: bool,
    /// Where the `deep_ep` is that it gives otherwise.
    pub other: Option<PathBuf>,
}

/// A serving engine, installed or not.
#[derive(Clone, Debug)]
pub struct Engine {
    /// That of its package.
    pub name: String,
    /// The version that is installed.
    pub version: Option<String>,
    /// The releases that the plugin works with.
    pub releases: Vec<String>,
    /// Whether the plugin's entry point is installed.
    pub has_entry_point: bool,
    /// How a user turns the plugin on.
    pub switch: String,
}

impl Engine {
    /// Why the switch would not work with this `version`.
    fn problem(&self, version: &str) -> Option<String> {
        // What follows a plus names a build, such as that for another CUDA.
        let release = version.split('+').next().unwrap_or(version);
        let filter = format!("{}_PLUGINS", self.name.to_uppercase());
        // SGLang takes an empty list for no list.
        let names = env::var(&filter).ok().filter(|names| !names.is_empty() || self.name != "sglang");
        if !self.releases.iter().any(|known| known == release) {
            Some(format!("Expertway works only with {}", self.releases.join(" and ")))
        } else if !self.has_entry_point {
            Some("Expertway's entry point is missing; install Expertway with pip in this environment".into())
        } else if names.is_some_and(|names| !names.split(',').any(|name| name.trim() == "expertway")) {
            Some(format!("{filter} leaves out the plugin; add expertway to it, or unset it"))
        } else {
            None
        }
    }
}

pub fn describe_engines(engines: Option<&[Engine]>, output: Output) -> Result<Value> {
    let Some(engines) = engines else {
        output.line("engines   unknown without Python; run `python -m expertway doctor`")?;
        return Ok(Value::Null);
    };
    let describe = |engine: &Engine| -> Result<(String, Value)> {
        let Engine { name, version, releases, switch, .. } = engine;
        let problem = version.as_deref().and_then(|version| engine.problem(version));
        let state = match (version, &problem) {
            (None, _) => format!("not installed; Expertway works with {}", releases.join(" and ")),
            (Some(version), Some(problem)) => format!("{version}, but {problem}"),
            (Some(version), None) => format!("{version}, which runs its experts on Expertway with {switch}"),
        };
        output.line(format_args!("{name:<9} {state}"))?;
        Ok((name.clone(), json!({ "version": version, "releases": releases, "switch": switch, "problem": problem })))
    };
    engines.iter().map(describe).collect()
}

pub fn describe_deep_ep(deep_ep: Option<&DeepEp>, output: Output) -> Result<Value> {
    let Some(DeepEp { installed, ours, other }) = deep_ep else {
        output.line("deep_ep   unknown without Python; run `python -m expertway doctor`")?;
        return Ok(Value::Null);
    };
    let other = other.as_ref().map(|path| path.display().to_string());
    let (active, state) = match (ours, &other) {
        (true, None) => (Some("expertway"), "Expertway's is active".into()),
        (true, Some(path)) => (Some("expertway"), format!("Expertway's is active, and hides {path}")),
        (false, Some(path)) => (Some("other"), format!("another is active: {path}")),
        (false, None) if *installed => (None, "none is active".into()),
        (false, None) => (None, "none is installed".into()),
    };
    let switch = if *ours {
        other.is_some().then_some("for that one, set EXPERTWAY_DEEP_EP=0")
    } else if !installed {
        Some("for Expertway's, run `pip install ./packages/expertway-deep-ep` in a checkout")
    } else if env::var_os("EXPERTWAY_DEEP_EP").is_some_and(|value| value == "0") {
        Some("for Expertway's, unset EXPERTWAY_DEEP_EP")
    } else {
        Some("for Expertway's, call `expertway_deep_ep.install()` first: its .pth file has not taken effect")
    };
    output.line(format_args!("deep_ep   {state}"))?;
    switch.iter().try_for_each(|switch| output.line(format_args!("          {switch}")))?;
    Ok(json!({ "active": active, "other": other, "switch": switch }))
}
