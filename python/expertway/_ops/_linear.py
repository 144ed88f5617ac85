"""The linear operations: their record, kernels, fakes and gradient."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import Operation, writing
from .._runtime._tensors import execution_context, optional_view, readable_rows, view_of
from .._runtime._weights import weight_shape
from ..quantization._recipe import numbered, start_pass
from ._autograd import refuse_second_order, restore, returned, save, wanted, weight_gradient_like
from ._flops import per_row, rows_in_use


class Linear(NamedTuple):
    """With `counts`, it is grouped. Without, `x` may have any number of leading dimensions."""

    x: Tensor
    w: Tensor
    counts: Tensor | None
    bias: Tensor | None
    w_scales: Tensor | None = None
    w_format: str = ""
    # The number of a `Recipe`, or 0 for none.
    recipe: int = 0
    # Whether the FP32 sums are returned unrounded.
    float32: bool = False
    fp8_inputs: bool = False
    # The bytes of the weight's `WeightCast`.
    cast: Tensor | None = None


class _MainGrad(NamedTuple):
    main_grad: Tensor | None


class _Backward(NamedTuple):
    grad: Tensor
    # The names of the fields whose gradients are returned, between spaces.
    wanted: str


def _result_shape(linear: Linear) -> tuple[int, ...]:
    shape = weight_shape(linear.w, linear.w_scales, linear.w_format)
    if len(shape) < 2:
        expected = "[outputs, inputs]" if linear.counts is None else "[experts, outputs, inputs]"
        raise ValueError(f"`w` has shape {list(shape)}, but must be {expected}")
    return (*linear.x.shape[:-1], shape[-2])


def _is_flattened(linear: Linear) -> bool:
    return linear.counts is None and linear.x.dim() not in (0, 2)


def _flat(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def checked(linear: Linear) -> _native.Call:
    x = readable_rows(_flat(linear.x) if _is_flattened(linear) else linear.x)
    return _native.linear(_tensors.reader, execution_context(x.get_device()), x, linear)


def _linear(linear: Linear, out: Tensor | None = None) -> Tensor:
    call, x, y, shape = checked(linear), linear.x, out, _result_shape(linear)
    if y is None:
        y = _tensors.new_empty(x, shape, dtype=torch.float32) if linear.float32 else _tensors.new_empty(x, shape)
    rows = _flat_out(y, shape) if _is_flattened(linear) else y
    if linear.recipe:
        start_pass(call, y, linear.recipe, linear.cast).linear_forward(view_of("out", rows, x.get_device()))
    else:
        _tensors.run(call, rows)
    return y


def _flat_out(out: Tensor, shape: tuple[int, ...]) -> Tensor:
    if out.shape != shape:
        raise ValueError(f"`out` has shape {list(out.shape)}, but must be {list(shape)}")
    try:
        return out.view(math.prod(shape[:-1]), shape[-1])
    except RuntimeError:
        raise ValueError(f"`out` has strides {list(out.stride())}, but its rows must be evenly spaced") from None


def _backward(given: _Backward, linear: Linear, main_grad: Tensor | None = None) -> list[Tensor]:
    call, grad, names = checked(linear), readable_rows(_flat(given.grad)), given.wanted.split()
    view, total = view_of("grad", grad, grad.get_device()), optional_view("main_grad", main_grad, grad.get_device())
    gradients = start_pass(call, grad, linear.recipe, linear.cast).linear_backward(view, names, total)
    if "x" in gradients:
        gradients["x"] = gradients["x"].view(*given.grad.shape[:-1], linear.x.shape[-1])
    return [gradients[name] for name in names if name in gradients]


def _fake(linear: Linear) -> Tensor:
    return linear.x.new_empty(_result_shape(linear), dtype=torch.float32 if linear.float32 else None)


def _fake_backward(given: _Backward, linear: Linear, main_grad: Tensor | None = None) -> list[Tensor]:
    def gradient(name: str) -> Tensor:
        like = getattr(linear, name)
        if name == "x":
            return like.new_empty((*given.grad.shape[:-1], like.shape[-1]))
        return weight_gradient_like(like) if name == "w" else like.new_empty(like.shape)

    return [gradient(name) for name in given.wanted.split() if name != "w" or main_grad is None]


def _gemm_flops(linear: Linear, rows_like: Tensor) -> int:
    rows = math.prod(rows_like.shape[:-1])
    rows = rows if linear.counts is None else rows_in_use(linear.counts, rows)
    return rows * per_row(weight_shape(linear.w, linear.w_scales, linear.w_format))


def _flops(linear: Linear) -> int:
    return _gemm_flops(linear, linear.x)


def _backward_flops(given: _Backward, linear: Linear) -> int:
    return _gemm_flops(linear, given.grad) * len({"x", "w"} & set(given.wanted.split()))


def forward_pass(ctx: Any, linear: Linear, run: Callable[..., Tensor]) -> Tensor:
    """`run` is the operation, at some level of the dispatcher."""
    y = run(*linear)
    # Holding the recipe keeps one alive that the caller made for one call.
    ctx.wanted, ctx.recipe = wanted(linear, ("x", "w", "bias")), numbered(linear.recipe)
    ctx.inputs, ctx.dtype = linear.x.shape[-1], linear.x.dtype
    save(ctx, linear if "w" in ctx.wanted else linear._replace(x=None))  # type: ignore[arg-type]
    return y


def backward_pass(ctx: Any, grad: Tensor, names: list[str], main_grad: Tensor | None = None) -> Any:
    """`names` are the fields whose gradients it finds."""
    linear, _ = restore(ctx)
    refuse_second_order("linear" if linear.counts is None else "grouped_linear")
    if linear.x is None:
        linear = linear._replace(x=grad.new_empty((0, ctx.inputs), dtype=ctx.dtype))
    args = *_Backward(grad, " ".join(names)), *linear
    if main_grad is None:
        return returned(ctx, dict(zip(names, backward(*args), strict=True)))
    names = [name for name in names if name != "w"]
    return returned(ctx, dict(zip(names, backward_adding(main_grad, *args), strict=True)))


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, keys: Any, *args: Any) -> Any:
        return forward_pass(ctx, Linear(*args), partial(operation.below_autograd, keys))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return backward_pass(ctx, grads[0], ctx.wanted)


linear = Operation("linear", [Linear], "Tensor", _linear, _fake, _Function, flops=_flops)
linear_into = writing("linear", [Linear], _linear, _flops)
backward = Operation(
    "linear_backward", [_Backward, Linear], "Tensor[]", _backward, _fake_backward, flops=_backward_flops
)
backward_adding = Operation(
    "linear_backward_adding",
    [_MainGrad, _Backward, Linear],
    "Tensor[]",
    lambda total, given, linear: _backward(given, linear, *total),
    lambda total, given, linear: _fake_backward(given, linear, *total),
    flops=lambda _, *others: _backward_flops(*others),
)
