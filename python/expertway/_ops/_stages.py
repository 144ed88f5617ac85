"""The steps around a layer's products, and their gradients, on real tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _native
from .._runtime import _kernels
from .._runtime._kernels import _dense, _place, _rows, _view


def sort(ids: Tensor, experts: int, most_rows: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """The layer's stable sort: each expert's count, each row's token and each slot's row, all int32.

    Unused slots and rows get -1. There is a row for every slot, or `most_rows` if at most so many are used.
    """
    if experts < 1:
        raise ValueError(f"`experts` is {experts}, but must be at least 1")
    if most_rows is not None and most_rows < 0:
        raise ValueError(f"`most_rows` is {most_rows}, but must not be negative")
    index, ids = ids.get_device(), _dense(ids)
    counts = _kernels.new_empty(ids, experts, dtype=torch.int32)
    token_of_row = _kernels.new_empty(ids, ids.numel() if most_rows is None else most_rows, dtype=torch.int32)
    row_of_slot = _kernels.new_empty(ids, ids.shape, dtype=torch.int32)
    scratch: list[Tensor] = []
    _native.sort_slots(
        _place(index),
        _view("ids", ids, index),
        (
            _view("counts", counts, index),
            _view("token_of_row", token_of_row, index),
            _view("row_of_slot", row_of_slot, index),
        ),
        _kernels.allocator(ids, scratch),
    )
    return counts, token_of_row, row_of_slot


def sum_slots(rows: Tensor, row_of_slot: Tensor, topk_weights: Tensor | None) -> Tensor:
    """The sum of each token's rows times their weights, which are 1 if there are none."""
    index, rows, row_of_slot = rows.get_device(), _rows(rows.contiguous()), _dense(row_of_slot)
    topk_weights = None if topk_weights is None else _dense(topk_weights)
    out = _kernels.new_empty(rows, row_of_slot.shape[:1] + rows.shape[1:])
    _native.sum_slots(
        _place(index),
        _view("rows", rows, index),
        _view("row_of_slot", row_of_slot, index),
        None if topk_weights is None else _view("topk_weights", topk_weights, index),
        _view("out", out, index),
    )
    return out


def activation_gradient(
    kept: Tensor,
    grads: Tensor,
    row_of_slot: Tensor,
    topk_weights: Tensor,
    activation: tuple[str, float | None, float | None],
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `kept`, the weighted activation and the gradient of the weights.

    `grads` is the gradient of the weighted activation. Rows that no slot names are left unwritten.
    """
    index, kept, grads = kept.get_device(), _rows(kept.contiguous()), _rows(grads.contiguous())
    row_of_slot, topk_weights = _dense(row_of_slot), _dense(topk_weights)
    kept_grads, weighted = _kernels.new_empty(kept, kept.shape), _kernels.new_empty(kept, grads.shape)
    weight_grads = _kernels.new_empty(kept, row_of_slot.shape, dtype=torch.float32)
    _native.activation_gradient(
        _place(index),
        (
            _view("kept", kept, index),
            _view("grads", grads, index),
            _view("row_of_slot", row_of_slot, index),
            _view("topk_weights", topk_weights, index),
        ),
        activation,
        interleaved,
        (
            _view("kept_grads", kept_grads, index),
            _view("weighted", weighted, index),
            _view("weight_grads", weight_grads, index),
        ),
    )
    return kept_grads, weighted, weight_grads


def route_gradient(logits: Tensor, ids: Tensor, grads: Tensor, score: str, renormalize: bool, scale: float) -> Tensor:
    """The gradient of the logits, given `grads`, that of the weights which `route` gave with `ids`."""
    index, logits, ids, grads = logits.get_device(), _dense(logits), _dense(ids), _dense(grads)
    out = _kernels.new_empty(logits, logits.shape)
    _native.route_gradient(
        _place(index),
        (_view("logits", logits, index), _view("ids", ids, index), _view("grads", grads, index)),
        (score, renormalize, scale),
        _view("out", out, index),
    )
    return out
