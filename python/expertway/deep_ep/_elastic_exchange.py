"""V2's dispatch and combine."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._runtime import _streams
from ..distributed._options import Capacity, CombineOptions, RecvBuffers, RecvOptions, SendOptions
from . import _checks
from ._call import Call, Routing
from ._checks import ArgumentError, require, up
from ._payload import Payload, Rows, first_of
from ._runtime import Owner
from ._stream_scope import StreamScope, Timing
from .utils.event import EventHandle, EventOverlap, _handle_of

ELASTIC = "V2"
_MAX_ALIGNMENT = 2**16


@dataclass(eq=False, repr=False)
class EPHandle:
    """What a dispatch has found. Changing a field does not change where later calls send rows."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    num_unaligned_recv_tokens_per_expert: Tensor
    dst_buffer_slot_idx: Tensor
    _routing: Routing
    num_recv_tokens: int = field(init=False)
    num_expanded_tokens: int = field(init=False)
    num_recv_tokens_per_expert_list: list[int] = field(init=False)
    recv_src_metadata: Tensor = field(init=False)
    token_metadata_at_forward: Tensor | None = None
    channel_linked_list: Tensor | None = None


def _event(name: str, event: object) -> EventHandle | None:
    if event is not None and not isinstance(event, (EventHandle, EventOverlap)):
        raise ArgumentError(f"`{name}` is of type {type(event).__name__}, but must be an EventHandle or None")
    return _handle_of(event)


def _timing(previous_event: object, is_async: bool, allocate_on_comm_stream: bool) -> Timing:
    previous = _event("previous_event", previous_event)
    require(not previous or allocate_on_comm_stream, "`previous_event` is given, but needs `allocate_on_comm_stream`")
    holds = os.environ.get("EP_AVOID_RECORD_STREAM", "0") not in ("", "0")
    return Timing(previous, bool(is_async), bool(allocate_on_comm_stream), holds)


def _with_rows(scope: StreamScope, tensor: Tensor, rows: int) -> Tensor:
    """`tensor` with that many rows. Any that it lacks are NaN, in case they are not the unused ones."""
    if len(tensor) >= rows:
        return tensor if len(tensor) == rows else tensor[:rows]
    whole = scope.empty((rows, *tensor.shape[1:]), tensor.dtype)
    scope.tensors.append(tensor)
    whole[: len(tensor)], whole[len(tensor) :] = tensor.detach(), torch.nan
    return whole


class ElasticExchange(Owner):
    num_ranks: int
    num_max_tokens_per_rank: int
    num_scaleup_ranks: int
    allow_hybrid_mode: bool
    allow_multiple_reduction: bool
    _usual_sms: int
    _host_seconds: float

    @torch.compiler.disable
    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Sends each token to the ranks of its experts, or along the routing of an earlier `handle`.

        A token gets one row on each such rank or, with `do_expand`, one for each expert. Returns the rows, their local
        ids and weights, a handle and an event. Without `do_cpu_sync` they have worst-case sizes.
        """
        with Call(self._live(), ELASTIC, first_of(x)) as call:
            device, stats = call.device, cumulative_local_expert_recv_stats
            sizes = {
                "num_experts": num_experts,
                "num_max_tokens_per_rank": num_max_tokens_per_rank,
                "expert_alignment": expert_alignment,
            }
            syncs, expands = (handle is None) if do_cpu_sync is None else bool(do_cpu_sync), bool(do_expand)
            if handle is None:
                payload = Payload(x, device)
                ids = _checks.slots("topk_idx", topk_idx, device, payload.tokens)
                experts, most, alignment = self._resolve(payload.tokens, **sizes)
                held = experts // self.num_ranks
                _checks.written("cumulative_local_expert_recv_stats", stats, device, torch.int32, (held,))
                require(
                    not (syncs and _streams.is_capturing(device)),
                    "`do_cpu_sync` is on, but a CUDA graph cannot wait for the counts; set it to False",
                )
                routing = Routing(ELASTIC, device, payload.tokens, ids.shape[1], by_expert=expands)
            else:
                routing = call.routing_of(handle)
                _check_cached(
                    handle, sizes, expands, syncs, topk_idx=topk_idx, cumulative_local_expert_recv_stats=stats
                )
                payload = Payload(x, device, routing.tokens)
            if topk_weights is not None:
                _checks.tensor("topk_weights", topk_weights, device, _checks.FLOAT32, (routing.tokens, routing.top_k))
            require(expands or not do_zero_padding, "`do_zero_padding` is set, but needs `do_expand`")
            sms = _checks.integer("num_sms", num_sms, 0) or (self._usual_sms if handle is None else handle.num_sms)
            epilogue = _event("previous_event_before_epilogue", previous_event_before_epilogue)

            scope = call.start(_timing(previous_event, async_with_compute_stream, allocate_on_comm_stream), sms)
            rows, scales = payload.read(scope)
            inputs = rows, scope.optional("topk_idx", topk_idx), scope.optional("topk_weights", topk_weights), scales

            def allocate_recv(count: int, *_: object) -> RecvBuffers:
                shape = (count,) if expands else (count, routing.top_k)
                block = up(count, 4) if use_tma_aligned_col_major_sf and scales else None
                buffers = payload.allocate_recv(
                    scope, count, ids=None if expands else shape, weights=inputs[2] and shape, scale_block=block
                )
                style = RecvOptions(scale_block=block or 0, all_weights=not expands, leaves_gaps=not do_zero_padding)
                if epilogue:
                    epilogue._make_wait(scope.stream)
                return buffers._replace(extras=style)

            if handle is not None:
                call.dispatch(routing, inputs, SendOptions(call.link.options, label=payload.label))(allocate_recv)
            else:
                own_ids = scope.keep(ids.to(torch.int64, copy=True)) if do_handle_copy else ids
                handle = self._new_handle(scope, routing, (experts, alignment, most, sms), own_ids)
                worst = handle.num_recv_tokens
                worst_rows = handle.num_expanded_tokens if expands else worst
                capacity = None if syncs else Capacity(most, most, worst, worst_rows)
                extras = SendOptions(call.link.options, experts, capacity, alignment, label=payload.label)
                with self._waiting_on_the_host(call) if syncs else nullcontext():
                    receive = call.dispatch(routing, inputs, extras, alignment=alignment if expands else None)
                    receive(lambda rows, *arrived: _record(scope, handle, allocate_recv(rows), stats, *arrived))
                if self.num_scaleup_ranks < self.num_ranks:
                    _fold_by_position(scope, handle, self.num_scaleup_ranks)
        return *payload.received, handle, call.event

    @torch.compiler.disable
    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sends rows back, and sums them for each token in slot order. Each slot also gets its own weight."""
        with Call(self._live(), ELASTIC, x) as call:
            routing = call.routing_of(handle)
            rows = "rows" if routing.by_expert else routing.rows
            hidden = _checks.summands(x, call.device, (rows, "hidden")).shape[1]
            if routing.by_expert and x.shape[0] < (used := routing.used_rows):
                raise ArgumentError(f"`x` has {len(x)} rows, but must have the {used} that the `handle` uses")
            biases, selected, carried = _checks.biases(bias, x, routing.tokens), None, None
            per_slot = routing.by_expert and not self.allow_multiple_reduction
            if topk_weights is not None:
                require(
                    not per_slot, "`topk_weights` is given with expanded rows, but needs `allow_multiple_reduction`"
                )
                shape = (len(x),) if routing.by_expert else (routing.rows, routing.top_k)
                _checks.tensor("topk_weights", topk_weights, call.device, _checks.FLOAT32, shape)
            sms = _checks.integer("num_sms", num_sms, 0) or handle.num_sms
            epilogue = _event("previous_event_before_epilogue", previous_event_before_epilogue)

            scope = call.start(_timing(previous_event, async_with_compute_stream, allocate_on_comm_stream), sms)
            out = scope.empty((routing.tokens, hidden), x.dtype)
            if topk_weights is not None:
                selected = scope.empty((routing.tokens, routing.top_k), torch.float32)
                given = scope.read("topk_weights", _with_rows(scope, topk_weights, routing.rows))
                carried = given, scope.describe("combined_topk_weights", selected)
            flat = not (self.allow_hybrid_mode and self.allow_multiple_reduction)
            terms = "slots" if per_slot else "ranks_by_slot"
            extras = CombineOptions(call.link.options, carried=carried, selects=True, flat=flat, by_node=True)
            receive = call.combine(routing, _with_rows(scope, x, routing.rows), out, terms, extras, biases=biases)
            if epilogue:
                epilogue._make_wait(scope.stream)
            receive()
        return out, selected, call.event

    def _resolve(
        self, tokens: int, num_experts: int | None, num_max_tokens_per_rank: int | None, expert_alignment: int | None
    ) -> tuple[int, int, int]:
        most = self.num_max_tokens_per_rank if num_max_tokens_per_rank is None else num_max_tokens_per_rank
        alignment = 1 if expert_alignment is None else expert_alignment
        return (
            _checks.expert_count(num_experts, self.num_ranks),
            _checks.integer("num_max_tokens_per_rank", most, tokens, 2**31 // self.num_ranks - 1),
            _checks.integer("expert_alignment", alignment, most=_MAX_ALIGNMENT),
        )

    def _new_handle(
        self, scope: StreamScope, routing: Routing, sizes: tuple[int, int, int, int], ids: Tensor
    ) -> EPHandle:
        """With worst-case counts."""
        (experts, alignment, most, _), ranks = sizes, self.num_ranks
        held = experts // ranks
        rank_ends, expert_ends, counts = (scope.empty((size,), torch.int32) for size in (ranks, held, held))
        places = rank_ends.as_strided(ids.shape, (0, 0))
        handle = EPHandle(routing.by_expert, *sizes, ids, rank_ends, expert_ends, counts, places, routing)
        handle.num_recv_tokens = ranks * most
        handle.num_expanded_tokens = up(ranks * most * min(routing.top_k, held) + (alignment - 1) * held, alignment)
        return handle

    @contextmanager
    def _waiting_on_the_host(self, call: Call) -> Iterator[None]:
        usual = self._live().timeout
        call.link.native.set_timeout(min(usual, self._host_seconds))
        try:
            yield
        finally:
            call.link.native.set_timeout(usual)


def _check_cached(handle: EPHandle, sizes: dict[str, Any], expands: bool, syncs: bool, **absent: object) -> None:
    for name, value in absent.items():
        if value is not None:
            raise ArgumentError(f"`{name}` is given, but must be None with a `handle`")
    require(not syncs, "`do_cpu_sync` is set, but a `handle` leaves nothing to wait for")
    require(expands == handle._routing.by_expert, f"`do_expand` is {expands}, but must be that of the `handle`")
    for name, value in sizes.items():
        if value is not None and value != (own := getattr(handle, name)):
            raise ArgumentError(f"`{name}` is {value}, but must be that of the `handle`, {own}")


def _fold_by_position(scope: StreamScope, handle: EPHandle, positions: int) -> None:
    """Turns the sums over source ranks into those over their places in a node."""
    ends, folded = handle.psum_num_recv_tokens_per_scaleup_rank, scope.empty((positions,), torch.int32)
    scope.follow()
    with nullcontext() if scope.stream is None else torch.cuda.stream(scope.stream):
        counts = ends.diff(prepend=ends.new_zeros(1)).view(-1, positions)
        folded.copy_(counts.sum(dim=0).cumsum(dim=0))
    handle.psum_num_recv_tokens_per_scaleup_rank = folded


def _record(
    scope: StreamScope, handle: EPHandle, buffers: RecvBuffers, tally: Tensor | None, tokens: int, counts: list[int]
) -> RecvBuffers:
    """Completes a new handle, and has its tensors written. `counts` is empty unless the host has waited."""
    handle.num_recv_tokens, end = tokens, 0
    handle.num_recv_tokens_per_expert_list = [up(count, handle.expert_alignment) for count in counts]
    for count, padded in zip(counts, handle.num_recv_tokens_per_expert_list, strict=True):
        handle._routing.used_rows = end + count if count else handle._routing.used_rows
        handle.num_expanded_tokens = end = end + padded
    handle.recv_src_metadata = scope.empty((tokens, handle._routing.top_k + 2), torch.int32)
    assert buffers.extras is not None
    records = buffers.extras._replace(
        tally=scope.optional("tally", tally),
        rank_ends=scope.describe("rank_ends", handle.psum_num_recv_tokens_per_scaleup_rank),
        expert_ends=scope.describe("expert_ends", handle.psum_num_recv_tokens_per_expert),
        sources=scope.describe("sources", handle.recv_src_metadata),
        batch_stride=handle.num_max_tokens_per_rank,
    )
    return buffers._replace(
        counts=scope.describe("counts", handle.num_unaligned_recv_tokens_per_expert), extras=records
    )
