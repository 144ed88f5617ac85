"""Reads the formats whose parameters have the same names and layouts in every engine.

`stock` is the engine's own method. 16-bit and plain FP8 weights are read in place, and others are packed into a copy.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..quantization._checks import require_finite_scales
from ..quantization._quantized import STEP, QuantizedWeight
from ._parts import Parts, Weight
from ._refusal import require

# The place of each of eight outputs in one of AWQ's words.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().view(torch.uint8)


def _nibbles(pairs: Tensor) -> Tensor:
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def _zeros(words: Tensor, bits: int) -> Tensor:
    """Unpacks zero points that are packed along the outputs."""
    pairs = _bytes(words.mT)
    return (_nibbles(pairs) if bits == 4 else pairs).mT


def _awq_values(words: Tensor) -> Tensor:
    return _nibbles(_bytes(words.mT)).unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2).mT


def _integers(
    parts: Parts, bits: int, size: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None
) -> Weight:
    require(bits in (4, 8), f"the integers have {bits} bits, but must have 4 or 8")
    parts.require_whole_groups(size)
    make = QuantizedWeight.int4 if bits == 4 else QuantizedWeight.int8
    return make(codes, scales, zeros, group_size=size, groups=groups)


def unquantized(parts: Parts, stock: Any) -> Weight:
    return parts.take("weight", parts.layer.params_dtype)


def fp8(parts: Parts, scales_name: str, block: Sequence[int] | None) -> Weight:
    data, scales = parts.take("weight", torch.float8_e4m3fn), parts.take(scales_name, torch.float32)
    require(data.shape[2] % STEP == 0, f"an FP8 weight has {data.shape[2]} inputs, but needs a multiple of {STEP}")
    require_finite_scales(parts.taken[1], scales)
    if block:
        # Ranks share the outputs of gate and up, and the inputs of down.
        parts.require_whole_groups(block[0] if parts.prefix == "w13_" else block[1])
        return QuantizedWeight.fp8(data, scales, block_rows=block[0], block_columns=block[1])
    # There is a scale for each output, for each of gate and up, or for the whole matrix.
    require(
        scales.shape[2:] in ((), (1,)),
        f"`{parts.taken[1]}` has blocks, but {parts.engine}'s method gives no size for them",
    )
    scales = scales.view(len(scales), -1, 1)
    return QuantizedWeight.fp8(data, scales, block_rows=data.shape[1] // scales.shape[1])


def mxfp4(parts: Parts) -> Weight:
    codes = parts.take("weight_packed" if "weight_packed" in parts.left else "weight")
    return QuantizedWeight.mxfp4(codes, parts.take("weight_scale"))


def modelopt_nvfp4(parts: Parts, stock: Any) -> Weight:
    parts.require_whole_groups(16)
    return QuantizedWeight.nvfp4(parts.take("weight"), parts.take("weight_scale"), parts.take("weight_scale_2"))


def compressed_nvfp4(parts: Parts, stock: Any) -> Weight:
    parts.require_whole_groups(16)
    codes, scales = parts.take("weight_packed"), parts.take("weight_scale")
    divisors = parts.take("weight_global_scale")
    require_finite_scales(parts.taken[-1], divisors)
    return QuantizedWeight.nvfp4(codes, scales, 1 / divisors)


def compressed_packed(parts: Parts, scheme: Any) -> Weight:
    """`scheme` has the fields of compressed-tensors' arguments for the weights."""
    groups = None
    require(scheme.type == "int", f"the packed weights are of type {scheme.type}, but must be integers")
    codes, scales = _bytes(parts.take("weight_packed", torch.int32)), parts.take("weight_scale")
    zeros = None if scheme.symmetric else _zeros(parts.take("weight_zero_point", torch.int32), scheme.num_bits)
    if scheme.actorder == "group":
        parts.require_unsplit_act_order()
        groups = parts.take("weight_g_idx")
    parts.skip("weight_g_idx")
    size = -1 if scheme.strategy == "channel" else scheme.group_size
    return _integers(parts, scheme.num_bits, size, codes, scales, zeros, groups)


def gptq(parts: Parts, stock: Any) -> Weight:
    config, groups = stock.quant_config, None
    require(config.is_sym, f"{parts.engine}'s method does not keep the zero points of asymmetric GPTQ")
    codes, scales = _bytes(parts.take("qweight", torch.int32)), parts.take("scales")
    if config.desc_act:
        parts.require_unsplit_act_order()
        groups = parts.take("g_idx")
    parts.skip("g_idx", "qzeros")
    return _integers(parts, config.weight_bits, config.group_size, codes, scales, None, groups)


def awq(parts: Parts, stock: Any) -> Weight:
    config, words, scales = stock.quant_config, parts.take("qweight", torch.int32), parts.take("scales")
    codes = words.new_empty(len(words), 8 * words.shape[1], words.shape[2] // 2, dtype=torch.uint8)
    for expert, own in enumerate(words):
        values = _awq_values(own)
        codes[expert] = values[:, ::2] | values[:, 1::2] << 4
    zeros = _awq_values(parts.take("qzeros", torch.int32)) if config.zero_point else None
    parts.skip("qzeros")
    return _integers(parts, config.weight_bits, config.group_size, codes, scales, zeros, None)


def wna16(parts: Parts, stock: Any) -> Weight:
    """GPTQ and AWQ in shapes that Marlin cannot take. The engine's loader has already brought them to one layout."""
    config = stock.quant_config
    require(not config.full_config.get("desc_act"), f"{parts.engine}'s loader drops the act-order of this layer")
    codes, scales = parts.take("qweight", torch.uint8), parts.take("scales")
    zeros = _zeros(parts.take("qzeros", torch.uint8), config.weight_bits) if config.has_zp else None
    parts.skip("g_idx", "qzeros")
    return _integers(parts, config.weight_bits, parts.layer.group_size, codes, scales, zeros, None)
