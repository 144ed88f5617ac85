"""Low-bit weights as parts of modules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from . import _packed
from ._kernels import FLOATS
from ._ops import linear
from ._quantized import QuantizedWeight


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
