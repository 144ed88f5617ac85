"""The checkpoints that engines load, written from their formats' definitions, and what must become of each."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest
import torch

from support import engines
from support.packed_checkpoints import FP8, MX, NV, awq, compressed, float_module, gptq, int4_module, modelopt
from support.problems import BF16
from support.quantized import decode, random_blocks

E = 4
CT = "CompressedTensors"
BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
BY_TENSOR = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
BY_GROUP = {"num_bits": 8, "type": "float", "strategy": "group", "group_size": 128, "dynamic": True}
MX_INPUTS = BY_GROUP | {"num_bits": 4, "group_size": 32}
NV_INPUTS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "dynamic": "local"}


class Format(NamedTuple):
    settings: dict | None
    module: Callable | None
    """From a generator and a shape: a module's tensors and its values. None is for `int4_module`."""
    stock: str
    """The class of the method that vLLM chooses."""
    held_as: str | None
    backend: str = "marlin"
    input_format: str | None = None
    hidden: int = 256
    inner: int = 256

    def write(self, generator, shape, order_seed=0):
        if self.module is None:
            return int4_module(generator, self.settings, shape, order_seed=order_seed)
        return self.module(generator, shape)


def plain(generator, shape):
    weight = float_module(generator, None, shape)[1].to(BF16)
    return {"weight": weight}, weight.float()


def _fp8_module(block, name, static, generator, shape):
    data, scales = random_blocks(generator, shape, block or shape)
    tensors = {"weight": data, name: scales if block else scales.view(())}
    return tensors | ({"input_scale": torch.tensor(0.02)} if static else {}), decode(data, scales, block).float()


def fp8(block, name="weight_scale", static=False):
    return partial(_fp8_module, block, name, static)


def _float_module(kind, divides, others, generator, shape):
    tensors, values = float_module(generator, kind, shape, divides)
    return tensors | {name: torch.tensor(value) for name, value in others.items()}, values


def floats(kind, divides=False, **others):
    return partial(_float_module, kind, divides, others)


def int8_bytes(generator, shape):
    codes = torch.randint(-128, 128, shape, generator=generator, dtype=torch.int8)
    scales = 2.0 ** torch.randint(-11, -8, (shape[0], 1), generator=generator)
    return {"weight": codes, "weight_scale": scales}, codes * scales


def native_fp8(block, scheme="dynamic", **others):
    return {"quant_method": "fp8", "activation_scheme": scheme, "weight_block_size": block} | others


def ct(inputs=None, **options):
    return compressed({"input_activations": inputs}, **options)


def ct_fp8(inputs, strategy, block=None):
    return ct(inputs, **FP8, strategy=strategy, group_size=None, block_structure=block)


def _fp8(settings, module, stock="Fp8MoEMethod"):
    return Format(settings, module, stock, "fp8", "triton")


_CT_FP8, _MARLIN, _CT_MX = f"{CT}W8A8Fp8MoEMethod", f"{CT}WNA16MarlinMoEMethod", f"{CT}W4A4Mxfp4MoEMethod"
_CHANNEL = {"strategy": "channel", "group_size": None}
_INT8 = {"num_bits": 8, "top": {"format": "int-quantized"}}
_MXFP8 = {"type": "float", "num_bits": 8, "scale_dtype": "torch.uint8", "top": {"format": "mxfp8-quantized"}}
# Marlin needs H to be a multiple of 128.
_RAGGED = {"hidden": 192, "inner": 128}

FORMATS = {
    "bf16": Format(None, plain, "UnquantizedFusedMoEMethod", None, "triton"),
    "fp8": _fp8(native_fp8([128, 128]), fp8((128, 128), "weight_scale_inv")),
    "fp8 fine": _fp8(native_fp8([32, 32]), fp8((32, 32), "weight_scale_inv")),
    "fp8 tensor": _fp8(native_fp8(None, "static"), fp8(None, static=True)),
    "fp8 mxfp4": Format(
        native_fp8([128, 128], store_dtype="mxfp4"),
        floats("mxfp4"),
        "Mxfp4MoEMethod",
        "mxfp4",
        "marlin",
        "fp8",
        160,
        192,
    ),
    "ct fp8 block": _fp8(ct_fp8(BY_GROUP, "block", [128, 128]), fp8((128, 128)), _CT_FP8),
    "ct fp8 channel": _fp8(ct_fp8(BY_TOKEN, "channel"), floats("channel"), _CT_FP8),
    "ct fp8 tensor": _fp8(ct_fp8(BY_TENSOR, "tensor"), fp8(None, static=True), _CT_FP8),
    "ct int4": Format(ct(), None, _MARLIN, "int4"),
    "ct int4 trtllm": Format(ct(), None, _MARLIN, "int4", "flashinfer_trtllm"),
    "ct int4 zeros": Format(ct(symmetric=False, group_size=64), None, _MARLIN, "int4"),
    "ct int4 channel": Format(ct(**_CHANNEL), None, _MARLIN, "int4"),
    "ct int4 act-order": Format(ct(actorder="group"), None, _MARLIN, "int4"),
    "ct int4 ragged": Format(ct(), None, f"{CT}WNA16MoEMethod", "int4", **_RAGGED),
    "ct int8": Format(ct(num_bits=8, group_size=128), None, _MARLIN, "int8"),
    "ct int8 zeros": Format(ct(num_bits=8, symmetric=False), None, _MARLIN, "int8"),
    "ct w8a8": Format(
        ct(BY_TOKEN | {"type": "int"}, **_INT8, **_CHANNEL), int8_bytes, f"{CT}W8A8Int8MoEMethod", "int8", "triton"
    ),
    "ct w4a8": Format(ct(BY_TOKEN, group_size=128), None, f"{CT}W4A8Fp8MoEMethod", "int4", "auto", "fp8", inner=512),
    "ct mxfp4": Format(ct(**MX), floats("mxfp4", True), _CT_MX, "mxfp4"),
    "ct mxfp4 a4": Format(ct(MX_INPUTS, **MX), floats("mxfp4", True), _CT_MX, "mxfp4", input_format="fp8"),
    "ct mxfp4 a8": Format(
        ct(BY_GROUP, **MX), floats("mxfp4", True), f"{CT}W4A8Mxfp4MoEMethod", "mxfp4", input_format="fp8"
    ),
    "ct nvfp4": Format(
        ct(NV_INPUTS, **NV), floats("nvfp4", True, input_global_scale=9.0), f"{CT}W4A4Nvfp4MoEMethod", "nvfp4"
    ),
    "ct mxfp8": Format(ct(**_MXFP8), floats("mxfp8"), f"{CT}W8A8Mxfp8MoEMethod", "mxfp8"),
    "gptq": Format(gptq(64, True), None, "AutoGPTQMoEMethod", "int4"),
    "gptq channel": Format(gptq(-1, True), None, "AutoGPTQMoEMethod", "int4"),
    "gptq act-order": Format(gptq(32, True, desc_act=True), None, "AutoGPTQMoEMethod", "int4"),
    "gptq int8": Format(gptq(32, True, bits=8), None, "AutoGPTQMoEMethod", "int8"),
    "gptq ragged": Format(gptq(64, True), None, "MoeWNA16Method", "int4", **_RAGGED),
    "gptq int8 ragged": Format(gptq(64, True, bits=8), None, "MoeWNA16Method", "int8", **_RAGGED),
    "awq": Format(awq(64), None, "AutoAWQMoEMethod", "int4"),
    "awq ragged": Format(awq(64), None, "MoeWNA16Method", "int4", **_RAGGED),
    "modelopt fp8": _fp8(modelopt("FP8"), fp8(None, static=True), "ModelOptFp8MoEMethod"),
    "modelopt nvfp4": Format(
        modelopt("NVFP4", group_size=16), floats("nvfp4", input_scale=0.1), "ModelOptNvFp4FusedMoE", "nvfp4"
    ),
    "modelopt mxfp8": Format(modelopt("MXFP8"), floats("mxfp8"), "ModelOptMxFp8FusedMoE", "mxfp8"),
}


def checkpoint(format, seed=0, gated=True):
    """The experts' tensors by name, and the values of `gate_up` and `down`."""
    generator, tensors, values = torch.Generator().manual_seed(seed), {}, {"gate": [], "up": [], "down": []}
    for expert in range(E):
        for name in values if gated else ("gate", "down"):
            shape = (format.hidden, format.inner) if name == "down" else (format.inner, format.hidden)
            own, weight = format.write(generator, shape, order_seed=seed + expert)
            tensors |= {f"{expert}.{name}_proj.{end}": tensor for end, tensor in own.items()}
            values[name].append(weight)
    gate_up = torch.cat([torch.stack(values[name]) for name in ("gate", "up") if values[name]], dim=1)
    return tensors, (gate_up, torch.stack(values["down"]))


def in_release(version, name):
    """The format as this release of vLLM loads it. If it does not, the test is skipped."""
    format = FORMATS[name]
    if version == engines.OLD:
        return format._replace(stock=format.stock.replace("W4A8Mxfp4", "W4A4Mxfp4"))
    if "act-order" in name:
        pytest.skip(f"vLLM {version} does not load {name}")
    stock = "PackedMxfp4MoEMethod" if name == "ct mxfp4" else format.stock.replace("Marlin", "")
    return format._replace(stock=stock, backend="triton" if "ragged" in name else format.backend)
