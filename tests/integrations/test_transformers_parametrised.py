"""Experts whose weights are computed on each call train as with transformers' own code."""

import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import expertway as ew
from support.problems import F32, Data
from support.reference import assert_matches, assert_same_bits
from support.transformers_models import gradients, load, mixtral, run, tiny_model, tokens, use_experts_implementation

CHECKPOINTING = {
    "none": None,
    "default": {"use_reentrant": False},
    "reentrant": {"use_reentrant": True},
    "selective": {
        "use_reentrant": False,
        "context_fn": functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.baddbmm.default]),
    },
}


class DropConnect(nn.Module):
    """Each read of the weight draws random numbers."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.25))

    def forward(self, weight):
        return nn.functional.dropout(weight * self.gain, 0.25)


def with_parametrisations(model):
    for layer in model.model.layers:
        parametrizations.weight_norm(layer.mlp.experts, "gate_up_proj")
        parametrize.register_parametrization(layer.mlp.experts, "down_proj", DropConnect())
    return model


def two_steps(name, implementation, checkpointing):
    """The first is the model's first call."""
    model, text = tiny_model(name, "cpu", F32)
    model.set_experts_implementation(implementation)
    if checkpointing:
        model.gradient_checkpointing_enable(checkpointing)
        model.enable_input_require_grads()
    if implementation == "eager":
        # transformers' loop reads a weight once for each expert.
        for layer in model.model.layers:
            layer.mlp.experts.forward = parametrize.cached()(layer.mlp.experts.forward)
    model = with_parametrisations(model).train()
    return [gradients(model, text) for _ in range(2)]


@pytest.mark.parametrize("checkpointing", CHECKPOINTING)
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_gradients_match_eager(name, checkpointing):
    """In float32, where no rounding turns a near tie in a router."""
    steps = (two_steps(name, each, CHECKPOINTING[checkpointing]) for each in ("expertway", "eager"))
    for got, want in zip(*steps, strict=True):
        assert got.keys() == want.keys() and sum(".experts." in key for key in got) >= 8
        for key, gradient in got.items():
            assert_matches(gradient.flatten(), want[key].flatten().double())


def test_a_parametrised_module_that_does_more_is_still_refused():
    base, data = load("mixtral", "MixtralExperts"), Data("cpu", F32)

    @use_experts_implementation
    class Doubled(base):
        def forward(self, *inputs):
            return 2 * base.forward.__wrapped__(self, *inputs)

    module = parametrizations.weight_norm(mixtral(data, Doubled), "down_proj")
    with pytest.raises(ew.Error, match="Doubled: its forward method does more"):
        run(module, "expertway", *tokens(data))


def test_a_parametrised_module_compiles_whole_before_its_first_eager_call(fresh_compiler):
    data = Data("cpu", F32)
    module = parametrizations.weight_norm(mixtral(data, _experts_implementation="expertway"), "down_proj")
    inputs = tokens(data)
    assert_same_bits(torch.compile(module, fullgraph=True, backend="eager")(*inputs), module(*inputs))
