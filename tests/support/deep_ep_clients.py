"""Trains with Megatron-Core and torchtitan, as released. EXPERTWAY_CLIENTS may name their folder.

The data are small multiples of 1/2, for which no step rounds, so results and gradients must be equal.
"""

import functools
import importlib
import os
import subprocess
import sys
import typing
import warnings
import weakref
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import typing_extensions

from expertway import deep_ep
from support.problems import BF16, F32

ROOT = Path(__file__).parents[2]
LOCAL, TOP_K, MOST = 3, 3, 24
# The folder of Megatron-Core 0.21, within that of the other clients.
NEWER_MEGATRON = "megatron-core-0.21.0"
MEGATRON_MODES = [{}, {"async_finish": True}, {"async_finish": True, "allocate_on_comm_stream": True}]


@functools.cache
def fetch():
    """The folder that has the clients."""
    if sys.version_info < (3, 11) or torch.__version__ < "2.10":
        pytest.skip("torchtitan needs Python 3.11 and PyTorch 2.10")
    if folder := os.environ.get("EXPERTWAY_CLIENTS"):
        return str(Path(folder).resolve())
    environment = os.environ | {"PYTHON": sys.executable}
    return subprocess.check_output([ROOT / "scripts/fetch-clients"], env=environment, text=True).strip()


def load(rank, clients, module):
    os.environ["EXPERTWAY_DEEP_EP_TIMEOUT"] = "10" if rank.device == "cuda" else "60"
    sys.path[:0] = [clients, str(ROOT / "packages/expertway-deep-ep")]
    importlib.import_module("expertway_deep_ep").install()
    typing.override = typing_extensions.override
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        client = importlib.import_module(module)
    assert Path(client.__file__).is_relative_to(clients)
    # Loading cuBLAS can take longer than ranks wait for each other.
    square = torch.ones(8, 8, device=rank.device, requires_grad=True)
    (square @ square).sum().backward()
    dist.barrier()
    return client


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received):
        ctx.sizes = sent, received
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, *ctx.sizes[::-1]), None, None


class Layer:
    """One rank's tokens and linear experts, and in `want` what the all-to-all makes of them in float64."""

    def __init__(self, rank, seed, tokens, hidden=64):
        generator, count = torch.Generator().manual_seed(100 * seed + rank.number), tokens[rank.number]

        def integers(low, high, *shape):
            return torch.randint(low, high + 1, shape, generator=generator)

        def signed_permutation():
            return torch.eye(hidden)[torch.randperm(hidden, generator=generator)] * (2 * integers(0, 1, hidden) - 1)

        self.experts = LOCAL * rank.count
        ids = torch.rand(count, self.experts, generator=generator).topk(TOP_K).indices
        ids[integers(0, 5, count, TOP_K) == 0] = -1
        ids[2::9] = -1
        x, scores = integers(-1, 1, count, hidden), integers(1, 4, count, TOP_K) / 2 * (ids >= 0)
        weights = torch.stack([signed_permutation() + signed_permutation() for _ in range(LOCAL)])
        gradient = integers(-1, 1, count, hidden)

        self.want = self.by_all_to_all(ids, gradient, *(t.double().requires_grad_() for t in (x, scores, weights)))
        if min(tokens[: rank.count]) > 4:
            assert all(tensor.any() for tensor in self.want.values())
        self.ids, self.gradient = ids.to(rank.device), gradient.to(rank.device, BF16)
        self.x = x.to(rank.device, BF16).requires_grad_()
        self.scores, self.weights = (t.to(rank.device, F32).requires_grad_() for t in (scores, weights))

    def by_all_to_all(self, ids, gradient, x, scores, weights):
        sent = torch.bincount(ids[ids >= 0], minlength=self.experts).view(-1, LOCAL)
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent)
        sizes = sent.sum(dim=1).tolist(), received.sum(dim=1).tolist()
        token, slot = torch.cat([(ids == e).nonzero() for e in range(self.experts)]).T
        rows = AllToAll.apply(x[token], *sizes)
        expert = (torch.arange(self.experts) % LOCAL).repeat_interleave(received.flatten())
        back = AllToAll.apply(through(rows, weights[expert]), *sizes[::-1])
        y = torch.zeros_like(x).index_add(0, token, back * scores[token, slot, None])
        y.backward(gradient.double())
        gradients = {"x's gradient": x.grad, "scores' gradient": scores.grad, "experts' gradient": weights.grad}
        return {"output": y.detach(), "tokens per expert": received.sum(dim=0)} | gradients

    def check(self, case, y, counts):
        got = {"output": y, "tokens per expert": counts}
        if y.requires_grad:
            got |= {"x's gradient": self.x.grad, "scores' gradient": self.scores.grad}
            got |= {"experts' gradient": self.weights.grad}
        for name, tensor in got.items():
            assert tensor is not None, f"{case}: {name} is missing"
            torch.testing.assert_close(
                tensor.detach().cpu().double(),
                self.want[name].double(),
                rtol=0,
                atol=0,
                msg=lambda text, name=name: f"{case}: {name}: {text}",
            )


def through(rows, matrices):
    return (rows[:, :, None] * matrices).sum(dim=1)


def batch_sizes(rank):
    return [MOST, 17, 5, 9, MOST, 11, 20, 7], [0, MOST, 1, 0, 3, 8, 0, 2], [1] + [0] * (rank.count - 1)


def train(case, layers, forward):
    """All forward passes come first, so that several handles are alive."""
    results = [forward(layer) for layer in layers]
    torch.autograd.backward([y for y, _ in results], [layer.gradient for layer in layers])
    for number, (layer, result) in enumerate(zip(layers, results, strict=True)):
        layer.check(f"{case}, layer {number}", *result)


def late(x):
    """On a GPU, the rows are not there yet when the dispatch is enqueued."""
    if x.is_cuda:
        torch.cuda._sleep(20_000_000)
    return x * 1


def weighted_sums(layer, rows, ids, scores):
    row, slot = (ids >= 0).nonzero().T
    outputs = through(rows[row].float(), layer.weights[ids[row, slot]]) * scores[row, slot, None]
    return torch.zeros_like(rows, dtype=F32).index_add(0, row, outputs).to(BF16)


def megatron(rank, clients):
    client = load(rank, clients, "megatron.core.transformer.moe.fused_a2a")
    assert client.HAVE_DEEP_EP
    assert not client.HAVE_HYBRIDEP
    assert client.Buffer is deep_ep.Buffer

    def forward(layer, group=dist.group.WORLD, **flags):
        rows, ids, scores, counts, handle = client.fused_dispatch(
            late(layer.x), layer.ids, layer.scores, layer.experts, group, **flags
        )
        return client.fused_combine(weighted_sums(layer, rows, ids, scores), group, handle, **flags)[0], counts

    for step, flags in enumerate(MEGATRON_MODES):
        layers = [Layer(rank, 10 * step + n, tokens) for n, tokens in enumerate(batch_sizes(rank))]
        train(f"flags {flags}", layers, lambda layer, flags=flags: forward(layer, **flags))

    # Another group replaces the buffer, so the first layer's handle meets a new one in the backward pass.
    client.set_deepep_num_sms(8)
    layers = [Layer(rank, 50 + n, batch_sizes(rank)[0], hidden) for n, hidden in enumerate((64, 128))]
    groups, first = iter([dist.group.WORLD, dist.new_group()]), weakref.ref(client._buffer)
    train("replaced buffers", layers, lambda layer: forward(layer, next(groups), async_finish=True))
    assert client._buffer is not first()
    finish(client)


def megatron_v2(rank, clients):
    client = load(rank, clients, "megatron.core.transformer.moe.fused_a2a")
    assert client.HAVE_DEEP_EP_V2 and client.ElasticBuffer is deep_ep.ElasticBuffer

    def zeros(size, device):
        """The client first reduces a tensor on "cuda", to start NCCL."""
        return torch.zeros(size, device=rank.device)

    def forward(layer, most=MOST, **flags):
        with mock.patch.object(client, "torch", SimpleNamespace(distributed=dist, zeros=zeros)):
            buffer = client.get_elastic_buffer(dist.group.WORLD, most, layer.x.shape[1], TOP_K)
        rows, ids, scores, counts, handle = client.deepepv2_dispatch(
            buffer, late(layer.x), layer.ids, layer.scores, layer.experts, most, **flags
        )
        return client.deepepv2_combine(buffer, weighted_sums(layer, rows, ids, scores), handle, **flags)[0], counts

    for step, flags in enumerate(MEGATRON_MODES):
        layers = [Layer(rank, 10 * step + n, tokens) for n, tokens in enumerate(batch_sizes(rank))]
        train(f"flags {flags}", layers, lambda layer, flags=flags: forward(layer, **flags))

    # A larger batch replaces the buffer, while the first layer keeps the old one for its backward pass.
    layers, bounds = [Layer(rank, 50 + n, batch_sizes(rank)[0]) for n in range(2)], iter([MOST, 2 * MOST])
    train("replaced buffers", layers, lambda layer: forward(layer, next(bounds), num_sms=8))
    assert client._elastic_buffer.num_max_tokens_per_rank == 2 * MOST
    client._elastic_buffer.runtime.check()
    dist.barrier()


def torchtitan(rank, clients):
    client = load(rank, clients, "torchtitan.distributed.deepep.deepep")
    assert client.ElasticBuffer is deep_ep.ElasticBuffer
    if rank.device == "cpu":
        library = torch.library.Library("deepep", "IMPL")
        library.impl("dispatch", client._dispatch_op_impl, "CPU")
        library.impl("combine", client._combine_op_impl, "CPU")

    def forward(layer, **options):
        sizes = {"hidden": layer.x.shape[1], "num_max_tokens_per_rank": MOST, "num_topk": TOP_K}
        client.get_buffer(dist.group.WORLD, **sizes, **options)
        rows, counts, state = client.dispatch_tokens(
            layer.x,
            # A score of zero is how this client marks an unused slot.
            layer.ids.clamp(min=0),
            layer.scores,
            LOCAL,
            layer.experts,
            num_tokens_per_rank=MOST,
            remat_region_name="dispatch",
            recompute=False,
            cuda_graph_compatible=True,
        )
        assert state.cuda_graph_compatible != torch.is_grad_enabled()
        expert = (torch.arange(len(rows), device=rows.device)[:, None] >= counts.cumsum(0)[:-1]).sum(dim=1)
        outputs = through(rows.float(), layer.weights[expert]).to(BF16)
        y = client.combine_tokens(outputs, state, remat_region_name="combine", recompute=False)
        client.sync_combine()
        return y, counts

    train("training", [Layer(rank, n, tokens) for n, tokens in enumerate(batch_sizes(rank))], forward)

    # Asking for determinism replaces the buffer, which is never destroyed, while the first layer's handle is alive.
    warnings.simplefilter("ignore", RuntimeWarning)
    layers = [Layer(rank, 10 + n, batch_sizes(rank)[0], hidden) for n, hidden in enumerate((64, 128))]
    assert not client._buffer.deterministic
    train("replaced buffers", layers, lambda layer: forward(layer, deterministic=layer is layers[1]))
    assert client._buffer.deterministic

    for mode in (torch.no_grad, torch.inference_mode):
        for n, tokens in enumerate(batch_sizes(rank)):
            layer = Layer(rank, 20 + n, tokens)
            with mode():
                result = forward(layer)
            layer.check(f"{mode.__name__}, tokens {tokens}", *result)

    if rank.device == "cuda":
        layer, graph = Layer(rank, 30, batch_sizes(rank)[0]), torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.cuda.graph(graph):
            y, counts = forward(layer)
            # Read inside the graph, so that a missing wait would show.
            y = y.clone()
        for seed in (31, 32, 33):
            fresh = Layer(rank, seed, batch_sizes(rank)[0])
            for name in ("x", "ids", "scores", "weights"):
                getattr(layer, name).detach().copy_(getattr(fresh, name).detach())
            graph.replay()
            fresh.check(f"replay with seed {seed}", y, counts)
    finish(client)


def finish(client):
    client._buffer.runtime.check()
    dist.barrier()
