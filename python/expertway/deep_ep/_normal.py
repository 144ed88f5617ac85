"""V1's normal mode."""

from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._runtime import _streams
from ..distributed._options import Capacity, CombineOptions, RecvBuffers, RecvOptions, SendOptions
from . import _checks
from ._call import Call, Routing, no_slots
from ._checks import ArgumentError, require, up
from ._config import CARRIED_BYTES, Config
from ._payload import Payload, Rows, first_of
from ._runtime import Owner
from ._stream_scope import StreamScope, Timing
from .utils.event import EventOverlap, _handle_of

NORMAL = "normal"
# With more ranks than this, DeepEP counts tokens for each node and lays its handle out differently.
_NODE_RANKS = 8
_ANY_BATCH = 2**30

Handle: TypeAlias = tuple[Any, ...]
Dispatched: TypeAlias = tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]


def second_of(handle: object) -> object:
    """The entry of a V1 handle that carries its routing."""
    return handle[1] if isinstance(handle, (tuple, list)) and len(handle) > 1 else None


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
        with StreamScope(
            device, runtime.stream, _timing(previous_event, async_finish, allocate_on_comm_stream)
        ) as scope:
            per_rank, per_expert = scope.empty((ranks,), torch.int32), scope.empty((experts,), torch.int32)
            per_node = scope.empty((-(-ranks // _NODE_RANKS),), torch.int32) if ranks > _NODE_RANKS else None
            in_rank, ids = scope.empty((tokens, ranks), torch.bool), scope.read("topk_idx", topk_idx)
            outputs = (
                scope.describe("per_rank", per_rank),
                None if per_node is None else scope.describe("per_node", per_node),
                scope.describe("per_expert", per_expert),
                scope.describe("is_token_in_rank", in_rank, torch.uint8),
            )
            scope.follow()
            _native.get_dispatch_layout(scope.context, ids, outputs)
        return per_rank, per_node, per_expert, in_rank, scope.event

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
        """Sends each token to the ranks that `is_token_in_rank` marks, or along the routing of an earlier `handle`.

        Returns the rows, their local ids and weights, each local expert's count, a handle and an event. The host waits
        for the counts, unless there is a handle or `num_worst_tokens`.
        """
        with self._normal_call(first_of(x)) as call:
            device, ranks = call.device, self.group_size
            timing = _timing(previous_event, async_finish, allocate_on_comm_stream)
            sms, top_k = self._sms_of(config), 0
            if handle is not None:
                require(
                    topk_idx is None and topk_weights is None,
                    "`topk_idx` or `topk_weights` is given, but must be None with a `handle`",
                )
                routing = call.routing_of(second_of(handle))
                payload = Payload(x, device, routing.tokens)
                call.start(timing, sms)
                _dispatch_cached(call, routing, payload)
                counts, handle = None, None
            else:
                payload = Payload(x, device)
                _checks.tensor("num_tokens_per_rank", num_tokens_per_rank, device, _checks.INDICES, (ranks,))
                in_rank = _checks.tensor(
                    "is_token_in_rank", is_token_in_rank, device, (torch.bool,), (payload.tokens, ranks)
                )
                per_expert = _checks.tensor(
                    "num_tokens_per_expert", num_tokens_per_expert, device, _checks.INDICES, ("experts",)
                )
                _checks.expert_count(per_expert.shape[0], ranks, "len(num_tokens_per_expert)")
                alignment = _checks.integer("expert_alignment", expert_alignment)
                worst = _checks.integer("num_worst_tokens", num_worst_tokens, 0)
                if topk_idx is not None or topk_weights is not None or worst:
                    top_k = _checks.slots("topk_idx", topk_idx, device, payload.tokens).shape[1]
                    _checks.tensor("topk_weights", topk_weights, device, _checks.FLOAT32, (payload.tokens, top_k))
                require(
                    worst or not _streams.is_capturing(device),
                    "`num_worst_tokens` is 0, but a CUDA graph cannot wait for the counts; give a bound on the rows",
                )
                call.start(timing, sms)
                routing = Routing(NORMAL, device, payload.tokens, top_k)
                counts, handle = _dispatch_uncached(
                    call, routing, payload, in_rank, per_expert, topk_idx, topk_weights, worst
                )
                counts = counts if alignment == 1 else [up(count, alignment) for count in counts]
        return *payload.received, counts, handle, call.event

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
        """Sends rows back, and sums them for each token in rank order. `topk_weights` is summed likewise."""
        with self._normal_call(x) as call:
            routing = call.routing_of(second_of(handle))
            hidden = _checks.summands(x, call.device, (routing.rows, "hidden")).shape[1]
            biases, summed, carried = _checks.biases(bias, x, routing.tokens), None, None
            if topk_weights is not None:
                _checks.tensor("topk_weights", topk_weights, call.device, _checks.FLOAT32, (routing.rows, "top_k"))
                _checks.integer("topk_weights.shape[1]", topk_weights.shape[1], most=_checks.MAX_TOP_K)
            scope = call.start(_timing(previous_event, async_finish, allocate_on_comm_stream), self._sms_of(config))
            out = scope.empty((routing.tokens, hidden), x.dtype)
            if topk_weights is not None:
                summed = scope.empty((routing.tokens, topk_weights.shape[1]), torch.float32)
                carried = scope.read("topk_weights", topk_weights), scope.describe("combined_topk_weights", summed)
            call.combine(routing, x, out, "ranks", CombineOptions(call.link.options, carried=carried), biases=biases)()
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


def _dispatch_uncached(
    call: Call,
    routing: Routing,
    payload: Payload,
    in_rank: Tensor,
    per_expert: Tensor,
    ids: Tensor | None,
    weights: Tensor | None,
    worst: int,
) -> tuple[list[int], Handle]:
    scope, ranks, capacity = call.scope, in_rank.shape[1], None
    if worst:
        # Nothing bounds the other ranks' batches, but one that needs no more rounds than these costs nothing.
        sum_bytes = up(2 * payload.hidden, 16) + CARRIED_BYTES
        one_round = call.link.size // (2 * min(ranks, _checks.MAX_TOP_K) * sum_bytes)
        capacity = Capacity(_ANY_BATCH, max(-(-worst // ranks), one_round), worst, worst)
    rows, scales = payload.read(scope)
    slots = scope.optional("topk_idx", ids) or no_slots(routing.tokens, scope.context[0])
    inputs = rows, slots, scope.optional("topk_weights", weights), scales
    routes = scope.read("is_token_in_rank", in_rank, dtype=torch.uint8), scope.read("counts", per_expert)
    ends, found = scope.empty((ranks,), torch.int32), []

    def allocate_recv(count: int, _tokens: int, counts: list[int]) -> RecvBuffers:
        shape, sources = (count, routing.top_k) if routing.top_k else None, scope.empty((count,), torch.int32)
        found.append((counts, sources))
        records = RecvOptions(rank_ends=scope.describe("ends", ends), source_tokens=scope.describe("sources", sources))
        return payload.allocate_recv(scope, count, ids=shape, weights=shape)._replace(extras=records)

    extras = SendOptions(call.link.options, per_expert.shape[0], capacity, None, routes, payload.label)
    call.dispatch(routing, inputs, extras)(allocate_recv)
    ((counts, sources),) = found
    return counts, _handle(routing, ends, sources, in_rank, max(scope.sms // 2, 1))


def _dispatch_cached(call: Call, routing: Routing, payload: Payload) -> None:
    (rows, scales), buffers = payload.read(call.scope), payload.allocate_recv(call.scope, routing.rows)
    extras = SendOptions(call.link.options, label=payload.label)
    call.dispatch(routing, (rows, None, None, scales), extras)(lambda *_: buffers)


def _handle(routing: Routing, ends: Tensor, sources: Tensor, in_rank: Tensor, channels: int) -> Handle:
    """Entries that are internal to DeepEP have its shapes, and no memory of their own."""
    ranks = ends.shape[0]
    carrier = ends.as_strided((ranks, channels), (1, 0))
    carrier._routing = routing  # type: ignore[attr-defined]
    if ranks > _NODE_RANKS:
        return in_rank, carrier, carrier, carrier, carrier, carrier, ends, sources, carrier, carrier
    sums, queues = ends.as_strided((ranks, ranks), (1, 0)), ends.as_strided((routing.tokens, ranks), (0, 1))
    return sums, carrier, carrier, sources, in_rank, queues
