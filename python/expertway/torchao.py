"""The tensor-core-tiled int4 layout of torchao and of PyTorch's CUDA kernel, on any device.

Every function also takes a leading dimension of experts, and returns its result on its argument's device.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from . import _native
from .quantization import _packed
from .quantization._quantized import (
    QuantizedWeight,
    _require_matrices,
    _require_plain,
    _require_tensor,
    require_finite_scales,
)

__all__ = ["dequantize", "export", "load", "pack", "unpack"]

_INNER_K_TILES = (2, 4, 8)
_GROUP_SIZES = (32, 64, 128, 256)
_TILE_OUTPUTS, _TILE_INPUTS, _LANES = 8, 16, 32
# What torchao's tensor pads its inputs to, and its `inner_k_tiles`.
_TENSOR_INPUTS, _TENSOR_TILES = 1024, 8


def pack(codes: Tensor, inner_k_tiles: int) -> Tensor:
    """What `torch._convert_weight_to_int4pack` gives on an NVIDIA GPU: int32 [ceil(N / 8), K / (16 t), 32, t / 2].

    As there, `codes` is uint8 [N, K / 2] with the even inputs in the high nibbles.
    """
    _require_matrices("codes", codes, (torch.uint8,))
    _require_values("codes", codes)
    _require_tiles(inner_k_tiles)
    held = _packed.on_host("codes", codes)
    return _tiled(held << 4 | held >> 4, inner_k_tiles).to(codes.device)


def unpack(packed: Tensor) -> Tensor:
    """The codes, 0 to 15, as int32 [N, K]."""
    codes = _untiled(packed).to(packed.device)
    return torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2).int()


def load(packed: Tensor, scales_and_zeros: Tensor, group_size: int) -> QuantizedWeight:
    """The weight of `torch._weight_int4pack_mm`. `scales_and_zeros` is bfloat16 [K / group_size, N, 2]."""
    return _load(packed, scales_and_zeros, group_size, None)


def dequantize(packed: Tensor, scales_and_zeros: Tensor, group_size: int) -> Tensor:
    """That weight's values, bfloat16 [N, K]."""
    return load(packed, scales_and_zeros, group_size).dequantize()


def export(w: QuantizedWeight, *, inner_k_tiles: int = 8) -> tuple[Tensor, Tensor, int]:
    """The arguments of `load`, for an int4 weight with bfloat16 scales and float or symmetric zeros.

    N is padded to a multiple of 8, and K to one of `16 * inner_k_tiles` and of the group size. Pad `x` with zeros.
    """
    _require_tiles(inner_k_tiles)
    return _export(w, inner_k_tiles, _TILE_INPUTS * inner_k_tiles)


def _require_tiles(inner_k_tiles: object) -> None:
    if not isinstance(inner_k_tiles, int) or inner_k_tiles not in _INNER_K_TILES:
        raise ValueError(f"`inner_k_tiles` is {inner_k_tiles!r}, but must be 2, 4 or 8")


def _require_values(name: str, tensor: Tensor) -> None:
    _require_plain(name, tensor)
    if tensor.untyped_storage().device.type == "meta":
        raise ValueError(f"`{name}` is a meta or fake tensor, but must hold its values")


def _tiled(codes: Tensor, inner_k_tiles: int) -> Tensor:
    """From codes as they are saved, contiguous and on the CPU."""
    experts, outputs, inputs = codes.shape[:-2], codes.shape[-2], 2 * codes.shape[-1]
    tiles = -(-outputs // _TILE_OUTPUTS), inputs // (_TILE_INPUTS * inner_k_tiles)
    packed = codes.new_empty((*experts, *tiles, _LANES, inner_k_tiles // 2), dtype=torch.int32)
    for index in _packed.matrices(experts):
        spans = _packed.span("codes", codes[index]), _packed.span("packed", packed[index])
        _native.tile((outputs, inputs), inner_k_tiles, *spans)
    return packed


def _untiled(packed: Tensor) -> Tensor:
    """To codes as they are saved, on the CPU."""
    _require_tensor("packed", packed, (torch.int32,))
    _require_values("packed", packed)
    if packed.dim() not in (4, 5) or packed.shape[-2] != _LANES or 2 * packed.shape[-1] not in _INNER_K_TILES:
        raise ValueError(
            f"`packed` has shape {list(packed.shape)}, but must be [N / 8, K / (16 t), 32, t / 2] for t of 2, 4 or 8, "
            "as packed for an NVIDIA GPU"
        )
    experts, inner_k_tiles = packed.shape[:-4], 2 * packed.shape[-1]
    outputs, inputs = _TILE_OUTPUTS * packed.shape[-4], _TILE_INPUTS * inner_k_tiles * packed.shape[-3]
    codes = torch.empty((*experts, outputs, inputs // 2), dtype=torch.uint8, device="cpu")
    for index in _packed.matrices(experts):
        held = _packed.on_host("packed", packed[index])
        spans = _packed.span("packed", held), _packed.span("codes", codes[index])
        _native.untile((outputs, inputs), inner_k_tiles, *spans)
    return codes


def _load(packed: Tensor, scales_and_zeros: Tensor, group_size: int, shape: Sequence[int] | None) -> QuantizedWeight:
    """Any `shape` is the weight's before it was padded."""
    _require_tensor("scales_and_zeros", scales_and_zeros, (torch.bfloat16,))
    _require_values("scales_and_zeros", scales_and_zeros)
    codes = _untiled(packed)
    *experts, outputs, inputs = *codes.shape[:-1], 2 * codes.shape[-1]
    if not isinstance(group_size, int) or group_size not in _GROUP_SIZES or inputs % group_size:
        raise ValueError(f"`group_size` is {group_size!r}, but must be 32, 64, 128 or 256, and divide K, {inputs}")
    if list(scales_and_zeros.shape) != (expected := [*experts, inputs // group_size, outputs, 2]):
        raise ValueError(f"`scales_and_zeros` has shape {list(scales_and_zeros.shape)}, but must be {expected}")
    if shape is not None:
        if list(shape[:-2]) != experts or shape[-2] > outputs or shape[-1] > inputs or shape[-1] % 8:
            raise ValueError(
                f"`weight` has shape {list(shape)}, but must fit its codes, {[*experts, outputs, inputs]}, and have a "
                "multiple of 8 inputs"
            )
        outputs, inputs = shape[-2:]
    grid = _packed.on_host("scales_and_zeros", scales_and_zeros)[..., : -(-inputs // group_size), :outputs, :]
    require_finite_scales("scales_and_zeros" if shape is None else "weight.scale_and_zero", grid)
    scales, zeros = grid.transpose(-3, -2).unbind(-1)
    w = QuantizedWeight._low_bit("int4", codes[..., :outputs, : inputs // 2], scales, torch.bfloat16, zeros, group_size)
    return w.to(packed.device)


def _from_tensor(weight: Any) -> QuantizedWeight:
    # Its name is enough, and spares the import.
    if not any(kind.__name__ == "Int4TilePackedTo4dTensor" for kind in type(weight).__mro__):
        raise TypeError(
            f"`weight` is of type {type(weight).__name__}, but must be torchao's Int4TilePackedTo4dTensor, from "
            "int4_packing_format='tile_packed_to_4d'"
        )
    if weight.act_pre_scale is not None:
        raise ValueError("`weight` has an `act_pre_scale`, which cannot be kept; multiply `x` by it and set it to None")
    *others, group_size = weight.block_size
    if any(size != 1 for size in others):
        raise ValueError(f"`weight` has the `block_size` {weight.block_size}, but its groups must lie within a row")
    return _load(weight.qdata, weight.scale_and_zero, group_size, weight.shape)


def _export(w: QuantizedWeight, inner_k_tiles: int, input_step: int) -> tuple[Tensor, Tensor, int]:
    if not isinstance(w, QuantizedWeight):
        raise TypeError(f"`w` is of type {type(w).__name__}, but must be an ew.QuantizedWeight")
    _require_values("w", w.data)
    parts = w.state_dict() if w.format == "int4" else {}
    if {parts[name].dtype for name in ("scales", "zeros") if name in parts} != {torch.bfloat16} or "groups" in parts:
        raise ValueError(
            f"torchao's layout cannot hold {w!r}: it needs int4 with bfloat16 scales, float or symmetric zeros, and "
            "no `groups`"
        )
    # A group of a size that torchao lacks becomes several with the same scale.
    (outputs, inputs), ours = w.shape[-2:], _packed.Packing(*w._packing).group_size
    group_size = math.gcd(ours, _GROUP_SIZES[-1])
    more_outputs, more_inputs = -outputs % _TILE_OUTPUTS, -inputs % max(input_step, group_size)
    packed = _tiled(F.pad(parts["codes"], (0, more_inputs // 2, 0, more_outputs)), inner_k_tiles)
    grid = torch.stack((parts["scales"], parts.get("zeros", torch.zeros_like(parts["scales"]))), dim=-1)
    grid = grid.repeat_interleave(ours // group_size, dim=-2)[..., : -(-inputs // group_size), :]
    grid = F.pad(grid, (0, 0, 0, (inputs + more_inputs) // group_size - grid.shape[-2], 0, more_outputs))
    return packed.to(w.device), grid.transpose(-3, -2).contiguous().to(w.device), group_size


def _to_tensor(w: QuantizedWeight) -> Tensor:
    from torchao.quantization import Int4TilePackedTo4dTensor

    packed, scales_and_zeros, group_size = _export(w, _TENSOR_TILES, _TENSOR_INPUTS)
    return Int4TilePackedTo4dTensor(packed, scales_and_zeros, [1] * (len(w.shape) - 1) + [group_size], w.shape)
