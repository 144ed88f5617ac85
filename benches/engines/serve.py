"""Checks, then times, vLLM on a GPU with and without Expertway, on a random model of Qwen3-30B-A3B's shape.

vLLM compiles the model and captures graphs, as it does by default. Each engine is a process of its own. As many as the
GPU holds start together, and then take turns. A figure is the median of the turns.
"""

import argparse
import json
import multiprocessing
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import random_model
import torch
from vllm_engine import Engine

# Of the RMS difference between the two engines' log-probabilities, over their standard deviation. In FP8, a
# difference in the last bit of an activation can change its cast.
TOLERANCES = {"bf16": 2**-4, "int4": 2**-4, "fp8": 2**-3}
# An engine's cache, activations and context.
OTHER_GIGABYTES = 6
NAMES = ("stock", "expertway")

Key = tuple[str, str]
Case = tuple[str, int]
_engine: Any = None


def _start(*arguments: Any) -> None:
    global _engine
    _engine = Engine(*arguments)


def _call(method: str, *arguments: Any) -> Any:
    return getattr(_engine, method)(*arguments)


def groups(args: argparse.Namespace) -> Iterator[list[Key]]:
    """The engines that fit the GPU together."""
    room, group = torch.cuda.get_device_properties(0).total_memory / 1e9, []
    for key in ((format, name) for format in args.weights for name in NAMES):
        if sum(random_model.gigabytes(format, args.layers) + OTHER_GIGABYTES for format, _ in [*group, key]) > room:
            yield group
            group = []
        group.append(key)
    yield group


def measure(keys: list[Key], cases: list[Case], args: argparse.Namespace) -> dict[Key, dict[Case, dict[str, Any]]]:
    with ExitStack() as stack:
        pools, starts = {}, list[Future[None]]()
        for format, name in keys:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            pool = pools[format, name] = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            starts.append(pool.submit(_start, format, name == "expertway", args.layers, args.batches, folder))
        for start in starts:
            start.result()

        def call(key: Key, *arguments: Any) -> Any:
            return pools[key].submit(_call, *arguments).result()

        found: dict[Key, dict[Case, dict[str, Any]]] = {key: {case: {"turns": []} for case in cases} for key in keys}
        for case in cases:
            # This also warms the engines up.
            checks = {key: pools[key].submit(_call, f"{case[0]}_logprobs", case[1]) for key in keys}
            for key, check in checks.items():
                found[key][case]["logprobs"] = check.result()
            for turn in range(args.turns * (3 if case[0] == "prefill" else 1)):
                for key in reversed(keys) if turn % 2 else keys:
                    found[key][case]["turns"].append(call(key, *case))
            print(*case, {" ".join(key): found[key][case]["turns"] for key in keys}, file=sys.stderr, flush=True)
        for key, case in ((key, case) for key in keys for case in cases if args.profile):
            found[key][case]["kernels_us"] = call(key, "profile", *case)
        return found


def compare(stock: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    want, got = (torch.tensor(each.pop("logprobs")) for each in (stock, ours))
    stock["ms"], ours["ms"] = (statistics.median(each["turns"]) for each in (stock, ours))
    difference = float((got - want).square().mean().sqrt() / want.std())
    return {"stock": stock, "expertway": ours, "speed_up": stock["ms"] / ours["ms"], "logprobs_difference": difference}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", nargs="+", choices=TOLERANCES, default=list(random_model.QUANTIZATION))
    parser.add_argument("--layers", type=int, default=48, help="with few, decoding is bound by the host")
    parser.add_argument("--prompts", nargs="+", type=int, default=[16, 1], help="that share a prefill's 8192 tokens")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 128], help="of decoding")
    parser.add_argument("--turns", type=int, default=3, help="of each decoding; a prefill has three times as many")
    parser.add_argument("--profile", action="store_true", help="also record the times of the longest kernels")
    parser.add_argument("--json", type=Path, default=Path("vllm.json"), help="where to write the results")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    return args


def main() -> int:
    args, points = parse_arguments(), []
    cases = [*(("prefill", prompts) for prompts in args.prompts), *(("decode", batch) for batch in args.batches)]
    run = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "layers": args.layers}
    found: dict[Key, dict[Case, dict[str, Any]]] = {}
    for keys in groups(args):
        found |= measure(keys, cases, args)
        for format, case in ((format, case) for format, name in keys if name == NAMES[1] for case in cases):
            point = compare(*(found[format, name][case] for name in NAMES))
            points.append({"weights": format, "case": case[0], "batch": case[1]} | point)
        args.json.write_text(json.dumps(run | {"results": points}, indent=1))
    print("{gpu}, {layers} layers; milliseconds, speed-up, and the difference in log-probabilities".format_map(run))
    for point in points:
        row = (
            "{weights:5}{case:8}{batch:4}{stock[ms]:9.2f}{expertway[ms]:9.2f}{speed_up:7.2f}{logprobs_difference:8.3f}"
        )
        print(row.format_map(point))
    return int(not all(point["logprobs_difference"] <= TOLERANCES[point["weights"]] for point in points))


if __name__ == "__main__":
    sys.exit(main())
