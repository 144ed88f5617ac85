//! The shapes of well-known layers.

use std::str::FromStr;

use expertway::{Activation, LayerConfig, internal::checkpoint::plain_config};

/// Name, hidden size, intermediate size, experts, top-k.
const SHAPES: &[(&str, [usize; 4])] = &[
    (GRANITE, [1024, 512, 32, 8]),
    ("olmoe-1b-7b", [2048, 1024, 64, 8]),
    (QWEN3, [2048, 768, 128, 8]),
    ("qwen3-235b-a22b", [4096, 1536, 128, 8]),
    (GPT_OSS, [2880, 2880, 32, 4]),
    ("mixtral-8x7b", [4096, 14336, 8, 2]),
    (DEEPSEEK_RANK, [7168, 2048, 32, 8]),
    (DEEPSEEK, [7168, 2048, 256, 8]),
    ("kimi-k2", [7168, 2048, 384, 8]),
];
pub const GRANITE: &str = "granite-1b-a400m";
pub const QWEN3: &str = "qwen3-30b-a3b";
/// What one of eight ranks holds and receives.
pub const DEEPSEEK_RANK: &str = "deepseek-v3-rank";
pub const DEEPSEEK: &str = "deepseek-v3";
const GPT_OSS: &str = "gpt-oss-20b";

pub const MAX_TOKENS: usize = 1 << 20;
const MAX_WIDTH: usize = 1 << 16;
const MAX_EXPERTS: usize = 2048;
const MAX_TOP_K: usize = 32;

/// The routed experts of a layer, without their weights.
#[derive(Clone, Debug)]
pub struct Model {
    pub name: String,
    pub config: LayerConfig,
    pub biases: bool,
}

impl Model {
    pub fn all() -> impl Iterator<Item = Self> {
        SHAPES.iter().map(|&(name, shape)| Self::new(name, shape))
    }

    fn new(name: &str, [hidden, intermediate, experts, top_k]: [usize; 4]) -> Self {
        let mut config = plain_config(hidden, intermediate, experts, top_k);
        if name == GPT_OSS {
            config.activation = Activation::new("swiglu_oai").expect("the kind exists");
        }
        Self { name: name.to_owned(), config, biases: name == GPT_OSS }
    }
}

impl FromStr for Model {
    type Err = String;

    /// A known name, or a shape written `HxIxExK`.
    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(model) = Self::all().find(|model| model.name.eq_ignore_ascii_case(text)) {
            return Ok(model);
        }
        let sizes: Option<Vec<usize>> = text.split('x').map(|size| size.parse().ok()).collect();
        let Some(&[hidden, intermediate, experts, top_k]) = sizes.as_deref() else {
            let names: Vec<_> = SHAPES.iter().map(|(name, _)| *name).collect();
            return Err(format!("it must be one of {}, or a shape HxIxExK such as 2048x768x128x8", names.join(", ")));
        };
        if ![hidden, intermediate].iter().all(|width| (8..=MAX_WIDTH).contains(width) && width.is_multiple_of(8)) {
            return Err(format!("H and I must be multiples of 8, from 8 to {MAX_WIDTH}"));
        }
        if experts > MAX_EXPERTS || !(1..=experts.min(MAX_TOP_K)).contains(&top_k) {
            return Err(format!("E must be 1 to {MAX_EXPERTS}, and K must be 1 to {MAX_TOP_K} and at most E"));
        }
        Ok(Self::new(text, [hidden, intermediate, experts, top_k]))
    }
}

/// Parses a number of tokens or ranks.
pub fn count_up_to<const MAX: usize>(text: &str) -> Result<usize, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX).contains(count));
    count.ok_or_else(|| format!("it must be a whole number from 1 to {MAX}"))
}

/// The sizes of a layer, for people.
pub fn describe(config: &LayerConfig) -> String {
    let LayerConfig { hidden, intermediate, experts, top_k, shared_intermediate, .. } = config;
    let shared = if *shared_intermediate > 0 { ", and a shared expert" } else { "" };
    format!("hidden {hidden}, intermediate {intermediate}, top {top_k} of {experts} experts{shared}")
}

/// The sizes of a layer, for JSON.
pub fn sizes(config: &LayerConfig) -> serde_json::Value {
    serde_json::json!({
        "hidden": config.hidden,
        "intermediate": config.intermediate,
        "experts": config.experts,
        "top_k": config.top_k,
        "shared_intermediate": config.shared_intermediate,
    })
}
