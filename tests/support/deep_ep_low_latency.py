"""Checks of V1's `Buffer` in low-latency mode. Each runs on every rank, and is given a buffer."""

import math
import time
from contextlib import contextmanager
from functools import partial

import torch

from expertway import deep_ep
from support import deep_ep_reference as reference
from support.deep_ep_reference import MIB, LowLatency, Normal, hold_up, meet, named, same
from support.problems import BF16, assert_margins_untouched, embedded

FORMATS = [
    {"use_fp8": False},
    {"use_fp8": True},
    {"use_fp8": True, "round_scale": True},
    {"use_fp8": 1, "round_scale": 1, "use_ue8m0": 1},
]
MODES = [{}, {"async_finish": True}, {"return_recv_hook": True}]


def finish(result, async_finish=False, return_recv_hook=False):
    *_, event, hook = result
    assert isinstance(event, deep_ep.EventOverlap)
    assert (event.event is not None, hook is not None) == (bool(async_finish), bool(return_recv_hook))
    if async_finish:
        event.current_stream_wait()
    if return_recv_hook:
        assert hook() is None
    return result


def combine(case, buffer, handle, **options):
    return buffer.low_latency_combine(case.outputs(), case.ids, case.weights, handle, **options)


def completion(rank, buffer):
    for seed, mode in enumerate([*MODES, {"async_finish": 0, "return_recv_hook": 1}]):
        with named(f"{mode}"):
            case = LowLatency(rank, seed=seed)
            result = finish(case.dispatch(buffer, **FORMATS[seed], **mode), **mode)
            case.check_dispatch(result, **FORMATS[seed])
            same(finish(combine(case, buffer, result[2], **mode), **mode)[0], case.combined())


def wide_range(batch):
    """Rows from below the smallest amax to near overflow, zero groups, and amax on and beside 448 * 2^n."""
    x = batch.x * 2.0 ** torch.linspace(-30, 100, len(batch.x)).round()[:, None]
    x[1::6, :128] = 0
    for row, amax in zip(x[::3], [448, 450, 446, 7, 0.4375, 1e-4], strict=False):
        row[:128] = row[:128] / row[:128].abs().max() * amax
    return batch._replace(x=x.to(BF16))


def fp8_formats(rank, buffer):
    for hidden in (1024, 1160, 8):
        case = LowLatency(rank, [17] * rank.count, hidden, most=17, change=wide_range)
        for options in FORMATS[1:]:
            with named(f"H {hidden}, {options}"):
                result = case.dispatch(buffer, **options)
                case.check_dispatch(result, **options)
                scales, count = result[0][1], math.ceil(hidden / (512 if "use_ue8m0" in options else 128))
                assert scales.shape == (case.held, case.capacity, count)
                assert count == 1 or scales.stride() == (case.capacity * count, 1, case.capacity)
                assert scales.transpose(1, 2).is_contiguous()
    case.check_dispatch(buffer.low_latency_dispatch(case.x, case.ids, 17, case.experts), use_fp8=True)


def shapes_and_empty_ranks(rank, buffer):
    for tokens in ([0] * rank.count, [1] + [0] * (rank.count - 1)):
        for options in FORMATS[::3]:
            with named(f"T {tokens}, {options}"):
                LowLatency(rank, tokens, **{"most": 1}).there_and_back(buffer, **options)
    for hidden, top_k, held in [(8, 1, 1), (2880, 32, 32), (7168, 11, 12)]:
        with named(f"H {hidden}, K {top_k}, L {held}"):
            LowLatency(rank, [2] * rank.count, hidden, top_k, held, most=2).there_and_back(buffer, use_fp8=True)
    LowLatency(rank, change=lambda batch: batch._replace(ids=torch.full_like(batch.ids, -1))).there_and_back(buffer)
    if not rank.spans_nodes:
        LowLatency(rank, most=37 + rank.number).there_and_back(buffer)


def a_full_buffer_of_the_hinted_size(rank, buffer):
    """Every rank sends as many tokens as it may to every expert of rank 0."""

    def crowd(batch):
        return batch._replace(ids=torch.arange(4).repeat(len(batch.ids), 1))

    case = LowLatency(rank, [64] * rank.count, 4096, 4, 4, most=64, change=crowd)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(64, 4096, rank.count, case.experts)
    tight = reference.v1_buffer(rank, 0, size, True)
    assert rank.number or case.counts().tolist() == [case.capacity] * 4
    case.there_and_back(tight)
    tight.destroy()


def other_kinds_of_input(rank, buffer):
    case = LowLatency(rank)
    x, ids, weights = (tensor.T.contiguous().T for tensor in (case.x, case.ids, case.weights))
    for ids in (ids, case.ids.int(), case.ids.masked_fill(case.ids < 0, case.experts)):  # noqa: B020
        result = case.dispatch(buffer, x=x.requires_grad_(), topk_idx=ids)
        case.check_dispatch(result)
        same(buffer.low_latency_combine(embedded(case.outputs()), ids, weights, result[2])[0], case.combined())


def changed_slots(rank, buffer):
    case = LowLatency(rank)
    handle, rows = case.dispatch(buffer)[2], case.outputs()
    dropped, order = reference.random_bits(*case.ids.shape, torch.uint8, rank.number) < 80, [2, 0, 3, 1]
    y = buffer.low_latency_combine(rows, case.ids[:, order], case.weights[:, order], handle)[0]
    same(y, case.combined(order=order), "permuted slots")

    ids, want = case.ids.clone(), case.combined()
    if len(ids):
        ids[0, 0] = min(set(range(case.experts)) - set(ids[0].tolist()))
    y = buffer.low_latency_combine(rows, ids, case.weights, handle)[0]
    assert y[:1].isnan().all(), "a token that names an expert which it never went to"
    same(y[1:], want[1:], "the other tokens")

    case.ids.masked_fill_(case.here(dropped), -1)
    case.weights.masked_fill_(case.ids < 0, torch.nan)
    same(combine(case, buffer, handle)[0], case.combined(dropped=dropped), "dropped slots")


def a_repeated_id(rank, buffer):
    def repeat(batch):
        return batch._replace(ids=batch.ids[:, [0, 1, 2, 0]])

    case = LowLatency(rank, [9] * rank.count, change=repeat)
    result = case.dispatch(buffer)
    case.check_dispatch(result)
    y = buffer.low_latency_combine(result[0], case.ids, torch.ones_like(case.weights), result[2])[0]
    same(y, (0.0 + case.x.float() * (case.ids >= 0).sum(dim=1, keepdim=True)).bfloat16())


def out_and_logfmt(rank, buffer):
    case = LowLatency(rank)
    handle = tuple([*case.dispatch(buffer)[2]])
    for mode in MODES:
        whole = torch.full((len(case.x) + 2, case.hidden), torch.nan, dtype=BF16, device=rank.device)
        out = whole[1:-1]
        assert finish(combine(case, buffer, handle, out=out, **mode), **mode)[0] is out
        same(out, case.combined(), f"`out` with {mode}")
        assert_margins_untouched(out)
    rows = case.outputs()
    inside = rows.view(-1, case.hidden)[: len(case.x)]
    same(
        buffer.low_latency_combine(rows, case.ids, case.weights, handle, out=inside)[0], case.combined(), "`out` in `x`"
    )
    same(combine(case, buffer, handle, use_logfmt=True)[0], case.combined(), "use_logfmt")


def zero_copy(rank, buffer):
    for seed, mode in enumerate(MODES):
        case = LowLatency(rank, hidden=72 + 8 * seed, seed=seed)
        handle, rows = case.dispatch(buffer)[2], case.outputs()
        for sign in (1, -1):
            place = buffer.get_next_low_latency_combine_buffer(handle)
            assert (place.shape, place.dtype) == (rows.shape, BF16)
            place.copy_(sign * rows)
            ignored = torch.full_like(rows, torch.nan)
            result = buffer.low_latency_combine(ignored, case.ids, sign * case.weights, handle, zero_copy=True, **mode)
            same(finish(result, **mode)[0], case.combined(), f"{mode}, sign {sign}")


def many_results_and_hooks(rank, buffer):
    cases = [LowLatency(rank, hidden=72 + 64 * seed, seed=seed) for seed in range(4)]
    for order in ([], [0, 1], [1, 0], [0, 1, 2, 3], [3]):
        with named(f"hooks called in the order {order}"):
            used = cases[: max(order, default=3) + 1]
            results = [case.dispatch(buffer, return_recv_hook=bool(order)) for case in used]
            for n in order:
                results[n][4]()
            sums = [combine(c, buffer, r[2], return_recv_hook=bool(order)) for c, r in zip(used, results, strict=True)]
            for n in order:
                sums[n][2]()
            for case, result, (y, _, _) in zip(used, results, sums, strict=True):
                case.check_dispatch(result)
                same(y, case.combined())


def a_send_waits_for_nobody(rank, buffer):
    def send(call):
        def alone():
            result = call()
            if rank.device == "cuda":
                torch.cuda.synchronize()
            return result

        buffer.runtime.check()
        return finish(reference.ahead(rank, alone), return_recv_hook=True)

    case = LowLatency(rank, seed=5)
    result = send(lambda: case.dispatch(buffer, return_recv_hook=True))
    case.check_dispatch(result)
    same(send(lambda: combine(case, buffer, result[2], return_recv_hook=True))[0], case.combined())


def statistics(rank, buffer):
    case = LowLatency(rank)
    total = torch.full((case.held,), 7, dtype=torch.int32, device=rank.device)
    waits = torch.full((2, rank.count), 2**40, device=rank.device)
    options = {"cumulative_local_expert_recv_stats": total, "dispatch_wait_recv_cost_stats": waits[0]}

    def last_rank_is_late():
        buffer.runtime.check()
        meet(rank)
        time.sleep(0.25 * (rank.number == rank.count - 1))

    for calls, mode in enumerate(MODES, 1):
        _, _, handle, _, hook = finish(case.dispatch(buffer, **options, **mode), **mode)
        finish(combine(case, buffer, handle, combine_wait_recv_cost_stats=waits[1], **mode), **mode)
        same(total, 7 + calls * case.counts(), f"the counts after {calls} calls")
    hook()
    same(total, 7 + calls * case.counts(), "the counts after a hook's second call")
    before = waits.clone()
    last_rank_is_late()
    case.dispatch(buffer, **options)
    last_rank_is_late()
    combine(case, buffer, handle, combine_wait_recv_cost_stats=waits[1])
    gains = (waits - before).cpu()
    assert (before >= 2**40).all() and (gains >= 0).all()
    assert (waits[:, rank.remote] == 2**40).all()
    if rank.number != rank.count - 1 and not rank.spans_nodes:
        assert (gains[:, -1] > case.held * 10**7).all() and (gains[:, -1] > gains[:, rank.number]).all(), gains


def both_modes_and_cleaning(rank, buffer):
    case, normal = LowLatency(rank), Normal(rank)
    for calls in (1, 2):
        handles = [case.dispatch(buffer)[2] for _ in range(calls)]
        normal.there_and_back(buffer)
        assert buffer.clean_low_latency_buffer(case.most, case.hidden, case.experts) is None
        same(combine(case, buffer, handles[0])[0], case.combined())
        raw = buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True)
        assert raw.shape == (buffer.num_rdma_bytes,)
        raw.zero_()
        case.there_and_back(buffer)


def unusual_settings(rank, buffer):
    case = LowLatency(rank)
    rows = case.outputs()
    with reference.unusual_settings(rank.device):
        other = reference.v1_buffer(rank, 0, buffer.num_rdma_bytes, True)
        results = [case.dispatch(other, x=case.x.clone(), **options) for options in FORMATS]
        other.get_next_low_latency_combine_buffer(results[0][2]).copy_(rows)
        y = other.low_latency_combine(rows, case.ids, case.weights, results[0][2], zero_copy=True)[0]
        out, _, hook = other.low_latency_combine(
            rows, case.ids, case.weights, results[1][2], return_recv_hook=True, out=y * 0
        )
    hook()
    for result, options in zip(results, FORMATS, strict=True):
        case.check_dispatch(result, **options)
    same(y, case.combined())
    same(out, y, "a hook called outside inference mode")
    zero_copy(rank, other)
    other.destroy()


def after_late_input(rank, buffer, source, call, mode):
    return finish(call(reference.late(source), **mode), **mode)[0].clone()


def with_its_input_freed(rank, buffer, source, call, mode):
    hold_up(buffer.get_comm_stream())
    result = call(source.clone(), **mode)
    others = [torch.zeros_like(source) for _ in range(8)]
    got = finish(result, **mode)[0].clone()
    assert not torch.stack(others).any()
    return got


def finished_from_another_stream(rank, buffer, source, call, mode):
    """An event holds up the stream that waits for it, but a hook receives on the stream of its call."""
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        result = call(reference.late(source), **mode)
    if "async_finish" in mode:
        return finish(result, **mode)[0].clone()
    torch.cuda._sleep(3 * reference.NAP)
    finish(result, **mode)
    with torch.cuda.stream(side):
        got = result[0].clone()
    torch.cuda.synchronize()
    return got


def without_blocking_the_host(rank, buffer, source, call, mode):
    def start():
        result = call(source, **mode)
        if mode:
            torch.cuda.current_stream().synchronize()
        return finish(result, **mode)

    return reference.ahead(rank, start)[0].clone()


def streams(rank, buffer):
    ways = [after_late_input, with_its_input_freed, finished_from_another_stream]
    # The first pass loads kernels and allocates memory, either of which may wait for the device and so hide a fault.
    steps = [(way, mode) for way in [*ways, *ways, without_blocking_the_host] for mode in MODES]
    for seed, (way, mode) in enumerate(steps):
        case, results = LowLatency(rank, seed=seed), []

        def dispatch(x, case=case, results=results, **mode):
            results.append(case.dispatch(buffer, x=x, **mode))
            return results[0]

        def send_back(rows, case=case, results=results, **mode):
            return buffer.low_latency_combine(rows, case.ids, case.weights, results[0][2], **mode)

        with named(f"dispatch {way.__name__} with {mode}"):
            torch.cuda.synchronize()
            case.check_dispatch((way(rank, buffer, case.x, dispatch, mode), *results[0][1:]))
        with named(f"combine {way.__name__} with {mode}"):
            rows = case.outputs()
            torch.cuda.synchronize()
            same(way(rank, buffer, rows, send_back, mode), case.combined())


def graphs(rank, buffer):
    """One graph has two exchanges and another three, and eager calls run between their replays."""

    def record(tokens, options, mode, zero_copy):
        case = LowLatency(rank, tokens)
        rows, total = case.outputs(), torch.zeros(case.held, dtype=torch.int32, device=rank.device)

        def step():
            result = finish(case.dispatch(buffer, cumulative_local_expert_recv_stats=total, **options, **mode), **mode)
            for _ in range(1 + zero_copy):
                if zero_copy:
                    buffer.get_next_low_latency_combine_buffer(result[2]).copy_(rows)
                back = buffer.low_latency_combine(rows, case.ids, case.weights, result[2], zero_copy=zero_copy, **mode)
                finish(back, **mode)
            return result, back[0]

        graph, (result, y) = reference.capture(step)

        def replay(seed):
            with named(f"{options}, {mode}, replay {seed}"):
                fresh, before = LowLatency(rank, tokens, seed=seed), total.cpu()
                case.load(fresh)
                rows.copy_(fresh.outputs())
                graph.replay()
                fresh.check_dispatch(result, **options)
                same(y, fresh.combined())
                same(total, before + fresh.counts(), "the counts")

        return replay

    sizes = [[1] * rank.count, None, [8] * rank.count]
    replays = [record(sizes[n], FORMATS[n], mode, n == 1) for n, mode in enumerate(MODES)]
    replays.append(record(None, FORMATS[3], MODES[2], True))
    for seed in (1, 2, 3):
        for replay in replays:
            replay(seed)
        case = LowLatency(rank, hidden=264, seed=seed)
        case.check_dispatch(case.dispatch(buffer))


BASICS = [completion, changed_slots]
CHECKS = [*BASICS, fp8_formats, shapes_and_empty_ranks, a_full_buffer_of_the_hinted_size, other_kinds_of_input]
CHECKS += [a_repeated_id, out_and_logfmt, zero_copy, many_results_and_hooks, a_send_waits_for_nobody, statistics]
CHECKS += [both_modes_and_cleaning]


@contextmanager
def usual_buffer(rank):
    buffer = reference.v1_buffer(rank, 2 * MIB, 8 * MIB, True)
    yield buffer
    buffer.destroy()


on_a_buffer = partial(reference.on_a_buffer, usual_buffer)
