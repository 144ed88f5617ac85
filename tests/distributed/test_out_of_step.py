"""Calls of a group that are mistakes end in an error on every rank, and never in a wrong result."""

import threading

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from support import reference, two_layers
from support.problems import BF16, Data
from support.ranks import topologies
from support.reference import assert_matches
from support.two_layers import H, I, K

E, T = 4, 12


def assert_fails(rank, call, message, **options):
    """`call` is given a new group. A GPU may report the error only later, and its result must then be NaN."""
    with rank.group(E, T, H, K, **options) as group:
        result = None
        with pytest.raises((ew.Error, ValueError), match=message):
            result = call(group)
            group.check()
        assert result is None or result.isnan().all()
        dist.barrier()


def layers(rank, group):
    """This rank's tokens, and its part of the weights of two layers."""
    own = slice(group.local_experts.start, group.local_experts.stop)
    tokens = Data(rank.device, seed=rank.number).layer(T, H, I, E, K)
    wholes = [Data(rank.device, seed=seed).layer(T, H, I, E, K) for seed in (5, 6)]
    weights = [{name: whole[name][own].clone() for name in ("gate_up", "down")} for whole in wholes]
    return {name: tokens[name] for name in ("x", "ids", "topk_weights")}, weights


def other_layers(rank, folder):
    def loaded(group, trains, **options):
        indices = (0, 1) if rank.number == 0 else (1, 0)
        both = [ew.MoE.from_pretrained(folder, layer=index, ep=group, **options) for index in indices]
        x = Data(rank.device).normal(T, H).requires_grad_(trains)
        layer = both[0].to(BF16)
        if trains:
            state = {key: entry.to(rank.device, copy=True) for key, entry in layer.state_dict().items()}
            layer.load_state_dict(state, assign=True)
        return layer(x)

    def twins(group):
        both = [ew.MoE.from_pretrained(folder, layer=0, ep=group, dtype=BF16) for _ in range(2)]
        return both[rank.number](Data(rank.device).normal(T, H))

    def plain(group, trains, call=ew.experts):
        tokens, weights = layers(rank, group)
        tokens["x"].requires_grad_(trains)
        for each in weights:
            call(**tokens, **each, ep=group)
        return call(**tokens, **weights[rank.number], ep=group)

    def sharded(group):
        tokens, weights = layers(rank, group)
        both = [{name: group.shard(w) for name, w in each.items()} for each in weights]
        return ew.experts(**tokens, **both[rank.number], ep=group)

    assert_fails(rank, sharded, "runs layer number 500002")
    for trains in (False, True):
        for options in ({}, {"quantize": "fp8"}, {"quantize": "int4"}):
            assert_fails(rank, lambda group: loaded(group, trains, **options), "runs layer number 1000001")  # noqa: B023
        assert_fails(rank, lambda group: plain(group, trains), "runs layer number 2")  # noqa: B023
    assert_fails(rank, twins, "runs layer number 2000000")
    if not rank.spans_nodes:
        compiled = torch.compile(ew.experts, backend="aot_eager", fullgraph=True)
        assert_fails(rank, lambda group: plain(group, False, compiled), "runs layer number 2", timeout=120)


def other_settings(rank):
    def activated(group, activations, trains):
        tokens, weights = layers(rank, group)
        tokens["x"].requires_grad_(trains)
        return ew.experts(**tokens, **weights[0], activation=activations[rank.number], ep=group)

    pairs = {
        "applies geglu": ("swiglu", "geglu"),
        "clamps its activation at 3": ("swiglu", ew.Activation("swiglu", limit=3.0)),
        "has an `alpha` of 0": ("swiglu_oai", ew.Activation("swiglu_oai", alpha=0.0)),
    }
    for message, pair in pairs.items():
        for trains in (False, True):
            assert_fails(rank, lambda group: activated(group, pair, trains), message)  # noqa: B023

    def sorted_on_one(group):
        return group.dispatch(**layers(rank, group)[0], by_expert=rank.number == 1).x

    assert_fails(rank, sorted_on_one, "dispatches by expert")


def large_ids(rank):
    def run(group, call, large):
        tokens, weights = layers(rank, group)
        tokens["ids"][3, 1] = large if rank.number == 1 else E
        return call(group, tokens, weights[0])

    def step_by_step(group, tokens, _):
        received = group.dispatch(**tokens)
        return group.combine(received.x, received.route)

    calls = [
        lambda group, tokens, weights: ew.experts(**tokens, **weights, ep=group),
        lambda group, tokens, weights: ew.experts(**tokens | {"x": tokens["x"].requires_grad_()}, **weights, ep=group),
        step_by_step,
    ]
    for call in calls:
        for large in (E + 1, 2**32):
            for sizes in ("exact", "worst"):
                message = "an id must be below the number of experts, 4"
                assert_fails(rank, lambda group: run(group, call, large), message, sizes=sizes)  # noqa: B023


def two_threads(rank):
    """Rank 0's second thread calls while its first waits for rank 1."""

    def step_by_step(ep, gate_up, down, **tokens):
        received = ep.dispatch(**tokens)
        ep.combine(received.x, received.route)

    for call in (ew.experts, step_by_step):
        with rank.group(E, T, H, K, sizes="exact") as group:
            (tokens, weights), errors = layers(rank, group), []

            def attempt():
                with pytest.raises(ew.Error, match="two threads are calling one group") as error:
                    call(**tokens, **weights[0], ep=group)  # noqa: B023
                    group.check()
                errors.append(error)  # noqa: B023

            threads = [threading.Thread(target=attempt) for _ in range(2 * (rank.number == 0))]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            dist.barrier()
            if rank.number == 1:
                attempt()
            assert len(errors) == 2 - rank.number
            dist.barrier()


def sound_calls(rank):
    """None of this is a mistake."""
    with rank.group(E, T, H, K) as group:
        tokens, (weights, _) = layers(rank, group)
        whole = Data(rank.device, seed=5).layer(T, H, I, E, K) | tokens
        want, results = reference.experts(**whole), []
        for _ in range(3):
            # One rank's weights are new each time, and each call comes from another thread.
            own = {name: w.clone() if rank.number else w for name, w in weights.items()}
            thread = threading.Thread(target=lambda: results.append(ew.experts(**tokens, **own, ep=group)))  # noqa: B023
            thread.start()
            thread.join()
        if rank.number:
            results.append(ew.experts(**tokens, **weights, ep=group))
        else:
            received = group.dispatch(**tokens)
            rows = ew.experts(received.x, received.ids, received.topk_weights, **weights)
            results.append(group.combine(rows, received.route))
        group.check()
        assert len(results) == 4
        for y in results:
            assert_matches(y, want)


@topologies(2, [0, 1])
@pytest.mark.parametrize("check", [sound_calls, other_layers, other_settings, large_ids, two_threads])
def test_every_rank_gets_an_error(pool, tmp_path, device, ranks, check):
    pool(ranks, device, check, *([two_layers.write(tmp_path, E)] if check is other_layers else []))
