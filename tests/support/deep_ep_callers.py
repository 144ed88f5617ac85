"""The calls of V1 that vLLM, SGLang and Megatron-Core make, as they make them. Each runs on every rank."""

import os
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist

from expertway import deep_ep
from expertway.deep_ep import Buffer, Config
from expertway.deep_ep.utils import EventHandle, EventOverlap
from support import deep_ep_reference as reference
from support.deep_ep_reference import MIB, LowLatency, Normal, cast_as, meet, same


def package(rank):
    assert not torch.cuda.is_initialized()
    group = dist.group.WORLD
    assert deep_ep.get_physical_domain_size(group) == deep_ep.get_logical_domain_size(group) == rank.domains()
    assert deep_ep.get_logical_domain_size(group, False) == (1, rank.count)


def vllm_normal(rank):
    buffer = deep_ep.Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=16 * MIB,
        num_rdma_bytes=0,
        low_latency_mode=False,
        num_qps_per_rank=1,
        explicitly_destroy=True,
    )
    deep_ep.Buffer.set_num_sms(12)
    for overlaps, fp8 in [(False, False), (True, True)]:
        case = Normal(rank, hidden=256, seed=fp8)
        sent = [cast_as(batch.x) if fp8 else batch.x for batch in case.batches]
        x, rows = tuple(map(case.here, sent[rank.number])) if fp8 else case.x, case.outputs()
        previous = deep_ep.Buffer.capture() if overlaps else None
        per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(
            topk_idx=case.ids,
            num_experts=case.experts,
            previous_event=previous,
            async_finish=False,
            allocate_on_comm_stream=False,
        )
        result = buffer.dispatch(
            x=x,
            handle=None,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=case.ids,
            topk_weights=case.weights,
            expert_alignment=1,
            config=deep_ep.Buffer.get_dispatch_config(rank.count),
            previous_event=previous,
            async_finish=overlaps,
            allocate_on_comm_stream=False,
        )
        if result[5].event is not None:
            result[5].current_stream_wait()
        case.check_dispatch(result, x=sent)
        result[1].add_(case.local.start)
        y, _, event = buffer.combine(
            x=rows,
            handle=result[4],
            topk_weights=None,
            config=deep_ep.Buffer.get_combine_config(rank.count),
            previous_event=deep_ep.Buffer.capture() if overlaps else None,
            async_finish=overlaps,
            allocate_on_comm_stream=False,
        )
        if event.event is not None:
            event.current_stream_wait()
        same(y, case.combined())
    buffer.destroy()


def vllm_low_latency(rank):
    experts, status = 5 * rank.count, torch.ones(rank.count, dtype=torch.int32, device=rank.device)
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=37, hidden=512, num_ranks=rank.count, num_experts=experts
    )
    buffer = deep_ep.Buffer(
        group=dist.group.WORLD,
        num_nvl_bytes=16 * MIB,
        num_rdma_bytes=size,
        low_latency_mode=True,
        num_qps_per_rank=5,
        explicitly_destroy=True,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        enable_shrink=not rank.spans_nodes,
    )
    for seed, (fp8, packed) in enumerate([(False, False), (True, False), (True, True)]):
        case, options = LowLatency(rank, hidden=512, seed=seed), {"round_scale": packed, "use_ue8m0": packed}
        result = buffer.low_latency_dispatch(
            case.x, case.ids, 37, experts, use_fp8=fp8, **options, async_finish=False, return_recv_hook=True
        )
        result[4]()
        case.check_dispatch(result, fp8, **options)
        inputs, out = (case.outputs(), case.ids, case.weights, result[2]), torch.empty_like(case.x)
        _, _, hook = buffer.low_latency_combine(
            *inputs, async_finish=False, zero_copy=False, return_recv_hook=fp8, out=out
        )
        if hook is not None:
            hook()
        same(out, case.combined())
        if rank.spans_nodes:
            continue
        buffer.low_latency_query_mask_buffer(status)
        assert not status.any()

        meet(rank)
        buffer.low_latency_update_mask_buffer((rank.number + 1) % rank.count, True)
        buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        buffer.runtime.check()
        meet(rank)
    buffer.destroy()


def sglang(rank):
    """One buffer goes from prefill in normal mode to decoding in low-latency mode, and back."""
    experts, hidden = 5 * rank.count, 1024
    configs = Buffer.get_dispatch_config(rank.count), Buffer.get_combine_config(rank.count)
    nvl = max(config.get_nvl_buffer_size_hint(2 * hidden, rank.count) for config in configs)
    rdma = max(config.get_rdma_buffer_size_hint(2 * hidden, rank.count) for config in configs)
    rdma = max(rdma, Buffer.get_low_latency_rdma_size_hint(37, hidden, rank.count, experts))
    options = {"low_latency_mode": True, "num_qps_per_rank": max(5, Buffer.num_sms // 2), "allow_mnnvl": True}
    buffer = Buffer(dist.group.WORLD, nvl, rdma, **options, use_fabric=False)
    assert buffer.group_size == rank.count and buffer.low_latency_mode
    tuned = Config(24, 8, 256, 6, 128), Config(num_sms=24, num_max_nvl_chunked_send_tokens=4)
    for flag in (False, True):
        sglang_normal(Normal(rank, hidden=hidden, seed=flag), buffer, tuned if flag else configs, flag)
        buffer.clean_low_latency_buffer(37, hidden, experts)
        sglang_low_latency(LowLatency(rank, hidden=hidden, seed=flag), buffer, flag)
    return buffer


def sglang_normal(case, buffer, configs, flag):
    sent = [cast_as(batch.x, True, True) if flag else batch.x for batch in case.batches]
    x, rows, alignment = case.x, case.outputs(), 128 if flag else 1
    if flag:
        data, scales = map(case.here, sent[case.rank.number])
        x = data, scales.new_empty(2, reference.up(len(data), 4)).T[: len(data)].copy_(scales)
    options = {"async_finish": flag, "allocate_on_comm_stream": flag}
    per_rank, per_node, per_expert, in_rank, previous = buffer.get_dispatch_layout(
        case.ids, case.experts, previous_event=Buffer.capture() if flag else None, **options
    )
    result = buffer.dispatch(
        x,
        topk_idx=case.ids,
        topk_weights=case.weights,
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        previous_event=previous,
        **options,
        expert_alignment=alignment,
        config=configs[0],
    )
    if flag:
        result[5].current_stream_wait()
    case.check_dispatch(result, alignment, x=sent)
    previous = Buffer.capture() if flag else None
    y, _, event = buffer.combine(rows, result[4], previous_event=previous, **options, config=configs[1])
    if flag:
        event.current_stream_wait()
    same(y, case.combined())


def sglang_low_latency(case, buffer, hooks):
    formats = {"use_fp8": True, "round_scale": hooks, "use_ue8m0": hooks}
    options = {"async_finish": not hooks, "return_recv_hook": hooks}
    result = buffer.low_latency_dispatch(case.x, case.ids, 37, case.experts, **formats, **options)
    result[4]() if hooks else result[3].current_stream_wait()
    case.check_dispatch(result, **formats)
    y, event, hook = buffer.low_latency_combine(
        x=case.outputs(), topk_idx=case.ids, topk_weights=case.weights, handle=result[2], **options
    )
    hook() if hooks else event.current_stream_wait()
    same(y, case.combined())


def megatron(rank):
    """Two layers forward and then backward. The second is wider, so the buffer is replaced between them."""
    group, buffer, layers = dist.group.WORLD, None, []
    Buffer.set_num_sms(16)

    def call(method, flag, *arguments, **options):
        previous = EventOverlap(EventHandle()) if flag else None
        options = {"previous_event": previous, "async_finish": flag, "allocate_on_comm_stream": flag} | options
        result = method(*arguments, **options)
        if flag and method != buffer.get_dispatch_layout:
            result[-1].current_stream_wait()
        return result

    for flag, hidden in [(False, 72), (True, 2048)]:
        configs = Buffer.get_dispatch_config(group.size()), Buffer.get_combine_config(group.size())
        nvl = max(config.get_nvl_buffer_size_hint(2 * hidden, group.size()) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(2 * hidden, group.size()) for config in configs)
        buffer = Buffer(group, nvl, rdma)
        assert (buffer.group, buffer.num_nvl_bytes, buffer.num_rdma_bytes) == (group, nvl, rdma)
        case = Normal(rank, hidden=hidden, seed=flag)
        *found, event = call(buffer.get_dispatch_layout, flag, case.ids, case.experts)
        options = dict(zip(case.layout, found, strict=True)) | {"previous_event": event}
        result = call(buffer.dispatch, flag, case.x, topk_idx=case.ids, topk_weights=case.weights, **options)
        case.check_dispatch(result)
        same(call(buffer.combine, flag, case.outputs(), handle=result[4])[0], case.combined())
        layers.append((flag, case, result))
    for flag, case, (_, _, weights, _, handle, _) in reversed(layers):
        gradients = [-batch.x for batch in case.batches]
        case.check_rows(call(buffer.dispatch, flag, -case.x, handle=handle)[0], gradients)
        y, summed, _ = call(buffer.combine, flag, case.outputs(), handle, topk_weights=weights)
        same(y, case.combined())
        same(summed, torch.where(case.ids >= 0, case.weights, 0), "the weights' gradient")


def with_a_short_timeout(rank, *, check):
    with mock.patch.dict(os.environ, EXPERTWAY_DEEP_EP_TIMEOUT="10" if rank.device == "cuda" else "30"):
        check(rank)


# `package` comes first, since it needs a process that has not started CUDA.
CALLERS = [package]
CALLERS += [partial(with_a_short_timeout, check=check) for check in (vllm_normal, vllm_low_latency, sglang, megatron)]
