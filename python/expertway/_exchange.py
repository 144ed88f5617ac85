"""One dispatch or combine: its tensors, its two halves, and what it returns."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

from . import _kernels, _native, _streams
from ._native import Error
from ._ops import _problem

_Result = TypeVar("_Result")


class Held:
    """Keeps the tensors of an exchange alive, and safe from reuse while another stream still needs them."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, -1 if device.type == "cpu" else device.index
        self.tensors: list[Tensor] = []
        self.captured = _streams.is_capturing(device)
        self.streams = {_kernels._place(self.index)[1]}

    def view(self, name: str, tensor: Tensor, arrange: Callable[[Tensor], Tensor] = _kernels._dense) -> _native.View:
        """Describes one of the caller's tensors, or a copy of it in a layout that kernels can read."""
        if problem := _problem("Tensor", tensor):
            raise TypeError(f"`{name}` {problem}")
        if tensor.device != self.device:
            raise ValueError(f"`{name}` is on {tensor.device}, but the group is on {self.device}; move it there")
        if tensor.requires_grad and torch.is_grad_enabled():
            raise Error(f"`{name}` requires a gradient, but the exchange has none; call under torch.no_grad()")
        self.tensors.append(arrange(tensor))
        return _kernels._view(name, self.tensors[-1], self.index)

    def optional(
        self, name: str, tensor: Tensor | None, arrange: Callable[[Tensor], Tensor] = _kernels._dense
    ) -> _native.View | None:
        return None if tensor is None else self.view(name, tensor, arrange)

    def use_on(self, stream: int) -> None:
        self.streams.add(stream)
        if len(self.streams) > 1:
            for tensor in self.tensors:
                tensor.record_stream(torch.cuda.current_stream(self.device))


class Route:
    """The way that one dispatch's tokens went. It owns its data, and can be used any number of times."""

    def __init__(self, _native: _native.Route, _memory: Held, _tokens: int, _top_k: int, _by_expert: bool) -> None:
        self._native, self._memory = _native, _memory
        self._tokens, self._top_k, self._by_expert = _tokens, _top_k, _by_expert


@dataclass(frozen=True, eq=False)
class Received:
    """What a dispatch brings to a rank. Fields that do not apply are None."""

    x: Tensor
    scales: Tensor | None
    ids: Tensor | None
    topk_weights: Tensor | None
    counts: Tensor
    offsets: Tensor
    route: Route


class Pending(Generic[_Result]):
    """An exchange that has been sent. Its inputs must not change until `wait` has been called."""

    def __init__(self, _queue: deque[Pending], _device: torch.device, _receive: Callable[[], _Result]) -> None:
        self._queue, self._device = _queue, _device
        self._mark: _streams.Mark | None = None
        self._receive: Callable[[], _Result] | None = _receive
        self._outcome: tuple[_Result] | BaseException = Error("the group was closed before this exchange was received")
        _queue.append(self)

    @torch.compiler.disable
    def wait(self) -> _Result:
        """Receives it, after any that were sent earlier. The result is ready for use on the current stream."""
        while self._receive is not None and self._queue:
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
