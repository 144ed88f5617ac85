"""An id above E is an error on the CPU. A GPU cannot report it without a wait, and makes that token NaN."""

import pytest
import torch

import expertway as ew
from support import reference
from support.problems import Data, memcheck
from support.reference import assert_same_bits

E, K = 6, 2
WEIGHTS = {"bf16": lambda w: w, "fp8": lambda w: ew.quantize(w, "fp8"), "int4": lambda w: ew.quantize(w, "int4")}


def assert_caught(call, layer, large, dtype):
    token = len(layer["ids"]) // 2
    skipping, ids = layer["ids"].to(dtype).clone(), layer["ids"].to(dtype).clone()
    skipping[token, 1], ids[token, 1] = E, large
    if not ids.is_cuda:
        with pytest.raises(ValueError, match=f"`ids` has {large} for token {token}, but .* number of experts, {E}"):
            call(**layer | {"ids": ids})
        return
    got, want, others = call(**layer | {"ids": ids}), call(**layer | {"ids": skipping}), torch.arange(len(ids)) != token
    assert got[token].isnan().all() and want.isfinite().all()
    assert_same_bits(got[others].detach(), want[others].detach())


# A GPU sorts the first inside its GEMM, the next two with one block, and the last with several.
@pytest.mark.parametrize("tokens", [memcheck(2), 20, memcheck(300), 2100])
@pytest.mark.parametrize("format", WEIGHTS)
@pytest.mark.parametrize("trains", [False, True])
def test_an_id_above_e_is_never_skipped(device, tokens, format, trains):
    layer = Data(device).layer(tokens, 128, 64, E, K, biases=True)
    layer |= {name: WEIGHTS[format](layer[name]) for name in ("gate_up", "down")}
    layer["x"].requires_grad_(trains)
    for large, dtype in ((E + 1, torch.int64), (2**32 + 1, torch.int64), (2**31 - 1, torch.int32)):
        assert_caught(ew.experts, layer, large, dtype)


@pytest.mark.cuda
@pytest.mark.memcheck
@pytest.mark.parametrize("recipe", [None, "block", "current"])
def test_the_backward_pass_of_such_a_token_is_nan_too(recipe):
    layer = Data("cuda").layer(40, 128, 64, E, K, biases=True, recipe=recipe and ew.Recipe(recipe))
    layer["ids"][7, 0] = E + 1
    leaves = {name: layer[name].requires_grad_() for name in reference.floats(layer)}
    ew.experts(**layer).backward(torch.ones_like(layer["x"]))
    assert leaves["x"].grad.isnan().all(dim=1).tolist() == [token == 7 for token in range(40)]


@pytest.mark.parametrize("tokens", [memcheck(0), memcheck(3), 300])
@pytest.mark.parametrize("format", WEIGHTS)
def test_a_rank_without_experts_gives_zeros(device, tokens, format):
    layer = Data(device).layer(tokens, 128, 64, E, K, biases=True)
    layer |= {name: WEIGHTS[format](layer[name][:0]) for name in ("gate_up", "down")}
    layer |= {name: layer[name][:0] for name in ("gate_up_bias", "down_bias")} | {"ids": -(layer["ids"] % 2)}
    assert torch.equal(ew.experts(**layer), torch.zeros_like(layer["x"]))
    layer["x"].requires_grad_()
    ew.experts(**layer).sum().backward()
    assert torch.equal(layer["x"].grad, torch.zeros_like(layer["x"]))
