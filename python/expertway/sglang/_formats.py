"""Reads weights from the parameters that SGLang's own methods create and load, before they repack for a kernel."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from .._engines import _parts, _readers
from .._engines._parts import Weight
from .._engines._refusal import require
from ..quantization._checks import first_true
from ..quantization._quantized import QuantizedWeight


class Parts(_parts.Parts):
    engine, bias = "SGLang", "weight_bias"

    def sharding(self) -> tuple[int, int]:
        return self.layer.moe_tp_size, self.layer.intermediate_size_per_partition


def _fp8(parts: Parts, stock: Any) -> Weight:
    require(stock.quant_config.is_checkpoint_fp8_serialized, "SGLang quantises the weights as it loads them")
    if stock.is_fp4_expert:
        return _mxfp4_with_float_scales(parts)
    if stock.use_mxfp8:
        parts.require_whole_groups(32)
        return QuantizedWeight.mxfp8(parts.take("weight", torch.float8_e4m3fn), parts.take("weight_scale_inv"))
    # SGLang may repeat the scales for finer blocks, where a rank's share needs them.
    block = (parts.prefix == "w2_" and stock.w2_weight_block_size) or stock.weight_block_size
    return _readers.fp8(parts, "weight_scale_inv" if block else "weight_scale", block)


def _mxfp4_with_float_scales(parts: Parts) -> Weight:
    """DeepSeek-V4's experts, whose E8M0 scales SGLang widens."""
    parts.require_whole_groups(32)
    codes, wide = parts.take("weight", torch.int8), parts.take("weight_scale_inv", torch.float32)
    scales = wide.to(torch.float8_e8m0fnu)
    if not parts.dry_run and (inexact := scales.float() != wide).any():
        place = first_true(inexact)
        raise ValueError(f"`{parts.taken[1]}` is {wide[tuple(place)].item()} at {place}, but must be a power of two")
    return QuantizedWeight.mxfp4(codes.view(torch.uint8), scales.view(torch.uint8))


def _other_fp8(parts: Parts, stock: Any) -> Weight:
    return _readers.fp8(parts, "weight_scale", getattr(stock, "weight_block_size", None))


def _mxfp4(parts: Parts, stock: Any) -> Weight:
    # gpt-oss's own loader deals out whole blocks.
    if parts.layer.quant_config.get_name() != "mxfp4" or not parts.layer.with_bias:
        parts.require_whole_groups(32)
    return _readers.mxfp4(parts)


def _modelopt_nvfp4(parts: Parts, stock: Any) -> Weight:
    require(stock.quant_config.is_checkpoint_nvfp4_serialized, "SGLang quantises the weights as it loads them")
    return _readers.modelopt_nvfp4(parts, stock)


def _compressed_packed(parts: Parts, stock: Any) -> Weight:
    require(stock.sym, "SGLang's loader does not transpose compressed-tensors' zero points with their weights")
    fields = {name: getattr(stock, name) for name in ("num_bits", "actorder", "strategy", "group_size")}
    return _readers.compressed_packed(parts, SimpleNamespace(type="int", symmetric=True, **fields))


def _compressed_w4a8(parts: Parts, stock: Any) -> Weight:
    return _readers.compressed_packed(parts, stock.weight_quant)


def _wna16(parts: Parts, stock: Any) -> Weight:
    config = stock.quant_config
    is_second = "gptq_v2" in (config.full_config.get("checkpoint_format"), config.full_config.get("format"))
    require(not (config.has_zp and is_second), "SGLang's loader shifts the zero points of gptq_v2 by one")
    return _readers.wna16(parts, stock)


# By the name of SGLang's method, or of its scheme if it has one. A subclass may give the parameters another meaning.
_READERS: dict[str, Callable[[Parts, Any], Weight]] = {
    "UnquantizedFusedMoEMethod": _readers.unquantized,
    "Fp8MoEMethod": _fp8,
    "Mxfp4MoEMethod": _mxfp4,
    "GPTQMarlinMoEScheme": _readers.gptq,
    "AWQMoEScheme": _readers.awq,
    "MoeWNA16Method": _wna16,
    "ModelOptFp8MoEMethod": _other_fp8,
    "ModelOptNvFp4FusedMoEMethod": _modelopt_nvfp4,
    "CompressedTensorsW8A8Fp8MoE": _other_fp8,
    "CompressedTensorsWNA16MoE": _compressed_packed,
    "CompressedTensorsW4AFP8MoE": _compressed_w4a8,
    "CompressedTensorsW4A16Mxfp4MoE": _mxfp4,
    "CompressedTensorsW4A16Nvfp4MoE": _readers.compressed_nvfp4,
    "CompressedTensorsW4A4Nvfp4MoE": _readers.compressed_nvfp4,
}


def require_known(stock: Any, is_fused: bool) -> None:
    """`is_fused` says that the model loads all its experts from one tensor."""
    module, name = type(stock).__module__, type(stock).__name__
    require(module.startswith("sglang.") and name in _READERS, f"Expertway does not read the weights of {name}")
    require(
        not is_fused or name == "UnquantizedFusedMoEMethod",
        f"Expertway does not read what the model's fused loader puts in the weights of {name}",
    )


def read(parts: Parts, stock: Any) -> Weight:
    weight = _READERS[type(stock).__name__](parts, stock)
    parts.require_all_read()
    return weight


def intermediate_size(layer: Any, stock: Any) -> int:
    """This rank's share of I. For MXFP4, SGLang pads it with weights of zero."""
    return (stock if type(stock).__name__ == "Mxfp4MoEMethod" else layer).intermediate_size_per_partition


def input_format(layer: Any, stock: Any) -> str | None:
    """It is "fp8" for int4 and MXFP4 weights whose checkpoint declares activations of 8 bits or fewer."""
    name, config = type(stock).__name__, layer.quant_config
    if name == "Fp8MoEMethod":
        declared = stock.is_fp4_expert
    elif "Mxfp4" in name and config.get_name() == "compressed_tensors":
        inputs = config._get_moe_scheme_dict(layer, layer.layer_name).get("input_activations")
        declared = inputs is not None and inputs.num_bits <= 8
    else:
        declared = name == "CompressedTensorsW4AFP8MoE"
    return "fp8" if declared else None
