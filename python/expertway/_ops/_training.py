"""Registers the operations that have gradients. Each pass is one operation, which torch.compile does not look into.

Everything that a backward pass reads goes through `save_for_backward`, where checkpointing and hooks can reach it.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import Error
from .._runtime import _kernels
from .._runtime._library import _EXPERTS, _LINEAR, _define, _define_guarded, _fake_linear, _with_scales, below_autograd
from ..quantization._recipe import numbered
from . import _gradients, _stages


def _refuse_second_order(name: str) -> None:
    # What was kept has no history, so a graph of the backward pass would silently lack terms.
    if torch.is_grad_enabled():
        raise Error(f"expertway.{name} has no second gradient; differentiate it without `create_graph=True`")


def _placed(ctx: Any, grads: Iterable[Tensor]) -> tuple[Tensor | None, ...]:
    """Spreads the gradients that were needed over all the arguments of `forward`."""
    remaining = iter(grads)
    return tuple(next(remaining) if needed else None for needed in ctx.needs_input_grad)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, name: str, keys: Any, *args: Any) -> Any:
        logits, _, score, renormalize, _, _, _, scale = args
        ids, topk_weights = below_autograd(op, keys, *args)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(logits, ids)
        ctx.options = score, renormalize, scale
        return ids, topk_weights

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        _refuse_second_order("route")
        # The bias only chooses, so it has no gradient.
        needed = ctx.needs_input_grad[3] and grads[1] is not None
        logits_grad = _route_backward(*ctx.saved_tensors, grads[1], *ctx.options) if needed else None
        return None, None, None, logits_grad, *[None] * 7


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, name: str, keys: Any, *args: Any) -> Any:
        x, ids, topk_weights, gate_up, down, gate_up_bias, down_bias, *gate, _, recipe, _ = args[:-4]
        gate_up_scales, gate_up_format, down_scales, down_format = args[-4:]
        y, *kept = below_autograd(op, keys, *args[:-5], True, *args[-4:])
        needs = _needs(x, topk_weights, gate_up, down, gate_up_bias, down_bias)
        ctx.mark_non_differentiable(*kept)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(
            x if needs[2] else None,
            ids if needs[1] and down_bias is not None else None,
            *(topk_weights, gate_up, down, gate_up_bias, down_bias, *kept, gate_up_scales, down_scales),
        )
        ctx.options, ctx.formats = (*gate, recipe, needs), (gate_up_format, down_format)
        # This keeps a recipe alive that the caller made for one call.
        ctx.recipe = numbered(recipe)
        return y, *kept

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        _refuse_second_order("experts")
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        *saved, gate_up_scales, down_scales = ctx.saved_tensors
        scales = gate_up_scales, ctx.formats[0], down_scales, ctx.formats[1]
        return _placed(ctx, _experts_backward(grads[0], *saved, *ctx.options, *scales))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, name: str, keys: Any, *args: Any) -> Any:
        x, w, counts, bias, _, recipe, scales, ctx.format = args
        y = below_autograd(op, keys, *args)
        needs = _needs(x, w, bias)
        ctx.save_for_backward(x if needs[1] else None, w, counts, bias, scales)
        ctx.options, ctx.recipe = (x.dtype, recipe, needs), numbered(recipe)
        ctx.op_name = "linear" if counts is None else "grouped_linear"
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        _refuse_second_order(ctx.op_name)
        *saved, scales = ctx.saved_tensors
        return _placed(ctx, _linear_backward(grads[0], *saved, *ctx.options, scales, ctx.format))


def _needs(*inputs: Tensor | None) -> list[bool]:
    return [tensor is not None and tensor.requires_grad for tensor in inputs]


def _fake_route(logits: Tensor, top_k: int, *options: Any) -> tuple[Tensor, Tensor]:
    shape = _kernels.routing_shape(logits, top_k)
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape, dtype=torch.float32)


def _fake_experts(x: Tensor, ids: Tensor, topk_weights: Tensor, gate_up: Tensor, *args: Any) -> tuple[Tensor, ...]:
    if gate_up.dim() != 3:
        raise ValueError(f"`gate_up` has shape {list(gate_up.shape)}, but must be [experts, outputs, hidden]")
    most_rows, _, keep = args[-7:-4]
    rows = ids.numel() if most_rows is None else most_rows
    indices = (x.new_empty(shape, dtype=torch.int32) for shape in (gate_up.shape[:1], (rows,), ids.shape))
    return x.new_empty(x.shape), x.new_empty((rows if keep else 0, gate_up.shape[1])), *indices


def _fake_experts_backward(grad: Tensor, x: Any, ids: Any, topk_weights: Tensor, *args: Any) -> list[Tensor]:
    gate_up, down, gate_up_bias, down_bias = args[:4]
    return _fake_gradients(args[-5], (grad, topk_weights, gate_up, down, gate_up_bias, down_bias), weights=(2, 3))


def _fake_trained_linear(x: Tensor, w: Tensor, counts: Any, bias: Any, float32: bool, *_: Any) -> Tensor:
    return _fake_linear(x, w, counts).to(torch.float32 if float32 else x.dtype)


def _fake_linear_backward(grad: Tensor, x: Any, w: Tensor, counts: Any, bias: Any, *args: Any) -> list[Tensor]:
    dtype, _, needs = args[:3]
    return _fake_gradients(needs, (grad.new_empty((*grad.shape[:-1], w.shape[-1]), dtype=dtype), w, bias), weights=(1,))


def _fake_gradients(needs: Sequence[bool], inputs: Sequence[Any], *, weights: Sequence[int]) -> list[Tensor]:
    return [
        _gradients.gradient_like(like) if place in weights else like.new_empty(like.shape)
        for place, like in enumerate(inputs)
        if needs[place]
    ]


_ROUTE = "Tensor logits, int top_k, str score, bool renormalize, Tensor? bias, int groups, int keep_groups, float scale"
route = _define_guarded("route", f"({_ROUTE}) -> (Tensor, Tensor)", _kernels.route, _fake_route, function=_Route)
_route_backward = _define(
    "route_backward",
    "(Tensor logits, Tensor ids, Tensor grad, str score, bool renormalize, float scale) -> Tensor",
    _stages.route_gradient,
    lambda logits, *_: logits.new_empty(logits.shape),
)

_takes, _kernel, _fake = _with_scales(
    _gradients.experts_forward,
    _fake_experts,
    f"{_EXPERTS}, SymInt? most_rows, int recipe, bool keep",
    "gate_up",
    "down",
)
experts = _define_guarded(
    "trained_experts",
    f"({_takes}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _kernel,
    _fake,
    function=_Experts,
)
_takes, _kernel, _fake = _with_scales(
    _gradients.experts_backward,
    _fake_experts_backward,
    "Tensor grad, Tensor? x, Tensor? ids, Tensor topk_weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, "
    "Tensor? down_bias, Tensor kept, Tensor counts, Tensor token_of_row, Tensor row_of_slot, str activation, "
    "float? limit, float? alpha, bool interleaved, int recipe, bool[] needs",
    "gate_up",
    "down",
)
_experts_backward = _define("experts_backward", f"({_takes}) -> Tensor[]", _kernel, _fake)

_takes, _kernel, _fake = _with_scales(
    _gradients.linear_forward, _fake_trained_linear, f"{_LINEAR}, bool float32, int recipe", "w"
)
linear = _define_guarded("trained_linear", f"({_takes}) -> Tensor", _kernel, _fake, function=_Linear)
_takes, _kernel, _fake = _with_scales(
    _gradients.linear_backward,
    _fake_linear_backward,
    "Tensor grad, Tensor? x, Tensor w, Tensor? counts, Tensor? bias, ScalarType dtype, int recipe, bool[] needs",
    "w",
)
_linear_backward = _define("linear_backward", f"({_takes}) -> Tensor[]", _kernel, _fake)
