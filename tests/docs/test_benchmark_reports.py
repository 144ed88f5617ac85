"""The chart and the tables that are made from the JSON of benches/layer.py."""

import itertools
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHES = Path(__file__).parents[2] / "benches"
LOSS = ("fp8", "B", 8192)


def run(script, *arguments):
    # Without site-packages, since both need only the standard library.
    return subprocess.run([sys.executable, "-S", BENCHES / script, *arguments], capture_output=True, text=True)


def point(weights, shape, tokens, ratio, routing="uniform"):
    return {
        "shape": shape,
        "weights": weights,
        "tokens": tokens,
        "routing": routing,
        "expertway": {"us": 200 * ratio},
        "limit": {"us": 100},
        "vllm": {"us": 200},
        "best_layer": "vllm",
        "over_best_layer": ratio,
        "over_limit": 2 * ratio,
    }


def write(path, points, gpu="A <GPU>"):
    path.write_text(json.dumps({"gpu": gpu, "results": points}))
    return path


def test_the_chart_shows_wins_losses_and_gaps(tmp_path):
    places = itertools.product(["bf16", "fp8", "int4-symmetric", "mxfp4-a8"], "AB", [1, 16, 128, 1024, 8192])
    points = [point(*place, 1.25 if place == LOSS else 0.8) for place in places]
    points[-1]["expertway"] = {"failed": "a reason"}
    points.append(point("bf16", "A", 1, 3.0, "hot"))
    assert run("chart.py", write(tmp_path / "layer.json", points), "--svg", tmp_path / "layer.svg").returncode == 0

    texts = ElementTree.parse(tmp_path / "layer.svg").findall("{*}text")
    ratios = [(each.text[:-1], each.get("fill")) for each in texts if each.text.endswith("\N{MULTIPLICATION SIGN}")]
    assert sorted(ratio for ratio, _ in ratios) == ["0.80"] * 38 + ["1.25"]
    colours = dict(ratios)
    assert colours["0.80"] != colours["1.25"]
    assert [each.text for each in texts].count("not measured") == 1


def test_the_tables_join_runs_and_mark_losses(tmp_path):
    first = write(tmp_path / "first.json", [point("fp8", "A", 1, 9.0), point("fp8", "A", 16, 0.5)])
    second = [point("fp8", "A", 1, 2.0) | {"humming": {"failed": "a reason"}}, point("bf16", "A", 16, 1.01)]
    lines = run("report.py", first, write(tmp_path / "second.json", second)).stdout.splitlines()
    assert "| Block FP8 | the peer | all (2) | 1.00 | 2.00 | A 1 uniform |" in lines
    assert lines[lines.index("| Point | BF16 | Block FP8 |") + 2 :] == [
        "| A 1 | | **400** / 200 V / 100 |",
        "| A 16 | 202 / 200 V / 100 | 100 / 200 V / 100 |",
        "| Over the peer | 1.01 (1.01) | 1.00 (2.00) |",
        "| Over the limit | 2.02 (2.02) | 2.00 (4.00) |",
        "",
        "- humming at fp8 A 1 uniform: a reason",
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"gpu": "another", "results": []}', "one kind of GPU"),
        ('{"gpu": "A <GPU>", "results": []}', "no point of shape A or B"),
        ("{}", "must be what benches/layer.py wrote"),
    ],
)
def test_the_chart_refuses_what_it_cannot_draw(tmp_path, second, message):
    (tmp_path / "second.json").write_text(second)
    result = run("chart.py", write(tmp_path / "first.json", []), tmp_path / "second.json", "--svg", tmp_path / "svg")
    assert result.returncode == 2 and message in result.stderr and not (tmp_path / "svg").exists()
