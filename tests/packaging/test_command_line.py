"""`expertway run` and `expertway bench`, as the Python package runs them."""

import json
import os
import subprocess
import sys

import pytest

from support import checkpoints


def expertway(*args, status=0, **variables):
    command = [sys.executable, "-X", "importtime", "-m", "expertway", *map(str, args)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    assert "| expertway" in done.stderr and "torch" not in done.stderr
    return done


def test_run_needs_no_arguments_to_check_and_time_a_layer(device):
    report = json.loads(expertway("run", "--json", *(["--device", "cpu"] if device == "cpu" else [])).stdout)
    assert (report["backend"] == "cpu") == (device == "cpu")
    assert 0 < report["check"]["error"] <= report["check"]["tolerance"] == 2**-5
    assert report["speed"]["median_us"] > 0 and report["speed"]["share_of_limit"] > 0


@pytest.mark.cpu
def test_doctor_says_whether_each_engine_can_use_expertway(tmp_path):
    def doctor(versions, *options, **variables):
        """Only the engines' metadata is installed, so importing one would fail."""
        for name, version in versions.items():
            (folder := tmp_path / f"{name}-0.dist-info").mkdir(exist_ok=True)
            (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        path = os.pathsep.join([str(tmp_path), *sys.path])
        return expertway("doctor", *options, PYTHONPATH=path, CUDA_VISIBLE_DEVICES="", **variables).stdout

    text = doctor({"vllm": "0.36.0+cu129"})
    assert "vllm      0.36.0+cu129, which runs its experts on Expertway with EXPERTWAY_VLLM=1" in text
    assert "sglang    not installed; Expertway works with 1.0.1" in text
    engines = json.loads(doctor({"vllm": "0.27.0", "sglang": "1.0.1"}, "--json", SGLANG_PLUGINS="other"))["engines"]
    assert engines["vllm"]["problem"] == "Expertway works only with 0.26.0 and 0.36.0"
    assert engines["sglang"]["problem"].startswith("SGLANG_PLUGINS leaves out the plugin")


def test_run_takes_real_weights(tmp_path, device):
    printed = expertway("run", "--model", checkpoints.write(tmp_path), "--layer", 1, "--device", device).stdout
    assert "top 2 of 4 experts, and a shared expert" in printed and "matches float64" in printed


@pytest.mark.cpu
def test_run_fails_and_times_nothing_when_the_result_is_wrong(tmp_path):
    tensors = checkpoints.make_tensors()
    tensors[checkpoints.BLOCK + "shared_experts.down_proj.weight"][3, 3] = float("nan")
    folder = checkpoints.write(tmp_path, tensors=tensors)
    report = json.loads(expertway("run", "--model", folder, "--layer", 1, "--device", "cpu", "--json", status=1).stdout)
    assert (report["check"]["matches"], report["speed"]) == (False, None)


def test_bench_checks_and_times_every_point(device):
    options = ["--model", "128x72x16x2", "--tokens", "1,300", "--routing", "uniform,skewed", "--device", device]
    points = json.loads(expertway("bench", "--json", *options).stdout)["points"]
    assert [(point["tokens"], point["routing"]) for point in points] == [
        (tokens, routing) for tokens in (1, 300) for routing in ("uniform", "skewed")
    ]
    assert points[3]["busiest_load"] > points[2]["busiest_load"]
    for point in points:
        assert point["check"]["matches"]
        flops = point["speed"]["tflop_per_s"] * point["speed"]["median_us"] * 1e6
        assert flops == pytest.approx(point["tokens"] * 2 * 6 * 128 * 72)


def test_run_shards_experts_over_ranks(tmp_path, device):
    options = ["--model", checkpoints.write(tmp_path), "--layer", 1, "--device", device, "--ranks", 3]
    report = json.loads(expertway("run", "--json", *options).stdout)
    assert report["ranks"] == 3 and report["timing"]["median_us"] > 0
    assert 0 < report["check"]["error"] <= report["check"]["tolerance"]


def test_bench_times_the_exchange(device):
    options = ["--model", "264x8x10x3", "--tokens", "1,600", "--ranks", 4, "--sms", 2, "--device", device]
    points = json.loads(expertway("bench", "--exchange", "--json", *options).stdout)["points"]
    assert [point["operation"] for point in points] == [
        "dispatch FP8",
        "dispatch, with cast",
        "dispatch BF16",
        "combine",
    ] * 2
    assert all(point["timing"]["median_us"] > 0 for point in points)


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("run --layer 3", 2, "--model"),
        ("run --tokens 0", 2, "from 1 to 1048576"),
        ("run --device tpu", 2, "auto, cpu, cuda or cuda:N"),
        ("run --model /absent --layer 0 --device cpu", 1, "no such folder"),
        ("run --ranks 73", 2, "from 1 to 72"),
        ("run --ranks 33 --device cpu", 1, "`num_experts` is 32"),
        ("bench --sms 4", 2, "--exchange"),
        ("bench --model llama", 2, "must be one of granite-1b-a400m"),
        ("bench --model 100x64x8x2", 2, "multiples of 8"),
        ("bench --model 64x64x2x3", 2, "at most E"),
        ("bench --model 65536x8x1x1 --tokens 1048576 --device cpu", 1, "needs 274878 MB more memory"),
    ],
)
def test_bad_arguments_are_explained(args, status, message):
    assert message in expertway(*args.split(), status=status).stderr
