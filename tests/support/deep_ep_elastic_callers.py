"""Checks of V2's attributes and refusals, and the calls that its clients make. Each runs on every rank."""

import itertools
import time

import pytest
import torch
import torch.distributed as dist

from expertway import deep_ep
from expertway.deep_ep import ElasticBuffer
from support import deep_ep_reference as reference
from support.deep_ep_elastic_reference import (
    EXPANDED,
    MOST,
    PLAIN,
    Elastic,
    Mode,
    ints,
    timeouts,
    upstream_hint,
    v2_buffer,
)
from support.deep_ep_faults import refused
from support.deep_ep_reference import FP8, MIB, cast_as, meet, named, same


def size_hints(rank):
    if rank.number:
        return  # a hint that communicates would hang
    flags = False, True
    for most, hidden, top_k, fp8, reduces in itertools.product((1, 128, 4096), (72, 7168), (0, 1, 8), flags, flags):
        size = ElasticBuffer.get_buffer_size_hint(dist.group.WORLD, most, hidden, top_k, fp8, True, reduces)
        assert type(size) is int and size % (2 * MIB) == 0
        assert 0 < size <= upstream_hint(rank.count, most, hidden, top_k, fp8, reduces), (most, hidden, top_k, fp8)


def attributes(rank):
    group, sizes = dist.group.WORLD, {"num_max_tokens_per_rank": 512, "hidden": 1024, "num_topk": 4}
    usual = {"deterministic": False, "allow_hybrid_mode": True, "allow_multiple_reduction": True}
    usual |= {"prefer_overlap_with_compute": True, "explicitly_destroy": False}
    opposite = {name: not value for name, value in usual.items()}
    first, second = ElasticBuffer(group, **sizes), ElasticBuffer(group, 6 * MIB, **sizes, **opposite)
    common = {"group": group, "rank_idx": rank.number, "num_ranks": rank.count, "num_max_tokens_per_rank": 512}
    common |= dict(zip(("num_rdma_ranks", "num_nvlink_ranks"), rank.domains(), strict=True))
    for buffer, own in [
        (first, usual | {"num_bytes": ElasticBuffer.get_buffer_size_hint(group, **sizes)}),
        (second, opposite | {"num_bytes": 6 * MIB, "num_allocated_qps": 17}),
    ]:
        assert {name: getattr(buffer, name) for name in common | own} == common | own
        assert buffer.runtime is not None and hasattr(buffer, "nccl_comm_handle")
        logical = rank.domains(own["allow_hybrid_mode"])
        assert (buffer.get_physical_domain_size(), buffer.get_logical_domain_size()) == (rank.domains(), logical)
        assert (buffer.num_scaleout_ranks, buffer.num_scaleup_ranks) == logical
        assert (buffer.scaleout_rank_idx, buffer.scaleup_rank_idx) == divmod(rank.number, logical[1])
    assert first.num_allocated_qps in (65, 129)
    assert type(ElasticBuffer.capture()) is deep_ep.EventHandle
    stream = first.get_comm_stream()
    assert stream == second.get_comm_stream()
    assert stream.priority < 0 if torch.cuda.is_available() else stream is None

    count = torch.cuda.get_device_properties(0).multi_processor_count if torch.cuda.is_available() else 1024
    for experts, top_k in [(rank.count, 1), (256, 8), (2048, 32)]:
        for buffer, least in [(first, 4), (second, min(64, count) if torch.cuda.is_available() else 4)]:
            sms = buffer.get_theoretical_num_sms(experts, top_k)
            assert type(sms) is int and sms % 2 == 0 and least <= sms <= count
    refused(
        "num_scaleout_topk", first.get_theoretical_num_sms, {"num_experts": 8, "num_topk": 2, "num_scaleout_topk": 1}
    )
    assert [first.get_theoretical_num_qps(sms) for sms in (2, 64)] == [33, first.num_allocated_qps]
    assert [second.get_theoretical_num_qps(sms) for sms in (4, 64)] == [4, 9]
    few = v2_buffer(rank, num_allocated_qps=5)
    assert few.num_allocated_qps == few.get_theoretical_num_qps(4) == 5

    with pytest.raises(AssertionError, match="explicitly_destroy"):
        first.destroy()
    for buffer in (second, few, second):
        buffer.destroy()
        assert buffer.runtime is None
    with pytest.raises(RuntimeError, match="destroy"):
        Elastic(rank).dispatch(second)


def wrong_sizes(rank):
    for word, sizes in [
        ("num_bytes", {"num_bytes": MIB}),
        ("num_bytes", {"num_bytes": 0}),
        ("num_cpu_bytes", {"num_bytes": 4 * MIB, "num_cpu_bytes": MIB}),
        ("num_bytes|num_cpu_bytes", {"num_cpu_bytes": 2 * MIB, "num_max_tokens_per_rank": 8, "hidden": 256}),
    ]:
        refused(word, ElasticBuffer, {"group": dist.group.WORLD} | sizes)


def refused_by_all(rank):
    buffer, case = v2_buffer(rank), Elastic(rank, [9] * rank.count)
    x, ids, weights, counts = case.x, case.ids, case.weights, case.here(ints([0] * case.held))
    handle, rows, expanded = case.there_and_back(buffer), case.outputs(), case.there_and_back(buffer, EXPANDED)
    dispatch = [{"x": wrong} for wrong in ([1.0], x[None], x[:, :71], x.to("meta"))]
    dispatch += [{"topk_idx": wrong} for wrong in (None, weights, ids[1:], ids[:, 0])]
    dispatch += [{"topk_weights": wrong} for wrong in (weights.double(), weights[:, 1:], weights[1:])]
    dispatch += [{"topk_idx": ids.repeat(1, 9), "topk_weights": weights.repeat(1, 9)}]
    dispatch += [{"num_experts": wrong} for wrong in (None, 0, case.experts + 1)]
    dispatch += [{"cumulative_local_expert_recv_stats": wrong} for wrong in (counts[1:], counts.long())]
    dispatch += [{"num_max_tokens_per_rank": 8}, {"expert_alignment": -1}, {"do_zero_padding": True}]
    dispatch += [{"previous_event": buffer.capture(), "allocate_on_comm_stream": False}]
    cached = [{"x": x[1:]}, {"handle": (1, 2)}, {"topk_idx": ids}, {"topk_weights": weights[:, 1:]}]
    cached += [{"cumulative_local_expert_recv_stats": counts}, {"do_cpu_sync": True}, {"do_expand": True}]
    cached += [{"num_experts": 2 * case.experts}, {"expert_alignment": 2}, {"num_max_tokens_per_rank": MOST + 1}]
    combine = [{"x": wrong} for wrong in (rows[1:], torch.cat([rows, rows]), rows.view(torch.int16), rows[:, :68])]
    combine += [{"handle": None}, {"bias": x[1:]}, {"bias": x.float()}, {"bias": (x, x, x)}]
    gradients = case.gradients()
    combine += [{"topk_weights": wrong} for wrong in (gradients[1:], gradients[:, 0], gradients.double())]
    combine += [{"previous_event": buffer.capture(), "allocate_on_comm_stream": False}]
    for function, usual, changes in [
        (buffer.dispatch, case.arguments, dispatch),
        (buffer.dispatch, {"x": x, "handle": handle}, cached),
        (buffer.dispatch, {"x": x, "handle": expanded}, [{"do_expand": False}]),
        (buffer.combine, {"x": rows, "handle": handle}, combine),
        (buffer.combine, {"x": case.outputs(EXPANDED), "handle": expanded}, [{"topk_weights": gradients}]),
    ]:
        for number, change in enumerate(changes):
            with named(f"change {number} of {list(usual)}"):
                refused("|".join(change), function, usual | change)
                if number % 2:
                    case.check_combine(buffer, handle)
        case.there_and_back(buffer, EXPANDED)
    for scales in (weights[1:], weights.half()):
        refused("x|sf|scales", buffer.dispatch, case.arguments | {"x": (x.view(FP8), scales)})
    assert not counts.any()
    buffer.destroy()

    buffer = v2_buffer(rank, num_max_tokens_per_rank=0, allow_multiple_reduction=False)
    refused("num_max_tokens_per_rank", buffer.dispatch, case.arguments | {"num_max_tokens_per_rank": None})
    back = {"x": case.outputs(EXPANDED), "handle": case.there_and_back(buffer, EXPANDED)}
    refused("topk_weights", buffer.combine, back | {"topk_weights": case.gradients(EXPANDED)})
    case.check_combine(buffer, back["handle"], EXPANDED)
    buffer.destroy()


def peers_that_never_come(rank):
    buffer, case = v2_buffer(rank, num_cpu_timeout_secs=1, num_gpu_timeout_secs=1), Elastic(rank)
    if rank.number == 0:
        start = time.monotonic()
        with pytest.raises(RuntimeError, match=r"rank \d did not reach"):
            case.dispatch(buffer)
            buffer.runtime.check()
        assert 0.9 < time.monotonic() - start < 9
    meet(rank)
    buffer.destroy()


def wait(result):
    if result[-1].event is not None:
        result[-1].current_stream_wait()
    return result


def quantised(case, fp8, *formats):
    """Every rank's `x`, and this rank's own on its device."""
    sent = [cast_as(batch.x, *formats) if fp8 else batch.x for batch in case.batches]
    return sent, tuple(map(case.here, sent[case.rank.number])) if fp8 else case.x


def vllm(rank):
    for fp8 in (False, True):
        buffer = deep_ep.ElasticBuffer(
            group=dist.group.WORLD,
            num_max_tokens_per_rank=MOST,
            hidden=256,
            num_topk=4,
            use_fp8_dispatch=fp8,
            allow_hybrid_mode=False,
            prefer_overlap_with_compute=False,
            allow_multiple_reduction=not fp8,
            **timeouts(rank),
            explicitly_destroy=True,
        )
        assert buffer.get_theoretical_num_sms(num_experts=5 * rank.count, num_topk=4) >= 4
        for prefill, most in [(True, MOST), (False, 1), (False, 2), (False, 16), (True, MOST)]:
            case = Elastic(rank, None if prefill else [most] * rank.count, 256, most=most, hybrid=False, seed=most)
            (sent, x), mode = quantised(case, fp8), Mode(prefill, prefill)
            result = buffer.dispatch(
                x=x,
                topk_idx=case.ids,
                topk_weights=case.weights,
                num_experts=case.experts,
                num_max_tokens_per_rank=most,
                do_expand=prefill,
                do_cpu_sync=prefill,
                async_with_compute_stream=False,
            )
            assert result[4].event is None
            case.check_dispatch(result, mode, sent)
            if not prefill:
                result[1].add_(case.local.start + 1)
            y, _, event = buffer.combine(
                x=case.outputs(mode),
                handle=result[3],
                topk_weights=None,
                async_with_compute_stream=fp8,
                allocate_on_comm_stream=fp8,
            )
            if event.event is not None:
                event.current_stream_wait()
            same(y, case.combined(mode, multiple_reduction=not fp8))
        buffer.destroy()


def sglang(rank):
    buffer = ElasticBuffer(
        dist.group.WORLD,
        num_max_tokens_per_rank=MOST,
        hidden=1024,
        num_topk=4,
        use_fp8_dispatch=True,
        allow_hybrid_mode=False,
        sl_idx=0,
        prefer_overlap_with_compute=False,
    )
    assert buffer.num_bytes > 0
    for seed, (expand, sync, packed) in enumerate([(False, True, False), (True, True, True), (True, False, True)]):
        case, mode = Elastic(rank, hidden=1024, hybrid=False, seed=seed), Mode(expand, sync, 128)
        sent, (data, scales) = quantised(case, True, packed, packed)
        if packed:
            scales = scales.new_empty(2, reference.up(len(data), 4)).T[: len(data)].copy_(scales)
        result = buffer.dispatch(
            (data, scales),
            topk_idx=case.ids,
            topk_weights=case.weights,
            num_experts=case.experts,
            num_max_tokens_per_rank=MOST,
            expert_alignment=128,
            num_sms=0 if sync else 16,
            use_tma_aligned_col_major_sf=packed,
            do_cpu_sync=sync,
            do_expand=expand,
        )
        case.check_dispatch(wait(result), mode, sent, column_major=packed)
        y, weights, _ = wait(buffer.combine(case.outputs(mode), handle=result[3], topk_weights=result[2]))
        same(y, case.combined(mode))
        same(weights, case.selected(case.own.weights), "combined_topk_weights")
    return buffer


def megatron(rank):
    """Two layers forward and then backward. The second is wider, so the buffer is replaced between them."""
    group, layers = dist.group.WORLD, []

    def call(method, flag, *arguments, **options):
        previous = buffer.capture() if flag else None
        options |= {"previous_event": previous, "async_with_compute_stream": flag, "allocate_on_comm_stream": flag}
        result = method(*arguments, **options)
        if flag:
            result[-1].current_stream_wait()
        return result

    for flag, hidden, most, alignment in [(False, 256, MOST, 1), (True, 2048, 256, 16)]:
        sizes = {"num_max_tokens_per_rank": most, "hidden": hidden, "num_topk": 4}
        size = ElasticBuffer.get_buffer_size_hint(group, **sizes)
        buffer = ElasticBuffer(group, num_bytes=size, **sizes)
        assert (buffer.group, buffer.num_bytes, buffer.num_max_tokens_per_rank) == (group, size, most)
        case, mode = Elastic(rank, hidden=hidden, most=most, seed=int(flag)), Mode(expert_alignment=alignment)
        options = {name: value for name, value in case.arguments.items() if name != "x"}
        result = call(buffer.dispatch, flag, case.x, **options, expert_alignment=alignment, num_sms=12 * flag)
        case.check_dispatch(result, mode)
        handle = result[3]
        y = call(buffer.combine, flag, case.outputs(), handle=handle, num_sms=handle.num_sms)[0]
        same(y, case.combined())
        layers.append((flag, case, mode, handle))
    for flag, case, mode, handle in reversed(layers):
        options = {"handle": handle, "num_sms": handle.num_sms}
        result = call(buffer.dispatch, flag, -case.x, **options)
        case.check_dispatch(result, mode, [-batch.x for batch in case.batches], None)
        y, weights, _ = call(buffer.combine, flag, case.outputs(), topk_weights=case.gradients(), **options)
        same(y, case.combined())
        same(weights, case.selected(), "the weights' gradient")


def torchtitan(rank):
    group, sizes = dist.group.WORLD, {"num_max_tokens_per_rank": MOST, "hidden": 256, "num_topk": 4}
    size = ElasticBuffer.get_buffer_size_hint(group, **sizes, use_fp8_dispatch=False)
    buffer = ElasticBuffer(
        group, num_bytes=size, **sizes, use_fp8_dispatch=False, deterministic=True, explicitly_destroy=True
    )
    assert (buffer.group, buffer.num_bytes, buffer.num_max_tokens_per_rank) == (group, size, MOST)
    assert buffer.deterministic
    for training in (True, False):
        case, mode = Elastic(rank, hidden=256, seed=int(training)), PLAIN if training else Mode(True, False)
        sms = buffer.get_theoretical_num_sms(case.experts, 4)
        result = buffer.dispatch(
            case.x,
            topk_idx=case.ids,
            topk_weights=case.weights,
            num_experts=case.experts,
            num_max_tokens_per_rank=MOST,
            num_sms=sms,
            do_expand=not training,
            do_cpu_sync=training,
        )
        case.check_dispatch(result, mode)
        handle = result[3]
        assert handle.num_sms == sms
        y, _, event = buffer.combine(case.outputs(mode), handle=handle, async_with_compute_stream=True)
        event.current_stream_wait()
        same(y, case.combined(mode))
        if training:
            result = buffer.dispatch(-case.x, handle=handle, num_sms=handle.num_sms, do_cpu_sync=False)
            case.check_dispatch(result, mode, [-batch.x for batch in case.batches], None)
            y, weights, _ = buffer.combine(case.outputs(), handle=handle, topk_weights=case.gradients())
            same(y, case.combined())
            same(weights, case.selected(), "the weights' gradient")


CALLERS = [vllm, sglang, megatron, torchtitan]
