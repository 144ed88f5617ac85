"""Converts int4 weights to and from the tensor-core-tiled layout of torchao, for `expertway.torchao`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _native
from .._arguments import require_tensor
from .._runtime._weights import Quantized, describe
from . import _packed, _saved
from ._checks import require_finite_scales, require_plain

_INNER_K_TILES = (2, 4, 8)
_GROUP_SIZES = (32, 64, 128, 256)
_TILE_OUTPUTS, TILE_INPUTS, _LANES = 8, 16, 32
# What torchao's tensor pads its inputs to, and its `inner_k_tiles`.
_TENSOR_INPUTS, _TENSOR_TILES = 1024, 8


def require_tiles(inner_k_tiles: object) -> None:
    if not isinstance(inner_k_tiles, int) or inner_k_tiles not in _INNER_K_TILES:
        raise ValueError(f"`inner_k_tiles` is {inner_k_tiles!r}, but must be 2, 4 or 8")


def require_values(name: str, tensor: Tensor) -> None:
    require_plain(name, tensor)
    if tensor.untyped_storage().device.type == "meta":
        raise ValueError(f"`{name}` is a meta or fake tensor, but must hold its values")


def tile(codes: Tensor, inner_k_tiles: int) -> Tensor:
    """From codes as they are saved, contiguous and on the CPU."""
    experts, outputs, inputs = codes.shape[:-2], codes.shape[-2], 2 * codes.shape[-1]
    tiles = -(-outputs // _TILE_OUTPUTS), inputs // (TILE_INPUTS * inner_k_tiles)
    packed = codes.new_empty((*experts, *tiles, _LANES, inner_k_tiles // 2), dtype=torch.int32)
    for index in _packed.matrices(experts):
        spans = _packed.span("codes", codes[index]), _packed.span("packed", packed[index])
        _native.tile((outputs, inputs), inner_k_tiles, *spans)
    return packed


def untile(packed: Tensor) -> Tensor:
    """To codes as they are saved, on the CPU."""
    require_tensor("packed", packed, (torch.int32,))
    require_values("packed", packed)
    if packed.dim() not in (4, 5) or packed.shape[-2] != _LANES or 2 * packed.shape[-1] not in _INNER_K_TILES:
        raise ValueError(
            f"`packed` has shape {list(packed.shape)}, but must be [N / 8, K / (16 t), 32, t / 2] for t of 2, 4 or 8, "
            "as packed for an NVIDIA GPU"
        )
    experts, inner_k_tiles = packed.shape[:-4], 2 * packed.shape[-1]
    outputs, inputs = _TILE_OUTPUTS * packed.shape[-4], TILE_INPUTS * inner_k_tiles * packed.shape[-3]
    codes = torch.empty((*experts, outputs, inputs // 2), dtype=torch.uint8, device="cpu")
    for index in _packed.matrices(experts):
        held = _packed.on_host("packed", packed[index])
        spans = _packed.span("packed", held), _packed.span("codes", codes[index])
        _native.untile((outputs, inputs), inner_k_tiles, *spans)
    return codes


def load(packed: Tensor, scales_and_zeros: Tensor, group_size: int, shape: Sequence[int] | None) -> Quantized:
    """Any `shape` is the weight's before it was padded."""
    require_tensor("scales_and_zeros", scales_and_zeros, (torch.bfloat16,))
    require_values("scales_and_zeros", scales_and_zeros)
    codes = untile(packed)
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
    codes = codes[..., :outputs, : inputs // 2]
    w = _saved.low_bit_from_parts("int4", group_size, codes=codes, scales=scales, zeros=zeros)
    return w._replace(data=w.data.to(packed.device))


def from_tensor(weight: Any) -> Quantized:
    if weight.act_pre_scale is not None:
        raise ValueError("`weight` has an `act_pre_scale`, which cannot be kept; multiply `x` by it and set it to None")
    *others, group_size = weight.block_size
    if any(size != 1 for size in others):
        raise ValueError(f"`weight` has the `block_size` {weight.block_size}, but its groups must lie within a row")
    return load(weight.qdata, weight.scale_and_zero, group_size, weight.shape)


def export(w: Quantized, shown: str, inner_k_tiles: int, input_step: int) -> tuple[Tensor, Tensor, int]:
    """Errors call the weight `shown`."""
    require_values("w", w.data)
    format, device = describe(w.format), w.data.device
    parts = _packed.unpack(w.data, w.format) if format.name == "int4" else {}
    if {parts[name].dtype for name in ("scales", "zeros") if name in parts} != {torch.bfloat16} or "groups" in parts:
        raise ValueError(
            f"torchao's layout cannot hold {shown}: it needs int4 with bfloat16 scales, float or symmetric zeros, and "
            "no `groups`"
        )
    # A group of a size that torchao lacks becomes several with the same scale.
    (outputs, inputs), ours = w.shape[-2:], format.group_size
    ours += -ours % _GROUP_SIZES[0]
    group_size = math.gcd(ours, _GROUP_SIZES[-1])
    more_outputs, more_inputs = -outputs % _TILE_OUTPUTS, -inputs % max(input_step, group_size)
    packed = tile(F.pad(parts["codes"], (0, more_inputs // 2, 0, more_outputs)), inner_k_tiles)
    grid = torch.stack((parts["scales"], parts.get("zeros", torch.zeros_like(parts["scales"]))), dim=-1)
    grid = grid.repeat_interleave(ours // group_size, dim=-2)[..., : -(-inputs // group_size), :]
    grid = F.pad(grid, (0, 0, 0, (inputs + more_inputs) // group_size - grid.shape[-2], 0, more_outputs))
    return packed.to(device), grid.transpose(-3, -2).contiguous().to(device), group_size


def to_tensor(w: Quantized, shown: str) -> Tensor:
    from torchao.quantization import Int4TilePackedTo4dTensor

    packed, scales_and_zeros, group_size = export(w, shown, _TENSOR_TILES, _TENSOR_INPUTS)
    return Int4TilePackedTo4dTensor(packed, scales_and_zeros, [1] * (len(w.shape) - 1) + [group_size], w.shape)
