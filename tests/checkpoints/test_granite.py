"""Granite 3.1 1b-a400m, from the Hugging Face hub or from the sample that EXPERTWAY_GRANITE_SAMPLE names."""

import importlib
import math
import os

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import expertway as ew
from support import granite
from support.problems import check_layer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def baseline():
    model, tokens = granite.load()
    return model, tokens, *granite.run(model, tokens)


@pytest.mark.cpu
def test_the_loss_is_that_of_transformers(baseline):
    importlib.import_module("expertway.transformers")
    model, tokens, want, _ = baseline
    model.set_experts_implementation("expertway")
    got, _ = granite.run(model, tokens)
    print(f"loss {got:.4f}, against transformers' {want:.4f}")
    assert got != want, "the same kernels seem to have run twice"
    assert abs(got - want) <= 0.02 and want < 4


def experts_as_on_hopper(module, x, ids, topk_weights):
    """FP8 weights, and the casts of both GEMMs' inputs that the CPU's back end leaves out."""

    def gemm(rows, weight):
        rows = ew.cast(rows, "e4m3", block=(1, 128), formula="deep_ep").dequantize(torch.float32)
        return ew.grouped_linear(rows, ew.quantize(weight, "fp8"), counts)

    slots, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=module.num_experts)
    gate, up = gemm(x[slots // ids.shape[1]], module.gate_up_proj).chunk(2, dim=1)
    rows = gemm((F.silu(gate) * up).to(x.dtype), module.down_proj).to(x.dtype)
    return (rows[slots.argsort()].unflatten(0, ids.shape) * topk_weights.float()[..., None]).sum(dim=1).to(x.dtype)


@pytest.mark.cpu
def test_fp8_experts_keep_the_perplexity(baseline):
    model, tokens, want, _ = baseline
    importlib.import_module("transformers.integrations.moe").ALL_EXPERTS_FUNCTIONS.register("fp8", experts_as_on_hopper)
    model.set_experts_implementation("fp8")
    got, _ = granite.run(model, tokens)
    print(f"perplexity {math.exp(got):.3f} with FP8 experts, against {math.exp(want):.3f} in BF16")
    assert got != want and abs(math.exp(got - want) - 1) <= 0.02


def test_real_experts_match_float64(device, request):
    file = os.environ.get("EXPERTWAY_GRANITE_SAMPLE")
    try:
        sample = load_file(file) if file else request.getfixturevalue("baseline")[-1]
    except (OSError, ImportError) as error:
        # A GPU machine is often offline. On the CPU, a failed download fails the test.
        if device == "cpu" or file:
            raise
        pytest.skip(f"needs the model, or a sample of it in EXPERTWAY_GRANITE_SAMPLE: {error}")
    layer = {name: tensor.to(device) for name, tensor in sample.items()}
    assert check_layer(layer).any(dim=1).sum() > 256
    for tokens in (slice(0, 1), slice(100, 116)):
        check_layer(layer | {name: layer[name][tokens] for name in ("x", "ids", "topk_weights")})
