"""`low_latency_combine` beside a GEMM that is still writing its rows, as in SGLang's single-batch overlap."""

import threading
import time
from contextlib import nullcontext

import pytest
import torch

import expertway as ew
from support import deep_ep_reference as reference
from support.deep_ep_faults import refused
from support.deep_ep_low_latency import MODES, combine, finish, on_a_buffer
from support.deep_ep_reference import MIB, NAP, LowLatency, named, same
from support.ranks import SINGLES, each_check

THRESHOLD = 28


def by_block(case, counts, block_m):
    """SGLang's arguments on Hopper, and the signals as DeepGEMM leaves them. There is room for blocks of 4 rows."""
    final = torch.zeros(case.held * -(-case.capacity // 4), dtype=torch.int32)
    used = torch.arange(0, case.capacity, block_m) < case.counts()[:, None]
    final[: used.numel()] = THRESHOLD * used.flatten()
    signals = case.here(torch.zeros_like(final))
    arguments = {"packed_recv_count": counts, "comp_signal": signals, "block_m": block_m, "threshold": THRESHOLD}
    return arguments | {"num_sms": 3}, signals, final


def by_expert(case, *_):
    """The same on Blackwell, with FlashInfer."""
    final = torch.full((case.held,), THRESHOLD, dtype=torch.int32)
    signals = case.here(torch.zeros_like(final))
    return {"src_signals": signals.view(torch.uint32), "src_signal_expect_value": THRESHOLD}, signals, final


def all_but_the_last(final):
    early = final.clone()
    early[final.nonzero()[-1]] -= 1
    return early


def beside_a_gemm(buffer, case, handle, x, rows, signals, stages, **options):
    """One signal stays one short until `x` has been written."""
    if x.is_cuda:
        own, other = torch.cuda.current_stream(), torch.cuda.Stream()
        other.wait_stream(own)
        pause, place = lambda: torch.cuda._sleep(NAP), torch.cuda.stream(other)
    else:
        pause, place = lambda: time.sleep(0.05), nullcontext()

    def gemm():
        signals.copy_(stages[0])
        pause()
        x.copy_(rows)
        signals.copy_(stages[1])

    thread = threading.Thread(target=gemm)
    gemm() if x.is_cuda else thread.start()
    with place:
        result = buffer.low_latency_combine(x, case.ids, case.weights, handle, overlap=True, **options)
        y = finish(result, options.get("async_finish"), options.get("return_recv_hook"))[0]
    own.wait_stream(other) if x.is_cuda else thread.join()
    return y


def rows_leave_once_they_are_signalled(rank, buffer):
    # The first pass loads kernels, which may wait for the device and so hide a fault.
    ways = [(by_block, 16, False), (by_block, 4, True), (by_expert, 0, False)] * (1 + (rank.device == "cuda"))
    for seed, (make, block_m, is_strided) in enumerate(ways):
        for mode in MODES:
            with named(f"{make.__name__}, blocks of {block_m}, {mode}"):
                case = LowLatency(rank, seed=seed)
                _, counts, handle, *_ = case.dispatch(buffer)
                (arguments, signals, final), rows = make(case, counts, block_m), case.outputs()
                x = torch.zeros_like(rows.mT, memory_format=torch.contiguous_format).mT if is_strided else rows * 0
                stages = case.here(all_but_the_last(final)), case.here(final)
                same(
                    beside_a_gemm(buffer, case, handle, x, rows, signals, stages, **arguments, **mode), case.combined()
                )


def in_a_graph(rank, buffer):
    case = LowLatency(rank)
    _, counts, handle, *_ = case.dispatch(buffer)
    (arguments, signals, final), rows = by_block(case, counts, 16), case.outputs()
    x, stages = torch.zeros_like(rows), (case.here(all_but_the_last(final)), case.here(final))

    def step():
        x.zero_(), signals.zero_()
        return beside_a_gemm(buffer, case, handle, x, rows, signals, stages, **arguments, return_recv_hook=True)

    graph, y = reference.capture(step)
    for _ in range(2):
        y.zero_()
        graph.replay()
        same(y, case.combined())


def companions_without_overlap(rank, buffer):
    """SGLang passes these when only the shared experts run beside the combine."""
    case = LowLatency(rank)
    _, counts, handle, *_ = case.dispatch(buffer)
    hopper = {"packed_recv_count": counts, "comp_signal": None, "block_m": 64, "threshold": 0, "num_sms": 3}
    for arguments in (hopper, {"src_signals": None, "src_signal_expect_value": 0}):
        same(combine(case, buffer, handle, overlap=False, **arguments)[0], case.combined())


def wrong_signals(rank, buffer):
    case = LowLatency(rank)
    _, counts, handle, *_ = case.dispatch(buffer)
    usual = {"x": case.outputs(), "topk_idx": case.ids, "topk_weights": case.weights, "handle": handle, "overlap": True}
    (blocks, signals, _), (experts, few, _) = by_block(case, counts, 4), by_expert(case)
    changes = [{"comp_signal": wrong} for wrong in (None, signals[1:], signals.long(), signals.repeat(2)[::2])]
    changes += [{"packed_recv_count": wrong} for wrong in (None, counts[1:], counts.long())]
    changes += [{"threshold": 0}, {"block_m": 0}, {"num_sms": -1}, {"src_signals": few}]
    for change in changes:
        refused("|".join(change), buffer.low_latency_combine, usual | blocks | change)
    for change in ({"src_signals": few[1:]}, {"src_signal_expect_value": 0}):
        refused("|".join(change), buffer.low_latency_combine, usual | experts | change)
    case.there_and_back(buffer)


def a_signal_that_never_comes(rank):
    buffer, case = reference.v1_buffer(rank, 0, 8 * MIB, True), LowLatency(rank)
    _, counts, handle, *_ = case.dispatch(buffer)
    arguments, signals, final = by_expert(case, counts)
    signals.copy_(final if rank.number else all_but_the_last(final))
    buffer.runtime.check()
    if rank.number == 0:
        buffer.runtime.timeout = 0.3
    message = (
        f"rank 0 combines with `overlap`, but a signal of its expert 4 is 27 after 300ms, and must reach {THRESHOLD}"
    )
    with pytest.raises(ew.Error, match=message):
        combine(case, buffer, handle, overlap=True, **arguments)
        buffer.runtime.check()
    buffer.destroy()


@each_check(
    (2, [*on_a_buffer(rows_leave_once_they_are_signalled, companions_without_overlap, wrong_signals)]),
    (2, [a_signal_that_never_comes]),
    (SINGLES[:2], on_a_buffer(rows_leave_once_they_are_signalled), pytest.mark.slow),
)
def test_between_processes(pool, device, ranks, check):
    pool(ranks, device, check)


@pytest.mark.cuda
@each_check((2, on_a_buffer(in_a_graph)))
def test_on_a_gpu(pool, ranks, check):
    pool(ranks, "cuda", check)
