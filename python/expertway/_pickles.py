"""Keeps stored pickles opening after the code that they name has moved. It imports nothing until one is opened."""

import importlib
import sys
from functools import partial
from types import ModuleType
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)

# The module and name that a file may hold, and the module that has that name now. Files outlive releases, so never
# remove a line.
MOVED = {
    ("expertway._activation", "Activation"): "expertway",
    ("expertway._cast", "AmaxHistory"): "expertway",
    ("expertway._cast", "Cast"): "expertway",
    ("expertway._cast", "cast"): "expertway",
    ("expertway._data_parallel", "_Mean"): "expertway.distributed._data_parallel",
    ("expertway._data_parallel", "_Spread"): "expertway.distributed._data_parallel",
    ("expertway._held", "HeldLinear"): "expertway.nn._held",
    ("expertway._held", "HeldWeight"): "expertway.nn._held",
    ("expertway._ops", "experts"): "expertway",
    ("expertway._ops", "grouped_linear"): "expertway",
    ("expertway._ops", "linear"): "expertway",
    ("expertway._ops", "route"): "expertway",
    ("expertway._order", "_TransposeTogether"): "expertway.transformers._order",
    ("expertway._pretrained", "from_pretrained"): "expertway.transformers",
    ("expertway._quantized", "QuantizedWeight"): "expertway",
    ("expertway._quantized", "quantize"): "expertway",
    ("expertway._quantizer", "_require_expertway"): "expertway.transformers._quantizer",
    ("expertway._recipe", "Recipe"): "expertway",
    ("expertway._recipe_state", "_load"): "expertway.nn._recipe_state",
    ("expertway._recipe_state", "_save"): "expertway.nn._recipe_state",
    ("expertway.group", "ExpertGroup"): "expertway",
    ("expertway.group", "Statistics"): "expertway.distributed.group",
    ("expertway.moe", "MoE"): "expertway",
    ("expertway.moe", "Routing"): "expertway.nn.moe",
}


def find(module: str, name: str) -> Any:
    """What a file means by `name` in `module`."""
    if (module, name) not in MOVED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(importlib.import_module(MOVED[module, name]), name)


def install() -> None:
    """Puts a stand-in where `pickle` looks for each module that is gone. The package `_ops` calls `find` itself."""
    for name in {module for module, _ in MOVED} - {"expertway._ops"}:
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name])["__getattr__"] = partial(find, name)


def public(cls: _Class) -> _Class:
    """Makes new files name a class as `expertway.Name`, which holds wherever its code moves.

    `torch.load(weights_only=True)` compares names and imports nothing, so `safe_globals([cls])` covers only that one.
    The names in earlier files are allowed here.
    """
    import torch

    cls.__module__ = "expertway"
    torch.serialization.add_safe_globals([(cls, f"{module}.{name}") for module, name in MOVED if name == cls.__name__])
    return cls
