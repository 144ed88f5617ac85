"""Casts to 8 and 4 bits, and back."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_float, require_tensor, require_type
from .._native import MAX_MARGIN
from .._pickles import public
from .._runtime import _tensors
from .._runtime._library import call_op
from .._runtime._tensors import FLOATS
from . import _cast_kernels
from ._cast_kernels import FORMATS, TILE

_LARGEST = {"e4m3": 448.0, "e5m2": 57344.0}
_TRANSFORMER_ENGINE = "transformer_engine"


def check_history_options(length_name: str, length: int, margin: int, algorithm: str) -> None:
    for name, value in ((length_name, length), ("margin", margin)):
        if isinstance(value, bool) or not isinstance(value, int):
            raise TypeError(f"`{name}` is {value!r}, but must be of type int")
    if length < 1:
        raise ValueError(f"`{length_name}` is {length}, but must be at least 1")
    if not 0 <= margin <= MAX_MARGIN:
        raise ValueError(f"`margin` is {margin}, but must be 0 to {MAX_MARGIN}")
    if algorithm not in ("max", "most_recent"):
        raise ValueError(f'`algorithm` is {algorithm!r}, but must be "max" or "most_recent"')


@public
class AmaxHistory:
    """Delayed scaling of one tensor: a cast uses `multiplier` as it stands, and records the greatest magnitude it saw.

    `update` sets the multiplier to the format's largest value, over 2^`margin`, over the greatest of the last `length`
    steps' magnitudes (`algorithm="max"`) or this step's ("most_recent"). The state moves to the device of its casts.
    """

    def __init__(self, *, length: int = 1024, margin: int = 0, algorithm: str = "max") -> None:
        check_history_options("length", length, margin, algorithm)
        self._margin, self._algorithm = margin, algorithm
        self._format: str | None = None
        # Tensors made in inference mode could not be updated outside it.
        with torch.inference_mode(False):
            self.multiplier = torch.ones((), dtype=torch.float32, device="cpu")
            self.amaxes = torch.zeros(length, dtype=torch.float32, device="cpu")

    def update(self) -> None:
        """Ends a step, without waiting for the GPU. It does nothing before the first cast."""
        if self._format is not None:
            numerator = _LARGEST[self._format] / 2**self._margin
            _cast_kernels.update_history(self.multiplier, self.amaxes, numerator, self._algorithm == "most_recent")

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the state."""
        return {"multiplier": self.multiplier.clone(), "amaxes": self.amaxes.clone(), "format": self._format}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over, in place, the `state_dict` of a history of the same length."""
        require_type("state", state, Mapping, "a history's state_dict")
        if set(state) != {"multiplier", "amaxes", "format"}:
            raise ValueError(f"`state` has the keys {list(state)}, but must have multiplier, amaxes and format")
        if state["format"] not in (None, *_LARGEST):
            raise ValueError(f'`state` has the format {state["format"]!r}, but must have "e4m3", "e5m2" or None')
        tensors = {"multiplier": self.multiplier, "amaxes": self.amaxes}
        for name, own in tensors.items():
            if not isinstance(state[name], Tensor):
                raise TypeError(f"`state` has {name} of type {type(state[name]).__name__}, but must have a tensor")
            if state[name].shape != own.shape:
                raise ValueError(
                    f"`state` has {name} of shape {list(state[name].shape)}, but this history needs {list(own.shape)}"
                )
        if not 0 < (multiplier := state["multiplier"].item()) < math.inf:
            raise ValueError(f"`state` has the multiplier {multiplier}, but must have one that is finite and above 0")
        for name, own in tensors.items():
            own.copy_(state[name].detach())
        self._format = state["format"]

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # A copy shares nothing, and can be updated even if it was made in inference mode.
        with torch.inference_mode(False):
            self.multiplier, self.amaxes = self.multiplier.clone(), self.amaxes.clone()

    def _state_for(self, x: Tensor, format: str) -> tuple[Tensor, Tensor]:
        if self._format not in (None, format):
            raise ValueError(f'`history` has served casts to "{self._format}", but this is to "{format}"; use another')
        if x.is_meta:
            return self.multiplier.to(x.device), self.amaxes.to(x.device)
        if self.amaxes.device != x.device:
            if torch.compiler.is_compiling():
                self._move(x.device)
            else:
                with torch.inference_mode(False):
                    self._move(x.device)
        self._format = format
        return self.multiplier, self.amaxes

    def _move(self, device: torch.device) -> None:
        self.multiplier, self.amaxes = self.multiplier.to(device), self.amaxes.to(device)


@public
@dataclass(frozen=True, eq=False)
class Cast:
    """The result of `cast`. A value is its element of `data`, times its block's scale, times `tensor_scale` if any."""

    data: Tensor
    scales: Tensor
    format: str = "e4m3"
    block: tuple[int, int] | None = None
    # The type that was cast.
    dtype: torch.dtype = torch.bfloat16
    # Only NVFP4 has one.
    tensor_scale: Tensor | None = None
    # The cast of `x.mT`, if it was asked for.
    transposed: Cast | None = None

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, computed in float32 and rounded to `dtype`, which is by default the type that was cast."""
        dtype = require_float(self.dtype if dtype is None else dtype)
        tensors = (t.detach() if isinstance(t, Tensor) else t for t in (self.data, self.scales, self.tensor_scale))
        block_rows = _block_rows(self.format, self.block)
        return call_op(_cast_kernels.dequantize, *tensors, self.format, block_rows, _tensors.DTYPES.index(dtype))


def _block_rows(format: str, block: Any) -> int | None:
    if not isinstance(format, str) or (format, None) not in FORMATS:
        raise ValueError(
            f"`format` is {format!r}, but must be one of {', '.join(name for name, rows in FORMATS if rows is None)}"
        )
    if block is None:
        return None
    if format not in _LARGEST:
        raise ValueError(f'`block` is {block!r}, but "{format}" has blocks of its own; leave it out')
    if not isinstance(block, (tuple, list)) or tuple(block) not in ((1, TILE), (TILE, TILE)):
        raise ValueError(f"`block` is {block!r}, but must be None, (1, {TILE}) or ({TILE}, {TILE})")
    return 1 if block[0] == 1 else TILE


def cast(
    x: Tensor,
    format: str = "e4m3",
    *,
    block: tuple[int, int] | None = None,
    power_of_two: bool = False,
    epsilon: float = 0.0,
    formula: str = _TRANSFORMER_ENGINE,
    history: AmaxHistory | None = None,
    transposed: bool = False,
) -> Cast:
    """Casts `x`, [M, K] or [E, N, K], to "e4m3", "e5m2", "mxfp8", "mxfp8_e5m2" or "nvfp4". The result is detached.

    The first two have a float32 scale for each `block`, (1, 128) or (128, 128), or with None one for the whole tensor.
    `formula` ("transformer_engine" or "deep_ep") finds it from the greatest magnitude there, taken to be at least
    `epsilon`, and may raise it to a `power_of_two`. With `history`, the one scale comes from earlier steps instead.
    With `transposed`, the same read also makes the cast of `x.mT`.
    """
    require_tensor("x", x)
    if x.dtype not in FLOATS:
        raise TypeError(f"`x` is {x.dtype}, but must be bfloat16, float16 or float32")
    if x.dim() not in (2, 3):
        raise ValueError(f"`x` has shape {list(x.shape)}, but must be [rows, columns] or [matrices, rows, columns]")
    block_rows = _block_rows(format, block)
    if format == "nvfp4" and (x.shape[-1] % 2 or (transposed and x.shape[-2] % 2)):
        which = "last two dimensions" if transposed else "last dimension"
        raise ValueError(f"`x` has shape {list(x.shape)}, but NVFP4 packs two to a byte, so its {which} must be even")
    if history is None:
        results = call_op(
            _cast_kernels.cast, x.detach(), format, block_rows, transposed, formula, power_of_two, epsilon
        )
    else:
        require_type("history", history, AmaxHistory, "an ew.AmaxHistory")
        if format not in _LARGEST or block_rows or power_of_two or epsilon or formula != _TRANSFORMER_ENGINE:
            raise ValueError(
                '`history` is given, but delayed scaling is for "e4m3" or "e5m2" with no `block`, `power_of_two`, '
                "`epsilon` or `formula`"
            )
        results = call_op(_cast_kernels.cast_delayed, x.detach(), format, transposed, *history._state_for(x, format))

    def side(first: int, other: Cast | None) -> Cast:
        tensor_scale = results[first + 2] if format == "nvfp4" else None
        shape = None if block_rows is None else (block_rows, TILE)
        return Cast(results[first], results[first + 1], format, shape, x.dtype, tensor_scale, other)

    return side(0, side(3 if format == "nvfp4" else 2, None) if transposed else None)
