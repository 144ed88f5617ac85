"""V1's normal mode."""

import functools
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._runtime import _streams
from .._runtime._tensors import reinterpret
from ..distributed._options import Capacity, CombineOptions, SendOptions
from . import _checks
from ._call import Call, Routing
from ._checks import ArgumentError, require, up
from ._config import CARRIED_BYTES, Config
from ._link import filler_on
from ._payload import Payload, Rows, first_of
from ._runtime import Owner
from ._stream_scope import AT_ONCE, StreamScope, Timing
from .utils.event import EventOverlap, _handle_of

NORMAL = "normal"
# With more ranks than this, DeepEP counts tokens for each node and lays its handle out differently.
_NODE_RANKS = 8
_ANY_BATCH = _MAX_SLOTS = 2**30

Handle: TypeAlias = tuple[Any, ...]
Dispatched: TypeAlias = tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]


def _holder(handle: object) -> object:
    """The entry of a handle that carries its routing."""
    return handle[-3] if isinstance(handle, (tuple, list)) and len(handle) > 2 else None


def _timing(previous_event: object, async_finish: bool, allocate_on_comm_stream: bool) -> Timing:
    if previous_event is None and not async_finish and not allocate_on_comm_stream:
        return AT_ONCE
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
        _checks.slots("topk_idx", topk_idx, device, "tokens")
        timing = _timing(previous_event, async_finish, allocate_on_comm_stream)
        sizes = ranks, -(-ranks // _NODE_RANKS) if ranks > _NODE_RANKS else None, experts
        with StreamScope(topk_idx.get_device(), runtime.stream, timing) as scope:
            layout = _native.get_dispatch_layout(scope, topk_idx, sizes, torch.bool)
        return *layout, scope.event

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
            counts: list[int] | None
            if handle is not None:
                require(
                    topk_idx is None and topk_weights is None,
                    "`topk_idx` or `topk_weights` is given, but must be None with a `handle`",
                )
                routing = call.routing_of(_holder(handle))
                payload = Payload(x, device, routing.tokens)
                scope = call.start(timing, sms)
                outputs, received, *_ = _native.DispatchOutputs.normal(scope, payload, routing.rows, 0, None)
                extras = SendOptions(call.link.options, label=payload.label)
                call.dispatch(routing, payload.sent, extras).receive(scope, outputs)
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
                experts = _checks.expert_count(per_expert.shape[0], ranks, "len(num_tokens_per_expert)")
                alignment = _checks.integer("expert_alignment", expert_alignment)
                worst = _checks.integer("num_worst_tokens", num_worst_tokens, 0)
                if topk_idx is not None or topk_weights is not None or worst:
                    top_k = _checks.slots("topk_idx", topk_idx, device, payload.tokens)
                    _checks.tensor("topk_weights", topk_weights, device, _checks.FLOAT32, (payload.tokens, top_k))
                require(
                    worst or not _streams.is_capturing(device),
                    "`num_worst_tokens` is 0, but a CUDA graph cannot wait for the counts; give a bound on the rows",
                )
                scope, routing = call.start(timing, sms), Routing(NORMAL, device, payload.tokens, top_k)
                routed, counts = (topk_idx, topk_weights, (in_rank, per_expert)), []
                capacity = _capacity(worst, ranks, top_k, payload.hidden, call.link.size) if worst else None
                extras = SendOptions(call.link.options, experts, capacity, None, payload.label)
                # Results that are allocated before the send spare its stream a second wait for the caller's.
                sent, routing.rows = None, worst
                if not worst:
                    sent = call.dispatch(routing, payload.sent, extras, *routed)
                    routing.rows, _, counts = sent.arrive()
                    counts = counts if alignment == 1 else [up(count, alignment) for count in counts]
                outputs, received, sums, sources = _native.DispatchOutputs.normal(
                    scope, payload, routing.rows, top_k, ranks
                )
                routing.route = (sent or call.dispatch(routing, payload.sent, extras, *routed)).receive(scope, outputs)
                sources._routing = routing
                handle = _handle(sums, sources, in_rank, _fillers(call.link.index, routing.tokens, ranks, sms), ranks)
        return *received, counts, handle, call.event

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
            routing = call.routing_of(_holder(handle))
            _checks.summands(x, call.device, (routing.rows, "hidden"))
            biases, carried = _checks.biases(bias, x, routing.tokens), None
            if topk_weights is not None:
                _checks.tensor("topk_weights", topk_weights, call.device, _checks.FLOAT32, (routing.rows, "top_k"))
                columns = _checks.integer("topk_weights.shape[1]", topk_weights.shape[1], most=_checks.MAX_TOP_K)
                carried = topk_weights, columns
            call.start(_timing(previous_event, async_finish, allocate_on_comm_stream), self._sms_of(config))
            sent = call.combine(routing, x, "ranks", CombineOptions(call.link.options), biases=biases, carried=carried)
            sent.receive()
        return sent.out, sent.carried, call.event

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


@functools.lru_cache(64)
def _capacity(worst: int, ranks: int, top_k: int, hidden: int, buffer_bytes: int) -> Capacity:
    """Nothing bounds the other ranks' batches, but one that needs no more rounds than the likely ones costs nothing."""
    _checks.integer("num_worst_tokens", worst, 0, _MAX_SLOTS // max(top_k, min(ranks, _checks.MAX_TOP_K)))
    sum_bytes = up(2 * hidden, 16) + CARRIED_BYTES
    one_round = buffer_bytes // (2 * min(ranks, _checks.MAX_TOP_K) * sum_bytes)
    return Capacity(_ANY_BATCH, max(-(-worst // ranks), one_round), worst, worst)


@functools.lru_cache(256)
def _fillers(index: int, tokens: int, ranks: int, sms: int) -> tuple[Tensor, Tensor]:
    """For the entries of a handle that are internal to DeepEP. They have its shapes, and all share one element."""
    element = filler_on(index)
    return reinterpret(element, (ranks, sms // 2 or 1), (0, 0)), reinterpret(element, (tokens, ranks), (0, 0))


def _handle(sums: Tensor, sources: Tensor, in_rank: Tensor, fillers: tuple[Tensor, Tensor], ranks: int) -> Handle:
    channels, queues = fillers
    if ranks > _NODE_RANKS:
        return in_rank, *[channels] * 5, reinterpret(sums, (ranks,), (1,)), sources, channels, channels
    return sums, channels, channels, sources, in_rank, queues
