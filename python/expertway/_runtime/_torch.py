"""The private parts of PyTorch's extension that the layers above need. Only this package may name `torch._C`."""

import torch

any_autocast_enabled = torch._C._is_any_autocast_enabled
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass


def is_proxy_tracing() -> bool:
    """Whether `make_fx` or `torch.export` is recording operations."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
