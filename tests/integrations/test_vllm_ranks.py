"""vLLM's own MoE layer on two ranks: its sharding, its dispatchers and EPLB."""

import contextlib
import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support import quantized, reference, vllm_stand_ins
from support import vllm_layers as layers
from support.engine_formats import BY_GROUP, FORMATS, ct_fp8, in_release
from support.engines import OLD
from support.vllm_layers import E
from support.vllm_stand_ins import is_new

pytestmark = [pytest.mark.cpu, pytest.mark.slow]

TP, EP = {"tensor_parallel_size": 2}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}
DP = {"data_parallel_size": 2}
DP_EP = DP | {"enable_expert_parallel": True}
UNEVEN = "tensor parallelism splits the groups of act-order"
ZEROS = "places this layer's zero points by tensor parallelism alone"
REFUSED = {("ct int4 act-order", "tp"): UNEVEN, ("gptq act-order", "tp"): UNEVEN, ("awq ragged", "ep"): ZEROS}


def shard(rank, format, kind, reason):
    with layers.engine(rank, format.backend, **{"tp": TP, "ep": EP}[kind]):
        if reason:
            return layers.assert_left_to_vllm(format, reason)
        layer, weights = layers.loaded(format)
        half = (E, format.hidden, format.inner // 2) if kind == "tp" else (E // 2, format.hidden, format.inner)
        assert layer.routed_experts.quant_method.weights(layer.routed_experts)[1].shape == half
        layers.check(layer, weights)
        layers.check(layer, layers.update(layer, format))


@pytest.mark.parametrize("kind", ["tp", "ep"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_is_sharded_and_updated(in_vllm, vllm_version, name, kind):
    in_vllm(2, shard, in_release(vllm_version, name), kind, REFUSED.get((name, kind)))


def refuse(rank, format, parallel, reason):
    with layers.engine(rank, format.backend, **parallel):
        layers.assert_left_to_vllm(format, reason)


@pytest.mark.parametrize(
    ("format", "parallel"),
    [
        (FORMATS["ct mxfp4"]._replace(inner=96), TP),
        (FORMATS["modelopt nvfp4"]._replace(inner=48), TP),
        (FORMATS["ct fp8 block"]._replace(settings=ct_fp8(BY_GROUP, "block", [64, 128]), inner=384), DP),
    ],
)
def test_split_groups_are_left_to_vllm(in_vllm, format, parallel):
    in_vllm(2, refuse, format, parallel, "splits groups of")


def split_blocks(rank):
    format = FORMATS["fp8"]._replace(inner=384)
    with layers.engine(rank, "auto", **TP):
        layers.check(*layers.loaded(format))
    with layers.engine(rank, "deep_gemm", **TP):
        layers.assert_left_to_vllm(format, "pads each rank's FP8 blocks")


def test_fp8_blocks_that_ranks_share_are_refined(in_vllm, vllm_version):
    if vllm_version == OLD:
        pytest.skip("this release does not load such a layer")
    in_vllm(2, split_blocks)


@contextlib.contextmanager
def deep_ep_on_the_cpu(rank):
    """vLLM's DeepEP dispatchers, which it imports only on a GPU, on Expertway's `deep_ep`."""
    from vllm.distributed import get_ep_group
    from vllm.model_executor.layers.fused_moe import all2all_utils

    from expertway import deep_ep

    sys.modules["deep_ep"], buffers = deep_ep, []
    ht, ll, v2 = (
        importlib.import_module(f"vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_{name}")
        for name in ("ht", "ll", "v2")
    )

    def get_handle(sizes):
        sizes.pop("num_experts", None)
        if "num_ep_ranks" in sizes:
            needed = deep_ep.Buffer.get_low_latency_rdma_size_hint(*list(sizes.values())[:4])
            kind, sizes = (
                deep_ep.Buffer,
                {"num_rdma_bytes": needed, "low_latency_mode": True},
            )
        else:
            kind, sizes = (deep_ep.ElasticBuffer, sizes) if sizes else (deep_ep.Buffer, {"num_nvl_bytes": 2**22})
        buffers.append(kind(get_ep_group().cpu_group, **sizes, explicitly_destroy=True))
        return buffers[-1]

    def global_ids(ids, received, first, experts):
        """It stands in for a Triton kernel."""
        is_used = (ids >= 0) & (torch.arange(len(ids)) < received[-1])[:, None]
        return torch.where(is_used, ids + first, -1)

    def poisoned(*arguments, **options):
        """Padding rows may hold anything."""
        rows, *_, ids, weights = received = receive(*arguments, **options)
        is_padding = (ids < 0).all(-1)
        rows[is_padding] = weights[is_padding] = torch.nan
        return received

    manager = SimpleNamespace(get_handle=get_handle, rank=rank.number, world_size=2, dp_world_size=2)
    classes = ht.DeepEPHTPrepareAndFinalize, ll.DeepEPLLPrepareAndFinalize, v2.DeepEPV2PrepareAndFinalize
    names, receive = {each.__name__: each for each in classes}, classes[2]._receiver
    with (
        mock.patch.multiple(all2all_utils, create=True, get_ep_all2all_manager=lambda *_: manager, **names),
        mock.patch.object(all2all_utils, "DEEPEP_QUANT_BLOCK_SHAPE", ll.DEEPEP_QUANT_BLOCK_SHAPE, create=True),
        mock.patch.object(v2, "_globalize_recv_topk_idx", global_ids),
        mock.patch.object(classes[2], "_receiver", poisoned),
    ):
        yield
    for buffer in buffers:
        buffer.destroy()


class Shared(torch.nn.Module):
    def forward(self, x):
        return x.flip(-1) / 4


def dispatch(rank, backend, dispatcher, eager, name):
    """Each rank has tokens of its own. DeepEP pads rows of 384 values."""
    format, parallel = FORMATS[name]._replace(hidden=384), DP_EP | {"all2all_backend": backend} if backend else DP
    with (
        layers.engine(rank, format.backend, **parallel) as config,
        deep_ep_on_the_cpu(rank) if "DeepEP" in dispatcher else contextlib.nullcontext(),
    ):
        # Either release then has DeepEP v2 give a row for each slot, and else rows for each token with padding.
        config.model_config.enforce_eager = config.kernel_config.deepep_v2_do_expand = eager
        if is_new():
            from vllm.model_executor.layers.fused_moe.config import RoutedScaleMode
        scaled = {"routed_scale_mode": RoutedScaleMode.OUTPUT} if is_new() else {"apply_routed_scale_to_output": True}
        layer, weights = layers.loaded(format, shared_experts=Shared(), routed_scaling_factor=2.5, **scaled)
        assert dispatcher in type(layer.routed_experts.quant_method.moe_kernel.prepare_finalize).__name__
        assert layer.moe_config.hidden_dim == {"NaiveDPEP": 384, "DeepEPLL": 2048}.get(dispatcher, 512)
        # In the second batch, no token chooses an expert of rank 1.
        for counts, skew in (([19, 7], 0), ([3, 1], 9)):
            x, logits = layers.tokens(384, counts[rank.number], seed=rank.number)
            logits[:, : E // 2] += skew
            is_idle = (
                skew
                and rank.number == 1
                and (dispatcher == "DeepEPHT" or (dispatcher == "DeepEPV2" and eager and not is_new()))
            )
            y = layers.run(layer, x, logits, int(not is_idle), num_tokens_across_dp=torch.tensor(counts))
            reference.assert_matches(y, 2.5 * layers.expected(x, logits, weights) + Shared()(x))


@pytest.mark.parametrize("name", ["bf16", "fp8", "ct int4"])
@pytest.mark.parametrize(
    ("backend", "dispatcher", "eager"),
    [
        (None, "NaiveDPEP", True),
        ("allgather_reducescatter", "NaiveDPEP", True),
        ("deepep_high_throughput", "DeepEPHT", True),
        ("deepep_low_latency", "DeepEPLL", True),
        ("deepep_v2", "DeepEPV2", True),
        ("deepep_v2", "DeepEPV2", False),
    ],
)
def test_a_dispatcher_with_a_shared_expert(in_vllm, backend, dispatcher, eager, name):
    in_vllm(2, dispatch, backend, dispatcher, eager, name)


def weight_inputs(rank):
    with layers.engine(rank, **DP):
        layer, weights = layers.loaded(FORMATS["bf16"], top_k=1, apply_router_weight_on_input=True)
        x, logits = layers.tokens(256, seed=rank.number)
        factors, ids = logits.softmax(-1).topk(1)
        want = reference.experts(x * factors.to(x.dtype), ids, torch.ones_like(factors), *weights)
        reference.assert_matches(layers.run(layer, x, logits, num_tokens_across_dp=torch.tensor([19, 19])), want)


def test_a_weight_that_a_dispatcher_puts_on_the_inputs_is_applied_once(in_vllm):
    in_vllm(2, weight_inputs)


def dispatch_in_fp8(rank, name, casts):
    """As on Hopper, whose GEMM would cast the rows anyway."""
    format = FORMATS[name]._replace(hidden=384)
    with (
        layers.engine(rank, format.backend, **DP_EP, all2all_backend="deepep_low_latency"),
        deep_ep_on_the_cpu(rank),
        mock.patch("expertway.quantization._quantized.multiplies_fp8", return_value=True),
    ):
        layer, weights = layers.loaded(format)
        x, logits = layers.tokens(384, 19 + rank.number, seed=rank.number)
        y = layers.run(layer, x, logits, num_tokens_across_dp=torch.tensor([19, 20]))
        (((rows, *_), options),) = vllm_stand_ins.calls
        assert (rows.dtype == torch.float8_e4m3fn) == (options["scales"] is not None) == casts
        if casts:
            x = quantized.decode(*quantized.cast_rows(x), (1, 128))
        reference.assert_matches(y, layers.expected(x, logits, weights))


@pytest.mark.parametrize(("name", "casts"), [("fp8", True), ("fp8 mxfp4", True), ("ct int4", False), ("bf16", False)])
def test_low_latency_rows_travel_in_fp8_if_the_gemm_would_cast_them(in_vllm, name, casts):
    in_vllm(2, dispatch_in_fp8, name, casts)


def other_dispatcher(rank, backend):
    with layers.engine(rank, "triton", **DP_EP, all2all_backend=backend):
        layers.assert_left_to_vllm(FORMATS["fp8"]._replace(hidden=384), f"the all2all back end is {backend}")


def test_another_dispatcher_is_left_to_vllm(in_vllm):
    in_vllm(2, other_dispatcher, "flashinfer_nvlink_two_sided")


def check_experts(layer, x, factors, ids, want):
    """Calls the experts without the router, and sums the ranks' parts."""
    vllm_stand_ins.calls.clear()
    y = layer.routed_experts.forward_modular(x, factors, ids.int())
    dist.all_reduce(y)
    assert len(vllm_stand_ins.calls) == 1
    reference.assert_matches(y, want)


def skip_padding(rank):
    with layers.engine(rank, **EP):
        layer, weights = layers.loaded(FORMATS["bf16"])
        x, logits = layers.tokens(256)
        factors, ids = logits.softmax(-1).topk(2)
        x[13:], ids[13:] = torch.nan, -1
        check_experts(layer, x, factors, ids, reference.experts(x, ids, factors, *weights))


def test_padding_rows_meet_no_expert(in_vllm):
    in_vllm(2, skip_padding)


def rebalance(rank, format):
    """vLLM's own rearrangement, with two redundant experts. Only the router's part, a Triton kernel, is left out."""
    from vllm.distributed.eplb.eplb_communicator import TorchDistGlooStagedEplbCommunicator
    from vllm.distributed.eplb.rebalance_execute import rearrange_expert_weights_inplace

    group = dist.group.WORLD
    with layers.engine(rank, format.backend, **EP) as config:
        config.parallel_config.enable_eplb = True
        layer, weights = layers.loaded(format, enable_eplb=True, num_redundant_experts=2)
        rows = layer.get_expert_weights()
        old, new = torch.tensor([[0, 1, 2, 3, 0, 1]]), torch.tensor([[3, 3, 0, 2, 1, 2]])
        buffers, courier = [torch.empty_like(each) for each in rows], TorchDistGlooStagedEplbCommunicator(group)
        with mock.patch("torch.cuda.current_stream"), mock.patch("torch.accelerator.current_stream"):
            rearrange_expert_weights_inplace(old, new, [rows], buffers, group, courier)
        x, _ = layers.tokens(format.hidden)
        factors, slots = torch.rand(len(x), 6, generator=torch.Generator().manual_seed(0)).topk(2)
        check_experts(layer, x, factors, slots, reference.experts(x, new[0][slots], factors, *weights))


@pytest.mark.parametrize("name", ["bf16", "fp8", "fp8 tensor", "gptq act-order", "ct nvfp4"])
def test_eplb_moves_experts_between_ranks(in_vllm, vllm_version, name):
    in_vllm(2, rebalance, in_release(vllm_version, name))
