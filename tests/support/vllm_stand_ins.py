"""A vLLM plugin that lets its CUDA wheel run on a CPU: PyTorch stands in for the compiled operators that it needs."""

import functools
import os

import torch

from support import engines, vllm_runner_stand_ins

# The arguments of each call that Expertway has had in this process.
calls = []


def is_new():
    import vllm

    return vllm.__version__ == engines.NEW


def platform():
    return "vllm.platforms.cpu.CpuPlatform"


def _slots(starts, positions, table, out, size):
    for request in range(len(starts) - 1):
        own = slice(int(starts[request]), int(starts[request + 1]))
        out[own] = table[request, positions[own] // size] * size + positions[own] % size


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    used, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[used] // size, :, slots[used] % size] = new[used]


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, block_table, **options):
    """Causal attention, with a window and sinks if the model has them."""
    size, window, sinks = key_cache.shape[2], options["sliding_window"], options["s_aux"]
    for request, length in enumerate(seq_lens.tolist()):
        own, past = slice(int(query_start_loc[request]), int(query_start_loc[request + 1])), torch.arange(length)
        q = query[own].float()
        k, v = (cache[block_table[request, past // size], :, past % size].float() for cache in (key_cache, value_cache))
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
        age = past[length - len(q) :, None] - past
        hidden = (age < 0) | (age >= (window if window > 0 else length))
        scores = (scale * torch.einsum("qhd,khd->hqk", q, k)).masked_fill(hidden, -torch.inf)
        if sinks is not None:
            scores = torch.cat((scores, sinks.float()[:, None, None].expand(-1, len(q), 1)), dim=-1)
        output[own] = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], v)


def _route(weights, ids, _, logits, renormalize=False, bias=None):
    assert bias is None
    scores, best = logits.float().softmax(-1).topk(ids.shape[1])
    ids.copy_(best)
    weights.copy_(scores / scores.sum(-1, keepdim=True) if renormalize else scores)


def _gather_uneven(communicator, tensors, dim, sizes):
    parts = [None] * communicator.world_size
    torch.distributed.all_gather_object(parts, tensors, group=communicator.cpu_group)
    return [torch.cat(each, dim) for each in zip(*parts, strict=True)]


def _scatter_uneven(communicator, tensor, dim, sizes):
    return communicator.all_reduce(tensor.clone()).split(sizes, dim)[communicator.rank_in_group]


def _count_calls():
    """A server's processes also add a byte for each call to the file that CALLS_FILE names."""
    from expertway import functional

    def counted(operation, *arguments, **options):
        if path := os.environ.get("CALLS_FILE"):
            with open(path, "a") as file:
                file.write(".")
        else:
            calls.append((arguments, options))
        return operation(*arguments, **options)

    for name in ("experts", "grouped_experts"):
        setattr(functional, name, functools.partial(counted, getattr(functional, name)))


def install():
    import vllm._custom_ops as ops
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
    from vllm.model_executor.models import registry
    from vllm.v1.worker.workspace import init_workspace_manager

    torch.ops._C.init_cpu_memory_env = lambda *_: None
    # vLLM looks this up, but uses its own PyTorch code for it.
    torch.ops._C.silu_and_mul = None
    torch.ops._C.compute_slot_mapping_kernel_impl = _slots
    ops.topk_softmax = _route
    if is_new():
        import vllm._cpu_ops as ops
        from vllm.platforms.cpu import CpuPlatform

        vars(ops).update({name: op for name, op in vars(vllm_runner_stand_ins).items() if name.endswith("_cpu")})
        # The other runner calls Triton.
        CpuPlatform.uses_standalone_cpu_model_runner = staticmethod(lambda: True)
    ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    ops.cpu_attn_reshape_and_cache, ops.cpu_attention_with_kv_cache = _store, _attend
    utils.dispatch_cpu_unquantized_gemm = lambda layer, *_, **__: setattr(
        layer, "cpu_linear", torch.nn.functional.linear
    )
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather_uneven, _scatter_uneven
    # vLLM's methods then choose whichever kernel `moe_backend` names, and its layout, as they would on a GPU.
    FusedMoEExperts.is_supported_config = staticmethod(lambda *_: (True, None))
    # A process of its own for each model's class would take longer than the tests.
    registry._run_in_subprocess = lambda function: function()
    # The CPU's worker leaves this out.
    init_workspace_manager(torch.device("cpu"))
    _count_calls()
