"""Importing this lets torchtitan train on the CPU, on tokens that a test makes."""

import sys
from unittest import mock

import torch
import torch.distributed as dist


def all_to_all(outputs, inputs, group):
    """Gloo's own takes only parts of one size."""
    received, sizes = torch.cat(outputs), [len(part) for part in outputs]
    dist.all_to_all_single(received, torch.cat(inputs), sizes, [len(part) for part in inputs], group)
    for output, part in zip(outputs, received.split(sizes), strict=True):
        output.copy_(part)


dist.all_to_all = all_to_all

# Only its data loaders use these.
for name in ("datasets", "datasets.distributed", "grain", "grain.python", "renderers", "renderers.configs"):
    sys.modules[name] = mock.MagicMock()
sys.modules["grain"].python = sys.modules["grain.python"]

from torchtitan.tools import utils  # noqa: E402

utils.device_type, utils.device_module = "cpu", torch.cpu
torch.cpu.empty_cache = lambda: None
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan import training_engine  # noqa: E402

training_engine.build_device_memory_monitor = mock.Mock()
