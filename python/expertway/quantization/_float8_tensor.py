"""Converts torchao's `Float8Tensor`."""

from typing import Any

import torch

from .._native import WeightFormat
from .._runtime._weights import Quantized
from . import _saved
from ._checks import require_finite_scales, require_matrices

_BLOCK, _STEP = WeightFormat.FP8_BLOCK, WeightFormat.FP8_STEP


def from_tensor(weight: Any) -> Quantized:
    data, scales = weight.qdata.detach(), weight.scale.detach()
    require_matrices("weight.qdata", data, (torch.float8_e4m3fn,))
    for name in ("hp_value_lb", "hp_value_ub"):
        if getattr(weight.act_quant_kwargs, name, None) is not None:
            raise ValueError(f"`weight` bounds its activations with `{name}`, which cannot be kept; leave that out")
    block = list(weight.block_size or data.shape) if scales.numel() > 1 else list(data.shape)
    grid = [-(-size // max(side, 1)) for size, side in zip(data.shape, block, strict=False)]
    if len(block) != data.dim() or (scales.numel() > 1 and list(scales.shape) != grid) or not scales.numel():
        raise ValueError(f"`weight.scale` has shape {list(scales.shape)}, which does not fit the `block_size` {block}")
    (*experts, rows, columns), (down, across) = block, grid[-2:]
    if (down > 1 and rows % _STEP) or (across > 1 and columns % _BLOCK) or experts not in ([], [1], [len(data)]):
        name = "FP8 by channel" if 1 in (rows, columns) else "that size"
        raise ValueError(
            f"`weight` has the `block_size` {block}, but {name} is not supported; quantise it with PerTensor(), or "
            f"with PerBlock of a multiple of {_STEP} by a multiple of {_BLOCK}"
        )
    require_finite_scales("weight.scale", scales)
    scales = scales.reshape(grid).clone()
    if across > 1:
        scales = scales.repeat_interleave(columns // _BLOCK, dim=-1)[..., : -(-data.shape[-1] // _BLOCK)]
    return _saved.fp8_from_parts(
        data.clone(memory_format=torch.contiguous_format), scales, rows if down > 1 else _BLOCK
    )
