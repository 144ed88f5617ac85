"""FP8 weights with blocks of any size. Those that the FP8 kernels can scale stay plain, and finer ones are packed."""

import math
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_tensor
from .._native import WeightFormat
from .._runtime._tensors import FLOATS
from .._runtime._weights import Quantized, fp8_format
from . import _packed, _saved
from ._cast import cast
from ._checks import first_fault, first_true, is_readable, require_finite_scales, require_matrices, require_plain

BLOCK, STEP = WeightFormat.FP8_BLOCK, WeightFormat.FP8_STEP
_LEAST_COLUMNS = 32


def wrap(data: Tensor, scales: Tensor, rows: int, columns: int) -> Quantized:
    """The weight whose value at [n, k] is multiplied by `scales[n // rows, k // columns]`."""
    if torch.compiler.is_compiling() and columns == BLOCK and (rows % STEP == 0 or rows == scales.shape[-1] == 1):
        return _saved.fp8_from_parts(data, scales, rows)
    _require_side("`block_rows`", rows, 1)
    _require_side("`block_columns`", columns, _LEAST_COLUMNS)
    if columns == BLOCK and rows % STEP == 0:
        return _saved.fp8_from_parts(data, scales, rows)
    require_matrices("data", data, (torch.float8_e4m3fn,))
    require_tensor("scales", scales, (*FLOATS, torch.float8_e8m0fnu))
    *experts, outputs, inputs = data.shape
    grid = [*experts, -(-outputs // rows), -(-inputs // columns)]
    if scales.dim() != len(grid) or any(size not in (1, own) for size, own in zip(scales.shape, grid, strict=True)):
        raise ValueError(
            f"`scales` has shape {list(scales.shape)}, but must be {grid} for blocks of {rows} by {columns}, or 1 "
            "where it is shared"
        )
    down, across = scales.shape[-2:]
    rows, columns = rows if down > 1 else outputs, columns if across > 1 else inputs
    if _stays_plain(data.shape, rows, columns):
        if across > 1 and columns > BLOCK:
            scales = _repeated(scales.float(), -1, columns // BLOCK, -(-inputs // BLOCK))
        if down > 1 and rows > 1 and rows % STEP:
            scales, rows = _repeated(scales.float(), -2, rows, outputs), 1
        return _saved.fp8_from_parts(data, scales, rows if down > 1 else BLOCK)
    if not outputs or not inputs or inputs % 8:
        raise ValueError(f"`data` has shape {list(data.shape)}, but must have some rows, of a multiple of 8 values")
    require_finite_scales("scales", scales)
    # Bfloat16 holds every power of two that E8M0 does.
    scales = scales.bfloat16() if scales.dtype == torch.float8_e8m0fnu else scales
    scales = _repeated(scales, -2, rows, outputs).expand(*experts, outputs, across)
    return _saved.low_bit_from_parts("fp8_groups", columns, codes=data.view(torch.uint8), scales=scales)


def quantize(weight: Tensor, block: Any) -> Quantized:
    """`block` is as for `ew.quantize`."""
    if block is None:
        return _cast_in_squares(weight.detach())
    require_plain("weight", weight)
    rows, columns = _sides(block, weight.shape)
    if (rows, columns) == (BLOCK, BLOCK) or not weight.numel():
        return _cast_in_squares(weight.detach())
    format = str(WeightFormat.fp8_groups(weight.shape, columns))
    if not _stays_plain(weight.shape, rows, columns):
        return Quantized(_packed.quantize(weight.detach(), format, rows), None, format)
    data, scales = _packed.quantize_fp8(weight.detach(), format, rows)
    return wrap(data, scales, rows, -(-columns // _LEAST_COLUMNS) * _LEAST_COLUMNS)


def finer_scales(scales: Tensor, outputs: int, rows: int, divisor: int) -> Tensor:
    """The scales of blocks of `rows`, repeated for blocks of a divisor of that."""
    return _repeated(scales, -2, rows // divisor, -(-outputs // divisor))


def _sides(block: Any, shape: torch.Size) -> tuple[int, int]:
    outputs, inputs = (max(size, 1) for size in shape[-2:])
    if isinstance(block, str) and block in ("channel", "tensor"):
        return 1 if block == "channel" else outputs, inputs
    if not isinstance(block, tuple | list) or len(block) != 2:
        raise ValueError(f"`block` is {block!r}, but must be 'channel', 'tensor' or (rows, columns)")
    _require_side("the first side of `block`", block[0], 1)
    _require_side("the second side of `block`", block[1], _LEAST_COLUMNS)
    return block[0], block[1]


def _require_side(name: str, size: Any, step: int) -> None:
    if not isinstance(size, int) or isinstance(size, bool):
        raise TypeError(f"{name} is {size!r}, but must be an integer")
    if not 0 < size < 2**31 or size % step:
        wanted = "positive" if step == 1 else f"a positive multiple of {step}"
        raise ValueError(f"{name} is {size}, but must be {wanted} and below 2^31")


def _stays_plain(shape: torch.Size, rows: int, columns: int) -> bool:
    outputs, inputs = shape[-2:]
    is_coarse = columns % BLOCK == 0 and (rows % STEP == 0 or rows >= outputs)
    return inputs % STEP == 0 and (is_coarse or columns >= inputs)


def _repeated(scales: Tensor, dim: int, times: int, size: int) -> Tensor:
    return scales.repeat_interleave(min(times, size), dim).narrow(dim, 0, size)


def _cast_in_squares(weight: Tensor) -> Quantized:
    """It stays clear of the native module, which torch.compile cannot trace."""
    blocks = cast(weight, "e4m3", block=(BLOCK, BLOCK))
    if not weight.numel():
        return Quantized(blocks.data, blocks.scales, fp8_format(BLOCK))
    # The cast saturates. Unlike `isfinite`, these make no tensor of the weight's size.
    finite = weight.amax((-2, -1), keepdim=True).isfinite() & weight.amin((-2, -1), keepdim=True).isfinite()
    if is_readable(finite) and not finite.all():
        expert = first_true(~finite)[:-2]
        where = f"in expert {expert[0]}, " if expert else ""
        raise ValueError(f"{where}`weight` {first_fault(weight[tuple(expert)])}, but must be finite")
    return Quantized(blocks.data, blocks.scales.masked_fill(~finite, math.nan), fp8_format(BLOCK))
