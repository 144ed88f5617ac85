"""Checks of dispatch, combine and whole layers that hold within a node and across nodes. Each runs on every rank."""

import dataclasses
import random
import time
import weakref

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import expertway as ew
from support import checkpoints, reference
from support.problems import BF16, F16, Data
from support.ranks import cast, check_echo, check_received
from support.reference import assert_matches, assert_same_bits


def make_layer(rank, group, experts, hidden, dtype=BF16, **options):
    """The weights of all experts, on the CPU, and this rank's own."""
    whole = Data("cpu", dtype).layer(0, hidden, 40, experts, 1, **options)
    whole = {name: value for name, value in whole.items() if name not in ("x", "ids", "topk_weights")}
    held = slice(group.local_experts.start, group.local_experts.stop)
    return whole, {name: value[held].to(rank.device) for name, value in whole.items()}


def rows_and_layers(rank):
    shapes = [(30, 264, 4, BF16, "auto"), (512, 72, 10, F16, "exact"), (rank.count, 2688, 16, BF16, "worst")]
    for experts, hidden, top_k, dtype, sizes in shapes:
        group = rank.group(experts, 4 if sizes == "exact" else 40, hidden, top_k, sizes=sizes)
        whole, weights = make_layer(rank, group, experts, hidden, dtype, biases=dtype == F16)
        for tokens in ([40, 33, 0, 7, 1, 40, 16, 2][: rank.count], [1] + [0] * (rank.count - 1), [0] * rank.count):
            batches = rank.batches(tokens, experts, hidden, top_k, dtype)
            own = rank.own(batches)
            received = group.dispatch(**own)
            check_received(received, group, batches)
            check_echo(group.combine(received.x, received.route), group, own, experts)
            check_received(
                group.dispatch(**own, cast=True, by_expert=True, alignment=8), group, batches, alignment=8, fp8=True
            )
            rows, scales = (tensor.to(rank.device) for tensor in cast(batches[rank.number]["x"]))
            again = group.dispatch(rows, topk_weights=own["topk_weights"], route=received.route, scales=scales)
            check_received(again, group, batches, fp8=True)

            got, want = ew.experts(**own, **weights, ep=group), reference.experts(**batches[rank.number], **whole)
            assert_matches(got, want)
            if len(got) > 30:
                alone = ew.experts(**own, **{name: tensor.to(rank.device) for name, tensor in whole.items()})
                # Rounding each rank's partial sum makes four roundings in place of three, and so
                # sqrt(4 / 3) times the error. A sum within one of several nodes is a fifth.
                roundings = 5 if 1 < len(rank.members) < rank.count else 4
                assert (got.cpu() - want).norm() <= 1.2 * (roundings / 4) ** 0.5 * (alone.cpu() - want).norm()


def own_experts_between_dispatch_and_combine(rank):
    group = rank.group(6, 50, 136, 3, sms=2)
    whole, weights = make_layer(rank, group, 6, 136)
    batches = rank.batches(rank.cycle(50, 9), 6, 136, 3)
    own, want = rank.own(batches), reference.experts(**batches[rank.number], **whole)

    received = group.dispatch(**own, by_expert=True, alignment=16)
    gate, up = ew.grouped_linear(received.x, weights["gate_up"], received.offsets.diff()).chunk(2, dim=1)
    activated = (torch.nn.functional.silu(gate.float()) * up).bfloat16()
    rows = ew.grouped_linear(activated, weights["down"], received.offsets.diff())
    assert_matches(group.combine(rows, received.route, row_weights=received.topk_weights), want)
    out, x = torch.empty_like(own["x"]), batches[rank.number]["x"].double()
    y = group.combine(
        rows, received.route, terms="slots", topk_weights=own["topk_weights"], bias=(own["x"], own["x"]), out=out
    )
    assert y is out
    assert_matches(out, want + 2 * x)

    own["x"][3] = torch.nan
    assert ew.experts(**own, **weights, ep=group, out=out) is out
    others = torch.arange(len(out)) != 3
    assert_matches(out[others], want[others])
    assert out[3].isnan().all()
    assert sum(group.statistics().expert_load) == 2 * int(received.counts.sum())


def random_exchanges(rank, times=100):
    group, common, own_random = rank.group(10, 24, 400, 6), random.Random(0), random.Random(rank.number)
    for seed in range(times):
        tokens = [common.choice([0, 24, common.randrange(25)]) for _ in range(rank.count)]
        batches = rank.batches(tokens, 10, 8 * common.randint(1, 50), common.randint(1, 6), seed=seed)
        own, alignment = rank.own(batches), common.choice([None, 1, 4])
        time.sleep(max(0, own_random.uniform(-0.01, 0.005)))
        received = group.dispatch(**own, by_expert=bool(alignment), alignment=alignment or 1)
        time.sleep(max(0, own_random.uniform(-0.01, 0.005)))
        y = group.combine(received.x, received.route, terms="slots" if alignment else "ranks")
        check_received(received, group, batches, alignment=alignment)
        check_echo(y, group, own, 10, by_expert=bool(alignment))


def repeats(rank, times=100):
    group = rank.group(8, 1024, 64, 4)
    _, weights = make_layer(rank, group, 8, 64)
    own = rank.own(rank.batches(rank.cycle(1024), 8, 64, 4))
    first = ew.experts(**own, **weights, ep=group)
    assert_same_bits(
        torch.stack([ew.experts(**own, **weights, ep=group) for _ in range(times)]), first.expand(times, -1, -1)
    )

    own["x"] = (own["x"] > 0).bfloat16()
    received = group.dispatch(**own)
    rows = [received.x, torch.zeros_like(received.x)]
    first = group.combine(received.x, received.route)
    check_echo(first, group, own, 8)
    # Each buffer gets both kinds of rows, so that one read too early would show.
    wrong = sum(
        (group.combine(rows[n % 3 % 2], received.route) != first * (1 - n % 3 % 2)).sum() for n in range(10 * times)
    )
    assert wrong == 0


def overlaps(rank):
    torch.use_deterministic_algorithms(True)
    group = rank.group(7, 30, 72, 3)
    batches = [rank.batches(rank.cycle(30, 4, 17), 7, 72, 3, seed=seed) for seed in range(3)]
    own = [rank.own(batch) for batch in batches]
    first, second = (group.start_dispatch(**tokens) for tokens in own[:2])
    with pytest.raises(ValueError, match="2 exchanges are in flight"):
        group.start_dispatch(**own[2])
    back = group.start_combine(first.wait().x, first.wait().route)
    check_received(group.dispatch(**own[2]), group, batches[2])
    check_received(second.wait(), group, batches[1])
    check_received(first.wait(), group, batches[0])
    check_echo(back.wait(), group, own[0], 7)
    torch.use_deterministic_algorithms(False)


def two_streams(rank):
    group = rank.group(4, 30, 72, 3)
    batches = [rank.batches(rank.cycle(30, 17), 4, 72, 3, seed=seed) for seed in range(3)]
    own, side = [rank.own(batch) for batch in batches], torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    first = group.start_dispatch(**own[0])
    with torch.cuda.stream(side):
        torch.cuda._sleep(200_000_000)
        second = group.dispatch(**own[1])
    # The side stream has yet to receive the first, and the third must come after the second.
    early = dataclasses.replace(first.wait(), x=first.wait().x.clone())
    third = group.dispatch(**own[2])
    for received, batch in zip((early, second, third), batches, strict=True):
        check_received(received, group, batch)


def forgotten(rank):
    group, other = rank.group(4, 30, 72, 3), rank.group(4, 30, 72, 3)
    own = rank.own(rank.batches(rank.cycle(30, 17), 4, 72, 3))
    received, graph = group.dispatch(**own), torch.cuda.CUDAGraph()
    rows, route = received.x, weakref.ref(received.route)
    with torch.cuda.graph(graph):
        y = group.combine(rows, received.route)
        del other, received
    assert route() is not None
    graph.replay()
    check_echo(y, group, own, 4)
    group.close()
    assert route() is None


def compiled_order(rank):
    from torch._inductor import config

    # A cached graph would hide a change in what the operation declares.
    config.fx_graph_cache, config.compile_threads = False, 1
    tokens = [[2048, 8], [8, 2048]][rank.number]
    group = rank.group(4, 2048, 64, 2, timeout=150)
    first = make_layer(rank, group, 4, 64)[1]
    second = {name: weight.flip(1) for name, weight in first.items()}
    a, b = (rank.own(rank.batches([count] * 2, 4, 64, 2)) for count in tokens)

    def layers(a, b):
        u, v = ew.experts(**a, **first, ep=group), ew.experts(**b, **second, ep=group)
        return u, v.amax(0)

    want, compiled = layers(a, b), torch.compile(layers, fullgraph=True, mode="reduce-overhead")
    for _ in range(3):
        for got, wanted in zip(compiled(a, b), want, strict=True):
            assert_same_bits(got, wanted)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] or rank.device == "cpu"


def graphs(rank):
    group = rank.group(8, 4096, 1032, 8)
    whole, weights = make_layer(rank, group, 8, 1032)

    def batches(tokens, seed):
        return rank.batches([tokens] * rank.count, 8, 1032, 8, seed=seed)

    captured = []
    for tokens in (1, 8):
        own, graph = rank.own(batches(tokens, 0)), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            received = group.dispatch(**own, cast=True)
            captured.append((graph, own, received, ew.experts(**own, **weights, ep=group)))
    for seed in (1, 2):
        large = batches(4096, seed)
        received = group.dispatch(**rank.own(large))
        check_received(received, group, large)
        assert len(received.x) == received.offsets[-1], "sizes this large are exact"
        check_echo(group.combine(received.x, received.route), group, large[rank.number], 8)
        for graph, own, received, y in captured:
            fresh = batches(len(y), seed)
            for name, tensor in own.items():
                tensor.copy_(fresh[rank.number][name])
            graph.replay()
            check_received(received, group, fresh, fp8=True)
            assert_matches(y, reference.experts(**fresh[rank.number], **whole))


def pretrained(rank, folder):
    group = rank.group(checkpoints.E, 20, checkpoints.H, 2)
    layer = ew.MoE.from_pretrained(folder, layer=1, ep=group)
    alone = ew.MoE.from_pretrained(folder, layer=1, device=rank.device)
    layer.warm_up()
    assert_same_bits(layer.down.to_local(), alone.down[group.local_experts.start : group.local_experts.stop])
    x = Data(rank.device, seed=rank.number).normal([20, 0, 5][rank.number], checkpoints.H)
    torch.distributed.barrier()
    y = layer(x)
    assert_matches(y, alone(x).double())
    compiled = torch.compile(lambda x: (layer(2 * x), layer(x))[1], backend="aot_eager", fullgraph=True)
    group.timeout = 120
    assert_same_bits(compiled(x), y)
    with torch.inference_mode():
        assert_same_bits(layer(x), y)
        assert_same_bits(compiled(x), y)
    parallel, single = (x.clone().requires_grad_() for _ in range(2))
    # Checkpointing ends its second pass with an exception, which must not end the group.
    checkpoint(layer, parallel, use_reentrant=False).backward(y)
    alone(single).backward(y)
    assert_matches(parallel.grad, single.grad.double())
    with pytest.raises(ValueError, match="`ep` was made for 5 experts, but the layer has 4"):
        ew.MoE.from_pretrained(folder, layer=1, ep=rank.group(5, 20, checkpoints.H, 2))


def beyond_2_to_the_31(rank):
    tokens, hidden = [37450, 0][rank.number], 7168
    group = rank.group(4, 37450, hidden, 8, sizes="exact", timeout=120)
    assert group.window_bytes > 2**32
    x = torch.zeros(tokens, hidden, dtype=BF16, device=rank.device)
    last = Data(rank.device).normal(20, hidden)
    x[-20:] = last[: len(x)]
    ids = torch.tensor([2] + [3] * 7, device=rank.device).expand(tokens, -1)
    received = group.dispatch(x, ids, by_expert=True)
    if rank.number == 1:
        assert received.x.numel() > 2**31
        assert_same_bits(received.x[-140:], last.repeat_interleave(7, dim=0))
    y = group.combine(received.x, received.route, terms="slots")
    assert torch.equal(y[-40:], 8 * x[-40:])
    assert not y[:-20].any()
