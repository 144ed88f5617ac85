"""V1's low-latency mode."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._runtime import _tensors
from ..distributed._options import Capacity, CombineOptions, RecvBuffers, RecvOptions, SendOptions, StepOptions
from . import _checks
from ._call import Call, Routing, barrier, routing_of
from ._checks import ArgumentError, require, up
from ._link import Link
from ._normal import Handle, second_of
from ._payload import BYTES, Rows
from ._runtime import Owner, Runtime
from ._stream_scope import Timing
from .utils.event import EventOverlap

LOW_LATENCY = "low-latency"
_MOST = "num_max_dispatch_tokens_per_rank"
# With DeepSeek-V3's decoding shape on an H100, all SMs save a rank 4 us, and would hold up whatever runs beside it.
_SMS = 32
_SCALE_CHANNELS, _SLOT_BYTES = 128, 16

Hook: TypeAlias = Callable[[], None]


def _needed_bytes(most: int, hidden: int, top_k: int) -> int:
    """Two exchanges may be in flight, and each must go in one round."""
    row = up(2 * hidden, 16)
    return 2 * most * max(top_k * row, row + top_k * _SLOT_BYTES + 4 * -(-hidden // _SCALE_CHANNELS))


def _start(call: Call, async_finish: bool, return_recv_hook: bool, waits: Tensor | None) -> StepOptions:
    require(not (async_finish and return_recv_hook), "`async_finish` and `return_recv_hook` are both set; choose one")
    later = bool(return_recv_hook)
    scope = call.start(Timing(is_async=bool(async_finish), holds=True), _SMS, here=later, overlaps=later)
    return StepOptions(call.link.options.masks, scope.optional("waits", waits), one_round=True)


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
            tokens, hidden = _checks.summands(x, device, ("tokens", "hidden")).shape
            top_k = _checks.slots("topk_idx", topk_idx, device, tokens).shape[1]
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
            data = scope.empty((held, share, hidden), BYTES if use_fp8 else x.dtype)
            counts, sources = scope.empty((held,), torch.int32), scope.empty((held, share), torch.int32)
            spans = scope.empty((held, ranks), torch.int64)
            received: Rows = data
            scale_view = None
            if use_fp8:
                count = -(-hidden // (_SCALE_CHANNELS * (4 if use_ue8m0 else 1)))
                scales = scope.empty((held, count, share), torch.int32 if use_ue8m0 else torch.float32)
                received, scale_view = (data, scales.mT), scope.describe("scales", scales, torch.float32, routing.rows)
            records = RecvOptions(
                tally=scope.optional("tally", tally),
                spans=scope.describe("spans", spans),
                source_tokens=scope.describe("sources", sources.view(-1)),
                scale_block=share,
                leaves_gaps=True,
            )
            rows_view = scope.describe("recv_x", data, data.dtype, routing.rows)
            buffers = RecvBuffers(rows_view, scale_view, counts=scope.describe("counts", counts), extras=records)
            capacity = Capacity(most, most, share, routing.rows, share)
            scale_format = bool(use_fp8 and round_scale), bool(use_fp8 and use_ue8m0)
            extras = SendOptions(options, experts, capacity, scale_format=scale_format)
            inputs = scope.read("x", x, _tensors.readable_rows), scope.read("topk_idx", topk_idx), None, None
            receive = call.dispatch(routing, inputs, extras, alignment=1, cast=bool(use_fp8))
            hook = _complete(call, lambda: receive(lambda *_: buffers), return_recv_hook)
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
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Sends the experts' rows back, and sums them for each token by `topk_weights`, in slot order."""
        with Call(self._low_latency(), LOW_LATENCY, x) as call:
            device, routing = call.device, call.routing_of(second_of(handle))
            hidden = _checks.summands(x, device, (*handle[0].shape, "hidden")).shape[2]
            _checks.tensor("topk_idx", topk_idx, device, _checks.INDICES, (routing.tokens, routing.top_k))
            _checks.tensor("topk_weights", topk_weights, device, _checks.FLOAT32, topk_idx.shape)
            self._require_capacity(handle[2], hidden, routing.top_k)
            _checks.written("out", out, device, x.dtype, (routing.tokens, hidden))
            require(out is None or out.data_ptr() % 16 == 0, "`out` must start at a multiple of 16 bytes")
            stats = combine_wait_recv_cost_stats
            waits = _checks.written("combine_wait_recv_cost_stats", stats, device, torch.int64, (self.group_size,))
            require(not (use_logfmt and zero_copy), "`use_logfmt` and `zero_copy` are both set; choose one")
            rows = self._next_rows if zero_copy else x
            if rows is None or (rows.shape, rows.dtype, rows.device) != (x.shape, x.dtype, device):
                raise ArgumentError(
                    "`zero_copy` needs `get_next_low_latency_combine_buffer(handle)`, with rows like `x`"
                )

            options, scope = _start(call, async_finish, return_recv_hook, waits), call.scope
            if out is None:
                out = scope.empty((routing.tokens, hidden), x.dtype)
            else:
                scope.tensors.append(out)
                torch.autograd.graph.increment_version(out)
            extras = CombineOptions(options, scope.read("topk_idx", topk_idx), by_node=True)
            receive = call.combine(routing, rows.flatten(0, 1), out, "slots", extras, weights=topk_weights)
            hook = _complete(call, receive, return_recv_hook)
            if zero_copy:
                self._next_rows = None
        return out, _holding(call.event), hook

    @torch.compiler.disable
    def get_next_low_latency_combine_buffer(self, handle: Handle) -> Tensor:
        """The BF16 rows that the next combine with `zero_copy` sends."""
        self._low_latency()
        routing_of(second_of(handle), LOW_LATENCY)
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
