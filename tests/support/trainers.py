"""Runs functions in processes that have a training framework, on the CPU and on loopback."""

import contextlib
import importlib
import os
import sys
from unittest import mock

import torch

from support import engines

# Each is a module of Expertway, and has a fixture such as `in_megatron`.
NAMES = "megatron", "torchtitan"
# The release, the framework, and the module that lets it run without a GPU.
MEGATRON = "0.21.0", "Megatron-Core", "support.megatron_stand_ins"
TORCHTITAN = "0.4.0", "torchtitan", "support.torchtitan_stand_ins"


class TrainerPool(engines.EnginePool):
    def __init__(self, version, framework, stand_ins):
        super().__init__(
            {
                "PYTHONPATH": os.pathsep.join([str(engines.home(version, framework)), *sys.path]),
                "CUDA_VISIBLE_DEVICES": "-1",
                "WANDB_MODE": "disabled",
                **dict.fromkeys(("TORCHDYNAMO_DISABLE", "DO_NOT_TRACK", "HF_HUB_OFFLINE"), "1"),
            }
        )
        self.stand_ins = stand_ins

    def __call__(self, ranks, body, *arguments):
        self.run(ranks, "cpu", _run, self.stand_ins, body, *arguments)


def _run(rank, stand_ins, body, *arguments):
    importlib.import_module(stand_ins)
    body(rank, *arguments)


@contextlib.contextmanager
def counted():
    """How many forward and backward passes of training have reached Expertway's native layer."""
    from expertway._ops import _experts

    counts, start_pass = {"forward": 0, "backward": 0}, _experts.start_pass

    class Counting:
        def __init__(self, *arguments):
            self.call = start_pass(*arguments)

        def __getattr__(self, name):
            counts["backward" if "backward" in name else "forward"] += 1
            return getattr(self.call, name)

    with mock.patch.object(_experts, "start_pass", Counting):
        yield counts


def sequences(seed, count, length, vocabulary):
    """Tokens that a model can learn: each is a fixed function of the one before. Returns inputs and labels."""
    tokens = [torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(seed))]
    for _ in range(length):
        tokens.append((5 * tokens[-1] + 3) % vocabulary)
    tokens = torch.stack(tokens, 1)
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def largest_gap(losses, others):
    """The largest relative difference between two runs' losses. A NaN gives NaN."""
    losses, others = torch.tensor(losses), torch.tensor(others)
    return ((losses - others).abs() / others).max().item()
