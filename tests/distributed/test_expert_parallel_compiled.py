"""A layer that trains across ranks, compiled with no graph break, against the same layer in eager code."""

import gc
import itertools
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import expertway as ew
from expertway.distributed import _compiled
from expertway.distributed._exchange import Combine, Dispatch
from support import lora, reference, two_layers
from support.problems import BF16, Data
from support.ranks import UNEQUAL, each_check, with_collectives
from support.reference import TOLERANCE, assert_gradients_match, assert_same_bits

# Three ranks hold 2, 2 and 0 experts.
E, H, I, K = 4, 64, 32, 2
EVERY = ("x", "topk_weights", "gate_up", "down", "gate_up_bias", "down_bias")


def compiled(function, backend="aot_eager", **options):
    from torch._inductor import config

    # A cached graph would hide a change in what the operations declare.
    config.fx_graph_cache, config.compile_threads = False, 1
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def group(rank, **options):
    return rank.group(E, 40, H, K, **{"timeout": 180} | options)


def inputs(rank, ep, tokens, seed=0, biases=True):
    layer = Data("cpu", BF16, seed).layer(0, H, I, E, 1, biases=biases)
    own = slice(ep.local_experts.start, ep.local_experts.stop)
    weights = {name: layer[name][own].to(rank.device) for name in EVERY[2:] if name in layer}
    return rank.own(rank.batches(tokens, E, H, K, seed=seed)) | weights


@contextmanager
def exchanges():
    """The kind of each exchange, with the label and the layer of a dispatch."""
    found, dispatch, combine = [], Dispatch.send, Combine.send

    def send_dispatch(call, group, extras):
        found.append(("dispatch", extras.label, extras.layer))
        return dispatch(call, group, extras)

    def send_combine(call, *arguments):
        found.append(("combine",))
        return combine(call, *arguments)

    with mock.patch.object(Dispatch, "send", send_dispatch), mock.patch.object(Combine, "send", send_combine):
        yield found


def step(function, layers, trained=EVERY):
    """The results and the gradients, and the exchanges that gave them."""
    layers = [
        {name: tensor.detach().requires_grad_(name in trained) for name, tensor in layer.items()} for layer in layers
    ]
    with exchanges() as order:
        results = function(*layers)
        torch.autograd.backward(results, [y.detach().flip(-1) for y in results])
    return [y.detach() for y in results] + [
        each[name].grad for each in layers for name in trained if name in each
    ], order


def assert_same(got, want):
    for tensor, wanted in zip(got, want, strict=True):
        assert_same_bits(tensor, wanted)


def assert_as_eager(function, layers, trained=EVERY, fast=None):
    # Plain weights are told apart from their second call on.
    step(function, layers, trained)
    (want, order), (got, own_order) = (step(each, layers, trained) for each in (function, fast or compiled(function)))
    assert_same(got, want)
    assert own_order == order


def scaled(ep, layer, **options):
    return [2 * ew.experts(**{**layer, "x": layer["x"] / 2}, ep=ep, **options)]


def gradients(rank):
    """The same compiled function meets other batches, and none."""
    for sizes in ("exact", "worst"):
        with group(rank, sizes=sizes) as ep:
            fast = compiled(function := partial(scaled, ep))
            for tokens in [(40, 0, 9), (1, 33, 0)] if sizes == "exact" else [(0, 7, 9)]:
                assert_as_eager(function, [inputs(rank, ep, rank.cycle(*tokens))], fast=fast)


def frozen_parts(rank):
    with group(rank) as ep:
        layer = inputs(rank, ep, rank.cycle(40, 0, 9))
        layer["topk_weights"], layer["down"] = layer["topk_weights"].to(BF16), layer["down"].mT.contiguous().mT
        for trained in (["x"], ["topk_weights"], ["down"]):
            assert_as_eager(partial(scaled, ep), [layer], trained)


def other_formats(rank):
    def quantized(layer):
        return scaled(ep, {**layer, **weights})

    def autocast(layer):
        with torch.autocast(rank.device, BF16):
            return scaled(ep, layer)

    with group(rank) as ep:
        layer = inputs(rank, ep, rank.cycle(40, 0, 9), biases=False)
        weights = {name: ew.quantize(layer[name], "int4", group_size=32) for name in ("gate_up", "down")}
        assert_as_eager(quantized, [layer], EVERY[:2])
        assert_as_eager(autocast, [{name: each.float() if name in EVERY else each for name, each in layer.items()}])
        assert_as_eager(function := partial(scaled, ep, recipe=ew.Recipe("block")), [layer])
        with torch.no_grad():
            assert_same(compiled(function)(layer), function(layer))


def beside_eager_ranks(rank):
    with group(rank) as ep:
        function = partial(scaled, ep)
        layers = [inputs(rank, ep, rank.cycle(40, 9))]
        assert_as_eager(function, layers, fast=function if rank.number else compiled(function))


def with_lora(rank, format=None):
    """Against float64 with merged weights, on the tokens of all ranks. Then only the factors train."""

    def function(layer):
        return [lora.experts(**layer, **frozen, scale=(0.75, 1.5), ep=ep)]

    tokens, data = rank.cycle(40, 0, 9), Data("cpu", BF16)
    batches, layer = rank.batches(tokens, E, H, K), data.layer(0, H, I, E, 1)
    weights = {name: layer[name] for name in lora.WEIGHTS} | lora.factors(data, layer, (5, 17))
    with group(rank) as ep:
        held = slice(ep.local_experts.start, ep.local_experts.stop)
        own, frozen = rank.own(batches) | {name: w[held].to(rank.device) for name, w in weights.items()}, {}
        for name in lora.WEIGHTS if format else ():
            frozen[name] = ew.quantize(own.pop(name), format, group_size=32)
            weights[name] = ew.quantize(weights[name], format, group_size=32).dequantize()
        trained = [name for name in (*EVERY, *lora.FACTORS) if name in own]
        (y, *grads), _ = step(function, [own], trained)

        results = [None] * rank.count
        dist.all_gather_object(results, y.cpu())
        every = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]} | weights
        want = reference.gradients(lora.merged, every | {"scale": (0.75, 1.5)}, torch.cat(results).flip(-1))
        mine = slice(sum(tokens[: rank.number]), sum(tokens[: rank.number + 1]))
        want = {name: want[name][held if name in weights else mine] for name in trained}
        assert_gradients_match(dict(zip(trained, grads, strict=True)), want, TOLERANCE[BF16])

        assert_as_eager(function, [own], trained)
        assert_as_eager(function, [own], lora.FACTORS)


def with_lora_on_int4(rank):
    with_lora(rank, "int4")


def selective(policy):
    return {"context_fn": partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)}


def checkpointed(rank, backend="aot_eager"):
    """The square needs the layer's result again. Nothing of the rows that arrived is kept until the backward pass."""

    def block(layer):
        return scaled(ep, layer)[0].square()

    def function(layer):
        return [checkpoint(block, layer, use_reentrant=False, **options)]

    def watched(layer):
        result = fast(layer)
        assert len(_compiled._kept) == kept
        return result

    with group(rank) as ep:
        layers = [inputs(rank, ep, rank.cycle(40, 0, 9))]
        want, _ = step(lambda layer: [block(layer)], layers)
        policies = [(selective(CheckpointPolicy.PREFER_RECOMPUTE), 0), (selective(CheckpointPolicy.MUST_SAVE), 1)]
        for options, kept in [({}, 0), *policies]:  # noqa: B007 - the functions above read them
            fast = compiled(function, backend)
            gc.collect()
            got, order = step(watched, layers)
            assert_same(got, want)
            kinds = ["dispatch", "combine", *["dispatch"] * (1 - kept), "dispatch", "combine"]
            assert [each[0] for each in order] == kinds and not _compiled._kept

        # Checkpointing outside the graph drops the ticket, and runs the graph again.
        block, options, kept, fast = compiled(block, backend), {}, 0, function
        assert_same(step(watched, layers)[0], want)


def a_frozen_layer_is_not_repeated(rank):
    def function(layer, gain):
        return checkpoint(lambda: scaled(ep, layer)[0] * gain, use_reentrant=False)

    with group(rank) as ep:
        layer, gain = inputs(rank, ep, rank.cycle(40, 9)), torch.ones(H, device=rank.device, requires_grad=True)
        y = compiled(function)(layer, gain)
        with mock.patch.object(ep, "_run_layer", side_effect=AssertionError):
            y.sum().backward()
        torch.testing.assert_close(gain.grad, y.detach().sum(dim=0))


def twice_backward(rank):
    """Two forward passes are pending, and each graph is kept for a second backward pass."""
    with group(rank) as ep:
        fast, layers = compiled(partial(scaled, ep)), [inputs(rank, ep, rank.cycle(9), seed) for seed in (0, 1)]
        found = []
        for function in (partial(scaled, ep), fast):
            leaves = [layer["x"].clone().requires_grad_() for layer in layers]
            results = [function(layer | {"x": x})[0] for layer, x in zip(layers, leaves, strict=True)]
            for y in results * 2:
                y.backward(y.detach(), retain_graph=True)
            found.append([x.grad for x in leaves])
        assert_same(*found)


def in_order(rank, recomputes=False, **options):
    """Independent layers, which Inductor would order by their sizes. The last is frozen, and so is inference."""

    def function(*layers):
        run = partial(checkpoint, scaled, use_reentrant=False) if recomputes else scaled
        with torch.no_grad():
            frozen = scaled(ep, layers[0])[0]
        first, second, third = (run(ep, layer)[0] for layer in layers)
        return [first + frozen, second[:4] * 2, third * 2]

    sizes = [[2048, 8, 300], [8, 2048, 9], [300, 9, 2048]]
    with rank.group(E, 2048, H, K, timeout=180) as ep:
        layers = [inputs(rank, ep, tokens[: rank.count], seed, biases=False) for seed, tokens in enumerate(sizes)]
        step(function, layers)
        want, order = step(function, layers)
        fast = compiled(function, "inductor", **options)
        for _ in range(3):
            got, own_order = step(fast, layers)
            assert_same(got, want)
            if "mode" in options:
                # CUDA graphs copy weights that are no parameters, which gives their layers other numbers.
                assert [each[:2] for each in own_order] == [each[:2] for each in order]
            else:
                # Eager code repeats a dispatch after the gradient's, and compiled code before it.
                assert own_order == order or (recomputes and of_layers(own_order) == of_layers(order))


def of_layers(order):
    return [each for each in order if each[0] == "combine" or each[2]]


def chained(rank):
    """In each pass, every layer depends on the one before it, so no compiler may swap two, whatever their sizes."""
    from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
    from torch._dynamo.backends.common import aot_autograd

    def inspect(module, _):
        earlier, calls = {}, []
        for node in module.graph.nodes:
            earlier[node] = {each for given in node.all_input_nodes for each in (given, *earlier[given])}
            calls += [node] if "expertway.expert_parallel" in f"{node.target} {node.args[:2]}" else []
        found.append([first in earlier[second] for first, second in itertools.pairwise(calls)])
        return make_boxed_func(module)

    def function(first, second):
        with torch.no_grad():
            frozen = scaled(ep, first)[0]
        return [scaled(ep, first)[0] + frozen, *checkpoint(scaled, ep, second, use_reentrant=False)]

    found, backend = [], aot_autograd(fw_compiler=inspect, partition_fn=min_cut_rematerialization_partition)
    with group(rank) as ep:
        step(compiled(function, backend), [inputs(rank, ep, rank.cycle(9, 0), seed) for seed in (0, 1)])
    assert found == [[True, True], [True]]


def faults(rank):
    """Rank 0 is at fault."""
    with group(rank) as ep:
        layer = inputs(rank, ep, rank.cycle(9))
        with pytest.raises(ew.Error, match="tracks gradients for"):
            step(compiled(partial(scaled, ep)), [layer], ["x"] if rank.number else ["down"])
            ep.check()
        dist.barrier()
    with group(rank) as ep:
        fast = compiled(partial(scaled, ep))
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.detach if rank.number else torch.clone, lambda t: t)
        with pytest.raises(ew.Error, match="a hook has copied the tensors"), hooks:
            step(fast, [layer])
            ep.check()
        dist.barrier()


slow = pytest.mark.slow


@each_check(
    (3, [gradients, checkpointed, with_lora]),
    (3, [chained, frozen_parts, other_formats, with_lora_on_int4], slow),
    (3, [a_frozen_layer_is_not_repeated, twice_backward, beside_eager_ranks, faults], slow),
    (UNEQUAL, [gradients], slow),
)
def test_layers(pool, device, ranks, check):
    pool(ranks, device, check)


@slow
@pytest.mark.parametrize(
    "check",
    [in_order, partial(in_order, recomputes=True), partial(checkpointed, backend="inductor")],
    ids=["in_order", "in_order_checkpointed", "checkpointed"],
)
def test_inductor(pool, device, check):
    pool(3, device, check)


@pytest.mark.cuda
def test_inductor_leaves_the_layer_out_of_its_cuda_graphs(pool):
    pool(2, "cuda", partial(in_order, mode="reduce-overhead"))


@mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024)
def whole_model(rank, folder, wrapper, backend):
    """Loading with `assign` takes the hooks that average the experts' gradients away, after the first compiled step."""
    alone = two_layers.model(folder, rank.device)
    two_layers.loss(alone, 0, rank.device).backward()
    with rank.group(E, two_layers.TOKENS, two_layers.H, K, timeout=180) as ep:
        wrapped = model = two_layers.model(folder, rank.device, ep=ep)
        if wrapper == "ddp":
            # The compiler cuts the graph wherever a bucket ends.
            wrapped = DistributedDataParallel(compiled(model, backend), bucket_cap_mb=0.004)
        else:
            blocks, mesh = [compiled(block, backend) for block in model], init_device_mesh(rank.device, (rank.count,))
            wrapped = torch.nn.Sequential(*(ew.fully_shard(block, mesh=mesh) for block in blocks))
            ew.fully_shard(wrapped, mesh=mesh)
        for _ in range(2):
            model.zero_grad()
            two_layers.loss(wrapped, 0, rank.device, rank.number, rank.count).backward()
            for got, want in zip(model.parameters(), alone.parameters(), strict=True):
                assert isinstance(got.grad, ew.ExpertTensor) == isinstance(got, ew.ExpertTensor)
                if rank.device == "cuda" and want.dim() > 1:
                    assert_gradients_match({"down": two_layers.whole(got.grad)}, {"down": want.grad.double()}, 1e-2)
                else:
                    two_layers.assert_close(two_layers.whole(got.grad), want.grad, rank.device)
            experts = {key: each.clone() for key, each in model.state_dict().items() if key.endswith("moe.down")}
            model.load_state_dict(experts, strict=False, assign=True)


@slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_model_of_moe_layers_follows_one_process(pool, tmp_path, device, wrapper, backend):
    with_collectives(pool, 3, device, whole_model, two_layers.write(tmp_path, E), wrapper, backend)
