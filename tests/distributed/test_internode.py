"""The checks of the exchange and of `deep_ep`, between ranks on several nodes. Gloo or NCCL joins them over loopback,
or else NVSHMEM or its simulation. All of them must give the bits of the same references.

What does not run here, and why:
- `a_send_waits_for_nobody`, and the stream checks that a call waits for no peer: a send to another node may wait.
- Masks, `enable_shrink`, Engram and the pipeline: they are refused, as test_internode_faults.py checks.
- Caps on tokens that differ between ranks, and V1's graphs of uneven batches: fixed sizes must agree.
- The time waited for a late rank: it is not counted for other nodes, through which any wait may pass.
- Ranks that are threads: only processes can be on different nodes.
"""

import itertools
import json
import os
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from support import checkpoints, exchange, exchange_faults
from support import deep_ep_callers as v1_callers
from support import deep_ep_clients as real_clients
from support import deep_ep_elastic as v2
from support import deep_ep_elastic_callers as v2_callers
from support import deep_ep_experimental as experimental
from support import deep_ep_faults as v1_faults
from support import deep_ep_low_latency as low_latency
from support import deep_ep_normal as v1
from support import deep_ep_reference as reference
from support.deep_ep_elastic_reference import EXPANDED, MODES, PLAIN, Elastic, v2_buffer
from support.deep_ep_reference import MIB, Normal, named, padded, partial_sums, same
from support.problems import BF16
from support.ranks import (
    INTERLEAVED,
    PAIRS,
    SINGLES,
    UNEQUAL,
    Rank,
    check_echo,
    check_received,
    each_check,
    label,
    on_ranks,
    one_sided,
)

CHUNK = 4 * MIB


def as_dicts(case):
    return [{"x": batch.x, "ids": batch.ids, "topk_weights": batch.weights} for batch in case.batches]


def statistics(rank):
    with rank.group(10, 8, 64, 3) as group:
        own = rank.own(rank.batches(rank.cycle(8), 10, 64, 3))
        check_echo(exchange_faults.there_and_back(group, own), group, own, 10)
        totals = group.statistics()
    assert totals.nodes == rank.members
    assert (totals.network_bytes > 0) == rank.spans_nodes
    assert (totals.node_bytes > 0) == (len(rank.remote) < rank.count - 1)
    assert len(totals.wait_seconds) == rank.count and not any(totals.wait_seconds[r] for r in rank.remote)


def every_kind_of_sum(rank):
    normal, elastic = Normal(rank, top_k=9, held=9), Elastic(rank, top_k=9, held=9)
    biases = [normal.here(partial_sums(len(normal.x), normal.hidden, -2, n)) for n in range(2)]

    def sum_of_experts(source, holder):
        held = elastic.batches[source].ids // elastic.held == holder
        return sum(torch.where(held[:, :, None], elastic.partial_sum(source).float(), 0).unbind(1)).to(BF16)

    for sizes in ("exact", "worst"):
        with rank.group(normal.experts, 40, normal.hidden, 9, sizes=sizes) as group:
            by_token, by_expert = (group.dispatch(normal.x, normal.ids, by_expert=flag) for flag in (False, True))
            for added in ([], biases):
                expanded = elastic.outputs(EXPANDED)
                for received, kind, rows, want in [
                    (by_token, "ranks", normal.outputs(), normal.combined(*added)),
                    (by_token, "ranks_by_slot", elastic.outputs(), elastic.combined(PLAIN, *added)),
                    (by_expert, "ranks", expanded, normal.combined(*added, partial_sum=sum_of_experts)),
                    (by_expert, "ranks_by_slot", expanded, elastic.combined(EXPANDED, *added)),
                    (
                        by_expert,
                        "slots",
                        expanded,
                        elastic.combined(EXPANDED, *added, multiple_reduction=False, by_node=False),
                    ),
                ]:
                    y = group.combine(padded(rows, len(received.x)), received.route, terms=kind, bias=added)
                    group.check()
                    same(y, want, f"{sizes}, {kind}, by expert {received is by_expert}, {len(added)} biases")


def several_chunks_and_rounds(rank):
    case = Normal(rank, [2200, 500, 0, 100, 5][: rank.count], 4096)
    for node in rank.members[1:]:
        assert case.routes[0][:, node].any(dim=1).sum() * 2 * case.hidden > 2 * CHUNK
    batches, rows, want = as_dicts(case), case.outputs(), case.combined()
    for sizes, most in [("worst", 2200), ("exact", 200)]:
        with named(sizes), rank.group(case.experts, most, case.hidden, 4, sizes=sizes) as group:
            received = group.dispatch(case.x, case.ids, case.weights)
            check_received(received, group, batches)
            same(group.combine(padded(rows, len(received.x)), received.route), want)
            if sizes == "exact":
                received = group.dispatch(case.x, case.ids, by_expert=True)
                y = group.combine(received.x, received.route, terms="slots")
                check_echo(y, group, batches[rank.number], case.experts, by_expert=True)


def group_graph(rank):
    case = Normal(rank, hidden=264)
    group, rows = rank.group(case.experts, 40, 264, 4), case.outputs(40 * rank.count)

    def step():
        received = group.dispatch(case.x, case.ids, case.weights, cast=True)
        return received, group.combine(rows, received.route)

    graph, (received, y) = reference.capture(step)
    sent = [group.statistics().network_bytes]
    for seed in (1, 2, 3):
        fresh = Normal(rank, hidden=264, seed=seed)
        case.load(fresh)
        rows.copy_(fresh.outputs(len(rows)))
        graph.replay()
        check_received(received, group, as_dicts(fresh), fp8=True)
        same(y, fresh.combined(), f"replay {seed}")
        sent.append(group.statistics().network_bytes)
    gains = {after - before for before, after in itertools.pairwise(sent)}
    if os.environ.get("EXPERTWAY_TRANSPORT") == "nvshmem":
        assert len(gains) > 1, f"the bytes do not depend on the routing: {sent}"
    else:
        assert len(gains) == 1 and gains.pop() >= 40 * 264, sent
    group.close()


def order_of_summed_weights(rank, buffer):
    case = Normal(rank, top_k=16, held=9)

    def weights(source, holder):
        return partial_sums(len(case.routes[source]), 16, source, holder).float() / 3

    summed = buffer.combine(case.outputs(), case.there_and_back(buffer), case.outputs(partial_sum=weights))[1]
    same(summed, case.combined(partial_sum=weights), "combined_topk_weights")


def v1_graph(rank, buffer):
    tokens, worst = rank.cycle(20), 20 * rank.count
    case = Normal(rank, tokens)
    rows = case.outputs(worst)

    def step():
        layout = dict(zip(case.layout, buffer.get_dispatch_layout(case.ids, case.experts)[:4], strict=True))
        result = buffer.dispatch(**case.arguments | layout, num_worst_tokens=worst)
        return result, buffer.combine(rows, result[4])[0]

    graph, (result, y) = reference.capture(step)
    for seed in (1, 2, 3):
        fresh = Normal(rank, tokens, seed=seed)
        case.load(fresh)
        rows.copy_(fresh.outputs(worst))
        graph.replay()
        fresh.check_dispatch(result, worst=worst)
        same(y, fresh.combined(), f"replay {seed}")


def without_hybrid_mode(rank, _):
    buffer, case = v2_buffer(rank, allow_hybrid_mode=False), Elastic(rank, top_k=9, held=9, hybrid=False)
    for mode in MODES:
        with named(mode):
            v2.sum_everything(case, buffer, case.there_and_back(buffer, mode), mode)
    buffer.destroy()


def v2_streams(rank, buffer):
    v2.in_each_way(rank, buffer, [v1.after_late_input, v1.before_the_next_use, v1.with_its_input_freed])


GROUP = [statistics, every_kind_of_sum, exchange.rows_and_layers, exchange.own_experts_between_dispatch_and_combine]
GROUP += [exchange.overlaps, partial(exchange.random_exchanges, times=15)]
LOW_LATENCY = [check for check in low_latency.CHECKS if check is not low_latency.a_send_waits_for_nobody]
ALL_GATHER = experimental.on_all_ranks(experimental.gathers, experimental.gathers_in_place)
SUITES = {
    "group": [*GROUP, partial(exchange.repeats, times=4)],
    "v1": [
        *v1.on_a_buffer(*v1.CHECKS, v1.internode_calls, v1.unusual_settings, order_of_summed_weights),
        *low_latency.on_a_buffer(*LOW_LATENCY, low_latency.unusual_settings),
    ],
    "v2": [*v2.on_a_buffer(*v2.CHECKS, v2.subgroups, without_hybrid_mode), *ALL_GATHER],
    "callers": [*v1_callers.CALLERS, v2_callers.size_hints, v2_callers.attributes, *v2_callers.CALLERS],
    "refusals": [
        *(exchange_faults.disagreements, exchange_faults.bad_arguments),
        *(v1_faults.refused_by_all, v1_faults.wrong_kind_of_buffer, v1_faults.refused_by_one),
        *(v1_faults.overflows, v1_faults.disagreements),
        *(v2_callers.wrong_sizes, v2_callers.refused_by_all, *experimental.on_all_ranks(experimental.gather_errors)),
    ],
}
# The topologies on which a suite is not marked slow. Only PAIRS gives V2 several ranks in each of several domains.
QUICK = {"group": [UNEQUAL], "v1": [UNEQUAL], "v2": [PAIRS], "callers": [PAIRS], "refusals": [UNEQUAL]}
GPU_SUITES = {
    "group": [*GROUP, several_chunks_and_rounds, exchange.two_streams, exchange.forgotten, group_graph],
    "v1": [
        *v1.on_a_buffer(*v1.BASICS, v1.worst_case_sizes, v1.more_than_the_buffer_holds, v1.rows_with_scales),
        *v1.on_a_buffer(order_of_summed_weights, v1_graph),
        *low_latency.on_a_buffer(*low_latency.BASICS, low_latency.fp8_formats, low_latency.zero_copy),
        *low_latency.on_a_buffer(low_latency.many_results_and_hooks, low_latency.statistics, low_latency.graphs),
    ],
    "v2": [
        *v2.on_a_buffer(v2.every_mode, v2.order_of_summation, without_hybrid_mode, v2.barrier, v2_streams, v2.graphs),
        *ALL_GATHER,
    ],
}


def each_suite(suites, is_slow=lambda suite, ranks: False, topologies=(PAIRS, SINGLES, UNEQUAL)):
    cases = [
        pytest.param(suite, ranks, check, marks=[pytest.mark.slow] * is_slow(suite, ranks))
        for suite, checks in suites.items()
        for ranks in topologies
        for check in checks
    ]
    return pytest.mark.parametrize(("suite", "ranks", "check"), cases, ids=label)


@pytest.mark.cpu
@each_suite(SUITES, is_slow=lambda suite, ranks: ranks not in QUICK[suite])
def test_over_gloo(pool, suite, ranks, check):
    pool(ranks, "cpu", check)


@pytest.mark.cuda
@each_suite(GPU_SUITES)
def test_over_nccl(pool, suite, ranks, check):
    pool(ranks, "cuda", check)


@pytest.mark.cpu
@each_suite(SUITES, is_slow=lambda suite, ranks: (suite, ranks) != ("group", UNEQUAL))
def test_over_the_simulated_network(pool, suite, ranks, check):
    pool(ranks, "cpu", one_sided, check)


@pytest.mark.cuda
@pytest.mark.nvshmem
@each_suite(GPU_SUITES, topologies=([0, 1], PAIRS, UNEQUAL))
def test_over_nvshmem(pool, suite, ranks, check):
    pool(ranks, "cuda", one_sided, check)


ON_INTERLEAVED_NODES = [
    *(v1_callers.package, statistics, every_kind_of_sum, exchange.rows_and_layers, exchange.overlaps),
    *v1.on_a_buffer(*v1.BASICS, v1.more_than_the_buffer_holds, order_of_summed_weights),
    *low_latency.on_a_buffer(*low_latency.BASICS),
    *v2.on_a_buffer(v2.every_mode, v2.order_of_summation, without_hybrid_mode),
    *ALL_GATHER,
]


@pytest.mark.slow
@pytest.mark.cpu
@each_check((INTERLEAVED, ON_INTERLEAVED_NODES))
def test_interleaved_nodes(pool, ranks, check):
    pool(ranks, "cpu", check)


@pytest.mark.slow
@pytest.mark.cpu
def test_several_chunks_and_rounds():
    on_ranks(PAIRS, "cpu", several_chunks_and_rounds)


@each_check((2, [statistics, every_kind_of_sum]))
def test_one_node_uses_no_network(pool, device, ranks, check):
    pool(ranks, device, check)


@pytest.mark.cpu
@each_check(([7, 2, 5, 2], [statistics, every_kind_of_sum]))
def test_nodes_are_numbered_by_their_lowest_ranks(pool, ranks, check):
    pool(ranks, "cpu", check)


def out_of_reach(rank):
    """Rank 2 is on the others' machine, but is told sockets that they do not have, as if it were in a container."""
    del os.environ["EXPERTWAY_NODE"]
    gather = dist.all_gather_object

    def misleading(messages, own, group):
        gather(messages, own, group)
        for peer in {0, 1} if rank.number == 2 else ():
            if "hello" in (said := json.loads(messages[peer]) or ()):
                said["hello"]["socket"] ^= 1
                messages[peer] = json.dumps(said).encode().ljust(len(own))

    with mock.patch.object(dist, "all_gather_object", misleading):
        statistics(rank)


def test_ranks_that_cannot_share_memory_become_nodes_of_their_own(device):
    on_ranks(UNEQUAL, device, out_of_reach)


@pytest.mark.slow
@pytest.mark.cpu
def test_a_pretrained_layer_loads_only_its_own_experts_and_compiles(tmp_path):
    on_ranks(UNEQUAL, "cpu", exchange.pretrained, checkpoints.write(tmp_path))


SLEEP_OR_COMPILE = [*v1.on_a_buffer(v1.under_torch_compile), *v2.on_a_buffer(v2.without_record_stream)]
SLEEP_OR_COMPILE += [v2_callers.peers_that_never_come, v1_faults.late_and_silent, v1_faults.destruction]


@pytest.mark.slow
@pytest.mark.cpu
@each_check((UNEQUAL, SLEEP_OR_COMPILE))
def test_checks_that_sleep_or_compile(pool, ranks, check):
    """They take seconds, and so run in the one topology that has a node of each kind."""
    pool(ranks, "cpu", check)


@pytest.mark.slow
@each_check((PAIRS, [real_clients.megatron, real_clients.torchtitan]))
def test_the_real_clients(pool, device, ranks, check):
    pool(ranks, device, check, real_clients.fetch())


@pytest.mark.cuda
def test_graphs_replay_beside_eager_calls():
    on_ranks(PAIRS, "cuda", exchange.graphs)


@pytest.mark.cuda
def test_inductor_keeps_independent_layers_in_order():
    on_ranks([0, 1], "cuda", exchange.compiled_order)


@pytest.mark.cuda
@pytest.mark.huge
@pytest.mark.xdist_group("huge")
def test_offsets_beyond_2_to_the_31():
    on_ranks([0, 1], "cuda", exchange.beyond_2_to_the_31)


@pytest.mark.cpu
def test_the_references_domains():
    for nodes, want in [(PAIRS, (2, 2)), (SINGLES, (4, 1)), (UNEQUAL, (3, 1)), ([0, 0, 1, 1, 0, 0, 0, 0], (4, 2))]:
        rank = Rank(0, len(nodes), "cpu", nodes)
        assert (rank.domains(), rank.domains(hybrid=False)) == (want, (1, len(nodes)))


@pytest.mark.cpu
def test_the_references_round_each_nodes_sum():
    rank, ids = Rank(0, 5, "cpu", [1, 0, 1, 0, 2]), torch.tensor([[15, 0, 20, 10, 5, 11]] * 50)
    options = {"top_k": 6, "change": lambda batch: batch._replace(ids=ids)}
    normal, elastic = (kind(rank, [50] * 5, **options) for kind in (Normal, Elastic))
    bias = partial_sums(50, normal.hidden, -2, 0).float()
    a, b, c, d, e = (normal.partial_sum(0, holder).float() for holder in range(5))
    same(normal.combined(bias), (bias + (a + c).bfloat16() + (b + d).bfloat16() + e).bfloat16())
    a, b, c, d, e, f = elastic.partial_sum(0).float().unbind(1)
    same(elastic.combined(PLAIN, bias), (bias + c + (a + e).bfloat16() + (b + f).bfloat16()).bfloat16())
    last = (b + (d + f).bfloat16()).bfloat16()
    same(elastic.combined(EXPANDED, bias), (bias + c + (a + e).bfloat16() + last).bfloat16())


@pytest.mark.cpu
@pytest.mark.parametrize("nodes", [PAIRS, UNEQUAL, INTERLEAVED], ids=label)
def test_two_level_references_differ_from_flat_ones(nodes):
    ranks, sizes = [Rank(0, len(nodes), "cpu", labels) for labels in (None, nodes)], {"top_k": 9, "held": 9}
    flat, nested = (Normal(rank, **sizes) for rank in ranks)
    assert (flat.combined() != nested.combined()).sum() > 20
    flat, nested = (Elastic(rank, **sizes) for rank in ranks)
    for mode in (PLAIN, EXPANDED):
        assert (flat.combined(mode) != nested.combined(mode)).sum() > 20
        unrounded = Elastic(ranks[1], **sizes, hybrid=False)
        same(unrounded.combined(mode, by_node=False), flat.combined(mode))
        assert all((unrounded.combined(mode) != other.combined(mode)).sum() > 20 for other in (flat, nested))
        same(*(case.combined(mode, multiple_reduction=False, by_node=False) for case in (nested, flat)))
