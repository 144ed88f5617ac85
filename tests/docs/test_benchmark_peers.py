"""How benches/layer.py runs its peers' processes, with stand-ins on the CPU."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.cpu, pytest.mark.slow]


def run(folder, faults, *arguments):
    """The points at 1, 2 and 3 tokens, and what was printed. A stand-in misbehaves at 2 tokens."""
    python, path = folder / "python", folder / "layer.json"
    command = shlex.join([sys.executable, str(ROOT / "tests/support/bench_on_cpu.py")])
    python.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    python.chmod(0o755)
    arguments += ("--python", python, "--json", path, "--shapes", "128,128,4,2", "--tokens", "1", "2", "3")
    arguments += ("--routings", "uniform", "--seconds", "0.01", "--timeout", "5")
    environment = os.environ | {"STAND_INS": faults, "PYTHONPATH": str(ROOT / "python"), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [python, ROOT / "benches/layer.py", *arguments], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert len(path.read_text().splitlines()) == 5
    return json.loads(path.read_text())["results"], done.stdout


def failures(points, peer):
    return [point[peer].get("failed") for point in points]


def test_a_peer_that_fails_loses_only_its_own_points(tmp_path):
    points, printed = run(tmp_path, "transformers=missing,vllm=crashes,triton_kernels=wrong")
    assert all("ModuleNotFoundError" in failure for failure in failures(points, "transformers"))
    assert failures(points, "vllm") == [None, *["its process ended with status 7"] * 2]
    assert "us" not in points[1]["vllm"]
    assert failures(points, "triton_kernels") == [None, "fast: AssertionError: a row is off by 100.0%", None]
    assert [point["triton_kernels"]["variant"] for point in points] == ["fast", "slow", "fast"]
    for point in points:
        tuned = point["flashinfer"]
        assert len(tuned["variants"]) == 4 and tuned["us"] == min(tuned["variants"].values())
        best = point[point["best_layer"]]["us"]
        assert best <= tuned["us"] and point["over_best_layer"] == pytest.approx(
            point["expertway"]["us"] / best, abs=1e-3
        )
    assert "- vllm at bf16 128,128,4,2 2 uniform and 1 more: its process ended" in printed


def test_a_peer_that_hangs_or_refuses_is_given_up(tmp_path):
    points, _ = run(tmp_path, "marlin=hangs,triton_kernels=refuses", "--weights", "mxfp4")
    assert failures(points, "marlin") == [None, *["its process did not answer in time"] * 2]
    assert failures(points, "triton_kernels") == ["ValueError: not this shape"] * 3
    assert failures(points, "humming") == [None] * 3


def test_no_peers_need_no_processes(tmp_path):
    points, _ = run(tmp_path, "", "--peers")
    assert all("over_limit" in point and "best_layer" not in point for point in points)
