"""Tiny models with PEFT's adapters: one on Expertway, and its twin in stock transformers."""

import pytest
import torch

from support.problems import F32
from support.reference import assert_matches
from support.transformers_checkpoints import TOKENS, eager, write_model

peft = pytest.importorskip("peft")
from_pretrained = pytest.importorskip("expertway.transformers").from_pretrained

STACKS = ["experts.gate_up_proj", "experts.up_proj", "experts.down_proj"]


def config(**options):
    """By default on the experts alone, with a scale of 1.5 and with neither factor zero."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": [], "target_parameters": STACKS, "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def twins(folder, name, settings=None, dtype=F32, **options):
    """A model on Expertway, and one that runs transformers' eager code on the values of its weights."""
    ours = from_pretrained(write_model(folder, name, settings), dtype=dtype, **options)
    stock = eager(folder / "plain", dtype)
    for key, parameter in stock.named_parameters():
        path, _, attribute = key.rpartition(".")
        if not isinstance(held := getattr(ours.get_submodule(path), attribute), torch.Tensor):
            is_transposed = getattr(ours.get_submodule(path), "is_transposed", False)
            parameter.data = held.weight.dequantize(dtype).mT if is_transposed else held.weight.dequantize(dtype)
    return ours, stock


def adapted(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


def step(model):
    """The logits, and the gradient of each parameter that asks for one."""
    model.zero_grad()
    tokens = TOKENS.to(model.device)
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits} | {key: p.grad.flatten() for key, p in model.named_parameters() if p.requires_grad}


def assert_same_step(ours, stock):
    got, want = step(ours), step(stock)
    assert got.keys() == want.keys() and any(".experts." in key and "lora_" in key for key in got)
    for key, value in got.items():
        assert_matches(value, want[key].double())
