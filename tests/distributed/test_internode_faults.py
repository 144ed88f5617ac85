"""Across nodes: ranks that die, freeze, are late, refuse or disagree, what is not offered, and the bytes sent."""

import re
import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from expertway.distributed import _network
from support import deep_ep_experimental as experimental
from support import deep_ep_reference as reference
from support.deep_ep_reference import MIB
from support.exchange_faults import interrupted, there_and_back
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
from support.ranks import PAIRS, SINGLES, UNEQUAL, check_echo, label, on_ranks, topologies


def lose_one(ranks, device, how, calls):
    on_ranks(ranks, device, one_goes_missing, how, calls, killed=[CULPRIT] * (how == "killed"))


@topologies(PAIRS, SINGLES, UNEQUAL)
def test_a_killed_rank_is_named_and_the_survivors_go_on(device, ranks):
    lose_one(
        ranks, device, "killed", [(size, phase) for size in ("exact", "worst") for phase in ("dispatch", "combine")]
    )


@pytest.mark.slow
def test_a_frozen_rank_is_named_and_the_survivors_go_on(device):
    lose_one(PAIRS, device, "frozen", [("exact", "combine"), ("worst", "dispatch")])


def test_a_late_rank_is_named_and_the_survivors_go_on(device):
    lose_one(SINGLES, device, "late", [("exact", "dispatch"), ("worst", "combine")])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("how", "nodes"), [("killed", PAIRS), ("killed", SINGLES), ("killed", UNEQUAL), ("frozen", PAIRS)], ids=label
)
def test_a_rank_goes_missing_from_a_graph(how, nodes):
    lose_one(nodes, "cuda", how, [("graph", "dispatch"), ("graph", "combine")])


def test_deep_ep_names_a_killed_rank(device):
    on_ranks(PAIRS, device, killed_under_deep_ep, killed=[CULPRIT])


def a_little_late(rank):
    group, own = healthy(rank)
    with group:
        time.sleep(0.5 * (rank.number == CULPRIT))
        check_echo(there_and_back(group, own), group, own, EXPERTS)
        waits = group.statistics().wait_seconds
        assert [waits[r] for r in rank.remote] == [0] * len(rank.remote)


def not_offered(rank):
    with pytest.raises(ValueError, match="mask_failed"):
        rank.group(EXPERTS, TOKENS, HIDDEN, TOP_K, mask_failed=True)
    with pytest.raises(ValueError, match="enable_shrink"):
        reference.v1_buffer(rank, 2 * MIB, 2 * MIB, True, enable_shrink=True)
    shard = torch.zeros(8, 64, dtype=BF16, device=rank.device)
    for call in (lambda buffer: buffer.engram_write(shard), lambda buffer: buffer.pp_set_config(64, 2)):
        buffer = experimental.make(rank, dist.group.WORLD, 4 * MIB, num_cpu_bytes=2 * MIB)
        with pytest.raises(ValueError, match="node"):
            call(buffer)
        buffer.destroy()


@topologies(PAIRS, UNEQUAL)
@pytest.mark.parametrize(
    "check", [not_offered, a_little_late, one_refuses_or_disagrees, caps_that_differ, exact_beside_fixed]
)
def test_refusals_and_disagreements(pool, device, ranks, check):
    pool(ranks, device, check)


def test_ctrl_c_or_a_handler_that_closes_ends_a_wait(device):
    on_ranks([0, 1], device, interrupted)


def limited_routing(tokens, ranks, held, seed):
    """Top 8 among the experts of one to all ranks, so that many tokens need only some of the nodes."""
    generator = torch.Generator().manual_seed(seed)
    places = torch.rand(tokens, ranks, generator=generator).argsort(dim=1)
    allowed = places <= torch.randint(ranks, (tokens, 1), generator=generator)
    scores = torch.rand(tokens, ranks * held, generator=generator) + allowed.repeat_interleave(held, dim=1)
    return scores.topk(8).indices


def counted_bytes(rank):
    hidden, held = 7168, 32
    every = [limited_routing(T, rank.count, held, seed) for seed, T in enumerate(rank.cycle(384, 256, 300, 200))]
    targets = [[{expert // held for expert in token} for token in ids.tolist()] for ids in every]
    home = next(node for node in rank.members if rank.number in node)
    node_peers = [r for r in home if r != rank.number]

    def tokens(sources, holders):
        return sum(not ranks.isdisjoint(holders) for source in sources for ranks in targets[source])

    leaving, arriving = sum(tokens(home, node) for node in rank.members if node != home), tokens(rank.remote, home)
    assert leaving < 0.9 * sum(len(every[r]) for r in home) * (len(rank.members) - 1), "sending all must cost more"
    from_node_peers, from_remote = tokens(node_peers, [rank.number]), tokens(rank.remote, [rank.number])

    group, ids = rank.group(held * rank.count, 512, hidden, 8, sizes="exact"), every[rank.number].to(rank.device)
    x, weights = torch.ones(len(ids), hidden, dtype=BF16, device=rank.device), torch.ones_like(ids).float()

    @contextmanager
    def moves(name, rows, row_bytes):
        """Which of a node's ranks sends a row is free, so the network's bytes are summed over the node."""
        before, sent = group.statistics(), [None] * rank.count
        yield
        group.check()
        after = group.statistics()
        dist.all_gather_object(sent, after.network_bytes - before.network_bytes)
        got, least = sum(sent[r] for r in home), rows * row_bytes
        assert least <= got <= 1.03 * least, f"{name}: node {home} has sent {got} bytes, and the least is {least}"
        got, most = (
            after.node_bytes - before.node_bytes,
            (from_node_peers + from_remote) * row_bytes if node_peers else 0,
        )
        assert 0.96 * from_node_peers * row_bytes <= got <= 1.03 * most, (
            f"{name}: {got} bytes within the node of {most}"
        )

    with group:
        with moves("dispatch with a cast", leaving, hidden + 4 * hidden // 128):
            group.dispatch(x, ids, weights, cast=True)
        with moves("dispatch", leaving, 2 * hidden):
            received = group.dispatch(x, ids, weights)
        with moves("combine", arriving, 2 * hidden):
            y = group.combine(received.x, received.route)
        check_echo(y, group, {"x": x, "ids": ids}, held * rank.count)


@topologies(PAIRS, SINGLES, UNEQUAL)
def test_exact_sizes_send_within_3_percent_of_the_least(device, ranks):
    on_ranks(ranks, device, counted_bytes)


def split_unasked(rank):
    """Rank 0 is told a wrong password for rank 1, and so does not accept its window."""
    join = _network.join

    def misinformed(context, settings, number, all_gather, **options):
        def gather(message):
            gathered = all_gather(message)
            own, theirs = gathered[: len(message)], gathered[len(message) :]
            wrong = re.sub(rb'("password":\d*)(\d)', lambda m: m[1] + b"%d" % (int(m[2]) ^ 1), theirs)
            return own + wrong if number == 0 else gathered

        return join(context, settings, number, gather, **options)

    with mock.patch.object(_network, "join", misinformed):
        buffer = experimental.make(rank, dist.group.WORLD, 4 * MIB, num_cpu_bytes=2 * MIB)
    with pytest.raises(ValueError, match=r"they form 2 \(a node was split because rank . cannot share memory"):
        buffer.pp_set_config(64, 2)
    buffer.destroy()


@pytest.mark.cpu
def test_a_call_that_needs_one_node_says_why_the_node_was_split():
    on_ranks(2, "cpu", split_unasked)
