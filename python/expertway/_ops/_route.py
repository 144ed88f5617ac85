"""Routing: its record, kernels, fakes and gradient."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import Operation
from .._runtime._tensors import dense, execution_context, view_of
from ._autograd import refuse_second_order, restore, returned, save


class Route(NamedTuple):
    logits: Tensor
    top_k: int
    score: str
    renormalize: bool
    bias: Tensor | None
    groups: int
    keep_groups: int
    scale: float


class _Backward(NamedTuple):
    ids: Tensor
    # The gradient of the routing weights.
    grads: Tensor


def _results(call: Route, new_empty: Any = Tensor.new_empty) -> tuple[Tensor, Tensor]:
    """Room for the ids and the weights. Bad arguments get none, and the native module refuses them."""
    logits, top_k = call.logits, call.top_k
    shape = (logits.shape[0], top_k) if logits.dim() == 2 and 0 < top_k <= logits.shape[1] else (0, 0)
    return new_empty(logits, shape, dtype=torch.int64), new_empty(logits, shape, dtype=torch.float32)


def _route(call: Route) -> tuple[Tensor, Tensor]:
    ids, topk_weights = _results(call, _tensors.new_empty)
    _native.route(_tensors.reader, execution_context(call.logits.get_device()), call, ids, topk_weights)
    return ids, topk_weights


def _backward(given: _Backward, call: Route) -> Tensor:
    index, logits, ids, grads = call.logits.get_device(), dense(call.logits), dense(given.ids), dense(given.grads)
    out = _tensors.new_empty(logits, logits.shape)
    inputs = view_of("logits", logits, index), view_of("ids", ids, index), view_of("grads", grads, index)
    _native.route_backward(execution_context(index), call, inputs, view_of("out", out, index))
    return out


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, keys: Any, *args: Any) -> Any:
        ids, topk_weights = operation.below_autograd(keys, *args)
        ctx.set_materialize_grads(False)
        # The bias only chooses, so it has no gradient.
        save(ctx, Route(*args)._replace(bias=None), ids)
        return ids, topk_weights

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        refuse_second_order("route")
        call, (ids,) = restore(ctx)
        return returned(ctx, {} if grads[1] is None else {"logits": backward(*_Backward(ids, grads[1]), *call)})


route = Operation("route", [Route], "(Tensor, Tensor)", _route, _results, _Function)
backward = Operation(
    "route_backward", [_Backward, Route], "Tensor", _backward, lambda _, call: call.logits.new_empty(call.logits.shape)
)
