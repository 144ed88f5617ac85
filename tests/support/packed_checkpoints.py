"""Writes 4-bit checkpoints from the definitions of their formats, and gives the values that they stand for."""

import torch

from support.checkpoints import BLOCK, CONFIG, E
from support.low_bit import MXFP4, Kind, random_parts, to_stream
from support.problems import F16

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
MODULES = [*(f"experts.{e}" for e in range(E)), "shared_experts"]


def gptq(group_size=32, sym=False, **others):
    return {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": sym, "desc_act": False} | others


def awq(group_size=32, **others):
    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"} | others


def compressed(group=(), top=(), **others):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32} | others
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None} | dict(group)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | dict(top)


def words(nibbles):
    return to_stream(nibbles, 4).contiguous().view(torch.int32)


def int4_module(generator, settings, shape, scale_dtype=F16, order_seed=0):
    """A module's tensors, by the ends of their names, and its weight in float32."""
    method, own = (
        settings["quant_method"],
        settings.get("config_groups", {}).get("group_0", {}).get("weights", settings),
    )
    symmetric, size = own.get("sym", own.get("symmetric", False)), own["group_size"] or -1
    scattered = (own.get("desc_act") and not own.get("static_groups")) or own.get("actorder") == "group"
    first_version = method == "gptq" and "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))
    parts = random_parts(generator, Kind("int4", size, "integer", scale_dtype), *shape)
    zeros = torch.full_like(parts.zeros, 8) if symmetric else parts.zeros.clamp(int(first_version), 15)
    inputs = torch.randperm(shape[1], generator=torch.Generator().manual_seed(order_seed))
    groups = (inputs if scattered else torch.arange(shape[1])).int() // parts.kind.inputs_of_group(shape[1])
    codes, scales = parts.codes, parts.scales

    if method == "gptq":
        tensors = {"qweight": words(codes).T, "qzeros": words(zeros.T - int(first_version)), "scales": scales.T}
        tensors["g_idx"] = groups
    elif method == "awq":
        shuffled = (part.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) for part in (codes, zeros))
        tensors = dict(zip(("qweight", "qzeros"), map(words, shuffled), strict=True)) | {"scales": scales.T}
    else:
        tensors = {"weight_packed": words(codes), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T).T}
        tensors |= {"weight_g_idx": groups} if scattered else {}
    values = parts._replace(zeros=zeros, groups=groups).values().float()
    return {end: tensor.contiguous() for end, tensor in tensors.items()}, values


def make_int4(settings, hidden=160, inner=96, module=int4_module, **options):
    """As `checkpoints.make_fp8`. Each expert's gate and up have the same act-order, since they have the same inputs."""
    generator = torch.Generator().manual_seed(0)
    tensors = {BLOCK + "gate.weight": (torch.randn(E, hidden, generator=generator) / hidden**0.5).bfloat16()}
    tensors[BLOCK + "gate.e_score_correction_bias"] = torch.randn(E, generator=generator) / 8
    plain = {name: tensor.float() for name, tensor in tensors.items()}
    for number, name in enumerate(MODULES):
        for projection, shape in (("gate", (inner, hidden)), ("up", (inner, hidden)), ("down", (hidden, inner))):
            start = f"{BLOCK}{name}.{projection}_proj."
            own, plain[start + "weight"] = module(generator, settings, shape, order_seed=number, **options)
            tensors |= {start + end: tensor for end, tensor in own.items()}
    sizes = {"hidden_size": hidden, "moe_intermediate_size": inner}
    return CONFIG | sizes | {"quantization_config": settings}, tensors, plain


def mxfp4_weight(generator, name, shape):
    """gpt-oss's two tensors for a weight of `shape`, [E, outputs, inputs], and its values in float32."""
    parts = random_parts(generator, MXFP4, *shape)
    blocks = to_stream(parts.codes, 4).unflatten(2, (-1, 16))
    return {f"{name}_blocks": blocks, f"{name}_scales": parts.scales}, parts.values().float()


def make_mxfp4(hidden=96, inner=160):
    """A gpt-oss layer, and the same as float32 in the layout of gpt-oss's BF16 release."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"router.weight": (E, hidden), "router.bias": (E,)}
    shapes |= {"experts.gate_up_proj_bias": (E, 2 * inner), "experts.down_proj_bias": (E, hidden)}
    tensors = {BLOCK + name: (torch.randn(shape, generator=generator) / 8).bfloat16() for name, shape in shapes.items()}
    plain = {name: tensor.float() for name, tensor in tensors.items()}
    for name, shape in (("gate_up", (E, 2 * inner, hidden)), ("down", (E, hidden, inner))):
        own, values = mxfp4_weight(generator, f"{BLOCK}experts.{name}_proj", shape)
        tensors |= own
        plain[f"{BLOCK}experts.{name}_proj"] = values.mT.contiguous()
    config = {"model_type": "gpt_oss", "hidden_size": hidden, "intermediate_size": inner, "swiglu_limit": 7.0}
    config |= {"num_local_experts": E, "num_experts_per_tok": 2, "quantization_config": {"quant_method": "mxfp4"}}
    return config, tensors, plain
