"""Checks, then times, the whole layer on a GPU beside its peers and the limit, which `limit.py` defines.

Each figure is the median of CUDA-graph replays with L2 flushed between them, and the contenders at a point take turns.
Every peer runs its whole layer from BF16 tokens, in processes of its own, which first compile side by side.
"""

import argparse
import itertools
import os
import shutil
import statistics
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import limit
import report
import timing
import workloads
from peers import PEERS, pool
from peers.entries import Entries
from workloads import SHAPES, Problem, Weights

MOST_HOST_CALLS, FEWEST_HOST_CALLS, HOST_CALLS_US = 30, 3, 10_000


def eager_costs(p: Problem, call_us: float) -> dict[str, float]:
    """The host's time in one call that is not part of a graph, and the memory that call takes beyond its result."""
    run, _ = workloads.expertway_layer(p)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    scratch_bytes = torch.cuda.max_memory_allocated() - before - p.x.nbytes
    times = []
    for _ in range(min(MOST_HOST_CALLS, max(FEWEST_HOST_CALLS, int(HOST_CALLS_US / call_us)))):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return {"host_us": 1e6 * statistics.median(times), "scratch_bytes": scratch_bytes}


def rates(p: Problem, call_us: float) -> dict[str, float]:
    return {
        "tflops": 2 * p.ids.numel() * sum(w.shape[1:].numel() for w in p.weights.stored) / call_us / 1e6,
        "weight_gb_per_s": p.weight_bytes() / call_us / 1e3,
    }


def ratios(results: Mapping[str, Mapping[str, Any]], limit_us: float) -> dict[str, Any]:
    times = {name: result["us"] for name, result in results.items() if "us" in result}
    if (ours := times.pop("expertway", None)) is None:
        return {}
    found: dict[str, Any] = {"over_limit": ours / limit_us}
    if times:
        best = min(times, key=times.__getitem__)
        found |= {"best_layer": best, "over_best_layer": ours / times[best]}
    return found


def compare(p: Problem, entries: Entries, seconds: float) -> dict[str, Any]:
    """A contender that fails, or whose result is wrong, is recorded as such and not timed."""
    graphs, ours = {}, {}
    try:
        graphs["expertway"] = timing.checked_graph(workloads.expertway_layer(p))
    except Exception as error:
        ours = timing.failure(error)
    limits = {name: timing.checked_graph((run, lambda _: None)) for name, run in limit.parts(p).items()}
    torch.cuda.synchronize()
    turns = {name: timing.turn(graph) for name, graph in (graphs | limits).items()}
    times = timing.take_turns(turns | entries.turns(), seconds)
    limit_us = max(statistics.median(times[name]) for name in limits)
    if graphs:
        ours = timing.figures(times["expertway"])
        ours |= rates(p, ours["us"]) | eager_costs(p, ours["us"])
    results, counts = {"expertway": ours} | entries.results(times), p.counts()
    facts = {"busiest_over_mean": float(counts.max() / counts.float().mean()), "limit": {"us": limit_us}}
    return facts | results | ratios(results, limit_us)


def measure(args: argparse.Namespace, workers: Sequence[pool.Worker]) -> Iterator[report.Point]:
    # These formats go last, since their peers may still be compiling.
    late = {worker.job.format for worker in workers if PEERS[worker.job.peer].ships_ptx}
    for format, name in itertools.product(sorted(args.weights, key=late.__contains__), args.shapes):
        shape = SHAPES[name]
        weights = Weights(*workloads.draw_weights(shape), format)
        with pool.loaded(workers, shape, format) as own:
            for routing, tokens in itertools.product(args.routings, args.tokens):
                point = {"shape": name, "dims": shape, "weights": format, "tokens": tokens, "routing": routing}
                entries = Entries(own, tokens, routing)
                yield point | compare(workloads.draw(shape, tokens, routing, weights), entries, args.seconds)


def print_row(label: str, cells: list[str]) -> None:
    timing.print_row([label, *(cell[:12] for cell in cells)], label_width=30)


def print_point(point: report.Point, peers: list[str]) -> None:
    ours = point["expertway"]
    cells = [report.time_cell(point, name, digits=1) for name in ("expertway", "limit", *peers)]
    cells.append(report.ratio_cell(point, "over_limit"))
    if "us" in ours:
        cells += [f"{n:.0f}" for n in (ours["weight_gb_per_s"], ours["tflops"], ours["scratch_bytes"] / 2**20)]
    print_row(f"{point['weights']} {report.label(point)}", cells)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=workloads.shape_name, default=["A", "B"], help=workloads.SHAPE_HELP)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 1024, 8192])
    hot = f"in `hot`, one expert has {workloads.HOT_OVER_MEAN} times the mean load"
    parser.add_argument("--routings", nargs="+", choices=workloads.ROUTINGS, default=["uniform", "skewed"], help=hot)
    parser.add_argument("--weights", nargs="+", choices=workloads.FORMATS, default=["bf16"])
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="each runs with the weights it takes; by default all")
    parser.add_argument("--python", default=sys.executable, help="the peers' interpreter, which needs Expertway too")
    parser.add_argument("--compile-seconds", type=float, default=300, help="how long the peers may compile at first")
    parser.add_argument("--timeout", type=float, default=120, help="seconds after which a silent peer is given up")
    parser.add_argument("--seconds", type=float, default=0.12, help="time spent on each figure")
    parser.add_argument("--json", type=Path, default=Path("layer.json"), help="where to write the results")
    args = parser.parse_args()
    if min(args.tokens) < 1 or not all(each > 0 for each in (args.seconds, args.compile_seconds, args.timeout)):
        parser.error("--tokens, --seconds, --compile-seconds and --timeout must be above 0")
    if not shutil.which(args.python):
        parser.error(f"--python is {args.python}, but must be a program")
    useful = [name for name, peer in PEERS.items() if set(peer.formats) & set(args.weights)]
    args.peers = useful if args.peers is None else args.peers
    if not set(args.peers) <= set(useful):
        parser.error(f"with --weights {' '.join(args.weights)}, --peers can only name {', '.join(useful) or 'none'}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; benches/cpu.py times the CPU")
    return args


def main() -> int:
    args = parse_arguments()
    points: list[report.Point] = []
    run = timing.describe_gpu() | {"backend": workloads.backend(), "forced_arch": os.environ.get("EXPERTWAY_ARCH")}
    print("{gpu}, PyTorch {torch}, {backend} kernels; times in microseconds".format_map(run), flush=True)
    shapes = list(dict.fromkeys(SHAPES[name] for name in args.shapes))
    jobs = pool.plan(args.peers, args.weights, shapes, args.tokens, time.time() + args.compile_seconds)
    with pool.started(jobs, args.python, args.timeout) as workers:
        print_row("", ["expertway", "limit", *args.peers, "/ limit", "weights GB/s", "TFLOP/s", "scratch MiB"])
        for point in measure(args, workers):
            points.append(point)
            print_point(point, args.peers)
            report.write(args.json, run, points)
    print(*filter(None, [report.summary_table(points), report.troubles(points)]), sep="\n\n")
    return int(any("failed" in point["expertway"] for point in points))


if __name__ == "__main__":
    sys.exit(main())
