"""Granite 3.1 1b-a400m, from the Hugging Face hub or from the sample that EXPERTWAY_GRANITE_SAMPLE names."""

import importlib
import os

import pytest
from safetensors.torch import load_file

import granite
from problems import check_layer


@pytest.fixture(scope="module")
def baseline():
    pytest.importorskip("transformers")
    try:
        model, tokens = granite.load()
    except OSError as error:
        pytest.skip(f"{granite.MODEL} cannot be fetched: {error}")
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


def test_real_experts_match_float64(device, request):
    file = os.environ.get("EXPERTWAY_GRANITE_SAMPLE")
    sample = load_file(file) if file else request.getfixturevalue("baseline")[-1]
    layer = {name: tensor.to(device) for name, tensor in sample.items()}
    assert check_layer(layer).any(dim=1).sum() > 256
    for tokens in (slice(0, 1), slice(100, 116)):
        check_layer(layer | {name: layer[name][tokens] for name in ("x", "ids", "topk_weights")})
