"""Batches with up to about a hundred rows for each expert, which Hopper gives to its few-rows GEMM."""

import pytest
import torch

import expertway as ew
from support import quantized, reference
from support.formats import every_format, layer_in
from support.low_bit import Kind, random_parts
from support.problems import BF16, Data, memcheck
from support.reference import assert_same_bits

# Every width of tile, at its first and last row, and experts that need two and three tiles.
COUNTS = [1, 8, 9, 16, 17, 32, 33, 48, 49, 64, 65, 80, 81, 96, 97, 200, *[0] * 4]


def among_many(layer, copies):
    """The layer's result when its batch is repeated, which gives it to the kernel for many rows."""
    repeated = {name: layer[name].repeat(copies, 1) for name in ("x", "ids", "topk_weights")}
    return ew.experts(**layer | repeated)[: len(layer["x"])]


@pytest.mark.memcheck
@every_format
def test_every_width_of_tile(device, format):
    layer, decoded = layer_in(format, Data(device), counts=COUNTS, H=400, I=144, k=1, biases=True)
    got = ew.experts(**layer, batch_invariant=True)
    quantized.assert_matches(got, quantized.experts(**decoded))
    assert_same_bits(got, among_many(layer | {"batch_invariant": True}, 3))


@pytest.mark.cuda
@every_format
def test_enough_tiles_for_wide_ones_and_for_claims_of_several(format):
    layer, _ = layer_in(format, Data("cuda"), T=180, H=528, I=144, E=180, k=8)
    assert_same_bits(ew.experts(**layer), among_many(layer, 13))


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [memcheck(12), memcheck(40)])
@pytest.mark.parametrize("group_size", [32, 128])
def test_symmetric_int4_scales_of_every_size(group_size, rows):
    """Scales below 2^-5 are decoded in fewer steps. A row with one input gives back each weight."""
    data = Data("cuda")
    parts = random_parts(data.generator, Kind("int4", group_size, "symmetric", BF16), 24 * 64, 256)
    powers = torch.tensor([-133, -127, -126, -60, -9, -7, -6, -6, -5, -4, 3, 100]).repeat_interleave(128)[:, None]
    factors = torch.randint(128, 256, parts.scales.shape, generator=data.generator) / 128
    signs = torch.randint(2, parts.scales.shape, generator=data.generator) * 2 - 1
    parts.scales.copy_(signs * factors.double() * 2.0 ** powers.double())
    w, x = parts.weight("cuda"), 256 * torch.eye(256, dtype=BF16, device="cuda")
    got = torch.cat([ew.linear(own, w, out=own.new_empty(len(own), w.shape[0]).float()) for own in x.split(rows)])
    assert torch.equal(got, 256 * w.dequantize(BF16).T.float())


def test_the_last_inputs_of_a_very_long_group_get_its_scale(device):
    K = 1_485_120
    w = ew.quantize(torch.ones(8, K, dtype=BF16, device=device), "int8")
    x = torch.zeros(12, K, dtype=BF16, device=device)
    x[:, -1] = 1
    assert_same_bits(ew.linear(x, w), w.dequantize(BF16)[:, -1].expand(12, 8))


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["plain", "fp8", "mxfp4"])
@pytest.mark.parametrize(("T", "E"), [(40, 48), (900, 96), (4096, 24)], ids=["few", "some", "many"])
def test_the_down_gemm_waits_for_the_rows_that_it_reads(format, T, E):
    """It starts while gate/up is still running. All calls share their scratch, so a row read too soon is another's."""
    data = Data("cuda")
    layer = data.layer(T, 4096, 384, E, 4)
    if format != "plain":
        layer |= {name: ew.quantize(layer[name], format) for name in ("gate_up", "down")}
    layers = [layer, layer | {"x": data.normal(T, 4096), "ids": layer["ids"].flip(0)}]
    want = [ew.experts(**own) for own in layers]
    some = slice(0, T, T // 8)
    decoded = layer | {name: layer[name][some] for name in ("x", "ids", "topk_weights")}
    if format == "fp8":
        quantized.assert_matches(want[0][some], quantized.experts(**decoded))
    else:
        decoded |= {name: layer[name].dequantize(BF16) for name in ("gate_up", "down") if format != "plain"}
        reference.assert_matches(want[0][some], reference.experts(**decoded))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = [ew.experts(**own) for own in layers * 2]
    for _ in range(20):
        graph.replay()
        assert_same_bits(torch.stack(got), torch.stack(want * 2))
