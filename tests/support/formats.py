"""Layers in each weight format, and in mixtures of them, with their values for the reference."""

import pytest
import torch

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from support.low_bit import ACT_ORDER, FP6, FP8_GROUPS, INT4, INT8, MXFP4, MXFP8, NVFP4, Kind, random_parts

SYMMETRIC = Kind("int4", 128)
_TAKE_FP8 = (SYMMETRIC, INT4, MXFP4, NVFP4)
# The formats of `gate_up` and `down`, and the `input_format`.
FORMATS = {
    **{str(kind): (kind, kind, None) for kind in ("plain", "fp8", "channel", INT4, ACT_ORDER, FP6, MXFP4, NVFP4)},
    **{str(kind): (kind, kind, None) for kind in (MXFP8, INT8, FP8_GROUPS)},
    **{f"{kind}-a8": (kind, kind, "fp8") for kind in _TAKE_FP8},
    "plain+fp8": ("plain", "fp8", None),
    "fp8+plain": ("fp8", "plain", None),
    "fp8+mxfp4-a8": ("fp8", MXFP4, "fp8"),
    "plain+act-order": ("plain", ACT_ORDER, None),
}
every_format = pytest.mark.parametrize("format", FORMATS)


def casts_for_4_bit(device):
    """Whether `input_format="fp8"` has any effect there."""
    return multiplies_fp8(torch.empty(0, device=device), "4-bit")


def multiplied(parts, device):
    """FP8 tensor cores take four significant bits of NVFP4, whose global scales are powers of two here."""
    if parts.kind != NVFP4 or not casts_for_4_bit(device):
        return parts.values()
    mantissas, exponents = parts.values().frexp()
    return (16 * mantissas).round() / 16 * 2.0 ** exponents.double()


def layer_in(format, data, **options):
    """Arguments for `ew.experts`, and for `quantized.experts`."""
    *kinds, input_format = FORMATS[format]
    layer, values = data.layer(**options), {}
    for name, kind in zip(("gate_up", "down"), kinds, strict=True):
        if kind in ("fp8", "channel"):
            layer[name] = ew.quantize(layer[name], "fp8", block="channel" if kind == "channel" else None)
        elif kind != "plain":
            parts = random_parts(data.generator, kind, *layer[name].shape)
            layer[name] = parts.weight(data.device)
            values[name] = multiplied(parts, data.device) if input_format else parts.values()
    is_asked = input_format is not None and casts_for_4_bit(data.device)
    casts = [kind in ("fp8", "channel") or (is_asked and kind in _TAKE_FP8) for kind in kinds]
    return layer | {"input_format": input_format}, layer | values | {"casts": casts}


def weights_of(layer):
    """The arguments that do not change from call to call."""
    return {name: value for name, value in layer.items() if name not in ("x", "ids", "topk_weights")}
