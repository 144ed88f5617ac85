//! What a layer computes, from `config.json`.

use serde_json::{Map, Value};

use super::{refuse, source::CONFIG};
use crate::{
    base::{
        activation::Activation,
        error::{Error, Result},
        tensor::{Tensor, TensorMut},
    },
    route::{Route, Score},
    runtime::{
        argument::{MAX_EXPERTS, MAX_FEATURES, MAX_TOP_K},
        device::Device,
    },
};

/// The sizes of a layer, and the settings of its router and experts.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LayerConfig {
    /// H, the width of a token.
    pub hidden: usize,
    /// I, the inner width of an expert.
    pub intermediate: usize,
    /// E, the number of routed experts.
    pub experts: usize,
    /// The number of experts that each token is sent to.
    pub top_k: usize,
    /// S, the inner width of the expert that every token passes through with weight 1, or 0 if there is none.
    pub shared_intermediate: usize,
    /// Whether the model keeps the router's logits in float32, and not in the type of its weights.
    pub float32_logits: bool,
    /// For [`Experts::activation`](crate::Experts::activation), of routed and shared experts alike.
    pub activation: Activation,
    /// For [`Route::score`].
    pub score: Score,
    /// For [`Route::renormalize`].
    pub renormalize: bool,
    /// For [`Route::groups`].
    pub groups: usize,
    /// For [`Route::groups`].
    pub keep_groups: usize,
    /// For [`Route::scale`].
    pub scale: f32,
}

impl LayerConfig {
    /// The layer's routing of `logits`. `correction_bias` is [`Part::CorrectionBias`](super::Part), if it has one.
    pub fn route<'a>(&self, logits: Tensor<'a>, correction_bias: Option<Tensor<'a>>) -> Route<'a> {
        Route::new(logits, self.top_k)
            .score(self.score)
            .renormalize(self.renormalize)
            .bias(correction_bias)
            .groups(self.groups, self.keep_groups)
            .scale(self.scale)
    }
}

/// A layer of SwiGLU experts behind a renormalised softmax.
pub fn plain_config(hidden: usize, intermediate: usize, experts: usize, top_k: usize) -> LayerConfig {
    LayerConfig {
        hidden,
        intermediate,
        experts,
        top_k,
        shared_intermediate: 0,
        float32_logits: false,
        activation: Activation::default(),
        score: Score::Softmax,
        renormalize: true,
        groups: 1,
        keep_groups: 1,
        scale: 1.0,
    }
}

/// The kind, limit and (where the kind takes one) alpha that make `activation`.
pub fn activation_settings(activation: Activation) -> (&'static str, Option<f32>, Option<f32>) {
    let Activation { kind, limit, alpha } = activation;
    (kind.name(), limit.is_finite().then_some(limit), activation.alpha(alpha).is_ok().then_some(alpha))
}

/// Models whose MoE blocks compute the same function and store it alike.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    /// A sigmoid router with groups and a correction bias, and shared experts.
    DeepseekV3,
    /// A softmax, renormalised if `norm_topk_prob` says so.
    Qwen3,
    /// A softmax that is always renormalised, which is also a softmax over the best logits alone.
    Mixtral,
    /// As `Mixtral`, but published with inputs before outputs.
    Qwen3Vl,
    /// As `Mixtral`, with biases, a clamped activation, and interleaved weights with inputs before outputs.
    GptOss,
}

const MODEL_TYPES: &[(&str, Family)] = &[
    ("deepseek_v3", Family::DeepseekV3),
    ("deepseek_v32", Family::DeepseekV3),
    ("glm4_moe", Family::DeepseekV3),
    ("gpt_oss", Family::GptOss),
    ("granitemoe", Family::Mixtral),
    ("kimi_k2", Family::DeepseekV3),
    ("mixtral", Family::Mixtral),
    ("olmoe", Family::Qwen3),
    ("qwen3_moe", Family::Qwen3),
    ("qwen3_vl_moe", Family::Qwen3Vl),
    ("qwen3_vl_moe_text", Family::Qwen3Vl),
];

/// One object of a JSON file, in which `null` counts as absent, and the file's name.
#[derive(Clone, Copy)]
pub(super) struct Settings<'a>(pub &'a Map<String, Value>, pub &'static str);

impl<'a> Settings<'a> {
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn optional<T>(self, key: &str, what: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        match read(value) {
            None => refuse!("`{key}` in {} is {:.80}, but must be {what}", self.1, value.to_string()),
            found => Ok(found),
        }
    }

    pub fn required<T>(self, key: &str, what: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<T> {
        match self.optional(key, what, read)? {
            Some(value) => Ok(value),
            None => refuse!("{} has no `{key}`, which must be {what}", self.1),
        }
    }

    fn count(self, key: &str, min: usize, max: usize) -> Result<usize> {
        self.required(key, &format!("a whole number from {min} to {max}"), |value| {
            whole(value).filter(|count| (min..=max).contains(count))
        })
    }

    fn width(self, key: &str) -> Result<usize> {
        self.required(key, &format!("a multiple of 8 from 8 to {MAX_FEATURES}"), |value| {
            whole(value).filter(|width| (8..=MAX_FEATURES).contains(width) && width.is_multiple_of(8))
        })
    }

    fn experts(self) -> Result<usize> {
        let keys = ["n_routed_experts", "num_experts", "num_local_experts"];
        let mut given = keys.into_iter().filter(|key| self.get(key).is_some());
        let Some(first) = given.next() else { refuse!("config.json must have one of `{}`", keys.join("`, `")) };
        let experts = self.count(first, 1, MAX_EXPERTS)?;
        for key in given {
            self.required(key, &format!("{experts}, as `{first}` is"), |value| whole(value).filter(|&n| n == experts))?;
        }
        Ok(experts)
    }

    /// Refuses a setting that would change the maths, unless it names what is computed anyway.
    pub fn assume(self, key: &str, known: &str) -> Result<()> {
        let what = format!("{known:?}, the only form known for this model type");
        self.optional(key, &what, |value| (value == known).then_some(())).map(drop)
    }
}

pub(super) fn whole(value: &Value) -> Option<usize> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as usize)
}

fn positive(value: &Value) -> Option<f32> {
    value.as_f64().map(|number| number as f32).filter(|number| number.is_finite() && *number > 0.0)
}

pub(super) fn parse(json: &Map<String, Value>) -> Result<(Family, LayerConfig)> {
    let outer = Settings(json, CONFIG);
    let settings =
        outer.optional("text_config", "an object", Value::as_object)?.map_or(outer, |text| Settings(text, CONFIG));
    let named_by = if settings.get("model_type").is_some() { settings } else { outer };
    let model_type = named_by.required("model_type", "a string", Value::as_str)?;
    let Some(&(_, family)) = MODEL_TYPES.iter().find(|(known, _)| *known == model_type) else {
        let known: Vec<_> = MODEL_TYPES.iter().map(|(name, _)| *name).collect();
        refuse!("its model type is {model_type:?}, but the MoE layer is known only for {}", known.join(", "));
    };

    let inner = if settings.get("moe_intermediate_size").is_some() || family == Family::DeepseekV3 {
        "moe_intermediate_size"
    } else {
        "intermediate_size"
    };
    let top_k = settings.count("num_experts_per_tok", 1, MAX_TOP_K)?;
    let mut config = plain_config(settings.width("hidden_size")?, settings.width(inner)?, settings.experts()?, top_k);
    config.activation = activation(settings, family)?;
    settings.assume("scoring_func", if family == Family::DeepseekV3 { "sigmoid" } else { "softmax" })?;
    match family {
        Family::DeepseekV3 => {
            settings.assume("topk_method", "noaux_tc")?;
            config.score = Score::Sigmoid;
            config.float32_logits = true;
            config.renormalize = settings.required("norm_topk_prob", "true or false", Value::as_bool)?;
            config.groups = settings.count("n_group", 1, config.experts)?;
            config.keep_groups = settings.count("topk_group", 1, config.groups)?;
            config.scale = settings.required("routed_scaling_factor", "a number above 0", positive)?;
            if settings.get("n_shared_experts").is_some() {
                let shared = settings.count("n_shared_experts", 0, MAX_FEATURES / config.intermediate)?;
                config.shared_intermediate = shared * config.intermediate;
            }
        }
        Family::Qwen3 => {
            config.renormalize = settings.optional("norm_topk_prob", "true or false", Value::as_bool)?.unwrap_or(false);
        }
        Family::Mixtral | Family::Qwen3Vl | Family::GptOss => {}
    }
    check_routing(&config).map_err(|why| Error::Checkpoint(format!("the router in config.json cannot work: {why}")))?;
    Ok((family, config))
}

fn activation(settings: Settings<'_>, family: Family) -> Result<Activation> {
    if family == Family::GptOss {
        let activation = Activation::new("swiglu_oai")?;
        let limit = settings.optional("swiglu_limit", "a number above 0", positive)?;
        return limit.map_or(Ok(activation), |limit| activation.limit(limit));
    }
    settings.optional("swiglu_limit", "absent: no clamp is known for this model type", |_| None::<()>)?;
    let kind = settings.optional("hidden_act", "silu, gelu or gelu_pytorch_tanh", |name| match name.as_str()? {
        "silu" | "swish" => Some("swiglu"),
        "gelu" => Some("geglu"),
        "gelu_pytorch_tanh" | "gelu_new" => Some("geglu_tanh"),
        _ => None,
    })?;
    Activation::new(kind.unwrap_or("swiglu"))
}

/// Routes no tokens, which applies every check of [`Route`].
fn check_routing(config: &LayerConfig) -> Result<()> {
    let slots = [0, config.top_k];
    let route = config.route(Tensor::new::<f32>(&[], &[0, config.experts])?, None);
    route.run(&Device::cpu(), TensorMut::new::<i32>(&mut [], &slots)?, TensorMut::new::<f32>(&mut [], &slots)?)
}
