"""Whole tiny models give the logits of transformers' own eager code."""

import importlib

import pytest
import torch

import expertway as ew
from problems import BF16, HALVES
from reference import assert_matches, assert_same_bits

transformers = pytest.importorskip("transformers")
importlib.import_module("expertway.transformers")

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


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_logits_match_eager(device, dtype, name):
    model, tokens = tiny_model(name, device, dtype)
    # One rounding can turn a near tie in a later router, so every run keeps to the first run's choices.
    routing = {}
    for module in model.modules():
        if hasattr(module, "is_concatenated"):
            module.register_forward_pre_hook(lambda module, args: (args[0], *routing.setdefault(module, args[1:])))
    got = model(tokens).logits
    model.set_experts_implementation("eager")
    want = model(tokens).logits.double()
    # Both sides round here, and the eager one more often.
    assert_matches(got, want, slack=2.0)

    model.set_experts_implementation("expertway")
    assert len(routing) == 2
    ids, topk_weights = list(routing.values())[-1]
    ids[7, topk_weights[7].argmax()] = -1
    with pytest.raises(AssertionError, match=r"rows 7 \(1 in all\)"):
        assert_matches(model(tokens).logits, want, slack=2.0)


def test_generating_works_and_training_is_refused(device):
    model, tokens = tiny_model("qwen3_moe", device, BF16)
    assert model.generate(tokens, max_new_tokens=3, min_new_tokens=3, do_sample=False).shape == (2, 24)
    loss = model(tokens, labels=tokens).loss
    with pytest.raises(ew.Error, match="no gradient"):
        loss.backward()


@torch.no_grad()
def test_a_model_compiles_whole_before_its_first_eager_call(device):
    model, tokens = tiny_model("mixtral", device, BF16)
    # With SDPA, traced code may take another attention kernel, whose rounding can turn a near tie in a router.
    model.set_attn_implementation("eager")
    got = torch.compile(model, fullgraph=True, backend="eager")(tokens, use_cache=False).logits
    assert_same_bits(got, model(tokens, use_cache=False).logits)
