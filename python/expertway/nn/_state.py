"""Fits a state and a layer to each other, before PyTorch loads the one into the other."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .._ops._shards import local_experts
from .._runtime._tensors import FLOATS
from ..distributed import _shard_state
from ..quantization import _packed
from ..quantization._checks import require_finite_scales
from . import _migrations
from ._held import HeldWeight
from ._parts import MATRICES, ROUTED

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup

_WIDE = (*FLOATS, torch.float64)


def prepare(layer: Any, state: dict[str, Any], prefix: str) -> None:
    weights = {name: layer._weight(name) for name in MATRICES}
    decoded = _migrations.decoded_weights(weights, state, prefix, layer._ep._experts if layer._ep else 0)
    # PyTorch would convert to or from FP8 as if there were no scales.
    for name in (name for name in MATRICES if name not in decoded):
        given, held = state.get(prefix + name), getattr(layer, name)
        found = "low-bit" if f"{prefix}{name}.header" in state else getattr(given, "dtype", None)
        own = "low-bit" if isinstance(held, HeldWeight) else getattr(held, "dtype", None)
        if found and own and found != own and not (found in _WIDE and own in _WIDE):
            raise TypeError(
                f"`{prefix}{name}` is {found}, but the layer's is {own}; load both layers with the same `quantize`"
            )
    for name, partner in decoded.items():
        _make_room_for_decoded(layer, name, partner)
    _migrations.refine_scales(weights, state, prefix)
    if layer._ep is not None:
        keep_own_experts(state, prefix, layer._ep, ROUTED)
    for key in (f"{prefix}{name}_scales" for name in layer._block_rows):
        if isinstance(scales := state.get(key), Tensor):
            require_finite_scales(key, local_experts(key, scales))


def _make_room_for_decoded(layer: Any, name: str, partner: Tensor) -> None:
    """Replaces a quantised weight by a parameter like that of the other projection."""
    held = layer._weight(name)
    room = torch.zeros(held.shape, dtype=partner.dtype, device=held.device)
    room = layer._ep._shard(room) if layer._ep and name in ROUTED else room
    delattr(layer, name)
    layer.register_parameter(name, nn.Parameter(room, requires_grad=partner.requires_grad))
    setattr(layer, f"{name}_scales", None)
    layer._block_rows.pop(name, None)
    layer.input_format = None if name in ROUTED else layer.input_format


def keep_own_experts(state: dict[str, Any], prefix: str, ep: ExpertGroup, names: Collection[str]) -> None:
    """Leaves a `DTensor` for each of the tensors `names`, and this rank's experts of each part of a `HeldWeight`."""
    whole = [prefix + name for name in names]
    parts = [f"{prefix}{name}.{part}" for name in names for part in _packed.PARTS]
    entries = {key: state[key] for key in whole + parts if isinstance(state.get(key), Tensor) and state[key].dim()}
    for key, own in _shard_state.own_experts(entries, ep._mesh, ep._experts).items():
        state[key] = ep._shard(own) if key in whole else own
