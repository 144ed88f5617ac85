"""What the casts do with real tensors, as `_kernels` is for the layer, and their operations in the dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _kernels
from .._runtime._kernels import _dense, _place, _view
from .._runtime._library import _define
from .._runtime._products import _optional

TILE = 128
_LARGEST_FLOAT = torch.finfo(torch.float32).max

# A format's name, and the rows of a block with a float32 scale.
Format = tuple[str, int | None]
# The types of the data and of the scales, and the columns of a block.
FORMATS = {
    "e4m3": (torch.float8_e4m3fn, torch.float32, TILE),
    "e5m2": (torch.float8_e5m2, torch.float32, TILE),
    "mxfp8": (torch.float8_e4m3fn, torch.uint8, 32),
    "mxfp8_e5m2": (torch.float8_e5m2, torch.uint8, 32),
    "nvfp4": (torch.uint8, torch.float8_e4m3fn, 16),
}


class Coded(NamedTuple):
    """One orientation of a cast."""

    data: Tensor
    scales: Tensor
    tensor_scale: Tensor | None = None

    def views(self, index: int) -> _native.CodedViews:
        tensor_scale = _optional("tensor_scale", self.tensor_scale, index)
        return _view("data", self.data, index), _view("scales", self.scales, index), tensor_scale


def _up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


def _allocate(x: Tensor, format: Format, lines: int, length: int, align: int, empty: Callable[..., Tensor]) -> Coded:
    """Room for `lines` of `length` values, in rows that start every `align` bytes, with TransformerEngine's scales."""
    (name, block_rows), leading = format, x.shape[:-2]
    data_type, scales_type, block_columns = FORMATS[name]
    row_bytes, blocks = length // 2 if name == "nvfp4" else length, (length + block_columns - 1) // block_columns
    data = empty(x, (*leading, lines, _up(row_bytes, align)), dtype=data_type)
    if data.shape[-1] != row_bytes:
        data = data[..., :row_bytes]
    if scales_type != torch.float32:
        scales = x.new_zeros((*leading, _up(lines, TILE), _up(blocks, 4)), dtype=scales_type)[..., :lines, :blocks]
    elif block_rows is None:
        scales = empty(x, (1,) * x.dim(), dtype=scales_type)
    elif block_rows == 1:
        scales = empty(x, (*leading, blocks, _up(lines, 4)), dtype=scales_type).mT[..., :lines, :]
    else:
        scales = empty(x, (*leading, (lines + TILE - 1) // TILE, blocks), dtype=scales_type)
    return Coded(data, scales, empty(x, (), dtype=torch.float32) if name == "nvfp4" else None)


def _readable(x: Tensor) -> Tensor:
    """`x` itself if its rows are contiguous, or else a copy. Kernels read any alignment that suits the type."""
    if x.dim() and x.stride(-1) == 1 and x.data_ptr() % x.element_size() == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def run(
    x: Tensor,
    format: Format,
    rule: tuple[str, bool, float],
    sides: tuple[bool, bool],
    *,
    delayed: tuple[Tensor, Tensor] | None = None,
    training: tuple[int, Tensor | None] | None = None,
    gather: Tensor | None = None,
    counts: Tensor | None = None,
    align: int = 1,
) -> list[Coded | None]:
    """Casts by rows and by columns, as `sides` asks.

    `delayed` is the multiplier and the history to raise. `training` is the `margin` and `history` of `cast_operand`.
    """
    # A transposed view is read where it lies, with the two orientations trading places.
    swap = x.dim() in (2, 3) and x.stride(-1) != 1 and x.stride(-2) == 1 and gather is None and counts is None
    by_rows, by_columns = reversed(sides) if swap else sides
    x, index = _readable(x.mT if swap else x), x.get_device()
    gather, counts = None if gather is None else _dense(gather), None if counts is None else _dense(counts)
    multiplier, amax = (None, None) if delayed is None else (delayed[0], delayed[1][:1])
    call = _native.cast(
        _place(index),
        _view("x", x, index),
        format,
        rule,
        (
            _optional("history", multiplier, index),
            _optional("gather", gather, index),
            _optional("counts", counts, index),
        ),
        None if training is None else (training[0], _optional("history", training[1], index)),
    )
    rows, columns = x.shape[-2] if gather is None else len(gather), x.shape[-1]
    padded_rows = rows
    if counts is not None:
        started = min(len(counts), rows)
        padded_rows = TILE * (started + (rows - started) // TILE)
    copies = [
        _allocate(x, format, lines, length, align, _kernels.new_empty) if wanted else None
        for wanted, lines, length in ((by_rows, rows, columns), (by_columns, columns, padded_rows))
    ]
    scratch = _kernels.new_empty(x, call.scratch_bytes, dtype=torch.uint8)
    plain, transposed = (None if copy is None else copy.views(index) for copy in copies)
    call.run(plain, transposed, _optional("history", amax, index), _view("scratch", scratch, index))
    return copies[::-1] if swap else copies


def _flat(copies: list[Coded | None]) -> list[Tensor]:
    return [tensor for copy in copies if copy is not None for tensor in copy if tensor is not None]


def _cast(
    x: Tensor, name: str, block_rows: int | None, transposed: bool, formula: str, power_of_two: bool, epsilon: float
) -> list[Tensor]:
    return _flat(run(x, (name, block_rows), (formula, power_of_two, epsilon), (True, transposed)))


def _fake_cast(x: Tensor, name: str, block_rows: int | None, transposed: bool, *rule: Any) -> list[Tensor]:
    shapes = [x.shape[-2:], x.shape[-2:][::-1]][: 1 + transposed]
    return _flat([_allocate(x, (name, block_rows), lines, length, 1, Tensor.new_empty) for lines, length in shapes])


def _four(x: Tensor, results: list[Tensor]) -> tuple[Tensor, ...]:
    """torch.compile takes no list of results from an operation that also writes to an argument."""
    return (*results, *(x.new_empty(0) for _ in range(4 - len(results))))


def _cast_delayed(x: Tensor, name: str, transposed: bool, multiplier: Tensor, amaxes: Tensor) -> tuple[Tensor, ...]:
    rule = ("transformer_engine", False, 0.0)
    return _four(x, _flat(run(x, (name, None), rule, (True, transposed), delayed=(multiplier, amaxes))))


def _update_history(multiplier: Tensor, amaxes: Tensor, numerator: float, most_recent: bool) -> None:
    amax = amaxes[0] if most_recent else amaxes.max()
    # A number over a tensor would be a product with the reciprocal, which rounds twice.
    quotient = torch.full_like(amax, numerator).div_(amax).clamp_(max=_LARGEST_FLOAT)
    torch.where((amax > 0) & (amax <= _LARGEST_FLOAT), quotient, multiplier, out=multiplier)
    amaxes.copy_(amaxes.roll(-1))
    amaxes[:1].zero_()


def _values_shape(data: Tensor, name: str) -> tuple[int, ...]:
    return (*data.shape[:-1], *(size * (2 if name == "nvfp4" else 1) for size in data.shape[-1:]))


def _dequantize(
    data: Tensor, scales: Tensor, tensor_scale: Tensor | None, name: str, block_rows: int | None, dtype: int
) -> Tensor:
    index, coded = data.get_device(), Coded(_readable(data), scales, tensor_scale)
    out = _kernels.new_empty(data, _values_shape(data, name), dtype=_kernels.DTYPES[dtype])
    _native.dequantize(_place(index), coded.views(index), (name, block_rows), _view("out", out, index))
    return out


def _fake_dequantize(data: Tensor, scales: Tensor, tensor_scale: Any, name: str, block_rows: Any, dtype: int) -> Tensor:
    return data.new_empty(_values_shape(data, name), dtype=_kernels.DTYPES[dtype])


# These have no gradients. Their callers detach what they pass.
cast = _define(
    "cast",
    "(Tensor x, str format, int? block_rows, bool transposed, str formula, bool power_of_two, float epsilon) "
    "-> Tensor[]",
    _cast,
    _fake_cast,
)
cast_delayed = _define(
    "cast_delayed",
    "(Tensor x, str format, bool transposed, Tensor multiplier, Tensor(a!) amaxes) -> (Tensor, Tensor, Tensor, Tensor)",
    _cast_delayed,
    lambda x, name, transposed, *_: _four(x, _fake_cast(x, name, None, transposed)),
)
update_history = _define(
    "update_history",
    "(Tensor(a!) multiplier, Tensor(b!) amaxes, float numerator, bool most_recent) -> ()",
    _update_history,
    lambda *args: None,
)
dequantize = _define(
    "dequantize_cast",
    "(Tensor data, Tensor scales, Tensor? tensor_scale, str format, int? block_rows, int dtype) -> Tensor",
    _dequantize,
    _fake_dequantize,
)
