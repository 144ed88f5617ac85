"""Runs functions in processes that have SGLang, and sets such a process up as SGLang sets up a scheduler."""

import contextlib
import functools
import os
import sys
from pathlib import Path

import torch

from support import engines, sglang_stand_ins

VERSION = "1.0.1"
_ENTRY_POINTS = """
[sglang.srt.platforms]
stand_ins = support.sglang_stand_ins:platform
[sglang.srt.plugins]
stand_ins = support.sglang_stand_ins:install
expertway = {}
"""
# What a run on the CPU needs.
ARGUMENTS = [
    *("--device=cpu", "--attention-backend=torch_native", "--dtype=bfloat16", "--host=127.0.0.1"),
    *("--skip-tokenizer-init", "--grammar-backend=none", "--disable-overlap-schedule", "--disable-radix-cache"),
    *("--cuda-graph-backend-decode=disabled", "--cuda-graph-backend-prefill=disabled", "--disable-custom-all-reduce"),
    *("--max-total-tokens=2048", "--max-running-requests=64", "--context-length=128", "--mem-fraction-static=0.5"),
]
SWITCH = "--moe-runner-backend=expertway"
logged = functools.partial(engines.logged, "expertway.sglang")


def entry_point():
    import tomllib

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    return project["entry-points"]["sglang.srt.plugins"]["expertway"]


def environment(folder):
    """The variables of a process that runs SGLang with the stand-ins and with Expertway. It writes only in `folder`."""
    home = engines.home(VERSION, "SGLang")
    engines.write_plugins(folder, _ENTRY_POINTS.format(entry_point()))
    return {
        "PYTHONPATH": os.pathsep.join([str(home), str(folder), *sys.path]),
        "CUDA_VISIBLE_DEVICES": "-1",
        **dict.fromkeys(("TORCHDYNAMO_DISABLE", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
        **dict.fromkeys(("SGLANG_HOST_IP", "MASTER_ADDR"), "127.0.0.1"),
        **dict.fromkeys(("HOME", "XDG_CACHE_HOME", "SGLANG_CACHE_DIR"), str(folder)),
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/store",
        # The other was compiled for the PyTorch that SGLang pins.
        "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
        "GLOO_SOCKET_IFNAME": "lo",
    }


class SglangPool(engines.EnginePool):
    def __call__(self, ranks, body, *arguments):
        self.run(ranks, "cpu", _run, body, *arguments)


def _run(rank, body, *arguments):
    from sglang.srt.plugins import load_plugins

    load_plugins()
    sglang_stand_ins.as_on_a_gpu()
    body(rank, *arguments)


@contextlib.contextmanager
def scheduler(rank, model, *arguments):
    """Parses the command line, publishes it and makes the process groups. It gives the arguments."""
    from sglang.srt.distributed import bootstrap, parallel_state
    from sglang.srt.layers.moe.utils import initialize_moe_config
    from sglang.srt.runtime_context import SpawnRanks, get_resources, publish, reset_context
    from sglang.srt.server_args import prepare_server_args

    server_args = prepare_server_args([f"--model-path={model}", f"--tp-size={rank.count}", *ARGUMENTS, *arguments])
    try:
        publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=rank.number, gpu_id=0))
        initialize_moe_config()
        bootstrap.init_parallel_runtime(server_args=server_args, device="cpu", dist_port=0)
        with torch.no_grad():
            yield server_args
    finally:
        if exchange := get_resources().buffers.get("deepep_ep_state"):
            exchange.buffer = None
        parallel_state.destroy_model_parallel()
        bootstrap.reset_parallel_initialised()
        reset_context()
