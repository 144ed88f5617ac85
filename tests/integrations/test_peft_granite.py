"""examples/finetune.py on the real Granite model."""

import copy
import runpy
import sys

import pytest
import torch

from support import granite
from support.manual import ROOT
from support.peft_models import from_pretrained, peft
from support.problems import BF16
from support.reference import TOLERANCE, assert_gradients_match

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.huge, pytest.mark.cpu]


def test_int4_experts_learn_and_their_adapter_matches_stock_and_float64(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--steps", "6", "--length", "128", "--output", str(tmp_path)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    found = runpy.run_path(str(ROOT / "examples/finetune.py"), run_name="__main__")
    assert found["after"] < found["before"] - 0.1
    assert found["error"] < 1e-3 and found["effect"] > 1
    tokens = found["held_out"][0]["input_ids"][None]
    found.clear()
    assert_gradients_match_float64(tmp_path, tokens)


def assert_gradients_match_float64(adapter, tokens):
    """In a middle layer, with the inputs and the gradient that the model gives it."""
    model = from_pretrained(granite.MODEL, quantize="int4")
    model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    ours, calls = model.model.model.layers[12].block_sparse_moe.experts, []
    with ours.register_forward_hook(lambda _, inputs, y: calls.append((*inputs, y)) or y.retain_grad()):
        model(tokens, labels=tokens, use_cache=False).loss.backward()
    ((x, ids, topk_weights, y),) = calls
    model.model.model.layers = model.model.model.layers[12:13]
    model.dequantize(torch.float32).set_experts_implementation("eager")
    exact = copy.deepcopy(ours).double()
    exact.zero_grad()
    exact(x.detach().double(), ids, topk_weights.detach().double()).backward(y.grad.double())
    adapters = {key: parameter for key, parameter in ours.named_parameters() if parameter.requires_grad}
    assert len(adapters) == 4
    for key, parameter in adapters.items():
        got, want = by_expert(key, parameter.grad), by_expert(key, exact.get_parameter(key).grad)
        print(key, f"is off by {(got - want).norm() / want.norm():.2%}")
        name = "gate_up" if key.startswith("base_layer") else "down"
        assert_gradients_match({name: got}, {name: want}, TOLERANCE[BF16])


def by_expert(key, gradient):
    return gradient.unflatten(0, (32, -1)) if "lora_A" in key else gradient.unflatten(1, (-1, 32)).permute(2, 0, 1)
