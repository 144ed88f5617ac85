"""The Mixture-of-Experts layer for PyTorch, on GPUs and CPUs, with no CUDA build."""

import importlib
import os
import sys
from typing import TYPE_CHECKING

from . import _native, _pickles
from ._native import Error
from ._native import __version__ as __version__

if TYPE_CHECKING:
    from ._ops._lora import LoRA
    from ._runtime._activation import Activation
    from .distributed._data_parallel import fully_shard
    from .distributed._expert_tensor import ExpertTensor
    from .distributed._member import Pending
    from .distributed._route import Received, Route
    from .distributed.group import ExpertGroup
    from .functional import cast_weight, experts, grouped_experts, grouped_linear, linear, route, warm_up
    from .nn.moe import MoE
    from .quantization._cast import AmaxHistory, Cast, cast
    from .quantization._quantized import QuantizedWeight, quantize
    from .quantization._recipe import Recipe

__all__ = [
    "Activation",
    "AmaxHistory",
    "Cast",
    "Error",
    "ExpertGroup",
    "ExpertTensor",
    "LoRA",
    "MoE",
    "Pending",
    "QuantizedWeight",
    "Received",
    "Recipe",
    "Route",
    "cast",
    "cast_weight",
    "experts",
    "fully_shard",
    "grouped_experts",
    "grouped_linear",
    "linear",
    "quantize",
    "route",
    "warm_up",
]

# NVIDIA's wheels of the run-time compiler are installed beside the other packages.
_native.add_search_roots([folder for folder in sys.path if os.path.isabs(folder)])
_pickles.install()

# These modules import PyTorch, which the command line must be able to start without.
_HOMES = {
    "._ops._lora": ["LoRA"],
    "._runtime._activation": ["Activation"],
    ".distributed._data_parallel": ["fully_shard"],
    ".distributed._expert_tensor": ["ExpertTensor"],
    ".distributed._member": ["Pending"],
    ".distributed._route": ["Received", "Route"],
    ".distributed.group": ["ExpertGroup"],
    ".functional": ["cast_weight", "experts", "grouped_experts", "grouped_linear", "linear", "route", "warm_up"],
    ".nn.moe": ["MoE"],
    ".quantization._cast": ["AmaxHistory", "Cast", "cast"],
    ".quantization._quantized": ["QuantizedWeight", "quantize"],
    ".quantization._recipe": ["Recipe"],
}


def __getattr__(name: str) -> object:
    for home, names in _HOMES.items():
        if name in names:
            value = globals()[name] = getattr(importlib.import_module(home, __name__), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
