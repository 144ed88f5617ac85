"""Runs functions in processes that have an engine, on the CPU and on loopback. scripts/fetch-engines installs them."""

import contextlib
import logging
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from support.ranks import Pool

OLD, NEW = "0.26.0", "0.36.0"
_ENTRY_POINTS = """
[vllm.platform_plugins]
stand_ins = support.vllm_stand_ins:platform
[vllm.general_plugins]
stand_ins = support.vllm_stand_ins:install
"""


def home(version, engine="vLLM"):
    """The folder that has this version of the engine. Without one, the test is skipped."""
    folder = Path(__file__).parents[2] / f"target/engines/{engine.lower()}-{version}"
    if not (folder / ".installed").exists():
        pytest.skip(f"{engine} {version} is not installed; run scripts/fetch-engines")
    return folder


def write_plugins(folder, entry_points):
    plugin = folder / "stand_ins-0.dist-info"
    plugin.mkdir(exist_ok=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: stand-ins\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(entry_points)


def environment(version, folder):
    """The variables of a process that runs vLLM with the stand-ins and with Expertway. It writes only in `folder`."""
    write_plugins(folder, _ENTRY_POINTS)
    return {
        "PYTHONPATH": os.pathsep.join([str(home(version)), str(folder), *sys.path]),
        "EXPERTWAY_VLLM": "1",
        # With an empty list, vLLM takes Triton to be usable. The new release needs that; the old would call it.
        "CUDA_VISIBLE_DEVICES": "" if version == NEW else "-1",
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
def logged(name):
    """The lines that this logger is given."""
    lines, logger = [], logging.getLogger(name)
    logger.setLevel(logging.INFO)
    # A handler would be removed when an engine starts.
    with mock.patch.object(logger, "filters", [lambda record: lines.append(record.getMessage())]):
        yield lines


class EnginePool(Pool):
    """Its processes start afresh, since an engine may bring a PyTorch of its own."""

    context = multiprocessing.get_context("spawn")

    def __init__(self, variables):
        super().__init__()
        self.variables = variables

    def _start(self, *layout):
        path = self.variables["PYTHONPATH"].split(os.pathsep)
        with mock.patch.dict(os.environ, self.variables), mock.patch.object(sys, "path", path):
            super()._start(*layout)


class VllmPool(EnginePool):
    def __init__(self, version, folder):
        super().__init__(environment(version, folder))

    def __call__(self, ranks, body, *arguments):
        self.run(ranks, "cpu", _run, body, *arguments)


def _run(rank, body, *arguments):
    from vllm.plugins import load_general_plugins

    os.environ |= {"RANK": str(rank.number), "LOCAL_RANK": str(rank.number)}
    load_general_plugins()
    assert "expertway.vllm" in sys.modules, "Expertway's entry point is not installed; run scripts/setup"
    try:
        body(rank, *arguments)
    finally:
        sys.modules["vllm.distributed"].destroy_model_parallel()
