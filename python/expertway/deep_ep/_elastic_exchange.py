"""V2's dispatch and combine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _streams
from .._runtime._tensors import reinterpret
from ..distributed._options import Capacity, CombineOptions, SendOptions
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
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    recv_src_metadata: Tensor
    token_metadata_at_forward: Tensor | None = None
    channel_linked_list: Tensor | None = None


class _Layout(NamedTuple):
    """How a dispatch lays out its results. The native module reads it by name."""

    top_k: int
    expands: bool
    has_weights: bool
    zero_padding: bool
    column_major: bool
    # For a new handle: the ranks, the local experts, the most tokens of a rank, and any tally.
    records: tuple[int, int, int, Tensor | None] | None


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
    if (given := tensor.shape[0]) >= rows:
        return tensor if given == rows else tensor[:rows]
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
                top_k = _checks.slots("topk_idx", topk_idx, device, payload.tokens)
                experts, most, alignment = self._resolve(payload.tokens, **sizes)
                held = experts // self.num_ranks
                _checks.written("cumulative_local_expert_recv_stats", stats, device, torch.int32, (held,))
                require(
                    not (syncs and _streams.is_capturing(device)),
                    "`do_cpu_sync` is on, but a CUDA graph cannot wait for the counts; set it to False",
                )
                routing = Routing(ELASTIC, device, payload.tokens, top_k, by_expert=expands)
                records = self.num_ranks, held, most, stats
            else:
                routing, records = call.routing_of(handle), None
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
            column_major = bool(use_tma_aligned_col_major_sf) and payload.scales is not None
            layout = _Layout(
                routing.top_k, expands, topk_weights is not None, bool(do_zero_padding), column_major, records
            )
            if handle is not None:
                extras = SendOptions(call.link.options, label=payload.label)
                sent = call.dispatch(routing, payload.sent, extras, weights=topk_weights)
                received = _receive(sent, scope, routing, (payload, layout), epilogue)[0]
            else:
                assert topk_idx is not None
                own_ids = scope.keep(topk_idx.to(torch.int64, copy=True)) if do_handle_copy else topk_idx
                worst = self.num_ranks * most
                worst_rows = up(worst * min(top_k, held) + (alignment - 1) * held, alignment)
                capacity = None if syncs else Capacity(most, most, worst, worst_rows if expands else worst)
                extras = SendOptions(call.link.options, experts, capacity, alignment, payload.label)
                with self._waiting_on_the_host(call) if syncs else nullcontext():
                    sent = call.dispatch(
                        routing, payload.sent, extras, topk_idx, topk_weights, alignment=alignment if expands else None
                    )
                    received, recorded, counts = _receive(sent, scope, routing, (payload, layout), epilogue)
                handle = _new_handle(routing, (experts, alignment, most, sms), own_ids, recorded, counts, worst_rows)
                if self.num_scaleup_ranks < self.num_ranks:
                    _fold_by_position(scope, handle, self.num_scaleup_ranks)
        return *received, handle, call.event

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
            _checks.summands(x, call.device, (rows, "hidden"))
            if routing.by_expert and x.shape[0] < (used := routing.used_rows):
                raise ArgumentError(f"`x` has {len(x)} rows, but must have the {used} that the `handle` uses")
            biases, carried = _checks.biases(bias, x, routing.tokens), None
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
            if topk_weights is not None:
                carried = _with_rows(scope, topk_weights, routing.rows), routing.top_k
            flat = not (self.allow_hybrid_mode and self.allow_multiple_reduction)
            terms = "slots" if per_slot else "ranks_by_slot"
            extras = CombineOptions(call.link.options, selects=True, flat=flat, by_node=True)
            sent = call.combine(
                routing, _with_rows(scope, x, routing.rows), terms, extras, biases=biases, carried=carried
            )
            if epilogue:
                epilogue._make_wait(scope.stream)
            sent.receive()
        return sent.out, sent.carried, call.event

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


def _receive(
    sent: _native.Dispatching,
    scope: StreamScope,
    routing: Routing,
    like: tuple[Payload, _Layout],
    epilogue: EventHandle | None,
) -> tuple[_native.Results, list[Tensor], list[int]]:
    """The results, the tensors of a new handle, and each local expert's count if the host has waited."""
    routing.rows, tokens, counts = sent.arrive()
    outputs, received, recorded = _native.DispatchOutputs.elastic(scope, like[0], routing.rows, tokens, like[1])
    if epilogue:
        epilogue._make_wait(scope.stream)
    route = sent.receive(scope, outputs)
    routing.route = routing.route or route
    return received, recorded, counts


def _new_handle(
    routing: Routing,
    sizes: tuple[int, int, int, int],
    ids: Tensor,
    recorded: list[Tensor],
    counts: list[int],
    worst_rows: int,
) -> EPHandle:
    """`counts` is empty unless the host has waited."""
    (rank_ends, expert_ends, unaligned, sources), alignment, end = recorded, sizes[1], 0
    padded = counts if alignment == 1 else [up(count, alignment) for count in counts]
    for count, rows in zip(counts, padded, strict=True):
        if count:
            routing.used_rows, end = end + count, end + rows
    tensors = ids, rank_ends, expert_ends, unaligned, reinterpret(rank_ends, (routing.tokens, routing.top_k), (0, 0))
    arrived = sources.shape[0], end if counts else worst_rows, padded, sources
    return EPHandle(routing.by_expert, *sizes, *tensors, routing, *arrived)
