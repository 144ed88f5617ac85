"""Low-bit weights as parts of modules."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from . import _kernels, _native, _packed
from ._kernels import FLOATS
from ._ops import linear
from ._quantized import QuantizedWeight, quantize, require_format


class HeldWeight(nn.Module):
    """A low-bit `QuantizedWeight` that moves with the module that holds it, and is in that module's `state_dict`."""

    data: Tensor

    def __init__(self, weight: QuantizedWeight) -> None:
        super().__init__()
        self.hold(weight)

    def hold(self, weight: QuantizedWeight) -> None:
        self._packing, self.dtype = weight._packing, weight.dtype
        self.register_buffer("data", weight.data, persistent=False)

    @property
    def weight(self) -> QuantizedWeight:
        return QuantizedWeight._packed(self.data, self._packing, self.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    def extra_repr(self) -> str:
        return repr(self.weight)

    def __getstate__(self) -> dict[str, Any]:
        # The buffer's layout must not reach a file.
        return {"weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        HeldWeight.__init__(self, state["weight"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> HeldWeight:
        # Unlike other casts, `type` would convert the bytes.
        sample = fn(self.data.new_empty(0))
        self.data = fn(self.data) if sample.dtype == self.data.dtype else self.data.to(sample.device)
        dtype = fn(self.data.new_empty(0, dtype=self.dtype)).dtype
        self.dtype = dtype if dtype in FLOATS else self.dtype
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update(self.weight.state_dict(prefix=prefix))

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        *others: Any,
    ) -> None:
        if not any(name.startswith(prefix) for name in state_dict):
            missing_keys += [prefix + name for name in (*_packed.Packing(*self._packing).parts(), "header")]
            return
        given, name = QuantizedWeight.from_state_dict(state_dict, prefix=prefix), prefix.removesuffix(".")
        if given.shape != self.shape or not given._packing:
            raise ValueError(f"`{name}` is {given}, but must be a low-bit weight of shape {list(self.shape)}")
        if local_metadata.get("assign_to_params_buffers"):
            self.hold(given)
        elif given._packing == self._packing:
            self.data.copy_(given.data)
        else:
            raise TypeError(
                f"`{name}` is {given}, but the module's is {self.weight}, or has scales of another type or order; "
                "load both with the same options, or pass assign=True"
            )


class HeldLinear(nn.Module):
    """Takes the place of an `nn.Linear` whose weight is low-bit."""

    weight: HeldWeight

    def __init__(self, replaced: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = replaced.in_features, replaced.out_features
        self.register_parameter("bias", replaced._parameters["bias"])

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.weight, bias=self._parameters["bias"])


def unfilled(
    shape: Sequence[int], dtype: torch.dtype, format: str, group_size: int | None, zeros: str | None
) -> QuantizedWeight:
    """What `quantize` would make of a weight, on the meta device."""
    return quantize(torch.empty(shape, dtype=dtype, device="meta"), format, group_size=group_size, zeros=zeros)


def require_path(folder_or_hub_id: object) -> None:
    if not isinstance(folder_or_hub_id, str | os.PathLike):
        raise TypeError(f"`folder_or_hub_id` is {folder_or_hub_id!r}, but must be a string or a path")


def check_options(format: str | None, group_size: int | None, zeros: str | None) -> None:
    """Checks a loader's `quantize`, `group_size` and `zeros` before anything is read."""
    if format is not None:
        require_format("quantize", format)
        unfilled((16, 2**16), torch.bfloat16, format, group_size, zeros)
    for name, value in (("group_size", group_size), ("zeros", zeros)):
        if format is None and value is not None:
            raise ValueError(f"`{name}` is {value!r}, but applies only with quantize='int4'; leave it out")


def require_as_stored(packing: Sequence[int], format: str | None, group_size: int | None, zeros: str | None) -> None:
    """Refuses options that ask for something other than the low-bit weight that is stored."""
    if format is None:
        return
    own = _packed.Packing(*packing)
    asked = unfilled((own.outputs, own.inputs), torch.bfloat16, format, group_size, zeros)
    for name, value, field in (("quantize", format, 0), ("group_size", group_size, 3), ("zeros", zeros, 5)):
        if value is not None and (not asked._packing or asked._packing[field] != own[field]):
            found = _packed.FORMATS[own.format]
            found += f" with {_packed.ZEROS[own.zeros]} zeros in groups of {own.group_size}" if found == "int4" else ""
            raise ValueError(
                f"`{name}` is {value!r}, but the experts are {found} already, and are never requantised; leave it out"
            )


def read(
    stored: _native.StoredLayer, name: str, experts: range, packing: Sequence[int], dtype: torch.dtype
) -> QuantizedWeight:
    """Some experts of the part called `name`, on the CPU. They are quantised unless they are stored so."""
    data = _packed.empty(torch.empty(0, device="cpu"), [len(experts)], packing)
    stored.read_packed(_kernels._place(-1), (name, experts.start), packing, _kernels._view(name, data, -1))
    return QuantizedWeight._packed(data, packing, dtype)
