"""Copies tokens to rows and sums rows into tokens. Each is the other's gradient.

`row_of_slot`, int32 [T, slots], names each token's rows, with -1 for none. No row is named twice.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops._autograd import refuse_second_order
from .._runtime import _library
from .._runtime._tensors import MAX_EXPERTS, MAX_TOP_K, dense, readable_rows, steps, view_of

_WIDTH_STEP = 8
# Bounds the float32 products that the weights' gradient is summed from.
_CHUNK_ELEMENTS = 2**25


def _sum(rows: Tensor, row_of_slot: Tensor, weights: Tensor | None) -> Tensor:
    count, width = rows.shape
    too_many, beyond = (row_of_slot[:, MAX_TOP_K:] >= 0).any(dim=1, keepdim=True), row_of_slot[:, :MAX_TOP_K] >= count
    if rows.is_cpu and too_many.any():
        raise ValueError(f"token {int(too_many.nonzero()[0, 0])} has over {MAX_TOP_K} experts, which is the limit")
    if rows.is_cpu and beyond.any():
        raise ValueError(f"`row_id_map` names row {int(row_of_slot.max())}, but `inp` has {count} rows")
    if not rows.numel() or not row_of_slot.numel():
        return rows.new_zeros(len(row_of_slot), width)
    # A GPU cannot report those two faults without a wait, so their tokens become NaN.
    faulty = too_many | beyond
    weights = torch.where(faulty, math.nan, 1.0 if weights is None else weights[:, :MAX_TOP_K]).float()
    row_of_slot = torch.where(faulty, 0, row_of_slot[:, :MAX_TOP_K])
    if width % _WIDTH_STEP:
        rows = F.pad(rows, (0, -width % _WIDTH_STEP))
    tensors = {
        "rows": readable_rows(rows.contiguous()),
        "row_of_slot": dense(row_of_slot),
        "topk_weights": dense(weights),
    }
    sums = steps(rows).sum(*(view_of(name, tensor, rows.get_device()) for name, tensor in tensors.items()))
    # Autograd would not let the caller change a view in place.
    return sums[:, :width].clone(memory_format=torch.contiguous_format) if width % _WIDTH_STEP else sums


def _sort(ids: Tensor) -> Tensor:
    # On a GPU the sort marks such a slot, and the sum of its token is NaN.
    if ids.is_cpu and ids.numel() and (largest := int(ids.max())) > MAX_EXPERTS:
        raise ValueError(f"`routing_map` has {largest}, but an id must be below {MAX_EXPERTS}; give an unused slot -1")
    ids = dense(ids)
    return steps(ids).sort(view_of("ids", ids, ids.get_device()), MAX_EXPERTS, ids.numel())[2]


_sum_slots = _library.define(
    "te_sum",
    "(Tensor rows, Tensor row_of_slot, Tensor? weights) -> Tensor",
    _sum,
    lambda rows, row_of_slot, weights: rows.new_empty(row_of_slot.shape[0], rows.shape[1]),
)
sort = _library.define(
    "te_sort", "(Tensor ids) -> Tensor", _sort, lambda ids: ids.new_empty(ids.shape, dtype=torch.int32)
)


def slot_of_row(row_of_slot: Tensor, rows: int) -> Tensor:
    """The inverse map, with one past the last slot for a row that none names."""
    places = row_of_slot.flatten().long()
    slots = torch.arange(places.shape[0], device=places.device)
    places = torch.where((places >= 0) & (places < rows), places, rows)
    return places.new_full((rows + 1,), places.shape[0]).scatter(0, places, slots)[:rows]


def pick(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]`, with zeros for one past the last. Lengthening `values` costs less than masking the result."""
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])]).index_select(0, index)


class Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, row_of_slot: Tensor, slots: Tensor) -> Tensor:
        ctx.save_for_backward(row_of_slot)
        return pick(tokens, slots // row_of_slot.shape[1])

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Any:
        refuse_second_order("te.moe_permute")
        return _sum_slots(grads, ctx.saved_tensors[0], None), None, None


class Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, row_of_slot: Tensor, weights: Tensor | None) -> Tensor:
        ctx.rows = rows.shape[0]
        ctx.save_for_backward(rows if weights is not None and weights.requires_grad else None, row_of_slot, weights)
        return _sum_slots(rows, row_of_slot, weights)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> Any:
        refuse_second_order("te.moe_unpermute")
        rows, row_of_slot, weights = ctx.saved_tensors
        slots = slot_of_row(row_of_slot, ctx.rows)
        tokens = slots // row_of_slot.shape[1]
        if weights is None:
            return pick(grads, tokens), None, None
        row_grads = weight_grads = None
        if ctx.needs_input_grad[0]:
            # As a sum of one row, which is multiplied in FP32 and rounded once.
            sources = torch.where(tokens < grads.shape[0], tokens, -1).int()
            row_grads = _sum_slots(grads, sources[:, None], pick(weights.flatten(), slots)[:, None])
        if rows is not None:
            step = max(1, _CHUNK_ELEMENTS // max(1, rows.shape[1]))
            padded = F.pad(grads, (0, 0, 0, 1))
            chunks = zip(tokens.split(step), rows.split(step), strict=True)
            dots = torch.cat([(padded.index_select(0, own).float() * chunk).sum(dim=1) for own, chunk in chunks])
            index = torch.where(row_of_slot < 0, ctx.rows, row_of_slot.clamp(max=ctx.rows))
            weight_grads = pick(dots, index.flatten()).view(weights.shape)
        return row_grads, None, weight_grads
