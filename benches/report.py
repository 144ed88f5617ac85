"""Prints the JSON of benches/layer.py as Markdown tables."""

import argparse
import json
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

TITLES = {
    "expertway": "Expertway",
    "limit": "Limit",
    "transformers": "transformers",
    "torch": "`torch._grouped_mm`",
    "deepgemm": "DeepGEMM",
    "humming": "Humming",
    "flashinfer": "FlashInfer",
    "vllm": "vLLM",
    "marlin": "Marlin",
    "triton_kernels": "triton_kernels",
}
FORMAT_TITLES = {
    "bf16": "BF16",
    "fp8": "FP8",
    "int4-symmetric": "int4, symmetric",
    "fp6": "FP6",
    "mxfp4": "MXFP4",
    "mxfp4-a8": "MXFP4, FP8 activations",
}
RATIOS = {"over_best_layer": "the best layer", "over_best_gemms": "the best GEMMs", "over_limit": "the limit"}

Point = dict[str, Any]


def read(paths: Iterable[Path]) -> tuple[str, list[Point]]:
    """The GPU's name and the points of several runs. Where they share a point, the last run's counts."""
    gpus: set[str] = set()
    points: dict[tuple[str, str], Point] = {}
    for path in paths:
        report = json.loads(path.read_text())
        gpus.add(report["gpu"])
        points |= {(point["weights"], label(point)): point for point in report["results"]}
    if len(gpus) != 1:
        raise ValueError(f"the runs are from {' and '.join(sorted(gpus))}, but must be from one kind of GPU")
    return gpus.pop(), list(points.values())


def parse_reports(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, str, list[Point]]:
    """Parses a command line that ends in files to `read`."""
    parser.add_argument("json", nargs="+", type=Path, help="what benches/layer.py wrote")
    args = parser.parse_args()
    try:
        return args, *read(args.json)
    except KeyError as key:
        parser.error(f"a file has no {key}, but must be what benches/layer.py wrote")
    except (OSError, ValueError) as error:
        parser.error(str(error))


def title(weights: str) -> str:
    return FORMAT_TITLES.get(weights, weights)


def label(point: Point) -> str:
    return "{shape} {tokens} {routing}".format_map(point)


def by(key: str, points: Iterable[Point]) -> dict[str, list[Point]]:
    groups: dict[str, list[Point]] = {}
    for point in points:
        groups.setdefault(point[key], []).append(point)
    return groups


def summarise(points: Sequence[Point]) -> list[dict[str, Any]]:
    """For each format and ratio, the geometric mean and the worst: of all points, of each shape and of each routing."""
    rows = []
    for weights, own in by("weights", points).items():
        for ratio in RATIOS:
            rated = [point for point in own if point.get(ratio)]
            groups = {"all": rated} if rated else {}
            for split in (by("shape", rated), by("routing", rated)):
                groups |= split if len(split) > 1 else {}
            for name, group in groups.items():
                worst = max(group, key=lambda point: point[ratio])
                mean = statistics.geometric_mean(point[ratio] for point in group)
                where = {"weights": weights, "ratio": ratio, "of": name, "points": len(group)}
                rows.append(where | {"geometric_mean": mean, "worst": worst[ratio], "worst_at": label(worst)})
    return rows


def time_cell(point: Point, name: str, digits: int = 0) -> str:
    result = point.get(name, {})
    if "us" not in result:
        return "failed" if result else ""
    return f"{result['us']:.{digits}f}" + ("†" if "padded_to" in result else "")


def ratio_cell(point: Point, ratio: str) -> str:
    return f"{point[ratio]:.2f}" if point.get(ratio) else ""


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int) -> str:
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    lines = ["|" + "".join(f" {cell} |" if cell != "" else " |" for cell in row) for row in (header, *rows)]
    return "\n".join([lines[0], rule, *lines[1:]])


def times_table(points: Sequence[Point]) -> str:
    names = [name for name in TITLES if any(name in point for point in points)]
    ratios = [ratio for ratio in RATIOS if any(point.get(ratio) for point in points)][:1]
    header = ["Shape", "Tokens", *(TITLES[name] for name in names), *(f"Over {RATIOS[ratio]}" for ratio in ratios)]
    rows = [
        [p["shape"], p["tokens"], *(time_cell(p, name) for name in names), *(ratio_cell(p, ratio) for ratio in ratios)]
        for p in points
    ]
    if not ratios:
        header.append("Scratch, MiB")
        for row, point in zip(rows, points, strict=True):
            row.append(round(point["expertway"]["scratch_bytes"] / 2**20) if "us" in point["expertway"] else "")
    padded = any("†" in str(cell) for row in rows for cell in row)
    return table(header, rows, 1) + ("\n\n† With sizes rounded up to the multiples that the peer needs." * padded)


def summary_table(points: Sequence[Point]) -> str:
    rows = [
        [title(row["weights"]), RATIOS[row["ratio"]], f"{row['of']} ({row['points']})"]
        + [f"{row[key]:.2f}" for key in ("geometric_mean", "worst")]
        + [row["worst_at"]]
        for row in summarise(points)
    ]
    return table(["Weights", "Over", "Points", "Geometric mean", "Worst", "Worst at"], rows, 3) if rows else ""


def main() -> None:
    _, gpu, points = parse_reports(argparse.ArgumentParser(description=__doc__))
    parts = [f"{gpu}; times in microseconds", summary_table(points)]
    for weights, own in by("weights", points).items():
        for routing, group in by("routing", own).items():
            parts += [f"### {title(weights)}, {routing} routing", times_table(group)]
    print(*filter(None, parts), sep="\n\n")


if __name__ == "__main__":
    main()
