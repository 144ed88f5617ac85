"""Times how long a new process waits for its kernels on a GPU: with an empty cache, and with a filled one.

PyTorch's import and its CUDA context are left out, since a program has both before it calls Expertway.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def first_call() -> float:
    import torch

    import workloads

    shape = workloads.SHAPES["A"]
    weights = workloads.Weights(*workloads.draw_weights(shape))
    run, check = workloads.expertway_layer(workloads.draw(shape, 1024, "uniform", weights))
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = run()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    check(result)
    return seconds


def in_child(cache: str, *arguments: str) -> str:
    environment = os.environ | {"EXPERTWAY_CACHE": cache}
    return subprocess.run(
        [sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, check=True, text=True
    ).stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="a file to write the results to")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(first_call())
        return

    import torch

    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    seconds = {}
    with tempfile.TemporaryDirectory() as cache:
        for name in ("first call, empty cache", "first call, filled cache"):
            seconds[name] = float(in_child(cache, __file__, "--child"))
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        in_child(cache, "-m", "expertway", "warm-up")
        seconds["every kernel, empty cache"] = time.perf_counter() - start
    for name, value in seconds.items():
        print(f"{name:<28}{value:7.3f} s")
    if args.json:
        args.json.write_text(json.dumps({"cores": len(os.sched_getaffinity(0)), "seconds": seconds}, indent=1))


if __name__ == "__main__":
    main()
