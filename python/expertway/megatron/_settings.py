"""Reads a `TransformerConfig`: its activation, its FP8 recipe, and the settings that the experts cannot honour."""

import math
from typing import Any

import megatron.core
import torch
import torch.nn.functional as F
from megatron.core import activations
from megatron.core.fusions import fused_bias_geglu

from .._engines._settings import refuse, require_multiple, require_release
from .._runtime._activation import Activation
from ..quantization._recipe import Recipe

_RELEASE = "0.21"
_WGRAD_AT_ONCE = "the weights' gradients are computed together with the input's"
_OTHER_KERNELS = "it runs the experts on other kernels"
_ONLY_FP8 = "the experts train in 16 bits or in FP8"
_ROWS_IN_16_BITS = "the experts take rows and gradients in 16 bits"
_NO_OFFLOAD = "the experts' saved tensors stay on the device"
_ONE_PRECISION = "the experts are not told which layer they are in"

# Each setting, the one value that works, and why.
_FIXED: dict[str, tuple[Any, str]] = {
    "delay_wgrad_compute": (False, _WGRAD_AT_ONCE),
    "overlap_dispatch_backward_with_experts_wgrad": (False, _WGRAD_AT_ONCE),
    "overlap_moe_expert_parallel_comm": (False, "its schedule may free rows that the backward pass reads"),
    "use_transformer_engine_op_fuser": (False, _OTHER_KERNELS),
    "use_kitchen": (False, _OTHER_KERNELS),
    "moe_megakernel_backend": (None, _OTHER_KERNELS),
    "moe_training_matches_inference": (False, _OTHER_KERNELS),
    "batch_invariant_mode": (False, "the experts do not give the bits of Megatron's inference kernels"),
    "moe_virtual_expert_load_balance": (False, "each rank runs only its own experts"),
    "expert_gtp_weight_remat_size": (1, "the experts do not gather sharded weights"),
    "init_model_with_meta_device": (False, "it is for Megatron-FSDP, under which the experts do not run"),
    "moe_single_grouped_weight": (False, "each expert has its own parameters"),
    "moe_single_grouped_bias": (False, "each expert has its own parameters"),
    "moe_mlp_glu_interleave_size": (None, "the gate's rows must all come first"),
    "moe_ncclep_zero_copy": (False, "the experts allocate their own results"),
    "moe_dispatch_fwd_dtype": ("bf16", _ROWS_IN_16_BITS),
    "moe_combine_bwd_dtype": ("bf16", _ROWS_IN_16_BITS),
    "moe_paged_stash": (False, _NO_OFFLOAD),
    "cpu_offloading": (False, _NO_OFFLOAD),
    "activation_func_fp8_input_store": (False, "the activation's input is saved in 16 bits"),
    "fp4": (None, _ONLY_FP8),
    "quant_recipe": (None, "the experts' precision comes from `fp8` and `fp8_recipe`"),
}
_FIXED_IN_FP8: dict[str, tuple[Any, str]] = {
    "fp8_param": (False, "a recipe casts weights that are held in 16 bits"),
    "fp8_wgrad": (True, "a recipe covers all three GEMMs"),
    "fp8_recipe_attrs": (None, "they are attributes of TransformerEngine's recipes"),
    "first_last_layers_bf16": (False, _ONE_PRECISION),
    "keep_mtp_in_bf16": (False, _ONE_PRECISION),
}
_SCALINGS = {"delayed": "delayed", "tensorwise": "current", "blockwise": "block"}
_GRADIENTS = {"e4m3": "e4m3", "hybrid": "e5m2"}
_UNGATED = {F.silu: "silu", F.gelu: "gelu", activations.squared_relu: "relu2"}
_GATED = {
    F.silu: "swiglu",
    F.gelu: "geglu",
    activations.fast_gelu: "geglu_tanh",
    activations.squared_relu: "sreglu",
    activations.quick_gelu: "swiglu_oai",
    fused_bias_geglu.quick_gelu: "swiglu_oai",
}


def check(config: Any, tp_ranks: int) -> None:
    """Refuses what `activation_of` and `recipe_of` do not."""
    require_release("Megatron-Core", megatron.core.__version__, _RELEASE)
    for name, (wanted, reason) in (_FIXED | (_FIXED_IN_FP8 if config.fp8 else {})).items():
        if getattr(config, name) != wanted:
            refuse(name, getattr(config, name), repr(wanted), reason)
    if config.transformer_impl == "inference_optimized":
        refuse("transformer_impl", config.transformer_impl, "'transformer_engine' or 'local'", _OTHER_KERNELS)
    if config.moe_apply_probs_on_input and config.moe_router_topk != 1:
        refuse("moe_apply_probs_on_input", True, "False", "Megatron defines it only for a `moe_router_topk` of 1")
    offloaded = config.offload_modules if config.fine_grained_activation_offloading else ()
    if {"expert_fc1", "moe_act", "fused_group_mlp"}.intersection(offloaded):
        refuse("offload_modules", offloaded, "without 'expert_fc1', 'moe_act' and 'fused_group_mlp'", _NO_OFFLOAD)
    if config.cuda_graph_impl != "none":
        captured = [module.name for module in config.cuda_graph_modules]
        if not captured or "moe" in captured:
            wanted = "'none', unless `cuda_graph_modules` lists modules other than 'moe'"
            refuse("cuda_graph_impl", config.cuda_graph_impl, wanted, "the dispatcher's counts may be on the host")

    in_float32 = config.params_dtype == torch.float32 and not (config.bf16 or config.fp16 or config.enable_autocast)
    if in_float32 and (config.fp8 or not config.use_cpu_initialization):
        refuse("params_dtype", config.params_dtype, "bfloat16 or float16", "float32 runs only on the CPU, without FP8")
    step = 16 if config.fp8 else 8
    hidden = "hidden_size" if config.moe_latent_size is None else "moe_latent_size"
    require_multiple(hidden, getattr(config, hidden), step)
    require_multiple("moe_ffn_hidden_size", config.moe_ffn_hidden_size, step * tp_ranks)


def activation_of(config: Any) -> Activation:
    function, gated = config.activation_func, config.gated_linear_unit
    kinds = _GATED if gated else _UNGATED
    if function not in kinds:
        names = ", ".join(dict.fromkeys(each.__name__ for each in kinds))
        refuse("activation_func", function, f"one of {names}", f"`gated_linear_unit` is {gated}")
    kind = kinds[function]
    if config.use_te_activation_func and function is F.gelu:
        refuse("use_te_activation_func", True, "False", "it replaces gelu with an approximation")
    offset = 1.0 if kind == "swiglu_oai" else 0.0
    if gated and config.glu_linear_offset != offset:
        refuse("glu_linear_offset", config.glu_linear_offset, str(offset), f"`activation_func` is {function.__name__}")

    if (alpha := config.activation_func_tanh_clamp_scale) is not None:
        if kind != "swiglu":
            refuse("activation_func_tanh_clamp_scale", alpha, "None", "only a gated silu has a soft clamp")
        if (limit := config.activation_func_tanh_clamp_scale_linear) is None:
            refuse("activation_func_tanh_clamp_scale_linear", None, "set", "a soft clamp covers both gate and up")
        return Activation("situ", limit=limit, alpha=alpha)
    # Megatron clamps only gated activations.
    if not gated:
        return Activation(kind)
    limit = config.activation_func_clamp_value
    return Activation(kind, limit=math.inf if limit is None else limit)


def recipe_of(config: Any) -> Recipe | None:
    if not config.fp8:
        return None
    # The setting may be a member of an enumeration of strings.
    name = getattr(config.fp8_recipe, "value", config.fp8_recipe)
    if name not in _SCALINGS:
        refuse("fp8_recipe", name, "'delayed', 'tensorwise' or 'blockwise'", "there is no such `ew.Recipe`")
    if config.fp8 not in _GRADIENTS:
        refuse("fp8", config.fp8, "'e4m3', 'hybrid' or None", _ONLY_FP8)
    if name != "delayed":
        return Recipe(_SCALINGS[name], gradients=_GRADIENTS[config.fp8])
    history, margin, algorithm = config.fp8_amax_history_len, config.fp8_margin, config.fp8_amax_compute_algo
    try:
        return Recipe("delayed", gradients=_GRADIENTS[config.fp8], history=history, margin=margin, algorithm=algorithm)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f"`fp8_amax_history_len`, `fp8_margin` and `fp8_amax_compute_algo` make no `ew.Recipe`: {error}"
        ) from None
