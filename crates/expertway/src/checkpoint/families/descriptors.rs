//! Every known model family, as data. A new one is an entry of [`FAMILIES`].

use self::Setting::{Always, Fixed, Given, GivenOr};
use crate::checkpoint::part::Part;
use crate::route::Score;

/// Where a family takes one of its settings from. `config.rs` lists the keys of config.json that name each.
#[derive(Clone, Copy)]
pub enum Setting<T> {
    /// config.json must have it.
    Given,
    /// config.json may have it.
    GivenOr(T),
    /// transformers does not read it. The model's own code might, so config.json may not say otherwise.
    Fixed(T),
    /// What config.json says does not apply.
    Always(T),
}

/// How wide the shared expert is.
pub enum Shared {
    None,
    /// As wide as a given number of routed experts.
    Counted,
    /// As these keys say.
    Wide(&'static [&'static str]),
}

/// Models whose MoE blocks compute the same function. Fields are as in [`LayerConfig`](crate::LayerConfig).
pub struct Family {
    /// The values of `model_type` in config.json, less any `_text` at the end.
    pub model_types: &'static [&'static str],
    /// Keys with the only value that each may have. A model type takes the first of its entries that fits.
    pub assumed: &'static [(&'static str, &'static str)],
    pub score: Setting<Score>,
    pub float32_logits: bool,
    pub float32_router: bool,
    pub logit_cap: Setting<f32>,
    pub correction_bias: Setting<bool>,
    /// Both the number of groups and the number that are kept.
    pub groups: Setting<usize>,
    pub groups_by_best: bool,
    /// Whether transformers ranks the experts of dropped groups as 0, which may be above the others' biased scores.
    pub zeroes_groups: bool,
    pub renormalize: Setting<bool>,
    pub sum_offset: f32,
    pub sum_floor: Setting<f32>,
    pub scale: Setting<f32>,
    pub weights_inputs: bool,
    pub identity_experts: Setting<usize>,
    pub latent: Setting<usize>,
    pub gated: bool,
    pub hidden_act: Setting<&'static str>,
    /// The kind of activation, if it is not the one that `hidden_act` names.
    pub activation: Option<&'static str>,
    pub limit: Setting<f32>,
    /// For a kind of activation that has one.
    pub alpha: Setting<f32>,
    pub shared: Shared,
    /// With `None`, the shared expert is clamped as the routed ones are.
    pub shared_limit: Option<Setting<f32>>,
    /// Whether the routed and shared results are averaged, and not summed.
    pub averages: Setting<bool>,
    /// Whether the router and both projections have biases.
    pub biases: bool,
    /// Further tensors, by their names in the MoE block or else in the decoder layer.
    pub tensors: &'static [(Part, &'static str)],
    /// Whether tensors that hold all experts are `[E, K, N]`, and not `[E, N, K]`. With `None` their shapes decide.
    pub transposed: Option<bool>,
    /// Whether gate and up rows alternate. The experts are then always stored in two tensors.
    pub interleaved: bool,
}

const UNCLAMPED: f32 = f32::INFINITY;

/// A renormalised softmax, which is also a softmax over the best logits alone.
const PLAIN: Family = Family {
    model_types: &["minimax"],
    assumed: &[],
    score: Fixed(Score::Softmax),
    float32_logits: false,
    float32_router: false,
    logit_cap: Fixed(0.0),
    correction_bias: Fixed(false),
    groups: Fixed(1),
    groups_by_best: false,
    zeroes_groups: false,
    renormalize: Fixed(true),
    sum_offset: 0.0,
    sum_floor: Fixed(0.0),
    scale: Fixed(1.0),
    weights_inputs: false,
    identity_experts: Fixed(0),
    latent: Fixed(0),
    gated: true,
    hidden_act: GivenOr("silu"),
    activation: None,
    limit: Fixed(UNCLAMPED),
    alpha: Fixed(1.702),
    shared: Shared::None,
    shared_limit: None,
    averages: Fixed(false),
    biases: false,
    tensors: &[],
    transposed: Some(false),
    interleaved: false,
};

/// Its authors' code is transformers', so a `norm_topk_prob` can only be left over from another model's config.json.
const MIXTRAL: Family = Family { model_types: &["granitemoe", "mixtral"], renormalize: Always(true), ..PLAIN };

const MINIMAX_M2: Family =
    Family { model_types: &["minimax_m2"], score: Fixed(Score::Sigmoid), correction_bias: Fixed(true), ..PLAIN };

const AFMOE: Family = Family { model_types: &["afmoe"], scale: Given, shared: Shared::Counted, ..MINIMAX_M2 };

const GLM: Family = Family {
    model_types: &[
        "dots1",
        "exaone_moe",
        "glm4_moe",
        "glm4_moe_lite",
        "glm4v_moe",
        "glm_moe_dsa",
        "kimi_linear",
        "solar_open",
    ],
    assumed: &[("topk_method", "noaux_tc"), ("use_grouped_topk", "true")],
    float32_logits: true,
    groups: GivenOr(1),
    renormalize: Given,
    ..AFMOE
};

const GLM_5: Family = Family { model_types: &["glm5_next"], hidden_act: Fixed("silu"), limit: Given, ..GLM };

const DEEPSEEK_V2: Family = Family {
    model_types: &["deepseek_ocr2", "deepseek_v2"],
    assumed: &[("topk_method", "greedy")],
    float32_logits: true,
    groups: Always(1),
    renormalize: Fixed(false),
    scale: GivenOr(1.0),
    shared: Shared::Counted,
    ..PLAIN
};

const COHERE: Family = Family {
    model_types: &["cohere2_moe"],
    assumed: &[("expert_selection_fn", "softmax")],
    renormalize: Always(true),
    shared: Shared::Counted,
    averages: GivenOr(true),
    ..PLAIN
};

const QWEN2: Family = Family {
    model_types: &["qwen2_moe"],
    renormalize: GivenOr(false),
    shared: Shared::Wide(&["shared_expert_intermediate_size"]),
    tensors: &[(Part::SharedGate, "shared_expert_gate.weight")],
    ..PLAIN
};

const GPT_OSS: Family = Family {
    model_types: &["gpt_oss"],
    hidden_act: Always("silu"),
    activation: Some("swiglu_oai"),
    limit: GivenOr(7.0),
    biases: true,
    transposed: Some(true),
    interleaved: true,
    ..MIXTRAL
};

#[rustfmt::skip]
pub const FAMILIES: &[Family] = &[
    // It is published with the method's name in place of the score's.
    Family {
        model_types: &["dots1"], assumed: &[("scoring_func", "noaux_tc"), ("topk_method", "noaux_tc")],
        score: Always(Score::Sigmoid), ..GLM
    },
    AFMOE, COHERE, DEEPSEEK_V2, GLM, GLM_5, GPT_OSS, MINIMAX_M2, MIXTRAL, PLAIN, QWEN2,
    Family {
        model_types: &["aria"], hidden_act: Fixed("silu"), shared: Shared::Counted, transposed: Some(true), ..PLAIN
    },
    Family {
        model_types: &["axk1"], groups: Given, tensors: &[(Part::OutputNorm, "post_mlp_layernorm.weight")], ..GLM
    },
    Family { model_types: &["axk2"], zeroes_groups: true, ..GLM },
    Family { assumed: &[("expert_selection_fn", "sigmoid")], score: Given, renormalize: GivenOr(true), ..COHERE },
    Family { assumed: &[("topk_method", "group_limited_greedy")], groups: Given, groups_by_best: true, ..DEEPSEEK_V2 },
    Family { model_types: &["deepseek_v3", "deepseek_v32", "kimi_k2"], groups: Given, ..GLM },
    Family {
        model_types: &["deepseek_v4"], assumed: GLM.assumed, score: GivenOr(Score::SqrtSoftplus), limit: Given,
        shared: Shared::Wide(&["moe_intermediate_size"]), tensors: &[(Part::TokenExperts, "gate.tid2eid")], ..AFMOE
    },
    Family {
        model_types: &["diffusion_gemma", "gemma4"], hidden_act: GivenOr("gelu_pytorch_tanh"),
        shared: Shared::Wide(&["intermediate_size"]),
        tensors: &[
            (Part::RouterNorm, "router.scale"),
            (Part::ExpertFactors, "router.per_expert_scale"),
            (Part::RoutedInputNorm, "pre_feedforward_layernorm_2.weight"),
            (Part::RoutedOutputNorm, "post_feedforward_layernorm_2.weight"),
            (Part::SharedInputNorm, "pre_feedforward_layernorm.weight"),
            (Part::SharedOutputNorm, "post_feedforward_layernorm_1.weight"),
        ],
        ..PLAIN
    },
    Family {
        model_types: &["ernie4_5_moe"], float32_logits: true, float32_router: true, correction_bias: Fixed(true),
        sum_floor: GivenOr(1e-12), shared: Shared::Counted, ..PLAIN
    },
    Family { model_types: &["flex_olmo", "olmoe", "qwen3_moe"], renormalize: GivenOr(false), ..PLAIN },
    Family {
        model_types: &["granitemoe_swa", "granitemoehybrid", "granitemoeshared"],
        shared: Shared::Wide(&["shared_intermediate_size"]), ..PLAIN
    },
    Family {
        model_types: &["hunyuan_v1_moe"], assumed: &[("group_limited_greedy", "false"), ("moe_drop_tokens", "false")],
        float32_logits: true, float32_router: true, groups: Always(1), shared: Shared::Wide(&["intermediate_size"]),
        ..PLAIN
    },
    Family { model_types: &["hy_v3"], assumed: &[("moe_router_use_sigmoid", "true")], float32_logits: true, ..AFMOE },
    Family { model_types: &["hy_v4"], shared_limit: Some(Fixed(UNCLAMPED)), ..GLM_5 },
    Family { model_types: &["jamba"], renormalize: Fixed(false), ..PLAIN },
    Family { model_types: &["jetmoe"], tensors: &[(Part::OutputBias, "bias")], ..PLAIN },
    Family {
        model_types: &["laguna"], logit_cap: GivenOr(0.0), scale: GivenOr(1.0), shared: QWEN2.shared, ..MINIMAX_M2
    },
    Family {
        model_types: &["lfm2_moe"], correction_bias: GivenOr(true), renormalize: GivenOr(true), sum_offset: 1e-6,
        scale: GivenOr(1.0), hidden_act: Fixed("silu"), ..MINIMAX_M2
    },
    Family {
        model_types: &["llama4"], score: Fixed(Score::Sigmoid), renormalize: Fixed(false), weights_inputs: true,
        shared: Shared::Wide(&["intermediate_size"]), transposed: Some(true), ..PLAIN
    },
    Family {
        model_types: &["longcat_flash"], assumed: &[("zero_expert_type", "identity")], float32_logits: true,
        float32_router: true, correction_bias: Fixed(true), renormalize: Fixed(false), scale: Given,
        identity_experts: GivenOr(0), ..PLAIN
    },
    Family { model_types: &["mellum", "qwen3_omni_moe"], renormalize: GivenOr(true), ..PLAIN },
    Family { model_types: &["mimo_v2_flash"], scale: GivenOr(1.0), shared: Shared::None, ..GLM },
    Family {
        model_types: &["minimax_m3_vl"], hidden_act: Always("silu"), activation: Some("swiglu_oai"),
        limit: GivenOr(7.0), alpha: GivenOr(1.702), shared: Shared::Wide(&["shared_intermediate_size"]), ..AFMOE
    },
    Family {
        model_types: &["mistral4"], groups: GivenOr(1), renormalize: GivenOr(true), scale: GivenOr(1.0),
        shared: Shared::Counted, ..PLAIN
    },
    Family {
        model_types: &["nemotron_h"], latent: GivenOr(0), gated: false, hidden_act: GivenOr("relu2"),
        shared: Shared::Wide(&["moe_shared_expert_intermediate_size"]), ..GLM
    },
    Family {
        model_types: &["openai_privacy_filter"], float32_logits: true, limit: Fixed(7.0), interleaved: false, ..GPT_OSS
    },
    Family { model_types: &["qwen3_5_moe"], renormalize: Fixed(true), ..QWEN2 },
    Family { model_types: &["qwen3_next", "qwen4_exp"], renormalize: GivenOr(true), ..QWEN2 },
    // It is published transposed, but transformers 5 saves it the usual way.
    Family { model_types: &["qwen3_vl_moe"], transposed: None, ..MIXTRAL },
    Family {
        model_types: &["step3p5", "step3p7"], scale: GivenOr(1.0), hidden_act: Fixed("silu"),
        activation: Some("swiglu_post_clamp"), limit: GivenOr(UNCLAMPED), shared_limit: Some(GivenOr(UNCLAMPED)),
        shared: Shared::Wide(&["share_expert_dim", "share_expert_dims"]), ..MINIMAX_M2
    },
];
