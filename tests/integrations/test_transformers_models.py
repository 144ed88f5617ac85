"""Whole tiny models give the logits of transformers' own eager code."""

import importlib

import pytest
import torch

import expertway as ew
from support.problems import BF16, F32, HALVES
from support.reference import assert_matches, assert_same_bits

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


def test_generating_works(device):
    model, tokens = tiny_model("qwen3_moe", device, BF16)
    assert model.generate(tokens, max_new_tokens=3, min_new_tokens=3, do_sample=False).shape == (2, 24)


def gradients(model, tokens):
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_gradients_match_eager(name):
    """In float32, where no rounding turns a near tie in a router."""
    model, tokens = tiny_model(name, "cpu", F32)
    got = gradients(model, tokens)
    model.set_experts_implementation("eager")
    want = gradients(model, tokens)
    assert got.keys() == want.keys() and any(".experts." in key for key in got)
    for key, gradient in got.items():
        assert_matches(gradient.flatten(), want[key].flatten().double())


def test_each_module_trains_with_its_own_recipe(device):
    model, tokens = tiny_model("gpt_oss", device, F32)
    modules, recipe = [layer.mlp.experts for layer in model.model.layers], ew.Recipe("delayed", margin=1)

    def step(recipe):
        ew.transformers.set_recipe(model, recipe)
        with torch.autocast(device, BF16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        return torch.autograd.grad(loss, modules[0].down_proj)[0]

    plain = step(None)
    assert 0 < (step("block") - plain).norm() < 0.5 * plain.norm()
    step(recipe)
    recipes = [recipe, *(module.expertway_recipe for module in modules)]
    assert len({repr(each.amax_history.tolist()) for each in recipes}) == 3
    assert_same_bits(step(None), plain)


def test_a_recipe_that_would_do_nothing_is_refused():
    model, _ = tiny_model("gpt_oss", "cpu", BF16)
    with pytest.raises(ValueError, match="'mxfp8'"):
        ew.transformers.set_recipe(model, "mxfp8")
    with pytest.raises(TypeError, match="`recipe` is True"):
        ew.transformers.set_recipe(model, True)
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="no experts that run on Expertway"):
        ew.transformers.set_recipe(model, "block")


@torch.no_grad()
def test_a_model_compiles_whole_before_its_first_eager_call(device):
    model, tokens = tiny_model("mixtral", device, BF16)
    # With SDPA, traced code may take another attention kernel, whose rounding can turn a near tie in a router.
    model.set_attn_implementation("eager")
    got = torch.compile(model, fullgraph=True, backend="eager")(tokens, use_cache=False).logits
    assert_same_bits(got, model(tokens, use_cache=False).logits)
