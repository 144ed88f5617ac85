"""What the casts do with real tensors, and their operations in the dispatcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import define
from .._runtime._tensors import execution_context, optional_view, view_of

TILE = _native.WeightFormat.FP8_BLOCK
_LARGEST_FLOAT = torch.finfo(torch.float32).max

# A format's name, and the rows of a block with a float32 scale.
Format = tuple[str, int | None]
# The types and the layout of each format.
FORMATS = _native.CAST_FORMATS


class Coded(NamedTuple):
    """One orientation of a cast."""

    data: Tensor
    scales: Tensor
    tensor_scale: Tensor | None = None

    def views(self, index: int) -> _native.CodedViews:
        tensor_scale = optional_view("tensor_scale", self.tensor_scale, index)
        return view_of("data", self.data, index), view_of("scales", self.scales, index), tensor_scale


def _divide_up(size: int, step: int) -> int:
    return (size + step - 1) // step


def _allocate(x: Tensor, format: Format, lines: int, length: int, empty: Callable[..., Tensor]) -> Coded:
    """Room for `lines` of `length` values, and for their scales."""
    layout, leading, is_nvfp4 = FORMATS[format], x.shape[:-2], format[0] == "nvfp4"
    data = empty(x, (*leading, lines, length // 2 if is_nvfp4 else length), dtype=getattr(torch, layout["data_dtype"]))
    dtype = getattr(torch, layout["scales_dtype"])
    if layout["block"] is None:
        return Coded(data, empty(x, (1,) * x.dim(), dtype=dtype))
    sides = [_divide_up(size, block) for size, block in zip((lines, length), layout["block"], strict=True)]
    padded = [_divide_up(size, step) * step for size, step in zip(sides, layout["align"], strict=True)]
    if layout["column_major"]:
        scales = empty(x, (*leading, *padded[::-1]), dtype=dtype).mT
    else:
        # Kernels that read byte scales read their padding too.
        scales = (empty if dtype == torch.float32 else Tensor.new_zeros)(x, (*leading, *padded), dtype=dtype)
    return Coded(data, scales[..., : sides[0], : sides[1]], empty(x, (), dtype=torch.float32) if is_nvfp4 else None)


def _readable(x: Tensor) -> Tensor:
    """`x` itself if its rows are contiguous, or else a copy. Kernels read any alignment that suits the type."""
    if x.dim() and x.stride(-1) == 1 and x.data_ptr() % x.element_size() == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _run(
    x: Tensor,
    format: Format,
    rule: tuple[str, bool, float],
    transposed: bool,
    delayed: tuple[Tensor, Tensor] | None = None,
) -> list[Tensor]:
    """The tensors of the cast, and then those of the `transposed` one. `delayed` is the multiplier and the history."""
    # A transposed view is read where it lies, with the two orientations trading places.
    swap = x.dim() in (2, 3) and x.stride(-1) != 1 and x.stride(-2) == 1
    x, index = _readable(x.mT if swap else x), x.get_device()
    multiplier, amax = (None, None) if delayed is None else (delayed[0], delayed[1][:1])
    call = _native.cast(
        execution_context(index), view_of("x", x, index), format, *rule, optional_view("history", multiplier, index)
    )
    rows, columns = x.shape[-2:]
    copies = [
        _allocate(x, format, lines, length, _tensors.new_empty) if transposed or is_plain else None
        for is_plain, lines, length in ((not swap, rows, columns), (swap, columns, rows))
    ]
    scratch = _tensors.new_empty(x, call.scratch_bytes, dtype=torch.uint8)
    views = [None if copy is None else copy.views(index) for copy in copies]
    call.run(views, optional_view("history", amax, index), view_of("scratch", scratch, index))
    return _flat(copies[::-1] if swap else copies)


def _flat(copies: list[Coded | None]) -> list[Tensor]:
    return [tensor for copy in copies if copy is not None for tensor in copy if tensor is not None]


def _cast(
    x: Tensor, name: str, block_rows: int | None, transposed: bool, formula: str, power_of_two: bool, epsilon: float
) -> list[Tensor]:
    return _run(x, (name, block_rows), (formula, power_of_two, epsilon), transposed)


def _fake_cast(x: Tensor, name: str, block_rows: int | None, transposed: bool, *rule: Any) -> list[Tensor]:
    shapes = [x.shape[-2:], x.shape[-2:][::-1]][: 1 + transposed]
    return _flat([_allocate(x, (name, block_rows), lines, length, Tensor.new_empty) for lines, length in shapes])


def _four(x: Tensor, results: list[Tensor]) -> tuple[Tensor, ...]:
    """torch.compile takes no list of results from an operation that also writes to an argument."""
    return (*results, *(x.new_empty(0) for _ in range(4 - len(results))))


def _cast_delayed(x: Tensor, name: str, transposed: bool, multiplier: Tensor, amaxes: Tensor) -> tuple[Tensor, ...]:
    rule = ("transformer_engine", False, 0.0)
    return _four(x, _run(x, (name, None), rule, transposed, (multiplier, amaxes)))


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
    out = _tensors.new_empty(data, _values_shape(data, name), dtype=_tensors.DTYPES[dtype])
    _native.dequantize(execution_context(index), coded.views(index), (name, block_rows), view_of("out", out, index))
    return out


def _fake_dequantize(data: Tensor, scales: Tensor, tensor_scale: Any, name: str, block_rows: Any, dtype: int) -> Tensor:
    return data.new_empty(_values_shape(data, name), dtype=_tensors.DTYPES[dtype])


# These have no gradients. Their callers detach what they pass.
cast = define(
    "cast",
    "(Tensor x, str format, int? block_rows, bool transposed, str formula, bool power_of_two, float epsilon) "
    "-> Tensor[]",
    _cast,
    _fake_cast,
)
cast_delayed = define(
    "cast_delayed",
    "(Tensor x, str format, bool transposed, Tensor multiplier, Tensor(a!) amaxes) -> (Tensor, Tensor, Tensor, Tensor)",
    _cast_delayed,
    lambda x, name, transposed, *_: _four(x, _fake_cast(x, name, None, transposed)),
)
update_history = define(
    "update_history",
    "(Tensor(a!) multiplier, Tensor(b!) amaxes, float numerator, bool most_recent) -> ()",
    _update_history,
    lambda *args: None,
)
dequantize = define(
    "dequantize_cast",
    "(Tensor data, Tensor scales, Tensor? tensor_scale, str format, int? block_rows, int dtype) -> Tensor",
    _dequantize,
    _fake_dequantize,
)
