"""Keeps a module's FP8 weights from one microbatch to the next, for a caller who passes `is_first_microbatch`."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ..functional import autocast_dtype, cast_weight
from ..quantization._recipe import Recipe
from ..quantization._weight_cast import WeightCast

# They are not attributes, so that no copy or pickle of a module has them.
_kept: WeakKeyDictionary[nn.Module, dict[str, tuple[Any, WeightCast]]] = WeakKeyDictionary()


def drop_casts(module: nn.Module) -> None:
    if not torch.compiler.is_compiling():
        _kept.pop(module, None)


def kept_cast(
    module: nn.Module, name: str, w: Tensor, recipe: Recipe | None, is_first_microbatch: bool | None
) -> WeightCast | None:
    """The cast of `w`, which is the parameter `name` or starts with it. Only False lets an earlier cast serve."""
    if recipe is None or is_first_microbatch is None:
        drop_casts(module)
        return None
    return _cast(module, name, w, recipe, is_first_microbatch)


def kept_casts(layer: nn.Module, gate_up: Any, down: Any, recipe: Recipe | None, is_first: bool | None) -> Any:
    """The `casts` for a layer's weights."""
    if recipe is None or not isinstance(down, Tensor):
        drop_casts(layer)
        return None
    return kept_cast(layer, "gate_up", gate_up, recipe, is_first), kept_cast(layer, "down", down, recipe, is_first)


@torch._disable_dynamo
def _cast(module: nn.Module, name: str, w: Tensor, recipe: Recipe, is_first: bool) -> WeightCast | None:
    # A graph would go on reading this cast after the next one has replaced it.
    if w.is_cuda and torch.cuda.is_current_stream_capturing():
        return None
    own, parameter = _kept.setdefault(module, {}), getattr(module, name)
    # Not every update shows in these, which is why the caller must say so.
    version = None if parameter.is_inference() else parameter._version
    state = recipe, id(parameter), version, w.device, w.dtype, autocast_dtype(w), torch.is_inference_mode_enabled()
    if is_first or own.get(name, [None])[0] != state:
        own.pop(name, None)
        own[name] = state, cast_weight(w, recipe)
    return own[name][1]
