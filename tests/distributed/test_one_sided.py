"""What is particular to `transport="nvshmem"`. On the CPU, its protocol runs over the simulated network."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support.deep_ep_reference import capture
from support.exchange_faults import there_and_back
from support.internode_faults import (
    CULPRIT,
    EXPERTS,
    HIDDEN,
    TOKENS,
    TOP_K,
    caps_that_differ,
    exact_beside_fixed,
    healthy,
    killed_under_deep_ep,
    one_goes_missing,
    one_refuses_or_disagrees,
)
from support.problems import BF16
from support.ranks import PAIRS, SINGLES, UNEQUAL, check_echo, label, on_ranks, one_sided, topologies

on_each_device = pytest.mark.parametrize(
    "device",
    [pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.nvshmem])],
)
EAGER = [("exact", "dispatch"), ("worst", "combine")]


def only_real_rows(rank):
    """Every fourth token has an expert on the other node, and the batch is half of `max_tokens`."""
    tokens, hidden = 64, 2048
    x = torch.ones(tokens, hidden, dtype=BF16, device=rank.device)
    ids = torch.tensor([[rank.number, 1 - rank.number if token % 4 == 0 else -1] for token in range(tokens)])
    with rank.group(2, 2 * tokens, hidden, 2, sizes="worst") as group:
        sent = [group.statistics().network_bytes]
        received = group.dispatch(x, ids.to(rank.device), by_expert=True)
        sent.append(group.statistics().network_bytes)
        y = group.combine(received.x, received.route, terms="slots")
        check_echo(y, group, {"x": x, "ids": ids}, 2, by_expert=True)
        sent.append(group.statistics().network_bytes)
    real = tokens // 4 * 2 * hidden
    assert real <= sent[1] - sent[0] <= 1.03 * real and real <= sent[2] - sent[1] <= 1.03 * real, sent


@on_each_device
def test_padding_is_not_sent(device):
    on_ranks([0, 1], device, one_sided, only_real_rows)


@on_each_device
@topologies(PAIRS, pytest.param(UNEQUAL, marks=pytest.mark.slow), pytest.param(SINGLES, marks=pytest.mark.slow))
def test_a_killed_rank_is_named_and_the_survivors_go_on(device, ranks):
    calls = EAGER + [("graph", "dispatch"), ("graph", "combine")] * (device == "cuda")
    on_ranks(ranks, device, one_sided, one_goes_missing, "killed", calls, killed=[CULPRIT])


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("how", ["late", "frozen"])
def test_a_late_or_frozen_rank_is_named(device, how):
    on_ranks(UNEQUAL, device, one_sided, one_goes_missing, how, EAGER)


@pytest.mark.slow
@on_each_device
def test_deep_ep_names_a_killed_rank(device):
    on_ranks(PAIRS, device, one_sided, killed_under_deep_ep, killed=[CULPRIT])


@pytest.mark.slow
@on_each_device
@pytest.mark.parametrize("check", [one_refuses_or_disagrees, caps_that_differ, exact_beside_fixed], ids=label)
def test_refusals_and_disagreements(pool, device, check):
    pool(PAIRS, device, one_sided, check)


def bad_names(rank):
    sizes = EXPERTS, TOKENS, HIDDEN, TOP_K
    with pytest.raises(ValueError, match='`transport` is "mpi", but must be "nccl" or "nvshmem"'):
        rank.group(*sizes, transport="mpi")
    with pytest.raises(TypeError, match="`transport` is 1"):
        rank.group(*sizes, transport=1)
    with pytest.raises(ValueError, match="`transport` is nccl on rank 0 and nvshmem on rank 1"):
        rank.group(*sizes, transport=["nccl", "nvshmem"][rank.number])
    with mock.patch.dict(os.environ, EXPERTWAY_TRANSPORT="ucx"):
        with pytest.raises(ValueError, match='`EXPERTWAY_TRANSPORT` is "ucx"'):
            rank.group(*sizes)
        rank.group(*sizes, transport="nccl").close()


@pytest.mark.cpu
def test_a_bad_transport_is_refused():
    on_ranks([0, 1], "cpu", bad_names)


def missing_on_one_rank(rank, empty_folder):
    if rank.number == 1:
        os.environ["EXPERTWAY_NVSHMEM"] = empty_folder
    with pytest.raises(RuntimeError, match="pip install"):
        rank.group(EXPERTS, TOKENS, HIDDEN, TOP_K, transport="nvshmem")
    healthy(rank)[0].close()


@pytest.mark.cuda
@pytest.mark.nvshmem
def test_every_rank_is_told_what_to_install(tmp_path):
    on_ranks([0, 1], "cuda", missing_on_one_rank, str(tmp_path))


def many_groups(rank):
    groups = [healthy(rank, timeout=60)[0] for _ in range(16)]
    with pytest.raises(ValueError, match="room for 16 groups"):
        healthy(rank)
    groups.pop(3).close()
    groups.append(healthy(rank)[0])
    for group in groups:
        group.close()


@pytest.mark.cuda
@pytest.mark.nvshmem
def test_a_closed_group_makes_room_for_another():
    on_ranks([0, 1], "cuda", one_sided, many_groups)


def replays_after_a_failure(rank):
    failed, own = healthy(rank)

    def exchange():
        received = failed.dispatch(own["x"], own["ids"])
        return failed.combine(received.x, received.route)

    graph, y = capture(exchange)
    with pytest.raises(ValueError, match="60 elements"):
        failed.dispatch(own["x"][:, :60], own["ids"])
    time.sleep(0.5)  # until the watchdog has freed the region
    group, own = healthy(rank)
    for _ in range(3 * rank.number):
        graph.replay()
        assert y.isnan().all()
    check_echo(there_and_back(group, own), group, own, EXPERTS)


@pytest.mark.cuda
@pytest.mark.nvshmem
def test_a_failed_groups_graph_leaves_the_next_group_alone():
    on_ranks([0, 1], "cuda", one_sided, replays_after_a_failure)


def part_first(rank):
    pair = dist.new_group([0, 2])
    if rank.number != 1:
        healthy(rank.within(pair))[0].close()
    with pytest.raises(ValueError, match="make a group of all ranks first"):
        healthy(rank)


@pytest.mark.cuda
@pytest.mark.nvshmem
def test_a_group_may_not_outgrow_the_first():
    on_ranks(UNEQUAL, "cuda", one_sided, part_first)
