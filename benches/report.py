"""Writes and reads the JSON of benches/layer.py, and prints it as Markdown tables."""

import argparse
import itertools
import json
import statistics
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

# Each peer's name, and the letter that stands for it in a cell.
PEERS = {
    "transformers": ("transformers", "X"),
    "vllm": ("vLLM", "V"),
    "marlin": ("Marlin", "M"),
    "humming": ("Humming", "H"),
    "flashinfer": ("FlashInfer", "F"),
    "triton_kernels": ("triton_kernels", "T"),
}
# In the order of the tables' columns.
FORMAT_TITLES = {
    "bf16": "BF16",
    "fp8": "Block FP8",
    "int4-symmetric": "int4",
    "mxfp4": "MXFP4",
    "fp8-channel": "FP8 by channel",
    "nvfp4": "NVFP4",
    "int4-a8": "int4, A8",
    "mxfp4-a8": "MXFP4, A8",
    "int4": "int4 with zeros",
    "fp6": "FP6",
}
FORMATS_A_TABLE = 4
RATIOS = {"over_best_layer": "the peer", "over_limit": "the limit"}
# A larger ratio to the peer is marked as a loss.
TIE = 1.02

Point = dict[str, Any]


def write(path: Path, run: dict[str, Any], points: Sequence[Point]) -> None:
    """One point to a line, with three decimals."""
    rounded = json.loads(json.dumps(points), parse_float=lambda text: round(float(text), 3))
    lines = ",\n".join(map(json.dumps, rounded))
    path.write_text(f'{json.dumps(run)[:-1]}, "results": [\n{lines}\n]}}\n')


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


def by(key: str, points: Iterable[Point]) -> dict[Any, list[Point]]:
    groups: dict[Any, list[Point]] = {}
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
    return f"{result['us']:.{digits}f}"


def ratio_cell(point: Point, ratio: str) -> str:
    return f"{point[ratio]:.2f}" if point.get(ratio) else ""


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int) -> str:
    rule = "|" + "---|" * text_columns + "--:|" * (len(header) - text_columns)
    lines = ["|" + "".join(f" {cell} |" if cell != "" else " |" for cell in row) for row in (header, *rows)]
    return "\n".join([lines[0], rule, *lines[1:]])


def point_cell(point: Point) -> str:
    """Expertway's time, the fastest peer's with its letter, and the limit."""
    ours, best = time_cell(point, "expertway"), point.get("best_layer")
    peer = best and f"{time_cell(point, best)} {PEERS[best][1]}"
    is_loss = point.get("over_best_layer", 0) > TIE
    return " / ".join(filter(None, [f"**{ours}**" if is_loss else ours, peer, time_cell(point, "limit")]))


def mean_cell(points: Sequence[Point], ratio: str) -> str:
    ratios = [point[ratio] for point in points if point.get(ratio)]
    return f"{statistics.geometric_mean(ratios):.2f} ({max(ratios):.2f})" if ratios else ""


def times_tables(points: Sequence[Point]) -> Iterator[str]:
    """Of points with one routing: a row for each shape and number of tokens, and a column for each format."""
    columns = by("weights", points)
    formats = [name for name in dict.fromkeys([*FORMAT_TITLES, *columns]) if name in columns]
    cells = {(point["shape"], point["tokens"], point["weights"]): point_cell(point) for point in points}
    places = [(shape, tokens) for shape, own in by("shape", points).items() for tokens in sorted(by("tokens", own))]
    for first in range(0, len(formats), FORMATS_A_TABLE):
        some = formats[first : first + FORMATS_A_TABLE]
        rows = [[f"{shape} {n}", *(cells.get((shape, n, name), "") for name in some)] for shape, n in places]
        rows += [[f"Over {over}", *(mean_cell(columns[name], key) for name in some)] for key, over in RATIOS.items()]
        yield table(["Point", *map(title, some)], [row for row in rows if any(row[1:])], 1)


def troubles(points: Sequence[Point]) -> str:
    """A list of the failures and caveats, since the fastest peer may be among them."""
    places: dict[tuple[str, str], list[str]] = {}
    for point, name, key in itertools.product(points, ["expertway", *PEERS], ["failed", "caveat"]):
        if reason := point.get(name, {}).get(key):
            places.setdefault((name, reason.splitlines()[0]), []).append(f"{point['weights']} {label(point)}")
    return "\n".join(
        f"- {name} at {first}{f' and {len(more)} more' if more else ''}: {reason}"
        for (name, reason), (first, *more) in places.items()
    )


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
    for routing, own in by("routing", points).items():
        parts += [f"With {routing} routing, as Expertway / peer / limit:", *times_tables(own)]
    parts.append(troubles(points))
    print(*filter(None, parts), sep="\n\n")


if __name__ == "__main__":
    main()
