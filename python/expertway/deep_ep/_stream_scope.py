"""Puts one call's work on its stream, and keeps its tensors safe from reuse until that has run."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from ._checks import raise_if_refusal
from .utils.event import EventHandle, EventOverlap

_of_this_thread = threading.local()


class Timing(NamedTuple):
    """What a call waits for, and how it tells of its end."""

    previous: EventHandle | None = None
    is_async: bool = False
    allocates_on_comm_stream: bool = False
    # Whether the event keeps the tensors alive, in place of `record_stream`.
    holds: bool = False


@functools.cache
def _nothing_on(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device)


def _make_wait(stream: torch.cuda.Stream, until: torch.cuda.Stream) -> None:
    """As `wait_stream`, without the cost of a new event."""
    events, gpu = vars(_of_this_thread), str(until.device_index)
    event = events.get(gpu) or events.setdefault(gpu, torch.cuda.Event())
    event.record(until)
    event.wait(stream)


class StreamScope:
    """Work for `stream`, or for the caller's own if that is None. It ends with `leave`, or its `with` block."""

    event: EventOverlap

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None, timing: Timing, sms: int = 0) -> None:
        self.nothing, self._timing, self.sms = _nothing_on(device), timing, sms
        self.tensors: list[Tensor] = []
        self._made: list[Tensor] = []
        self._switch: torch.cuda.StreamContext | None = None
        self._caller: torch.cuda.Stream | None = None
        self.stream: torch.cuda.Stream | None = None
        if device.type == "cpu":
            self.context = _tensors.execution_context(-1)
            return
        caller = torch.cuda.current_stream(device.index)
        self.stream = caller if stream is None else stream
        self._caller = None if self.stream == caller else caller
        self.context = device.index, self.stream.cuda_stream, sms
        if timing.previous is not None:
            timing.previous._make_wait(self.stream)
        elif timing.allocates_on_comm_stream:
            self.follow()
        else:
            return
        # The caller's stream may be busy, so copies and allocations must not be queued behind it.
        self._switch = torch.cuda.stream(self.stream)
        self._switch.__enter__()

    def __enter__(self) -> StreamScope:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.event = self.leave()
        raise_if_refusal(error)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.keep(_tensors.new_empty(self.nothing, shape, dtype=dtype))

    def keep(self, made: Tensor) -> Tensor:
        """For a tensor that has been made during the call."""
        self._made.append(made)
        return made

    def read(
        self,
        name: str,
        tensor: Tensor,
        arrange: Callable[[Tensor], Tensor] = _tensors.dense,
        dtype: torch.dtype | None = None,
    ) -> _native.View:
        """Describes one of the caller's tensors, or a copy of it in a layout that kernels can read."""
        arranged = arrange(tensor)
        self.tensors += (tensor,) if arranged is tensor else (tensor, arranged)
        return self.describe(name, arranged, dtype)

    def optional(self, name: str, tensor: Tensor | None) -> _native.View | None:
        return None if tensor is None else self.read(name, tensor)

    def describe(
        self, name: str, tensor: Tensor, dtype: torch.dtype | None = None, rows: int | None = None
    ) -> _native.View:
        """With `dtype`, as a matrix of that type. With `rows` too, the tensor is contiguous and of any shape."""
        if dtype is None:
            return _tensors.view_of(name, tensor, self.context[0])
        size, step = tensor.element_size(), dtype.itemsize
        if rows is None:
            rows, width = tensor.shape
            pitch = width if tensor.is_contiguous() else tensor.stride(0)
        else:
            width = pitch = tensor.numel() // rows
        shape, strides = (rows, width * size // step), (pitch * size // step, 1)
        return name, _tensors.address_of(name, tensor), _tensors.DTYPE_CODES[dtype], shape, strides, self.context[0]

    def follow(self) -> None:
        """Comes before each launch, since preparing for it may have queued copies and fills on the caller's stream."""
        if self._caller is not None and self.stream is not None and self._switch is None:
            _make_wait(self.stream, self._caller)

    def leave(self) -> EventOverlap:
        timing, stream, caller = self._timing, self.stream, self._caller
        if self._switch is not None:
            self._switch.__exit__(None, None, None)
            if caller is not None and not timing.holds:
                for tensor in self._made:
                    tensor.record_stream(caller)
        if not timing.is_async:
            if stream is not None and caller is not None:
                _make_wait(caller, stream)
            return EventOverlap()
        tensors = self.tensors + self._made
        if stream is not None and not timing.holds:
            for tensor in tensors:
                tensor.record_stream(stream)
        return EventOverlap(EventHandle._after(stream, tensors if timing.holds else ()))
