"""Checks, then times, a dense GEMM with int4 weights on a GPU, beside torchao's kernel and cuBLAS in BF16.

Each figure is the median of CUDA-graph replays with L2 flushed between them. All three multiply the same weights.
"""

import argparse
import json
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import expertway as ew
import timing
from expertway.torchao import export
from workloads import normal, reference

GROUP_SIZE = 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, default=[28672, 8192], help="outputs and inputs")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 64, 256])
    parser.add_argument("--seconds", type=float, default=0.25, help="time spent on each figure")
    parser.add_argument("--json", type=Path, help="a file to write the results to")
    args = parser.parse_args()
    (outputs, inputs), results = args.shape, []
    if min(*args.rows, outputs, inputs) < 1 or not args.seconds > 0 or outputs % 8 or inputs % 1024:
        parser.error("all must be above 0, and torchao needs outputs in multiples of 8 and inputs of 1024")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    torch.manual_seed(0)
    w = ew.quantize(normal(outputs, inputs, std=inputs**-0.5), "int4", group_size=GROUP_SIZE)
    decoded, columns = w.dequantize(), slice(-min(outputs, 1024), None)
    tiles, scales_and_zeros, group_size = export(w)
    gemms = {
        "expertway": lambda x: ew.linear(x, w),
        "torchao": lambda x: torch._weight_int4pack_mm(x, tiles, group_size, scales_and_zeros),
        "cublas_bf16": lambda x: F.linear(x, decoded),
    }

    def check(x: Tensor, y: Tensor) -> None:
        reference.assert_matches(y[:, columns], x.double() @ decoded[columns].double().T)

    print(f"{torch.cuda.get_device_name()}, {outputs} by {inputs}; times in microseconds")
    timing.print_row(["rows", *gemms])
    for rows in args.rows:
        x = normal(rows, inputs)
        graphs = {name: timing.checked_graph((partial(f, x), partial(check, x))) for name, f in gemms.items()}
        times = timing.time_in_turns(graphs, args.seconds)
        results.append({"rows": rows} | times)
        timing.print_row([rows, *(f"{time['us']:.1f}" for time in times.values())])
    if args.json:
        report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "shape": args.shape}
        args.json.write_text(json.dumps(report | {"results": results}, indent=1))


if __name__ == "__main__":
    main()
