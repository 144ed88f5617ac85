"""Checks, then times, the casts that FP8 training makes on a GPU, beside `torch.compile` of the same rule.

Each figure is the median of CUDA-graph replays with L2 flushed between them. GB/s counts the input once, and the data
that is written.
"""

import argparse
import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from timing import Contender, measure, print_row
from workloads import DEVICE, normal

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import cast_reference
from support.cast_reference import assert_same_bits
from support.steps import cast_operand

E4M3 = torch.float8_e4m3fn
ACTIVATIONS, WEIGHTS, TOKENS = (32768, 7168), (32, 4096, 7168), (8192, 7168)
EXPERTS, TOP_K = 32, 8


@dataclass
class Case:
    shape: tuple[int, ...]
    block_rows: int | None
    rows: bool
    columns: bool
    gathered: bool = False


CASES = {
    "rows": Case(ACTIVATIONS, 1, rows=True, columns=False),
    "both": Case(ACTIVATIONS, 1, rows=True, columns=True),
    "both, one scale": Case(ACTIVATIONS, None, rows=True, columns=True),
    "weights, rows": Case(WEIGHTS, 128, rows=True, columns=False),
    "weights, columns": Case(WEIGHTS, 128, rows=False, columns=True),
    "gathered columns": Case(TOKENS, 1, rows=False, columns=True, gathered=True),
}


def check_corner(data: Tensor, scales: Tensor, values: Tensor, block_rows: int | None, **options: Any) -> None:
    """Checks the last 128 by 128 of a cast of `values`."""
    corner = (-1,) * (values.dim() - 2) + (slice(-128, None), slice(-128, None))
    codes, want, *_ = cast_reference.cast(values[corner], block=block_rows and (block_rows, 128), **options)
    assert_same_bits(data[corner], codes)
    assert_same_bits(scales[corner][-len(want) :, -1:], want)


def plain_cast(case: Case, x: Tensor) -> Contender:
    def check(results: Any) -> None:
        options = (
            {} if case.block_rows else {"multiplier": cast_reference.F(448) / cast_reference.F(x.abs().max().item())}
        )
        for side, values in zip(results, (x, x.mT), strict=True):
            if side is not None:
                check_corner(side.data, side.scales, values, case.block_rows, **options)

    return lambda: cast_operand(
        x, E4M3, case.block_rows, rows=case.rows, columns=case.columns, power_of_two=False
    ), check


def gathered_cast(x: Tensor) -> Contender:
    ids = torch.rand(len(x), EXPERTS, device=DEVICE).topk(TOP_K).indices.flatten()
    counts, gather = ids.bincount(minlength=EXPERTS).int(), (ids.argsort(stable=True) // TOP_K).int()

    def check(results: Any) -> None:
        last, tiles = int(counts[-1]), int(((counts + 127) // 128).sum())
        values = torch.nn.functional.pad(x[gather[-last:].long()], (0, 0, 0, -last % 128))
        check_corner(results[1].data[:, : 128 * tiles], results[1].scales[:, :tiles], values.mT, 1)

    return lambda: cast_operand(
        x, E4M3, 1, rows=False, columns=True, power_of_two=False, counts=counts, gather=gather
    ), check


def compiled_cast(case: Case, x: Tensor) -> Contender:
    def by_lines(values: Tensor) -> tuple[Tensor, Tensor]:
        blocks = values.float().unflatten(1, (-1, 128))
        multiplier = 448 / blocks.abs().amax(2, keepdim=True)
        return (blocks * multiplier).clamp(-448, 448).to(E4M3).flatten(1).contiguous(), 1 / multiplier[..., 0]

    def check(results: Any) -> None:
        # Its division is not correctly rounded, so its bits may differ.
        for (data, scales), values in zip(results, (x, x.mT), strict=False):
            got = data[-128:, -128:].float() * scales[-128:, -1:]
            torch.testing.assert_close(got, values[-128:, -128:].float(), rtol=2**-4, atol=1e-4)

    compiled: Callable[[Tensor], Any] = torch.compile(lambda x: [by_lines(v) for v in (x, x.mT)[: 1 + case.columns]])
    return lambda: compiled(x), check


def compare(case: Case, with_peer: bool, seconds: float) -> dict[str, Any]:
    """Our own failure ends the run. The peer's is recorded."""
    torch.manual_seed(0)
    x = normal(*case.shape)
    ours = measure(gathered_cast(x) if case.gathered else plain_cast(case, x), seconds)
    written = x.numel() * (case.rows + case.columns) * (TOP_K if case.gathered else 1)
    result: dict[str, Any] = {"expertway": ours | {"gb_per_s": (x.nbytes + written) / ours["us"] / 1e3}}
    if with_peer and case.block_rows == 1 and not case.gathered:
        try:
            result["torch.compile"] = measure(compiled_cast(case, x), seconds)
        except Exception as error:
            result["torch.compile"] = {"failed": f"{type(error).__name__}: {error}"}
            print(f"torch.compile failed: {result['torch.compile']['failed'][:400]}", file=sys.stderr)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", choices=["torch.compile"], default=["torch.compile"])
    parser.add_argument("--seconds", type=float, default=0.25, help="time spent on each figure")
    parser.add_argument("--json", type=Path, default=Path("cast.json"), help="where to write the results")
    args = parser.parse_args()
    if not args.seconds > 0:
        parser.error("--seconds must be above 0")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    results: list[dict[str, Any]] = []
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "results": results}
    print(f"{report['gpu']}, PyTorch {report['torch']}; times in microseconds")
    print_row(["", "expertway", "GB/s", "compiled"])
    for name, case in CASES.items():
        result = compare(case, bool(args.peers), args.seconds)
        results.append({"case": name, "shape": case.shape} | result)
        ours, peer = result["expertway"], result.get("torch.compile", {}).get("us")
        print_row([name, f"{ours['us']:.1f}", f"{ours['gb_per_s']:.0f}", f"{peer:.1f}" if peer else "-"])
        args.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
