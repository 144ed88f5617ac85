"""Converts torchao's `Float8Tensor` and `Int8Tensor`."""

from typing import Any

import torch
from torch import Tensor

from .._runtime._weights import Quantized
from . import _fp8_blocks, _saved
from ._checks import require_finite_scales, require_matrices

_LEAST_COLUMNS = 32


def from_float8(weight: Any) -> Quantized:
    require_matrices("weight.qdata", weight.qdata, (torch.float8_e4m3fn,))
    for name in ("hp_value_lb", "hp_value_ub"):
        if getattr(weight.act_quant_kwargs, name, None) is not None:
            raise ValueError(f"`weight` bounds its activations with `{name}`, which cannot be kept; leave that out")
    scales, rows, columns = _blocks(weight)
    data = weight.qdata.detach().clone(memory_format=torch.contiguous_format)
    return _fp8_blocks.wrap(data, scales.clone(), rows, columns)


def from_int8(weight: Any) -> Quantized:
    require_matrices("weight.qdata", weight.qdata, (torch.int8,))
    for name in ("act_pre_scale", "act_quant_scale"):
        if getattr(weight, name, None) is not None:
            raise ValueError(f"`weight` has an `{name}`, which cannot be kept; apply it to `x` and set it to None")
    (scales, rows, columns), codes = _blocks(weight), weight.qdata.detach()

    def by_row(grid: Tensor) -> Tensor:
        grid = grid.reshape(scales.shape).repeat_interleave(rows, dim=-2)[..., : codes.shape[-2], :]
        return grid.expand(*codes.shape[:-1], -1)

    zeros = getattr(weight, "zero_point", None)
    if zeros is not None and (zeros.dtype != torch.int8 or zeros.shape != weight.scale.shape):
        raise ValueError(
            f"`weight.zero_point` is {zeros.dtype} of shape {list(zeros.shape)}, but must be torch.int8 of shape "
            f"{list(weight.scale.shape)}"
        )
    # Expertway stores both 128 higher.
    zeros = by_row(zeros).view(torch.uint8) ^ 128 if zeros is not None and zeros.any() else None
    parts = {"codes": codes.view(torch.uint8) ^ 128, "scales": by_row(scales), "zeros": zeros}
    return _saved.low_bit_from_parts("int8", columns, **parts)


def _blocks(weight: Any) -> tuple[Tensor, int, int]:
    """The scales, with as many dimensions as the weight, and the rows and columns that share one."""
    shape, scales = list(weight.qdata.shape), weight.scale.detach()
    block = list(weight.block_size or shape) if scales.numel() > 1 else shape
    grid = [-(-size // max(side, 1)) for size, side in zip(shape, block, strict=False)]
    if len(block) != len(shape) or (scales.numel() > 1 and list(scales.shape) != grid) or not scales.numel():
        raise ValueError(f"`weight.scale` has shape {list(scales.shape)}, which does not fit the `block_size` {block}")
    *experts, rows, columns = block
    if (grid[-1] > 1 and columns % _LEAST_COLUMNS) or experts not in ([], [1], shape[:1]):
        raise ValueError(
            f"`weight` has the `block_size` {block}, but a block must span a whole row or a multiple of "
            f"{_LEAST_COLUMNS} inputs, and one expert or all"
        )
    require_finite_scales("weight.scale", scales)
    return scales.reshape(grid), rows, columns + -columns % _LEAST_COLUMNS
