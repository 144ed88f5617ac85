"""Tiny transformers models and single experts modules, with the hook registered."""

import importlib
import inspect
from types import SimpleNamespace

import pytest
import torch

transformers = pytest.importorskip("transformers")
importlib.import_module("expertway.transformers")
use_experts_implementation = transformers.integrations.moe.use_experts_implementation


E, H, I = 6, 40, 24
COMMON = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
COMMON |= {"num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 40, "norm_topk_prob": True},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 72},
    "deepseek_v3": {
        **{"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 40, "intermediate_size": 40},
        **{"first_k_dense_replace": 0, "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16},
        **{"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    },
    "deepseek_v4": {
        **{"n_routed_experts": 8, "moe_intermediate_size": 40, "mlp_layer_types": ["hash_moe", "moe"]},
        **{"num_key_value_heads": 1, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 16, "swiglu_limit": 1.0},
    },
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 64},
}


def load(model, name):
    return getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)


def config_for(model):
    """The model's own default activation, clamp and so on, with small sizes."""
    module = importlib.import_module(f"transformers.models.{model}.configuration_{model}")
    names = [name for suffix in ("TextConfig", "Config") for name in vars(module) if name.endswith(suffix)]
    classes = (getattr(module, name) for name in names)
    defaults = next(cls for cls in classes if cls.__module__ == module.__name__)()
    computed = [name for name, value in vars(type(defaults)).items() if isinstance(value, property)]
    values = {name: getattr(defaults, name) for name in (*defaults.attribute_map, *computed) if hasattr(defaults, name)}
    values |= vars(defaults) | dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), E)
    values |= {"hidden_size": H, "moe_hidden_size": H, "intermediate_size": I, "moe_intermediate_size": I}
    return SimpleNamespace(**values)


def build(cls, config, data):
    arguments = {"layer_idx": 0} if "layer_idx" in inspect.signature(cls).parameters else {}
    module = cls(config, **arguments).to(data.device, data.dtype).requires_grad_(False)
    for parameter in module.parameters():
        parameter.copy_(data.normal(*parameter.shape, std=0.2))
    return module


def tokens(data, gain=1.0):
    x, ids, topk_weights = data.tokens(data.ids(33, E, 2), H).values()
    return gain * x, ids, topk_weights


def run(module, implementation, *inputs):
    module.config._experts_implementation = implementation
    return module(*inputs)


def mixtral(data, cls=None, **settings):
    config = SimpleNamespace(**vars(config_for("mixtral")) | settings)
    return build(cls or load("mixtral", "MixtralExperts"), config, data)


def tiny_model(name, device, dtype):
    """Its experts are scaled up until they outweigh the rest of the model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **COMMON | MODELS[name])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation="expertway")
    for key, tensor in model.state_dict().items():
        if ".experts." in key or key.endswith(("gate.weight", "router.weight")):
            tensor.normal_(std=0.125)
        elif key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 8).topk(2).indices)
    return model.to(device).eval(), torch.randint(96, (2, 21)).to(device)


def gradients(model, tokens):
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
