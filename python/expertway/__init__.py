"""The Mixture-of-Experts layer for PyTorch, on GPUs and CPUs, with no CUDA build."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from . import _native
from ._native import Error
from ._native import __version__ as __version__

if TYPE_CHECKING:
    from ._activation import Activation
    from ._cast import AmaxHistory, Cast, cast
    from ._data_parallel import fully_shard
    from ._exchange import Pending, Received, Route
    from ._expert_tensor import ExpertTensor
    from ._ops import experts, grouped_linear, linear, route
    from ._quantized import QuantizedWeight, quantize
    from ._recipe import Recipe
    from .group import ExpertGroup
    from .moe import MoE

__all__ = [
    "Activation",
    "AmaxHistory",
    "Cast",
    "Error",
    "ExpertGroup",
    "ExpertTensor",
    "MoE",
    "Pending",
    "QuantizedWeight",
    "Received",
    "Recipe",
    "Route",
    "cast",
    "experts",
    "fully_shard",
    "grouped_linear",
    "linear",
    "quantize",
    "route",
]

# NVIDIA's wheels of the run-time compiler are installed beside the other packages.
_native.add_search_roots([folder for folder in sys.path if os.path.isabs(folder)])

# These modules import PyTorch, which the command line must be able to start without.
_HOMES = {
    "Activation": "_activation",
    "AmaxHistory": "_cast",
    "Cast": "_cast",
    "ExpertGroup": "group",
    "ExpertTensor": "_expert_tensor",
    "MoE": "moe",
    "Pending": "_exchange",
    "QuantizedWeight": "_quantized",
    "Received": "_exchange",
    "Recipe": "_recipe",
    "Route": "_exchange",
    "cast": "_cast",
    "experts": "_ops",
    "fully_shard": "_data_parallel",
    "grouped_linear": "_ops",
    "linear": "_ops",
    "quantize": "_quantized",
    "route": "_ops",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
