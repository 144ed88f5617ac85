"""Builds one of vLLM's MoE layers and loads it through vLLM's loader. Only `in_vllm` can run any of this."""

import contextlib
import functools
import os
from types import SimpleNamespace
from unittest import mock

import torch

from support import engine_formats, engines, reference, vllm_stand_ins
from support.problems import BF16
from support.vllm_stand_ins import is_new

E, TOP_K, PREFIX = engine_formats.E, 2, "model.layers.0.mlp.experts"

logged = functools.partial(engines.logged, "vllm.expertway")


@contextlib.contextmanager
def engine(rank, backend="triton", **parallel):
    """Enters a configuration and its process groups, on what passes for an H100."""
    from vllm.config import KernelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability

    config = VllmConfig(
        parallel_config=ParallelConfig(distributed_executor_backend="external_launcher", **parallel),
        kernel_config=KernelConfig(moe_backend=backend),
    )
    config.scheduler_config.max_num_batched_tokens = 64
    model = {"dtype": BF16, "quantization": None, "quantization_config": None, "enforce_eager": False, "is_moe": True}
    config.model_config = SimpleNamespace(**model, hf_config=SimpleNamespace(), hf_text_config=SimpleNamespace())
    hopper = mock.patch.object(type(current_platform), "get_device_capability", return_value=DeviceCapability(9, 0))
    with set_current_vllm_config(config), hopper, torch.no_grad():
        init_distributed_environment(rank.count, rank.number, local_rank=rank.number, backend="gloo")
        ensure_model_parallel_initialized(config.parallel_config.tensor_parallel_size, 1)
        yield config


def _quant_config(settings):
    from vllm.model_executor.layers.quantization import get_quantization_config

    if settings is None:
        return None
    names = {"NVFP4": "modelopt_fp4", "MXFP8": "modelopt_mxfp8", "gptq": "auto_gptq", "awq": "auto_awq"}
    name = names.get(settings.get("quant_algo"), settings["quant_method"])
    return get_quantization_config(names.get(name, name)).from_config(dict(settings))


def _route(hidden_states, gating_output, topk, renormalize):
    weights, ids = gating_output.softmax(-1).topk(topk)
    return weights, ids.int()


def build(format, **options):
    """vLLM's whole layer, with no weights loaded."""
    from vllm.config import get_current_vllm_config
    from vllm.model_executor.layers import fused_moe
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    get_current_vllm_config().compilation_config.static_forward_context.clear()
    options = {"num_experts": E, "top_k": TOP_K, "params_dtype": BF16, "prefix": PREFIX} | options
    options |= {"hidden_size": format.hidden, "intermediate_size": format.inner, "custom_routing_function": _route}
    factory = fused_moe.FusedMoEFactory if is_new() else fused_moe.FusedMoE
    if is_new() and options.get("activation", "").endswith("no_mul"):
        options["ckpt_names"] = "gate_proj", "down_proj", None
    if is_new() and "n_shared_experts" in options:
        options["fuse_shared_experts"] = True
    # vLLM 0.26 has ungated activations only for GPUs.
    with mock.patch.object(fused_moe.config, "current_platform"):
        layer = factory(quant_config=_quant_config(format.settings), **options)
    record_metadata_for_reloading(layer)
    return layer


def checkpoint(format, seed=0, gated=True):
    """The experts' tensors by name, and the values of `gate_up` and `down`."""
    tensors, weights = engine_formats.checkpoint(format, seed, gated)
    # The new release's models leave these out before a layer sees them.
    return {name: each for name, each in tensors.items() if not (is_new() and name.endswith(".g_idx"))}, weights


def finish(layer):
    """What vLLM's loaders do after the last tensor."""
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)
    layer.eval()


def loaded(format, gated=True, **options):
    """The layer, and the values of its weights."""
    layer, (tensors, weights) = build(format, **options), checkpoint(format, gated=gated)
    list(layer.load_weights(tensors.items()))
    finish(layer)
    return layer, weights


def update(layer, format, without=None):
    """Loads other weights as `reload_weights` does, and gives their values."""
    from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

    tensors, weights = checkpoint(format, seed=1)
    tensors.pop(without, None)
    initialize_layerwise_reload(layer)
    list(layer.load_weights(tensors.items()))
    finalize_layerwise_reload(layer, None)
    return weights


def tokens(hidden, count=19, seed=0, gain=1):
    generator = torch.Generator().manual_seed(seed)
    return (gain * torch.randn(count, hidden, generator=generator)).to(BF16), torch.randn(count, E, generator=generator)


def run(layer, x, logits, calls=1, **context):
    """The layer's result, for which Expertway must be called so many times."""
    from vllm.config import get_current_vllm_config
    from vllm.forward_context import set_forward_context

    vllm_stand_ins.calls.clear()
    with set_forward_context(None, get_current_vllm_config(), len(x), **context):
        y = layer(x.clone(), logits)
    assert len(vllm_stand_ins.calls) == calls
    return y


def expected(x, logits, weights, top_k=TOP_K, **options):
    topk_weights, ids = _route(x, logits, top_k, False)
    return reference.experts(x, ids, topk_weights, *weights, **options)


def check(layer, weights, gain=1, **options):
    x, logits = tokens(weights[0].shape[2], gain=gain)
    reference.assert_matches(run(layer, x, logits), expected(x, logits, weights, **options))


def assert_left_to_vllm(format, reason, **options):
    """The layer must be just what vLLM builds with no plugin, and the log must say why."""
    from vllm.model_executor.custom_op import op_registry_oot

    def state(layer):
        experts, sizes = layer.routed_experts, ("hidden_dim", "intermediate_size_per_partition")
        shapes = {name: (each.shape, each.dtype) for name, each in experts.named_parameters()}
        return type(experts.quant_method), shapes, [getattr(layer.moe_config, name) for name in sizes]

    with logged() as lines:
        layer = build(format, **options).eval()
    with mock.patch.dict(op_registry_oot, clear=True):
        assert state(layer) == state(build(format, **options))
    if os.environ["RANK"] == "0":
        (line,) = lines
        assert line.startswith(f"Expertway leaves {PREFIX} to vLLM: ") and reason in line, line
