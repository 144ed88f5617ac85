"""The layer on rows that are already grouped by expert: its record, kernel and fake."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import Operation, writing
from .._runtime._tensors import DTYPE_CODES, DTYPES, VECTOR_BYTES, execution_context, readable_rows
from .._runtime._weights import weight_shape
from ._flops import per_row, rows_in_use


class GroupedExperts(NamedTuple):
    rows: Tensor
    counts: Tensor
    scales: Tensor | None
    row_weights: Tensor | None
    # That of the result, as a position in `DTYPES`.
    dtype: int
    gate_up: Tensor
    gate_up_scales: Tensor | None
    gate_up_format: str
    down: Tensor
    down_scales: Tensor | None
    down_format: str
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    limit: float | None
    alpha: float | None
    interleaved: bool
    fp8_inputs: bool
    output_scale: float
    batch_invariant: bool


def dtype_code(name: str, dtype: torch.dtype) -> int:
    if dtype not in DTYPE_CODES:
        raise TypeError(f"`{name}` is {dtype}, but values must be bfloat16, float16 or float32")
    return DTYPE_CODES[dtype]


def _readable(rows: Tensor) -> Tensor:
    """As `readable_rows`. Padded rows can be read where they lie if they make one matrix."""
    if rows.dim() == 3:
        (outer, row_stride, step), (_, capacity, hidden) = rows.stride(), rows.shape
        is_aligned = (rows.data_ptr() | row_stride * rows.element_size()) % VECTOR_BYTES == 0
        if is_aligned and step == 1 and row_stride >= hidden and outer == capacity * row_stride:
            return rows
    return readable_rows(rows)


def _checked(layer: GroupedExperts) -> _native.Call:
    context = execution_context(layer.rows.get_device())
    return _native.grouped_experts(_tensors.reader, context, _readable(layer.rows), layer)


def warm_up(layer: GroupedExperts) -> None:
    """Compiles every kernel that these weights can need, with any rows."""
    _checked(layer).warm_up()


def _grouped_experts(layer: GroupedExperts, out: Tensor | None = None) -> Tensor:
    call = _checked(layer)
    y = _tensors.new_empty(layer.rows, layer.rows.shape, dtype=DTYPES[layer.dtype]) if out is None else out
    return _tensors.run(call, y)


def _fake(layer: GroupedExperts) -> Tensor:
    return layer.rows.new_empty(layer.rows.shape, dtype=DTYPES[layer.dtype])


def _flops(layer: GroupedExperts) -> int:
    gate_up = weight_shape(layer.gate_up, layer.gate_up_scales, layer.gate_up_format)
    down = weight_shape(layer.down, layer.down_scales, layer.down_format)
    return rows_in_use(layer.counts, math.prod(layer.rows.shape[:-1])) * (per_row(gate_up) + per_row(down))


grouped_experts = Operation("grouped_experts", [GroupedExperts], "Tensor", _grouped_experts, _fake, flops=_flops)
grouped_experts_into = writing("grouped_experts", [GroupedExperts], _grouped_experts, _flops)
