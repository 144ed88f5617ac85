"""What a dispatch returns, and what keeps the tensors of an exchange alive."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _native
from .._native import Error, LateRows
from .._runtime import _streams, _tensors
from .._runtime._library import unfit_reason


class KeepAlive:
    """Keeps the tensors of an exchange alive, and safe from reuse while another stream still needs them."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.index = device, -1 if device.type == "cpu" else device.index
        self.tensors: list[Tensor] = []
        self.captured = _streams.is_capturing(device)
        self.streams = {_tensors.execution_context(self.index)[1]}

    def view(self, name: str, tensor: Tensor, arrange: Callable[[Tensor], Tensor] = _tensors.dense) -> _native.View:
        """Describes one of the caller's tensors, or a copy of it in a layout that kernels can read."""
        if problem := unfit_reason("Tensor", tensor):
            raise TypeError(f"`{name}` {problem}")
        if tensor.device != self.device:
            raise ValueError(f"`{name}` is on {tensor.device}, but the group is on {self.device}; move it there")
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise Error(f"`{name}` has a tangent, but the exchange has no forward-mode gradient; pass it without")
        self.tensors.append(arrange(tensor))
        return _tensors.view_of(name, self.tensors[-1], self.index)

    def optional(
        self, name: str, tensor: Tensor | None, arrange: Callable[[Tensor], Tensor] = _tensors.dense
    ) -> _native.View | None:
        return None if tensor is None else self.view(name, tensor, arrange)

    def use_on(self, stream: int) -> None:
        self.streams.add(stream)
        if len(self.streams) > 1:
            for tensor in self.tensors:
                tensor.record_stream(torch.cuda.current_stream(self.device))


class Scratch:
    """The private memory of an exchange between nodes, which belongs to the stream that it is sent on.

    `record_stream` would keep a block from reuse until its capture ends, so a graph would hold that of every layer.
    Scratch that a capture has received on another stream is therefore left with the group, until the next send
    on its own stream.
    """

    def __init__(self, device: torch.device, left: list[Scratch]) -> None:
        self.tensors: list[Tensor] = []
        self._left = left
        self._sender = self._receiver = _streams.current(device.index) if device.type == "cuda" else None
        for earlier in [each for each in left if each._sender == self._sender]:
            assert earlier._sender is not None and earlier._receiver is not None
            _streams.follow_in_capture(earlier._sender, earlier._receiver)
            left.remove(earlier)

    def receive_here(self) -> None:
        """Lets the current stream run the receive phase."""
        if not self.tensors or self._sender is None:
            return
        self._receiver = _streams.current(self._sender.device_index)
        if self._receiver == self._sender:
            return
        if _streams.is_capturing(self._sender.device):
            self._left.append(self)
        else:
            for tensor in self.tensors:
                tensor.record_stream(self._receiver)


@dataclass(eq=False, repr=False)
class Route:
    """Where one dispatch's tokens went. It owns its data, and can be used any number of times."""

    _native: _native.Route
    _memory: KeepAlive
    _tokens: int
    _top_k: int
    _by_expert: bool
    # The used slots that have arrived, if the host has been told. Then no rows lie past those in use.
    _slots: int | None
    _times_followed: int = 0
    # Those of the latest dispatch along it, if that has deferred them.
    _late_rows: LateRows | None = None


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
