"""Backward passes that add the weights' gradients to float32 `main_grad` tensors, in the wgrad's epilogue.

Those tensors change between a call's forward and backward pass, as other microbatches add to them. So they are neither
saved for backward nor part of a compiled graph.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_tensor
from . import _experts, _linear

# A function is called in the backward pass. If it gives None, the gradient is returned as ever.
MainGrad = Tensor | Callable[[], Tensor | None] | None


def _resolved(main_grad: MainGrad) -> Tensor | None:
    return main_grad() if callable(main_grad) else main_grad


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, main_grads: Any, _: None, *layer: Any) -> Tensor:
        ctx.main_grads = main_grads
        return _experts.forward_pass(ctx, _experts.Experts(*layer), _experts.forward_saving)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _experts.backward_pass(ctx, grads[0], [_resolved(each) for each in ctx.main_grads])


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, main_grad: MainGrad, _: None, *linear: Any) -> Tensor:
        ctx.main_grad = main_grad
        return _linear.forward_pass(ctx, _linear.Linear(*linear), _linear.linear)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return _linear.backward_pass(ctx, grads[0], _resolved(ctx.main_grad))


def check(name: str, main_grad: Any, w: Any) -> None:
    """Fails before the forward pass, where the native check would wait for the backward pass."""
    if main_grad is None or callable(main_grad):
        return
    require_tensor(name, main_grad)
    if not isinstance(w, Tensor):
        raise TypeError(f"`{name}` is given, but its weight is quantised and has no gradient; pass None")
    if (main_grad.dtype, main_grad.shape, main_grad.device) != (torch.float32, w.shape, w.device):
        found = f"{main_grad.dtype} of shape {list(main_grad.shape)} on {main_grad.device}"
        raise ValueError(f"`{name}` is {found}, but must be float32 of shape {list(w.shape)} on {w.device}")


@torch._disable_dynamo
def experts(main_grads: Any, layer: _experts.Experts) -> Tensor:
    return _Experts.apply(tuple(main_grads), None, *layer)


@torch._disable_dynamo
def linear(main_grad: MainGrad, call: _linear.Linear) -> Tensor:
    return _Linear.apply(main_grad, None, *call)
