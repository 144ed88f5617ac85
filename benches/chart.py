"""Draws the README's chart from a report with peers' whole layers: shapes A and B, with uniform routing."""

import argparse
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import report

SHAPES = {"A": "Qwen3-30B-A3B", "B": "DeepSeek-V3, 32 experts"}
TOKENS = (1, 16, 128, 1024, 8192)
PANELS = {"bf16": "BF16", "fp8": "FP8", "int4-symmetric": "int4, symmetric", "mxfp4-a8": "MXFP4, FP8 activations"}

# The chart has a background of its own, so that one set of colours serves light pages and dark ones.
PAPER, RULE, INK, FAINT_INK = "#ffffff", "#d0d7de", "#1f2328", "#59636e"
FASTER, SLOWER, PEER = "#0b62c4", "#c2410c", "#dfe4ea"

MARGIN, LABELS_WIDTH, PANEL_WIDTH, RATIO_WIDTH = 20, 88, 188, 52
PANELS_TOP, SHAPE_HEIGHT, ROW_HEIGHT, BAR_HEIGHT = 116, 26, 36, 14
DIGIT_WIDTH, BAR_INSET = 7.5, 4


class Pair(NamedTuple):
    our_us: float
    peer_us: float
    limit_us: float
    peer: str

    @property
    def ratio(self) -> float:
        return self.our_us / self.peer_us


Pairs = dict[tuple[str, str, int], Pair]


def find_pairs(points: Sequence[report.Point]) -> Pairs:
    pairs = {}
    for point in points:
        peer = point.get("best_layer", "")
        is_drawn = point["shape"] in SHAPES and point["tokens"] in TOKENS and point["routing"] == "uniform"
        times = [point.get(name, {}).get("us") for name in ("expertway", peer, "limit")]
        if is_drawn and point["weights"] in PANELS and all(times):
            pairs[point["weights"], point["shape"], point["tokens"]] = Pair(times[0], times[1], times[2], peer)
    return pairs


def text(x: float, y: float, words: str, size: int = 12, fill: str = INK, bold: bool = False) -> str:
    weight = ' font-weight="600"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}" fill="{fill}"{weight}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def draw_pair(x: float, y: float, pair: Pair, peer_width: float) -> Iterator[str]:
    width, colour = pair.ratio * peer_width, FASTER if pair.ratio < 1 else SLOWER
    time, ratio, baseline = f"{pair.our_us:.0f}", f"{pair.ratio:.2f}\N{MULTIPLICATION SIGN}", y + BAR_HEIGHT - 3
    yield box(x, y, width, BAR_HEIGHT, colour)
    if width >= BAR_INSET + DIGIT_WIDTH * len(time):
        yield text(x + BAR_INSET, baseline, time, 11, PAPER, bold=True)
    else:
        ratio += f" ({time})"
    yield text(x + width + BAR_INSET, baseline, ratio, 12, colour, bold=True)
    yield box(x, y + BAR_HEIGHT, peer_width, BAR_HEIGHT, PEER)
    yield text(x + BAR_INSET, baseline + BAR_HEIGHT, f"{pair.peer_us:.0f} {report.PEERS[pair.peer][0]}", 11)
    yield box(x + pair.limit_us / pair.peer_us * peer_width - 1, y - 3, 2, BAR_HEIGHT + 3, INK)


def draw_heading(gpu: str) -> Iterator[str]:
    yield text(MARGIN, 34, "Expertway's whole layer against the fastest peer's", 18, bold=True)
    scope = "The limit is the time of only reading the weights, or of cuBLAS's GEMMs."
    yield text(MARGIN, 55, f"Microseconds, {gpu}; shorter is better. {scope}", 13, FAINT_INK)
    keys = {
        FASTER: "Expertway, faster",
        SLOWER: "Expertway, slower",
        INK: "The limit",
        PEER: "Peer, always drawn at one length",
    }
    for index, (colour, words) in enumerate(keys.items()):
        yield box(MARGIN + 150 * index, 68, 12, 12, colour)
        yield text(MARGIN + 150 * index + 18, 78, words)


def draw_panels(pairs: Pairs, width: int) -> Iterator[str]:
    lefts = {panel: MARGIN + LABELS_WIDTH + index * PANEL_WIDTH for index, panel in enumerate(PANELS)}
    peer_width = (PANEL_WIDTH - RATIO_WIDTH) / max(1, *(pair.ratio for pair in pairs.values()))
    for panel, x in lefts.items():
        yield text(x, PANELS_TOP - 8, PANELS[panel], 14, bold=True)
    y = PANELS_TOP
    for shape, model in SHAPES.items():
        yield box(MARGIN, y, width - 2 * MARGIN, 1, RULE)
        yield text(MARGIN, y + SHAPE_HEIGHT - 8, model, 13, bold=True)
        y += SHAPE_HEIGHT
        for tokens in TOKENS:
            yield text(MARGIN, y + BAR_HEIGHT + 4, f"{tokens} token{'s' * (tokens > 1)}")
            for panel, x in lefts.items():
                if pair := pairs.get((panel, shape, tokens)):
                    yield from draw_pair(x, y, pair, peer_width)
                else:
                    yield text(x, y + BAR_HEIGHT + 4, "not measured", 11, FAINT_INK)
            y += ROW_HEIGHT


def draw(gpu: str, pairs: Pairs) -> str:
    width = 2 * MARGIN + LABELS_WIDTH + len(PANELS) * PANEL_WIDTH
    height = PANELS_TOP + len(SHAPES) * (SHAPE_HEIGHT + len(TOKENS) * ROW_HEIGHT) + MARGIN // 2
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="Helvetica, Arial, sans-serif" role="img">',
        "<title>The time of Expertway's layer beside its peers'</title>",
        f'<rect x="0.5" y="0.5" width="{width - 1}" height="{height - 1}" rx="6" fill="{PAPER}" stroke="{RULE}"/>',
        *draw_heading(gpu),
        *draw_panels(pairs, width),
        "</svg>\n",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default = Path(__file__).resolve().parents[1] / "docs/layer.svg"
    parser.add_argument("--svg", type=Path, default=default, help="where to write the chart; by default docs/layer.svg")
    args, gpu, points = report.parse_reports(parser)
    if not (pairs := find_pairs(points)):
        parser.error("the JSON has no point of shape A or B at which both Expertway and a peer were timed")
    args.svg.write_text(draw(gpu, pairs), encoding="utf-8")


if __name__ == "__main__":
    main()
