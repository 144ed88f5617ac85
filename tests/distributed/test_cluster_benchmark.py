"""benches/cluster.py under torchrun, on CPU ranks as two nodes."""

import json
import os
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import expertway as ew

pytestmark = pytest.mark.cpu
SCRIPT = Path(__file__).parents[2] / "benches/cluster.py"

# Stands in for DeepEP, with a fault on rank 1 that depends on the batch's size.
FAULTY_DEEP_EP = """
import os
from expertway import deep_ep

class Buffer(deep_ep.Buffer):
    def low_latency_combine(self, x, ids, *arguments):
        if self.rank == 1 and len(ids) == 3:
            os.kill(os.getpid(), 9)
        y, *rest = super().low_latency_combine(x, ids, *arguments)
        if self.rank == 1 and len(ids) == 2:
            y[1, 5] += 1
        return y, *rest
"""


def torchrun(folder: Path, ranks_a_node: int, *options: str) -> tuple[bool, dict, str]:
    """Whether it succeeded, its report, and what it printed. Modules in `folder` can be imported."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--nproc-per-node={ranks_a_node}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = [SCRIPT, "--runs=1", f"--json={folder}/out", *options]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = f"{Path(ew.__file__).parents[1]}:{folder}"
    with open(folder / "printed", "w") as printed:
        nodes = [
            subprocess.Popen(
                [*command, f"--node-rank={node}", *script], env=environment | {"EXPERTWAY_NODE": node}, stdout=printed
            )
            for node in "01"
        ]
    try:
        statuses = [node.wait(280) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()
    return statuses == [0, 0], json.loads((folder / "out").read_text()), (folder / "printed").read_text()


@pytest.mark.slow
def test_every_interface_is_checked_and_timed_and_no_contender_is_dropped(tmp_path):
    succeeded, report, printed = torchrun(tmp_path, 2, "--tokens=16", "--experts=32", "--hidden=1024")
    assert succeeded and report["nodes"] == [[0, 1], [2, 3]]
    ran = [case for case in report["cases"] if case["contender"] == "gloo"]
    assert [(case["status"], len(case["points"])) for case in ran] == [("ok", 3)] * 3
    assert all(point["network_bytes"] > 15 * 1024 for point in ran[0]["points"])
    reasons = {(case["contender"], case["reason"]) for case in report["cases"] if case not in ran}
    assert reasons == {("nccl", "it needs GPUs"), ("nvshmem", "it needs GPUs"), ("DeepEP", "it is not installed")}
    assert "DeepEP (normal at 16, low-latency at 16) did not run: it is not installed" in printed


@pytest.mark.slow
def test_a_wrong_element_and_a_killed_rank_are_reported_and_later_cases_still_run(tmp_path):
    (tmp_path / "deep_ep.py").write_text(FAULTY_DEEP_EP)
    options = ["--contenders=DeepEP", "--interfaces=low-latency", "--experts=16", "--hidden=128"]
    succeeded, report, printed = torchrun(tmp_path, 1, *options, "--tokens", "2", "3", "4")
    wrong, killed, right = report["cases"]
    assert not succeeded and [case["status"] for case in report["cases"]] == ["wrong", "failed", "ok"]
    assert wrong["reason"].startswith("rank 1, checking eagerly: the combined rows differ from the reference in 1 of 2")
    assert killed["reason"].startswith("rank 1, checking eagerly: its process was killed")
    assert (len(wrong["points"]), len(right["points"])) == (0, 3) and killed["reason"] in printed


def test_transports_are_compared_rank_by_rank_wherever_both_ran():
    def case(contender, tokens, **digests):
        return {"contender": contender, "tokens": tokens, "interface": "normal", "digests": digests}

    cases = [case("nccl", 1, eager="abc", graph="abc"), case("nvshmem", 1, eager="abc", graph="abx")]
    cases += [
        case("DeepEP", 1, eager="xyz"),
        case("nccl", 2, eager="def", graph="def"),
        case("nvshmem", 2, eager="xef"),
    ]
    compared = runpy.run_path(str(SCRIPT))["compare_transports"](cases)
    found = [(each["tokens"], each["launch"], each["differing_ranks"]) for each in compared]
    assert found == [(1, "eager", []), (1, "graph", [2]), (2, "eager", [0])]
