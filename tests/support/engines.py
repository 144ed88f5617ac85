"""Runs functions in processes that have vLLM, on the CPU and on loopback. scripts/fetch-engines installs it."""

import contextlib
import os
import pickle
import sys
from pathlib import Path

import pytest

from support.ranks import Pool

VLLM = Path(__file__).parents[2] / "target/engines/vllm-0.26.0"
_ENTRY_POINTS = """
[vllm.platform_plugins]
stand_ins = support.vllm_stand_ins:platform
[vllm.general_plugins]
stand_ins = support.vllm_stand_ins:install
"""


def require_vllm():
    if not (VLLM / ".installed").exists():
        pytest.skip("vLLM is not installed; run scripts/fetch-engines")


def environment(folder):
    """The variables of a process that runs vLLM with the stand-ins and with Expertway. It writes only in `folder`."""
    require_vllm()
    plugin = folder / "stand_ins-0.dist-info"
    plugin.mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-ins\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(_ENTRY_POINTS)
    return {
        "PYTHONPATH": os.pathsep.join([str(VLLM), str(folder), *sys.path]),
        "EXPERTWAY_VLLM": "1",
        # With an empty list, vLLM would expect a GPU to appear, and use Triton.
        "CUDA_VISIBLE_DEVICES": "-1",
        "TORCHDYNAMO_DISABLE": "1",
        **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
        **dict.fromkeys(("VLLM_HOST_IP", "VLLM_LOOPBACK_IP", "MASTER_ADDR"), "127.0.0.1"),
        **dict.fromkeys(("VLLM_CACHE_ROOT", "VLLM_CONFIG_ROOT"), str(folder)),
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # vLLM has no MLA for the CPU.
        "VLLM_MLA_DISABLE": "1",
    }


@contextlib.contextmanager
def processes(folder):
    variables, pool = environment(folder), Pool()
    try:
        yield lambda ranks, *job: pool.run(ranks, "cpu", _run, variables, pickle.dumps(job))
    finally:
        pool.kill()


def _run(rank, variables, job):
    """The job is unpickled last, since its module may import transformers, which looks for vLLM's dependencies."""
    if "vllm" not in sys.modules:
        os.environ |= variables | {"RANK": str(rank.number), "LOCAL_RANK": str(rank.number)}
        sys.path[:0] = variables["PYTHONPATH"].split(os.pathsep)[:2]
        from vllm.plugins import load_general_plugins

        load_general_plugins()
        assert "expertway.vllm" in sys.modules, "Expertway's entry point is not installed; run scripts/setup"
    body, *arguments = pickle.loads(job)
    try:
        body(rank, *arguments)
    finally:
        sys.modules["vllm.distributed"].destroy_model_parallel()
