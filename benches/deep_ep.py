"""Checks, then times, V1 of `expertway.deep_ep` with several ranks as streams of one GPU.

Each rank replays a CUDA graph of one call, so normal mode has `num_worst_tokens`. A figure is the median time from when
all ranks may start until the last has ended, after a flush of L2, as in `expertway bench --exchange`.
"""

import argparse
import cProfile
import json
import math
import os
import pstats
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import streams
import timing
from expertway.deep_ep import Buffer, Config

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.deep_ep_reference import cast_as, goes_to

HIDDEN, EXPERTS, TOP_K = 7168, 256, 8
LOW_LATENCY_TOKENS, RUNS, HOST_TURNS, HOST_RUNS = 512, 60, 10, 40
# A slow host would otherwise still be queueing the replays when the first rank starts.
LEAD_CYCLES = 2_000_000
WAITING = "dispatch BF16 that waits"


class Rank:
    """One rank's buffer and batch. Each call leaves its results in `results`."""

    def __init__(self, buffer: Buffer, tokens: int, sms: int) -> None:
        self.buffer, self.config, self.tokens, self.stream = buffer, Config(sms), tokens, torch.cuda.Stream()
        self.x = torch.randn(tokens, HIDDEN, device="cuda").bfloat16()
        self.fp8 = cast_as(self.x)
        self.weights, self.ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
        self.goes = goes_to(self.ids.cpu(), EXPERTS, buffer.group_size).cuda()
        self.results: dict[str, Any] = {}

    def layout(self) -> None:
        self.results["layout"] = self.buffer.get_dispatch_layout(self.ids, EXPERTS)

    def dispatch(self, x: Any, waits: bool = False) -> None:
        per_rank, per_node, per_expert, in_rank, _ = self.results["layout"]
        worst = 0 if waits else self.tokens * self.buffer.group_size
        self.results["dispatch"] = self.buffer.dispatch(
            x, None, per_rank, per_node, in_rank, per_expert, self.ids, self.weights, 1, worst, self.config
        )

    def combine(self) -> None:
        rows, *_, handle, _ = self.results["dispatch"]
        self.results["combine"] = self.buffer.combine(rows, handle, config=self.config)[0]

    def low_latency_dispatch(self, use_fp8: bool) -> None:
        self.results["dispatch"] = self.buffer.low_latency_dispatch(
            self.x, self.ids, self.tokens, EXPERTS, use_fp8=use_fp8
        )

    def low_latency_combine(self) -> None:
        rows, _, handle, *_ = self.results["dispatch"]
        self.results["combine"] = self.buffer.low_latency_combine(rows, self.ids, self.weights, handle)[0]


def parts(x: Any) -> Sequence[Tensor]:
    return [part.view(torch.uint8) if part.element_size() == 1 else part for part in (x if type(x) is tuple else [x])]


def check_layout(rank: Rank, ranks: list[Rank]) -> None:
    per_rank, _, per_expert, in_rank, _ = rank.results["layout"]
    assert torch.equal(in_rank, rank.goes) and torch.equal(per_rank, rank.goes.sum(dim=0))
    assert torch.equal(per_expert, rank.ids.flatten().bincount(minlength=EXPERTS))


def check_dispatch(rank: Rank, ranks: list[Rank]) -> None:
    got = rank.results["dispatch"][0]
    for index, part in enumerate(parts(got)):
        sent = [parts(each.fp8 if type(got) is tuple else each.x)[index] for each in ranks]
        want = torch.cat([rows[each.goes[:, rank.buffer.rank]] for rows, each in zip(sent, ranks, strict=True)])
        assert torch.equal(part[: len(want)], want)


def check_combine(rank: Rank, ranks: list[Rank]) -> None:
    assert torch.equal(rank.results["combine"], (rank.x.float() * rank.goes.sum(dim=1, keepdim=True)).bfloat16())


def check_low_latency_dispatch(rank: Rank, ranks: list[Rank]) -> None:
    got, counts, *_ = rank.results["dispatch"]
    ids = torch.cat([each.ids for each in ranks])
    for index, part in enumerate(parts(got)):
        sent = torch.cat([parts(each.fp8 if type(got) is tuple else each.x)[index] for each in ranks])
        for local, count in enumerate(counts.tolist()):
            assert torch.equal(part[local, :count], sent[(ids == rank.buffer.rank * len(counts) + local).any(dim=1)])


def check_low_latency_combine(rank: Rank, ranks: list[Rank]) -> None:
    want = rank.x.float() * rank.weights.sum(dim=1, keepdim=True)
    torch.testing.assert_close(rank.results["combine"].float(), want, rtol=2**-8 * 1.01, atol=0)


def operations(tokens: int) -> Iterator[tuple[str, Callable[[Rank], None], Callable[[Rank, list[Rank]], None]]]:
    """Each uses the results of those before it."""
    yield "layout", Rank.layout, check_layout
    yield WAITING, lambda rank: rank.dispatch(rank.x, waits=True), check_dispatch
    yield "combine, exact rows", Rank.combine, check_combine
    yield "dispatch FP8", lambda rank: rank.dispatch(rank.fp8), check_dispatch
    yield "dispatch BF16", lambda rank: rank.dispatch(rank.x), check_dispatch
    yield "combine", Rank.combine, check_combine
    if tokens <= LOW_LATENCY_TOKENS:
        yield "low-latency dispatch FP8", lambda rank: rank.low_latency_dispatch(True), check_low_latency_dispatch
        yield "low-latency dispatch BF16", lambda rank: rank.low_latency_dispatch(False), check_low_latency_dispatch
        yield "low-latency combine", Rank.low_latency_combine, check_low_latency_combine


def join(count: int, tokens: int, sms: int, nvl_bytes: int | None) -> list[Rank]:
    nvl = nvl_bytes or Config().get_nvl_buffer_size_hint(2 * HIDDEN, count)
    rdma = Buffer.get_low_latency_rdma_size_hint(min(tokens, LOW_LATENCY_TOKENS), HIDDEN, count, EXPERTS)
    buffers: dict[int, Buffer] = {}
    streams.on_threads(count, lambda comm: buffers.update({comm.number: Buffer(None, nvl, rdma, True, comm=comm)}))
    torch.manual_seed(tokens)
    return [Rank(buffers[number], tokens, sms) for number in range(count)]


def replays(ranks: list[Rank], graphs: list[timing.Graph], runs: int) -> list[float]:
    times = streams.replay_together([rank.stream for rank in ranks], graphs, runs, LEAD_CYCLES)
    for rank in ranks:
        rank.buffer._live().check()
    return sorted(times)


def device_times(ranks: list[Rank]) -> Iterator[tuple[str, dict[str, float]]]:
    graphs = []
    for name, call, check in operations(ranks[0].tokens):
        if name == WAITING:
            # Threads take turns in Python, so `host_times` times this with one rank.
            streams.call_on_threads([rank.stream for rank in ranks], [partial(call, rank) for rank in ranks], 1)
            continue
        graphs.append([timing.Graph(partial(call, rank)) for rank in ranks])
        replays(ranks, graphs[-1], 3)
        for rank in ranks:
            check(rank, ranks)
        times = replays(ranks, graphs[-1], RUNS)
        yield name, {"median_us": statistics.median(times), "p90_us": times[len(times) * 9 // 10]}


def stall(rank: Rank) -> float:
    """How much longer the GPU takes over a dispatch whose host waits for the counts."""
    medians = []
    for waits in (True, False):
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(RUNS)]
        for start, end in events:
            torch.cuda._sleep(1_000_000)
            start.record()
            rank.dispatch(rank.x, waits)
            end.record()
        torch.cuda.synchronize()
        medians.append(statistics.median(1e3 * start.elapsed_time(end) for start, end in events))
    return medians[0] - medians[1]


def profile(name: str, call: Callable[[], None]) -> None:
    """Prints where the host's time goes. The profiler itself adds to that of each function."""
    profiler = cProfile.Profile()
    for _ in range(1000):
        torch.cuda.synchronize()
        profiler.runcall(call)
    print(f"{name}: a total of 0.001 s is a microsecond in each call")
    pstats.Stats(profiler).strip_dirs().sort_stats("tottime").print_stats(12)


def host_times(sms: int, profiles: bool) -> dict[str, float]:
    """The host's time in a call outside a graph, with one rank and a small batch.

    A shared host has slow spells, so the calls take turns, and a figure is the lowest of the turns' medians.
    """
    (rank,), times = join(1, 16, sms, None), dict[str, float]()
    for turn in range(HOST_TURNS):
        for name, call, check in operations(rank.tokens):
            samples = []
            for _ in range(HOST_RUNS):
                torch.cuda.synchronize()
                start = time.perf_counter()
                call(rank)
                samples.append(1e6 * (time.perf_counter() - start))
            times[name] = min(times.get(name, math.inf), statistics.median(samples))
            if turn == 0:
                check(rank, [rank])
                if profiles:
                    profile(name, partial(call, rank))
    return times | {"the GPU's stall in a wait": stall(rank)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4, 8], default=8)
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 4096], help="on each rank")
    parser.add_argument("--sms", type=int, default=14, help="for each rank in normal mode")
    parser.add_argument("--nvl-bytes", type=int, help="in place of the size hint")
    parser.add_argument("--host-only", action="store_true", help="measure only the host's times, which is quick")
    parser.add_argument("--profile", action="store_true", help="also print where the host's time goes")
    parser.add_argument("--json", type=Path, default=Path("deep-ep.json"), help="where to write the results")
    args = parser.parse_args()
    streams.give_each_stream_a_queue()
    os.environ.setdefault("EXPERTWAY_DEEP_EP_TIMEOUT", "10")
    if min(args.tokens) < 1:
        parser.error("--tokens must be above 0")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    gpu, points = torch.cuda.get_device_name(), []
    print(f"{gpu}, {args.ranks} ranks; median and 90th percentile in microseconds")
    for tokens in [] if args.host_only else args.tokens:
        for name, times in device_times(join(args.ranks, tokens, args.sms, args.nvl_bytes)):
            points.append({"tokens": tokens, "operation": name} | times)
            print(f"{tokens:>6}  {name:<28}{times['median_us']:>9.1f}{times['p90_us']:>9.1f}", flush=True)
    host = host_times(args.sms, args.profile)
    print("\n".join(f"{'host':>6}  {name:<28}{us:>9.1f}" for name, us in host.items()))
    report = {"gpu": gpu, "torch": torch.__version__, "ranks": args.ranks, "sms": args.sms, "points": points}
    args.json.write_text(json.dumps(report | {"host_us": host}, indent=1))


if __name__ == "__main__":
    main()
