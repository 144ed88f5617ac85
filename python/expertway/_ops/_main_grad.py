"""Backward passes that add the weights' gradients to float32 `main_grad` tensors, in the wgrad's epilogue.

Those tensors change between a call's forward and backward pass, as other microbatches add to them. So they are neither
saved for backward nor part of a compiled graph.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arguments import require_tensor
from .._runtime._torch import will_run
from . import _experts, _linear

# A function is called in the backward pass. If it gives None, the gradient is returned as ever.
MainGrad = Tensor | Callable[[], Tensor | None] | None


class _Sum(NamedTuple):
    """The `main_grad` of the weight that a record has as `field`."""

    field: str
    main_grad: MainGrad
    # The weight's node in autograd's graph, if it has a gradient.
    node: Any


def _with_sums(record: Any, **main_grads: MainGrad) -> tuple[list[_Sum], Any]:
    # Autograd cannot always say whether it will reach a leaf, but can say so of a view.
    views = {field: getattr(record, field)[...] for field in main_grads}
    sums = [_Sum(field, main_grad, views[field].grad_fn) for field, main_grad in main_grads.items()]
    return sums, record._replace(**views)


def _resolve(ctx: Any) -> tuple[list[str], list[Tensor | None]]:
    """The fields whose gradients this pass finds, and each weight's tensor. A pass may ask for no weight's gradient."""
    idle = [each.field for each in ctx.sums if each.node is None or not will_run(each.node)]
    totals = [None if each.field in idle else each.main_grad for each in ctx.sums]
    return [name for name in ctx.wanted if name not in idle], [each() if callable(each) else each for each in totals]


class _Experts(torch.autograd.Function):
    """Like every autograd function of a record, it takes two arguments before the fields."""

    @staticmethod
    def forward(ctx: Any, operation: Any, sums: list[_Sum], *layer: Any) -> Tensor:
        ctx.sums = sums
        return _experts.forward_pass(ctx, _experts.Experts(*layer), operation)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _experts.backward_pass(ctx, grads[0], *_resolve(ctx))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Any, sums: list[_Sum], *linear: Any) -> Tensor:
        ctx.sums = sums
        return _linear.forward_pass(ctx, _linear.Linear(*linear), operation)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        names, (main_grad,) = _resolve(ctx)
        return _linear.backward_pass(ctx, grads[0], names, main_grad)


def check(name: str, main_grad: Any, w: Any) -> None:
    """Fails before the forward pass, where the native check would wait for the backward pass."""
    if main_grad is None:
        return
    if not isinstance(w, Tensor) or hasattr(w, "device_mesh"):
        found = f"its weight is of type {type(w).__name__}"
        raise TypeError(f"`{name}` is given, but {found}, and must be a plain tensor; pass None")
    if callable(main_grad):
        return
    require_tensor(name, main_grad)
    if (main_grad.dtype, main_grad.shape, main_grad.device) != (torch.float32, w.shape, w.device):
        found = f"{main_grad.dtype} of shape {list(main_grad.shape)} on {main_grad.device}"
        raise ValueError(f"`{name}` is {found}, but must be float32 of shape {list(w.shape)} on {w.device}")


@torch._disable_dynamo
def experts(main_grads: Any, layer: _experts.Experts) -> Tensor:
    sums, layer = _with_sums(layer, gate_up=main_grads[0], down=main_grads[1])
    return _Experts.apply(_experts.forward_saving, sums, *layer)


@torch._disable_dynamo
def linear(main_grad: MainGrad, call: _linear.Linear) -> Tensor:
    sums, call = _with_sums(call, w=main_grad)
    return _Linear.apply(_linear.linear, sums, *call)
