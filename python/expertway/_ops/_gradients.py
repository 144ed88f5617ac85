"""The forward and backward passes of training, on real tensors.

A backward pass returns only the gradients that `needs` asks for, in the order of the forward pass's arguments.
Each large temporary is dropped as soon as its last reader has been queued.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import _kernels
from .._runtime._products import Weight, product, weight_gradient
from ..quantization import _packed
from ..quantization._quantized import BLOCK
from ..quantization._recipe import Casts
from . import _stages

# Products take widths in steps of 16 bytes.
_STEP = 8
_MOST_DECODED_BYTES = 2**28


def experts_forward(
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    gate_up: Weight,
    down: Weight,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    kind: str,
    limit: float | None,
    alpha: float | None,
    interleaved: bool,
    most_rows: int | None,
    recipe: int,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The result, the activation's input (no rows of it without `keep`), and the three results of the sort.

    Only a layer across ranks gives `most_rows`.
    """
    activation, casts, steady = (kind, limit, alpha), Casts(recipe, x), most_rows is not None
    x, ids, topk_weights = _kernels._rows(x), _kernels._dense(ids), _kernels._dense(topk_weights)
    weights = gate_up, down, gate_up_bias, down_bias
    _kernels.experts(x, ids, topk_weights, *weights, *activation, interleaved, x, run=_only_check)
    casts.check(gate_up=gate_up, down=down)

    experts, projected, _ = gate_up.shape
    counts, token_of_row, row_of_slot = _stages.sort(ids, experts, most_rows)
    kept = _kernels.new_empty(x, (len(token_of_row) if keep else 0, projected))
    rows = product(
        casts.tokens("x", x, row_of_slot),
        casts.weight("gate_up", gate_up),
        counts,
        x.dtype,
        gather=token_of_row,
        bias=gate_up_bias,
        activation=activation,
        interleaved=interleaved,
        kept=kept if keep else None,
        cast=casts.fused,
        steady=steady,
    )
    rows = casts.rows("activation", rows, counts)
    rows = product(rows, casts.weight("down", down), counts, x.dtype, bias=down_bias, steady=steady)
    return _stages.sum_slots(rows, row_of_slot, topk_weights), kept, counts, token_of_row, row_of_slot


def experts_backward(
    grad: Tensor,
    x: Any,
    ids: Any,
    topk_weights: Tensor,
    gate_up: Any,
    down: Any,
    gate_up_bias: Any,
    down_bias: Any,
    kept: Tensor,
    counts: Tensor,
    token_of_row: Tensor,
    row_of_slot: Tensor,
    kind: str,
    limit: float | None,
    alpha: float | None,
    interleaved: bool,
    recipe: int,
    needs: Sequence[bool],
) -> list[Tensor]:
    """`x` is given only for the gradient of `gate_up`, and `ids` only for that of `topk_weights` with a `down_bias`."""
    needs_x, needs_topk_weights, needs_gate_up, needs_down, needs_gate_up_bias, needs_down_bias = needs
    x_grad = topk_weights_grad = gate_up_grad = down_grad = gate_up_bias_grad = down_bias_grad = None
    grad, topk_weights = _kernels._rows(grad), _kernels._dense(topk_weights)
    dtype, casts = grad.dtype, Casts(recipe, grad)
    # A cast for `weight_gradient` has done the gathering.
    gather = None if casts.of_activations else token_of_row

    if needs_down_bias:
        factors = _row_weights(topk_weights, row_of_slot, len(kept), dtype)
        down_bias_grad = _bias_gradient(grad, factors, counts, down_bias, token_of_row)
    if any(needs[:-1]):
        rows = casts.tokens("grads", grad, row_of_slot)
        rows = _input_gradient(casts, "down", rows, down, counts, dtype, token_of_row)
        kept_grads, weighted, slot_grads = _stages.activation_gradient(
            kept, rows, row_of_slot, topk_weights, (kind, limit, alpha), interleaved
        )
        del rows
        if needs_topk_weights:
            if down_bias is not None:
                slot_grads += _bias_dots(grad, down_bias, ids, row_of_slot)
            topk_weights_grad = slot_grads.to(topk_weights.dtype)
        if needs_down:
            weighted = casts.columns("weighted", weighted, counts)
            down_grad = weight_gradient(
                casts.columns("grads", grad, counts, token_of_row), weighted, counts, down, gather_grads=gather
            )
        del weighted
        if needs_gate_up_bias:
            gate_up_bias_grad = _bias_gradient(kept_grads, _ones(kept_grads), counts, gate_up_bias)
        rows, columns = casts.both("kept_grads", kept_grads, counts, rows=needs_x, columns=needs_gate_up)
        del kept_grads
        # The [T * k, H] rows come and go before the largest gradient is made.
        if needs_x:
            rows = _input_gradient(casts, "gate_up", rows, gate_up, counts, dtype)
            x_grad = _stages.sum_slots(rows, row_of_slot, None)
        del rows
        if needs_gate_up:
            inputs = casts.columns("x", _kernels._rows(x), counts, token_of_row)
            gate_up_grad = weight_gradient(columns, inputs, counts, gate_up, gather_inputs=gather)
    return _present(x_grad, topk_weights_grad, gate_up_grad, down_grad, gate_up_bias_grad, down_bias_grad)


def linear_forward(
    x: Tensor, w: Weight, counts: Tensor | None, bias: Tensor | None, float32: bool, recipe: int
) -> Tensor:
    dtype, casts = torch.float32 if float32 else x.dtype, Casts(recipe, x)
    if not recipe:
        return _kernels.linear(x, w, counts, bias, dtype=dtype)
    shape = _kernels.linear(x, w, counts, bias, run=_only_check).shape
    casts.check(w=w)
    counts = None if counts is None else _kernels._dense(counts)
    rows = casts.rows("x", _flat(x), counts)
    # Autograd would not let the caller change a view in place.
    return product(rows, casts.weight("w", w), counts, dtype, bias=bias).view(shape).detach()


def linear_backward(
    grad: Tensor,
    x: Any,
    w: Any,
    counts: Tensor | None,
    bias: Any,
    dtype: torch.dtype,
    recipe: int,
    needs: Sequence[bool],
) -> list[Tensor]:
    """`x` is given only for the gradient of `w`, and `dtype` is its type."""
    needs_x, needs_w, needs_bias = needs
    x_grad = w_grad = bias_grad = None
    casts, leading, outputs = Casts(recipe, grad), grad.shape[:-1], grad.shape[-1]
    counts, padding = None if counts is None else _kernels._dense(counts), -outputs % _STEP
    grad, padded = grad.to(dtype), w
    if padding:
        grad = F.pad(grad, (0, padding))
        padded = _padded(w) if isinstance(w, Tensor) else w
    grad = _flat(grad)

    if needs_bias:
        bias_grad = _bias_gradient(grad, _ones(grad), counts, bias)
    rows, columns = casts.both("grads", grad, counts, rows=needs_x, columns=needs_w)
    if needs_x:
        rows = _input_gradient(casts, "w", rows, padded, counts, dtype)
        x_grad = rows.view(*leading, rows.shape[-1])
    if needs_w:
        w_grad = weight_gradient(columns, casts.columns("x", _flat(x), counts), counts, padded)
        if padding:
            w_grad = gradient_like(w).copy_(w_grad[..., :outputs, :])
    return _present(x_grad, w_grad, bias_grad)


def gradient_like(w: Tensor) -> Tensor:
    """Room for a weight's gradient, which is dense and in the weight's storage order."""
    return w.new_empty(w.shape) if w.stride(-1) == 1 else w.new_empty(w.mT.shape).mT


def _only_check(*_: object) -> None:
    """Takes the place of running a call, so that bad arguments get the same errors as without gradients."""


def _present(*grads: Tensor | None) -> list[Tensor]:
    return [grad for grad in grads if grad is not None]


def _flat(x: Tensor) -> Tensor:
    return _kernels._rows(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def _padded(w: Tensor) -> Tensor:
    """With zeros for the outputs that fill a step."""
    padding = -w.shape[-2] % _STEP
    return F.pad(w, (0, 0, 0, padding)).contiguous() if padding else w


def _input_gradient(
    casts: Casts, role: str, grads: Any, w: Any, counts: Tensor | None, dtype: torch.dtype, gather: Tensor | None = None
) -> Tensor:
    """`grads @ w`. A quantised weight is decoded a range of inputs at a time."""
    if isinstance(w, Tensor):
        return product(grads, casts.weight(role, w, transposed=True), counts, dtype, gather=gather, steady=True)
    *others, inputs = w.shape
    most = max(_STEP, min(inputs // 4, _MOST_DECODED_BYTES // (math.prod(others) * dtype.itemsize)))
    # A range holds whole blocks of FP8 scales, or lies inside one.
    width = most - most % BLOCK or 2 ** (most.bit_length() - 1)
    result = _kernels.new_empty(grads, (len(grads if gather is None else gather), inputs), dtype=dtype)
    for first in range(0, inputs, width):
        out = result[:, first : first + width]
        product(grads, _padded(_packed.decode(w, first, out.shape[1], dtype)).mT, counts, dtype, gather=gather, out=out)
    return result


def _ones(rows: Tensor) -> Tensor:
    factors = rows.new_zeros(len(rows), _STEP)
    factors[:, 0].fill_(1)
    return factors


def _row_weights(topk_weights: Tensor, row_of_slot: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """Each row's routing weight, as two terms: its value rounded to `dtype`, and what that rounding lost."""
    # Unused slots, whose rows are negative, land in one more entry.
    weights = topk_weights.new_zeros(rows + 1, dtype=torch.float32)
    weights[row_of_slot.clamp(min=-1)] = topk_weights.float()
    factors = weights.new_zeros((rows, _STEP), dtype=dtype)
    factors[:, 0] = weights[:-1]
    factors[:, 1] = weights[:-1] - factors[:, 0]
    return factors


def _bias_gradient(
    grads: Tensor, factors: Tensor, counts: Tensor | None, bias: Tensor, gather: Tensor | None = None
) -> Tensor:
    """The sum of each group's rows of `grads`, each times the sum of its `factors`. Padding is left out."""
    like = _kernels.new_empty(grads, (*bias.shape[:-1], grads.shape[1], _STEP))
    sums = weight_gradient(grads, factors, counts, like, gather_grads=gather)[..., : bias.shape[-1], :]
    return (sums[..., 0].float() + sums[..., 1]).to(bias.dtype)


def _bias_dots(grad: Tensor, down_bias: Tensor, ids: Tensor, row_of_slot: Tensor) -> Tensor:
    """For each used slot, the dot product of its token's gradient and its expert's bias."""
    dots = product(grad, _kernels._rows(down_bias.to(grad.dtype)), None, torch.float32, steady=True)
    used = row_of_slot >= 0
    return torch.where(used, dots.gather(1, torch.where(used, ids, 0).long()), 0)
