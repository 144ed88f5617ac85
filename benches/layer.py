"""Checks, then times, the whole layer on a GPU beside its peers and the limit, which `limit.py` defines.

Each figure is the median of CUDA-graph replays with L2 flushed between them, and the contenders at a point take turns.
`expertway` and `transformers` run the whole layer from BF16 tokens. `torch` (`torch._grouped_mm`), `deepgemm` and
`humming` run only the two grouped GEMMs, on rows that are already sorted, and with FP8 weights also cast.
"""

import argparse
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

import limit
import report
import timing
import workloads
from peers import PEERS, Peer
from workloads import SHAPES, Problem, Shape, Weights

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
    for kind, whole_layer in (("layer", True), ("gemms", False)):
        if names := [name for name in times if PEERS[name].whole_layer == whole_layer]:
            best = min(names, key=times.__getitem__)
            found |= {f"best_{kind}": best, f"over_best_{kind}": ours / times[best]}
    return found


def note_failure(name: str, error: Exception) -> dict[str, Any]:
    result = timing.failure(error)
    print(f"{name} failed: {result['failed'][:400]}", file=sys.stderr)
    return result


def compare(p: Problem, peers: Mapping[str, Peer], seconds: float) -> dict[str, Any]:
    """A contender that fails, or whose result is wrong, is recorded as such and not timed."""
    graphs, results = {}, {}
    contenders = {"expertway": workloads.expertway_layer} | {name: peer.contender for name, peer in peers.items()}
    for name, contender in contenders.items():
        try:
            graphs[name] = timing.checked_graph(contender(p))
        except Exception as error:
            results[name] = note_failure(name, error)
    limits = {name: timing.checked_graph((run, lambda _: None)) for name, run in limit.parts(p).items()}
    times = timing.time_in_turns(graphs | limits, seconds)
    limit_us = max(times.pop(name)["us"] for name in limits)
    for name, figures in times.items():
        results[name] = figures | (peers[name].notes if name in peers else {})
    if "us" in (ours := results["expertway"]):
        ours |= rates(p, ours["us"]) | eager_costs(p, ours["us"])
    counts = p.counts()
    facts = {"busiest_over_mean": float(counts.max() / counts.float().mean()), "limit": {"us": limit_us}}
    return facts | results | ratios(results, limit_us)


def able(names: list[str], format: str) -> list[str]:
    return [name for name in names if format in PEERS[name].formats]


def measure(
    shape: Shape, weights: Weights, args: argparse.Namespace, missing: dict[str, str]
) -> Iterator[report.Point]:
    """A peer that cannot be imported goes into `missing`, and is not tried again."""
    peers, refusals = {}, {}
    for name in able([name for name in args.peers if name not in missing], weights.format):
        try:
            peers[name] = PEERS[name](shape, weights)
        except ImportError as error:
            missing[name] = str(error)
        except Exception as error:
            refusals[name] = note_failure(name, error)
    for routing, tokens in itertools.product(args.routings, args.tokens):
        point = {"dims": shape, "weights": weights.format, "tokens": tokens, "routing": routing}
        yield point | compare(workloads.draw(shape, tokens, routing, weights), peers, args.seconds) | refusals


def prepare(args: argparse.Namespace) -> int:
    failed = False
    for name, format in itertools.product(args.shapes, args.weights):
        points = itertools.product(args.tokens, args.routings)
        routings = [workloads.draw_routing(SHAPES[name], tokens, routing)[0] for tokens, routing in points]
        for peer in able(args.peers, format):
            try:
                PEERS[peer].prepare(SHAPES[name], format, routings)
                torch.cuda.synchronize()
            except Exception as error:
                note_failure(f"{name}, {format}: {peer}", error)
                failed = True
    return int(failed)


def print_row(label: str, cells: list[str]) -> None:
    timing.print_row([label, *cells], label_width=30)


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
    parser.add_argument("--seconds", type=float, default=0.12, help="time spent on each figure")
    parser.add_argument("--prepare", action="store_true", help="only compile the peers' kernels, into their caches")
    parser.add_argument("--json", type=Path, default=Path("layer.json"), help="where to write the results")
    args = parser.parse_args()
    if min(args.tokens) < 1 or not args.seconds > 0:
        parser.error("--tokens and --seconds must be above 0")
    useful = [name for name, peer in PEERS.items() if set(peer.formats) & set(args.weights)]
    args.peers = useful if args.peers is None else args.peers
    if not set(args.peers) <= set(useful):
        parser.error(f"with --weights {' '.join(args.weights)}, --peers can only name {', '.join(useful) or 'none'}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; benches/cpu.py times the CPU")
    return args


def main() -> int:
    args = parse_arguments()
    if args.prepare:
        return prepare(args)
    missing: dict[str, str] = {}
    points: list[report.Point] = []
    run = timing.describe_gpu() | {"backend": workloads.backend(), "forced_arch": os.environ.get("EXPERTWAY_ARCH")}
    print("{gpu}, PyTorch {torch}, {backend} kernels; times in microseconds".format_map(run))
    print_row("", ["expertway", "limit", *args.peers, "/ limit", "weights GB/s", "TFLOP/s", "scratch MiB"])
    for name in args.shapes:
        drawn = workloads.draw_weights(SHAPES[name])
        for format in args.weights:
            for point in measure(SHAPES[name], Weights(*drawn, format), args, missing):
                points.append({"shape": name} | point)
                print_point(points[-1], args.peers)
                results = {"missing": missing, "summary": report.summarise(points), "results": points}
                args.json.write_text(json.dumps(run | results, indent=1))
    print(report.summary_table(points))
    for name, reason in missing.items():
        print(f"{name} is missing: {reason}")
    return int(any("failed" in point["expertway"] for point in points))


if __name__ == "__main__":
    sys.exit(main())
