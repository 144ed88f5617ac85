"""Batches with a few rows for each expert, which a GPU gives to the small-M GEMM."""

import math

import pytest
import torch

import expertway as ew
from support import quantized, reference
from support.low_bit import ACT_ORDER, FP6, INT4, MXFP4, Kind, random_layer
from support.problems import F32, HALVES, Data, differentiate, memcheck
from support.reference import assert_same_bits

FORMATS = ["plain", "fp8", INT4, Kind("int4", 32, "integer", F32), ACT_ORDER, FP6, MXFP4]
# Up to 32 slots need no sort. In the last of each kind, an expert has more rows than a tile holds.
COUNTS = [[1], [0, 3, 0, 8], [17, 0, 9, 1, 0, 0, 5, 0], [4] * 8 + [1, 0], [0] * 20 + [33, 1, 8, 9, 16]]


def make(data, format, **sizes):
    """A layer, and what holds its result to float64."""
    if isinstance(format, Kind):
        layer, values = random_layer(data, format, **sizes)
        return layer, lambda got: reference.assert_matches(got, reference.experts(**values))
    layer = data.layer(**sizes)
    if format == "plain":
        return layer, lambda got: reference.assert_matches(got, reference.experts(**layer))
    layer |= {name: quantized.random_weight(data, *layer[name].shape, block_rows=16) for name in ("gate_up", "down")}
    return layer, lambda got: quantized.assert_matches(got, quantized.experts(**layer))


def check(data, format, **sizes):
    layer, assert_matches = make(data, format, **sizes)
    assert_matches(ew.experts(**layer))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("format", [memcheck(format) for format in FORMATS], ids=str)
def test_rows_per_expert(device, format, dtype):
    for counts in COUNTS:
        check(Data(device, dtype), format, counts=counts, H=208, I=48, k=1 + len(counts) % 3, biases=True)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_inputs_that_warps_share_unevenly(device, format):
    for H, I in [(16, 400), (656, 16), (1168, 912)]:
        check(Data(device), format, T=2, H=H, I=I, E=3)


@pytest.mark.cuda
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_tiles_enough_for_two_warps_each_and_for_one(format):
    for E in (48, 96):
        check(Data("cuda"), format, T=E // 2, H=528, I=272, E=E, k=4)


@pytest.mark.parametrize("T", [6, 18])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_stale_memory_and_a_nan_token_change_nothing_else(device, memory, format, T):
    layer, _ = make(Data(device), format, T=T, H=208, I=48, E=9)
    want = ew.experts(**layer)
    memory.byte = 0
    layer["x"][5, 130] = math.nan
    got, others = ew.experts(**layer), torch.arange(T, device=device) != 5
    assert got[5].isnan().all() and want.isfinite().all()
    assert_same_bits(got[others], want[others])


@pytest.mark.parametrize("format", ["plain", "fp8", MXFP4], ids=str)
@pytest.mark.parametrize(
    ("activation", "interleaved"),
    [
        ("geglu", False),
        ("swiglu_oai", True),
        ("relu2", False),
        ("situ", False),
        ("sreglu", True),
        ("silu", False),
        ("gelu", False),
    ],
)
def test_activations(device, format, activation, interleaved):
    check(Data(device), format, T=3, H=144, I=80, activation=activation, interleaved=interleaved, biases=True)


@pytest.mark.parametrize("T", [4, 5])
def test_unused_and_repeated_slots(device, T):
    layer, assert_matches = make(Data(device), "plain", T=T, E=12, k=8)
    layer["ids"][:, :3] = 7
    layer["ids"][0, 3:7] = torch.tensor([-1, 12, 1 - 2**32, -(2**40)])
    layer["ids"][1] = -1
    layer["topk_weights"][1] = math.nan
    assert_matches(ew.experts(**layer))


@pytest.mark.slow
@pytest.mark.parametrize("T", [3, 20])
@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_training_gives_the_bits_of_inference(device, format, T):
    data = Data(device)
    layer, _ = make(data, format, T=T, H=1040, I=528, E=12, biases=True)
    y, _ = differentiate(ew.experts, layer, data.normal(T, 1040), ["topk_weights"])
    assert_same_bits(y, ew.experts(**layer))


@pytest.mark.parametrize("name", ["gate_up", "down"])
def test_one_transposed_weight(device, name):
    data = Data(device)
    layer, assert_matches = make(data, "plain", counts=[0] * 12 + [35, 9, 1], H=520, I=392)
    layer[name] = layer[name].mT.contiguous().mT
    y, _ = differentiate(ew.experts, layer, data.normal(*layer["x"].shape), ["topk_weights"])
    assert_matches(y)
    assert_same_bits(y, ew.experts(**layer))


@pytest.mark.cuda
@pytest.mark.parametrize("T", [2, 20, 300])
def test_a_layer_that_starts_early_sees_what_came_just_before(T):
    """Each call's routing and weights are written by the kernels before it, and all calls share their scratch."""
    data = Data("cuda")
    layers = [data.layer(T, 520, 328, 24, 4) for _ in range(3)]
    want = [ew.experts(**layer) for layer in layers]
    held, got = {name: value.clone() for name, value in layers[0].items()}, []
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in layers * 4:
            for name, value in layer.items():
                torch.add(value, 0, out=held[name])
            got += [ew.experts(**held), ew.experts(**layers[0])]
    for _ in range(20):
        graph.replay()
        assert_same_bits(torch.stack(got), torch.stack([y for own in want * 4 for y in (own, want[0])]))


@pytest.mark.cuda
@pytest.mark.parametrize("T", [1, 8, 20])
def test_layers_that_overlap_their_routers_follow_new_routing(T):
    """No kernel of this chain waits to start, and all routings share their memory."""
    data = Data("cuda")
    layer, logits = data.layer(T, 520, 328, 24, 4), [data.normal(T, 24) for _ in range(12)]

    def run(own):
        return ew.experts(layer["x"], *ew.route(own, 4), layer["gate_up"], layer["down"])

    want = torch.stack([run(own).cpu() for own in logits])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = [run(own) for own in logits]
    for _ in range(20):
        graph.replay()
        assert_same_bits(torch.stack(got).cpu(), want)


@pytest.mark.cuda
@pytest.mark.parametrize("format", ["fp8", "int4"])
def test_a_gemm_sees_weights_that_were_decoded_just_before(format):
    data = Data("cuda")
    x, weights = data.normal(2, 1024), [ew.quantize(data.weights(512, 1024), format) for _ in range(8)]
    want = torch.stack([ew.linear(x, w.dequantize(x.dtype).clone()).cpu() for w in weights])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = [ew.linear(x, w.dequantize(x.dtype)) for w in weights]
    for _ in range(20):
        graph.replay()
        assert_same_bits(torch.stack(got).cpu(), want)


@pytest.mark.parametrize("T", [1, 300])
def test_an_infinite_gate_gives_infinite_results(device, T):
    layer, _ = make(Data(device), "plain", T=T, E=2, biases=True)
    layer["gate_up_bias"][:, 0], layer["gate_up_bias"][:, 72], layer["down"][:, :, 0] = math.inf, 100, 1
    assert ew.experts(**layer).isposinf().all()
