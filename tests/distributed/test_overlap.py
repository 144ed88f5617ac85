"""Expert-parallel layers whose rows move beside their GEMMs, against those that take one step after another."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from expertway._runtime import _tensors
from support.low_bit import INT4
from support.own_weights import own_weights
from support.problems import BF16, F16
from support.ranks import on_ranks
from support.reference import assert_same_bits

pytestmark = pytest.mark.cuda
H, I, K, MOST = 1040, 272, 4, 3000
# In MB/s. Over the slow link, the GEMMs wait for their rows.
FAST, SLOW = 10**9, 5000


def paced(rank, experts, sizes, rate):
    """Ranks that share a GPU overlap only over a paced link."""
    with mock.patch.dict(os.environ, EXPERTWAY_LINK_MB_PER_S=str(rate)):
        return rank.group(experts, MOST, H, K, sizes=sizes, timeout=150)


def overlaps(layer, group):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        ew.experts(**layer, ep=group)
        group.check()
    return {"expertway_pull_rows", "expertway_push_rows"} <= {event.name for event in profile.events()}


def same_bits(rank, format, dtype, experts):
    groups = [paced(rank, experts, sizes, rate) for sizes, rate in [("worst", FAST), ("exact", FAST), ("worst", SLOW)]]
    in_steps = rank.group(experts, MOST, H, K, sizes="worst", mask_failed=True, timeout=150)
    weights = own_weights(rank, in_steps, format, dtype, H, I)
    for seed, tokens in enumerate(([MOST, MOST - 7, MOST], [MOST, 0, 5], [0, 0, 0])):
        layer = rank.own(rank.batches(tokens, experts, H, K, dtype, seed)) | weights
        want = ew.experts(**layer, ep=in_steps)
        assert want.isfinite().all()
        for group in groups:
            for budget in (0, 20):
                with mock.patch.object(_tensors, "sm_budget", budget):
                    assert_same_bits(ew.experts(**layer, ep=group), want)
                group.check()
    is_hopper = _tensors.multiplies_fp8(layer["x"], "training")
    assert overlaps(layer, groups[0]) == (is_hopper and len(in_steps.local_experts) > 0)
    assert not overlaps(layer, in_steps)


@pytest.mark.parametrize(
    ("format", "dtype", "experts"), [("plain", BF16, 22), ("plain", F16, 4), ("fp8", BF16, 9), (INT4, BF16, 9)], ids=str
)
def test_the_bits_are_those_of_one_step_after_another(format, dtype, experts):
    on_ranks(3, "cuda", same_bits, format, dtype, experts)


def one_is_killed(rank):
    group, graph = paced(rank, 9, "worst", FAST), torch.cuda.CUDAGraph()
    layer = rank.own(rank.batches([MOST] * 3, 9, H, K)) | own_weights(rank, group, "plain", BF16, H, I)
    ew.experts(**layer, ep=group)
    with torch.cuda.graph(graph):
        y = ew.experts(**layer, ep=group)
    for seed in (1, 2):
        for name, tensor in rank.own(rank.batches([MOST] * 3, 9, H, K, seed=seed)).items():
            layer[name].copy_(tensor)
        graph.replay()
        assert_same_bits(y, ew.experts(**layer, ep=group))
    dist.barrier()
    if rank.number == 2:
        rank.dies()
    graph.replay()
    with pytest.raises(ew.Error, match="the process of rank 2 has ended"):
        group.check()
    assert y.isnan().all()


def test_a_graph_replays_until_a_rank_is_killed():
    on_ranks(3, "cuda", one_is_killed, killed=[2])
