"""Writes the tiny models that engines run, and compares an engine's results with transformers'."""

import json
import re
import shutil

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from support import reference
from support.checkpoints import SINGLE
from support.engine_formats import FORMATS
from support.problems import BF16, F32
from support.transformers_checkpoints import eager, write_model

COMMON = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 128, "initializer_range": 0.0625}
SIZES = {
    "qwen3_moe": {"moe_intermediate_size": 256, "norm_topk_prob": True},
    "deepseek_v3": {"moe_intermediate_size": 256, "head_dim": 16, "v_head_dim": 32, "topk_method": "noaux_tc"}
    | {"scoring_func": "sigmoid"},
    # Two ranks get two blocks of MXFP4 and one.
    "gpt_oss": {"intermediate_size": 96, "sliding_window": 16, "max_position_embeddings": 131072},
}


def write(folder, name, kind, seed=0):
    """As `write_model`. Only the routed experts are quantised, since quantised linear layers need a GPU."""
    if kind == "mxfp4":
        return write_model(folder, name, {"quant_method": "mxfp4"}, **COMMON | SIZES[name])
    plain = write_model(folder, name, **COMMON | SIZES[name])
    format, generator, tensors, others = FORMATS[kind], torch.Generator().manual_seed(seed), {}, []
    values, config = load_file(plain / SINGLE), json.loads((plain / "config.json").read_text())
    for key, tensor in values.items():
        own = {"weight": tensor}
        if re.search(r"\.experts\.\d", key):
            own, values[key] = format.write(generator, tuple(tensor.shape))
        elif key.endswith(".weight"):
            others.append(key.removesuffix(".weight"))
        tensors |= {re.sub("weight$", end, key): part for end, part in own.items()}
    if format.settings:
        config["quantization_config"] = format.settings | {"ignore": others, "ignored_layers": others}
    save_file(tensors, folder / SINGLE)
    save_file({key: tensor.clone() for key, tensor in values.items()}, plain / SINGLE)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_adapter(folder, model, seed, rank=4, adapts=r"\.experts\.(\d|.*proj$)"):
    """A PEFT adapter for the weights of `model` that match. `folder`/plain has the model with it merged, in float32."""
    generator, values, tensors = torch.Generator().manual_seed(seed), load_file(model / "plain" / SINGLE), {}
    for key in filter(re.compile(adapts).search, list(values)):
        # gpt-oss stacks its experts, with the inputs first.
        weight = values[key].mT if values[key].dim() == 3 else values[key]
        *experts, outputs, inputs = weight.shape
        a = (torch.randn(*experts, rank, inputs, generator=generator) / rank**0.5).to(BF16)
        b = (torch.randn(*experts, outputs, rank, generator=generator) * weight.float().std() / 4).to(BF16)
        merged, name = weight.float() + 2 * b.float() @ a.float(), key.removesuffix(".weight")
        values[key] = merged.mT.contiguous() if experts else merged
        if experts:
            name = name.replace(".gate_up_proj", ".base_layer").removesuffix(".down_proj")
            a, b = a.flatten(0, 1), b.permute(1, 2, 0).flatten(1)
        tensors |= {f"base_model.model.{name}.lora_{side}.weight": each for side, each in (("A", a), ("B", b))}
    (folder / "plain").mkdir()
    shutil.copy(model / "plain/config.json", folder / "plain")
    save_file(values, folder / "plain" / SINGLE)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": rank, "lora_alpha": 2 * rank, "target_modules": sorted({key.split(".")[-3] for key in tensors})}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def assert_calls_match(folder, calls, scale=1):
    """Each of `calls` has a layer's `x`, ids and routing weights, and this rank's part of its experts' result."""
    model = eager(folder / "plain")
    for number, (x, ids, topk_weights, part) in enumerate(calls):
        own, y = model.model.layers[number % 2].mlp.experts, part.float()
        dist.all_reduce(y)
        weights = own.gate_up_proj, own.down_proj
        if model.config.model_type == "gpt_oss":
            biases = own.gate_up_proj_bias, own.down_proj_bias
            weights = *(each.mT for each in weights), "swiglu_oai", True, *biases
        reference.assert_matches(y.to(BF16), scale * reference.experts(x, ids, topk_weights, *weights))


def assert_close_to_transformers(folder, tokens, got):
    """`got` has the log-probabilities of what follows each of `tokens`, [1, length]."""

    def logprobs(model):
        return model(tokens, use_cache=False).logits[0].to(F32).log_softmax(-1)

    def error(logprobs):
        """A near-tie in a router spoils a few positions in any type, so this is the median one's largest error."""
        return float((logprobs - want).abs().amax(-1).median())

    want = logprobs(model := eager(folder / "plain"))
    bound = 2 * error(logprobs(eager(folder / "plain", BF16)))
    print(f"log-probabilities are off by {error(got):.3f}, and transformers' in bfloat16 by {bound / 2:.3f}")
    assert error(got) <= bound
    # The bound would show a scale that is missing, or applied twice.
    for layer in model.model.layers:
        layer.mlp.experts.down_proj *= 2
    assert error(logprobs(model)) > 2 * bound
