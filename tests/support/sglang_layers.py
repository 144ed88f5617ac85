"""Builds one of SGLang's MoE layers and loads it through SGLang's loaders. Only `in_sglang` can run any of this."""

import json
from unittest import mock

import torch

from support import reference, sglang_stand_ins
from support.engine_formats import FORMATS, E, Format, checkpoint, ct, floats, native_fp8
from support.packed_checkpoints import NV
from support.problems import BF16
from support.sglang_engine import SWITCH, logged, scheduler

TOP_K, PREFIX = 2, "model.layers.0.mlp.experts"
_SHARDS = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_CT = "CompressedTensors"
# The class of SGLang's method or scheme for each of the formats that it loads.
_STOCK = {
    "UnquantizedFusedMoEMethod": ["bf16"],
    "Fp8MoEMethod": ["fp8", "fp8 fine", "fp8 tensor", "fp8 mxfp4", "modelopt mxfp8"],
    f"{_CT}W8A8Fp8MoE": ["ct fp8 block", "ct fp8 channel", "ct fp8 tensor"],
    f"{_CT}WNA16MoE": ["ct int4", "ct int4 channel", "ct int4 act-order", "ct int4 ragged", "ct int8"],
    f"{_CT}W4AFP8MoE": ["ct w4a8"],
    "Mxfp4MoEMethod": ["ct mxfp4", "ct mxfp4 a8"],
    f"{_CT}W4A16Nvfp4MoE": ["ct nvfp4"],
    "GPTQMarlinMoEScheme": ["gptq", "gptq channel", "gptq act-order", "gptq int8"],
    "AWQMoEScheme": ["awq"],
    "MoeWNA16Method": ["gptq ragged", "gptq int8 ragged", "awq ragged"],
    "ModelOptFp8MoEMethod": ["modelopt fp8"],
    "ModelOptNvFp4FusedMoEMethod": ["modelopt nvfp4"],
}
LOADED = {name: FORMATS[name]._replace(stock=stock) for stock, names in _STOCK.items() for name in names}
LOADED |= {
    "fp8 mxfp4": LOADED["fp8 mxfp4"]._replace(hidden=256, inner=256),
    "mxfp8": LOADED["modelopt mxfp8"]._replace(settings=native_fp8([1, 32]) | {"quant_method": "mxfp8"}),
    "ct nvfp4 a16": Format(ct(**NV), floats("nvfp4", True), f"{_CT}W4A16Nvfp4MoE", "nvfp4"),
    "ct nvfp4 blackwell": LOADED["ct nvfp4"]._replace(stock=f"{_CT}W4A4Nvfp4MoE"),
    "ct mxfp4 granite": LOADED["ct mxfp4"]._replace(stock=f"{_CT}W4A16Mxfp4MoE"),
    # SGLang pads this I to 192.
    "ct mxfp4 padded": LOADED["ct mxfp4"]._replace(inner=160),
    "modelopt mxfp8": LOADED["modelopt mxfp8"]._replace(
        settings={"quant_algo": "MIXED_PRECISION", "quantized_layers": {PREFIX: {"quant_algo": "MXFP8"}}}
    ),
}


def write_config(folder):
    """Makes `folder` a model with no weights, which is all that SGLang's arguments need."""
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_experts": E, "num_hidden_layers": 1}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]} | sizes)
    )
    return folder


def switched_on(rank, config, *arguments):
    return scheduler(rank, config, SWITCH, *arguments)


def _quant_config(format):
    from sglang.srt.layers.quantization import get_quantization_config

    if (settings := format.settings) is None:
        return None
    names = {"NVFP4": "modelopt_fp4", "MIXED_PRECISION": "modelopt_mixed", "gptq": "gptq_marlin", "awq": "awq_marlin"}
    name = settings.get("quant_algo") or settings["quant_method"]
    name = "moe_wna16" if format.stock == "MoeWNA16Method" else names.get(name) or settings["quant_method"]
    config = get_quantization_config(name).from_config({"ignore": []} | settings)
    # SGLang's loader finds this out from the checkpoint's tensors.
    config.is_fp4_experts = settings.get("store_dtype") == "mxfp4"
    return config


def build(format, kind=None, **options):
    """SGLang's layer, with no weights loaded."""
    from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
    from sglang.srt.layers.quantization.compressed_tensors.schemes import CompressedTensorsW4A4Nvfp4MoE

    options = {"num_experts": E, "top_k": TOP_K, "params_dtype": BF16, "prefix": PREFIX, "layer_id": 0} | options
    options |= {"hidden_size": format.hidden, "intermediate_size": format.inner, "quant_config": _quant_config(format)}
    options["serves_fused_mxfp4"] = "W4A16Mxfp4" not in format.stock
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(10, 0) if "W4A4" in format.stock else (9, 0)),
        mock.patch.object(CompressedTensorsW4A4Nvfp4MoE, "requires_blackwell", False),
    ):
        return (kind or get_moe_impl_class(options["quant_config"]))(**options)


def load(layer, tensors):
    """What a model's `load_weights` does with the tensors of `checkpoint`."""
    parameters = dict(layer.named_parameters())
    for key, tensor in tensors.items():
        expert, projection, end = key.split(".")
        name = ("w2_" if projection == "down_proj" else "w13_") + end
        # The models that have these formats rename their tensors so.
        name = next(each for each in (name, f"{name}_inv", name.removesuffix("_packed")) if each in parameters)
        if name.endswith("_inv") and tensor.dtype == torch.uint8 and parameters[name].is_floating_point():
            tensor = tensor.view(torch.float8_e8m0fnu)
        if parameters[name].dtype == torch.int8:
            tensor = tensor.view(torch.int8)
        loader = parameters[name].weight_loader
        loader(parameters[name], tensor, f"experts.{name}", shard_id=_SHARDS[projection], expert_id=int(expert))


def finish(layer):
    from sglang.srt.model_loader.loader import DefaultModelLoader

    DefaultModelLoader.postprocess_weights(layer, torch.device("cpu"))


def loaded(format, **options):
    """The layer, and the values of its weights."""
    layer, (tensors, weights) = build(format, **options), checkpoint(format, gated=options.get("is_gated", True))
    load(layer, tensors)
    finish(layer)
    return layer, weights


def tokens(hidden, count=19, seed=0, gain=1, top_k=TOP_K, dtype=BF16):
    """`x`, ids and routing weights. As for padding, the second token's ids are -1."""
    generator = torch.Generator().manual_seed(seed)
    x = (gain * torch.randn(count, hidden, generator=generator)).to(dtype)
    topk_weights, ids = torch.randn(count, E, generator=generator).softmax(-1).topk(top_k)
    ids[1:2] = -1
    return x, ids.int(), topk_weights


def run(layer, x, ids, topk_weights, call="experts"):
    """The layer's result, for which Expertway's function `call` must be called once, and no other."""
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    sglang_stand_ins.calls.clear()
    y = layer(x.clone(), StandardTopKOutput(topk_weights, ids, None))
    assert [name for name, _ in sglang_stand_ins.calls] == ([call] if call else [])
    return y


def check(layer, weights, gain=1, scale=1, **options):
    batch = tokens(weights[0].shape[2], gain=gain, dtype=layer.params_dtype)
    y = run(layer, *batch).float()
    torch.distributed.all_reduce(y)
    reference.assert_matches(y.to(layer.params_dtype), scale * reference.experts(*batch, *weights, **options))


def report():
    """The lines that follow the building of a model."""
    from expertway.sglang import _layer

    with logged() as lines:
        _layer.report()
    return lines


def assert_left_to_sglang(format, reason, **options):
    """The layer must be just what SGLang builds without the switch, and the log must say why."""
    from expertway.sglang import _switch

    def state(layer):
        shapes = {name: (each.shape, each.dtype) for name, each in layer.named_parameters()}
        plain = {name: value for name, value in vars(layer).items() if isinstance(value, int | str | None)}
        return type(layer.quant_method), type(layer.scheme), layer.runner_backend, shapes, plain, set(vars(layer))

    report()
    layer = build(format, **options)
    lines = report()
    with mock.patch.object(_switch, "is_on", return_value=False):
        assert state(layer) == state(build(format, **options))
    if torch.distributed.get_rank() == 0:
        (line,) = lines
        assert line.startswith(f"Expertway leaves {PREFIX} to SGLang: ") and reason in line, line
    return layer
