"""Puts one call's work on its stream, and keeps its tensors safe from reuse until that has run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _streams, _tensors
from ._checks import raise_if_refusal
from ._link import filler_on
from .utils.event import EventHandle, EventOverlap


class Timing(NamedTuple):
    """What a call waits for, and how it tells of its end."""

    previous: EventHandle | None = None
    is_async: bool = False
    allocates_on_comm_stream: bool = False
    # Whether the event keeps the tensors alive, in place of `record_stream`.
    holds: bool = False


AT_ONCE = Timing()


class StreamScope:
    """Work for `stream`, or for the caller's own if that is None. It ends with `leave`, or its `with` block.

    `index` is the GPU's, or -1. The native module reads the public attributes by name, and adds to the lists.
    """

    event: EventOverlap
    # That of the dispatch's handle.
    route_memory: list[Tensor]
    reader, dtypes = _tensors.reader, _tensors.DTYPES
    stream: torch.cuda.Stream | None = None
    # The caller's stream, if memory and copies come from there and each launch must wait for it.
    follows: int | None = None
    # The caller's stream, if it is another.
    _caller: torch.cuda.Stream | None = None
    _switch: torch.cuda.StreamContext | None = None
    _scratch: tuple[Tensor, ...] = ()

    def __init__(self, index: int, stream: torch.cuda.Stream | None, timing: Timing, sms: int = 0) -> None:
        self._timing, self.new_strided = timing, _tensors.strided_allocator(index)
        self.tensors: list[Tensor] = []
        self.made: list[Tensor] = []
        if index < 0:
            self.context = _tensors.execution_context(index)
            return
        caller = _streams.current(index)
        self.stream = stream = caller if stream is None else stream
        own, theirs = stream.cuda_stream, caller.cuda_stream
        self.context = index, own, sms
        if own != theirs:
            self._caller, self.follows = caller, theirs
        if timing.previous is not None:
            timing.previous._make_wait(stream)
        elif timing.allocates_on_comm_stream:
            self.follow()
        else:
            return
        # The caller's stream may be busy, so copies and allocations must not be queued behind it.
        self._switch, self.follows = torch.cuda.stream(stream), None
        self._switch.__enter__()

    def __enter__(self) -> StreamScope:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.event = self.leave()
        raise_if_refusal(error)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.keep(_tensors.new_empty(filler_on(self.context[0]), shape, dtype=dtype))

    def keep(self, made: Tensor) -> Tensor:
        """For a tensor that has been made during the call."""
        self.made.append(made)
        return made

    def allocate(self, size: int, for_route: bool) -> Tensor:
        """Memory for an exchange between nodes. The native module holds it until the exchange's last launch.

        Scratch never gets `record_stream`, which would keep it from reuse until a capture ends, so that a graph held
        that of every layer. It belongs to the exchange's stream, or else is held until the caller's has waited.
        """
        new = functools.partial(_tensors.new_empty, filler_on(self.context[0]), (size,), dtype=torch.uint8)
        if not for_route and self.follows is not None and self._timing.is_async:
            with torch.cuda.stream(self.stream):
                return new()
        memory = new()
        if for_route:
            self.route_memory.append(self.keep(memory))
        elif self.follows is not None:
            self._scratch += (memory,)
        self.follow()
        return memory

    def read(self, name: str, tensor: Tensor, as_rows: bool = False, dtype: torch.dtype | None = None) -> _native.View:
        """Describes one of the caller's tensors, or a copy of it in a layout that kernels can read."""
        arranged = _tensors.readable_rows(tensor.flatten(0, -2)) if as_rows else _tensors.dense(tensor)
        self.tensors += (tensor,) if arranged is tensor else (tensor, arranged)
        return self.describe(name, arranged, dtype)

    def describe(self, name: str, tensor: Tensor, dtype: torch.dtype | None = None) -> _native.View:
        """With `dtype`, as a matrix of that type."""
        if dtype is None:
            return _tensors.view_of(name, tensor, self.context[0])
        (rows, width), size, step = tensor.shape, tensor.element_size(), dtype.itemsize
        pitch = width if tensor.is_contiguous() else tensor.stride(0)
        shape, strides = (rows, width * size // step), (pitch * size // step, 1)
        return name, _tensors.address_of(name, tensor), _tensors.DTYPE_CODES[dtype], shape, strides, self.context[0]

    def follow(self) -> None:
        """Comes before each launch, since preparing for it may have queued copies and fills on the caller's stream."""
        if self.follows is not None:
            _native.wait_stream(self.context, self.context[1], self.follows)

    def leave(self) -> EventOverlap:
        timing, stream, caller = self._timing, self.stream, self._caller
        if self._switch is not None:
            self._switch.__exit__(None, None, None)
            if caller is not None and not timing.holds:
                for tensor in self.made:
                    tensor.record_stream(caller)
        if not timing.is_async:
            if caller is not None:
                _native.wait_stream(self.context, caller.cuda_stream, self.context[1])
                self._scratch = ()
            return EventOverlap()
        tensors = self.tensors + self.made
        if stream is not None and not timing.holds:
            for tensor in tensors:
                tensor.record_stream(stream)
        return EventOverlap(EventHandle._after(stream, tensors if timing.holds else ()))
