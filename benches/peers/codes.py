"""Quantises weights as checkpoints store them, for the peers to repack."""

import torch
from torch import Tensor

from workloads import FP8_BLOCK

E4M3 = torch.float8_e4m3fn
INT4_GROUP = 128
# NVFP4's second scale, which all experts share here.
NVFP4_SCALE = 2.0**-12
# Elements, which bounds the temporaries.
QUANTIZED_AT_ONCE = 2**25

# Codes in bytes, scales, and the values that they stand for.
Coded = tuple[Tensor, Tensor, Tensor]


def quantize(w: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """The codes and scales of [experts, outputs, inputs]. It overwrites `w` with the values that they stand for."""
    all_codes, all_scales = [], []
    for some in w.split(max(1, QUANTIZED_AT_ONCE // w[0].numel())):
        codes, scales, values = _CODERS[format](some.float())
        some.copy_(values.view_as(some))
        codes = codes.view_as(some)
        # Of two 4-bit codes, the first is in the low half of their byte.
        all_codes.append(codes if format.startswith("fp8") else codes[..., ::2] | codes[..., 1::2] << 4)
        all_scales.append(scales)
    return torch.cat(all_codes).view(E4M3 if format == "fp8" else torch.uint8), torch.cat(all_scales)


def _groups(w: Tensor, size: int) -> tuple[Tensor, Tensor]:
    groups = w.unflatten(2, (-1, size))
    return groups, groups.abs().amax(dim=3, keepdim=True)


def _e4m3(w: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    codes = (w / scales).clamp(-448, 448).to(E4M3)
    return codes.view(torch.uint8), codes.float() * scales


def _e2m1(w: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    grid = w.new_tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    steps = torch.bucketize(w.abs() / scales, (grid[1:] + grid[:-1]) / 2)
    return (steps + 8 * (w < 0)).to(torch.uint8), grid[steps] * w.sign() * scales


def _fp8(w: Tensor) -> Coded:
    blocks = w.unflatten(2, (-1, FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))
    scales = blocks.abs().amax(dim=(2, 4), keepdim=True) / 448
    codes, values = _e4m3(blocks, scales)
    return codes, scales.squeeze((2, 4)), values


def _fp8_channel(w: Tensor) -> Coded:
    scales = (w.abs().amax(dim=2, keepdim=True) / 448).bfloat16()
    codes, values = _e4m3(w, scales)
    return codes, scales, values


def _int4(w: Tensor) -> Coded:
    groups, largest = _groups(w, INT4_GROUP)
    scales = (largest / 7).bfloat16()
    steps = (groups / scales).round().clamp(-8, 7)
    return (steps + 8).to(torch.uint8), scales.squeeze(3), steps * scales


def _mxfp4(w: Tensor) -> Coded:
    groups, largest = _groups(w, 32)
    powers = largest.log2().floor() - 2
    codes, values = _e2m1(groups, powers.exp2())
    return codes, (powers + 127).to(torch.uint8).squeeze(3), values


def _nvfp4(w: Tensor) -> Coded:
    groups, largest = _groups(w, 16)
    scales = (largest / 6 / NVFP4_SCALE).clamp(2**-6, 448).to(E4M3)
    codes, values = _e2m1(groups, scales.float() * NVFP4_SCALE)
    return codes, scales.view(torch.uint8).squeeze(3), values


_CODERS = {"fp8": _fp8, "fp8-channel": _fp8_channel, "int4-symmetric": _int4, "mxfp4": _mxfp4, "nvfp4": _nvfp4}
