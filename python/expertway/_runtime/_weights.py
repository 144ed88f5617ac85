"""How a weight crosses the dispatcher and the native module: as its data, its scales or None, and its format.

The format is the text of a `_native.WeightFormat`, which torch.compile takes as a constant. It is empty for a plain
tensor. The native module owns every fact about formats.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._native import WeightFormat

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The format that a text stands for.
describe = cache(WeightFormat)


class Quantized(NamedTuple):
    """FP8 values with their scales, or low-bit matrices, [bytes] or [experts, bytes], that hold their own."""

    data: Tensor
    scales: Tensor | None
    format: str

    @property
    def shape(self) -> torch.Size:
        return weight_shape(*self)


def weight_shape(data: Tensor, scales: Tensor | None, format: str) -> torch.Size:
    """The shape of the weight that these stand for. PyTorch 2.7 cannot trace the property of a named tuple."""
    return (
        data.shape
        if scales is not None or not format
        else torch.Size((*data.shape[:-1], *fact(format, "matrix_shape")))
    )


def _constant(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does, without the second that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@_constant
def fact(format: str, name: str) -> Any:
    """An attribute of a format. torch.compile cannot trace the native module, so it asks while it compiles."""
    return getattr(describe(format), name)


@_constant
def fp8_format(block_rows: int) -> str:
    return str(WeightFormat.fp8(block_rows))
