"""CUDA graphs and streams."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

import expertway as ew
from support import reference
from support.problems import Data, check_layer
from support.reference import assert_gemm, assert_matches, assert_same_bits


def capture(function):
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


@pytest.mark.cuda
def test_graphs_replay_with_new_routing():
    data = Data("cuda")
    weights = {name: data.layer(H=264, I=136, E=16)[name] for name in ("gate_up", "down")}
    captured = []
    for T in (1, 8, 3000):
        x, logits = data.normal(T, 264), data.normal(T, 16)
        graph, y = capture(lambda x=x, logits=logits: ew.experts(x, *ew.route(logits, 4), **weights))
        captured.append((graph, x, logits, y))
    for _ in range(2):
        check_layer(data.tokens(data.ids(4096, 16, 4), 264) | weights)
        for graph, x, logits, y in captured:
            x.copy_(data.normal(*x.shape))
            logits.copy_(data.normal(*logits.shape))
            graph.replay()
            assert_matches(y, reference.experts(x, *ew.route(logits, 4), **weights))


@pytest.mark.cuda
def test_a_graph_reads_new_counts():
    data = Data("cuda")
    x, w, counts = data.normal(300, 72), data.weights(3, 136, 72), torch.tensor([100, 100, 100], device="cuda")
    graph, y = capture(lambda: ew.grouped_linear(x, w, counts))
    for values in ([0, 300, 0], [7, 0, 200], [0, 0, 0]):
        counts.copy_(torch.tensor(values))
        graph.replay()
        assert_gemm(y, reference.grouped_linear, x, w, counts)


@pytest.mark.cuda
@pytest.mark.parametrize("T", [2, 600])
def test_work_is_ordered_on_the_current_stream(T):
    data = Data("cuda")
    layer, router = data.layer(T), data.weights(6, 136)

    def forward(x):
        return ew.experts(x, *ew.route(ew.linear(x, router), 2), layer["gate_up"], layer["down"])

    want, late = forward(layer["x"]), torch.zeros_like(layer["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        forward(late)  # Allocating may wait for the device, so this stream's memory is claimed beforehand.
        torch.cuda._sleep(50_000_000)
        got = forward(late.copy_(layer["x"]))
    torch.cuda.synchronize()
    assert_same_bits(got, want)


@pytest.mark.parametrize("T", [2, 600])
def test_a_chain_of_layers_needs_no_waits_between_them(device, T):
    """Each call reads what the one before is still writing, and reuses its scratch memory."""
    layer = Data(device).layer(T, activation=ew.Activation("swiglu", limit=2.0), biases=True)
    buffers = [layer.pop("x"), *(torch.zeros(T, 136, dtype=torch.bfloat16, device=device) for _ in range(8))]
    for x, y in pairwise(buffers):
        ew.experts(x, **layer, out=y)
    for x, y in pairwise(buffers):
        assert_matches(y, reference.experts(x, **layer))


def test_threads_call_at_once(device):
    layers = [Data(device, seed=T).layer(T) for T in (1, 9, 100, 600)]
    wanted = [check_layer(layer) for layer in layers]

    def run(layer):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            return [ew.experts(**layer) for _ in range(10)][-1].cpu()

    with ThreadPoolExecutor(len(layers)) as pool:
        for got, want in zip(pool.map(run, layers), wanted, strict=True):
            assert_same_bits(got, want.cpu())
