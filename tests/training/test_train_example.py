"""examples/train.py."""

import json
import runpy
from pathlib import Path

import pytest

from expertway._ops import _experts

pytest.importorskip("transformers")

TINY = ["--device=cpu", "--steps=40", "--batch=2", "--length=32", "--layers=1", "--experts=4"]


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(Path(__file__).parents[2] / "examples/train.py"))["main"]


def run(main, folder, *args):
    status = main([*args, f"--json={folder}/out"])
    return status, json.loads((folder / "out").read_text())


@pytest.mark.cpu
def test_a_few_steps_follow_transformers(main, tmp_path):
    status, results = run(main, tmp_path, *TINY, "--recipes", "block", "current")
    assert (status, list(results)) == (0, ["stock", "bf16", "fp8", "fp8-current"])
    assert len({tuple(result["losses"]) for result in results.values()}) == 4, "some run repeats another"
    assert all(result["losses"][-1] < 0.9 * result["losses"][0] for result in results.values())


@pytest.mark.cpu
def test_experts_that_do_not_learn_fail(main, tmp_path, monkeypatch):
    returned = _experts.returned

    def without_weights(ctx, gradients):
        return returned(ctx, gradients | {name: gradients[name].zero_() for name in ("gate_up", "down")})

    monkeypatch.setattr(_experts, "returned", without_weights)
    status, results = run(main, tmp_path, *TINY, "--recipes")
    assert status == 1 and results["bf16"]["distance"] > 0.02


@pytest.mark.cpu
def test_a_run_that_strays_fails(main, tmp_path, monkeypatch):
    curves = iter([[2.0], [2.03], [2.05], [float("nan")]])
    monkeypatch.setitem(main.__globals__, "train", lambda model, batches: next(curves))
    status, results = run(main, tmp_path, *TINY, "--recipes", "block", "current")
    assert (status, [result["follows"] for result in results.values()]) == (1, [True, False, True, False])


@pytest.mark.cpu
def test_a_short_text_is_refused(main, tmp_path, capsys):
    (tmp_path / "text").write_text("too short")
    with pytest.raises(SystemExit):
        main([str(tmp_path / "text"), *TINY])
    assert "the text has 9 bytes" in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.long
def test_the_whole_run_follows_transformers(main, tmp_path):
    status, results = run(main, tmp_path, "--device=cuda")
    assert (status, list(results)) == (0, ["stock", "bf16", "fp8"])
    assert len({result["loss"] for result in results.values()}) == 3, "some run repeats another"
    # Knowing only the byte before gives 2.45 at best.
    assert results["stock"]["loss"] < 2.2
