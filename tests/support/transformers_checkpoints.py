"""Writes checkpoints of tiny transformers models, in 16 bits or in 4."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import SINGLE
from support.packed_checkpoints import int4_module, mxfp4_weight
from support.problems import BF16, F32

transformers = pytest.importorskip("transformers")


COMMON = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16}
COMMON |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.125}
MODELS = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 96},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "mixtral": {"num_local_experts": 4, "intermediate_size": 32},
    "granitemoe": {"num_local_experts": 4, "intermediate_size": 32, "tie_word_embeddings": True},
    "gpt_oss": {"num_local_experts": 4, "intermediate_size": 64},
    "deepseek_v3": {"n_routed_experts": 8, "moe_intermediate_size": 32, "intermediate_size": 32, "n_group": 2}
    | {"topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
    "deepseek_v4": {"n_routed_experts": 4, "moe_intermediate_size": 96, "q_lora_rank": 32, "o_lora_rank": 16}
    | {"o_groups": 2, "head_dim": 32, "qk_rope_head_dim": 16, "num_key_value_heads": 1, "index_head_dim": 16}
    | {"layer_types": ["sliding_attention"] * 2, "mlp_layer_types": ["moe"] * 2},
    "llama4_text": {"num_local_experts": 4, "intermediate_size": 32, "intermediate_size_mlp": 32},
    "nemotron_h": {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
    | {"layers_block_type": ["attention", "moe"]},
}
TOKENS = torch.arange(5, 26)[None]


def eager(folder, dtype=F32):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", use_kernels=False
    )


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(model.device), use_cache=False).logits


def write_model(folder, name, settings=None, quantised=r"_proj\.|\.w\d\.|\.gate\.", **sizes):
    """Saves a model with the matrices that `quantised` matches in 4 bits, and with their values in `folder`/plain."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **COMMON | MODELS[name] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16)
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):
            tensor.normal_(std=0.125)
    model.save_pretrained(folder / "plain")
    if settings is None:
        return folder / "plain"
    generator, plain, tensors = torch.Generator().manual_seed(0), load_file(folder / "plain" / SINGLE), {}
    for key, tensor in plain.items():
        own = {key: tensor}
        if name == "gpt_oss" and tensor.dim() == 3:
            own, values = mxfp4_weight(generator, key, tensor.mT.shape)
            plain[key] = values.mT.contiguous()
        elif name != "gpt_oss" and tensor.dim() == 2 and len(tensor) % 8 == 0 and re.search(quantised, key):
            own, plain[key] = int4_module(generator, settings, tuple(tensor.shape))
            own = {key.removesuffix("weight") + end: part for end, part in own.items()}
        tensors |= own
    save_file(tensors, folder / SINGLE)
    save_file({key: tensor.clone() for key, tensor in plain.items()}, folder / "plain" / SINGLE)
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | {"quantization_config": settings}))
    return folder
