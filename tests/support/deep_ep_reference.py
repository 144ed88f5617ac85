"""What the tests of `expertway.deep_ep` send, and what must come of it. References are computed on the CPU."""

import functools
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F

from support.problems import BF16, Data
from support.ranks import Rank, cast
from support.reference import assert_same_bits

FP8, MIB = torch.float8_e4m3fn, 2**20
NAP, LONG_SLEEP = 100_000_000, 1_000_000_000  # GPU cycles


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def uneven(ranks):
    return tuple((37, 21, 0, 1, 33, 16, 7, 2)[r % 8] for r in range(ranks))


@functools.lru_cache(8)
def batches(tokens, experts, hidden, top_k, seed=0):
    """A batch for each count in the tuple `tokens`. Ids are distinct or -1, and some tokens have only -1. Read only."""
    data, result = Data("cpu", seed=int(seed)), []
    for count in tokens:
        ids = data.ids(count, experts, top_k)
        ids[torch.rand(ids.shape, generator=data.generator) < 0.15] = -1
        ids[2::9] = -1
        batch = Batch(*data.tokens(ids, hidden).values())
        batch.weights[::2] = batch.weights[::2, :1].clone()  # so that weighted `partial_sums` cancel too
        result.append(batch)
    return tuple(result)


@functools.lru_cache(64)
def partial_sums(rows, hidden, *seeds):
    """Rows to add up. Odd columns hold huge values that cancel, so a float32 sum shows its order. Read only."""
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    values = torch.randn(rows, hidden, generator=generator)
    huge = (values.abs() < 0.8) & (torch.arange(hidden) % 2 == 1)
    return torch.where(huge, values.sign() * 201 * 2**19, values).to(BF16)


def random_bits(rows, width, dtype, *seeds):
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    values = torch.randint(256, (rows * width * dtype.itemsize,), dtype=torch.uint8, generator=generator)
    return values.view(dtype).view(rows, width)


def goes_to(ids, experts, ranks):
    """bool [T, R]"""
    return ((ids // (experts // ranks))[:, :, None] == torch.arange(ranks)).any(dim=1)


def local_ids(ids, experts, ranks, rank):
    held = experts // ranks
    return torch.where(ids // held == rank, ids % held, -1)


def arrivals(tensors, chosen):
    """The rows `chosen[s]` of each source's `tensors[s]`: by source, and then by token."""
    whole = torch.cat([t.view(torch.uint8) if t.dtype == FP8 else t for t in tensors])
    return whole[torch.cat(list(chosen))].view(tensors[0].dtype)


def up(count, multiple):
    return count + -count % multiple


def padded(rows, count):
    """`rows`, and then NaN up to `count` rows."""
    return torch.cat([rows, rows.new_full((count - len(rows), *rows.shape[1:]), torch.nan)])


def fused_multiply_add(a, b, c):
    """float32 a * b + c, rounded once: the product is exact in float64, and the sum is first rounded to odd."""
    product, c = a.double() * b.double(), c.double()
    total = product + c
    part = total - product
    lost = (product - (total - part)) + (c - part)
    even = total.view(torch.int64) % 2 == 0
    return torch.where((lost != 0) & even, total.nextafter(lost * torch.inf), total).float()


def cast_as(x, round_scale=False, use_ue8m0=False):
    """`cast`, or its variants with scales that are powers of two."""
    rows, scales = cast(x)
    if not round_scale:
        return rows, scales
    fraction, exponent = torch.frexp(scales)
    byte = exponent - (fraction == 0.5).int() + 127
    scales = (byte << 23).view(torch.float32)
    rows = (x.float() / scales.repeat_interleave(128, dim=1)[:, : x.shape[1]]).clamp(-448, 448).to(FP8)
    if use_ue8m0:
        words = up(byte.shape[1], 4) // 4
        byte = F.pad(byte, (0, 4 * words - byte.shape[1])).to(torch.uint8)
        scales = byte.flatten().view(torch.int32).view(len(x), words)
    return rows, scales


@contextmanager
def named(name):
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"{name}: {error}") from error


def same(got, want, name="result"):
    """Equal shapes, types and bits, wherever the two lie."""
    with named(name):
        assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{got.shape} {got.dtype}, not {want.shape}"
        pair = got.detach().cpu(), want.detach().cpu()
        assert_same_bits(*(t.view(torch.uint8).int() if t.element_size() == 1 else t for t in pair))


def capture(function):
    """Runs `function` once, and then captures it. Returns the graph and the results that each replay fills."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = function()
    return graph, result


def late(tensor):
    """A copy that holds zeros until the current stream has slept."""
    copy = torch.zeros_like(tensor)
    torch.cuda.synchronize()
    torch.cuda._sleep(NAP)
    return copy.copy_(tensor)


def hold_up(stream, cycles=NAP):
    with torch.cuda.stream(stream):
        torch.cuda._sleep(cycles)


@contextmanager
def unusual_settings(device):
    """BF16 and `device` as the defaults, inference mode, and deterministic mode with its filling of new memory."""
    torch.set_default_dtype(BF16)
    torch.use_deterministic_algorithms(True)
    try:
        with torch.device(device), torch.inference_mode():
            yield
    finally:
        torch.set_default_dtype(torch.float32)
        torch.use_deterministic_algorithms(False)


class ThreadRank(Rank):
    """A rank that is a thread, and its own mpi4py communicator."""

    def __init__(self, number, barrier, mailbox):
        super().__init__(number, barrier.parties, "cpu")
        self.barrier, self.mailbox = barrier, mailbox

    def Get_rank(self):
        return self.number

    def Get_size(self):
        return self.count

    def allgather(self, value):
        self.mailbox[self.number] = value
        self.barrier.wait()
        values = list(self.mailbox)
        self.barrier.wait()
        return values


def on_threads(count, body, *arguments):
    barrier, mailbox = threading.Barrier(count, timeout=120), [None] * count

    def run(number):
        try:
            body(rank := ThreadRank(number, barrier, mailbox), *arguments)
            rank.exits.close()
        except BaseException:
            failures.append(f"rank {number}: {traceback.format_exc()}")
            barrier.abort()

    failures = []
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(run, range(count)))
    assert not failures, "\n".join(failures[:3])


def meet(rank):
    rank.barrier.wait() if isinstance(rank, ThreadRank) else dist.barrier()


def ahead(rank, function):
    """Rank 0 returns from `function` before any other rank calls it."""
    if rank.number:
        meet(rank)
    result = function()
    if not rank.number:
        meet(rank)
    return result


def _on_a_buffer(make, rank, *, check):
    buffer = rank.keep(make)
    check(rank, buffer)
    buffer.runtime.check()


def on_a_buffer(make, *checks):
    """Each `check(rank, buffer)` as a function of the rank. Checks in a row share the buffer that `make` yields."""
    return [functools.partial(_on_a_buffer, make, check=check) for check in checks]


def v1_buffer(rank, *sizes, **options):
    from expertway.deep_ep import Buffer

    group, comm = (None, rank) if isinstance(rank, ThreadRank) else (dist.group.WORLD, None)
    buffer = Buffer(group, *sizes, **{"explicitly_destroy": True, "comm": comm} | options)
    buffer.runtime.timeout = 10 if rank.device == "cuda" else 30
    meet(rank)
    return buffer


class Case:
    """A batch on every rank. `x`, `ids` and `weights` are this rank's own copies, on its device."""

    def __init__(self, rank, tokens=None, hidden=72, top_k=4, held=5, seed=0, change=lambda batch: batch):
        self.rank, self.hidden, self.held, self.experts, self.seed = rank, hidden, held, held * rank.count, seed
        tokens = tuple(tokens or uneven(rank.count))
        self.batches = [change(batch) for batch in batches(tokens, self.experts, hidden, top_k, seed)]
        self.own, self.local = self.batches[rank.number], range(held * rank.number, held * (rank.number + 1))
        self.x, self.ids, self.weights = map(self.here, self.own)

    def here(self, tensor):
        return tensor.to(self.rank.device, copy=True)

    def load(self, other):
        for name in Batch._fields:
            getattr(self, name).copy_(getattr(other, name))


class Normal(Case):
    """V1's normal mode. `routes` and `counts`, one for each rank, replace those that follow from the ids."""

    def __init__(self, rank, *sizes, routes=None, counts=None, **options):
        super().__init__(rank, *sizes, **options)
        self.routes = routes or [goes_to(batch.ids, self.experts, rank.count) for batch in self.batches]
        self.counts = counts or [b.ids[b.ids >= 0].bincount(minlength=self.experts).int() for b in self.batches]
        self.route, self.chosen = self.routes[rank.number], [route[:, rank.number] for route in self.routes]
        self.received = sum(int(chosen.sum()) for chosen in self.chosen)
        nodes = torch.stack([node.any(dim=1).sum() for node in self.route.split(8, dim=1)]).int()
        self.layout = {
            "num_tokens_per_rank": self.here(self.route.sum(dim=0).int()),
            "num_tokens_per_rdma_rank": self.here(nodes) if rank.count > 8 else None,
            "num_tokens_per_expert": self.here(self.counts[rank.number]),
            "is_token_in_rank": self.here(self.route),
        }
        self.arguments = {"x": self.x, "topk_idx": self.ids, "topk_weights": self.weights} | self.layout

    def arrivals(self, tensors):
        return arrivals(tensors, self.chosen)

    def check_layout(self, result):
        for got, (name, want) in zip(result[:-1], self.layout.items(), strict=True):
            assert (got is None) == (want is None), name
            if want is not None:
                same(got, want, name)

    def check_dispatch(self, result, alignment=1, worst=0, x=None):
        """`x` is every rank's rows or pair of rows and scales, where they are not those of the batches."""
        got, ids, weights, counts, _, _ = result
        self.check_rows(got, x or [batch.x for batch in self.batches], worst)
        want = local_ids(self.arrivals([b.ids for b in self.batches]), self.experts, self.rank.count, self.rank.number)
        same(ids, F.pad(want, (0, 0, 0, worst and worst - self.received), value=-1), "recv_topk_idx")
        want = torch.where(want >= 0, self.arrivals([batch.weights for batch in self.batches]), 0)
        same(weights[: self.received], want, "recv_topk_weights")
        assert weights.shape == ids.shape
        assert counts == ([] if worst else self.expert_counts(alignment)), f"the counts are {counts}"

    def expert_counts(self, alignment=1):
        return [up(count, alignment) for count in sum(self.counts)[self.local].tolist()]

    def check_rows(self, got, sent, worst=0):
        pairs = isinstance(sent[0], tuple)
        assert isinstance(got, tuple) == pairs
        for part, parts in zip(got, zip(*sent, strict=True), strict=True) if pairs else [(got, sent)]:
            assert (len(part), part.device.type) == (worst or self.received, self.rank.device)
            assert part.is_contiguous()
            same(part[: self.received], self.arrivals(parts), f"recv_x of {part.dtype}")

    def partial_sum(self, source, holder):
        return partial_sums(len(self.routes[source]), self.hidden, self.seed, source, holder)

    def outputs(self, worst=0, partial_sum=None):
        """What this rank's experts make of the rows that it has received."""
        rows = self.arrivals(
            [(partial_sum or self.partial_sum)(source, self.rank.number) for source in range(self.rank.count)]
        )
        return self.here(padded(rows, worst or len(rows)))

    def combined(self, *biases, partial_sum=None):
        rows = [(partial_sum or self.partial_sum)(self.rank.number, holder) for holder in range(self.rank.count)]

        def add(first, holders):
            total = sum((row.cpu().float() for row in first), torch.zeros(rows[0].shape))
            for holder in holders:
                total = torch.where(self.route[:, holder, None], total + rows[holder].float(), total)
            return total.to(rows[0].dtype)

        if self.rank.spans_nodes:
            return add([*biases, *(add([], node) for node in self.rank.members)], [])
        return add(biases, range(self.rank.count))

    def there_and_back(self, buffer, worst=0):
        result = buffer.dispatch(**self.arguments, num_worst_tokens=worst)
        y = buffer.combine(self.outputs(worst), result[4])[0]
        buffer.runtime.check()
        self.check_dispatch(result, worst=worst)
        same(y, self.combined(), "combined_x")
        return result[4]


class LowLatency(Case):
    """V1's low-latency mode. `masked` lists the ranks that this rank leaves out."""

    def __init__(self, rank, *sizes, most=37, **options):
        super().__init__(rank, *sizes, **options)
        self.most, self.capacity = most, most * rank.count
        self.arguments = {"x": self.x, "topk_idx": self.ids}
        self.arguments |= {"num_max_dispatch_tokens_per_rank": most, "num_experts": self.experts}

    def dispatch(self, buffer, **options):
        return buffer.low_latency_dispatch(**self.arguments | {"use_fp8": False} | options)

    def slots(self, expert, masked=()):
        """For each source, which of its slots come to `expert`."""
        return [(batch.ids == expert) & (source not in masked) for source, batch in enumerate(self.batches)]

    def counts(self, masked=()):
        return torch.stack([torch.cat(self.slots(expert, masked)).sum() for expert in self.local]).int()

    def check_dispatch(self, result, use_fp8=False, round_scale=False, use_ue8m0=False, masked=()):
        got, counts, handle = result[:3]
        assert isinstance(got, tuple) == bool(use_fp8)
        same(counts, self.counts(masked), "recv_count")
        assert type(handle) is tuple and handle[2:5] == (self.most, self.hidden, self.experts)
        assert (handle[0].shape, handle[1].shape) == ((self.held, self.capacity), (self.held, self.rank.count))
        x = torch.cat([batch.x for batch in self.batches])
        got, want = (got, cast_as(x, round_scale, use_ue8m0)) if use_fp8 else ([got], [x])
        assert got[0].is_contiguous() and got[0].device.type == self.rank.device
        for i, expert in enumerate(self.local):
            slots = self.slots(expert, masked)
            tokens, sizes = torch.cat(slots).nonzero()[:, 0], torch.stack([each.sum() for each in slots])
            for part, rows in zip(got, want, strict=True):
                assert part.shape[:2] == (self.held, self.capacity)
                same(part[i, : len(tokens)], arrivals([rows], [tokens]), f"expert {expert}'s rows of {rows.dtype}")
            same(handle[0][i, : len(tokens)], torch.cat([each.nonzero()[:, 0] for each in slots]).int(), "handle[0]")
            blocks = handle[1][i].cpu()
            same(blocks % 2**32, sizes, "the row counts of handle[1]")
            same(blocks[sizes > 0] >> 32, (sizes.cumsum(0) - sizes)[sizes > 0], "the first rows of handle[1]")

    def partial_sum(self, source):
        """[T, K, H]: what the expert of each slot makes of its token."""
        ids = self.batches[source].ids
        return partial_sums(ids.numel(), self.hidden, self.seed, source).view(*ids.shape, self.hidden)

    def outputs(self, masked=()):
        every = [self.partial_sum(source) for source in range(self.rank.count)]
        return self.here(
            torch.stack([padded(arrivals(every, self.slots(e, masked)), self.capacity) for e in self.local])
        )

    def combined(self, masked=(), dropped=None, order=None):
        ids, weights, rows = self.own.ids, self.own.weights, self.partial_sum(self.rank.number)
        used = (ids >= 0) & ~torch.isin(ids // self.held, torch.tensor(list(masked), dtype=torch.int64))
        used = used if dropped is None else used & ~dropped

        def of_node(members):
            total, here = torch.zeros(len(ids), self.hidden), used & torch.isin(ids // self.held, torch.tensor(members))
            for k in order or range(ids.shape[1]):
                total = torch.where(here[:, k, None], fused_multiply_add(weights[:, k, None], rows[:, k], total), total)
            return total

        return sum(map(of_node, self.rank.members)).to(BF16)

    def there_and_back(self, buffer, masked=(), **formats):
        result = self.dispatch(buffer, **formats)
        y = buffer.low_latency_combine(self.outputs(masked), self.ids, self.weights, result[2])[0]
        buffer.runtime.check()
        self.check_dispatch(result, **formats, masked=masked)
        same(y, self.combined(masked), "combined_x")
        return result[2]
