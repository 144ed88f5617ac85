"""Expert-parallel layers whose rows move beside their GEMMs, against those that take one step after another."""

import os
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import expertway as ew
from expertway._runtime import _tensors
from support.exchange_faults import replay_without_the_last_rank
from support.low_bit import INT4
from support.own_weights import own_weights
from support.problems import BF16, F16
from support.ranks import on_ranks
from support.reference import assert_same_bits

H, I, K, MOST = 1040, 272, 4, 3000
# In MB/s. Over the slow link, the GEMMs wait for their rows.
FAST, SLOW = 10**9, 5000


def paced(rank, experts, sizes, rate):
    """Ranks that share a GPU overlap only over a paced link."""
    with mock.patch.dict(os.environ, EXPERTWAY_LINK_MB_PER_S=str(rate)):
        return rank.group(experts, MOST, H, K, sizes=sizes, timeout=150)


def overlaps(run, group):
    """A GEMM that starts beside the pull has a second launch, which takes over the pull's SMs."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        group.check()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [event.name for event in events if event.name.startswith("expertway_")]
    if not {"expertway_pull_rows", "expertway_push_rows"} <= set(names):
        return False
    first, second = names[names.index("expertway_pull_rows") + 1 :][:2]
    return first == second and first.startswith("expertway_sm90_")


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
    layer = rank.own(rank.batches([MOST] * 3, experts, H, K, dtype)) | weights
    expected = _tensors.multiplies_fp8(layer["x"], "training") and bool(in_steps.local_experts)
    for group in groups:
        assert overlaps(partial(ew.experts, **layer, ep=group), group) == expected
    assert not overlaps(lambda: ew.experts(**layer, ep=in_steps), in_steps)


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("format", "dtype", "experts"), [("plain", BF16, 22), ("plain", F16, 4), ("fp8", BF16, 9), (INT4, BF16, 9)], ids=str
)
def test_the_bits_are_those_of_one_step_after_another(format, dtype, experts):
    on_ranks(3, "cuda", same_bits, format, dtype, experts)


def step(layer, wanted, group, run=ew.experts, adds=False, **options):
    """The result of a forward pass, and the gradients of the arguments that are `wanted`."""
    leaves = {name: layer[name].detach().requires_grad_() for name in wanted}
    totals = [torch.ones_like(layer[name], dtype=torch.float32) for name in ("gate_up", "down") if adds]
    y = run(**layer | leaves, **options, ep=group, main_grads=totals or None)
    y.backward(layer["x"].flip(0))
    return [y.detach(), *(leaf.grad for leaf in leaves.values() if leaf.grad is not None), *totals]


def checkpointed(**arguments):
    return checkpoint(ew.experts, **arguments, use_reentrant=False)


def offloaded(**arguments):
    with torch.autograd.graph.save_on_cpu():
        return ew.experts(**arguments)


def counted_in_backward(layer, group):
    """Only the second forward pass runs under the counter."""
    y = checkpointed(**layer | {"x": layer["x"].detach().requires_grad_()}, ep=group)
    with FlopCounterMode(display=False) as counter:
        y.sum().backward()
    assert (counter.get_total_flops() > 0) == bool(group.local_experts)
    return counter.get_total_flops()


def same_gradients(rank, experts):
    """The CPU runs the same passes, whose exchanges have nothing to run beside."""
    is_gpu = rank.device == "cuda"
    groups = [paced(rank, experts, "worst", FAST), paced(rank, experts, "exact", SLOW if is_gpu else FAST)][
        not is_gpu :
    ]
    in_steps = rank.group(experts, MOST, H, K, sizes="exact", mask_failed=True, timeout=150)
    assert all(group._native.may_overlap for group in groups) and not in_steps._native.may_overlap
    plain, low_bit = (own_weights(rank, in_steps, format, BF16, H, I) for format in ("plain", INT4))
    unbiased, most = plain | {"down_bias": None}, MOST if is_gpu else 9
    inputs, weights = ["x", "topk_weights"], ["gate_up", "down"]
    cases = [
        (unbiased, inputs + weights, {}),
        (plain, [*inputs, *weights, "down_bias"], {"run": checkpointed}),
        (unbiased, inputs + weights, {"adds": True, "run": offloaded}),
        (unbiased, inputs + weights, {"run": torch.compile(ew.experts, backend="aot_eager")}),
        (unbiased, inputs + weights, {"recipe": ew.Recipe("block")}),
        (low_bit | {"down_bias": None}, inputs, {}),
        *((unbiased, [name], {}) for name in inputs + weights),
        (plain, ["down_bias"], {}),
    ]
    for seed, tokens in enumerate(([most, most - 7, most], [most, 0, 5], [0, 0, 0])):
        batch = rank.own(rank.batches(tokens, experts, H, K, seed=seed))
        for held, wanted, options in cases[: 3 if seed else None]:
            want = step(batch | held, wanted, in_steps, **options)
            for group in groups:
                for got, expected in zip(step(batch | held, wanted, group, **options), want, strict=True):
                    assert expected.isfinite().all()
                    assert_same_bits(got, expected)
                group.check()

    layer = rank.own(rank.batches([most] * 3, experts, H, K)) | unbiased
    assert counted_in_backward(layer, groups[0]) == counted_in_backward(layer, in_steps)
    negated = layer | {"down": torch._neg_view(layer["down"])}
    for got, expected in zip(step(negated, inputs, groups[0]), step(negated, inputs, in_steps), strict=True):
        assert_same_bits(got, expected)
    if is_gpu:
        expected = _tensors.multiplies_fp8(layer["x"], "training") and bool(in_steps.local_experts)
        x, results = layer["x"].requires_grad_(), []
        for group in groups:
            assert overlaps(lambda group=group: results.append(ew.experts(**layer, ep=group)), group) == expected
            assert overlaps(lambda: results.pop().backward(x.detach()), group) == expected
        compiled = torch.compile(ew.experts, backend="aot_eager")
        assert overlaps(lambda: compiled(**layer, ep=groups[0]), groups[0]) == expected


@pytest.mark.parametrize("experts", [9, pytest.param(4, marks=pytest.mark.slow)])
def test_training_has_the_bits_of_one_step_after_another(device, experts):
    on_ranks(3, device, same_gradients, experts)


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
    replay_without_the_last_rank(rank, group, graph, y)


@pytest.mark.cuda
def test_a_graph_replays_until_a_rank_is_killed():
    on_ranks(3, "cuda", one_is_killed, killed=[2])
