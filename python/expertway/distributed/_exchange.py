"""One dispatch or combine: its tensors and its send and receive phases."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._arguments import require_count, require_option
from .._runtime import _tensors
from ._member import Member
from ._options import CombineOptions, SendOptions
from ._route import KeepAlive, Received, Route, Scratch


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

    def send(self, group: Member, extras: SendOptions | None) -> Callable[[], Received]:
        """Returns the receive phase. Ranks must agree on the label and the layer of `extras`."""
        x, ids, topk_weights, route, scales, cast, by_expert, alignment = self
        with group._refusing():
            context, held, memory = group._place(), KeepAlive(group.device), KeepAlive(group.device)
            if (ids is None) == (route is None):
                raise TypeError("exactly one of `ids` and `route` must be given")
            if alignment != 1 and not by_expert:
                raise ValueError(f"`alignment` is {alignment!r}, but applies only with `by_expert=True`")
            routing = held.view("ids", ids) if ids is not None else group._follow(route, context)._native
            weights = held.optional("topk_weights", topk_weights)
            inputs = held.view("x", x, _tensors.readable_rows), routing, weights, held.optional("scales", scales)
            sorts, cast = require_option("by_expert", by_expert, bool), require_option("cast", cast, bool)
            options = cast, require_count("alignment", alignment) if sorts else None, extras
            scratch = Scratch(group.device, group._left_scratch)
        allocate = _tensors.exchange_memory(x, scratch.tensors, memory.tensors)
        sent = group._native.send_dispatch(context, inputs, options, allocate)
        tokens, width = x.shape
        top_k = ids.shape[1] if ids is not None else route._top_k if route else 0
        sorts, slots = (route._by_expert, route._slots) if route else (sorts, None)
        experts = len(group.local_experts)
        deferring = group._native if extras and extras.defers_rows else None
        out: list[Any] = []

        def outputs(rows: int, dtype: int, scale_count: int, _: int, counts: list[int]) -> Any:
            nonlocal slots
            slots = sum(counts) if counts else slots
            parts = [
                ((rows, width), _tensors.DTYPES[dtype]),
                ((rows, scale_count), torch.float32) if scale_count else None,
                None if sorts or (route and deferring) else ((rows, top_k), torch.int64),
                None if weights is None else ((rows,) if sorts else (rows, top_k), torch.float32),
                ((experts,), torch.int32),
                ((1 + (experts if sorts else group.ranks),), torch.int32),
            ]
            out.extend(part and _tensors.new_empty(x, part[0], dtype=part[1]) for part in parts)
            return tuple(_tensors.optional_view("out", tensor, group._index) for tensor in out)

        def receive() -> Received:
            with group._refusing():
                context = group._place()
                held.use_on(context[1])
                scratch.receive_here()
                (route._memory if route else memory).use_on(context[1])
                made, late_rows = sent.receive(context, outputs, allocate, deferring)
                followed = route or Route(made, memory, tokens, top_k, sorts, slots)
                followed._late_rows = late_rows
                return Received(*out, followed)  # type: ignore[call-arg]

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

    def send(self, group: Member, carried: tuple[Tensor, Tensor] | None = None) -> Callable[[], Tensor]:
        """Returns the receive phase. `carried` is a float32 for each slot received, and where they go, [T, k]."""
        rows, route, terms, row_weights, topk_weights, biases, out = self
        with group._refusing():
            context, held = group._place(), KeepAlive(group.device)
            if len(biases) > 2:
                raise ValueError(f"`bias` has {len(biases)} tensors, but may have at most 2")
            operands = [held.optional("row_weights", row_weights), held.optional("topk_weights", topk_weights)]
            operands += [held.optional("bias", each, _tensors.readable_rows) for each in [*biases, None, None][:2]]
            rows_view = held.view("rows", rows, _tensors.readable_rows)
            inputs = rows_view, group._follow(route, context)._native, require_option("terms", terms, str)
            held.optional("out", out, lambda out: out)
            views = carried and (held.view("carried", carried[0]), held.view("carried", carried[1]))
            extras = views and CombineOptions(carried=views, selects=True)
            scratch = Scratch(group.device, group._left_scratch)
        try:
            allocate = _tensors.exchange_memory(rows, scratch.tensors, [])
            sent = group._native.send_combine(context, inputs, operands, extras, allocate)
        except _native.Error:
            # Across nodes, a fault can show before the native module has seen where the result goes.
            if out is not None and out.is_floating_point():
                out.fill_(torch.nan)
            raise

        def receive() -> Tensor:
            with group._refusing():
                context = group._place()
                held.use_on(context[1])
                scratch.receive_here()
                group._follow(route, context)
                result = _tensors.new_empty(rows, (route._tokens, rows.shape[1])) if out is None else out
                sent.receive(context, _tensors.view_of("out", result, group._index))
                torch.autograd.graph.increment_version(result)
                return result

        return receive
