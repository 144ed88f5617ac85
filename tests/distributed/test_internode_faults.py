"""Across nodes: ranks that die, freeze, are late, refuse or disagree, what is not offered, and the bytes sent."""

import os
import signal
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from support import deep_ep_experimental as experimental
from support import deep_ep_faults as v1_faults
from support import deep_ep_reference as reference
from support.deep_ep_elastic_reference import Elastic, Mode, v2_buffer
from support.deep_ep_reference import MIB, LowLatency, Normal, named
from support.exchange_faults import interrupted, there_and_back
from support.problems import BF16, F16
from support.ranks import PAIRS, SINGLES, UNEQUAL, check_echo, check_received, label, on_ranks, topologies

CULPRIT, TIMEOUT, GRACE, CLOSING = 2, 2, 2.5, 5
EXPERTS, TOKENS, HIDDEN, TOP_K = 8, 16, 64, 3


@contextmanager
def takes(most, least=0):
    began = time.monotonic()
    yield
    seconds = time.monotonic() - began
    assert least <= seconds < most, f"it has taken {seconds:.1f} s, not {least} to {most}"


@contextmanager
def fails(*words, kind=ew.Error, least=0):
    pattern = "(?s)" + "".join(rf"(?=.*\b{word}\b)" for word in words) + "."
    with takes(TIMEOUT + GRACE, least), pytest.raises(kind, match=pattern):
        yield


def healthy(rank, sizes="auto", timeout=TIMEOUT):
    """A group that has served an exchange each way and then been given `timeout`, and this rank's batch."""
    group = rank.group(EXPERTS, TOKENS, HIDDEN, TOP_K, sizes=sizes)
    batches = rank.batches(rank.cycle(TOKENS), EXPERTS, HIDDEN, TOP_K)
    own = rank.own(batches)
    received = group.dispatch(**own)
    check_received(received, group, batches)
    check_echo(group.combine(received.x, received.route), group, own, EXPERTS)
    dist.barrier(rank.process_group)
    group.timeout = timeout
    return group, own


class Doomed:
    """A group whose next call, a dispatch or a combine, the culprit will miss."""

    def __init__(self, rank, sizes, phase):
        self.name, self.phase, self.graph = f"{phase}, {sizes}", phase, None
        self.group, self.own = healthy(rank, "auto" if sizes == "graph" else sizes, timeout=30)
        self.received, self.out = self.group.dispatch(**self.own), torch.zeros_like(self.own["x"])
        if sizes == "graph":
            self.graph, self.result = reference.capture(self.call)
            self.graph.replay()
        self.group.check()
        self.group.timeout = TIMEOUT

    def call(self):
        if self.phase == "dispatch":
            return self.group.dispatch(**self.own)
        return self.group.combine(self.received.x, self.received.route, out=self.out)

    def ends(self, least):
        result = None
        with fails(f"rank {CULPRIT}", least=least):
            if self.graph:
                result = self.result
                self.graph.replay()
            else:
                result = self.call()
            self.group.check()
        if self.phase == "combine":
            assert self.out.isnan().all()
        elif result is not None:
            assert result.x.isnan().all() and (result.ids == -1).all()
        with takes(1), pytest.raises(ew.Error, match=f"rank {CULPRIT}") as error:
            self.group.dispatch(**self.own)
        # Over NCCL, a rank may be able to say only that one of its peers is missing.
        assert error.value.failed_rank == (None if " or rank " in str(error.value) else CULPRIT), error.value
        with takes(CLOSING):
            self.group.close()


def the_others(rank):
    return dist.new_group([r for r in range(rank.count) if r != CULPRIT])


def one_goes_missing(rank, how, calls):
    survivors, pids = the_others(rank), [None] * rank.count
    dist.all_gather_object(pids, os.getpid())
    doomed = [Doomed(rank, *call) for call in calls]
    dist.barrier()
    if rank.number == CULPRIT:
        time.sleep(0.2)  # until the others have left the barrier
        if how == "killed":
            rank.dies()
        if how == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
    else:
        try:
            for each in doomed:
                dist.barrier(survivors)
                with named(each.name):
                    each.ends(least=0.8 * TIMEOUT if how == "late" else 0)
            member = rank.within(survivors)
            with healthy(member)[0] as group:
                assert group.statistics().nodes == member.members
        finally:
            if how == "frozen" and rank.number == 0:
                os.kill(pids[CULPRIT], signal.SIGCONT)
    if how != "killed":
        dist.barrier()
    if rank.number == CULPRIT:
        for each in doomed:
            with named(f"{each.name}, after the others have left"):
                with fails():
                    there_and_back(each.group, each.own)
                with takes(CLOSING):
                    each.group.close()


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


def killed_under_deep_ep(rank):
    survivors = the_others(rank)
    pairs = [(Normal(rank), v1_faults.start(rank)), (LowLatency(rank), v1_faults.start(rank))]
    pairs.append((Elastic(rank), v2_buffer(rank)))
    for case, buffer in pairs:
        case.there_and_back(buffer)
        dist.barrier()
        buffer.runtime.timeout = TIMEOUT
    if rank.number == CULPRIT:
        time.sleep(0.2)
        rank.dies()
    for case, buffer in pairs:
        dist.barrier(survivors)
        with named(type(case).__name__):
            with fails(f"rank {CULPRIT}"):
                case.there_and_back(buffer)
            with takes(CLOSING):
                buffer.destroy()


def test_deep_ep_names_a_killed_rank(device):
    on_ranks(PAIRS, device, killed_under_deep_ep, killed=[CULPRIT])


def a_little_late(rank):
    group, own = healthy(rank)
    with group:
        time.sleep(0.5 * (rank.number == CULPRIT))
        check_echo(there_and_back(group, own), group, own, EXPERTS)
        waits = group.statistics().wait_seconds
        assert [waits[r] for r in rank.remote] == [0] * len(rank.remote)


def one_refuses_or_disagrees(rank):
    odd = rank.number == CULPRIT
    for sizes in ("exact", "worst"):
        for change, words, kind in [
            (lambda x: x[:, :60], ["rows of 60 elements", *[f"rank {CULPRIT}"] * (not odd)], ValueError),
            (lambda x: x.to(F16), ["bfloat16", "float16"], ew.Error),
            (lambda x: x[:, :40], ["(64|128)", "(40|80)"], ew.Error),
        ]:
            group, own = healthy(rank, sizes)
            with named(f"{sizes}, {words}"):
                with fails(*words, kind=kind if odd else ew.Error):
                    there_and_back(group, own | {"x": change(own["x"])} if odd else own)
                with takes(CLOSING):
                    group.close()
            dist.barrier()


def caps_that_differ(rank):
    most = 43 if rank.number == CULPRIT else 37
    for case, make, options in [
        (LowLatency, v1_faults.start, {}),
        (Elastic, v2_buffer, {"mode": Mode(do_cpu_sync=False)}),
    ]:
        buffer = make(rank)
        case(rank, most=37).there_and_back(buffer, **options)
        dist.barrier()
        buffer.runtime.timeout = TIMEOUT
        with named(case.__name__), fails(37, 43, kind=RuntimeError):
            case(rank, most=most).there_and_back(buffer, **options)
        v1_faults.close(rank, buffer)


def exact_beside_fixed(rank):
    """Each rank agrees with its peers on other nodes, and not with those of its own."""
    buffer, case = v2_buffer(rank), Elastic(rank)
    dist.barrier()
    buffer.runtime.timeout = TIMEOUT
    with fails("exact sizes", "pads its batch", kind=RuntimeError):
        case.there_and_back(buffer, Mode(do_cpu_sync=rank.number % 2 == 0))
    v1_faults.close(rank, buffer)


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
