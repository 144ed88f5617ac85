"""V1's normal mode."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native, _streams
from . import _checks
from ._call import Call, Way, no_slots
from ._checks import ArgumentError, require, up
from ._config import CARRIED_BYTES, Config
from ._extras import Receiving, Sending, Summing
from ._order import Order, Timing
from ._payload import Payload, Rows, first_of
from ._runtime import Owner
from .utils.event import EventOverlap, _handle_of

NORMAL = "normal"
# With more ranks than this, DeepEP counts tokens for each node and lays its handle out differently.
_NODE_RANKS = 8

Handle: TypeAlias = tuple[Any, ...]
Dispatched: TypeAlias = tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]


def second_of(handle: object) -> object:
    """The entry of a V1 handle that carries its way."""
    return handle[1] if isinstance(handle, tuple | list) and len(handle) > 1 else None


def _timing(previous_event: object, async_finish: bool, allocate_on_comm_stream: bool) -> Timing:
    timing = Timing(_handle_of(previous_event), bool(async_finish), bool(allocate_on_comm_stream))
    require(
        not timing.allocates_on_comm_stream or (timing.previous and timing.is_async),
        "`allocate_on_comm_stream` is set, but needs `previous_event` and `async_finish`",
    )
    return timing


class NormalMode(Owner):
    num_sms: int = 20
    group_size: int

    @torch.compiler.disable
    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Counts tokens for each rank and each eight ranks, and slots for each expert; marks where tokens go."""
        runtime, ranks = self._live(), self.group_size
        device, experts = runtime.device_of(topk_idx), _checks.expert_count(num_experts, ranks)
        tokens = _checks.slots("topk_idx", topk_idx, device, "tokens").shape[0]
        order = Order(device, runtime.stream, _timing(previous_event, async_finish, allocate_on_comm_stream))
        try:
            per_rank, per_expert = order.empty((ranks,), torch.int32), order.empty((experts,), torch.int32)
            per_node = order.empty((-(-ranks // _NODE_RANKS),), torch.int32) if ranks > _NODE_RANKS else None
            in_rank, ids = order.empty((tokens, ranks), torch.bool), order.read("topk_idx", topk_idx)
            outputs = (
                order.describe("per_rank", per_rank),
                None if per_node is None else order.describe("per_node", per_node),
                order.describe("per_expert", per_expert),
                order.describe("is_token_in_rank", in_rank, torch.uint8),
            )
            order.follow()
            _native.take_census(order.place, ids, outputs)
        except ValueError as error:
            raise ArgumentError(error) from None
        finally:
            event = order.leave()
        return per_rank, per_node, per_expert, in_rank, event

    @torch.compiler.disable
    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """Sends each token to the ranks that `is_token_in_rank` marks, or the way of an earlier `handle`.

        Returns the rows, their local ids and weights, each local expert's count, a handle and an event. The host waits
        for the counts, unless there is a handle or `num_worst_tokens`.
        """
        with self._normal_call(first_of(x)) as call:
            timing, sms = _timing(previous_event, async_finish, allocate_on_comm_stream), self._sms_of(config)
            if handle is None:
                layout = num_tokens_per_rank, is_token_in_rank, num_tokens_per_expert
                sizes = expert_alignment, num_worst_tokens
                results = self._dispatch_anew(call, x, layout, (topk_idx, topk_weights), sizes, timing, sms)
            else:
                require(
                    topk_idx is None and topk_weights is None,
                    "`topk_idx` or `topk_weights` is given, but must be None with a `handle`",
                )
                results = self._dispatch_again(call, x, handle, timing, sms), None, None, None, None
        return *results, call.event

    @torch.compiler.disable
    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Sends rows back, and sums them for each token in the order of ranks. `topk_weights` is summed likewise."""
        with self._normal_call(x) as call:
            way = call.way_of(second_of(handle))
            hidden = _checks.summands(x, call.device, (way.rows, "hidden")).shape[1]
            biases, summed, carried = _checks.biases(bias, x, way.tokens), None, None
            if topk_weights is not None:
                _checks.tensor("topk_weights", topk_weights, call.device, _checks.FLOAT32, (way.rows, "top_k"))
                _checks.integer("topk_weights.shape[1]", topk_weights.shape[1], most=_checks.MAX_TOP_K)
            order = call.start(_timing(previous_event, async_finish, allocate_on_comm_stream), self._sms_of(config))
            out = order.empty((way.tokens, hidden), x.dtype)
            if topk_weights is not None:
                summed = order.empty((way.tokens, topk_weights.shape[1]), torch.float32)
                carried = order.read("topk_weights", topk_weights), order.describe("combined_topk_weights", summed)
            call.combine(way, x, out, "ranks", Summing(call.link.watch, carried=carried), biases=biases)()
        return out, summed, call.event

    def internode_dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> Dispatched:
        """`dispatch`, without `num_worst_tokens`."""
        layout = num_tokens_per_rank, num_tokens_per_rdma_rank, is_token_in_rank, num_tokens_per_expert
        streams = previous_event, async_finish, allocate_on_comm_stream
        return self.dispatch(x, handle, *layout, topk_idx, topk_weights, expert_alignment, 0, config, *streams)

    internode_combine = combine

    def _normal_call(self, first: object) -> Call:
        runtime = self._live()
        require(NORMAL in runtime.latest, "`num_nvl_bytes` is 0, but normal mode needs a buffer with some")
        return Call(runtime, NORMAL, first)

    def _sms_of(self, config: Config | None) -> int:
        if config is None:
            return self.num_sms
        if not isinstance(config, Config):
            raise ArgumentError(f"`config` is of type {type(config).__name__}, but must be a Config or None")
        return config._sms

    def _dispatch_anew(
        self,
        call: Call,
        x: Rows,
        layout: tuple[Any, Any, Any],
        top_k_pair: tuple[Any, Any],
        sizes: tuple[int, int],
        timing: Timing,
        sms: int,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None]:
        (per_rank, in_rank, per_expert), (ids, weights) = layout, top_k_pair
        device, ranks, payload = call.device, self.group_size, Payload(x, call.device)
        _checks.tensor("num_tokens_per_rank", per_rank, device, _checks.INDICES, (ranks,))
        _checks.tensor("is_token_in_rank", in_rank, device, (torch.bool,), (payload.tokens, ranks))
        _checks.tensor("num_tokens_per_expert", per_expert, device, _checks.INDICES, ("experts",))
        experts = _checks.expert_count(per_expert.shape[0], ranks, "len(num_tokens_per_expert)")
        alignment = _checks.integer("expert_alignment", sizes[0])
        worst, top_k = _checks.integer("num_worst_tokens", sizes[1], 0), 0
        if ids is not None or weights is not None or worst:
            top_k = _checks.slots("topk_idx", ids, device, payload.tokens).shape[1]
            _checks.tensor("topk_weights", weights, device, _checks.FLOAT32, ids.shape)
        require(
            worst or not _streams.is_capturing(device),
            "`num_worst_tokens` is 0, but a CUDA graph cannot wait for the counts; give a bound on the rows",
        )

        order, way = call.start(timing, sms), Way(NORMAL, device, payload.tokens, top_k)
        rows, scales = payload.read(order)
        slots = order.optional("topk_idx", ids) or no_slots(payload.tokens)
        routes = order.read("is_token_in_rank", in_rank, dtype=torch.uint8), order.read("counts", per_expert)
        room = (max(worst, self._round_tokens(call, payload.hidden)), worst, worst, 0) if worst else None
        extras = Sending(call.link.watch, experts, room, destinations=routes)
        receive = call.dispatch(way, (rows, slots, order.optional("topk_weights", weights), scales), extras)
        ends, results = order.empty((ranks,), torch.int32), []

        def outputs(count: int, _dtype: int, _scales: int, _tokens: int, counts: list[int]) -> tuple[Any, Receiving]:
            way.rows, landing, sources = count, payload.land(order, count), order.empty((count,), torch.int32)
            pair = [order.empty((count, top_k), dtype) if top_k else None for dtype in (torch.int64, torch.float32)]
            results.append((landing.result, pair, counts, sources))
            views = [None if tensor is None else order.describe("top_k", tensor) for tensor in pair]
            records = Receiving(
                rank_ends=order.describe("ends", ends), source_tokens=order.describe("sources", sources)
            )
            return [landing.rows, landing.scales, *views, None, None], records

        receive(outputs)
        received, pair, counts, sources = results[0]
        handle = _handle(way, ends, sources, in_rank, max(sms // 2, 1))
        return received, pair[0], pair[1], [up(count, alignment) for count in counts], handle

    def _dispatch_again(self, call: Call, x: Rows, handle: Handle, timing: Timing, sms: int) -> Rows:
        way = call.way_of(second_of(handle))
        payload = Payload(x, call.device, way.tokens)
        order = call.start(timing, sms)
        (rows, scales), landing = payload.read(order), payload.land(order, way.rows)
        receive = call.dispatch(way, (rows, None, None, scales), Sending(call.link.watch))
        receive(lambda *_: ([landing.rows, landing.scales, None, None, None, None], None))
        return landing.result

    def _round_tokens(self, call: Call, hidden: int) -> int:
        """The largest batch that one round of a combine carries. Allowing for as many on other ranks costs nothing."""
        terms = min(self.group_size, _checks.MAX_TOP_K)
        return call.link.size // (2 * terms * (up(2 * hidden, 16) + CARRIED_BYTES))


def _handle(way: Way, ends: Tensor, sources: Tensor, in_rank: Tensor, channels: int) -> Handle:
    """Entries that are internal to DeepEP have its shapes, and no memory of their own."""
    ranks = len(ends)
    carrier = ends.as_strided((ranks, channels), (1, 0))
    carrier._way = way  # type: ignore[attr-defined]
    if ranks > _NODE_RANKS:
        return in_rank, carrier, carrier, carrier, carrier, carrier, ends, sources, carrier, carrier
    sums, queues = ends.as_strided((ranks, ranks), (1, 0)), ends.as_strided((way.tokens, ranks), (0, 1))
    return sums, carrier, carrier, sources, in_rank, queues
