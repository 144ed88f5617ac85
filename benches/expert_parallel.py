"""Checks, then times, the whole layer over several ranks that share one GPU, beside the same layer on one rank.

The ranks are streams, and each has a share of the SMs, the tokens and the experts. The single rank has them all.
A figure is the median time from when all ranks may start until the last has ended, after a flush of L2. Each rank
replays a CUDA graph, except with `--sizes exact`. This measures the exchange's work and memory traffic, and says
nothing of a link. With `--link`, each rank's rows are slowed to that rate, and the exchanges are also timed alone.
"""

import argparse
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import expertway as ew
import streams
import timing
import workloads
from expertway._runtime import _tensors
from expertway.distributed import _network
from streams import ThreadRank
from workloads import Problem, Shape, Weights, reference

TIMEOUT_SECONDS = 10
# Holds the ranks back for about 10 ms, since a profiled launch takes the host longer than a flush takes the GPU.
PROFILER_LEAD_CYCLES = 20_000_000


def all_gather_object(messages: list[bytes], message: bytes, rank: ThreadRank) -> None:
    messages[:] = rank.allgather(message)


# What a group asks of torch.distributed while it starts, for ranks that are threads.
THREADS_AS_PROCESSES = SimpleNamespace(
    ProcessGroup=ThreadRank,
    is_available=lambda: True,
    is_initialized=lambda: True,
    get_rank=ThreadRank.Get_rank,
    get_world_size=ThreadRank.Get_size,
    all_gather_object=all_gather_object,
    DeviceMesh=SimpleNamespace(from_group=lambda *_: None),
)


def join(count: int, shape: Shape, **options: Any) -> list[ew.ExpertGroup]:
    groups: dict[int, ew.ExpertGroup] = {}
    options |= {"num_experts": shape.experts, "hidden": shape.hidden, "top_k": shape.top_k, "timeout": TIMEOUT_SECONDS}
    with mock.patch.object(_network, "dist", THREADS_AS_PROCESSES):
        streams.on_threads(count, lambda rank: groups.update({rank.number: ew.ExpertGroup(rank, **options)}))
    return [groups[number] for number in range(count)]


@contextmanager
def sm_budget(sms: int) -> Iterator[None]:
    with mock.patch.object(_tensors, "sm_budget", sms):
        yield


class Rank:
    """One rank's share of a problem, or without a group all of it."""

    def __init__(self, group: ew.ExpertGroup | None, p: Problem, trains: bool) -> None:
        self.group, self.trains = group, trains
        self.batch, self.weights = [p.x, p.ids, p.topk_weights], list(p.weights.values)
        if group:
            self.batch = [tensor.chunk(group.ranks)[group.rank] for tensor in self.batch]
            self.weights = [values[group.local_experts.start : group.local_experts.stop] for values in self.weights]
        # The layer's output, and in training the gradient of `x`.
        self.results = [torch.full_like(self.batch[0], torch.nan)]

    def __call__(self) -> Tensor:
        if not self.trains:
            return ew.experts(*self.batch, *self.weights, ep=self.group, out=self.results[0])
        x, ids, topk_weights = self.batch
        leaves = [tensor.detach().requires_grad_() for tensor in (x, topk_weights, *self.weights)]
        y = ew.experts(leaves[0], ids, *leaves[1:], ep=self.group)
        self.results = [y.detach(), torch.autograd.grad(y, leaves, x)[0]]
        return self.results[0]

    def exchange(self) -> Tensor:
        assert self.group
        received = self.group.dispatch(*self.batch)
        y = self.group.combine(received.x, received.route)
        if self.trains:
            y = self.group.combine(self.group.dispatch(y, route=received.route).x, received.route)
        return y


class Comparison:
    """A problem on one rank, and spread over the ranks of `groups` with `sms` SMs each."""

    def __init__(self, p: Problem, groups: list[ew.ExpertGroup], sms: int, args: argparse.Namespace) -> None:
        self.p, self.sms, self.streams = p, sms, streams.for_ranks(len(groups))
        self.groups, self.ranks = groups, [Rank(group, p, args.train) for group in groups]
        self.whole = Rank(None, p, args.train)
        self.whole()
        self.single = timing.Graph(self.whole)
        # Capturing loads every kernel before any rank waits for another, which a load could otherwise wait for.
        with sm_budget(sms):
            self.graphs = [timing.Graph(rank) for rank in self.ranks] if args.sizes == "worst" else []
            self.exchanges = [timing.Graph(rank.exchange) for rank in self.ranks] if args.link else []

    def run_single(self, runs: int) -> list[float]:
        return streams.replay_together(self.streams[:1], [self.single], runs)

    def run_spread(self, runs: int) -> list[float]:
        if self.graphs:
            times = streams.replay_together(self.streams, self.graphs, runs)
        else:
            with sm_budget(self.sms):
                times = streams.call_on_threads(self.streams, self.ranks, runs)
        for group in self.groups:
            group.check()
        return times

    def check(self) -> None:
        """Sampled tokens against float64, and all of them against the single rank, whose error adds to theirs."""
        results = [torch.cat(parts) for parts in zip(*(rank.results for rank in self.ranks), strict=True)]
        self.p.check_layer(results[0])
        for got, want in zip(results, self.whole.results, strict=True):
            reference.assert_matches(got, want.float(), slack=2.0)

    def measure(self, runs: int) -> dict[str, Any]:
        self.run_single(2)
        self.run_spread(2)
        self.check()
        sides = {"one_rank": self.run_single, "ranks": self.run_spread}
        if self.exchanges:
            sides["exchange"] = lambda runs: streams.replay_together(self.streams, self.exchanges, runs)
        times: dict[str, list[float]] = {name: [] for name in sides}
        for name in timing.turns(list(sides)):
            times[name] += sides[name](1 + -(-runs // timing.ROUNDS))[1:]
        self.check()
        figures = {name: timing.figures(times[name]) for name in sides}
        slower = max(figures[name]["us"] for name in sides if name != "ranks")
        return figures | {"ratio": figures["ranks"]["us"] / slower}

    def timelines(self) -> list[list[dict[str, Any]]]:
        """The kernels in a replay of each rank's graph, and last in one of the single rank's."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(2):
                for replays in (self.graphs, [self.single]):
                    streams.replay_together(self.streams[: len(replays)], replays, 1, PROFILER_LEAD_CYCLES)
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
        return replayed_kernels(events)[-len(self.graphs) - 1 :]


def replayed_kernels(events: list[dict[str, Any]]) -> list[list[dict[str, Any]]]:
    """The GPU's work in each graph launch of a trace. It shares the launch's correlation number."""
    launches = sorted({event["args"]["correlation"] for event in events if "GraphLaunch" in event.get("name", "")})
    work = sorted((e for e in events if e.get("cat") in ("kernel", "gpu_memset", "gpu_memcpy")), key=lambda e: e["ts"])
    return [[event for event in work if event["args"]["correlation"] == launch] for launch in launches]


def print_timeline(title: str, kernels: list[dict[str, Any]], origin_us: float) -> None:
    print(f"{title}\n{'start':>9}{'end':>9}{'time':>9}{'blocks':>8}")
    for kernel in kernels:
        start, time, blocks = kernel["ts"] - origin_us, kernel["dur"], kernel["args"].get("grid", ["-"])[0]
        print(f"{start:9.1f}{start + time:9.1f}{time:9.1f}{blocks:>8}  {kernel['name'][:70]}")


def print_profile(label: str, comparison: Comparison, rank: int) -> None:
    *spread, single = comparison.timelines()
    origin_us = min(kernels[0]["ts"] for kernels in spread)
    print_timeline(f"\n{label}: rank {rank}, in microseconds", spread[rank], origin_us)
    spans = [f"{own[0]['ts'] - origin_us:.0f}-{own[-1]['ts'] + own[-1]['dur'] - origin_us:.0f}" for own in spread]
    print("every rank, from start to end:", *spans)
    print_timeline(f"{label}: the single rank", single, single[0]["ts"])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=workloads.shape_name, default="A", help=workloads.SHAPE_HELP)
    parser.add_argument("--ranks", type=int, choices=[1, 2, 4, 8], default=8)
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 4096], help="on each rank")
    parser.add_argument("--routing", choices=workloads.ROUTINGS, default="uniform")
    parser.add_argument("--sms", nargs="+", type=int, default=[], help="for each rank; by default an equal share")
    parser.add_argument("--exchange-sms", type=int, help="the group's `sms`")
    parser.add_argument("--max-tokens", type=int, help="the group's, which sizes its window; by default --tokens")
    parser.add_argument("--sizes", choices=["worst", "exact"], default="worst", help="the group's")
    parser.add_argument("--link", type=float, default=0, metavar="GB/S", help="for each rank, in each direction")
    parser.add_argument("--train", action="store_true", help="time a forward and a backward pass")
    parser.add_argument("--runs", type=int, default=40, help="for each figure")
    parser.add_argument("--profile", nargs="?", type=int, const=0, metavar="RANK", help="also print a rank's kernels")
    parser.add_argument("--json", type=Path, default=Path("expert-parallel.json"), help="where to write the results")
    args = parser.parse_args()
    if min(n for n in (*args.tokens, *args.sms, args.exchange_sms, args.max_tokens, args.runs) if n is not None) < 1:
        parser.error("counts must be above 0")
    if args.sizes == "worst" and (args.max_tokens or max(args.tokens)) < max(args.tokens):
        parser.error("--max-tokens can be below --tokens only with --sizes exact")
    if args.profile is not None and (args.sizes == "exact" or not 0 <= args.profile < args.ranks):
        parser.error("--profile needs one of the ranks, and the graphs of --sizes worst")
    if args.link < 0 or (args.link and args.sizes == "exact"):
        parser.error("--link must be above 0, and needs the graphs of --sizes worst")
    if args.train and args.sizes == "exact":
        parser.error("--train needs the graphs of --sizes worst, since autograd runs all ranks on one thread")
    if workloads.SHAPES[args.shape].experts < args.ranks:
        parser.error("--shape must have an expert for each rank")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return args


def main() -> None:
    streams.give_each_stream_a_queue()
    args = parse_arguments()
    os.environ["EXPERTWAY_LINK_MB_PER_S"] = str(round(1000 * args.link))
    shape, all_sms = workloads.SHAPES[args.shape], torch.cuda.get_device_properties(0).multi_processor_count
    weights = Weights(*workloads.draw_weights(shape))
    results: list[dict[str, Any]] = []
    report = timing.describe_gpu() | {"backend": workloads.backend(), "gpu_sms": all_sms, "dims": shape}
    report |= {
        name: vars(args)[name] for name in ("shape", "ranks", "routing", "sizes", "exchange_sms", "link", "train")
    }
    print(f"{report['gpu']}, shape {args.shape} over {args.ranks} ranks; times in microseconds")
    timing.print_row(["tokens a rank", "SMs a rank", "ranks", "one rank", "exchange", "ratio", "window MiB"])
    profiled = {}
    for tokens, sms in itertools.product(args.tokens, args.sms or [all_sms // args.ranks]):
        max_tokens = args.max_tokens or tokens
        groups = join(args.ranks, shape, max_tokens=max_tokens, sizes=args.sizes, sms=args.exchange_sms)
        p = workloads.draw(shape, args.ranks * tokens, args.routing, weights)
        comparison = Comparison(p, groups, sms, args)
        result, window_bytes = comparison.measure(args.runs), groups[0].window_bytes
        results.append({"tokens": tokens, "sms": sms, "max_tokens": max_tokens, "window_bytes": window_bytes} | result)
        args.json.write_text(json.dumps(report | {"results": results}, indent=1))
        times = [f"{result[side]['us']:.1f}" if side in result else "" for side in ("ranks", "one_rank", "exchange")]
        timing.print_row([tokens, sms, *times, f"{result['ratio']:.2f}", window_bytes >> 20])
        if args.profile is not None:
            profiled[f"{tokens} tokens, {sms} SMs"] = comparison
    # The profiler slows every launch after its first use, so it comes last.
    for label, comparison in profiled.items():
        print_profile(label, comparison, args.profile)


if __name__ == "__main__":
    main()
