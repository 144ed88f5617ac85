"""Runs a function on ranks that are processes, and works out what they must receive."""

import datetime
import math
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from contextlib import ExitStack
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from expertway._runtime import _tensors
from support.memory import Memory
from support.problems import BF16, Data
from support.reference import assert_same_bits

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["pytest", "torch._dynamo"])
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
PATIENCE = 200
# Topologies: the node of each rank.
PAIRS, SINGLES, UNEQUAL, INTERLEAVED = [0, 0, 1, 1], [0, 1, 2, 3], [0, 0, 1], [0, 1, 0, 1, 1]
_NCCL_OVER_LOOPBACK = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket", "NCCL_NET_PLUGIN": "none", "NCCL_RAS_ENABLE": "0"}

_NVSHMEM_ON_ONE_GPU = {"NVSHMEM_REMOTE_TRANSPORT": "none", "NVSHMEM_BOOTSTRAP_UID_SOCK_IFNAME": "lo"}


class Rank:
    """`nodes` has a label for each rank, and `members` each node's ranks, in the order of their lowest."""

    def __init__(self, number, count, device, nodes=None, process_group=None):
        self.number, self.count, self.device, self.process_group = number, count, device, process_group
        self.nodes = list(nodes or [0] * count)
        assert len(self.nodes) == count
        self.members = [[r for r in range(count) if self.nodes[r] == node] for node in dict.fromkeys(self.nodes)]
        self.remote = [r for r in range(count) if self.nodes[r] != self.nodes[number]]
        self.spans_nodes = bool(self.remote)
        self.kept, self.exits = {}, ExitStack()

    def keep(self, make):
        """Enters the context `make(self)`, and stays in it until another is asked for or the pool closes."""
        if make not in self.kept:
            self.exits.close()
            self.kept = {make: self.exits.enter_context(make(self))}
        return self.kept[make]

    def within(self, process_group):
        """This rank as a member of a smaller group."""
        nodes = [self.nodes[r] for r in dist.get_process_group_ranks(process_group)]
        return Rank(process_group.rank(), len(nodes), self.device, nodes, process_group)

    def domains(self, hybrid=True):
        """DeepEP's numbers of scale-out and of scale-up ranks."""
        borders = [r for r in range(1, self.count) if hybrid and self.nodes[r] != self.nodes[r - 1]]
        size = math.gcd(self.count, *borders)
        return self.count // size, size

    def cycle(self, *values):
        """One of `values` for each rank."""
        return [values[r % len(values)] for r in range(self.count)]

    def group(self, experts, max_tokens, hidden, top_k, **options):
        sizes = {"num_experts": experts, "max_tokens": max_tokens, "hidden": hidden, "top_k": top_k}
        group = ew.ExpertGroup(
            self.process_group,
            **sizes | {"device": self.device, "timeout": 10 if self.device == "cuda" else 60} | options,
        )
        group.made_by = self
        dist.barrier(self.process_group)
        return group

    def batches(self, tokens, experts, hidden, top_k, dtype=BF16, seed=0):
        """Every rank's `x`, `ids` and `topk_weights`, on the CPU. Some ids are unused, and some repeat."""
        data, batches = Data("cpu", dtype, seed), []
        for count in tokens:
            ids = torch.randint(-1, experts + 1, (count, top_k), generator=data.generator)
            ids[1::7] = ids[1::7, :1]
            batches.append(data.tokens(ids, hidden))
        return batches

    def own(self, batches):
        return {name: tensor.to(self.device) for name, tensor in batches[self.number].items()}

    def dies(self):
        if self.device == "cuda":
            torch.cuda.synchronize()
        os.kill(os.getpid(), signal.SIGKILL)


def _serve(rank, store, backend, jobs, results):
    """A rank's process. It ends after its last job or its first failure."""
    try:
        torch.set_num_threads(1)
        memory = Memory()
        _tensors.new_empty = lambda like, shape, **dtype: memory.poison(like.new_empty(shape, **dtype))
        _tensors.strided_allocator = memory.strided_allocator
        os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if rank.spans_nodes:
            # NCCL lets ranks share a GPU only if it takes them for different machines.
            os.environ |= _NCCL_OVER_LOOPBACK | _NVSHMEM_ON_ONE_GPU | {"NCCL_HOSTID": f"rank-{rank.number}"}
            os.environ["EXPERTWAY_NODE"] = str(rank.nodes[rank.number])
        patience = datetime.timedelta(seconds=PATIENCE)
        dist.init_process_group(backend, f"file://{store}", patience, world_size=rank.count, rank=rank.number)
        last = False
        while not last:
            body, arguments, last = jobs.recv()
            body(rank, *arguments)
            if rank.device == "cuda":
                assert torch.ones(1, device="cuda").item() == 1, "the CUDA context is lost"
            results.send(None)
    except BaseException:
        results.send(traceback.format_exc())


def _leave(rank):
    rank.exits.close()


class Pool:
    """Ranks that are processes, and run one function after another. After a failure, new processes take over."""

    context = _context

    def __init__(self):
        self.layout, self.ranks = None, []

    def run(self, ranks, device, body, *arguments, backend="gloo", last=False, killed=()):
        """Calls `body(rank, *arguments)` on every rank. `ranks` is their number, or a topology.

        With `last`, each process ends as soon as it returns. Only those in `killed` may end without returning.
        """
        layout = [0] * ranks if isinstance(ranks, int) else ranks, device, backend
        try:
            if layout != self.layout:
                self._start(*layout)
            for _, jobs, _ in self.ranks:
                jobs.send((body, arguments, last))
            deadline, failures = time.monotonic() + PATIENCE, []
            for number, (_, _, results) in enumerate(self.ranks):
                try:
                    outcome = results.recv() if results.poll(max(0, deadline - time.monotonic())) else "it hangs"
                except EOFError:
                    outcome = None if number in killed else "it has crashed"
                if outcome:
                    failures.append(f"rank {number}: {outcome}")
            assert not failures, "\n".join(failures)
        except BaseException:
            self.kill()
            raise
        if last:
            self.kill()

    def _start(self, nodes, device, backend):
        self.close()
        self.layout, self.folder = (nodes, device, backend), tempfile.TemporaryDirectory()
        for number in range(len(nodes)):
            (their_jobs, jobs), (results, their_results) = _context.Pipe(duplex=False), _context.Pipe(duplex=False)
            rank, store = Rank(number, len(nodes), device, nodes), f"{self.folder.name}/store"
            process = self.context.Process(target=_serve, args=(rank, store, backend, their_jobs, their_results))
            with their_jobs, their_results:
                process.start()
            self.ranks.append((process, jobs, results))

    def close(self):
        """Lets each rank leave the context that it keeps, and end."""
        if self.layout:
            nodes, device, backend = self.layout
            self.run(nodes, device, _leave, backend=backend, last=True)

    def kill(self):
        for process, _, _ in self.ranks:
            process.kill()
            process.join()
        if self.layout:
            self.folder.cleanup()
        self.layout, self.ranks = None, []


def on_ranks(ranks, device, body, *arguments, **options):
    """As `Pool.run`, in processes that serve only this call."""
    Pool().run(ranks, device, body, *arguments, last=True, **options)


def with_collectives(pool, ranks, device, body, *arguments):
    """PyTorch's own collectives on a GPU need NCCL, and that needs each rank to pass for a machine."""
    if device == "cuda":
        pool(list(range(ranks)), device, body, *arguments, backend="cpu:gloo,cuda:nccl")
    else:
        pool(ranks, device, body, *arguments)


def one_sided(rank, body, *arguments):
    """Runs `body` with NVSHMEM as the default transport or, on the CPU, with its simulation."""
    with mock.patch.dict(os.environ, EXPERTWAY_TRANSPORT="nvshmem" if rank.device == "cuda" else "simulated"):
        body(rank, *arguments)


def label(value):
    """The part of a test's id for a topology or a check."""
    if isinstance(value, list):
        return "".join(map(str, value))
    if isinstance(value, partial):
        return label(value.keywords.get("check", value.func))
    return getattr(value, "__name__", None)


def topologies(*all_ranks):
    return pytest.mark.parametrize("ranks", all_ranks, ids=label)


def each_check(*launches):
    """Gives a test its `ranks` and `check`. Each launch is ranks, a list of checks, and any marks."""
    cases = [pytest.param(ranks, check, marks=marks) for ranks, checks, *marks in launches for check in checks]
    return pytest.mark.parametrize(("ranks", "check"), cases, ids=label)


def cast(x):
    """FP8 rows, and a scale for each 128 elements."""
    blocks = x.float().split(128, dim=1)
    largest = [block.abs().amax(dim=1, keepdim=True).clamp(min=1e-4) for block in blocks]
    rows = torch.cat(
        [block * torch.full_like(most, 448).div(most) for block, most in zip(blocks, largest, strict=True)], 1
    )
    return rows.clamp(-448, 448).to(torch.float8_e4m3fn), torch.cat(largest, 1) * torch.tensor(1 / 448)


def check_received(received, group, batches, *, alignment=None, fp8=False):
    """Bit for bit. With worst-case sizes, the rows past those in use must be zeros that name no slots."""
    group.check()
    x, ids, weights = (torch.cat([batch[name] for batch in batches]) for name in ("x", "ids", "topk_weights"))
    experts = group.local_experts
    here = (ids >= experts.start) & (ids < experts.stop)
    want = dict(zip(("x", "scales"), cast(x), strict=True)) if fp8 else {"x": x}
    want = {name: tensor.view(_INTEGERS[tensor.element_size()]) for name, tensor in want.items()}
    if alignment is None:
        want |= {"ids": torch.where(here, ids - experts.start, -1), "topk_weights": torch.where(here, weights, 0)}
        want = {name: tensor[here.any(dim=1)] for name, tensor in want.items()}
        sizes = [int(part.sum()) for part in here.any(dim=1).split([len(batch["x"]) for batch in batches])]
    else:
        parts = [
            {name: t[(ids == e).nonzero()[:, 0]] for name, t in want.items()} | {"topk_weights": weights[ids == e]}
            for e in experts
        ]
        sizes = [len(part["x"]) + -len(part["x"]) % alignment for part in parts]
        want = {
            name: torch.cat([t for part, size in zip(parts, sizes, strict=True) for t in _padded(part[name], size)])
            for name in parts[0]
        }
    assert received.counts.tolist() == [int((ids == e).sum()) for e in experts]
    assert received.offsets.tolist() == [0, *torch.tensor(sizes).cumsum(0).tolist()]
    assert received.x.dtype == (torch.float8_e4m3fn if fp8 else x.dtype)
    for name in ("x", "scales", "ids", "topk_weights"):
        got = getattr(received, name)
        assert (got is not None) == (name in want)
        if got is not None:
            assert torch.equal(got[: sum(sizes)].cpu().view(want[name].dtype), want[name]), name
            assert name == "ids" or not got[sum(sizes) :].view(want[name].dtype).any(), name
    assert received.ids is None or (received.ids[sum(sizes) :] == -1).all()


def _padded(rows, size):
    return rows, rows.new_zeros(size - len(rows), *rows.shape[1:])


def check_echo(y, group, batch, experts, *, by_expert=False, masked=()):
    """`y` is what combine gives when every rank sends back the rows that it received, as one partial sum each."""
    group.check()
    owners = torch.arange(experts) // -(-experts // group.ranks)
    live = [torch.isin(batch["ids"].cpu(), (owners == r).nonzero()) & (r not in masked) for r in range(group.ranks)]
    copies = torch.stack([slots.sum(dim=1) if by_expert else slots.any(dim=1).int() for slots in live])
    x, nodes = batch["x"].cpu().float(), [list(range(group.ranks))] if by_expert else group.made_by.members
    partial_sums = [(0.0 + x * copies[node].sum(dim=0)[:, None]).to(y.dtype).float() for node in nodes]
    assert_same_bits(y.cpu(), sum(partial_sums).to(y.dtype))
