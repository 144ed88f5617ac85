"""One collective call: its checks, its exchange, and what the other ranks learn if it fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _native
from .._native import Error
from .._runtime import _streams, _tensors
from ..distributed._options import CombineOptions, SendOptions
from ._checks import ArgumentError, raise_if_refusal
from ._link import Link
from ._runtime import Runtime
from ._stream_scope import AT_ONCE, StreamScope, Timing
from .utils.event import EventOverlap


@dataclass(eq=False)
class Routing:
    """The routing metadata of one dispatch, which its handle owns. `route` is set once that has been received."""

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

    def __deepcopy__(self, memo: object) -> Routing:
        return self


def routing_of(holder: object, mode: str) -> Routing:
    """The metadata of the handle that `holder` is part of."""
    routing = getattr(holder, "_routing", None)
    if not isinstance(routing, Routing) or routing.mode != mode:
        raise ArgumentError(f"`handle` must be what a dispatch in {mode} mode returned, with its own tensors")
    return routing


class Call:
    """Arguments are checked inside its `with` block, before `start`. `event` is set when the block ends.

    A call that fails before it has sent anything leaves the buffer sound if it does so on every rank.
    """

    link: Link
    scope: StreamScope
    event: EventOverlap

    def __init__(self, runtime: Runtime, mode: str, first: object = None) -> None:
        self._runtime, self._mode, self._started, self._sent = runtime, mode, False, False
        self.device = runtime.device_of(first) if isinstance(first, Tensor) else runtime.latest[mode].device

    def __enter__(self) -> Call:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._started:
            self.event = self.scope.leave()
        if error is None:
            return
        if self._sent or isinstance(error, Error):
            self._runtime.end(error)
        else:
            self._refuse(str(error) or type(error).__name__)
        raise_if_refusal(error)

    def routing_of(self, holder: object) -> Routing:
        routing = routing_of(holder, self._mode)
        if routing.device != self.device:
            raise ArgumentError(f"`handle` is of a dispatch on {routing.device}, but `x` must be there too")
        return routing

    def start(self, timing: Timing, sms: int = 0, *, here: bool = False, overlaps: bool = False) -> StreamScope:
        """`here` means on the current stream. With `overlaps`, one earlier exchange may stay unreceived."""
        self.link = link = self._runtime.switch(self._mode, self.device)
        if link.pending:
            link.receive_pending(keep=overlaps)
        self.scope = scope = StreamScope(link.index, None if here else self._runtime.stream, timing, sms)
        self._started = True
        link.move_to(scope.stream)
        return scope

    def dispatch(
        self,
        routing: Routing,
        rows: tuple[Tensor, int, Tensor | None],
        extras: SendOptions,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
        destinations: tuple[Tensor, Tensor] | None = None,
        *,
        alignment: int | None = None,
        cast: bool = False,
    ) -> _native.Dispatching:
        """`rows` is the data, its type's code and any scales. With no ids or destinations they follow `routing`."""
        slots = self._route(routing) if ids is None and destinations is None else ids, weights, destinations
        self.scope.route_memory = routing.memory
        sent = _native.Dispatching(self.scope, self.link.native, rows, slots, (cast, alignment, extras))
        self._sent = True
        return sent

    def combine(
        self,
        routing: Routing,
        x: Tensor,
        terms: str,
        extras: CombineOptions,
        *,
        out: Tensor | None = None,
        biases: Sequence[Tensor] = (),
        slots: tuple[Tensor, Tensor] | None = None,
        carried: tuple[Tensor, int] | None = None,
    ) -> _native.Combining:
        """Sends the rows back along `routing`. `slots` is the ids and weights to sum by.

        `carried` is weights that go with the rows, and how many of them each token gets.
        """
        inputs = x, self._route(routing), terms, out
        sent = _native.Combining(self.scope, self.link.native, inputs, (biases, slots, carried), extras)
        self._sent = True
        return sent

    def send_barrier(self, refusal: str | None = None) -> Callable[[], None]:
        """With a `refusal`, the barrier stands in for a refused call. Returns what receives it."""
        context = self.scope.context
        self.scope.follow()
        sent = _native.Barrier(self.link.native, context, refusal, self.link.options)
        self._sent = True
        return lambda: sent.receive(context)

    def postpone(self, receive: Callable[[], None]) -> Callable[[], None]:
        """Returns a hook that runs `receive` on this call's stream, after those of earlier calls."""
        link, scope, runtime = self.link, self.scope, self._runtime

        def on_its_stream() -> None:
            is_there = scope.stream is None or _tensors.execution_context(link.index)[1] == scope.context[1]
            link.move_to(scope.stream)
            with nullcontext() if is_there else torch.cuda.stream(scope.stream):
                scope.new_strided = _tensors.strided_allocator(link.index)
                receive()

        link.pending.append(on_its_stream)
        return lambda: _receive_up_to(runtime, link, on_its_stream)

    def _route(self, routing: Routing) -> _native.Route:
        if routing.route is None:
            self.link.receive_pending()
        if routing.route is None:
            raise ArgumentError("`handle` is of a dispatch that has not been received; call its hook first")
        self.scope.tensors += routing.memory
        return routing.route

    def _refuse(self, reason: str) -> None:
        """Takes the call's place, without making this rank's host wait for the others."""
        if (self._mode, self.device) not in self._runtime.links:
            self.device = self._runtime.latest[self._mode].device
        if _streams.is_capturing(self.device):
            return
        on_cpu = self.device.type == "cpu"
        with suppress(Error):
            scope = self.start(AT_ONCE, overlaps=on_cpu)
            receive = self.send_barrier(reason)
            if on_cpu:
                self.link.pending.append(receive)
            else:
                receive()
            scope.leave()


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
        call.start(AT_ONCE, here=here)
        call.send_barrier()()
