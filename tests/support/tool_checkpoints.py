"""Has a real tool quantise tiny models: `python tool_checkpoints.py TOOL FOLDER [CASE]...`.

Each case becomes a folder with the tool's files in `quantised`, and with the tool's own decoding of them in `plain`.
This runs in a process of its own, since the tools patch transformers and need another compressed-tensors.
"""

import copy
import gc
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

SINGLE = "model.safetensors"
# Sizes as H and I. No block of 128 divides the ragged ones, and no group of 64.
RAGGED, EVEN = (160, 96), (256, 128)
LAYER_1 = r"re:.*layers\.1\.mlp\.experts"


def group(targets, **weights):
    return {"targets": targets, "weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights}


FP8 = {"num_bits": 8, "type": "float", "group_size": None}
MXFP4 = {"type": "float", "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
MIXED = [
    group([r"re:.*layers\.0\.mlp\.experts"], **FP8, strategy="block", block_structure=[64, 128]),
    group([LAYER_1 + r"\.[01]\.(gate|up)_proj"], group_size=64, symmetric=False),
    group([LAYER_1 + r"\.[23]\.(gate|up)_proj"]),
    group([LAYER_1 + ".*down_proj"], **MXFP4),
    group(["re:.*[qk]_proj"], **FP8, strategy="tensor"),
    group(["re:.*o_proj"], strategy="channel", group_size=None),
]
SOME_ASYMMETRIC = [group(["Linear"]), group([LAYER_1 + ".*down_proj", "re:.*q_proj"], symmetric=False)]
KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
INT_32 = {"data_type": "int", "act_bits": 16}
UNREAD = {"is_read": False}
INT8, BYTES = {"num_bits": 8}, {"input_activations": {"num_bits": 8, "strategy": "token", "dynamic": True}}
NVFP4 = {"type": "float", "strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
LAYER_0 = r"re:.*layers\.0\.mlp\.experts"
# The down projections of layer 1 stay in 16 bits.
MIXED_8 = [
    group([LAYER_0 + r"\.[01]\.(gate|up)_proj"], **FP8, strategy="block", block_structure=[32, 32]),
    group([LAYER_0 + r"\.[23]\.(gate|up)_proj"], **FP8, strategy="channel"),
    group([LAYER_0 + ".*down_proj"], **NVFP4),
    group([LAYER_1 + ".*gate_proj"], **INT8, symmetric=False),
    group([LAYER_1 + ".*up_proj"], group_size=64),
    group(["re:.*q_proj"], **FP8 | {"group_size": 64}),
    group(["re:.*k_proj"], **INT8, strategy="tensor", group_size=None) | BYTES,
    group(["re:.*v_proj"], **MXFP4, **INT8),
]
ONE_SCALE = group(["Linear"], **INT8, strategy="tensor", group_size=None, symmetric=False)
EXPERTS_IN_A8 = [group(["re:.*experts"]) | BYTES, group(["re:.*q_proj"], **INT8) | BYTES]
BY_MODULE = {"layers.1.mlp.experts": {"group_size": 64}, "k_proj": {"sym": False}, "q_proj": {"bits": 16}}

# For each tool and case: the sizes, the tool's options, and the formats that must result or else a part of the error.
CASES = {
    "llmcompressor": {
        "fp8-block": (RAGGED, {"scheme": "FP8_BLOCK"}, {"fp8"}),
        "fp8-tensor": (RAGGED, {"scheme": "FP8", "kv_cache_scheme": KV_CACHE}, {"fp8"}),
        "int4": (EVEN, {"scheme": "W4A16"}, {"int4"}),
        "int4-asymmetric": (EVEN, {"scheme": "W4A16_ASYM"}, {"int4"}),
        "int4-a8": (EVEN, {"scheme": "W4A8"}, {"int4"}),
        "int4-afp8": (EVEN, {"scheme": "W4AFP8"}, {"int4"}),
        "mxfp4": (RAGGED, {"scheme": "MXFP4A16"}, {"mxfp4"}),
        "mxfp4-a4": (RAGGED, {"scheme": "MXFP4"}, {"mxfp4"}),
        "mixed": ((192, 96), {"groups": MIXED}, {"fp8", "int4", "mxfp4"}),
        "some-asymmetric": (RAGGED, {"groups": SOME_ASYMMETRIC}, {"int4"}),
        "int4-stacked": (RAGGED, {"groups": [group(["Linear"], symmetric=False)], "stacked": True}, {"int4"}),
        "mxfp4-stacked": (RAGGED, {"scheme": "MXFP4A16", "stacked": True}, {"mxfp4"}),
        "fp8-block-stacked": ((160, 48), {"scheme": "FP8_BLOCK", "stacked": True}, {"fp8"}),
        "fp8-tensor-stacked": (RAGGED, {"scheme": "FP8", "stacked": True}, {"fp8"}),
        "int4-a8-stacked": (EVEN, {"scheme": "W4A8", "stacked": True}, {"int4"}),
        "attention-in-int8": (RAGGED, {"groups": EXPERTS_IN_A8}, {"int4", "int8"}),
        "fp8-channel": (RAGGED, {"scheme": "FP8_DYNAMIC"}, {"fp8"}),
        "fp8-channel-stacked": (RAGGED, {"scheme": "FP8_DYNAMIC", "stacked": True}, {"fp8"}),
        "int8": (EVEN, {"scheme": "W8A16"}, {"int8"}),
        "int8-a8-stacked": (RAGGED, {"scheme": "W8A8", "stacked": True}, {"int8"}),
        "int8-tensor-stacked": (RAGGED, {"groups": [ONE_SCALE], "stacked": True}, {"int8"}),
        "nvfp4": ((144, 80), {"scheme": "NVFP4"}, {"nvfp4"}),
        "nvfp4-stacked": (RAGGED, {"scheme": "NVFP4A16", "stacked": True}, {"nvfp4"}),
        "mxfp8": (RAGGED, {"scheme": "MXFP8"}, {"mxfp8"}),
        "mxfp8-stacked": (RAGGED, {"scheme": "MXFP8A16", "stacked": True}, {"mxfp8"}),
        "mixed-8": ((192, 96), {"groups": MIXED_8}, {"fp8", "nvfp4", "int8", "mxfp8"}),
        "mxfp6": (EVEN, {"scheme": "MXFP6A16"}, '`format` .* is "mxfp6-pack-quantized", but MXFP6 is not'),
    },
    "modelopt": {
        "fp8-tensor": (RAGGED, {"presets": ["FP8_DEFAULT_CFG", "FP8_KV_CFG"]}, {"fp8"}),
        "fp8-block": ((256, 256), {"presets": ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"]}, {"fp8"}),
        "fp8-block-ragged": (RAGGED, {"presets": ["FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"]}, {"fp8"}),
        "mxfp4": (RAGGED, {"presets": ["MXFP4_DEFAULT_CFG"]}, {"mxfp4"}),
        "mxfp4-a8": (EVEN, {"presets": ["W4A8_MXFP4_FP8_CFG"]}, {"mxfp4"}),
        "mixed": (RAGGED, {"presets": ["FP8_DEFAULT_CFG"], "experts": "MXFP4_DEFAULT_CFG"}, {"fp8", "mxfp4"}),
        "fp8-channel": (RAGGED, {"presets": ["FP8_PER_CHANNEL_PER_TOKEN_CFG"]}, {"fp8"}),
        "int8": (RAGGED, {"presets": ["INT8_WEIGHT_ONLY_CFG"]}, {"int8"}),
        "nvfp4": ((144, 80), {"presets": ["W4A16_NVFP4_CFG"]}, {"nvfp4"}),
        "nvfp4-a8": (RAGGED, {"presets": ["W4A8_NVFP4_FP8_CFG"]}, {"nvfp4"}),
        "mixed-nvfp4": (RAGGED, {"presets": ["MXFP8_DEFAULT_CFG"], "experts": "NVFP4_DEFAULT_CFG"}, {"mxfp8", "nvfp4"}),
        "mxfp8": (RAGGED, {"presets": ["MXFP8_DEFAULT_CFG"]}, {"mxfp8"}),
        "smoothed": (EVEN, {"presets": ["INT8_SMOOTHQUANT_CFG"], **UNREAD}, "`quant_algo` .* `pre_quant_scale`"),
    },
    "auto_round": {
        "int4-ragged": (RAGGED, {"scheme": "W4A16", "group_size": 64}, {"int4"}),
        "int4-asymmetric": (EVEN, {"scheme": "W4A16", "sym": False}, {"int4"}),
        "int4-gptqmodel": (EVEN, {"scheme": "W4A16", "sym": False, "format": "auto_round:gptqmodel"}, {"int4"}),
        "int4-by-module": (EVEN, {"scheme": "W4A16", "group_size": 32, "layer_config": BY_MODULE}, {"int4"}),
        "gptq-by-module": (EVEN, {"scheme": "W4A16", "layer_config": BY_MODULE, "format": "auto_gptq"}, {"int4"}),
        "awq-symmetric": (EVEN, {"scheme": "W4A16", "format": "auto_awq"}, {"int4"}),
        "mxfp4": (RAGGED, {"scheme": "MXFP4"}, {"mxfp4"}),
        "mxfp4-compressed": (RAGGED, {"scheme": "MXFP4", "format": "llm_compressor"}, {"mxfp4"}),
        "int4-compressed": (EVEN, {"scheme": "W4A16", "format": "llm_compressor"}, {"int4"}),
        # Its tensors look like those of MXFP4.
        "mxint4-as-int": (EVEN, {"scheme": "MXFP4", "layer_config": {"self_attn": INT_32}}, "`packing_format`"),
        "fp8-block": (RAGGED, {"scheme": "FP8_BLOCK"}, {"fp8"}),
        "fp8-tensor": (RAGGED, {"scheme": "FPW8A16"}, {"fp8"}),
        "int8": (RAGGED, {"scheme": "W8A16", "group_size": 64}, {"int8"}),
        "gptq-8": (
            EVEN,
            {"scheme": "W8A16", "format": "auto_gptq", "layer_config": {"up_proj": {"bits": 4}}},
            {"int8"},
        ),
        "fp8-channel": (RAGGED, {"scheme": "FPW8A16", "group_size": -1}, {"fp8"}),
        "fp8-group": (RAGGED, {"scheme": "FPW8A16", "group_size": 64}, {"fp8"}),
        "nvfp4": ((144, 80), {"scheme": "NVFP4"}, {"nvfp4"}),
        "rotated": (EVEN, {"scheme": "MXFP4", "rotation_config": "default"}, "`rotation_config` .* transforms are not"),
        "mxfp8": (RAGGED, {"scheme": "MXFP8"}, {"mxfp8"}),
    },
    "torchao": {
        "fp8-row": (RAGGED, {"config": "Float8WeightOnlyConfig"}, {"fp8"}),
        "fp8-tensor": (RAGGED, {"config": "Float8WeightOnlyConfig", "granularity": ["PerTensor"]}, {"fp8"}),
        "fp8-group": (RAGGED, {"config": "Float8WeightOnlyConfig", "granularity": ["PerGroup", 32]}, {"fp8"}),
        "int8-row": (RAGGED, {"config": "Int8DynamicActivationInt8WeightConfig"}, {"int8"}),
        "int8-tensor": (RAGGED, {"config": "Int8WeightOnlyConfig", "granularity": ["PerTensor"]}, {"int8"}),
        "int8-group": (RAGGED, {"config": "Int8WeightOnlyConfig", "granularity": ["PerGroup", 32]}, {"int8"}),
    },
}
TOKENS = torch.arange(96).view(2, 48)


def tokenizer():
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = models.WordLevel({str(number): number for number in range(96)}, unk_token="0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="0")


def llmcompressor(model, folder, groups=(), stacked=False, **options):
    from compressed_tensors.compressors import BaseCompressor, ModelCompressor
    from llmcompressor import oneshot
    from llmcompressor.modeling import repack_moe
    from llmcompressor.modifiers.quantization import QuantizationModifier

    options |= {"config_groups": {f"group_{n}": each for n, each in enumerate(groups)}} if groups else {}
    recipe = QuantizationModifier(ignore=["lm_head"], **options)
    batches = torch.utils.data.DataLoader([{"input_ids": row} for row in TOKENS])
    calibration = {"dataset": batches, "pipeline": "basic"} if options.get("scheme") in ("FP8", "NVFP4") else {}
    oneshot(model=model, processor=tokenizer(), recipe=recipe, **calibration)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    decoded = {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and (scheme := getattr(module, "quantization_scheme", None)):
            codec = BaseCompressor.get_value_from_registry(getattr(scheme.format, "value", scheme.format))
            decoded[f"{name}.weight"] = codec.decompress(dict(module.state_dict()), scheme)["weight"]
    if stacked:
        repack_moe(model)
    model.save_pretrained(folder, **({"save_original_format": False} if stacked else {}))
    return decoded


def modelopt(model, folder, presets, experts=None, is_read=True):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, INT8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, presets[0]))
    config["quant_cfg"] += [rule for name in presets[1:] for rule in getattr(mtq, name)["quant_cfg"]]
    for rule in getattr(mtq, experts)["quant_cfg"] if experts else ():
        if "cfg" in rule:
            config["quant_cfg"].append(rule | {"quantizer_name": "*experts" + rule["quantizer_name"]})
    mtq.quantize(model, config, lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)
    tensors = load_file(folder / SINGLE)

    def decode(codes, scale, second):
        if codes.dtype == torch.uint8:
            shape = torch.Size([len(codes), 2 * codes.shape[1]])
            if second is not None:
                options = {"scale": scale, "double_scale": second, "block_sizes": {-1: shape[1] // scale.shape[1]}}
                return NVFP4QTensor(shape, torch.float32, codes).dequantize(**options)
            return MXFP4QTensor(shape, torch.float32, codes).dequantize(scale=scale.view(-1, 1), block_sizes={-1: 32})
        if scale.dtype == torch.uint8:
            return MXFP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
        if scale.dim() == 1:
            kind = INT8QTensor if codes.dtype == torch.int8 else FP8QTensor
            return kind(codes.shape, torch.float32, codes).dequantize(scale=scale[:, None])
        blocks = {-1: 128, -2: 128} if scale.dim() else None
        scale = scale.reshape([-(-side // 128) for side in codes.shape]) if blocks else scale
        return FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale, block_sizes=blocks)

    names = [name for name in tensors if f"{name}_scale" in tensors and is_read]
    return {name: decode(tensors[name], tensors[f"{name}_scale"], tensors.get(f"{name}_scale_2")) for name in names}


def auto_round(model, folder, format="auto_round", **options):
    from auto_round import AutoRound

    # The tool collects garbage after every module.
    gc.freeze()
    options |= {"dataset": list(TOKENS[:, None]), "nsamples": 2, "seqlen": 48, "batch_size": 1}
    # On a processor with BF16 it would save FP8 scales rounded to that, but decode with the unrounded ones.
    options |= {"amp": False}

    def tool(model):
        return AutoRound(model, tokenizer(), iters=0, disable_opt_rtn=True, device_map="cpu", **copy.deepcopy(options))

    tool(copy.deepcopy(model)).quantize_and_save(str(folder.parent / "written"), format=format)
    next((folder.parent / "written").rglob("config.json")).parent.rename(folder)
    # Without saving, it leaves each weight decoded.
    model, _ = tool(model).quantize()
    linears = {name: module for name, module in model.named_modules() if hasattr(module, "scale")}
    return {f"{name.removesuffix('.orig_layer')}.weight": each.weight for name, each in linears.items()}


def torchao(model, folder, config, granularity=None):
    from torchao import quantization
    from transformers import TorchAoConfig

    options = {"granularity": getattr(quantization, granularity[0])(*granularity[1:])} if granularity else {}
    chosen = getattr(quantization, config)(**options)
    # Unless they are named, transformers leaves the experts alone.
    rules = quantization.FqnToConfig({r"re:.*experts\.(gate_up|down)_proj": chosen, "re:.*[qo]_proj": chosen})
    model = type(model).from_pretrained(model.name_or_path, dtype=model.dtype, quantization_config=TorchAoConfig(rules))
    model.save_pretrained(folder, save_original_format=False)
    decoded = {
        name: each.dequantize(torch.float32) for name, each in model.named_parameters() if hasattr(each, "qdata")
    }
    for name in [name for name in decoded if "experts" in name]:
        path, _, projection = name.rpartition(".")
        projections = ("gate", "up") if projection == "gate_up_proj" else ("down",)
        for expert, matrix in enumerate(decoded.pop(name)):
            for own, rows in zip(projections, matrix.chunk(len(projections)), strict=True):
                decoded[f"{path}.{expert}.{own}_proj.weight"] = rows.clone()
    return decoded


def refuse_network(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        raise RuntimeError("the tool tried to use the network")


def main(tool, root, *chosen):
    from transformers import AutoConfig, AutoModelForCausalLM

    for case in chosen or CASES[tool]:
        (hidden, inner), options, _ = CASES[tool][case]
        plain = Path(root) / case / "plain"
        sizes = {"hidden_size": hidden, "moe_intermediate_size": inner, "vocab_size": 96, "num_hidden_layers": 2}
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
        config = AutoConfig.for_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, **sizes)
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        # Each row and column has a size of its own, so that no scale is right for another's weights.
        for weight in (weight.data for weight in model.parameters() if weight.dim() > 1):
            weight *= 2 * (torch.rand(*weight.shape[:-1], 1) + 0.5) * (torch.rand(weight.shape[-1]) + 0.5)
        model.save_pretrained(plain)
        source = shutil.copytree(plain, plain.with_name("source"))
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
        decoded = globals()[tool](model, plain.with_name("quantised"), **options)
        tensors = load_file(source / SINGLE)
        assert set(decoded) <= set(tensors), list(decoded)
        save_file(tensors | {name: tensor.detach().contiguous() for name, tensor in decoded.items()}, plain / SINGLE)


if __name__ == "__main__":
    sys.addaudithook(refuse_network)
    main(*sys.argv[1:])
