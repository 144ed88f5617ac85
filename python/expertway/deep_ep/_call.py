"""One collective call: its checks, its exchange, and what the other ranks learn if it fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._native import Error
from .._runtime import _kernels, _streams
from ..distributed._extras import Landing, Sending, Summing
from ._checks import ArgumentError, raise_if_refusal
from ._link import Link
from ._order import Order, Timing
from ._runtime import Runtime
from .utils.event import EventOverlap

# From the rows and tokens that arrive, and each local expert's count if the host has waited for it.
Lander: TypeAlias = Callable[[int, int, list[int]], Landing]
_NO_MEMORY: _native.View = "scratch", 0, _kernels._BYTE, (0,), (1,)


def no_slots(tokens: int) -> _native.View:
    """The ids of tokens that are routed by their destinations, and carry none."""
    return "topk_idx", 0, _kernels._DTYPE_CODES[torch.int64], (tokens, 0), (1, 1)


@dataclass(eq=False)
class Way:
    """What a handle owns: the way that one dispatch's tokens went. `route` is set once that has been received."""

    mode: str
    device: torch.device
    tokens: int
    top_k: int
    rows: int = 0
    by_expert: bool = False
    route: _native.Route | None = None
    memory: list[Tensor] = field(default_factory=list)
    # The end of the last row in use, if the host knows it.
    used_rows: int = 0

    def __deepcopy__(self, memo: object) -> Way:
        return self


def way_of(holder: object, mode: str) -> Way:
    """That of the handle which `holder` is part of."""
    way = getattr(holder, "_way", None)
    if not isinstance(way, Way) or way.mode != mode:
        raise ArgumentError(f"`handle` must be what a dispatch in {mode} mode returned, with its own tensors")
    return way


class Call:
    """Arguments are checked inside its `with` block, before `start`. `event` is set when the block ends.

    A call that fails before it has sent anything leaves the buffer sound if it does so on every rank.
    """

    link: Link
    order: Order
    event: EventOverlap

    def __init__(self, runtime: Runtime, mode: str, first: object = None) -> None:
        self._runtime, self._mode, self._started, self._sent = runtime, mode, False, False
        self.device = runtime.device_of(first) if isinstance(first, Tensor) else runtime.latest[mode].device

    def __enter__(self) -> Call:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._started:
            self.event = self.order.leave()
        if error is None:
            return
        if self._sent or isinstance(error, Error):
            self._runtime.end(error)
        else:
            self._refuse(str(error) or type(error).__name__)
        raise_if_refusal(error)

    def way_of(self, holder: object) -> Way:
        way = way_of(holder, self._mode)
        if way.device != self.device:
            raise ArgumentError(f"`handle` is of a dispatch on {way.device}, but `x` must be there too")
        return way

    def start(self, timing: Timing, sms: int = 0, *, here: bool = False, overlaps: bool = False) -> Order:
        """`here` means on the current stream. With `overlaps`, one earlier exchange may stay unreceived."""
        self.link = self._runtime.switch(self._mode, self.device)
        self.link.receive_pending(keep=overlaps)
        self.order = Order(self.device, None if here else self._runtime.stream, timing, sms)
        self._started = True
        self.link.move_to(self.order.stream)
        return self.order

    def dispatch(
        self,
        way: Way,
        inputs: tuple[_native.View, _native.View | None, _native.View | None, _native.View | None],
        extras: Sending,
        *,
        alignment: int | None = None,
        cast: bool = False,
    ) -> Callable[[Lander], None]:
        """Sends the rows, ids, weights and scales, or with no ids sends along `way`. Returns what receives them."""
        order, (x, ids, weights, scales) = self.order, inputs

        def allocate(size: int) -> _native.View:
            if size:
                way.memory.append(order.empty((size,), torch.uint8))
            order.follow()
            return order.describe("scratch", way.memory[-1]) if size else _NO_MEMORY

        def receive(land: Lander) -> None:
            def outputs(rows: int, _dtype: int, _scales: int, tokens: int, counts: list[int]) -> tuple[Any, object]:
                way.rows = rows
                *views, more = land(rows, tokens, counts)
                return [*views, None], more

            route = sent.receive(order.place, outputs, allocate)
            way.route = way.route or route

        routed = x, ids or self._route(way), weights, scales
        sent = self.link.native.send_dispatch(
            order.place, routed, (cast, alignment, extras), allocate, self._network_memory(way)
        )
        self._sent = True
        return receive

    def combine(
        self,
        way: Way,
        x: Tensor,
        out: Tensor,
        terms: str,
        extras: Summing,
        *,
        biases: Sequence[Tensor] = (),
        weights: Tensor | None = None,
    ) -> Callable[[], None]:
        """Sends the rows back along `way`. Returns what sums them into `out`."""
        order, route = self.order, self._route(way)
        operands = [None, order.optional("topk_weights", weights), None, None]
        operands[2 : 2 + len(biases)] = (order.read("bias", bias, _kernels._rows) for bias in biases)
        rows, sums = order.read("x", x, _kernels._rows), order.describe("out", out)
        order.follow()
        sent = self.link.native.send_combine(
            order.place, (rows, route, terms), operands, extras, self._network_memory(way)
        )
        self._sent = True
        return lambda: sent.receive(order.place, sums)

    def signal(self, refusal: str | None = None) -> Callable[[], None]:
        """Sends a barrier, or what stands in for a refused call. Returns what receives it."""
        place = self.order.place
        self.order.follow()
        sent = _native.Barrier(self.link.native, place, refusal, self.link.options)
        self._sent = True
        return lambda: sent.receive(place)

    def postpone(self, receive: Callable[[], None]) -> Callable[[], None]:
        """Returns a hook that runs `receive` on this call's stream, after those of earlier calls."""
        link, order, runtime = self.link, self.order, self._runtime

        def on_its_stream() -> None:
            is_there = order.stream is None or _kernels._place(link.index)[1] == order.place[1]
            link.move_to(order.stream)
            with nullcontext() if is_there else torch.cuda.stream(order.stream):
                receive()

        link.pending.append(on_its_stream)
        return lambda: _receive_up_to(runtime, link, on_its_stream)

    def _network_memory(self, way: Way) -> _native.NetworkMemory:
        def allocate(size: int, for_route: bool) -> Tensor:
            memory = order.empty((size,), torch.uint8)
            way.memory += [memory] * for_route
            order.follow()
            return memory

        order = self.order
        return allocate if len(self.link.nodes) > 1 else None

    def _route(self, way: Way) -> _native.Route:
        if way.route is None:
            self.link.receive_pending()
        if way.route is None:
            raise ArgumentError("`handle` is of a dispatch that has not been received; call its hook first")
        self.order.tensors += way.memory
        return way.route

    def _refuse(self, reason: str) -> None:
        """Takes the call's place, without making this rank's host wait for the others."""
        if (self._mode, self.device) not in self._runtime.links:
            self.device = self._runtime.latest[self._mode].device
        if _streams.is_capturing(self.device):
            return
        on_cpu = self.device.type == "cpu"
        with suppress(Error):
            order = self.start(Timing(), overlaps=on_cpu)
            receive = self.signal(reason)
            if on_cpu:
                self.link.pending.append(receive)
            else:
                receive()
            order.leave()


@torch.compiler.disable
def _receive_up_to(runtime: Runtime, link: Link, receive: Callable[[], None]) -> None:
    try:
        if receive not in link.pending:
            link.native.check()
        while receive in link.pending:
            link.pending.popleft()()
    except BaseException as error:
        runtime.end(error)
        raise


@torch.compiler.disable
def barrier(runtime: Runtime, mode: str, *, here: bool) -> None:
    with Call(runtime, mode) as call:
        call.start(Timing(), here=here)
        call.signal()()
