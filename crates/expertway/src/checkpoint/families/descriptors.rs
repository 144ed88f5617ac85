//! Every known model family, as data. A new one is an entry of [`FAMILIES`].

use crate::route::Score;

/// Models whose MoE blocks compute the same function and store it alike.
pub struct Family {
    /// The values of `model_type` in config.json.
    pub model_types: &'static [&'static str],
    /// The key of an expert's inner width when there is no `moe_intermediate_size`.
    pub inner_key: &'static str,
    /// Keys that would change the maths, each with the only value that it may have.
    pub assumed: &'static [(&'static str, &'static str)],
    pub score: Score,
    pub float32_logits: bool,
    pub renormalize: Renormalize,
    /// Whether the router has expert groups, a scaling factor and a correction bias.
    pub grouped: bool,
    /// Whether `n_shared_experts` gives it a shared expert.
    pub shared_experts: bool,
    /// Whether the router and both projections have biases.
    pub biases: bool,
    /// A fixed activation, clamped at `swiglu_limit`. With none, `hidden_act` names one that has no clamp.
    pub activation: Option<&'static str>,
    /// Whether tensors that hold all experts are `[E, K, N]`, and not `[E, N, K]`. With `None` their shapes decide.
    pub transposed: Option<bool>,
    /// Whether gate and up rows alternate. The experts are then always stored in two tensors.
    pub interleaved: bool,
}

/// When the weights of a token's experts are scaled to sum to 1.
pub enum Renormalize {
    Always,
    /// If `norm_topk_prob` is true. It may be absent.
    IfSet,
    /// If `norm_topk_prob` is true. It must be given.
    AsGiven,
}

/// A renormalised softmax, which is also a softmax over the best logits alone.
const MIXTRAL: Family = Family {
    model_types: &["mixtral", "granitemoe"],
    inner_key: "intermediate_size",
    assumed: &[("scoring_func", "softmax")],
    score: Score::Softmax,
    float32_logits: false,
    renormalize: Renormalize::Always,
    grouped: false,
    shared_experts: false,
    biases: false,
    activation: None,
    transposed: Some(false),
    interleaved: false,
};

pub const FAMILIES: &[Family] = &[
    Family {
        model_types: &["deepseek_v3", "deepseek_v32", "glm4_moe", "kimi_k2"],
        inner_key: "moe_intermediate_size",
        assumed: &[("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")],
        score: Score::Sigmoid,
        float32_logits: true,
        renormalize: Renormalize::AsGiven,
        grouped: true,
        shared_experts: true,
        ..MIXTRAL
    },
    Family {
        model_types: &["gpt_oss"],
        biases: true,
        activation: Some("swiglu_oai"),
        transposed: Some(true),
        interleaved: true,
        ..MIXTRAL
    },
    MIXTRAL,
    Family { model_types: &["olmoe", "qwen3_moe"], renormalize: Renormalize::IfSet, ..MIXTRAL },
    // It is published transposed, but transformers 5 saves it the usual way.
    Family { model_types: &["qwen3_vl_moe", "qwen3_vl_moe_text"], transposed: None, ..MIXTRAL },
];
