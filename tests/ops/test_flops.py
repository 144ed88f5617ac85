"""`FlopCounterMode` counts the operations as it counts the same GEMMs in plain PyTorch."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import expertway as ew
from support import reference
from support.problems import Data

T, H, I, E = 6, 64, 32, 4
# Of the 12 slots, 9 are used.
IDS = [[0, 1], [-1, 2], [E, -1], [1, 1], [2, 0], [0, 2]]
COUNTS = [1, 0, 3, 1]
PER_ROW = 6 * H * I


def counted(operation, **arguments):
    """The FLOPs of the forward pass, and of the backward pass if there is one."""
    with FlopCounterMode(display=False) as forward:
        y = operation(**arguments)
    with FlopCounterMode(display=False) as backward:
        if y.requires_grad:
            y.sum().backward()
    return forward.get_total_flops(), backward.get_total_flops()


def layer(device, trained=()):
    data = Data(device)
    tensors = {"x": data.normal(T, H), "topk_weights": data.normal(T, 2)}
    tensors |= {"gate_up": data.normal(E, 2 * I, H), "down": data.normal(E, H, I)}
    ids = torch.tensor(IDS, device=device)
    return {name: each.requires_grad_(name in trained) for name, each in tensors.items()} | {"ids": ids}


@pytest.mark.parametrize("trained", [(), ("x",), ("gate_up",), ("x", "topk_weights", "gate_up", "down")])
def test_experts(device, trained):
    want = counted(reference.experts, **layer(device, trained))
    assert counted(ew.experts, **layer(device, trained)) == want and want[0] == 9 * PER_ROW


@pytest.mark.parametrize("trained", [(), ("x",), ("w",), ("x", "w")])
def test_linear_and_grouped_linear(device, trained):
    x, w = Data(device).normal(2, 3, H), Data(device).normal(E, I, H)
    x, w = x.requires_grad_("x" in trained), w.requires_grad_("w" in trained)
    assert counted(ew.linear, x=x, w=w[0]) == counted(torch.nn.functional.linear, input=x, weight=w[0])
    grouped = {"x": x.flatten(0, 1), "w": w, "counts": torch.tensor(COUNTS, device=device)}
    assert counted(ew.grouped_linear, **grouped) == counted(reference.grouped_linear, **grouped)


@pytest.mark.parametrize("shape", [(T, H), (E, 3, H)])
def test_grouped_experts(device, shape):
    weights = {name: layer(device)[name] for name in ("gate_up", "down")}
    rows, counts, want = Data(device).normal(*shape), torch.tensor(COUNTS, device=device), sum(COUNTS) * PER_ROW
    assert counted(ew.grouped_experts, rows=rows, counts=counts, **weights) == (want, 0)
    assert counted(ew.grouped_experts, rows=rows, counts=counts, **weights, out=torch.empty_like(rows)) == (want, 0)
    assert counted(ew.grouped_experts, rows=rows.requires_grad_(), counts=counts, **weights) == (want, want)


@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_quantised_weights_count_as_their_values(device, format):
    plain = layer(device, ["x"])
    quantised = plain | {name: ew.quantize(plain[name], format) for name in ("gate_up", "down")}
    assert counted(ew.experts, **quantised) == counted(ew.experts, **plain) == (9 * PER_ROW, 9 * PER_ROW)
    assert counted(ew.linear, x=plain["x"], w=ew.quantize(plain["gate_up"][0], format)) == (4 * T * H * I,) * 2


def test_the_options_of_inference(device):
    with torch.inference_mode():
        plain, expert_map = layer(device), torch.tensor([3, -1, 0, 1], device=device)
        assert counted(ew.experts, **plain, out=torch.empty_like(plain["x"])) == (9 * PER_ROW, 0)
        assert counted(ew.experts, **plain, expert_map=expert_map) == (6 * PER_ROW, 0)


@pytest.mark.cpu
def test_on_the_meta_device_every_slot_counts():
    with torch.device("meta"):
        moe, x = ew.MoE(H, I, E, 2), torch.empty(T, H, requires_grad=True)
    want = T * (2 * H * E + 2 * PER_ROW)
    assert counted(moe, x=x) == (want, 2 * want)
