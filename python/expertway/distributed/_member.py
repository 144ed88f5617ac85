"""One rank's state in an expert group: all that a dispatch or combine needs of the group."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch.utils.checkpoint import _StopRecomputationError

from .. import _native
from .._arguments import require_type
from .._native import Error
from .._runtime import _streams, _tensors
from ._route import Received, Route, Scratch

_Result = TypeVar("_Result")
# A graph keeps alive neither its group nor the routes that were made outside it, and must not outlive them.
_captured: dict[Member, set[Route]] = {}


class Member:
    """The base of `ExpertGroup`, which sets these attributes and then calls `_start`."""

    _rank: int
    _ranks: int
    _device, _index, _sms = torch.device("cpu"), -1, 0

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def ranks(self) -> int:
        return self._ranks

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def local_experts(self) -> range:
        """This rank's experts. They are split as by `Shard(0)`, so the last ranks may hold fewer or none."""
        return range(*self._native.local_experts)

    def _start(self, native: _native.Group) -> None:
        # Every call enters `_native`, which admits one thread at a time.
        self._native, self._in_flight = native, deque[Pending]()
        self._left_scratch: list[Scratch] = []
        # This also runs at exit, so that queued exchanges finish before the process ends.
        weakref.finalize(self, _streams.close_forgotten, native, self._device)

    def close(self) -> None:
        """Lets this rank's queued work finish, leaves the group and frees its window, without waiting for others."""
        self._native.close()
        self._in_flight.clear()
        self._left_scratch.clear()
        _captured.pop(self, None)

    def _receive_in_flight(self) -> None:
        if self._in_flight:
            self._in_flight[-1].wait()

    def _exchange(self, send: Callable[..., Callable[[], _Result]], *arguments: object) -> _Result:
        """Runs both phases of an exchange, after those in flight. `send` is given the group and `arguments`."""
        with self._native:
            self._receive_in_flight()
            return Pending(self, send(self, *arguments)).wait()

    def _outlive_graphs(self, route: Route | None = None) -> None:
        if _streams.is_capturing(self._device):
            routes = _captured.setdefault(self, set())
            if route and not route._memory.captured:
                routes.add(route)

    def _follow(self, route: Any, context: _native.Context) -> Route:
        require_type("route", route, Route, "the `route` of a dispatch's result")
        if route._memory.device == self._device:
            route._memory.use_on(context[1])
            self._outlive_graphs(route)
        return route

    def _place(self) -> _native.Context:
        self._outlive_graphs()
        index, stream, workers = _tensors.execution_context(self._index)
        return index, stream, self._sms if index >= 0 and self._sms else workers

    def _refuse(self, error: BaseException) -> None:
        """Tells the other ranks of an error, so that none waits for a call that will not come."""
        # This one is how activation checkpointing ends its second pass, on every rank, once it has what it needs.
        if not isinstance(error, _StopRecomputationError):
            self._native.refuse(str(error) or type(error).__name__)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._refuse(error)
            raise


class Pending(Generic[_Result]):
    """An exchange that has been sent. Its inputs must not change until `wait` has been called."""

    def __init__(self, _group: Member, _receive: Callable[[], _Result]) -> None:
        self._queue, self._native, self._device = _group._in_flight, _group._native, _group.device
        self._mark: _streams.Mark | None = None
        self._unfinished = True
        self._receive: Callable[[], _Result] | None = _receive
        self._outcome: tuple[_Result] | BaseException = Error("the group was closed before this exchange was received")
        self._queue.append(self)

    @torch.compiler.disable
    def wait(self) -> _Result:
        """Receives it, after any that were sent earlier. The result is ready for use on the current stream."""
        if self._unfinished:
            with self._native:
                while self._unfinished and self._queue:
                    self._queue.popleft()._finish()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        (result,) = self._outcome
        if self._mark:
            self._mark.hand_over(vars(result).values() if isinstance(result, Received) else [result])
        return result

    def _finish(self) -> None:
        receive, self._receive = self._receive, None
        assert receive is not None
        try:
            self._outcome = (receive(),)
            self._mark = _streams.Mark(self._device) if self._device.type == "cuda" else None
        except BaseException as error:
            self._outcome = error
            raise
        finally:
            self._unfinished = False
