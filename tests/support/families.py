"""Every MoE family of the installed transformers, as a tiny saved model and the function that one of its blocks is."""

import functools
import importlib
import inspect
import re
from pathlib import Path

import torch
import transformers

H, E, TOP_K, LAYER = 64, 12, 3, 3
# Each key goes to the configs that have it. No value that changes the maths is a family's default. Gate and up
# together are square, so that their shape cannot show if they are read the wrong way round.
SETTINGS = {
    **dict.fromkeys(("hidden_size", "d_model"), H),
    **dict.fromkeys(("num_hidden_layers", "num_layers", "n_layers"), LAYER + 1),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"), E),
    **dict.fromkeys(("num_experts_per_tok", "moe_topk", "moe_k", "moe_top_k", "top_k_experts"), TOP_K),
    **dict.fromkeys(("moe_intermediate_size", "expert_ffn_hidden_size", "ffn_hidden_size"), 32),
    **dict.fromkeys(("n_shared_experts", "num_shared_experts", "moe_num_shared_experts"), 3),
    **dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size", "share_expert_dim"), 80),
    **dict.fromkeys(("routed_scaling_factor", "router_scaling_factor", "route_scale"), 1.25),
    **dict.fromkeys(("moe_routed_scaling_factor", "moe_router_scaling_factor"), 1.75),
    **dict.fromkeys(("hidden_act", "hidden_activation", "mlp_hidden_act"), "gelu"),
    **{"intermediate_size": 48, "moe_shared_expert_intermediate_size": 80, "moe_latent_size": 16},
    **{"n_group": 3, "topk_group": 2, "swiglu_limit": 1.5, "swiglu_alpha": 1.25, "rms_norm_eps": 0.125},
    **{"moe_router_logit_softcapping": 1.5, "moe_norm_min": 0.5, "zero_expert_num": 4, "enable_moe_block": True},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "n_heads": 2, "depth": 1, "vocab_size": 96},
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 0),
}
# What a family needs besides, or in place of, those.
OWN = {
    "aria": {"model_type": "aria_text", "hidden_act": "silu", "intermediate_size": 32},
    "cohere2_moe": {"expert_selection_fn": "sigmoid"},
    "deepseek_ocr2": {"mlp_layer_types": ["sparse"] * 4},
    "deepseek_v2": {"topk_method": "group_limited_greedy", "norm_topk_prob": False},
    "deepseek_v4": {"norm_topk_prob": True},
    "glm5_next": {"hidden_act": "silu"},
    "gpt_oss": {"intermediate_size": 64},
    "hunyuan_v1_moe": {"head_dim": 16, "moe_topk": [1, 1, 2, TOP_K]},
    "hy_v4": {"hidden_act": "silu"},
    "jetmoe": {"activation_function": "gelu"},
    "lfm2_moe": {"layer_types": ["full_attention"] * 4, "norm_topk_prob": True},
    "llama4": {"intermediate_size": 32},
    "nemotron_h": {"layers_block_type": ["moe"] * 4},
    "qwen4_exp": {"output_gate_type": "sigmoid", "layer_types": ["linear_attention"] * 4},
    "step3p7": {"hidden_act": "silu", "swiglu_limits": [0, 0, 9, 1.5], "swiglu_limits_shared": [9, 0, 0, 0.75]},
}
OUTER = {
    "diffusion_gemma": {"vision_config": {"model_type": "gemma4_vision"}},
    "qwen3_omni_moe": {"enable_audio_output": False},
}


@functools.cache
def families():
    """The model folders whose code counts experts, or has a class for them."""
    pattern = re.compile(r"^class \w*(Experts|Moe|MoE)\w*\(|\bnum_(local_)?experts\b|use_experts_impl", re.MULTILINE)
    files = Path(transformers.models.__file__).parent.glob("*/modeling_*.py")
    return sorted({file.parent.name for file in files if pattern.search(file.read_text())})


def _own_classes(family, kind, base):
    module = importlib.import_module(f"transformers.models.{family}.{kind}_{family}")
    found = (each for each in vars(module).values() if inspect.isclass(each) and issubclass(each, base))
    return [each for each in found if each.__module__ == module.__name__]


def config_class(family):
    """That of the whole model."""
    configs = _own_classes(family, "configuration", transformers.PreTrainedConfig)
    return next((cls for cls in configs if cls.model_type == family), configs[-1])


def _shrunk(cls, own):
    """The arguments of a config, and of its language model's. Other parts keep their sizes, and are not saved."""
    fields = {name: getattr(cls, name, None) for name in cls.__dataclass_fields__}
    if inner := next((name for name in ("thinker_config", "text_config") if name in cls.sub_configs), None):
        return {inner: _shrunk(type(getattr(cls(), inner)), own)}
    flipped = {"norm_topk_prob": not fields["norm_topk_prob"]} if "norm_topk_prob" in fields else {}
    return {key: value for key, value in (SETTINGS | flipped).items() if key in fields} | own


def save_tiny(folder, family, settings=None, **options):
    """Saves the family's whole model, but for its large tensors, which are no part of an MoE block.

    Returns decoder layer `LAYER`, whose float32 values are all random, and exact in the bfloat16 that is saved.
    """
    outer = config_class(family)
    config = outer(**_shrunk(outer, OWN.get(family, {}) | (settings or {})), **OUTER.get(family, {}))
    models = (
        cls for cls in _own_classes(family, "modeling", transformers.PreTrainedModel) if cls.config_class is outer
    )
    with torch.device("meta"):
        model = max(
            models,
            key=lambda cls: ["PreTrained" not in cls.__name__, "Generation" in cls.__name__, "For" in cls.__name__],
        )(config)
    generator, state = torch.Generator().manual_seed(0), {}
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            state[name] = torch.rand(len(tensor), E, generator=generator).topk(TOP_K).indices
        elif tensor.numel() < 2**18 and re.search(rf"layers\.[{LAYER - 1}{LAYER}]\.", name):
            deviation = 0.125 if tensor.dim() > 1 or "bias" in name else 1
            # These gates must reach a clamp that no setting moves.
            deviation *= 4 if family in ("gpt_oss", "openai_privacy_filter") and "gate_up" in name else 1
            state[name] = (torch.randn(tensor.shape, generator=generator) * deviation).bfloat16()
    model.save_pretrained(folder, state_dict=dict(state), **options)
    model.load_state_dict(state, strict=False, assign=True)
    found = (module for name, module in model.float().eval().named_modules() if name.endswith(f".{LAYER}"))
    layer = [each for each in found if any(re.search("expert|router", name) for name in each.state_dict())][-1]
    for module in layer.modules():
        if hasattr(module, "is_concatenated"):
            module.config._experts_implementation = "eager"
    return layer


def run_block(layer, x, token_ids):
    """What the MoE block of a decoder layer gives for `x`, [1, T, H]."""
    if hasattr(layer, "post_feedforward_layernorm_2"):
        # Gemma has no module for it, so the whole layer runs, with an attention that adds nothing.
        found, layer.hidden_size_per_layer_input = [], 0
        layer.self_attn.forward = lambda **_: (torch.zeros_like(x), None)
        with layer.post_feedforward_layernorm.register_forward_pre_hook(lambda _, args: found.extend(args)):
            layer(x)
        return found[0]
    names = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    block = next(getattr(layer, name) for name in names if hasattr(layer, name))
    y = block(x, token_ids) if "input_ids" in inspect.signature(block.forward).parameters else block(x)
    y = (y[0] if isinstance(y, tuple) else y).view_as(x)
    return y if getattr(layer, "shared_mlp", None) is None else y + layer.shared_mlp(x)
