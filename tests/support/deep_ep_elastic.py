"""Checks of V2's `ElasticBuffer`. Each runs on every rank, and is given a buffer."""

import itertools
import os
import time
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from expertway import deep_ep
from support import deep_ep_normal as v1
from support import deep_ep_reference as reference
from support.deep_ep_elastic_reference import (
    EXPANDED,
    MODES,
    MOST,
    PLAIN,
    Elastic,
    Mode,
    ints,
    large,
    scaled,
    v2_buffer,
)
from support.deep_ep_normal import STRIDES
from support.deep_ep_reference import FP8, MIB, hold_up, meet, named, partial_sums, random_bits, same, uneven
from support.problems import BF16, F32


def every_mode(rank, buffer):
    case = Elastic(rank)
    for mode in itertools.starmap(Mode, itertools.product((False, True), (True, False), (1, 3, 128))):
        with named(mode):
            case.there_and_back(buffer, mode)
    case.there_and_back(buffer, Mode(1, 0, 2))


def defaults_and_tuning(rank, buffer):
    case = Elastic(rank)
    result = buffer.dispatch(case.x, case.ids, num_experts=case.experts)
    case.check_dispatch(result, weights=None)
    assert isinstance(result[3], deep_ep.EPHandle) and result[4].event is None
    case.check_dispatch(case.dispatch(buffer, EXPANDED, topk_weights=None), EXPANDED, weights=None)
    for sms, mode in zip((2, 4, 6, 64), MODES, strict=True):
        handle = case.there_and_back(buffer, mode, num_sms=sms, num_qps=3)
        assert handle.num_sms == sms
        handle.num_sms, handle.note = 8, "a caller's own"
        same(buffer.combine(case.outputs(mode), handle, num_sms=10, num_qps=1)[0], case.combined(mode))


def shapes_and_empty_ranks(rank, buffer):
    rest = [0] * (rank.count - 1)
    cases = {f"T {tokens}": Elastic(rank, tokens) for tokens in ([0, *rest], [1, *rest], [*rest, MOST])}
    for hidden, top_k, held in [(8, 1, 1), (16, rank.count, 1), (2880, 10, 64), (264, 32, 256)]:
        cases[f"H {hidden}, K {top_k}, L {held}"] = Elastic(rank, [5] * rank.count, hidden, top_k, held, most=5)
    cases["only -1"] = Elastic(rank, change=lambda batch: batch._replace(ids=torch.full_like(batch.ids, -1)))
    cases["the worst case"] = Elastic(
        rank, [MOST] * rank.count, change=lambda batch: batch._replace(ids=torch.arange(4).repeat(MOST, 1))
    )
    for (name, case), mode in itertools.product(cases.items(), MODES):
        with named(f"{name}, {mode}"):
            case.there_and_back(buffer, mode)


def a_cap_for_each_call(rank, buffer):
    for most, mode in itertools.product((1, 64, 2, 7), MODES):
        with named(f"M {most}, {mode}"):
            Elastic(rank, [max(most - r, 0) for r in range(rank.count)], most=most).there_and_back(buffer, mode)
    Elastic(rank).there_and_back(buffer, MODES[1], num_max_tokens_per_rank=None)


def rows_with_scales(rank, buffer):
    case = Elastic(rank, most=37)
    for width, kind, count in [(384, F32, 3), (1024, torch.int32, 2), (136, F32, 1)]:
        sent, (rows, scales) = scaled(case, width, kind, count)
        for mode, (number, (name, arrange)) in itertools.product(MODES, enumerate(STRIDES.items())):
            with named(f"{count} scales of {kind}, {name}, {mode}"):
                x, flag = (rows, arrange(scales)), (number + count) % 2 == 0
                result = case.dispatch(buffer, mode, x=x, use_tma_aligned_col_major_sf=flag)
                case.check_dispatch(result, mode, sent, column_major=flag)
        case.check_combine(buffer, result[3], mode)


def zero_padding(rank, buffer):
    case = Elastic(rank)
    sent, x = scaled(case, 256, F32, 2)
    for sync, alignment, flag in itertools.product((True, False), (3, 128), (False, True)):
        mode, options = Mode(True, sync, alignment), {"do_zero_padding": True, "use_tma_aligned_col_major_sf": flag}
        with named(f"{mode}, column-major {flag}"):
            result = case.dispatch(buffer, mode, x=x, **options)
            case.check_dispatch(result, mode, sent, zeroed=True, column_major=flag)
            again = buffer.dispatch(x, handle=result[3], do_expand=True, **options)
            case.check_dispatch(again, mode, sent, None, zeroed=True, column_major=flag)
            case.check_dispatch(case.dispatch(buffer, mode, do_zero_padding=True), mode, zeroed=True)


def statistics(rank, buffer):
    want = ints(range(100, 105))
    got = want.to(rank.device, copy=True)
    for seed, mode in enumerate(MODES):
        case = Elastic(rank, seed=seed)
        handle = case.there_and_back(buffer, mode, cumulative_local_expert_recv_stats=got)
        buffer.dispatch(case.x, handle=handle, do_expand=mode.do_expand)
        want += ints(case.sizes)
        same(got, want, f"the statistics after {mode}")


def other_kinds_of_input(rank, buffer):
    case = Elastic(rank)
    for mode, arrange in zip(MODES, reversed(STRIDES.values()), strict=True):
        case.there_and_back(buffer, mode, topk_idx=case.ids.int())
        with_gradients = {"x": case.x.clone().requires_grad_(), "topk_weights": case.weights.clone().requires_grad_()}
        case.there_and_back(buffer, mode, **with_gradients)
        changes = {name: arrange(case.arguments[name]) for name in ("x", "topk_idx", "topk_weights")}
        handle = case.there_and_back(buffer, mode, **changes)
        y = buffer.combine(arrange(case.outputs(mode)).requires_grad_(), handle, bias=arrange(case.x))[0]
        same(y, case.combined(mode, case.x))


def expanded_rows_of_another_length(rank, buffer):
    case = Elastic(rank, [9] * rank.count)
    for mode in MODES[2:]:
        handle, rows = case.there_and_back(buffer, mode), case.outputs(mode)
        used = int(rows.isfinite().all(dim=1).nonzero().max()) + 1
        for count in (used, len(rows) + 3):
            same(buffer.combine(reference.padded(rows[:used], count), handle)[0], case.combined(mode), f"{count} rows")
        if mode.do_cpu_sync:
            with pytest.raises(ValueError, match=f"`x` has {used - 1} rows"):
                buffer.combine(rows[: used - 1], handle)
        else:
            assert buffer.combine(rows[:0], handle)[0][(case.ids >= 0).any(dim=1)].isnan().all()


def handle_copy(rank, buffer):
    case = Elastic(rank)
    for mode in MODES:
        assert case.there_and_back(buffer, mode, do_handle_copy=False).topk_idx is case.ids
        copy = case.there_and_back(buffer, mode).topk_idx
        assert copy.dtype == deep_ep.topk_idx_t and (not len(copy) or copy.data_ptr() != case.ids.data_ptr())


def cached_handles(rank, buffer):
    """Many are alive at once, and every tensor that made them or came with them has been overwritten."""
    live = []
    for seed, mode in enumerate(MODES * 2):
        case = Elastic(rank, uneven(rank.count + seed)[seed:], seed=seed, most=37 + seed)
        live.append((case, mode, case.dispatch(buffer, mode, **({} if seed < 4 else {"topk_weights": None}))))
    for case, mode, result in live:
        case.check_dispatch(result, mode, weights=() if case.seed < 4 else None)
        for tensor in (case.x, case.ids, case.weights, *result[:3]):
            if tensor is not None:
                tensor.fill_(1)
    for dtype, width in [(BF16, 520), (F32, 8), (FP8, 32)]:
        for case, mode, (_, _, _, handle, _) in reversed(live):
            with named(f"handle {case.seed}, {mode}, {width} elements of {dtype}"):
                sent = [random_bits(len(batch.x), width, dtype, s, case.seed) for s, batch in enumerate(case.batches)]
                x, options, weights = case.here(sent[rank.number]), {}, None
                if dtype == F32:
                    weights = [case.gradient(source) for source in range(rank.count)]
                    options = {"topk_weights": case.here(weights[rank.number]), "num_sms": 4, "do_cpu_sync": False}
                elif dtype == FP8:
                    sent, x = scaled(case, width, torch.int32, 1)
                    options = {"num_experts": case.experts, "expert_alignment": mode.expert_alignment}
                    options |= {"num_max_tokens_per_rank": case.most}
                again = buffer.dispatch(x, handle=handle, do_expand=mode.do_expand, **options)
                assert again[3] is handle and again[4].event is None
                case.check_dispatch(again, mode, sent, weights)
                if again[1] is not None:
                    again[1].add_(3)
                case.hidden += 8
                case.check_combine(buffer, handle, mode)


def sum_everything(case, buffer, handle, mode):
    reduces, rows = buffer.allow_multiple_reduction, case.outputs(mode)
    biases = [case.here(partial_sums(len(case.x), case.hidden, -2, n)) for n in range(2)]
    weights = case.gradients(mode) if reduces or not mode.do_expand else None
    for bias, added in [(biases[0], biases[:1]), (tuple(biases), biases)]:
        y, selected, _ = buffer.combine(rows, handle, weights, bias)
        same(y, case.combined(mode, *added, multiple_reduction=reduces), f"the sum with {len(added)} biases")
        if weights is not None:
            same(selected, case.selected(), "combined_topk_weights")


def order_of_summation(rank, buffer):
    by_slot = v2_buffer(rank, allow_multiple_reduction=False, deterministic=True)
    for top_k, mode, each in itertools.product((2, 9), MODES, (buffer, by_slot)):
        with named(f"K {top_k}, {mode}, multiple reduction {each.allow_multiple_reduction}"):
            case = Elastic(rank, top_k=top_k, held=9)
            sum_everything(case, each, case.there_and_back(each, mode), mode)
    by_slot.destroy()


def weights_come_back(rank, buffer):
    case = Elastic(rank)
    for mode in MODES:
        _, _, weights, handle, _ = case.dispatch(buffer, mode)
        same(buffer.combine(case.outputs(mode), handle, weights)[1], case.selected(case.own.weights), mode)


def more_than_the_buffer_holds(rank, buffer):
    case, by_slot = large(rank), v2_buffer(rank, allow_multiple_reduction=False)
    sent, x = scaled(case, 4096, F32, 32)
    for mode, each in zip(MODES, (by_slot, buffer, by_slot, buffer), strict=True):
        with named(mode):
            counts = case.here(ints([0] * case.held))
            handle = case.there_and_back(each, mode, cumulative_local_expert_recv_stats=counts)
            same(counts, ints(case.sizes), "the statistics")
            sum_everything(case, each, handle, mode)
            options = dict.fromkeys(["do_expand", "do_zero_padding"], mode.do_expand)
            again = each.dispatch(x, handle=handle, use_tma_aligned_col_major_sf=True, **options)
            case.check_dispatch(again, mode, sent, None, zeroed=mode.do_expand, column_major=True)
    by_slot.destroy()
    narrow = Elastic(rank, [len(batch.x) for batch in case.batches], 8, 3, most=530)
    for mode in (PLAIN, EXPANDED):
        narrow.hidden = 8
        handle = narrow.there_and_back(buffer, mode)
        narrow.hidden = 2048
        narrow.check_combine(buffer, handle, mode)


def a_replacement_buffer(rank, buffer):
    case, other = Elastic(rank), v2_buffer(rank, num_bytes=4 * MIB, num_max_tokens_per_rank=64)
    handles = [case.there_and_back(other, mode) for mode in MODES]
    case.check_combine(other, case.there_and_back(buffer, EXPANDED), EXPANDED)
    other.destroy()
    for mode, handle in zip(MODES, handles, strict=True):
        case.check_dispatch(buffer.dispatch(case.x, handle=handle, do_expand=mode.do_expand), mode, weights=None)
        case.check_combine(buffer, handle, mode)


def latest(moment):
    moments = [None] * dist.get_world_size()
    dist.all_gather_object(moments, moment)
    return max(moments)


def barrier(rank, buffer):
    buffer.barrier()
    for number, arguments in enumerate([(), (False,), (True, True), (False, True, False)]):
        meet(rank)
        if rank.number == number % rank.count:
            time.sleep(0.15)
        entered = time.monotonic()
        buffer.barrier(*arguments)
        if torch.cuda.is_available() and len(arguments) < 2:
            torch.cuda.current_stream().synchronize()
        assert time.monotonic() >= latest(entered), f"barrier{arguments} has let this rank through early"
    Elastic(rank).there_and_back(buffer)


def events(rank, buffer):
    case = Elastic(rank)

    def call(method, *arguments, **more):
        options = {"previous_event": previous(), "previous_event_before_epilogue": epilogue()}
        result = method(*arguments, **more, **options, async_with_compute_stream=flag, allocate_on_comm_stream=allocate)
        assert isinstance(result[-1], deep_ep.EventOverlap) and (result[-1].event is not None) == bool(flag)
        with result[-1]:
            return result

    def nothing():
        return None

    def overlap():
        return deep_ep.EventOverlap(deep_ep.EventHandle())

    ways = [(nothing, nothing, False, False), (nothing, nothing, True, False), (nothing, nothing, 1, 1)]
    ways += [(buffer.capture, nothing, True, True), (deep_ep.EventHandle, nothing, 0, 1), (overlap, overlap, 1, 1)]
    ways += [(deep_ep.EventOverlap, nothing, True, True), (nothing, buffer.capture, False, False)]
    for (previous, epilogue, flag, allocate), mode in itertools.product(ways, (PLAIN, MODES[3])):
        with named(f"{previous.__name__}, {epilogue.__name__}, async {flag}, allocate {allocate}, {mode}"):
            rows, result = case.outputs(mode), call(case.dispatch, buffer, mode)
            case.check_dispatch(result, mode)
            again = call(buffer.dispatch, case.x, handle=result[3], do_expand=mode.do_expand)
            case.check_dispatch(again, mode, weights=None)
            same(call(buffer.combine, rows, result[3])[0], case.combined(mode))


def without_record_stream(rank, _):
    with (
        mock.patch.dict(os.environ, EP_AVOID_RECORD_STREAM="1"),
        mock.patch.object(torch.Tensor, "record_stream") as record_stream,
    ):
        buffer = v2_buffer(rank)
        events(rank, buffer)
        if rank.device == "cuda":
            in_each_way(rank, buffer, [v1.with_its_input_freed] * 2)
        buffer.destroy()
    record_stream.assert_not_called()


def unusual_settings(rank, buffer):
    case = Elastic(rank)
    for mode in MODES:
        rows, earlier = case.outputs(mode), case.there_and_back(buffer, mode)
        with reference.unusual_settings(rank.device):
            other = v2_buffer(rank)
            result = case.dispatch(other, mode, x=case.x.clone(), do_zero_padding=mode.do_expand)
            again = other.dispatch(case.x, handle=earlier, do_expand=mode.do_expand)
            y, weights, _ = other.combine(rows, result[3], result[2])
            other.barrier()
        case.check_dispatch(result, mode, zeroed=mode.do_expand)
        case.check_dispatch(again, mode, weights=None)
        same(y, case.combined(mode))
        same(weights, case.selected(case.own.weights), "combined_topk_weights")
        case.check_combine(other, result[3], mode)
        case.there_and_back(other, mode)
        other.destroy()


def subgroups(rank, _):
    """One rank alone, and all the others, whose numbers in their group differ from those in the world."""
    groups = [dist.new_group([0]), dist.new_group(list(range(1, rank.count)))]
    group = groups[rank.number > 0]
    member = rank.within(group)
    buffer = v2_buffer(member, group)
    assert (buffer.rank_idx, buffer.num_ranks) == (member.number, member.count)
    for check in (every_mode, zero_padding, weights_come_back):
        check(member, buffer)
    buffer.destroy()
    meet(rank)


def each_call(rank, buffer, seed):
    """For each kind of call: its input, a function of that and V1's stream options, and how its first result starts."""
    case = Elastic(rank, seed=seed)
    handle, expanded = case.there_and_back(buffer), case.there_and_back(buffer, EXPANDED)
    rows = case.arrivals([batch.x for batch in case.batches])
    by_expert = torch.cat([rows[(case.arrived == expert).any(dim=1)] for expert in range(case.held)])

    def calling(method, **fixed):
        return lambda x, async_finish=False, **options: method(
            **fixed | options | {"x": x, "async_with_compute_stream": async_finish}
        )

    return {
        "dispatch": (case.x, calling(buffer.dispatch, **case.arguments), rows),
        "no-sync dispatch": (case.x, calling(buffer.dispatch, **case.arguments, do_cpu_sync=False), rows),
        "no-sync expansion": (case.x, calling(case.dispatch, buffer=buffer, mode=Mode(True, False)), by_expert),
        "cached dispatch": (case.x, calling(buffer.dispatch, handle=handle), rows),
        "combine": (case.outputs(), calling(buffer.combine, handle=handle), case.combined()),
        "expanded combine": (case.outputs(EXPANDED), calling(buffer.combine, handle=expanded), case.combined(EXPANDED)),
    }


def in_each_way(rank, buffer, ways):
    for seed, way in enumerate(ways):
        for name, (source, call, want) in each_call(rank, buffer, seed).items():
            if (way, name) != (v1.without_waiting_for_peers, "dispatch"):
                with named(f"{name} {way.__name__}"):
                    torch.cuda.synchronize()
                    meet(rank)
                    same(way(rank, buffer, source, call)[: len(want)], want)


def after_the_epilogue_event(rank, buffer, source, call):
    side = torch.cuda.Stream()
    hold_up(side, 3 * reference.NAP)
    with torch.cuda.stream(side):
        event = buffer.capture()
    got = call(source, previous_event_before_epilogue=event)[0]
    torch.cuda.current_stream().synchronize()
    assert side.query(), "it has ended before `previous_event_before_epilogue`"
    return got


def streams(rank, buffer):
    ways = [v1.after_late_input, v1.before_the_next_use, v1.after_the_previous_event, v1.with_its_input_freed]
    # The first pass loads kernels and allocates memory, either of which may wait for the device and so hide a fault.
    ways += [*ways, after_the_epilogue_event, v1.without_waiting_for_more, v1.without_waiting_for_peers]
    in_each_way(rank, buffer, ways)


def barrier_on_streams(rank, buffer):
    buffer.barrier(with_cpu_sync=True)
    for use_comm_stream in (True, False):
        reference.ahead(rank, lambda flag=use_comm_stream: buffer.barrier(flag))
        torch.cuda.synchronize()
        meet(rank)
        earliest = time.monotonic()
        if rank.number == 0:
            torch.cuda._sleep(reference.LONG_SLEEP)
            earliest += reference.LONG_SLEEP / 4e9  # no GPU's clock is as fast
        buffer.barrier(use_comm_stream)
        torch.cuda.current_stream().synchronize()
        assert time.monotonic() >= latest(earliest), "it has not waited for a peer's earlier work"


def graphs(rank, buffer):
    for (make, flag), expand in itertools.product([(Elastic, False), (Elastic, True), (large, False)], (False, True)):
        case, mode = make(rank), Mode(expand, False, 4)
        rows, counts = case.outputs(mode), case.here(ints([0] * case.held))

        def step(case=case, mode=mode, rows=rows, counts=counts, flag=flag):
            options = {"async_with_compute_stream": flag, "allocate_on_comm_stream": flag}
            more = {"cumulative_local_expert_recv_stats": counts, "do_zero_padding": mode.do_expand}
            result = case.dispatch(buffer, mode, previous_event=buffer.capture() if flag else None, **options, **more)
            previous = result[4].event
            y, weights, event = buffer.combine(rows, result[3], result[2], previous_event=previous, **options)
            with event:
                return result, y, weights

        graph, (result, y, weights) = reference.capture(step)
        for seed in (1, 2, 3):
            with named(f"{make.__name__}, {mode}, async {flag}, replay {seed}"):
                fresh = make(rank, seed=seed)
                case.load(fresh)
                rows.copy_(fresh.outputs(mode))
                counts.fill_(seed)
                graph.replay()
                fresh.check_dispatch(result, mode, zeroed=expand)
                same(y, fresh.combined(mode))
                same(weights, fresh.selected(fresh.own.weights), "combined_topk_weights")
                same(counts, ints(fresh.sizes) + seed, "the statistics")
                if seed == 2:
                    Elastic(rank).there_and_back(buffer)


BASICS = [every_mode, zero_padding, order_of_summation, cached_handles, more_than_the_buffer_holds, barrier]
CHECKS = [*BASICS, defaults_and_tuning, shapes_and_empty_ranks, a_cap_for_each_call, rows_with_scales, statistics]
CHECKS += [other_kinds_of_input, handle_copy, weights_come_back, a_replacement_buffer, events, unusual_settings]
CHECKS += [expanded_rows_of_another_length]


@contextmanager
def usual_buffer(rank):
    buffer = v2_buffer(rank)
    yield buffer
    buffer.destroy()


on_a_buffer = partial(reference.on_a_buffer, usual_buffer)
