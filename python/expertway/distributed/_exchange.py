"""One dispatch or combine: its tensors, its two halves, and what it returns."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .. import _native
from .._native import Error
from .._runtime import _kernels, _streams
from .._runtime._library import _problem
from ._extras import Sending, Summing, Watch

if TYPE_CHECKING:
    from .group import ExpertGroup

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
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
            raise Error(f"`{name}` has a tangent, but the exchange has no forward-mode gradient; pass it without")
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

    def __init__(
        self, _native: _native.Route, _memory: Held, _tokens: int, _top_k: int, _by_expert: bool, _slots: int | None
    ) -> None:
        self._native, self._memory = _native, _memory
        self._tokens, self._top_k, self._by_expert = _tokens, _top_k, _by_expert
        # The used slots that have arrived, if the host has been told. Then no rows lie past those in use.
        self._slots = _slots
        self._times_followed = 0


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

    def __init__(self, _group: ExpertGroup, _receive: Callable[[], _Result]) -> None:
        self._queue, self._caller, self._device = _group._in_flight, _group._caller, _group.device
        self._mark: _streams.Mark | None = None
        self._unfinished = True
        self._receive: Callable[[], _Result] | None = _receive
        self._outcome: tuple[_Result] | BaseException = Error("the group was closed before this exchange was received")
        self._queue.append(self)

    @torch.compiler.disable
    def wait(self) -> _Result:
        """Receives it, after any that were sent earlier. The result is ready for use on the current stream."""
        if self._unfinished:
            with self._caller:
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


class Layer(NamedTuple):
    """What ranks compare of the layer that a dispatch is for."""

    number: int
    activation: _native.ActivationSpec


class Dispatch(NamedTuple):
    """The arguments of `ExpertGroup.dispatch`, unchecked."""

    x: Tensor
    ids: Tensor | None = None
    topk_weights: Tensor | None = None
    route: Route | None = None
    scales: Tensor | None = None
    cast: bool = False
    by_expert: bool = False
    alignment: int = 1

    def send(self, group: ExpertGroup, *, label: int = 0, layer: Layer | None = None) -> Callable[[], Received]:
        """Returns the receiving half. Ranks must agree on `label`, and on the `layer` that takes the rows."""
        x, ids, topk_weights, route, scales, cast, by_expert, alignment = self
        with group._refusing():
            place, held, memory = group._place(), Held(group.device), Held(group.device)
            if (ids is None) == (route is None):
                raise TypeError("exactly one of `ids` and `route` must be given")
            if alignment != 1 and not by_expert:
                raise ValueError(f"`alignment` is {alignment!r}, but applies only with `by_expert=True`")
            way = held.view("ids", ids) if ids is not None else group._follow(route, place)._native
            weights = held.optional("topk_weights", topk_weights)
            inputs = held.view("x", x, _kernels._rows), way, weights, held.optional("scales", scales)
            sorts = _typed("by_expert", by_expert, bool)
            number, activation = layer or (0, None)
            extras = Sending(Watch(), label=label, layer=number, activation=activation) if label or layer else None
            options = _typed("cast", cast, bool), _count("alignment", alignment) if sorts else None, extras
        far = _kernels.far_memory(x, held.tensors, memory.tensors)
        sent = group._native.send_dispatch(place, inputs, options, _kernels.allocator(x, memory.tensors), far)
        tokens, width = x.shape
        top_k = ids.shape[1] if ids is not None else route._top_k if route else 0
        sorts, slots = (route._by_expert, route._slots) if route else (sorts, None)
        experts = len(group.local_experts)
        out: list[Any] = []

        def outputs(rows: int, dtype: int, scale_count: int, _: int, counts: list[int]) -> Any:
            nonlocal slots
            slots = sum(counts) if counts else slots
            parts = [
                ((rows, width), _kernels.DTYPES[dtype]),
                ((rows, scale_count), torch.float32) if scale_count else None,
                None if sorts else ((rows, top_k), torch.int64),
                None if weights is None else ((rows,) if sorts else (rows, top_k), torch.float32),
                ((experts,), torch.int32),
                ((1 + (experts if sorts else group.ranks),), torch.int32),
            ]
            out.extend(part and _kernels.new_empty(x, part[0], dtype=part[1]) for part in parts)
            return [None if tensor is None else _kernels._view("out", tensor, group._index) for tensor in out], None

        def receive() -> Received:
            with group._refusing():
                place = group._place()
                held.use_on(place[1])
                (route._memory if route else memory).use_on(place[1])
                made = sent.receive(place, outputs, _kernels.allocator(x, memory.tensors))
                return Received(*out, route or Route(made, memory, tokens, top_k, sorts, slots))  # type: ignore[call-arg]

        return receive


class Combine(NamedTuple):
    """The arguments of `ExpertGroup.combine`, unchecked."""

    rows: Tensor
    route: Route
    terms: str = "ranks"
    row_weights: Tensor | None = None
    topk_weights: Tensor | None = None
    biases: Sequence[Tensor | None] = ()
    out: Tensor | None = None

    def send(self, group: ExpertGroup, *, carried: tuple[Tensor, Tensor] | None = None) -> Callable[[], Tensor]:
        """Returns the receiving half. `carried` is a float32 for each slot received, and where they go, [T, k]."""
        rows, route, terms, row_weights, topk_weights, biases, out = self
        with group._refusing():
            place, held = group._place(), Held(group.device)
            if len(biases) > 2:
                raise ValueError(f"`bias` has {len(biases)} tensors, but may have at most 2")
            operands = [held.optional("row_weights", row_weights), held.optional("topk_weights", topk_weights)]
            operands += [held.optional("bias", each, _kernels._rows) for each in [*biases, None, None][:2]]
            inputs = (
                held.view("rows", rows, _kernels._rows),
                group._follow(route, place)._native,
                _typed("terms", terms, str),
            )
            held.optional("out", out, lambda out: out)
            views = carried and (held.view("carried", carried[0]), held.view("carried", carried[1]))
            extras = views and Summing(Watch(), carried=views, selects=True)
        try:
            far = _kernels.far_memory(rows, held.tensors, [])
            sent = group._native.send_combine(place, inputs, operands, extras, far)
        except _native.Error:
            # Across nodes, a fault can show before the native module has seen where the result goes.
            if out is not None and out.is_floating_point():
                out.fill_(torch.nan)
            raise

        def receive() -> Tensor:
            with group._refusing():
                place = group._place()
                held.use_on(place[1])
                group._follow(route, place)
                result = _kernels.new_empty(rows, (route._tokens, rows.shape[1])) if out is None else out
                sent.receive(place, _kernels._view("out", result, group._index))
                torch.autograd.graph.increment_version(result)
                return result

        return receive


def _typed(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` is {value!r}, but must be of type {kind.__name__}")
    return value


def _count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` is {value!r}, but must be an integer")
    if not 0 < value < 2**63:
        raise ValueError(f"`{name}` is {value}, but must be above 0 and fit in 64 bits")
    return operator.index(value)
