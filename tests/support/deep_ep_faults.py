"""Checks of V1's `Buffer` with wrong arguments, and with ranks that disagree or are late. Each runs on every rank."""

import gc
import os
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from expertway import deep_ep
from support import deep_ep_reference as reference
from support.deep_ep_reference import FP8, MIB, LowLatency, Normal, meet, named, same

ODD = 2  # the rank, of four, that behaves differently


def settle(rank, buffer):
    buffer.runtime.check()
    meet(rank)


def start(rank, **options):
    """A buffer for both modes that has served each of them."""
    buffer = reference.v1_buffer(rank, 2 * MIB, 2 * MIB, True, **options)
    Normal(rank).there_and_back(buffer)
    LowLatency(rank).there_and_back(buffer)
    meet(rank)
    return buffer


@contextmanager
def ends(rank, buffer, *words):
    """The calls inside raise an error with all of `words`, and then so does any other."""
    with pytest.raises(RuntimeError, match="(?s)" + "".join(rf"(?=.*\b{word}\b)" for word in words) + "."):
        yield
        buffer.runtime.check()
    with pytest.raises(ew.Error, match=r"\brank \d"):
        (Normal if buffer.num_nvl_bytes else LowLatency)(rank).there_and_back(buffer)


def close(rank, buffer):
    meet(rank)
    buffer.destroy()


def refused(word, function, arguments):
    with named(f"{function.__name__} with a bad `{word}`"), pytest.raises(ValueError, match=rf"\b({word})\b") as caught:
        function(**arguments)
    assert isinstance(caught.value, AssertionError) and isinstance(caught.value, RuntimeError), caught.value


def refused_by_all(rank):
    buffer, normal, low = start(rank), Normal(rank, [9] * rank.count), LowLatency(rank, [9] * rank.count)
    x, ids, weights, rows, packed = normal.x, normal.ids, normal.weights, normal.outputs(), low.outputs()
    handle, low_handle, route = normal.there_and_back(buffer), low.there_and_back(buffer), normal.here(normal.route)
    fp8, counts = x.view(FP8), normal.layout["num_tokens_per_expert"]
    dispatch = [{"x": wrong} for wrong in ([1.0], x[None], x[:, :71], x.to("meta"), x.float().cfloat().conj())]
    dispatch += [{name: None} for name in ("num_tokens_per_rank", "is_token_in_rank", "num_tokens_per_expert")]
    dispatch += [{"is_token_in_rank": wrong} for wrong in (route[1:], route[:, 1:], route.float())]
    dispatch += [{"topk_idx": wrong} for wrong in (None, weights, ids[1:])]
    dispatch += [{"topk_weights": wrong} for wrong in (None, weights.double(), weights[:, 1:])]
    dispatch += [{"topk_idx": ids.repeat(1, 9), "topk_weights": weights.repeat(1, 9)}]
    dispatch += [{"num_tokens_per_expert": counts[1:]}, {"expert_alignment": 0}, {"num_worst_tokens": -1}]
    dispatch += [{"num_worst_tokens": 99, "topk_idx": None, "topk_weights": None}, {"allocate_on_comm_stream": True}]
    cached = [{"x": x[1:]}, {"handle": (1, 2)}, {"handle": low_handle}, {"topk_idx": ids, "topk_weights": weights}]
    combine = [{"x": rows[1:]}, {"x": rows.view(torch.int16)}, {"x": rows[:, :68]}, {"handle": None}]
    combine += [{"bias": x[1:]}, {"bias": x.float()}, {"bias": (x, x, x)}, {"topk_weights": rows[1:, :4].float()}]
    low_dispatch = [{"x": low.x.view(torch.int16)}, {"topk_idx": low.ids[1:]}, {"use_ue8m0": True}]
    low_dispatch += [{"num_experts": low.experts + 1}, {"num_experts": 2052}, {"num_max_dispatch_tokens_per_rank": 8}]
    low_dispatch += [{"async_finish": True, "return_recv_hook": True}, {"cumulative_local_expert_recv_stats": counts}]
    low_dispatch += [{"dispatch_wait_recv_cost_stats": ids[:4].clone()}]
    low_combine = [{"x": packed[:, 1:]}, {"x": packed[1:], "zero_copy": True}, {"topk_idx": low.ids[1:]}]
    low_combine += [{"topk_weights": weights[:, 1:]}, {"handle": handle}, {"out": x[1:]}, {"out": x.float()}]
    low_combine += [{"use_logfmt": True, "zero_copy": True}, {"async_finish": True, "return_recv_hook": True}]
    back = {"x": packed, "topk_idx": low.ids, "topk_weights": low.weights, "handle": low_handle}
    for function, usual, changes in [
        (buffer.dispatch, normal.arguments, dispatch),
        (buffer.dispatch, {"x": x, "handle": handle}, cached),
        (buffer.combine, {"x": rows, "handle": handle}, combine),
        (buffer.low_latency_dispatch, low.arguments, low_dispatch),
        (buffer.low_latency_combine, back, low_combine),
    ]:
        for number, change in enumerate(changes):
            with named(f"change {number} of {list(usual)}"):
                refused("|".join(change), function, usual | change)
                if number % 2:
                    same(buffer.combine(rows, handle)[0], normal.combined(), "the next call")
        low.there_and_back(buffer)
    for scales in (weights[1:], weights.half()):
        refused("x|scales", buffer.dispatch, normal.arguments | {"x": (fp8, scales)})
    too_large = LowLatency(rank, [200] * rank.count, 2048, most=200)
    refused("num_rdma_bytes", buffer.low_latency_dispatch, too_large.arguments)
    normal.there_and_back(buffer)

    if rank.number == ODD:
        refused("topk_idx", buffer.get_dispatch_layout, {"topk_idx": weights, "num_experts": normal.experts})
        refused("num_experts.*23", buffer.get_dispatch_layout, {"topk_idx": ids, "num_experts": 23})
        refused("enable_shrink", buffer.low_latency_update_mask_buffer, {"rank_to_mask": 0, "mask": True})
        refused("enable_shrink", buffer.low_latency_query_mask_buffer, {"mask_status": counts[:4]})
        refused("enable_shrink", buffer.low_latency_clean_mask_buffer, {})
    low.there_and_back(buffer)
    close(rank, buffer)


def wrong_kind_of_buffer(rank):
    with pytest.raises(ValueError, match="comm"):
        deep_ep.Buffer(None, 2 * MIB)
    refused("num_nvl_bytes.*1000", deep_ep.Buffer, {"group": dist.group.WORLD, "num_nvl_bytes": 1000})
    refused("num_rdma_bytes", deep_ep.Buffer, {"group": dist.group.WORLD, "num_rdma_bytes": 1, "low_latency_mode": 1})
    normal, low = reference.v1_buffer(rank, 128), reference.v1_buffer(rank, 0, 128, True)
    refused("low_latency_mode", normal.low_latency_dispatch, LowLatency(rank).arguments)
    refused("num_nvl_bytes", low.dispatch, Normal(rank).arguments)
    for case, buffer in [(Normal, normal), (LowLatency, low)]:
        case(rank).there_and_back(buffer)
        close(rank, buffer)


def refused_by_one(rank):
    normal, low = Normal(rank, [9] * rank.count), LowLatency(rank, [9] * rank.count)
    for case, word, call in [
        (normal, "expert_alignment", lambda buffer, _: buffer.dispatch(**normal.arguments, expert_alignment=0)),
        (normal, "bias", lambda buffer, handle: buffer.combine(normal.outputs(), handle, bias=normal.x[1:])),
        (low, "topk_idx", lambda buffer, _: low.dispatch(buffer, topk_idx=low.weights)),
    ]:
        buffer = start(rank)
        handle = case.there_and_back(buffer)
        meet(rank)
        # Another node learns who has refused, but not why.
        words = [word] if rank.number == ODD else [f"rank {ODD}"] + [word] * (not rank.spans_nodes)
        with named(word), ends(rank, buffer, *words):
            call(buffer, handle) if rank.number == ODD else case.there_and_back(buffer)
        close(rank, buffer)


def an_id_above_the_experts(rank):
    for case in (Normal(rank, [9] * rank.count), LowLatency(rank, [9] * rank.count)):
        buffer, ids, is_odd = start(rank), case.ids.clone(), rank.number == ODD
        if is_odd:
            ids[4, 0] = case.experts + 1
        with named(type(case).__name__), ends(rank, buffer, *[case.experts + 1] * is_odd):
            for _ in range(2):
                if isinstance(case, Normal):
                    buffer.dispatch(**case.arguments | {"topk_idx": ids})
                else:
                    case.dispatch(buffer, topk_idx=ids)
        close(rank, buffer)
    # Only the layout sees the ids.
    buffer, case = start(rank), Normal(rank, [9] * rank.count)
    with pytest.raises(RuntimeError, match="an id must be below the number of experts"):
        layout = buffer.get_dispatch_layout(
            case.ids.masked_fill(case.ids == case.ids.max(), case.experts + 1), case.experts
        )
        buffer.dispatch(case.x, **dict(zip(case.layout, layout, strict=False)))
        buffer.runtime.check()
    close(rank, buffer)


def overflows(rank):
    buffer, case = start(rank), Normal(rank)
    worst = case.received - 1 if rank.number == 0 else 200
    with ends(rank, buffer, *[case.received, worst] * (rank.number == 0)):
        for _ in range(2):
            buffer.dispatch(**case.arguments, num_worst_tokens=worst)
    close(rank, buffer)

    crowds = [([5] * rank.count, 3, 5, (15 * rank.count, 5 * rank.count))]
    if not rank.spans_nodes:
        crowds.append(([3, 9, 9, 9], 1, 9 if rank.number else 3, (30, 12)))
    for tokens, top_k, most, numbers in crowds:
        buffer, case = start(rank), LowLatency(rank, tokens, top_k=top_k, most=most)
        with named(f"T {tokens}"), ends(rank, buffer, *numbers * (rank.number == 0)):
            for _ in range(2):
                case.dispatch(buffer, topk_idx=torch.zeros_like(case.ids))
        close(rank, buffer)


def disagreements(rank):
    usual, low = Normal(rank, [9] * rank.count), LowLatency(rank, [9] * rank.count)

    def disagree(name, most, odd, *words):
        buffer = start(rank)
        handles = [usual.there_and_back(buffer) for _ in range(2)]
        meet(rank)
        with named(name), ends(rank, buffer, *words):
            (odd if rank.number == ODD else most)(buffer, handles)
        close(rank, buffer)

    def dispatch(case, **changes):
        return lambda buffer, _: buffer.dispatch(**case.arguments | changes)

    def combine(which):
        return lambda buffer, handles: buffer.combine(usual.outputs(), handles[which])

    disagree("E", dispatch(usual), dispatch(Normal(rank, [9] * rank.count, held=7)), 5 * rank.count, 7 * rank.count)
    disagree("H", dispatch(usual), dispatch(Normal(rank, [9] * rank.count, hidden=88)), "(72|144)", "(88|176)")
    disagree("K", dispatch(usual), dispatch(Normal(rank, [9] * rank.count, top_k=7)), 4, 7)
    disagree("dtype", dispatch(usual), dispatch(usual, x=usual.x.half()), "bfloat16", "float16")
    disagree(
        "bytes", dispatch(usual, x=usual.x.view(torch.int32)), dispatch(usual, x=usual.x.view(torch.float32)), "type"
    )
    disagree("kind", dispatch(usual), combine(0))
    disagree("handle", combine(0), combine(1))
    disagree("FP8", lambda buffer, _: low.dispatch(buffer), lambda buffer, _: low.dispatch(buffer, use_fp8=True))


def late_and_silent(rank):
    buffer = start(rank)
    for case in (Normal(rank), LowLatency(rank)):
        time.sleep(0.3 * (rank.number == ODD))
        case.there_and_back(buffer)
    close(rank, buffer)

    os.environ["EXPERTWAY_DEEP_EP_TIMEOUT"] = "1"
    brief = deep_ep.Buffer(dist.group.WORLD, 0, 2 * MIB, True, explicitly_destroy=True)
    del os.environ["EXPERTWAY_DEEP_EP_TIMEOUT"]
    meet(rank)
    case.there_and_back(brief)
    never_masks = start(rank, enable_shrink=not rank.spans_nodes)
    never_masks.runtime.timeout = 0.5
    for case, buffer, seconds in [(LowLatency(rank), brief, 1), (Normal(rank), never_masks, 0.5)]:
        meet(rank)
        began = time.monotonic()
        if rank.number != ODD:
            with named(type(case).__name__), ends(rank, buffer, f"rank {ODD}"):
                case.there_and_back(buffer)
            assert seconds / 4 < time.monotonic() - began < 9
        close(rank, buffer)


def windows():
    return Path("/proc/self/maps").read_text().count("expertway-window")


def destruction(rank):
    gc.collect()
    before, buffer, entered = windows(), start(rank), [None] * rank.count
    assert rank.device == "cuda" or windows() > before
    time.sleep(0.3 * (rank.number == ODD))
    began = time.monotonic()
    buffer.destroy()
    ended = time.monotonic()
    dist.all_gather_object(entered, began)
    assert ended >= max(entered), "`destroy` has not met the other ranks"
    assert buffer.runtime is None and windows() == before
    for case in (Normal(rank), LowLatency(rank)):
        with pytest.raises(RuntimeError, match="destroy"):
            case.there_and_back(buffer)

    buffer = start(rank, explicitly_destroy=False)
    refused("explicitly_destroy", buffer.destroy, {})
    Normal(rank).there_and_back(buffer)
    del buffer
    gc.collect()
    assert windows() == before

    buffer = start(rank)
    with pytest.warns(RuntimeWarning, match="destroy"):
        del buffer
        gc.collect()
    assert rank.device == "cuda" or windows() > before
    meet(rank)
