"""The tensor-core-tiled int4 layout of torchao and of PyTorch's CUDA kernel, on any device.

Every function also takes a leading dimension of experts, and returns its result on its argument's device.
"""

import torch
from torch import Tensor

from ._arguments import require_type
from .quantization import _packed, _tiled
from .quantization._checks import require_matrices
from .quantization._quantized import QuantizedWeight

__all__ = ["dequantize", "export", "load", "pack", "unpack"]


def pack(codes: Tensor, inner_k_tiles: int) -> Tensor:
    """What `torch._convert_weight_to_int4pack` gives on an NVIDIA GPU: int32 [ceil(N / 8), K / (16 t), 32, t / 2].

    As there, `codes` is uint8 [N, K / 2] with the even inputs in the high nibbles.
    """
    require_matrices("codes", codes, (torch.uint8,))
    _tiled.require_values("codes", codes)
    _tiled.require_tiles(inner_k_tiles)
    held = _packed.on_host("codes", codes)
    return _tiled.tile(held << 4 | held >> 4, inner_k_tiles).to(codes.device)


def unpack(packed: Tensor) -> Tensor:
    """The codes, 0 to 15, as int32 [N, K]."""
    codes = _tiled.untile(packed).to(packed.device)
    return torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2).int()


def load(packed: Tensor, scales_and_zeros: Tensor, group_size: int) -> QuantizedWeight:
    """The weight of `torch._weight_int4pack_mm`. `scales_and_zeros` is bfloat16 [K / group_size, N, 2]."""
    return QuantizedWeight._of(*_tiled.load(packed, scales_and_zeros, group_size, None), torch.bfloat16)


def dequantize(packed: Tensor, scales_and_zeros: Tensor, group_size: int) -> Tensor:
    """That weight's values, bfloat16 [N, K]."""
    return load(packed, scales_and_zeros, group_size).dequantize()


def export(w: QuantizedWeight, *, inner_k_tiles: int = 8) -> tuple[Tensor, Tensor, int]:
    """The arguments of `load`, for an int4 weight with bfloat16 scales and float or symmetric zeros.

    N is padded to a multiple of 8, and K to one of `16 * inner_k_tiles` and of the group size. Pad `x` with zeros.
    """
    _tiled.require_tiles(inner_k_tiles)
    require_type("w", w, QuantizedWeight, "an ew.QuantizedWeight")
    return _tiled.export(w._stored, repr(w), inner_k_tiles, _tiled.TILE_INPUTS * inner_k_tiles)
