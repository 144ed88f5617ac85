"""The layer on rows that are already grouped by expert: its record, kernel and fake."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import Operation, writing
from .._runtime._tensors import (
    DTYPE_CODES,
    DTYPES,
    VECTOR_BYTES,
    dense,
    execution_context,
    optional_view,
    readable_rows,
    view_of,
)
from ._experts import describe_mlp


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


def _checked(layer: GroupedExperts) -> tuple[_native.Call, tuple[Any, ...]]:
    """The native call, and the tensors that it reads, which must be held until it has run."""
    rows, counts, index = _readable(layer.rows), dense(layer.counts), layer.rows.get_device()
    row_weights = None if layer.row_weights is None else dense(layer.row_weights)
    mlp, biases = describe_mlp(layer, index)
    call = _native.grouped_experts(
        execution_context(index),
        (view_of("rows", rows, index), view_of("counts", counts, index, True)),
        optional_view("scales", layer.scales, index),
        layer.dtype,
        optional_view("row_weights", row_weights, index),
        mlp,
    )
    return call, (rows, counts, row_weights, biases)


def warm_up(layer: GroupedExperts) -> None:
    """Compiles every kernel that these weights can need, with any rows."""
    call, _held = _checked(layer)
    call.warm_up()


def _grouped_experts(layer: GroupedExperts, out: Tensor | None = None) -> Tensor:
    call, _held = _checked(layer)
    y = _tensors.new_empty(layer.rows, layer.rows.shape, dtype=DTYPES[layer.dtype]) if out is None else out
    _tensors.run(call, view_of("out", y, layer.rows.get_device()), y)
    return y


def _fake(layer: GroupedExperts) -> Tensor:
    return layer.rows.new_empty(layer.rows.shape, dtype=DTYPES[layer.dtype])


grouped_experts = Operation("grouped_experts", [GroupedExperts], "Tensor", _grouped_experts, _fake)
grouped_experts_into = writing("grouped_experts", [GroupedExperts], _grouped_experts)
