"""Reads weights from the parameters that vLLM's own methods create and load, before they repack for a kernel."""

from collections.abc import Callable
from typing import Any

import torch

from .._engines import _parts, _readers
from .._engines._parts import Weight
from .._engines._refusal import require
from ..quantization._quantized import QuantizedWeight

GPT_OSS = "GptOssRoutedExperts"


class Parts(_parts.Parts):
    engine, bias = "vLLM", "bias"

    def sharding(self) -> tuple[int, int]:
        moe = self.layer.moe_config
        return moe.tp_size, moe.intermediate_size // moe.tp_size


def _fp8(parts: Parts, stock: Any) -> Weight:
    # vLLM 0.36 repeats the scales for finer blocks where a rank's share needs them.
    block = getattr(stock, "scale_block_size", None) or getattr(stock, "weight_block_size", None)
    return _readers.fp8(parts, getattr(stock, "weight_scale_name", "weight_scale"), block)


def _mxfp8(parts: Parts, stock: Any) -> Weight:
    parts.require_whole_groups(32)
    return QuantizedWeight.mxfp8(parts.take("weight", torch.float8_e4m3fn), parts.take("weight_scale"))


def _mxfp4(parts: Parts, stock: Any) -> Weight:
    if not _is_gpt_oss(parts.layer):
        parts.require_whole_groups(32)
    return _readers.mxfp4(parts)


def _gpt_oss_mxfp4(parts: Parts, stock: Any) -> Weight:
    name = parts.layer.activation.value
    require(name == "swigluoai", f"vLLM's method has gpt-oss's clamp and alpha, but the activation is {name}")
    return _mxfp4(parts, stock)


def _compressed_int8(parts: Parts, stock: Any) -> Weight:
    scheme = stock.weight_quant
    require(scheme.type == "int" and scheme.symmetric, "the 8-bit weights are not symmetric integers")
    return QuantizedWeight.int8(parts.take("weight", torch.int8), parts.take("weight_scale"))


def _compressed_packed(parts: Parts, stock: Any) -> Weight:
    # No checkpoint has this. vLLM works it out for its W4A8 kernel.
    parts.skip("weight_chan_scale")
    return _readers.compressed_packed(parts, stock.weight_quant)


def _wna16(parts: Parts, stock: Any) -> Weight:
    weight, moe = _readers.wna16(parts, stock), parts.layer.moe_config
    require(
        not stock.quant_config.has_zp or (not moe.use_ep and moe.dp_size == moe.pcp_size == 1),
        "vLLM's loader places this layer's zero points by tensor parallelism alone",
    )
    return weight


# By the name of vLLM's method. A subclass has another name, and may give its parameters another meaning.
_READERS: dict[str, Callable[[Parts, Any], Weight]] = {
    "UnquantizedFusedMoEMethod": _readers.unquantized,
    "Fp8MoEMethod": _fp8,
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": _mxfp4,
    "GptOssMxfp4MoEMethod": _gpt_oss_mxfp4,
    "AutoGPTQMoEMethod": _readers.gptq,
    "AutoAWQMoEMethod": _readers.awq,
    "MoeWNA16Method": _wna16,
    "ModelOptFp8MoEMethod": _fp8,
    "ModelOptMxFp8FusedMoE": _mxfp8,
    "ModelOptNvFp4FusedMoE": _readers.modelopt_nvfp4,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": _mxfp8,
    "CompressedTensorsW8A8Int8MoEMethod": _compressed_int8,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _readers.compressed_nvfp4,
    "CompressedTensorsW4A8Fp8MoEMethod": _compressed_packed,
    "CompressedTensorsWNA16MoEMethod": _compressed_packed,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_packed,
}


def require_known(layer: Any, stock: Any) -> None:
    module, name = type(stock).__module__, type(stock).__name__
    require(module.startswith("vllm.") and name in _READERS, f"Expertway does not read the weights of {name}")
    # That loader may fill only the part of a parameter that vLLM's kernel reads.
    require(
        not type(layer).__name__.endswith(GPT_OSS) or _READERS[name] in (_readers.unquantized, _gpt_oss_mxfp4),
        f"Expertway does not read what gpt-oss's loader puts in the weights of {name}",
    )


def read(parts: Parts, stock: Any) -> Weight:
    """16-bit and plain FP8 weights are read in place. Others are packed into a copy."""
    weight = _READERS[type(stock).__name__](parts, stock)
    parts.require_all_read()
    return weight


def intermediate_step(layer: Any) -> int:
    """The share of I of each rank but the last. gpt-oss's loader deals out whole blocks, and that gets what is left."""
    moe = layer.moe_config
    if _is_gpt_oss(layer):
        return 32 * -(-moe.intermediate_size // (32 * moe.tp_size))
    return moe.intermediate_size // moe.tp_size


def intermediate_size(layer: Any) -> int:
    """This rank's share of I, with no padding."""
    moe, share = layer.moe_config, intermediate_step(layer)
    require(share * (moe.tp_size - 1) < moe.intermediate_size, "tensor parallelism leaves a rank no block of MXFP4")
    return min(share, moe.intermediate_size - share * moe.tp_rank)


def _is_gpt_oss(layer: Any) -> bool:
    return layer.quant_config is not None and layer.quant_config.get_name() == "gpt_oss_mxfp4"


def input_format(layer: Any, stock: Any) -> str | None:
    """It is "fp8" for int4 and MXFP4 weights whose checkpoint declares activations of 8 bits or fewer."""
    name, config = type(stock).__name__, layer.quant_config
    # vLLM 0.26 chooses this class whatever the activations are.
    if name == "CompressedTensorsW4A4Mxfp4MoEMethod" and not hasattr(stock, "activation_key"):
        inputs = config.get_scheme_dict(layer, f"{layer.layer_name}.0.down_proj").get("input_activations")
        declared = inputs is not None and inputs.num_bits <= 8
    elif name == "Mxfp4MoEMethod":
        declared = hasattr(config, "activation_scheme")
    else:
        declared = name in (f"CompressedTensors{kind}MoEMethod" for kind in ("W4A8Fp8", "W4A8Mxfp4", "W4A4Mxfp4"))
    return "fp8" if declared else None
