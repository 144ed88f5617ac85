"""Checks, then times, a Granite layer on the CPU beside transformers' `grouped_mm` experts, or with `--quantize`
a quantised layer beside our own unquantised one.

The two take turns, so that both meet the same disturbances and each starts right after the other's threads have run.
Every call gets the next of several layers, so that weights come from memory as they do in a model.
"""

import argparse
import itertools
import json
import os
import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeExperts

import expertway as ew
from expertway import _native

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import reference

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 1024, 512, 32, 8
CHECKED_TOKENS = 16
MIN_TURNS = 5

Batch = tuple[Tensor, Tensor, Tensor]
CONTENDERS: dict[str, Callable[[nn.Module, Batch], Tensor]] = {
    "quantized": lambda layer, batch: ew.experts(*batch, *layer.quantized),
    "expertway": lambda layer, batch: ew.experts(*batch, layer.gate_up_proj, layer.down_proj),
    "transformers": lambda layer, batch: layer(*batch),
}


def make_layers(count: int, dtype: torch.dtype, format: str | None) -> list[nn.Module]:
    config = transformers.GraniteMoeConfig(
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_local_experts=EXPERTS,
        experts_implementation="grouped_mm",
    )
    first, *others = [GraniteMoeExperts(config).to(dtype) for _ in range(count)]
    for weight in first.parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    for layer in others:
        layer.load_state_dict(first.state_dict())
    for layer in [first, *others] if format else []:
        layer.quantized = [ew.quantize(weight, format) for weight in (layer.gate_up_proj, layer.down_proj)]
    return [first, *others]


def make_batch(tokens: int, routing: str, dtype: torch.dtype) -> Batch:
    # Skewed: the n-th expert is drawn with weight n^-0.5, which gives the first about 3 times the mean load.
    popularity = torch.arange(1.0, EXPERTS + 1) ** (-0.5 if routing == "skewed" else 0.0)
    ids = torch.multinomial(popularity.expand(tokens, -1), TOP_K)
    return torch.randn(tokens, HIDDEN).to(dtype), ids, torch.randn(tokens, TOP_K).softmax(dim=1).to(dtype)


def check(names: list[str], layer: nn.Module, batch: Batch) -> None:
    sampled = torch.randperm(len(batch[0]))[:CHECKED_TOKENS]
    for name in names:
        weights = [layer.gate_up_proj, layer.down_proj]
        if name == "quantized":
            weights = [weight.dequantize(torch.float32) for weight in layer.quantized]
        want = reference.experts(*(tensor[sampled] for tensor in batch), *weights)
        # transformers rounds after every step, which can take it past the bound that we are held to.
        reference.assert_matches(CONTENDERS[name](layer, batch)[sampled], want, 2.0 if name == "transformers" else 1.0)


def measure(names: list[str], layers: list[nn.Module], batch: Batch, seconds: float) -> dict[str, list[float]]:
    """Each contender's times, in milliseconds."""
    times: dict[str, list[float]] = {name: [] for name in names}
    upcoming, deadline = itertools.cycle(layers), time.perf_counter() + seconds
    while len(times["expertway"]) < MIN_TURNS or time.perf_counter() < deadline:
        for name, layer in zip(names, upcoming, strict=False):
            start = time.perf_counter()
            CONTENDERS[name](layer, batch)
            times[name].append((time.perf_counter() - start) * 1e3)
    return times


def summarise(times: list[float]) -> dict[str, float]:
    return {
        "median_ms": statistics.median(times),
        "min_ms": min(times),
        "p90_ms": statistics.quantiles(times, n=10, method="inclusive")[-1],
    }


def describe_machine() -> dict[str, object]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "instruction_set": _native.cpu_isa(),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, 16, 512])
    parser.add_argument("--routing", choices=["uniform", "skewed"], nargs="+", default=["uniform", "skewed"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--quantize", choices=["int4", "fp6", "mxfp4", "fp8"], help="with `ew.quantize`'s defaults")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="PyTorch's, which we follow")
    parser.add_argument("--layers", type=int, default=9, help="copies of the weights, 100 MB each in BF16")
    parser.add_argument("--seconds", type=float, default=1.5, help="spent timing each case")
    parser.add_argument("--json", type=Path, help="a file to write the results to")
    args = parser.parse_args()
    if min(args.threads, args.layers, *args.tokens) < 1:
        parser.error("--tokens, --threads and --layers must be at least 1")

    torch.manual_seed(0)
    torch.set_num_threads(args.threads)
    machine, dtype, results = describe_machine(), getattr(torch, args.dtype), []
    print(", ".join(f"{key} {value}" for key, value in machine.items()))
    names = ["quantized", "expertway"] if args.quantize else ["expertway", "transformers"]
    print("tokens routing", *(f"{name:>12} ms (min)" for name in names), "  speed-up      GB/s   GFLOP/s")
    layers = make_layers(args.layers, dtype, args.quantize)
    timed = layers[0].quantized if args.quantize else layers[0].parameters()
    expert_bytes = sum(weight.nbytes for weight in timed) / EXPERTS
    for tokens, routing in itertools.product(args.tokens, args.routing):
        batch = make_batch(tokens, routing, dtype)
        check(names, layers[-1], batch)
        times = {name: summarise(samples) for name, samples in measure(names, layers, batch, args.seconds).items()}
        ours, theirs = (times[name] for name in names)
        millions_per_ms = 3 * HIDDEN * INTERMEDIATE / 1e6 / ours["median_ms"]
        rates = {
            "speed_up": theirs["median_ms"] / ours["median_ms"],
            "gb_per_s": len(batch[1].unique()) * expert_bytes / 1e6 / ours["median_ms"],
            "gflop_per_s": millions_per_ms * 2 * tokens * TOP_K,
        }
        results.append({"tokens": tokens, "routing": routing, **times, **rates})
        cells = [f"{side['median_ms']:10.2f} ({side['min_ms']:8.2f})" for side in (ours, theirs)]
        print(f"{tokens:6} {routing:7}", *cells, *(f"{rate:9.1f}" for rate in rates.values()), flush=True)
    if args.json:
        report = {**machine, "dtype": args.dtype, "quantize": args.quantize, "results": results}
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
