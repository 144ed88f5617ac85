"""Checks, then times, what the options for engines cost on a GPU. Figures are taken as in layer.py.

`invariant` is the layer with `batch_invariant=True`, beside the default. `padded` is `grouped_experts` on
[E, capacity, H] with a share of its rows in use, beside those same rows when sorted.
"""

import argparse
import itertools
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import expertway as ew
import timing
import workloads
from expertway.quantization._quantized import casts_rows
from workloads import SHAPES, Problem, Shape, Weights

Runs = dict[str, timing.Run]


def invariant(shape: Shape, weights: Weights, args: argparse.Namespace) -> Iterator[tuple[str, Runs]]:
    whole = workloads.draw(shape, max(args.tokens), "uniform", weights)

    def run(tokens: int, batch_invariant: bool) -> Tensor:
        inputs = whole.x[:tokens], whole.ids[:tokens], whole.topk_weights[:tokens]
        return ew.experts(*inputs, *weights.stored, input_format=weights.input_format, batch_invariant=batch_invariant)

    whole.check_layer(want := run(len(whole.x), True))
    for tokens in args.tokens:
        assert torch.equal(run(tokens, True), want[:tokens]), f"{tokens} tokens have other bits than {len(want)}"
        yield f"{tokens} tokens", {"default": partial(run, tokens, False), "invariant": partial(run, tokens, True)}


def padded(shape: Shape, weights: Weights, args: argparse.Namespace) -> Iterator[tuple[str, Runs]]:
    """Rows are FP8 where the GEMM would cast them, as DeepEP's low-latency mode then gives them."""
    run = partial(
        ew.grouped_experts, gate_up=weights.stored[0], down=weights.stored[1], input_format=weights.input_format
    )
    for capacity, share in itertools.product(args.capacities, args.shares):
        torch.manual_seed(capacity)
        counts = (torch.rand(shape.experts, capacity, device=workloads.DEVICE) < share).sum(dim=1).int()
        used = torch.arange(capacity, device=counts.device) < counts[:, None]
        rows = workloads.normal(shape.experts, capacity, shape.hidden)
        ids = used.nonzero()[:, :1]
        problem = Problem(rows[used], ids, torch.ones_like(ids, dtype=torch.float32), weights)
        own: list[dict[str, Any]] = [{"rows": problem.x}, {"rows": rows}]
        if casts_rows(weights.stored[0], weights.input_format):
            codes, scales = (each.unflatten(0, used.shape) for each in workloads.cast_rows(rows.flatten(0, 1)))
            own = [
                {"rows": codes.view(torch.uint8)[used].view(codes.dtype), "scales": scales[used]},
                {"rows": codes, "scales": scales.mT.contiguous().mT},
            ]
        runs: Runs = {
            name: partial(run, counts=counts, **each) for name, each in zip(("sorted", "padded"), own, strict=True)
        }
        assert torch.equal(runs["padded"]()[used], runs["sorted"](batch_invariant=True))
        workloads.reference.assert_matches(runs["padded"]()[used], problem.run(weights.input_format).double(), 8.0)
        yield f"{100 * share:g}% of {capacity}", runs


CASES = {"invariant": invariant, "padded": padded}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--shapes", nargs="+", type=workloads.shape_name, default=["A", "B"], help=workloads.SHAPE_HELP)
    parser.add_argument("--weights", nargs="+", choices=workloads.FORMATS, default=workloads.FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32, 64, 128, 1024, 8192])
    parser.add_argument(
        "--capacities", nargs="+", type=int, default=[256, 1024], help="rows that an expert has room for"
    )
    parser.add_argument("--shares", nargs="+", type=float, default=[0.01], help="of those, that are in use")
    parser.add_argument("--seconds", type=float, default=0.02, help="time spent on each figure")
    parser.add_argument("--json", type=Path, default=Path("serving.json"), help="where to write the results")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return args


def main() -> None:
    args, points = parse_arguments(), []
    print(
        "{gpu}, PyTorch {torch}; microseconds without and with the option, and their ratio".format_map(
            timing.describe_gpu()
        )
    )
    for name in args.shapes:
        drawn = workloads.draw_weights(SHAPES[name])
        for format in args.weights:
            weights = Weights(*drawn, format)
            for case in args.cases:
                for label, runs in CASES[case](SHAPES[name], weights, args):
                    graphs = {key: timing.checked_graph((run, lambda _: None)) for key, run in runs.items()}
                    times = {key: each["us"] for key, each in timing.time_in_turns(graphs, args.seconds).items()}
                    without, with_option = times.values()
                    points.append({"case": case, "shape": name, "weights": format, "size": label} | times)
                    cells = f"{without:.1f}", f"{with_option:.1f}", f"{with_option / without:.2f}"
                    timing.print_row([f"{case} {name} {format}, {label}", *cells], label_width=44)
            args.json.write_text(json.dumps(timing.describe_gpu() | {"results": points}, indent=1))


if __name__ == "__main__":
    main()
