"""The CPU back end shares PyTorch's threads, except after a fork, when those are gone."""

import os
import subprocess
import sys

import pytest

from support import checkpoints

pytestmark = pytest.mark.cpu

PRELUDE = """
import os, signal, torch

def gemm():
    import expertway as ew
    assert ew.linear(x, w).tolist() == want

def own_threads():
    names = [open(f"/proc/self/task/{thread}/comm").read() for thread in os.listdir("/proc/self/task")]
    return sum(name.startswith("expertway-") for name in names)

def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

torch.set_num_threads(3)
torch.ones(1 << 20).add_(1)  # starts OpenMP's threads
x, w = (torch.randint(-3, 4, (rows, 128)).float() for rows in (40, 200))
want = (x @ w.T).tolist()
"""


def run(script):
    subprocess.run(
        [sys.executable, "-c", PRELUDE + script],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
        timeout=180,
    )


def test_openmp_threads_are_shared_and_a_forked_child_does_without_them():
    run("""
gemm()
if "libgomp" in open("/proc/self/maps").read():
    assert own_threads() == 0
in_child(lambda: (gemm(), in_child(gemm)))
gemm()
""")


def test_a_child_may_be_the_first_to_import():
    with open("/proc/self/stat") as stat:
        if stat.read().rpartition(")")[2].split()[6] == "0":
            pytest.skip("this kernel does not report process flags, so a fork before the first call cannot be seen")
    run("in_child(gemm)")


def test_a_forked_child_reads_a_checkpoint_after_its_parent(tmp_path):
    run(f"""
import expertway as ew
load = lambda: ew.MoE.from_pretrained({str(checkpoints.write(tmp_path))!r}, layer=1)
load()
in_child(load)
""")
