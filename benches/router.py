"""Checks, then times, what the router of `ew.MoE`, which is `ew.linear` and `ew.route`, adds to an FP8 layer on a GPU.

Each figure is the difference of two medians of CUDA-graph replays, with L2 flushed between them.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import expertway as ew
import report
import timing
import workloads
from workloads import SHAPES, Problem, Shape, Weights, normal, reference


def routers(shape: Shape) -> dict[str, dict[str, Any]]:
    """The options of Qwen's router, and of DeepSeek-V3's."""
    bias = normal(shape.experts, std=0.01).float()
    return {"softmax": {}, "sigmoid": {"score": "sigmoid", "bias": bias, "groups": 8, "keep_groups": 4}}


def added_us(shape: Shape, weights: Weights, tokens: int, options: dict[str, Any], seconds: float) -> float:
    x, router = normal(tokens, shape.hidden), normal(shape.experts, shape.hidden, std=shape.hidden**-0.5)

    def route() -> tuple[Tensor, Tensor]:
        return ew.route(ew.linear(x, router), shape.top_k, **options)

    reference.assert_matches(ew.linear(x, router), x.double() @ router.double().T)
    p = Problem(x, *route(), weights)
    runs = {"without": lambda: p.run(None), "with": lambda: Problem(x, *route(), weights).run(None)}
    graphs = {name: timing.checked_graph((run, p.check_layer)) for name, run in runs.items()}
    times = timing.time_in_turns(graphs, seconds)
    return times["with"]["us"] - times["without"]["us"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="+", type=workloads.shape_name, default=list("ACD"), help=workloads.SHAPE_HELP
    )
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 16])
    parser.add_argument("--seconds", type=float, default=0.06, help="time spent on each figure")
    parser.add_argument("--json", type=Path, default=Path("router.json"), help="where to write the results")
    args = parser.parse_args()
    if min(args.tokens) < 1 or not args.seconds > 0:
        parser.error("--tokens and --seconds must be above 0")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    points: list[report.Point] = []
    print(f"{torch.cuda.get_device_name()}; microseconds added")
    for name in args.shapes:
        shape = SHAPES[name]
        weights = Weights(*workloads.draw_weights(shape), "fp8")
        for (router, options), tokens in itertools.product(routers(shape).items(), args.tokens):
            us = added_us(shape, weights, tokens, options, args.seconds)
            points.append({"shape": name, "router": router, "tokens": tokens, "added_us": us})
            timing.print_row([f"{name} {router}", tokens, f"{us:.1f}"])
    report.write(args.json, timing.describe_gpu(), points)


if __name__ == "__main__":
    main()
