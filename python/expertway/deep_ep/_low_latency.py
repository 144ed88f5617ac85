"""V1's low-latency mode."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from ..distributed._options import Capacity, CombineOptions, SendOptions, StepOptions
from . import _checks
from ._call import Call, Routing, barrier, routing_of
from ._checks import ArgumentError, require, up
from ._link import Link
from ._normal import Handle
from ._payload import BYTES_CODE, Rows
from ._runtime import Owner, Runtime
from ._signals import Signals, signals_of
from ._stream_scope import AT_ONCE, Timing
from .utils.event import EventOverlap

LOW_LATENCY = "low-latency"
_MOST = "num_max_dispatch_tokens_per_rank"
# With DeepSeek-V3's decoding shape on an H100, all SMs save a rank 4 us, and would hold up whatever runs beside it.
_SMS = 32
_SCALE_CHANNELS, _SLOT_BYTES = 128, 16
_ASYNC = Timing(is_async=True, holds=True)

Hook: TypeAlias = Callable[[], None]


@functools.lru_cache(64)
def _needed_bytes(most: int, hidden: int, top_k: int) -> int:
    """Two exchanges may be in flight, and each must go in one round."""
    row = up(2 * hidden, 16)
    return 2 * most * max(top_k * row, row + top_k * _SLOT_BYTES + 4 * -(-hidden // _SCALE_CHANNELS))


def _holder(handle: object) -> object:
    """The entry of a handle that carries its routing."""
    return handle[1] if isinstance(handle, (tuple, list)) and len(handle) > 1 else None


def _start(
    call: Call, async_finish: bool, return_recv_hook: bool, waits: Tensor | None, signals: Signals | None = None
) -> StepOptions:
    require(not (async_finish and return_recv_hook), "`async_finish` and `return_recv_hook` are both set; choose one")
    later = bool(return_recv_hook)
    scope = call.start(_ASYNC if async_finish else AT_ONCE, _SMS, here=later, overlaps=later)
    if signals is not None:
        signals.wait(call.link, scope)
    options = call.link.in_one_round
    return options if waits is None else options._replace(waits=scope.read("waits", waits))


class LowLatencyMode(Owner):
    group_size: int
    num_rdma_bytes: int
    _next_rows: Tensor | None = None

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """A size that holds such calls with a top-k of up to 32, or of twice `num_experts` if that is less."""
        most, hidden = _checks.integer(_MOST, num_max_dispatch_tokens_per_rank), _checks.integer("hidden", hidden)
        top_k = min(2 * _checks.integer("num_experts", num_experts), _checks.MAX_TOP_K)
        return up(_needed_bytes(most, hidden, top_k), 128)

    @torch.compiler.disable
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        """Sends each token to each of its experts. The host does not wait.

        Returns [local experts, ranks * most tokens, hidden] rows or those and their scales, each expert's count, a
        handle, an event, and the hook that receives if one is asked for.
        """
        with Call(self._low_latency(), LOW_LATENCY, x) as call:
            device, ranks = call.device, self.group_size
            tokens, hidden = _checks.summands(x, device, ("tokens", "hidden"))
            top_k = _checks.slots("topk_idx", topk_idx, device, tokens)
            most = _checks.integer(_MOST, num_max_dispatch_tokens_per_rank, max(tokens, 1))
            experts = _checks.expert_count(num_experts, ranks)
            self._require_capacity(most, hidden, top_k)
            require(round_scale or not use_ue8m0, "`use_ue8m0` is set, but needs `round_scale`")
            held, share = experts // ranks, ranks * most
            stats = cumulative_local_expert_recv_stats, dispatch_wait_recv_cost_stats
            tally = _checks.written("cumulative_local_expert_recv_stats", stats[0], device, torch.int32, (held,))
            waits = _checks.written("dispatch_wait_recv_cost_stats", stats[1], device, torch.int64, (ranks,))

            options = _start(call, async_finish, return_recv_hook, waits)
            scope, routing = call.scope, Routing(LOW_LATENCY, device, tokens, top_k, held * share, True)
            code, scales = _tensors.DTYPE_CODES[x.dtype], None
            if use_fp8:
                count = -(-hidden // (_SCALE_CHANNELS * (4 if use_ue8m0 else 1)))
                scales = count, torch.int32 if use_ue8m0 else torch.float32
            outputs, received, counts, sources, spans = _native.DispatchOutputs.low_latency(
                scope, (held, share, hidden, ranks), BYTES_CODE if use_fp8 else code, scales, tally
            )
            scale_format = bool(use_fp8 and round_scale), bool(use_fp8 and use_ue8m0)
            extras = SendOptions(
                options, experts, Capacity(most, most, share, routing.rows, share), None, 0, scale_format
            )
            sent = call.dispatch(routing, (x, code, None), extras, topk_idx, alignment=1, cast=bool(use_fp8))

            def receive() -> None:
                routing.route = sent.receive(scope, outputs)

            hook = _complete(call, receive, return_recv_hook)
        spans._routing = routing  # type: ignore[attr-defined]
        return received, counts, (sources, spans, most, hidden, experts), _holding(call.event), hook

    @torch.compiler.disable
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int | None = None,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sends the experts' rows back, and sums them for each token by `topk_weights`, in slot order.

        With `overlap`, a GEMM on another stream may still be writing `x`, and the rows leave once it has signalled them
        all. The keywords are those of SGLang's single-batch overlap. `num_sms` has no effect.
        """
        with Call(self._low_latency(), LOW_LATENCY, x) as call:
            device, routing = call.device, call.routing_of(_holder(handle))
            shape = _checks.summands(x, device, (*handle[0].shape, "hidden"))
            hidden, slots = shape[2], (routing.tokens, routing.top_k)
            _checks.tensor("topk_idx", topk_idx, device, _checks.INDICES, slots)
            _checks.tensor("topk_weights", topk_weights, device, _checks.FLOAT32, slots)
            self._require_capacity(handle[2], hidden, routing.top_k)
            _checks.written("out", out, device, x.dtype, (routing.tokens, hidden))
            require(out is None or out.data_ptr() % 16 == 0, "`out` must start at a multiple of 16 bytes")
            stats = combine_wait_recv_cost_stats
            waits = _checks.written("combine_wait_recv_cost_stats", stats, device, torch.int64, (self.group_size,))
            require(not (use_logfmt and zero_copy), "`use_logfmt` and `zero_copy` are both set; choose one")
            rows = self._next_rows if zero_copy else x
            if rows is None or (zero_copy and (rows.shape, rows.dtype, rows.device) != (shape, x.dtype, device)):
                raise ArgumentError(
                    "`zero_copy` needs `get_next_low_latency_combine_buffer(handle)`, with rows like `x`"
                )
            signals = None
            if overlap:
                by_block = comp_signal, packed_recv_count, block_m, threshold
                signals = signals_of(device, shape, by_block, (src_signals, src_signal_expect_value))
            if num_sms is not None:
                _checks.integer("num_sms", num_sms, 0)

            extras = CombineOptions(_start(call, async_finish, return_recv_hook, waits, signals), by_node=True)
            if out is not None:
                torch.autograd.graph.increment_version(out)
            sent = call.combine(routing, rows, "slots", extras, out=out, slots=(topk_idx, topk_weights))
            hook = _complete(call, sent.receive, return_recv_hook)
            if zero_copy:
                self._next_rows = None
        return sent.out, _holding(call.event), hook

    @torch.compiler.disable
    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """The BF16 rows that the next combine with `zero_copy` sends."""
        self._low_latency()
        routing_of(_holder(handle), LOW_LATENCY)
        rows, shape = self._next_rows, (*handle[0].shape, handle[3])
        if rows is None or (rows.shape, rows.device) != (shape, handle[0].device):
            with torch.inference_mode(False):
                rows = self._next_rows = _tensors.new_empty(handle[0], shape, dtype=torch.bfloat16)
        return rows

    @torch.compiler.disable
    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """A barrier on the current stream. Nothing needs cleaning."""
        barrier(self._low_latency(), LOW_LATENCY, here=True)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Makes this rank go on without another, or with it again."""
        link, masks = self._masks()
        rank = _checks.integer("rank_to_mask", rank_to_mask, 0, self.group_size - 1)
        if not mask:
            link.receive_pending()
        masks[rank].fill_(1 if mask else 0)

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        """Fills `mask_status` with 1 for each masked rank, and 0 for the others."""
        masks = self._masks()[1]
        _checks.tensor("mask_status", mask_status, None, _checks.INT32, (self.group_size,)).copy_(masks)

    def low_latency_clean_mask_buffer(self) -> None:
        """Unmasks every rank."""
        link, masks = self._masks()
        link.receive_pending()
        masks.zero_()

    def _low_latency(self) -> Runtime:
        runtime = self._live()
        require(LOW_LATENCY in runtime.latest, "this call needs a buffer that was made with `low_latency_mode=True`")
        return runtime

    def _masks(self) -> tuple[Link, Tensor]:
        link = self._low_latency().latest[LOW_LATENCY]
        if link.masks is None:
            raise ArgumentError("masks need a buffer that was made with `enable_shrink=True`")
        return link, link.masks

    def _require_capacity(self, most: int, hidden: int, top_k: int) -> None:
        if (needed := _needed_bytes(most, hidden, top_k)) > self._live().latest[LOW_LATENCY].size:
            raise ArgumentError(
                f"`num_rdma_bytes` is {self.num_rdma_bytes}, but {most} tokens with {top_k} slots and {hidden} "
                f"elements need {up(needed, 128)}; see `get_low_latency_rdma_size_hint`"
            )


def _complete(call: Call, receive: Hook, later: Any) -> Hook | None:
    if later:
        return call.postpone(receive)
    receive()
    return None


def _holding(event: EventOverlap) -> EventOverlap:
    """Callers may keep the tensors, and let the event go."""
    event.extra_tensors = None if event.event is None else event.event._kept
    return event
