"""A layer that trains across ranks, as two operations for torch.compile. They make the exchanges of the eager layer.

The number of rows that arrive is known only at run time, and a route is no tensor. So what the forward pass keeps stays
outside the graph, for as long as its *ticket* lives: a byte that the graph saves for the backward pass.

The compiler orders and repeats operations by their sizes, which differ between ranks. It may do neither with these.
Under activation checkpointing the ticket is dropped, and the backward operation itself repeats the forward pass.
"""

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._native import Error
from .._ops import _experts
from .._ops._autograd import refuse_second_order, restore, save, wanted
from .._ops._experts import _DIFFERENTIABLE, ExpertParallel, Experts
from .._runtime._library import Operation
from .._runtime._torch import is_in_backward
from .._runtime._tracing import NeverRepeated, keep_in_order
from ..quantization._recipe import numbered
from . import _exchange_gradients, _layer_passes
from .group import ExpertGroup


class _Forward(NamedTuple):
    # The names of the fields that need gradients, between spaces.
    wanted: str
    is_grad_enabled: bool


class _Backward(NamedTuple):
    grad: Tensor
    wanted: str
    # Without one, the forward pass is repeated.
    ticket: Tensor | None
    group: int
    layer_key: Tensor


_kept: WeakKeyDictionary[torch.UntypedStorage, _layer_passes.Kept] = WeakKeyDictionary()


def train(group: ExpertGroup, layer_key: Tensor, call: Experts) -> Tensor:
    parallel = ExpertParallel(group._turn, group._number, layer_key)
    return forward(*_Forward("", torch.is_grad_enabled()), *parallel, *call)[0]


@torch.compiler.disable
@torch.no_grad()
def _forward(given: _Forward, parallel: ExpertParallel, layer: Experts) -> tuple[Tensor, Tensor]:
    group = _experts.group_numbered(parallel.group)
    with group._native, group._refusing():
        y, kept = _layer_passes.Forward(group, parallel.layer_key, given.wanted.split(), given.is_grad_enabled).run(
            layer
        )
        ticket = torch.empty_like(parallel.order_token)
        if given.wanted:
            _kept[ticket.untyped_storage()] = kept
        return y, ticket


@torch.compiler.disable
@torch.no_grad()
def _backward(given: _Backward, layer: Experts) -> tuple[Tensor, ...]:
    group, names = _experts.group_numbered(given.group), given.wanted.split()
    with group._native, group._refusing():
        if is_in_backward():
            _exchange_gradients.leave_on_failure(group)
        if given.ticket is None:
            kept = _layer_passes.Forward(group, given.layer_key, names, True).repeat(layer)
        elif (kept := _kept.get(given.ticket.untyped_storage())) is None:  # type: ignore[assignment]
            raise Error(
                "a hook has copied the tensors that a compiled layer with `ep` saved, as offloading does; run the "
                "layer outside that hook, or outside torch.compile"
            )
        found = _layer_passes.backward(group, kept, layer, given.grad, names)
        if "topk_weights" in found:
            found["topk_weights"] = found["topk_weights"].to(layer.topk_weights.dtype)
        return _results(given, found)


def _results(given: _Backward, gradients: dict[str, Tensor]) -> tuple[Tensor, ...]:
    """One for each field that can have a gradient. PyTorch 2.7 cannot keep in order what returns a list."""
    names = given.wanted.split()
    return tuple(gradients[name] if name in names else given.grad.new_empty(0) for name in _DIFFERENTIABLE)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, keys: Any, *args: Any) -> Any:
        parallel, layer = ExpertParallel(*args[2:5]), Experts(*args[5:])
        ctx.wanted, ctx.group = " ".join(wanted(layer, _DIFFERENTIABLE)), parallel.group
        with NeverRepeated() as nodes:
            y, ticket = operation.below_autograd(keys, *_Forward(ctx.wanted, True), *parallel, *layer)
        ctx.repeats, ctx.recipe = nodes.were_checkpointed, numbered(layer.recipe)
        ctx.mark_non_differentiable(ticket)
        # A compiled graph saves only those that its backward pass reads.
        save(ctx, layer, ticket, parallel.layer_key)
        return y, ticket

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        refuse_second_order("experts")
        layer, (ticket, layer_key) = restore(ctx)
        given = _Backward(grads[0], ctx.wanted, None if ctx.repeats else ticket, ctx.group, layer_key)
        # Of `x`, only the shape and the type are read otherwise.
        found = backward(*given, *(layer if ctx.repeats else layer._replace(x=given.grad)))
        gradients = {name: found[_DIFFERENTIABLE.index(name)] for name in ctx.wanted.split()}
        return *[None] * (len(ctx.needs_input_grad) - len(layer)), *map(gradients.get, layer._fields)


def _fake_forward(given: _Forward, parallel: ExpertParallel, layer: Experts) -> tuple[Tensor, Tensor]:
    return layer.x.new_empty(layer.x.shape), torch.empty_like(parallel.order_token)


def _fake_backward(given: _Backward, layer: Experts) -> tuple[Tensor, ...]:
    return _results(given, {name: _experts.gradient_like(layer, name) for name in given.wanted.split()})


forward = Operation(
    "expert_parallel_forward",
    [_Forward, ExpertParallel, Experts],
    "(Tensor, Tensor)",
    _forward,
    _fake_forward,
    _Function,
    keeps_memory=True,
)
backward = Operation(
    "expert_parallel_backward",
    [_Backward, Experts],
    f"({', '.join(['Tensor'] * len(_DIFFERENTIABLE))})",
    _backward,
    _fake_backward,
    keeps_memory=True,
)
keep_in_order(backward._ops.values())
