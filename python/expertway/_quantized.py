"""Weights that are stored in fewer than 16 bits."""

from __future__ import annotations

import torch
from torch import Tensor

from ._products import Scaled

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FORMATS = ("fp8",)
BLOCK = 128
STEP = 16
# Elements, which bounds the float32 temporary to 256 MiB.
_DECODED_AT_ONCE = 2**26


class QuantizedWeight:
    """A weight, [N, K] or [E, N, K], that `experts`, `linear` and `grouped_linear` take in place of a tensor.

    Make one with `quantize`, or wrap tensors that are already quantised with `QuantizedWeight.fp8`.
    """

    def __init__(self, *, _format: str, _data: Tensor, _scales: Tensor, _block_rows: int, _dtype: torch.dtype) -> None:
        self.format = _format
        self.data = _data
        self.scales = _scales
        self.block_rows = _block_rows
        self.dtype = _dtype

    @staticmethod
    def fp8(
        data: Tensor, scales: Tensor, *, block_rows: int = BLOCK, dtype: torch.dtype = torch.bfloat16
    ) -> QuantizedWeight:
        """Wraps E4M3 `data`, whose value at [n, k] is multiplied by `scales[n // block_rows, k // 128]`.

        `scales` has as many dimensions as `data`, and one of size 1 is shared. Nothing is copied, except that 16-bit
        and E8M0 scales are widened to float32. `dtype` is what `dequantize` returns by default.
        """
        _require_matrices("data", data, (torch.float8_e4m3fn,))
        _require_tensor("scales", scales, (*FLOATS, torch.float8_e8m0fnu))
        _require_float(dtype)
        if isinstance(block_rows, bool) or not isinstance(block_rows, int):
            raise TypeError(f"`block_rows` is {block_rows!r}, but must be an integer")
        if not 0 < block_rows < 2**31 or block_rows % STEP:
            raise ValueError(f"`block_rows` is {block_rows}, but must be a positive multiple of {STEP} below 2^31")
        blocks = _blocks(data, block_rows)
        if scales.dim() != data.dim() or any(
            scales.shape[i] != 1 and scales.shape[i] != n for i, n in enumerate(blocks)
        ):
            raise ValueError(
                f"`scales` has shape {list(scales.shape)}, but must be {blocks} for `data` of shape {list(data.shape)} "
                f"in blocks of {block_rows} by {BLOCK}, or have 1 for a dimension that shares its scales"
            )
        if scales.device != data.device:
            raise ValueError(f"`scales` is on {scales.device}, but `data` is on {data.device}; move it there")
        return QuantizedWeight(_format="fp8", _data=data, _scales=scales.float(), _block_rows=block_rows, _dtype=dtype)

    @property
    def shape(self) -> torch.Size:
        """The shape of the weight that this stands for."""
        return self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, worked out in float32 and rounded to `dtype`, by default `self.dtype`."""
        # That module imports the operations, which import this one.
        from ._cast import Cast

        dtype = self.dtype if dtype is None else _require_float(dtype)
        data, scales = self.data.detach(), self.scales.detach()
        if self.block_rows == BLOCK:
            return Cast(data, scales.expand(_blocks(data, BLOCK)), block=(BLOCK, BLOCK)).dequantize(dtype)
        if data.dim() == 2:
            return _decode(data, scales, self.block_rows).to(dtype)
        result, scales = data.new_empty(data.shape, dtype=dtype), scales.expand(data.shape[0], -1, -1)
        step = max(1, _DECODED_AT_ONCE // max(1, data.shape[1] * data.shape[2]))
        for first in range(0, data.shape[0], step):
            some = slice(first, first + step)
            result[some] = _decode(data[some], scales[some], self.block_rows)
        return result

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        """The same weight on `device`."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"`device` is {device!r}, but must be a device; `dequantize` gives other types")
        return QuantizedWeight(
            _format=self.format,
            _data=self.data.to(device),
            _scales=self.scales.to(device),
            _block_rows=self.block_rows,
            _dtype=self.dtype,
        )

    def __repr__(self) -> str:
        return (
            f"QuantizedWeight(format={self.format!r}, shape={list(self.shape)}, block_rows={self.block_rows}, "
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def _scaled(self) -> Scaled:
        return Scaled(self.data, self.scales, self.block_rows)


def quantize(weight: Tensor, format: str) -> QuantizedWeight:
    """Quantises `weight`, [N, K] or [E, N, K], on its own device. No gradient flows back to it.

    `"fp8"` is E4M3 with a float32 scale for each 128 by 128 block of each matrix.
    """
    from ._cast import cast

    _require_matrices("weight", weight, FLOATS)
    require_format("format", format)
    blocks = cast(weight.detach(), "e4m3", block=(BLOCK, BLOCK))
    return QuantizedWeight.fp8(blocks.data, blocks.scales, dtype=weight.dtype)


def _blocks(data: Tensor, block_rows: int) -> list[int]:
    return [*data.shape[:-2], -(-data.shape[-2] // block_rows), -(-data.shape[-1] // BLOCK)]


def _decode(data: Tensor, scales: Tensor, block_rows: int) -> Tensor:
    """For the blocks that `Cast` does not have."""
    if scales.shape[-2] != 1:
        scales = scales.index_select(-2, torch.arange(data.shape[-2], device=data.device) // block_rows)
    values, whole = data.float(), data.shape[-1] // BLOCK
    values[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scales[..., :whole, None])
    values[..., whole * BLOCK :].mul_(scales[..., -1:])
    return values


def require_format(name: str, format: object) -> None:
    if not isinstance(format, str):
        raise TypeError(f"`{name}` is {format!r}, but must be a string such as 'fp8'")
    if format not in FORMATS:
        raise ValueError(f"`{name}` is {format!r}, but must be {' or '.join(map(repr, FORMATS))}")


def _require_float(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOATS:
        raise TypeError(f"`dtype` is {dtype!r}, but must be torch.bfloat16, torch.float16 or torch.float32")
    return dtype


def _require_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` is of type {type(value).__name__}, but must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"`{name}` is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")


def _require_matrices(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    _require_tensor(name, value, dtypes)
    if value.dim() not in (2, 3):
        shapes = "[outputs, inputs] or [experts, outputs, inputs]"
        raise ValueError(f"`{name}` has shape {list(value.shape)}, but must be {shapes}")
