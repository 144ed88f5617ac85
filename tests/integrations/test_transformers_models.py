"""Whole tiny models give the logits of transformers' own eager code."""

import pytest
import torch

import expertway as ew
from support.problems import BF16, F32, HALVES
from support.reference import assert_matches, assert_same_bits
from support.transformers_models import MODELS, gradients, tiny_model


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
