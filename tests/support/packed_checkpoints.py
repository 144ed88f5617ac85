"""Writes quantised checkpoints from the definitions of their formats, and gives the values that they stand for."""

import itertools

import torch

from support.checkpoints import BLOCK, CONFIG, E
from support.low_bit import MXFP4, MXFP8, NVFP4, Kind, random_parts, to_stream
from support.problems import F16
from support.quantized import E4M3, decode, random_blocks

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]
MODULES = [*(f"experts.{e}" for e in range(E)), "shared_experts"]
# Arguments of `compressed`.
MX = {"type": "float", "top": {"format": "mxfp4-pack-quantized"}}
NV = {"type": "float", "strategy": "tensor_group", "group_size": 16, "top": {"format": "nvfp4-pack-quantized"}}
FP8 = {"type": "float", "num_bits": 8, "top": {"format": "float-quantized"}}
A8 = {"input_activations": {"num_bits": 8, "dynamic": True}}


def gptq(group_size=32, sym=False, **others):
    return {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": sym, "desc_act": False} | others


def awq(group_size=32, **others):
    return {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "gemm"} | others


def compressed(group=(), top=(), **others):
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32} | others
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None} | dict(group)}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | dict(top)


def modelopt(algorithm, **others):
    return {"quant_method": "modelopt", "quant_algo": algorithm} | others


def auto_round(**others):
    return {"quant_method": "auto-round", "bits": 4, "group_size": 32, "sym": True} | others


def groups(*settings):
    """One model's settings, from several that have a group each."""
    own = [each["config_groups"]["group_0"] | {"format": each["format"]} for each in settings]
    return compressed(top={"format": "mixed-precision", "config_groups": {f"g{n}": g for n, g in enumerate(own)}})


def words(codes, bits=4):
    return to_stream(codes, bits).contiguous().view(torch.int32)


def int4_module(generator, settings, shape, scale_dtype=F16, order_seed=0):
    """A module's tensors, by the ends of their names, and its weight in float32. The settings may also ask for int8."""
    method, own = (
        settings["quant_method"],
        settings.get("config_groups", {}).get("group_0", {}).get("weights", settings),
    )
    symmetric, size = own.get("sym", own.get("symmetric", False)), own["group_size"] or -1
    scattered = (own.get("desc_act") and not own.get("static_groups")) or own.get("actorder") == "group"
    first_version = method == "gptq" and "gptq_v2" not in (settings.get("checkpoint_format"), settings.get("format"))
    bits = 8 if 8 in (own.get("bits"), own.get("num_bits")) else 4
    parts = random_parts(generator, Kind(f"int{bits}", size, "integer", scale_dtype), *shape)
    zeros = parts.zeros.clamp(int(first_version), 2**bits - 1)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    inputs = torch.randperm(shape[1], generator=torch.Generator().manual_seed(order_seed))
    groups = (inputs if scattered else torch.arange(shape[1])).int() // parts.kind.inputs_of_group(shape[1])
    codes, scales = parts.codes, parts.scales

    if method == "gptq":
        tensors = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - int(first_version), bits)}
        tensors |= {"scales": scales.T, "g_idx": groups}
    elif method == "awq":
        shuffled = (part.T.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1) for part in (codes, zeros))
        tensors = dict(zip(("qweight", "qzeros"), map(words, shuffled), strict=True)) | {"scales": scales.T}
    else:
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": torch.tensor(shape)}
        tensors |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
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


def float_module(generator, kind, shape, divides=False):
    """As `int4_module`, for "mxfp4", "mxfp8", "nvfp4", FP8 by "channel", or None for no quantisation."""
    if kind is None:
        weight = torch.randn(shape, generator=generator) / shape[1] ** 0.5
        return {"weight": weight}, weight
    if kind == "channel":
        data, scales = random_blocks(generator, shape, (1, shape[1]))
        return {"weight": data, "weight_scale": scales}, decode(data, scales, (1, shape[1])).float()
    parts = random_parts(generator, {"mxfp4": MXFP4, "mxfp8": MXFP8, "nvfp4": NVFP4}[kind], *shape)
    codes, tensors = to_stream(parts.codes, parts.kind.bits), {"weight_scale": parts.scales}
    if kind == "nvfp4":
        scale = 2.0 ** torch.randint(-12, -6, (), generator=generator)
        parts = parts._replace(global_scales=scale.expand(shape[0]))
        tensors |= {"weight_global_scale": 1 / scale[None]} if divides else {"weight_scale_2": scale}
    tensors |= {"weight": codes.view(E4M3)} if kind == "mxfp8" else {"weight_packed" if divides else "weight": codes}
    return tensors, parts.values().float()


def make_mixed(settings, kinds, **sizes):
    """As `make_int4`. Matrices take turns among `kinds`, which are integers' settings or as for `float_module`."""
    turns, divides = itertools.cycle(kinds), settings["quant_method"] != "modelopt"

    def module(generator, _, shape, order_seed):
        if isinstance(kind := next(turns), dict):
            return int4_module(generator, kind, shape)
        return float_module(generator, kind, shape, divides)

    return make_int4(settings, module=module, **sizes)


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
