"""Quantised weights as parts of modules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._native import WeightFormat
from .._runtime._tensors import FLOATS
from .._runtime._weights import describe
from .._runtime._write_through import write_through
from ..functional import linear
from ..quantization import _packed
from ..quantization._quantized import QuantizedWeight

_EXPERTS, _DTYPE = map(WeightFormat.HEADER_FIELDS.index, ("experts", "dtype"))


class HeldWeight(nn.Module):
    """A `QuantizedWeight` that moves with the module that holds it, and is in that module's `state_dict`.

    `shard` is that of an `ExpertGroup`, if the weight holds one rank's experts.
    """

    data: Tensor
    scales: Tensor
    _is_fp8: bool

    def __init__(self, weight: QuantizedWeight, shard: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self._shard = shard
        self.hold(weight)

    def hold(self, weight: QuantizedWeight) -> None:
        self._format, self.dtype, self._is_fp8 = weight._format, weight.dtype, not weight._is_packed
        self._buffers.clear()
        shard = self._shard or (lambda whole: whole)
        self.register_buffer("data", shard(weight.data), persistent=False)
        # `torch.distributed.checkpoint` looks for an attribute behind each key of a state.
        for name in self._keys():
            is_held = self._is_fp8 and name == "scales"
            self.register_buffer(name, shard(weight.scales) if is_held else weight.data.new_empty(0, dtype=torch.uint8))

    @property
    def weight(self) -> QuantizedWeight:
        data: Any = self.data
        scales: Any = self.scales if self._is_fp8 else None
        if self._shard is not None:
            data, scales = data._local_tensor, None if scales is None else scales._local_tensor
        return QuantizedWeight._of(data, scales, self._format, self.dtype)

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def numel(self) -> int:
        """The number of values that it stands for, on all ranks."""
        return len(self.data) * self.shape[1:].numel() if self._shard else self.shape.numel()

    def extra_repr(self) -> str:
        return repr(self.weight)

    def __getstate__(self) -> dict[str, Any]:
        # The buffer's layout must not reach a file.
        return {"weight": self.weight}

    def __setstate__(self, state: dict[str, Any]) -> None:
        HeldWeight.__init__(self, state["weight"])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> HeldWeight:
        def move(tensor: Tensor) -> Tensor:
            sample = fn(tensor.new_empty(0))
            return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)

        data, scales, format = self.weight._stored
        dtype = fn(data.new_empty(0, dtype=self.dtype)).dtype
        moved = move(data), None if scales is None else move(scales)
        self.hold(QuantizedWeight._of(*moved, format, dtype if dtype in FLOATS else self.dtype))
        return self

    def _keys(self) -> list[str]:
        parts = ("codes", "scales") if self._is_fp8 else (name for name, _, _ in describe(self._format).parts)
        return [*parts, "header"]

    @torch.inference_mode(False)
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        weight = self.weight
        for name, part in weight.state_dict().items():
            if name == "header":
                part[_EXPERTS] = len(self.data) if self._shard else part[_EXPERTS]
                part = write_through(part, partial(_require_header, prefix + name, part.tolist()))
            elif self._is_fp8:
                part = weight.data if name == "codes" else weight.scales
            else:
                part = write_through(part, partial(_repack, weight, name))
            destination[prefix + name] = self._shard(part) if self._shard and name != "header" else part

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
            missing_keys += [prefix + name for name in self._keys()]
            return
        # The owner of a spread weight has left only this rank's experts in the other entries.
        if (
            self._shard
            and isinstance(header := state_dict.get(f"{prefix}header"), Tensor)
            and header.numel() > _EXPERTS
        ):
            state_dict[f"{prefix}header"] = header = header.clone()
            header[_EXPERTS] = self.shape[0]
        given, name = QuantizedWeight.from_state_dict(state_dict, prefix=prefix), prefix.removesuffix(".")
        if given.shape != self.shape or given._is_packed == self._is_fp8:
            kind = "an FP8" if self._is_fp8 else "a low-bit"
            raise ValueError(f"`{name}` is {given}, but must be {kind} weight of shape {list(self.shape)}")
        if local_metadata.get("assign_to_params_buffers"):
            self.hold(given)
        elif given._format == self._format:
            self.weight.data.copy_(given.data)
            if self._is_fp8:
                self.weight.scales.copy_(given.scales)
        else:
            raise TypeError(
                f"`{name}` is {given}, but the module's is {self.weight}, or has scales of another type or order; "
                "load both with the same options, or pass assign=True"
            )


def _repack(weight: QuantizedWeight, name: str, part: Tensor, changed: range) -> None:
    """Gives `weight` a new `part`, and keeps its other parts as they are now."""
    some = slice(changed.start, changed.stop) if len(weight.shape) == 3 else slice(None)
    parts = _packed.unpack(weight.data[some], weight._format) | {name: part[some]}
    weight.data[some] = _packed.pack(*map(parts.get, _packed.PARTS), weight._format)


def _require_header(key: str, own: Sequence[int], header: Tensor, _: range) -> None:
    for index, (field, held, given) in enumerate(zip(WeightFormat.HEADER_FIELDS, own, header.tolist(), strict=True)):
        if given != held and index != _DTYPE:
            raise ValueError(
                f"`{key}` was given {field} {given}, but the module's weight has {held}, which a write cannot change; "
                "load both with the same options"
            )


class HeldLinear(nn.Module):
    """Takes the place of an `nn.Linear` whose weight is quantised."""

    weight: HeldWeight

    def __init__(self, replaced: nn.Linear) -> None:
        super().__init__()
        self.in_features, self.out_features = replaced.in_features, replaced.out_features
        self.register_parameter("bias", replaced._parameters["bias"])

    def forward(self, x: Tensor) -> Tensor:
        w = self.weight.weight
        narrow = w._input(x)
        y = linear(narrow, w, bias=self._parameters["bias"])
        return y if narrow is x else y.to(x.dtype)
