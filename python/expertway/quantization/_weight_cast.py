"""A weight's FP8 casts, made once for several microbatches."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import call_op, define
from ._recipe import Recipe, recipe_view


@dataclass(frozen=True, eq=False)
class WeightCast:
    """What `cast_weight` returns. It is for one process, and not to be stored."""

    _data: Tensor
    _shape: tuple[int, ...]
    _settings: tuple[Any, ...]


def _settings(recipe: Recipe) -> tuple[Any, ...]:
    """All that a weight's casts depend on."""
    return recipe._scaling == "block", recipe._power_of_two, recipe._options["margin"]


def _cast(w: Tensor, recipe: int) -> Tensor:
    index, view = w.get_device(), recipe_view(recipe, w)
    allocator = _tensors.tensor_allocator(w)
    return _native.cast_weight(_tensors.execution_context(index), allocator, view, _tensors.view_of("w", w, index))


def _fake(w: Tensor, recipe: int, in_blocks: bool) -> Tensor:
    blocks = w.shape[:-2].numel() * -(-w.shape[-2] // 128) * -(-w.shape[-1] // 128) if in_blocks else 1
    return w.new_empty(2 * (w.numel() + -(-blocks // 4) * 16), dtype=torch.uint8)


_op = define("cast_weight", "(Tensor w, int recipe, bool in_blocks) -> Tensor", lambda w, n, _: _cast(w, n), _fake)


def cast_of(w: Tensor, recipe: Recipe) -> WeightCast:
    settings = _settings(recipe)
    return WeightCast(call_op(_op, w.detach(), recipe._number, settings[0]), tuple(w.shape), settings)


def data_of(name: str, cast: Any, w: Any, recipe: Recipe | None) -> Tensor | None:
    """The bytes of `cast`, if it can be that of `w`."""
    if cast is None:
        return None
    if not isinstance(cast, WeightCast):
        raise TypeError(f"`{name}` is of type {type(cast).__name__}, but must come from ew.cast_weight, or be None")
    if recipe is None or _settings(recipe) != cast._settings:
        raise ValueError(f"`{name}` is given with the recipe {recipe!r}, but needs the one that it was made with")
    if cast._shape != (shape := tuple(getattr(w, "shape", ()))):
        raise ValueError(f"`{name}` is of a weight of shape {list(cast._shape)}, but must be of one of {list(shape)}")
    return cast._data
