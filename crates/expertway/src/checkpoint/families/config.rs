//! What a layer computes, from `config.json`.

use serde_json::{Map, Value};

use super::descriptors::{FAMILIES, Family, Renormalize};
use crate::base::{ACTIVATIONS, Activation, Error, Result, Tensor, TensorMut};
use crate::checkpoint::error::refuse;
use crate::checkpoint::source::{CONFIG, FLAG, Settings, positive, whole};
use crate::route::{Route, Score};
use crate::runtime::{Device, MAX_EXPERTS, MAX_FEATURES, MAX_TOP_K};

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
    /// The layer's routing of `logits`. `correction_bias` is [`Part::CorrectionBias`](crate::Part), if it has one.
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

pub fn parse(json: &Map<String, Value>) -> Result<(&'static Family, LayerConfig)> {
    let outer = Settings(json, CONFIG);
    let settings =
        outer.optional("text_config", "an object", Value::as_object)?.map_or(outer, |text| Settings(text, CONFIG));
    let named_by = if settings.get("model_type").is_some() { settings } else { outer };
    let model_type = named_by.required("model_type", "a string", Value::as_str)?;
    let Some(family) = FAMILIES.iter().find(|family| family.model_types.contains(&model_type)) else {
        let known: Vec<_> = FAMILIES.iter().flat_map(|family| family.model_types).copied().collect();
        refuse!("its model type is {model_type:?}, but the MoE layer is known only for {}", known.join(", "));
    };

    let inner = settings.get("moe_intermediate_size").map_or(family.inner_key, |_| "moe_intermediate_size");
    let top_k = settings.count("num_experts_per_tok", 1, MAX_TOP_K)?;
    let mut config = plain_config(width(settings, "hidden_size")?, width(settings, inner)?, experts(settings)?, top_k);
    config.activation = activation(settings, family)?;
    family.assumed.iter().try_for_each(|(key, known)| settings.only(key, known))?;
    (config.score, config.float32_logits) = (family.score, family.float32_logits);
    config.renormalize = match family.renormalize {
        Renormalize::Always => true,
        Renormalize::IfSet => settings.flag("norm_topk_prob", false)?,
        Renormalize::AsGiven => settings.required("norm_topk_prob", FLAG, Value::as_bool)?,
    };
    if family.grouped {
        config.groups = settings.count("n_group", 1, config.experts)?;
        config.keep_groups = settings.count("topk_group", 1, config.groups)?;
        config.scale = settings.required("routed_scaling_factor", "a number above 0", positive)?;
    }
    if family.shared_experts && settings.get("n_shared_experts").is_some() {
        let shared = settings.count("n_shared_experts", 0, MAX_FEATURES / config.intermediate)?;
        config.shared_intermediate = shared * config.intermediate;
    }
    check_routing(&config).map_err(|why| Error::Checkpoint(format!("the router in config.json cannot work: {why}")))?;
    Ok((family, config))
}

fn width(settings: Settings<'_>, key: &str) -> Result<usize> {
    settings.required(key, &format!("a multiple of 8 from 8 to {MAX_FEATURES}"), |value| {
        whole(value).filter(|width| (8..=MAX_FEATURES).contains(width) && width.is_multiple_of(8))
    })
}

fn experts(settings: Settings<'_>) -> Result<usize> {
    let keys = ["n_routed_experts", "num_experts", "num_local_experts"];
    let mut given = keys.into_iter().filter(|key| settings.get(key).is_some());
    let Some(first) = given.next() else { refuse!("config.json must have one of `{}`", keys.join("`, `")) };
    let experts = settings.count(first, 1, MAX_EXPERTS)?;
    for key in given {
        settings
            .required(key, &format!("{experts}, as `{first}` is"), |value| whole(value).filter(|&n| n == experts))?;
    }
    Ok(experts)
}

fn activation(settings: Settings<'_>, family: &Family) -> Result<Activation> {
    if let Some(kind) = family.activation {
        let activation = Activation::new(kind)?;
        let limit = settings.optional("swiglu_limit", "a number above 0", positive)?;
        return limit.map_or(Ok(activation), |limit| activation.limit(limit));
    }
    settings.optional("swiglu_limit", "absent: no clamp is known for this model type", |_| None::<()>)?;
    let names = Vec::from_iter(ACTIVATIONS.iter().flat_map(|each| each.hidden_acts).copied()).join(", ");
    let named = |name: &Value| ACTIVATIONS.iter().find(|each| each.hidden_acts.iter().any(|known| name == known));
    Ok(settings.optional("hidden_act", &format!("one of {names}"), named)?.copied().unwrap_or_default())
}

/// Routes no tokens, which applies every check of [`Route`].
fn check_routing(config: &LayerConfig) -> Result<()> {
    let slots = [0, config.top_k];
    let route = config.route(Tensor::new::<f32>(&[], &[0, config.experts])?, None);
    route.run(&Device::cpu(), TensorMut::new::<i32>(&mut [], &slots)?, TensorMut::new::<f32>(&mut [], &slots)?)
}
