"""An expert-parallel layer's gradients, and a model that trains under FSDP2."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import expertway as ew
from expertway._runtime import _tensors
from support import reference
from support.problems import BF16, F16, F32, Data
from support.ranks import UNEQUAL, each_check, on_ranks
from support.reference import TOLERANCE, assert_gradients_match, assert_matches, assert_same_bits

E, H, I, K = 7, 80, 48, 3
OF_TOKENS, OF_EXPERTS = ("x", "topk_weights"), ("gate_up", "down", "gate_up_bias", "down_bias")


class Step:
    """One rank's part in a forward and a backward pass. No token names the last `idle` experts."""

    def __init__(self, rank, group, tokens, dtype=BF16, *, idle=0, biases=True, seed=0):
        self.group, self.dtype, self.idle = group, dtype, idle
        self.batches = rank.batches(tokens, E, H, K, dtype, seed)
        for number, batch in enumerate(self.batches):
            batch["ids"][batch["ids"] >= E - idle] = -1
            batch["grad"] = Data("cpu", dtype, 100 + number).normal(*batch["x"].shape)
        layer = Data("cpu", dtype).layer(0, H, I, E, 1, biases=biases)
        self.whole = {name: layer[name] for name in OF_EXPERTS if name in layer}
        self.held = slice(group.local_experts.start, group.local_experts.stop)
        self.tokens = slice(sum(tokens[: rank.number]), sum(tokens[: rank.number + 1]))
        self.own = rank.own(self.batches) | {name: w[self.held].to(rank.device) for name, w in self.whole.items()}
        self.grad = self.own.pop("grad")

    def run(self, trained=OF_TOKENS + OF_EXPERTS, layer=ew.experts, **options):
        """The result, as "y", and the gradients."""
        leaves = {name: self.own[name].detach().requires_grad_() for name in trained if name in self.own}
        y = layer(**self.own | leaves | options, ep=self.group)
        y.backward(self.grad)
        return {"y": y.detach()} | {name: leaf.grad for name, leaf in leaves.items()}

    def every(self):
        return {name: torch.cat([batch[name] for batch in self.batches]) for name in self.batches[0]}

    def alone(self, held, trained, layer):
        """The same from only the experts `held`, on the tokens of all ranks and with no exchange."""
        every = self.every() | {name: weight[held] for name, weight in self.whole.items()}
        every = {name: tensor.to(self.group.device).requires_grad_(name in trained) for name, tensor in every.items()}
        ids, grad = every.pop("ids") - int(held[0]), every.pop("grad")
        y = layer(ids=ids.clamp(max=len(held)), **every)
        y.backward(grad)
        results = {"y": y.detach()} | {name: every[name].grad for name in trained}
        return {name: (t if name in OF_EXPERTS else t[self.tokens]).cpu().double() for name, t in results.items()}

    @functools.cached_property
    def want(self):
        """The same from the whole layer, on the tokens of all ranks."""
        layer = self.every() | self.whole
        grads = reference.gradients(reference.experts, layer, layer.pop("grad"))
        parts = {name: grad[self.held if name in OF_EXPERTS else self.tokens] for name, grad in grads.items()}
        return parts | {"y": reference.experts(**layer)[self.tokens]}

    def check(self, got):
        """An idle expert's gradient has an RMS of 0, and so must be exactly 0."""
        self.group.check()
        assert_gradients_match(got, self.want, TOLERANCE[self.dtype])


def assert_same(got, want):
    for name, tensor in got.items():
        assert_same_bits(tensor, want[name])


def gradients(rank):
    """The timeout is long because a rank that has no rows waits while another compiles its kernels."""
    for sizes, most, dtype in (("worst", 40, BF16), ("exact", 16, F16)):
        with rank.group(E, most, H, K, sizes=sizes, timeout=60) as group:
            for tokens, idle in [
                (rank.cycle(40, 33, 0), 1),
                (rank.cycle(40, 33, 7), E - 2),
                ([1] + [0] * (rank.count - 1), 0),
                ([0] * rank.count, 0),
            ]:
                step = Step(rank, group, tokens, dtype, idle=idle)
                step.check(got := step.run())
                assert_same_bits(got["y"], ew.experts(**step.own, ep=group))


def one_token(rank):
    """Exact sizes leave so few rows that a GEMM could go to another kernel, which sums in another order."""
    results = []
    for sizes in ("worst", "exact"):
        with rank.group(E, 40, H, K, sizes=sizes, timeout=60) as group:
            step = Step(rank, group, [1] + [0] * (rank.count - 1), seed=1)
            step.own |= {name: step.own[name].mT.contiguous().mT for name in ("gate_up", "down")}
            results.append(step.run())
    assert_same(*results)


def frozen_parts(rank):
    with rank.group(E, 40, H, K) as group:
        step = Step(rank, group, rank.cycle(40, 9, 0))
        whole = step.run()
        for trained in (["x"], ["topk_weights"], ["down"], OF_EXPERTS, [*OF_TOKENS, *OF_EXPERTS[: rank.number]]):
            step.check(got := step.run(trained))
            assert_same_bits(got["y"], whole["y"])


def repeats(rank):
    with rank.group(E, 40, H, K, sizes="worst") as group:
        step = Step(rank, group, rank.cycle(40, 9))
        with mock.patch.object(_tensors, "new_empty", torch.Tensor.new_zeros):
            clean = step.run()
        for _ in range(100 if rank.count == 2 else 2):
            assert_same(step.run(), clean)


def saved_for_backward(rank):
    with rank.group(E, 40, H, K, sizes="exact") as group:
        step, saved = Step(rank, group, rank.cycle(40, 9), biases=False), {}
        received = group.dispatch(step.own["x"], step.own["ids"])
        rows, slots = len(received.x), int(received.counts.sum())

        def keep(tensor):
            saved[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            got = step.run()
        step.check(got)
        for name in OF_EXPERTS[:2]:
            saved.pop(step.own[name].untyped_storage().data_ptr())
        values = sum(tensor.untyped_storage().nbytes() // 2 for tensor in saved.values() if tensor.dtype == BF16)
        assert values == rows * H + 2 * slots * I
        assert all(tensor.numel() <= max(rows * K, E) for tensor in saved.values() if tensor.dtype != BF16)


def in_fp8(rank):
    """A rank's partial sum, and its scales, are those of one device that runs that rank's experts on all tokens."""

    def quantized(*, gate_up, down, **others):
        return ew.experts(gate_up=ew.quantize(gate_up, "fp8"), down=ew.quantize(down, "fp8"), **others)

    def with_recipe(scaling, **arguments):
        recipes.append(ew.Recipe(scaling))
        return ew.experts(**arguments, recipe=recipes[-1])

    recipes, every = [], OF_TOKENS + OF_EXPERTS[:2]
    cases = [(functools.partial(with_recipe, scaling), every) for scaling in ("block", "current", "delayed")]
    with rank.group(E, 40, H, K, sizes="worst", timeout=60) as group:
        for layer, trained in [*cases, (quantized, OF_TOKENS)]:
            step = Step(rank, group, rank.cycle(40, 9, 0), biases=False, idle=1)
            sums = [step.alone(held, trained, layer) for held in torch.arange(E).chunk(rank.count)]
            step.want = sums[rank.number] | {name: sum(each[name] for each in sums) for name in ("y", *OF_TOKENS)}
            step.check(step.run(trained, layer))
        whole = {name: weight.to(rank.device) for name, weight in step.whole.items()}
        assert_matches(quantized(**step.own, ep=group), quantized(**step.own | whole).double())


def checkpointed(reentrant, *, ep, **tensors):
    """Unless it is reentrant, the second pass stops at the last saved tensor, which lies between the two exchanges."""

    def layer(*values):
        return ew.experts(**dict(zip(tensors, values, strict=True)), ep=ep)

    return checkpoint(layer, *tensors.values(), use_reentrant=reentrant)


def autocast(*, ep, ids, **tensors):
    with torch.autocast(ep.device.type, BF16):
        return ew.experts(ids=ids, **{name: tensor.float() for name, tensor in tensors.items()}, ep=ep)


def within_pytorch(rank):
    with rank.group(E, 40, H, K) as group:
        step = Step(rank, group, rank.cycle(40, 0, 9), biases=False)
        want = step.run()
        for layer in (functools.partial(checkpointed, True), functools.partial(checkpointed, False), autocast):
            assert_same(step.run(layer=layer), want)


def compiled(rank):
    def layer(x, **others):
        return -ew.experts(-x, **others)

    with rank.group(E, 40, H, K, timeout=150) as group:
        step = Step(rank, group, rank.cycle(40, 9))
        assert_same(step.run(layer=torch.compile(layer, backend="aot_eager")), step.run(layer=layer))


def refusals(rank):
    """Rank 0 is at fault."""
    for message, ours, theirs in [
        (
            "must hold this rank's",
            lambda step: step.run(down=step.own["down"][1:], gate_up=step.own["gate_up"][1:]),
            (),
        ),
        ("`down` has shape", lambda step: step.run(down=step.own["down"][:, 8:]), ()),
        ("tracks gradients for its experts", lambda step: step.run(OF_EXPERTS), ()),
        ("tracks gradients for its experts", lambda step: ew.experts(**step.own, ep=step.group), (OF_EXPERTS,)),
    ]:
        with rank.group(E, 8, H, K) as group:
            step = Step(rank, group, rank.cycle(8), biases=False)
            with pytest.raises((ValueError, ew.Error), match=message):
                step.run(*theirs) if rank.number else ours(step)
                group.check()
            dist.barrier()


def graph(rank):
    with rank.group(E, 40, H, K, timeout=60) as group:
        step, graph = Step(rank, group, rank.cycle(40, 9)), torch.cuda.CUDAGraph()
        step.run()
        with torch.cuda.graph(graph):
            got = step.run()
        for seed in (1, 2):
            fresh = Step(rank, group, rank.cycle(40, 9), seed=seed)
            for name, tensor in step.own.items():
                tensor.copy_(fresh.own[name])
            graph.replay()
            fresh.check(got)


CHECKS = [gradients, one_token, frozen_parts, saved_for_backward, in_fp8, within_pytorch, refusals, repeats]


@each_check((2, [*CHECKS, compiled]), (3, CHECKS), (UNEQUAL, CHECKS))
def test_layers(pool, device, ranks, check):
    pool(ranks, device, check)


@pytest.mark.cuda
def test_a_step_replays_in_a_graph():
    on_ranks(2, "cuda", graph)


class Block(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.router, self.ep = nn.Parameter(data.weights(E, H)), None
        self.gate_up, self.down = nn.Parameter(data.weights(E, 2 * I, H)), nn.Parameter(data.weights(E, H, I))

    def forward(self, x):
        return x + ew.experts(x, *ew.route(ew.linear(x, self.router), K), self.gate_up, self.down, ep=self.ep)

    def shard(self, ep):
        self.ep, held = ep, slice(ep.local_experts.start, ep.local_experts.stop)
        self.gate_up, self.down = (nn.Parameter(w.detach()[held].clone()) for w in (self.gate_up, self.down))
        for weight in (self.gate_up, self.down):
            weight.register_hook(lambda grad: grad / ep.ranks)
        return {self.gate_up, self.down}


def train(model, batches):
    """By plain SGD, since Adam would hide a gradient of the wrong size."""
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, foreach=False)
    for x in batches:
        optimizer.zero_grad()
        (model(x) - x.flip(1)).square().mean().backward()
        optimizer.step()
    return model


def under_fsdp(rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, init_device_mesh

    data, mesh = Data("cpu", F32), init_device_mesh("cpu", (rank.count,))
    start, batches = nn.Sequential(Block(data), Block(data)), data.normal(5, rank.count, 32, H)
    alone = train(copy.deepcopy(start), batches.flatten(1, 2))
    with rank.group(E, 32, H, K) as group:
        for ep in (None, group):
            model = copy.deepcopy(start)
            sharded = {weight for block in model if ep for weight in block.shard(ep)}
            for module in (*model, model):
                fully_shard(module, mesh=mesh, ignored_params=sharded)
            train(model, batches[:, rank.number])
            for got, want, first in zip(model.parameters(), alone.parameters(), start.parameters(), strict=True):
                assert isinstance(got, DTensor) == (got not in sharded)
                held = slice(ep.local_experts.start, ep.local_experts.stop) if got in sharded else slice(None)
                got = got if got in sharded else got.full_tensor()
                assert_matches(got - first[held], (want.double() - first)[held].detach())


@pytest.mark.cpu
def test_training_under_fsdp_follows_one_process():
    on_ranks(2, "cpu", under_fsdp)
