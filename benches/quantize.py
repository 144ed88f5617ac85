"""Times quantising a layer's two BF16 weights on a GPU, and repacking their saved tensors there.

Each figure is the shortest of three calls by the host's clock, with the GPU's work done. The extra memory is the most
that the larger weight takes beyond its input and its result, in experts of that result.
"""

import argparse
import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

import expertway as ew
import timing
import workloads

REPEATS = 3


def measure(calls: Sequence[Callable[[], ew.QuantizedWeight]]) -> dict[str, float]:
    def once(call: Callable[[], ew.QuantizedWeight]) -> tuple[float, float]:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        start, w = time.perf_counter(), call()
        torch.cuda.synchronize()
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        return time.perf_counter() - start, extra / w.nbytes * w.shape[0]

    best = [min(once(call) for _ in range(REPEATS)) for call in calls]
    return {"ms": 1e3 * sum(seconds for seconds, _ in best), "extra_experts": best[0][1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    formats = [name for name in workloads.QUANTIZED if not name.endswith("-a8")]
    parser.add_argument("--shape", type=workloads.shape_name, default="B", help=workloads.SHAPE_HELP)
    parser.add_argument("--weights", nargs="+", choices=formats, default=formats)
    parser.add_argument("--json", type=Path, help="a file to write the results to")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    weights, results = workloads.draw_weights(workloads.SHAPES[args.shape]), {}
    timing.print_row(["", "quantise, ms", "extra", "repack, ms", "extra"])
    for name in args.weights:
        quantizers = [partial(ew.quantize, w, **workloads.QUANTIZED[name]) for w in weights]
        states = [{key: part.cuda() for key, part in call().state_dict().items()} for call in quantizers]
        packers = [partial(ew.QuantizedWeight.from_state_dict, state) for state in states]
        results[name] = {"quantize": measure(quantizers), "repack": measure(packers)}
        timing.print_row([name, *(f"{value:.2f}" for each in results[name].values() for value in each.values())])
    if args.json:
        args.json.write_text(json.dumps(timing.describe_gpu() | {"shape": args.shape, "results": results}, indent=1))


if __name__ == "__main__":
    main()
