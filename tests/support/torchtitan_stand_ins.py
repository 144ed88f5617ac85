"""Importing this lets torchtitan train on the CPU, on tokens that a test makes."""

import sys
from unittest import mock

import torch

# Only its data loaders use these.
for name in ("datasets", "datasets.distributed", "grain", "grain.python", "renderers", "renderers.configs"):
    sys.modules[name] = mock.MagicMock()
sys.modules["grain"].python = sys.modules["grain.python"]

from torchtitan.tools import utils  # noqa: E402

utils.device_type, utils.device_module = "cpu", torch.cpu
utils.get_local_device = lambda: torch.device("cpu")

from torchtitan import training_engine  # noqa: E402

training_engine.build_device_memory_monitor = mock.Mock()
