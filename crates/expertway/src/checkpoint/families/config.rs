//! What a layer computes, from `config.json`.

use std::{collections::BTreeSet, fmt::Debug, slice};

use serde_json::{Map, Value};

use super::descriptors::Setting::{self, Always, Fixed, Given, GivenOr};
use super::descriptors::{FAMILIES, Family, Shared};
use crate::base::{ACTIVATIONS, Activation, Error, Result, Tensor, TensorMut};
use crate::checkpoint::error::refuse;
use crate::checkpoint::source::{CONFIG, FLAG, Settings, positive, whole};
use crate::route::{Route, Score};
use crate::runtime::{Device, MAX_EXPERTS, MAX_FEATURES, MAX_TOP_K};

/// The sizes of a layer, and the settings of its router and experts.
///
/// The fields from `shared_activation` on matter only after [`open_with_steps`](crate::StoredLayer::open_with_steps).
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
    /// S, the inner width of the expert that every token passes through, or 0 if there is none.
    pub shared_intermediate: usize,
    /// Whether the model keeps the router's logits in float32, and not in the type of its weights.
    pub float32_logits: bool,
    /// For [`Experts::activation`](crate::Experts::activation).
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
    /// The shared expert's activation.
    pub shared_activation: Activation,
    /// The factor of the shared expert's result.
    pub shared_scale: f32,
    /// Whether the router's weight is stored in float32, and must not be rounded to the type of the tokens.
    pub float32_router: bool,
    /// Unless it is 0, each logit becomes `logit_cap * tanh(logit / logit_cap)`.
    pub logit_cap: f32,
    /// Whether a group is ranked by its best expert, and not by its best two as in [`Route::groups`].
    pub groups_by_best: bool,
    /// Added to the sum that renormalises a token's weights.
    pub sum_offset: f32,
    /// The least that this sum counts as.
    pub sum_floor: f32,
    /// Whether a slot's weight multiplies the expert's input, and not its result.
    pub weights_inputs: bool,
    /// Z, the number of experts after the first E that the router can choose, and whose result is their input.
    pub identity_experts: usize,
    /// L, the width of a token in the routed experts if it is projected for them, or else 0.
    pub latent: usize,
    /// What the layer's RMS norms add to the mean square.
    pub norm_epsilon: f32,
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

    /// The name and value of each field that asks for a step which no [`Route`] or `Experts` call takes.
    pub fn steps(&self) -> impl Iterator<Item = (&'static str, f32)> {
        let steps = [
            ("shared_scale", self.shared_scale, 1.0),
            ("float32_router", self.float32_router.into(), 0.0),
            ("logit_cap", self.logit_cap, 0.0),
            ("groups_by_best", self.groups_by_best.into(), 0.0),
            ("sum_offset", self.sum_offset, 0.0),
            ("sum_floor", self.sum_floor, 0.0),
            ("weights_inputs", self.weights_inputs.into(), 0.0),
            ("identity_experts", self.identity_experts as f32, 0.0),
            ("norm_epsilon", self.norm_epsilon, 0.0),
        ];
        steps.into_iter().filter(|(_, value, plain)| value != plain).map(|(name, value, _)| (name, value))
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
        shared_activation: Activation::default(),
        shared_scale: 1.0,
        float32_router: false,
        logit_cap: 0.0,
        groups_by_best: false,
        sum_offset: 0.0,
        sum_floor: 0.0,
        weights_inputs: false,
        identity_experts: 0,
        latent: 0,
        norm_epsilon: 0.0,
    }
}

// The names that families have for one setting.
const EXPERTS: &[&str] = &["n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts"];
const TOP_K: &[&str] =
    &["num_experts_per_tok", "num_experts_per_token", "moe_topk", "moe_top_k", "moe_k", "top_k_experts"];
const SHARED_EXPERTS: &[&str] = &["n_shared_experts", "num_shared_experts", "moe_num_shared_experts"];
const HIDDEN_ACT: &[&str] = &["hidden_act", "hidden_activation", "mlp_hidden_act", "activation_function"];
const RENORMALIZE: &[&str] = &["norm_topk_prob", "moe_renormalize", "route_norm", "norm_expert_weight"];
#[rustfmt::skip]
const SCORE: &[&str] = &[
    "scoring_func", "score_func", "expert_selection_fn", "moe_gate_act", "moe_router_activation",
    "moe_router_activation_func",
];
#[rustfmt::skip]
const SCALE: &[&str] = &[
    "routed_scaling_factor", "router_scaling_factor", "route_scale", "moe_routed_scaling_factor",
    "moe_router_scaling_factor",
];
const CORRECTION_BIAS: &[&str] = &[
    "use_expert_bias",
    "use_routing_bias",
    "use_moe_router_bias",
    "moe_router_enable_expert_bias",
    "moe_use_aux_free",
];
/// Unlike the others, these may differ. The first that is given counts.
const INTERMEDIATE: [&str; 3] = ["moe_intermediate_size", "expert_ffn_hidden_size", "intermediate_size"];

const POSITIVE: &str = "a number above 0";

/// A family's layer, as config.json describes it.
pub struct Described {
    pub family: &'static Family,
    pub config: LayerConfig,
    pub correction_bias: bool,
}

/// The settings of the language model, for the layer with this number.
#[derive(Clone, Copy)]
struct Reader<'a>(Settings<'a>, usize);

impl<'a> Reader<'a> {
    /// The value under any of `keys`, which must agree. A list has a value for each layer.
    ///
    /// Some authors write `false` for a number that does not apply, or 0 in a list.
    fn get<T: Copy + PartialEq + Debug>(
        self,
        setting: Setting<T>,
        keys: &[&str],
        what: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<T> {
        let (mut found, mut what) = match setting {
            Always(value) => return Ok(value),
            Fixed(value) => (Some(value), format!("{value:?} or absent for this model type").to_lowercase()),
            Given | GivenOr(_) => (None, what.to_owned()),
        };
        for key in keys {
            let value = self.0.optional(key, &what, |value| {
                let own = value.as_array().map_or(Some(value), |list| list.get(self.1))?;
                if own.is_null() || (own == false && read(own).is_none()) || (value.is_array() && own == 0.0) {
                    return Some(None);
                }
                read(own).filter(|&value| found.is_none_or(|known| known == value)).map(Some)
            })?;
            if let (None, Some(Some(value))) = (found, value) {
                (found, what) = (Some(value), format!("{value:?}, as `{key}` is"));
            }
        }
        match (found, setting) {
            (Some(value), _) | (None, GivenOr(value)) => Ok(value),
            _ => refuse!("{CONFIG} has no `{}`, which must be {what}", keys.join("` or `")),
        }
    }

    fn count(self, setting: Setting<usize>, keys: &[&str], min: usize, max: usize) -> Result<usize> {
        let what = format!("a whole number from {min} to {max}");
        self.get(setting, keys, &what, |value| whole(value).filter(|count| (min..=max).contains(count)))
    }

    /// A width that may be absent may also be 0.
    fn width(self, setting: Setting<usize>, keys: &[&str]) -> Result<usize> {
        let min = if matches!(setting, Given) { 8 } else { 0 };
        self.get(setting, keys, &format!("a multiple of 8 from {min} to {MAX_FEATURES}"), |value| {
            whole(value).filter(|width| (min..=MAX_FEATURES).contains(width) && width.is_multiple_of(8))
        })
    }

    fn flag(self, setting: Setting<bool>, keys: &[&str]) -> Result<bool> {
        // transformers takes a null for false, and not for the default.
        let null = keys.iter().find(|key| self.0.0.get(**key).is_some_and(Value::is_null));
        if let (GivenOr(true), Some(key)) = (setting, null) {
            refuse!("`{key}` in {CONFIG} is null, but must be {FLAG}");
        }
        self.get(setting, keys, FLAG, Value::as_bool)
    }

    fn number(self, setting: Setting<f32>, key: &str) -> Result<f32> {
        let read = |value: &Value| positive(value).or((value.as_f64() == Some(0.0)).then_some(0.0));
        self.get(setting, &[key], "0 or a number above it", read)
    }

    /// The routed experts' activation, and the shared one's.
    fn activations(self, family: &Family) -> Result<[Activation; 2]> {
        let names =
            |each: &'static Activation| if family.gated { each.hidden_acts } else { slice::from_ref(&each.name) };
        let kinds = || ACTIVATIONS.iter().filter(|each| each.is_gated() == family.gated);
        let known: Vec<&'static str> = kinds().flat_map(names).copied().collect();
        let what = format!("one of {}", known.join(", "));
        let name = self.get(family.hidden_act, HIDDEN_ACT, &what, |name| known.iter().copied().find(|n| name == n))?;
        let named = kinds().find(|each| names(each).contains(&name)).copied().unwrap_or_default();
        let mut activation = family.activation.map_or(Ok(named), Activation::new)?;
        if let (.., Some(_)) = activation.settings() {
            activation = activation.alpha(self.get(family.alpha, &["swiglu_alpha"], POSITIVE, positive)?)?;
            self.number(Fixed(1.0), "swiglu_beta")?;
        }
        let limit = self.get(family.limit, &["swiglu_limit", "swiglu_limits"], POSITIVE, positive)?;
        let shared =
            self.get(family.shared_limit.unwrap_or(Fixed(limit)), &["swiglu_limits_shared"], POSITIVE, positive)?;
        let clamped = |limit: f32| if limit.is_finite() { activation.limit(limit) } else { Ok(activation) };
        Ok([clamped(limit)?, clamped(shared)?])
    }
}

/// The settings of the language model, and the family that they fit.
fn find_family(json: &Map<String, Value>) -> Result<(Settings<'_>, &'static Family)> {
    let (mut settings, mut named_by) = (Settings(json, CONFIG), Settings(json, CONFIG));
    for key in ["thinker_config", "text_config"] {
        settings =
            settings.optional(key, "an object", Value::as_object)?.map_or(settings, |part| Settings(part, CONFIG));
        named_by = if settings.get("model_type").is_some() { settings } else { named_by };
    }
    let model_type = named_by.required("model_type", "a string", Value::as_str)?;
    let mut fault = None;
    for family in FAMILIES.iter().filter(|family| family.model_types.contains(&model_type.trim_end_matches("_text"))) {
        let fits = family.assumed.iter().try_for_each(|&(key, known)| match known.parse() {
            Ok(flag) => Reader(settings, 0).flag(Fixed(flag), &[key]).map(drop),
            Err(_) => settings.only(key, known),
        });
        match fits {
            Ok(()) => return Ok((settings, family)),
            Err(why) => fault = fault.or(Some(why)),
        }
    }
    fault.map_or(Ok(()), Err)?;
    let known: BTreeSet<_> = FAMILIES.iter().flat_map(|family| family.model_types).copied().collect();
    refuse!(
        "its model type is {model_type:?}, but the MoE layer is known only for {}",
        Vec::from_iter(known).join(", ")
    )
}

pub fn parse(json: &Map<String, Value>, layer: usize) -> Result<Described> {
    let (settings, family) = find_family(json)?;
    let read = Reader(settings, layer);
    let inner = INTERMEDIATE.into_iter().find(|key| settings.get(key).is_some()).unwrap_or(INTERMEDIATE[0]);
    let (hidden, intermediate) = (read.width(Given, &["hidden_size"])?, read.width(Given, &[inner])?);
    let experts = read.count(Given, EXPERTS, 1, MAX_EXPERTS)?;
    let shared_intermediate = match family.shared {
        Shared::None => 0,
        Shared::Counted => intermediate * read.count(GivenOr(0), SHARED_EXPERTS, 0, MAX_FEATURES / intermediate)?,
        Shared::Wide(keys) => read.width(GivenOr(0), keys)?,
    };
    let averages = read.get(family.averages, &["shared_expert_combination_strategy"], "sum or average", |how| {
        (how == "sum" || how == "average").then_some(how == "average")
    })?;
    let shared_scale = if averages && shared_intermediate > 0 { 0.5 } else { 1.0 };
    let [activation, shared_activation] = read.activations(family)?;
    let groups = read.count(family.groups, &["n_group", "num_expert_group"], 1, experts)?;
    // A number of groups says nothing of how many are kept.
    let keep_groups = read.count(if groups > 1 { Given } else { family.groups }, &["topk_group"], 1, groups)?;
    let renormalize = read.flag(family.renormalize, RENORMALIZE)?;
    let float32_gate = read.flag(GivenOr(false), &["need_fp32_gate"])?;
    let has_norms = family.tensors.iter().any(|(part, _)| part.name().ends_with("_norm"));
    let config = LayerConfig {
        hidden,
        intermediate,
        experts,
        top_k: read.count(Given, TOP_K, 1, MAX_TOP_K)?,
        shared_intermediate,
        float32_logits: family.float32_logits || float32_gate,
        activation,
        score: read.get(family.score, SCORE, "softmax, sigmoid or sqrtsoftplus", |name| {
            name.as_str()?.to_lowercase().parse().ok()
        })?,
        renormalize,
        groups,
        keep_groups,
        scale: shared_scale * read.get(family.scale, SCALE, POSITIVE, positive)?,
        shared_activation,
        shared_scale,
        float32_router: family.float32_router || float32_gate,
        logit_cap: read.number(family.logit_cap, "moe_router_logit_softcapping")?,
        groups_by_best: family.groups_by_best && keep_groups < groups,
        sum_offset: if renormalize { family.sum_offset } else { 0.0 },
        sum_floor: read.number(family.sum_floor, "moe_norm_min")?,
        weights_inputs: read.flag(Fixed(family.weights_inputs), &["moe_apply_router_weight_on_input"])?,
        identity_experts: read.count(family.identity_experts, &["zero_expert_num"], 0, MAX_EXPERTS - experts)?,
        latent: read.width(family.latent, &["moe_latent_size"])?,
        norm_epsilon: read.number(if has_norms { GivenOr(1e-6) } else { Always(0.0) }, "rms_norm_eps")?,
    };
    check_routing(&config).map_err(|why| Error::Checkpoint(format!("the router in config.json cannot work: {why}")))?;
    Ok(Described { family, config, correction_bias: read.flag(family.correction_bias, CORRECTION_BIAS)? })
}

/// Routes no tokens, which applies every check of [`Route`].
fn check_routing(config: &LayerConfig) -> Result<()> {
    let slots = [0, config.top_k];
    let route = config.route(Tensor::new::<f32>(&[], &[0, config.experts + config.identity_experts])?, None);
    route.run(&Device::cpu(), TensorMut::new::<i32>(&mut [], &slots)?, TensorMut::new::<f32>(&mut [], &slots)?)
}
