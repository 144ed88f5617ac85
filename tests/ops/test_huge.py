"""Offsets beyond 2^31 elements. Only the parts that are checked are filled, so a CPU touches little of the memory."""

import pytest
import torch

import expertway as ew
from support import reference
from support.problems import BF16, Data, check_layer
from support.reference import assert_gemm, assert_matches

# One worker runs them all, so that only one is in memory at a time.
pytestmark = [pytest.mark.huge, pytest.mark.xdist_group("huge")]


def sample(count, device):
    return torch.cat([torch.arange(0, count, count // 40), torch.arange(count - 20, count)]).to(device)


@pytest.mark.parametrize("wide", ["hidden", "intermediate"])
def test_many_rows(device, wide):
    narrow = 64 if device == "cuda" else 8
    H, I = (7168, narrow) if wide == "hidden" else (narrow, 7168)
    layer = Data(device).layer(37450, H, I, 9, 8)
    layer["ids"][-20:] = 8  # The last rows of the last expert lie furthest into the scratch memory.
    got, rows = ew.experts(**layer), sample(37450, device)
    assert got.isfinite().all()
    sampled = {name: layer[name][rows] for name in ("x", "ids", "topk_weights")}
    assert_matches(got[rows], reference.experts(**layer | sampled))


@pytest.mark.parametrize("transposed", [False, True])
def test_many_weights(device, transposed):
    data, used = Data(device), [0, 128, 256]
    gate_up = torch.empty(257, 2048, 4096, dtype=BF16, device=device)
    gate_up = gate_up.view(257, 4096, 2048).mT if transposed else gate_up
    for e in used:
        gate_up[e] = data.weights(2048, 4096)
    # The same memory serves as `down`, whose last expert then lies beyond 2^31 as well.
    down = gate_up.mT[:, :, :1024]
    for T in (2, 200) if device == "cuda" else (2,):
        ids = torch.tensor(used, device=device).expand(T, 3)
        check_layer(data.tokens(ids, 4096) | {"gate_up": gate_up, "down": down})

    x, counts = data.normal(5, 4096), torch.zeros(257, dtype=torch.int64, device=device)
    counts[256] = 5
    assert_gemm(ew.grouped_linear(x, gate_up, counts), reference.linear, x, gate_up[256])


def test_far_apart_rows(device):
    data = Data(device)
    whole = torch.empty(2, 300, 2**23 - 2**20, dtype=BF16, device=device)
    layer = data.layer(T=300)
    x, out = whole[0, :, :136].copy_(layer["x"]), whole[1, :, :136]
    assert 299 * x.stride(0) > 2**31
    assert_matches(ew.experts(**layer | {"x": x}, out=out), reference.experts(**layer))
    w = data.weights(136, 136)
    assert_gemm(ew.linear(x, w, out=out), reference.linear, x, w)
