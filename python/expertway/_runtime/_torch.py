"""The private parts of PyTorch's extension that the layers above need. Only this package may name `torch._C`."""

from typing import Any

import torch
from torch import Tensor

any_autocast_enabled = torch._C._is_any_autocast_enabled
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def is_proxy_tracing() -> bool:
    """Whether `make_fx` or `torch.export` is recording operations."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def any_requires_grad(*values: Any) -> bool:
    for value in values:  # noqa: SIM110 - a generator would take twice as long
        if isinstance(value, Tensor) and value.requires_grad:
            return True
    return False


def will_run(node: Any) -> bool:
    """Whether the backward pass that is under way will reach `node`, which is no leaf."""
    return torch._C._will_engine_execute_node(node)
