"""The settings under which a layer stays with SGLang, and the activations that need not."""

import math
from typing import Any

import torch
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe import utils
from sglang.srt.runtime_context import get_exec, get_lora, get_model, get_parallel, get_spec
from sglang.srt.utils import is_cuda, is_sail

from .._engines._refusal import Refusal, building_modules, require
from .._runtime._activation import Activation
from .._runtime._tensors import MAX_EXPERTS, MAX_TOP_K

# The others save, copy or map parameters in the layout of SGLang's own kernels.
_LOADERS = (
    *("auto", "pt", "safetensors", "fastsafetensors", "instanttensor"),
    *("npcache", "mistral", "runai_streamer", "dummy"),
)
_CLASSES = ("FusedMoE", "DeepEPMoE")
_MODELS = "sglang.srt.models"
# The starts of names in `sglang.srt.models`. These models read the experts' weights themselves, keep the loaded tensors
# for EPLB, feed a particular kernel, or set two clamps of which each kernel applies another.
_ENTANGLED_MODELS = (
    *("bailing_moe", "beam", "dots3", "ergo", "ernie55", "gigachat35", "glm5_next", "inkling", "kimi_k3"),
    *("longcat_flash", "minimax_m3", "muse_spark", "nemotron_shortcut", "sarvam_moe"),
)
# Under DeepEP, whether the runner must apply the routed scale that a model's block gives the layer. The others apply it
# themselves.
_LEAVES_SCALE = dict.fromkeys(("deepseek_v2", "glm4_moe", "glm4_moe_lite", "minicpm5"), False)
_LEAVES_SCALE |= dict.fromkeys(("hunyuan_v4_flash", "kimi_linear", "llada2", "nemotron_h"), True)
# By SGLang's name and whether there is a gate.
_PLAIN_ACTIVATIONS = {
    ("silu", True): "swiglu",
    ("gelu", True): "geglu",
    ("gelu_tanh", True): "geglu_tanh",
    ("silu", False): "silu",
    ("gelu", False): "gelu",
    ("relu2", False): "relu2",
}


def load_format() -> str:
    return (utils.is_draft_moe_model() and get_spec().speculative_draft_load_format) or get_model().load_format


def check_settings() -> None:
    settings, model, parallel = get_exec(), get_model(), get_parallel()
    moe, offload, lora = settings.moe, settings.offload, get_lora()
    # On other devices, SGLang's models apply the routed scale that on CUDA they leave to the runner.
    require(is_cuda() and not is_sail(), "the device is not one of NVIDIA's GPUs")
    require(not lora.enable_lora and not lora.lora_paths, "LoRA is enabled, and Expertway does not apply adapters")
    require(not moe.enable_paged_experts and moe.kt_weight_path is None, "some experts are kept off the GPU")
    require(offload.cpu_offload_gb <= 0 and offload.offload_group_size <= 0, "weights are offloaded")
    require(parallel.dwdp_size <= 1, "DWDP is enabled, which fetches the weights of other ranks")
    require(moe.elastic_ep_backend is None, "elastic expert parallelism is enabled")
    require(not settings.kernel.enable_nvidia_megakernel, "the megakernel is enabled, which reads the experts' weights")
    require(model.weight_cache_mode == "off", "the weight cache is enabled")
    loader = load_format()
    require(loader in _LOADERS, f"the load format is {loader}, and Expertway needs one of {', '.join(_LOADERS)}")
    require(not utils.is_sbo_enabled(), "single-batch overlap is enabled, which needs signals from SGLang's kernels")
    require(not utils.should_use_flashinfer_cutlass_moe_fp4_allgather(), "tokens are gathered for FlashInfer's kernel")
    exchange = utils.get_moe_a2a_backend().value
    require(
        exchange in ("none", "deepep"),
        f"`--moe-a2a-backend` is {exchange}, and Expertway needs it to be none or deepep",
    )
    if exchange == "deepep":
        require(deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM, "SGLang's DeepEP dispatcher needs DeepGEMM to be enabled")
        rows = moe.deepep_dispatcher_output_dtype
        require(
            rows in ("auto", "bf16"),
            f"`--deepep-dispatcher-output-dtype` is {rows}, and Expertway needs it to be auto or bf16",
        )


def check_model(layer: Any, arguments: dict[str, Any]) -> None:
    """A draft model or a wrapper hides the model from the configuration, so this looks at who is building the layer."""
    kind = type(layer)
    require(
        kind.__module__.startswith("sglang.srt.layers.moe.") and kind.__name__ in _CLASSES,
        f"the model has a class of its own for its experts, {kind.__name__}",
    )
    require(arguments["quant_method"] is None, "the model has a method of its own for its experts")
    for model in building_modules(_MODELS):
        require(
            not model.startswith(_ENTANGLED_MODELS),
            f"the model's code in sglang.srt.models.{model} may rely on SGLang's own kernels",
        )


def output_scale(config: Any) -> float:
    """The part of the routed scale that the runner must apply, for the layer that is being built."""
    scale = 1.0 if config.routed_scaling_factor is None else float(config.routed_scaling_factor)
    if scale == 1 or not utils.get_moe_a2a_backend().is_deepep():
        return scale
    model = next(iter(building_modules(_MODELS)), "")
    require(model in _LEAVES_SCALE, f"with DeepEP, it is not known whether the model applies its routed scale, {scale}")
    return scale if _LEAVES_SCALE[model] else 1.0


def check_layer(layer: Any) -> None:
    config, is_deep_ep = layer.moe_runner_config, utils.get_moe_a2a_backend().is_deepep()
    require(not config.no_combine and not config.no_combine_rows, "the model needs each slot's result before the sum")
    dtypes = (torch.bfloat16,) if is_deep_ep else (torch.bfloat16, torch.float16)
    require(
        config.params_dtype in dtypes,
        f"the model's type is {config.params_dtype}, but must be {' or '.join(map(str, dtypes))}",
    )
    require(
        not config.apply_router_weight_on_input or (config.top_k == 1 and not layer.with_bias and not is_deep_ep),
        "the routing weights apply to the input, which Expertway does only with a top_k of 1, no bias and no DeepEP",
    )
    hidden, inner, experts = config.hidden_size, config.intermediate_size_per_partition, config.num_local_experts
    require(hidden % 8 == inner % 8 == 0, f"H is {hidden} and I is {inner} on a rank, but both must be multiples of 8")
    require(1 <= experts <= MAX_EXPERTS, f"a rank has {experts} experts, but must have 1 to {MAX_EXPERTS}")
    require(1 <= (config.top_k or 0) <= MAX_TOP_K, f"top_k is {config.top_k}, but must be 1 to {MAX_TOP_K}")


def activation_of(config: Any) -> tuple[Activation, bool]:
    """What SGLang's Triton runner computes, and whether gate and up are interleaved.

    A setting that this runner would ignore is refused, since others apply it.
    """
    key = config.activation, config.is_gated
    names = "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"
    given = {name: value for name in names if (value := getattr(config, name)) is not None}
    alpha, beta, limit, swiglu_limit = map(given.get, names)
    described = f"the activation is {config.activation}{'' if config.is_gated else ' with no gate'}"
    described += "".join(f", {name}={value}" for name, value in given.items())
    try:
        if key in _PLAIN_ACTIVATIONS and not given:
            return Activation(_PLAIN_ACTIVATIONS[key]), False
        if key == ("silu", True):
            if list(given) == ["swiglu_limit"]:
                return Activation("swiglu", limit=swiglu_limit), False
            if list(given) == ["gemm1_clamp_limit"]:
                return Activation("swiglu_post_clamp", limit=limit), False
            if alpha is not None and limit is not None and beta in (None, 1) and swiglu_limit is None:
                return Activation("swiglu_oai", limit=limit, alpha=alpha), config.gate_up_interleaved
        if key == ("situ", True) and beta is None and swiglu_limit is None:
            return Activation(
                "situ", limit=math.inf if limit is None else limit, alpha=4 if alpha is None else alpha
            ), False
    except ValueError as error:
        raise Refusal(f"{described}: {error}") from None
    raise Refusal(f"{described}, for which Expertway has no formula")
