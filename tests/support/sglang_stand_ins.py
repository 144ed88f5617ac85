"""SGLang plugins that let its CUDA wheel run on a CPU, and take an H100's branches around an MoE layer."""

import functools
import os
import sys
from types import SimpleNamespace
from unittest import mock

# The name and options of each call that Expertway has had in this process.
calls = []


def platform():
    return f"{__name__}:Platform"


def __getattr__(name):
    if name != "Platform":
        raise AttributeError(name)
    from sglang.srt.platforms.cpu import CpuSRTPlatform
    from sglang.srt.platforms.device_mixin import PlatformEnum

    # What SGLang knows to be a CPU has loaders and kernels of its own.
    return type(name, (CpuSRTPlatform,), {"_enum": PlatformEnum.UNSPECIFIED})


def _count_calls(name):
    """A server's processes also add a byte for each call to the file that CALLS_FILE names."""
    from expertway import functional

    def counted(*arguments, **options):
        if name != "warm_up" and (path := os.environ.get("CALLS_FILE")):
            with open(path, "a") as file:
                file.write(".")
        calls.append((name, options))
        return function(*arguments, **options)

    function = getattr(functional, name)
    setattr(functional, name, functools.wraps(function)(counted))


def _on_cuda(module, is_cuda, function):
    @functools.wraps(function)
    def wrapped(*arguments, **options):
        with mock.patch.object(module, "_is_cuda", is_cuda):
            return function(*arguments, **options)

    return wrapped


def _without_sinks(function):
    def attend(*arguments, sinks=None, **options):
        assert sinks is None or (sinks < -100).all()
        return function(*arguments, **options)

    return attend


@functools.cache
def as_on_a_gpu():
    import torch
    import torch.distributed as dist
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.distributed.device_communicators import pynccl
    from sglang.srt.layers import deep_gemm_wrapper, quantization
    from sglang.srt.layers.attention import attention_registry, torch_native_backend
    from sglang.srt.layers.moe.ep_moe import layer as ep_layer
    from sglang.srt.layers.moe.token_dispatcher import deepep, standard
    from sglang.srt.layers.quantization import marlin_utils, moe_wna16, mxfp4
    from sglang.srt.layers.rotary_embedding import base as rotary
    from sglang.srt.layers.rotary_embedding import get_rope
    from sglang.srt.models import deepseek_v2

    from expertway.sglang import _refusals

    _refusals.is_cuda = lambda: True
    # DeepEP's dispatcher needs DeepGEMM to be there, but does not call it.
    _refusals.deep_gemm_wrapper = ep_layer.deep_gemm_wrapper = deepep.deep_gemm_wrapper = SimpleNamespace(
        **vars(deep_gemm_wrapper) | {"ENABLE_JIT_DEEPGEMM": True}
    )
    torch.cuda.get_device_properties = lambda device=None: SimpleNamespace(multi_processor_count=2)
    quantization.QUANTIZATION_METHODS["mxfp4"] = mxfp4.Mxfp4Config
    for module in (torch.cuda, marlin_utils, moe_wna16):
        module.get_device_capability = lambda device=None: (9, 0)
    marlin_utils._is_cuda = True
    standard.get_device = lambda: "cpu"
    # Otherwise it imports vLLM's kernel.
    rotary._is_cpu = True
    deepseek_v2.get_rope_wrapper = lambda *arguments, device, **options: get_rope(*arguments, **options)
    pynccl.NCCLLibrary = mock.Mock(side_effect=OSError("there is no GPU"))
    group = parallel_state.GroupCoordinator
    group.reduce_scatter_tensor = lambda self, out, x: dist.reduce_scatter_tensor(out, x, group=self.device_group)
    group.all_gather_into_tensor = lambda self, out, x: dist.all_gather_into_tensor(out, x, group=self.device_group)
    bootstrap._bind_threads_if_cpu = lambda device: None
    # gpt-oss insists on an attention back end that has sinks. The tests' models give those no weight.
    native = torch_native_backend.TorchNativeAttnBackend
    attention_registry.ATTENTION_BACKENDS["intel_amx"] = native
    native.get_cuda_graph_seq_len_fill_value = lambda self: 1
    for name in ("forward_extend", "forward_decode"):
        setattr(native, name, _without_sinks(getattr(native, name)))
    # That attention reads keys only from the cache, where DeepSeek's are latent.
    deepseek_v2.DeepseekV2AttentionMLA.dispatch_attn_forward_method = lambda *_: deepseek_v2.AttnForwardMethod.MLA
    # On CUDA, DeepSeek's block leaves the routed scale to the runner. Its router and shared experts would call kernels.
    block = deepseek_v2.DeepseekV2MoE
    block.forward_normal = _on_cuda(deepseek_v2, True, block.forward_normal)
    for part in (deepseek_v2.MoEGate, deepseek_v2.DeepseekV2MLP):
        part.forward = _on_cuda(deepseek_v2, False, part.forward)


def install():
    from sglang.srt.plugins.hook_registry import HookRegistry

    from expertway import deep_ep

    sys.modules["deep_ep"] = deep_ep
    for name in ("experts", "grouped_experts", "warm_up"):
        _count_calls(name)
    HookRegistry.register("sglang.srt.layers.moe.utils.initialize_moe_config", lambda result: as_on_a_gpu())
