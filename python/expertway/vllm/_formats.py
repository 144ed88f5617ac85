"""Reads weights from the parameters that vLLM's own methods create and load, before they repack for a kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_tensor
from ..quantization._checks import require_finite_scales
from ..quantization._quantized import STEP, QuantizedWeight
from ._refusals import Refusal, require

Weight = Tensor | QuantizedWeight

GPT_OSS = "GptOssRoutedExperts"
# Checkpoints hold these, but they are no part of a weight. The scales serve only vLLM's own casts of the activations.
IGNORED = ("input_scale", "input_global_scale", "weight_shape")
_UNUSED = (*IGNORED, "g_idx_sort_indices")
# The place of each of eight outputs in one of AWQ's words.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


class Parts:
    """The parameters of `layer` whose names start with `prefix`, which is "w13_" or "w2_", by the rest of their names.

    With `dry_run`, each stands on the meta device for one expert.
    """

    def __init__(self, layer: Any, prefix: str, dry_run: bool = False) -> None:
        self.layer, self.prefix, self.dry_run = layer, prefix, dry_run
        self.left = {
            name.removeprefix(prefix): parameter
            for name, parameter in layer.named_parameters(recurse=False)
            if name.startswith(prefix) and name != f"{prefix}bias"
        }
        # The whole names of those that were read: the codes, then the scales, then any others.
        self.taken: list[str] = []

    def take(self, name: str, *dtypes: torch.dtype) -> Tensor:
        """The parameter, with outputs before inputs. No `dtypes` means any."""
        require(name in self.left, f"vLLM's method has no parameter `{self.prefix}{name}`")
        parameter = self.left.pop(name)
        require_tensor(self.prefix + name, parameter, dtypes)
        self.taken.append(self.prefix + name)
        data = parameter.data[:1].to("meta") if self.dry_run else parameter.data
        return data.mT if getattr(parameter, "is_transposed", False) and data.dim() == 3 else data

    def skip(self, *names: str) -> None:
        for name in names:
            self.left.pop(name, None)

    def require_whole_groups(self, size: int) -> None:
        """vLLM gives each rank an equal share of the scales, wherever their groups end."""
        moe = self.layer.moe_config
        inner = moe.intermediate_size // moe.tp_size
        require(moe.tp_size == 1 or inner % size == 0, f"I is {inner} on a rank, which splits groups of {size} inputs")

    def require_unsplit_act_order(self) -> None:
        require(self.layer.moe_config.tp_size == 1, "tensor parallelism splits the groups of act-order unevenly")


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


def _unquantized(parts: Parts, stock: Any) -> Weight:
    return parts.take("weight", parts.layer.params_dtype)


def _fp8(parts: Parts, stock: Any) -> Weight:
    data = parts.take("weight", torch.float8_e4m3fn)
    scales = parts.take(getattr(stock, "weight_scale_name", "weight_scale"), torch.float32)
    require(data.shape[2] % STEP == 0, f"an FP8 weight has {data.shape[2]} inputs, but needs a multiple of {STEP}")
    require_finite_scales(parts.taken[1], scales)
    # vLLM 0.36 repeats the scales for finer blocks where a rank's share needs them.
    if block := getattr(stock, "scale_block_size", None) or getattr(stock, "weight_block_size", None):
        parts.require_whole_groups(block[1])
        return QuantizedWeight.fp8(data, scales, block_rows=block[0], block_columns=block[1])
    # There is a scale for each output, for each of gate and up, or for the whole matrix.
    require(scales.shape[2:] in ((), (1,)), f"`{parts.taken[1]}` has blocks, but vLLM's method gives no size for them")
    scales = scales.view(len(scales), -1, 1)
    return QuantizedWeight.fp8(data, scales, block_rows=data.shape[1] // scales.shape[1])


def _mxfp8(parts: Parts, stock: Any) -> Weight:
    parts.require_whole_groups(32)
    return QuantizedWeight.mxfp8(parts.take("weight", torch.float8_e4m3fn), parts.take("weight_scale"))


def _mxfp4(parts: Parts, stock: Any) -> Weight:
    if not _is_gpt_oss(parts.layer):
        parts.require_whole_groups(32)
    codes = parts.take("weight_packed" if "weight_packed" in parts.left else "weight")
    return QuantizedWeight.mxfp4(codes, parts.take("weight_scale"))


def _gpt_oss_mxfp4(parts: Parts, stock: Any) -> Weight:
    name = parts.layer.activation.value
    require(name == "swigluoai", f"vLLM's method has gpt-oss's clamp and alpha, but the activation is {name}")
    return _mxfp4(parts, stock)


def _modelopt_nvfp4(parts: Parts, stock: Any) -> Weight:
    parts.require_whole_groups(16)
    return QuantizedWeight.nvfp4(parts.take("weight"), parts.take("weight_scale"), parts.take("weight_scale_2"))


def _compressed_nvfp4(parts: Parts, stock: Any) -> Weight:
    parts.require_whole_groups(16)
    codes, scales = parts.take("weight_packed"), parts.take("weight_scale")
    divisors = parts.take("weight_global_scale")
    require_finite_scales(parts.taken[-1], divisors)
    return QuantizedWeight.nvfp4(codes, scales, 1 / divisors)


def _compressed_int8(parts: Parts, stock: Any) -> Weight:
    scheme = stock.weight_quant
    require(scheme.type == "int" and scheme.symmetric, "the 8-bit weights are not symmetric integers")
    return QuantizedWeight.int8(parts.take("weight", torch.int8), parts.take("weight_scale"))


def _compressed_packed(parts: Parts, stock: Any) -> Weight:
    scheme, groups = stock.weight_quant, None
    require(scheme.type == "int", f"the packed weights are of type {scheme.type}, but must be integers")
    codes, scales = _bytes(parts.take("weight_packed", torch.int32)), parts.take("weight_scale")
    zeros = None if scheme.symmetric else _zeros(parts.take("weight_zero_point", torch.int32), scheme.num_bits)
    if scheme.actorder == "group":
        parts.require_unsplit_act_order()
        groups = parts.take("weight_g_idx")
    # No checkpoint has the second. vLLM works it out for its W4A8 kernel.
    parts.skip("weight_g_idx", "weight_chan_scale")
    size = -1 if scheme.strategy == "channel" else scheme.group_size
    return _integers(parts, scheme.num_bits, size, codes, scales, zeros, groups)


def _gptq(parts: Parts, stock: Any) -> Weight:
    config, groups = stock.quant_config, None
    require(config.is_sym, "vLLM's method does not keep the zero points of asymmetric GPTQ")
    codes, scales = _bytes(parts.take("qweight", torch.int32)), parts.take("scales")
    if config.desc_act:
        parts.require_unsplit_act_order()
        groups = parts.take("g_idx")
    parts.skip("g_idx", "qzeros")
    return _integers(parts, config.weight_bits, config.group_size, codes, scales, None, groups)


def _awq(parts: Parts, stock: Any) -> Weight:
    config, words, scales = stock.quant_config, parts.take("qweight", torch.int32), parts.take("scales")
    codes = words.new_empty(len(words), 8 * words.shape[1], words.shape[2] // 2, dtype=torch.uint8)
    for expert, own in enumerate(words):
        values = _awq_values(own)
        codes[expert] = values[:, ::2] | values[:, 1::2] << 4
    zeros = _awq_values(parts.take("qzeros", torch.int32)) if config.zero_point else None
    parts.skip("qzeros")
    return _integers(parts, config.weight_bits, config.group_size, codes, scales, zeros, None)


def _wna16(parts: Parts, stock: Any) -> Weight:
    """GPTQ and AWQ in shapes that Marlin cannot take. vLLM's loader has already brought them to one layout."""
    config, moe, zeros = stock.quant_config, parts.layer.moe_config, None
    require(not config.full_config.get("desc_act"), "vLLM's loader drops the act-order of this layer")
    codes, scales = parts.take("qweight", torch.uint8), parts.take("scales")
    if config.has_zp:
        require(
            not moe.use_ep and moe.dp_size == moe.pcp_size == 1,
            "vLLM's loader places this layer's zero points by tensor parallelism alone",
        )
        zeros = _zeros(parts.take("qzeros", torch.uint8), config.weight_bits)
    parts.skip("g_idx", "qzeros")
    return _integers(parts, config.weight_bits, parts.layer.group_size, codes, scales, zeros, None)


# By the name of vLLM's method. A subclass has another name, and may give its parameters another meaning.
_READERS: dict[str, Callable[[Parts, Any], Weight]] = {
    "UnquantizedFusedMoEMethod": _unquantized,
    "Fp8MoEMethod": _fp8,
    "Mxfp4MoEMethod": _mxfp4,
    "PackedMxfp4MoEMethod": _mxfp4,
    "GptOssMxfp4MoEMethod": _gpt_oss_mxfp4,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _wna16,
    "ModelOptFp8MoEMethod": _fp8,
    "ModelOptMxFp8FusedMoE": _mxfp8,
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": _mxfp8,
    "CompressedTensorsW8A8Int8MoEMethod": _compressed_int8,
    "CompressedTensorsW4A4Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A8Mxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": _compressed_nvfp4,
    "CompressedTensorsW4A8Fp8MoEMethod": _compressed_packed,
    "CompressedTensorsWNA16MoEMethod": _compressed_packed,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_packed,
}


def require_known(layer: Any, stock: Any) -> None:
    module, name = type(stock).__module__, type(stock).__name__
    require(module.startswith("vllm.") and name in _READERS, f"Expertway does not read the weights of {name}")
    # That loader may fill only the part of a parameter that vLLM's kernel reads.
    require(
        not type(layer).__name__.endswith(GPT_OSS) or _READERS[name] in (_unquantized, _gpt_oss_mxfp4),
        f"Expertway does not read what gpt-oss's loader puts in the weights of {name}",
    )


def read(parts: Parts, stock: Any) -> Weight:
    """16-bit and plain FP8 weights are read in place. Others are packed into a copy."""
    weight = _READERS[type(stock).__name__](parts, stock)
    unread = [parts.prefix + name for name in parts.left if name not in _UNUSED]
    require(not unread, f"vLLM's method has parameters that Expertway would not apply: {', '.join(unread)}")
    return weight


def rehearse(layer: Any, stock: Any, prefix: str, shape: list[int]) -> Weight:
    """What `read` will give for one expert, on the meta device. Parameters that make no such `shape` are refused."""
    parts = Parts(layer, prefix, dry_run=True)
    try:
        weight = read(parts, stock)
    except (TypeError, ValueError) as error:
        raise Refusal(f"Expertway cannot read the parameters `{prefix}*`: {error}") from None
    found = [len(getattr(layer, parts.taken[0])), *weight.shape[1:]]
    require(found == shape, f"`{parts.taken[0]}` stands for a weight of shape {found}, but the layer needs {shape}")
    return weight


def intermediate_size(layer: Any) -> int:
    """This rank's share of I, with no padding."""
    moe = layer.moe_config
    if not _is_gpt_oss(layer):
        return moe.intermediate_size // moe.tp_size
    # gpt-oss's loader deals out whole blocks, and the last rank gets what is left.
    share = 32 * -(-moe.intermediate_size // (32 * moe.tp_size))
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
