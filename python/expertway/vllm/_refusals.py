"""The settings under which a layer stays with vLLM, and the activations that need not."""

import math
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from .._engines._refusal import Refusal, building_modules, require
from .._runtime._activation import Activation
from .._runtime._tensors import MAX_EXPERTS, MAX_TOP_K
from ._adapters import require_room

_DISPATCHERS = ("allgather_reducescatter", "deepep_high_throughput", "deepep_low_latency", "deepep_v2")
# These packages of `vllm.models` only call the layer.
_PLAIN_MODELS = ("deepseek_v32", "deepseek_v4", "nemotron_h", "qwen3_5", "qwen4_exp")

# For each of vLLM's activations: ours, and the limit, alpha and beta that vLLM's formula has when none is given.
_ACTIVATIONS: dict[str, tuple[str, float | None, float, float]] = {
    "silu": ("swiglu", None, 1, 0),
    "swigluoai": ("swiglu_oai", 7, 1.702, 1),
    "swigluoai_uninterleave": ("swiglu_oai", None, 1, 0),
    "swiglustep": ("swiglu_post_clamp", 7, 1, 0),
    "gelu": ("geglu", None, 1, 0),
    "gelu_tanh": ("geglu_tanh", None, 1, 0),
    "situ": ("situ", None, 1, 0),
    "silu_no_mul": ("silu", None, 1, 0),
    "gelu_no_mul": ("gelu", None, 1, 0),
    "relu2_no_mul": ("relu2", None, 1, 0),
}


def check_settings(layer: Any) -> None:
    config, moe = get_current_vllm_config(), layer.moe_config
    parallel, offload = moe.moe_parallel_config, config.offload_config
    on_cpu = current_platform.is_cpu()
    require(on_cpu or current_platform.is_cuda(), f"the platform is {current_platform.device_name}, not CUDA")
    require(
        parallel.all2all_backend in _DISPATCHERS
        or not (parallel.use_all2all_kernels or parallel.all2all_backend == "passthrough"),
        f"the all2all back end is {parallel.all2all_backend}, and Expertway needs one of {', '.join(_DISPATCHERS)}",
    )
    require(not config.parallel_config.enable_elastic_ep, "elastic expert parallelism is enabled")
    require(not offload.uva.cpu_offload_gb and not offload.prefetch.offload_group_size, "weights are offloaded")
    require(not layer.expert_map_manager.num_fused_shared_experts, "shared experts are fused with the routed ones")
    require(
        moe.in_dtype == layer.params_dtype and (on_cpu or moe.in_dtype != torch.float32),
        f"the activations are {moe.in_dtype} and the parameters {layer.params_dtype}, but both must be bfloat16 or "
        "both float16",
    )
    require(not getattr(moe, "tp_shard_with_padding", False), "the chosen `moe_backend` pads each rank's FP8 blocks")
    hidden, inner = moe.hidden_dim, moe.intermediate_size_per_partition
    require(hidden % 8 == inner % 8 == 0, f"H is {hidden} and I is {inner} on a rank, but both must be multiples of 8")
    require(
        moe.num_experts >= moe.ep_size and -(-moe.num_experts // moe.ep_size) <= MAX_EXPERTS,
        f"there are {moe.num_experts} experts on {moe.ep_size} ranks, but each must have 1 to {MAX_EXPERTS}",
    )
    require(layer.top_k <= MAX_TOP_K, f"top_k is {layer.top_k}, but must be at most {MAX_TOP_K}")


def check_lora(layer: Any) -> None:
    config, moe = get_current_vllm_config().lora_config, layer.moe_config
    if not moe.is_lora_enabled:
        return
    require(
        moe.dp_size == moe.pcp_size == 1 and not moe.is_sequence_parallel,
        "LoRA is enabled and ranks exchange tokens, but Expertway knows only the adapters of a rank's own",
    )
    require(not moe.moe_parallel_config.enable_eplb, "LoRA is enabled, and EPLB moves experts without their adapters")
    require(
        moe.ep_size == 1 or (moe.num_experts % moe.ep_size == 0 and layer.expert_placement_strategy == "linear"),
        f"LoRA is enabled, and vLLM deals out adapters in equal runs of experts, but {moe.num_experts} experts have "
        f"{layer.expert_placement_strategy} placement on {moe.ep_size} ranks",
    )
    require(
        not config.enable_moe_shared_loras, "`enable_moe_shared_loras` is set, but each expert needs its own factors"
    )
    require_room(config, moe)


def check_model(layer: Any) -> None:
    """From vLLM 0.36, most models in `vllm.models` hook into the kernel, or read its weights with kernels of their own.

    A draft model or a wrapper hides the class from the configuration, so this looks at who is building the layer.
    """
    if hasattr(layer.moe_config, "defer_moe_finalize"):
        for module in building_modules("vllm.models"):
            model = module.partition(".")[0]
            require(model in _PLAIN_MODELS, f"the model's code in vllm.models.{model} may rely on vLLM's own kernels")


def activation_of(layer: Any) -> Activation:
    name = layer.activation.value
    require(name in _ACTIVATIONS, f"the activation is {name}, but must be one of {', '.join(_ACTIVATIONS)}")
    kind, *defaults = _ACTIVATIONS[name]
    given = layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    limit, alpha, beta = (default if value is None else value for value, default in zip(given, defaults, strict=True))
    if name == "swigluoai_uninterleave":
        fits = limit is not None and beta == 1
    else:
        # Some of vLLM's kernels would apply another value and some would ignore it, so it has no one meaning.
        fits = [alpha, beta] == defaults[1:] and (limit == defaults[0] or name == "silu")
    described = "the activation is {} with swiglu_limit={}, swiglu_alpha={} and swiglu_beta={}".format(name, *given)
    require(fits, f"{described}, for which Expertway has no formula")
    try:
        if kind == "situ":
            return _situ(layer.moe_config)
        return Activation(kind, limit=limit, alpha=alpha if kind == "swiglu_oai" else None)
    except ValueError as error:
        raise Refusal(f"{described}: {error}") from None


def _situ(moe: Any) -> Activation:
    """vLLM's kernel leaves the up projection alone unless its second beta is above 0."""
    beta, linear_beta = moe.activation_situ_beta, moe.activation_situ_linear_beta
    require(beta is not None, "the activation is situ, but the model gives no activation_situ_beta")
    return Activation("situ", alpha=beta, limit=linear_beta if linear_beta and linear_beta > 0 else math.inf)
