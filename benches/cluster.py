"""Checks, then times, dispatch and combine between the processes that torchrun starts, on one node or many.

A figure is the median over calls of the slowest rank's time, by the host's clock, with the device drained before and
after. Bytes are the group's own counts, for the mean rank.
"""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import expertway as ew


def measure(group: ew.ExpertGroup, call: Callable[[], object], runs: int) -> dict[str, float]:
    call()
    before, times = group.statistics(), []
    for _ in range(runs):
        dist.barrier()
        start = time.perf_counter()
        call()
        group.check()
        times.append(time.perf_counter() - start)
    after, slowest = group.statistics(), torch.tensor(times)
    moved = torch.tensor([after.node_bytes - before.node_bytes, after.network_bytes - before.network_bytes])
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    dist.all_reduce(moved)
    node, network = (moved / (runs * group.ranks)).tolist()
    return {"us": 1e6 * statistics.median(slowest.tolist()), "node_bytes": node, "network_bytes": network}


def exchange(group: ew.ExpertGroup, tokens: int, args: argparse.Namespace) -> dict[str, dict[str, float]]:
    torch.manual_seed(group.rank)
    # Sums of these never round.
    x = torch.randint(-4, 5, (tokens, args.hidden), device=group.device).bfloat16()
    weights, ids = torch.rand(tokens, args.experts, device=group.device).topk(args.top_k)
    received = group.dispatch(x, ids, weights)
    y = group.combine(received.x, received.route)
    group.check()
    holders = ids[:, :, None] // len(group.local_experts) == torch.arange(group.ranks, device=group.device)
    assert torch.equal(y, x * holders.any(dim=1).sum(dim=1, keepdim=True)), "the exchange gave a wrong result"
    calls = {
        "dispatch BF16": lambda: group.dispatch(x, ids, weights),
        "dispatch, with cast": lambda: group.dispatch(x, ids, weights, cast=True),
        "combine": lambda: group.combine(received.x, received.route),
    }
    return {name: measure(group, call, args.runs) for name, call in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[128, 4096], help="on each rank")
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--experts", type=int, default=256, help="a multiple of the number of ranks")
    parser.add_argument("--top-k", type=int, default=8)
    parser.add_argument("--sizes", choices=["auto", "exact", "worst"], default="auto")
    parser.add_argument("--sms", type=int, default=24, help="for each rank's own kernels")
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--json", type=Path, help="where rank 0 writes the results")
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    if args.experts % int(os.environ["WORLD_SIZE"]) or args.runs < 1:
        parser.error("--experts must be a multiple of the number of ranks, and --runs above 0")
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group("gloo")

    points: list[dict[str, Any]] = []
    shape = {"num_experts": args.experts, "hidden": args.hidden, "top_k": args.top_k}
    for tokens in args.tokens:
        with ew.ExpertGroup(max_tokens=tokens, **shape, sizes=args.sizes, sms=args.sms) as group:
            nodes = group.statistics().nodes
            points += [
                {"tokens": tokens, "operation": name} | each for name, each in exchange(group, tokens, args).items()
            ]
    if dist.get_rank() == 0:
        print(f"nodes: {nodes}\n tokens  operation              median us   node GB/s   network GB/s")
        for point in points:
            node, network = (point[name] / point["us"] / 1e3 for name in ("node_bytes", "network_bytes"))
            print(f"{point['tokens']:>7}  {point['operation']:<20}{point['us']:>12.0f}{node:>12.2f}{network:>15.2f}")
        if args.json:
            args.json.write_text(json.dumps({"nodes": nodes, **shape, "points": points}, indent=1))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
