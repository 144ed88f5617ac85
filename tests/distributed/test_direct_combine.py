"""Expert-parallel layers whose down GEMM writes straight into the windows, against those that push partial sums."""

import pytest
import torch

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from support import reference
from support.exchange_faults import replay_without_the_last_rank
from support.low_bit import ACT_ORDER, INT4
from support.own_weights import own_weights
from support.problems import BF16, F16, Data
from support.ranks import Rank, on_ranks
from support.reference import assert_matches, assert_same_bits

pytestmark = pytest.mark.cuda
E, H, I, K, MOST = 9, 400, 144, 3, 700


def peak_bytes(layer, group):
    torch.cuda.reset_peak_memory_stats()
    ew.experts(**layer, ep=group)
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()


def check_bits(rank, format, dtype, top_k):
    """Returns the last layer, the group that pushes its partial sums, and the one that writes them."""
    for most in (20, MOST):
        direct, exact = (rank.group(E, most, H, top_k, sizes=sizes, timeout=150) for sizes in ("worst", "exact"))
        masking = rank.group(E, most, H, top_k, sizes="worst", mask_failed=True, timeout=150)
        in_rounds = rank.group(E, most // 3, H, top_k, sizes="exact", timeout=150)
        weights = own_weights(rank, direct, format, dtype, H, I)
        for tokens in ([most, 0, most - 7], [0, 1, 0], [0, 0, 0]):
            layer = rank.own(rank.batches(tokens, E, H, top_k, dtype)) | weights
            want = ew.experts(**layer, ep=masking)
            assert want.isfinite().all()
            for group in (direct, exact, in_rounds):
                assert_same_bits(ew.experts(**layer, ep=group), want)
                group.check()
    return layer, masking, direct


def formats(rank, format, dtype, top_k):
    layer, *groups = check_bits(rank, format, dtype, top_k)
    if not multiplies_fp8(layer["x"], "training"):
        return  # only Hopper is direct
    pushing, writing = (peak_bytes(layer, group) for group in groups)
    assert pushing - writing > 0.9 * rank.count * MOST * top_k * H * dtype.itemsize, "the results take no scratch"


@pytest.mark.parametrize(
    ("format", "dtype", "top_k"),
    [("plain", BF16, 3), ("plain", F16, 1), ("fp8", BF16, 3), ("fp8", F16, 2), (INT4, BF16, 2), (ACT_ORDER, F16, 3)],
    ids=str,
)
def test_the_bits_are_those_of_pushed_partial_sums(format, dtype, top_k):
    on_ranks(3, "cuda", formats, format, dtype, top_k)


@pytest.mark.memcheck
def test_one_rank_in_this_process(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        for format in ("plain", "fp8"):
            check_bits(Rank(0, 1, "cuda"), format, BF16, 1)
    finally:
        torch.distributed.destroy_process_group()


def mixed(rank):
    group, batches = rank.group(E, 300, H, K, timeout=150), rank.batches([300, 41, 170], E, H, K)
    whole = {name: value for name, value in Data("cpu").layer(0, H, I, E).items() if name in ("gate_up", "down")}
    own, weights = rank.own(batches), {name: w[list(group.local_experts)].cuda() for name, w in whole.items()}
    want = ew.experts(**own, **weights, ep=group)
    assert_matches(want, reference.experts(**batches[rank.number], **whole))
    for by_steps in ({0}, {1, 2}):
        if rank.number in by_steps:
            received = group.dispatch(**own)
            got = group.combine(ew.experts(received.x, received.ids, received.topk_weights, **weights), received.route)
        else:
            got = ew.experts(**own, **weights, ep=group)
        assert_same_bits(got, want)
    group.check()


def test_some_ranks_take_the_steps_one_by_one():
    on_ranks(3, "cuda", mixed)


def one_is_killed(rank):
    group, own = rank.group(E, 40, H, K, timeout=150), rank.own(rank.batches([40] * 3, E, H, K))
    layer, graph = own | own_weights(rank, group, "plain", BF16, H, I), torch.cuda.CUDAGraph()
    want = ew.experts(**layer, ep=group)
    with torch.cuda.graph(graph):
        y = ew.experts(**layer, ep=group)
    graph.replay()
    assert_same_bits(y, want)
    replay_without_the_last_rank(rank, group, graph, y)


def test_a_replay_without_a_rank_gives_nan():
    on_ranks(3, "cuda", one_is_killed, killed=[2])
