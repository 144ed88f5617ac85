"""The scratch of exchanges between nodes is free for the next layer, in a CUDA graph too."""

import os
import weakref
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

from expertway import deep_ep
from expertway.deep_ep._stream_scope import StreamScope
from support import deep_ep_reference as reference
from support.deep_ep_elastic_reference import Elastic, Mode, v2_buffer
from support.deep_ep_low_latency import MODES, finish
from support.deep_ep_reference import MIB, LowLatency, named, same
from support.problems import BF16
from support.ranks import PAIRS, each_check

LAYERS, HIDDEN, MOST, TOKENS, TOP_K = 58, 7168, 256, 8, 4


def vllm_layer(buffer, case, rows, is_async=True):
    """With vLLM's defaults for V2. Its experts write to a workspace, `rows`."""
    handle = case.dispatch(buffer, Mode(do_expand=False, do_cpu_sync=False))[3]
    y, _, event = buffer.combine(rows, handle, async_with_compute_stream=is_async, allocate_on_comm_stream=is_async)
    with event:
        return y, handle, event


def async_layer(buffer, case, rows):
    """As torchtitan's inference, which leaves `allocate_on_comm_stream` off."""
    received, *_, handle, event = case.dispatch(buffer, Mode(do_cpu_sync=False), async_with_compute_stream=True)
    event.current_stream_wait()
    y, _, event = buffer.combine(rows, handle, async_with_compute_stream=True)
    with event:
        return y, handle, event, (received,)


def low_latency_layer(buffer, case, rows, **mode):
    arrived = finish(case.dispatch(buffer, **mode), **mode)
    return *finish(buffer.low_latency_combine(rows, case.ids, case.weights, arrived[2], **mode), **mode), arrived


def each_layer(rank, hidden, most):
    """A name, and a function that runs a layer and returns its result, and whatever a caller could keep."""
    sizes = [TOKENS] * rank.count, hidden, TOP_K
    buffer = v2_buffer(rank, num_bytes=64 * MIB, allow_hybrid_mode=False, allow_multiple_reduction=False)
    case, rows = Elastic(rank, *sizes, most=most), torch.randn(rank.count * most, hidden).to(rank.device, BF16)
    yield "vLLM", partial(vllm_layer, buffer, case, rows)
    yield "vLLM without async", partial(vllm_layer, buffer, case, rows, False)
    yield "async", partial(async_layer, buffer, case, rows)
    with mock.patch.dict(os.environ, EP_AVOID_RECORD_STREAM="1"):
        yield "vLLM with EP_AVOID_RECORD_STREAM", partial(vllm_layer, buffer, case, rows)
    buffer.runtime.check()
    buffer.destroy()
    case = LowLatency(rank, *sizes, most=most)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(most, hidden, rank.count, TOP_K // 2)
    buffer, rows = reference.v1_buffer(rank, 0, size, True), case.outputs()
    for mode in MODES:
        yield f"low-latency with {mode}", partial(low_latency_layer, buffer, case, rows, **mode)
    buffer.runtime.check()
    buffer.destroy()


@contextmanager
def watched_scratch():
    """A weak reference to each piece of scratch, none of which may get `record_stream`."""
    pieces, allocate, record_stream = [], StreamScope.allocate, torch.Tensor.record_stream

    def watch(scope, size, for_route):
        memory = allocate(scope, size, for_route)
        if not for_route:
            pieces.append(weakref.ref(memory))
        return memory

    def record(tensor, stream):
        assert not any(piece() is tensor for piece in pieces), "scratch has got `record_stream`"
        record_stream(tensor, stream)

    with mock.patch.object(StreamScope, "allocate", watch), mock.patch.object(torch.Tensor, "record_stream", record):
        yield pieces


def nothing_that_a_caller_keeps_holds_scratch(rank):
    for name, layer in each_layer(rank, 72, 16):
        with named(name), watched_scratch() as pieces:
            kept = layer()
            assert pieces and all(piece() is None for piece in pieces)
            del kept


def pool_bytes(layer, count):
    """Of a graph of that many layers, whose replay must give the eager result."""
    want, graph = layer()[0].clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(count - 1):
            layer()
        y = layer()[0]
    graph.replay()
    same(y, want)
    segments = torch.cuda.memory_snapshot()
    return sum(each["total_size"] for each in segments if tuple(each["segment_pool_id"]) == tuple(graph.pool()))


def check_pools(layer, is_async=False):
    """Results and routes may get `record_stream`, as in DeepEP. Those of all layers take less than one's scratch, apart
    from the rows that an asynchronous dispatch has received."""
    received = layer()[-1][0].untyped_storage().nbytes() * (LAYERS - 2) if is_async else 0
    # A dispatch has a send buffer and a receive buffer for each node, and a combine at least as much.
    scratch, few, many = 8 * MOST * HIDDEN * 2, pool_bytes(layer, 2), pool_bytes(layer, LAYERS)
    assert few > scratch / 2 and many - few - received < scratch, (
        f"2 layers take {few >> 20} MiB, and {LAYERS} {many >> 20}"
    )


def a_model_holds_the_scratch_of_two_layers(rank):
    for name, layer in each_layer(rank, HIDDEN, MOST):
        with named(name):
            check_pools(layer, is_async=name == "async" or "async_finish" in name)


def so_does_a_group_that_receives_on_another_stream(rank):
    case, side = Elastic(rank, [TOKENS] * rank.count, HIDDEN, TOP_K), torch.cuda.Stream()
    rows = torch.randn(rank.count * MOST, HIDDEN).to(rank.device, BF16)

    def received(pending):
        own = torch.cuda.current_stream()
        side.wait_stream(own)
        with torch.cuda.stream(side):
            result = pending.wait()
        own.wait_stream(side)
        return result

    with rank.group(case.experts, MOST, HIDDEN, TOP_K, sizes="worst") as group:
        check_pools(
            lambda: [received(group.start_combine(rows, received(group.start_dispatch(case.x, case.ids)).route))]
        )
        group.check()


@each_check((PAIRS, [nothing_that_a_caller_keeps_holds_scratch]))
def test_eagerly(pool, device, ranks, check):
    pool(ranks, device, check)


@pytest.mark.cuda
@each_check((PAIRS, [a_model_holds_the_scratch_of_two_layers, so_does_a_group_that_receives_on_another_stream]))
def test_in_a_graph(pool, ranks, check):
    pool(ranks, "cuda", check)
