"""Weights that are stored in fewer than 16 bits."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_float, require_option, require_tensor
from .._native import WeightFormat
from .._pickles import public
from .._runtime._library import call_op
from .._runtime._tensors import FLOATS, multiplies_fp8
from .._runtime._weights import Quantized, describe, fact, fp8_format, weight_shape
from . import _fp8_blocks, _packed, _saved, _tiled, _torchao_tensors
from ._checks import (
    require_finite_parts,
    require_finite_scales,
    require_global_scales,
    require_matrices,
    require_plain,
)

BLOCK, STEP = WeightFormat.FP8_BLOCK, WeightFormat.FP8_STEP


@public
class QuantizedWeight:
    """A weight, [N, K] or [E, N, K], that `experts`, `linear` and `grouped_linear` take in place of a tensor.

    Make one with `quantize`, or wrap tensors that are already quantised with the method of their format's name.
    """

    # Only a plain FP8 weight has this. A low-bit weight's `data` is in a private layout, which must never reach a file.
    scales: Tensor

    def __init__(self, *, _data: Tensor, _scales: Tensor | None, _format: str, _dtype: torch.dtype) -> None:
        self.data, self._format, self.dtype = _data, _format, _dtype
        if _scales is not None:
            self.scales = _scales

    @staticmethod
    def fp8(
        data: Tensor,
        scales: Tensor,
        *,
        block_rows: int = BLOCK,
        block_columns: int = BLOCK,
        dtype: torch.dtype = torch.bfloat16,
    ) -> QuantizedWeight:
        """Wraps E4M3 `data`, whose value at [n, k] is multiplied by `scales[n // block_rows, k // block_columns]`.

        `scales` has as many dimensions as `data`, and one of size 1 is shared. `data` is used in place if each
        output has one scale, or if blocks are multiples of 16 by 128. Finer blocks pack a copy. `dtype` is what
        `dequantize` returns by default. Scales must be finite, but on a GPU only a packed copy waits to check them.
        """
        w = QuantizedWeight._of(*_fp8_blocks.wrap(data, scales, block_rows, block_columns), require_float(dtype))
        if scales.is_cpu:
            require_finite_scales("scales", scales)
        return w

    @staticmethod
    def _fp8(data: Tensor, scales: Tensor, block_rows: int, dtype: torch.dtype) -> QuantizedWeight:
        """Checks types and shapes, but no values."""
        return QuantizedWeight._of(*_saved.fp8_from_parts(data, scales, block_rows), require_float(dtype))

    @staticmethod
    def int4(
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        group_size: int,
        groups: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> QuantizedWeight:
        """Packs a copy of uint8 `codes`, [.., N, K / 2], which have the even inputs in their low nibbles.

        `scales` and `zeros` are [.., N, ceil(K / group_size)]. A code `q` stands for `(q - 8) * scale` without `zeros`,
        `(q - zero) * scale` if they are uint8, and `(q - 8) * scale + zero` if they are of the scales' type.
        A `group_size` of -1 is a whole row. `groups`, int32 [.., K], gives each input's group if groups are not runs.
        """
        parts = {"codes": codes, "scales": scales, "zeros": zeros, "groups": groups}
        return QuantizedWeight._low_bit("int4", dtype, group_size, **parts)

    @staticmethod
    def fp6(
        codes: Tensor, scales: Tensor, *, format: str = "fp6_e3m2", dtype: torch.dtype = torch.bfloat16
    ) -> QuantizedWeight:
        """Packs a copy of uint8 `codes`, [.., N, K * 3 / 4], low bits first. `scales` is [.., N, 1]."""
        if format not in ("fp6_e3m2", "fp6_e2m3"):
            raise ValueError(f"`format` is {format!r}, but must be 'fp6_e3m2' or 'fp6_e2m3'")
        return QuantizedWeight._low_bit(format, dtype, codes=codes, scales=scales)

    @staticmethod
    def mxfp4(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> QuantizedWeight:
        """Packs a copy of uint8 `codes`, [.., N, K / 2], low nibbles first. `scales` is E8M0, [.., N, ceil(K / 32)]."""
        return QuantizedWeight._low_bit("mxfp4", dtype, codes=codes, scales=scales)

    @staticmethod
    def nvfp4(
        codes: Tensor, scales: Tensor, global_scales: Tensor, *, dtype: torch.dtype = torch.bfloat16
    ) -> QuantizedWeight:
        """Packs a copy of uint8 `codes`, [.., N, K / 2], low nibbles first. `scales` is E4M3, [.., N, ceil(K / 16)].

        `global_scales` multiplies them. It has one value, one for each matrix, or with a further dimension one for each
        equal run of a matrix's outputs, such as its gates and its ups.
        """
        return QuantizedWeight._low_bit(
            "nvfp4", dtype, codes=codes, scales=scales, global_scales=_of_each_output(global_scales, codes)
        )

    @staticmethod
    def mxfp8(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> QuantizedWeight:
        """Packs a copy of E4M3 `codes`, [.., N, K]. `scales` is E8M0, [.., N, ceil(K / 32)]."""
        return QuantizedWeight._low_bit("mxfp8", dtype, codes=_as_bytes(codes, torch.float8_e4m3fn), scales=scales)

    @staticmethod
    def int8(
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        group_size: int = -1,
        groups: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> QuantizedWeight:
        """As `int4`, for `codes` of shape [.., N, K]. They and any `zeros` are int8, or uint8 and 128 higher."""
        parts = {
            "codes": _as_bytes(codes, torch.int8),
            "scales": scales,
            "zeros": _as_bytes(zeros, torch.int8),
            "groups": groups,
        }
        return QuantizedWeight._low_bit("int8", dtype, group_size, **parts)

    @staticmethod
    def _low_bit(format: str, dtype: torch.dtype, group_size: int = -1, **parts: Any) -> QuantizedWeight:
        w = QuantizedWeight._of(*_saved.low_bit_from_parts(format, group_size, **parts), require_float(dtype))
        require_finite_parts("", parts)
        return w

    @staticmethod
    def from_torchao(weight: Tensor) -> QuantizedWeight:
        """A copy of torchao's `Int4TilePackedTo4dTensor`, `Float8Tensor` or `Int8Tensor`, with the same values."""
        # The names are enough, and spare the import.
        kinds = [kind.__name__ for kind in type(weight).__mro__]
        if "Float8Tensor" in kinds:
            return QuantizedWeight._of(*_torchao_tensors.from_float8(weight), require_float(weight.dtype))
        if "Int8Tensor" in kinds:
            return QuantizedWeight._of(*_torchao_tensors.from_int8(weight), require_float(weight.dtype))
        if "Int4TilePackedTo4dTensor" in kinds:
            return QuantizedWeight._of(*_tiled.from_tensor(weight), torch.bfloat16)
        raise TypeError(
            f"`weight` is of type {kinds[0]}, but must be torchao's Int4TilePackedTo4dTensor, from "
            "int4_packing_format='tile_packed_to_4d', or its Float8Tensor or Int8Tensor"
        )

    def to_torchao(self) -> Tensor:
        """A copy as torchao's `Int4TilePackedTo4dTensor`, if that can hold the same values."""
        return _tiled.to_tensor(self._stored, repr(self))

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor], *, prefix: str = "") -> QuantizedWeight:
        """The weight whose `state_dict` is the entries that start with `prefix`, on the device of its codes."""
        w = QuantizedWeight._of(*_saved.load(state, prefix))
        require_finite_parts(prefix, state)
        return w

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """CPU tensors in a versioned layout that depends on no device or kernel. Their names start with `prefix`."""
        return _saved.save(self._stored, self.dtype, prefix)

    @property
    def format(self) -> str:
        """The name of its format, as `quantize` takes it."""
        return fact(self._format, "name")

    @property
    def block_rows(self) -> int:
        """The outputs that share a scale in an FP8 weight."""
        if self._is_packed:
            raise AttributeError(f"this {self.format} weight is packed, but only a plain FP8 weight has `block_rows`")
        return fact(self._format, "block_rows")

    @property
    def shape(self) -> torch.Size:
        """The shape of the weight that this stands for."""
        return weight_shape(*self._stored)

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The memory that it takes, scales included."""
        return self.data.nbytes + (0 if self._is_packed else self.scales.nbytes)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, worked out in float32 and rounded to `dtype`, by default `self.dtype`."""
        dtype = self.dtype if dtype is None else require_float(dtype)
        return call_op(_packed.dequantize, *as_triple(self), dtype)

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        """The same weight on `device`."""
        require_option("device", device, (torch.device, str, int), "a device; `dequantize` gives other types")
        scales = None if self._is_packed else self.scales.to(device)
        return QuantizedWeight._of(self.data.to(device), scales, self._format, self.dtype)

    def tensors(self) -> dict[str, Tensor]:
        """The plain tensors that hold it, not copies. Those of a stack are indexed by expert."""
        return {"data": self.data} if self._is_packed else {"data": self.data, "scales": self.scales}

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> QuantizedWeight:
        """A weight of this one's format, held in place by other `tensors()`, with any number of experts."""
        own, experts = self.tensors(), len(self.shape) - 2
        if not isinstance(tensors, Mapping) or tensors.keys() != own.keys():
            found = list(tensors) if isinstance(tensors, Mapping) else type(tensors).__name__
            raise ValueError(f"`tensors` is {found}, but must be a mapping with the keys {list(own)}")
        for name, like in own.items():
            require_tensor(name, given := tensors[name], (like.dtype,))
            if given.dim() != like.dim() or given.shape[experts:] != like.shape[experts:]:
                expected = ", ".join(["experts"] * experts + [str(size) for size in like.shape[experts:]])
                raise ValueError(f"`{name}` has shape {list(given.shape)}, but must be [{expected}]")
        data, scales = tensors["data"], tensors.get("scales")
        if scales is not None:
            is_shared = experts and len(self.scales) < len(self.data)
            wanted = [1] if is_shared else list(data.shape[:experts])
            if scales.device != data.device or list(scales.shape[:experts]) != wanted:
                raise ValueError(
                    f"`scales` has shape {list(scales.shape)} on {scales.device}, but with this `data` must be "
                    f"{wanted + list(scales.shape[experts:])} on {data.device}"
                )
        return QuantizedWeight._of(data, scales, self._format, self.dtype)

    def copy_(self, source: QuantizedWeight) -> QuantizedWeight:
        """Overwrites its values in place, where a captured graph sees them. `source` has the same format and shape."""
        if not isinstance(source, QuantizedWeight):
            raise TypeError(f"`source` is of type {type(source).__name__}, but must be a QuantizedWeight")
        layouts = [(w._format, [list(tensor.shape) for tensor in w.tensors().values()]) for w in (source, self)]
        if layouts[0] != layouts[1]:
            raise ValueError(f"`source` has the format and shapes {layouts[0]}, but must have {layouts[1]}")
        for name, own in self.tensors().items():
            if any(size > 1 and not stride for size, stride in zip(own.shape, own.stride(), strict=True)):
                raise ValueError(f"this weight's `{name}` is expanded, but must have its own values to be overwritten")
        for own, new in zip(self.tensors().values(), source.tensors().values(), strict=True):
            own.detach().copy_(new.detach())
        return self

    def __repr__(self) -> str:
        values = {name: getattr(describe(self._format), name) for name in ("block_rows", "group_size", "zeros")}
        options = "".join(f"{name}={value!r}, " for name, value in values.items() if value is not None)
        return (
            f"QuantizedWeight(format={self.format!r}, shape={list(self.shape)}, {options}"
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        # `pickle` writes an FP8 tensor, but cannot read it back, so those go as bytes.
        if self._is_packed:
            saved = self.state_dict()
            if self.format == "nvfp4":
                saved["scales"] = saved["scales"].view(torch.uint8)
            # The device goes as a tensor, so that `torch.load` can map it.
            return {"saved": saved, "place": self.data.new_empty(0)}
        state = {name: getattr(self, name) for name in ("format", "data", "dtype", "scales", "block_rows")}
        return state | {"data": self.data.view(torch.uint8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saved" in state:
            saved = dict(state["saved"])
            if "global_scales" in saved:
                saved["scales"] = saved["scales"].view(torch.float8_e4m3fn)
            # Its scales are not checked, since a pickle that does not open cannot be repaired.
            w = QuantizedWeight._of(*_saved.load(saved, "")).to(state["place"].device)
        else:
            data = state["data"].view(torch.float8_e4m3fn)
            w = QuantizedWeight._of(data, state["scales"], fp8_format(state["block_rows"]), state["dtype"])
        vars(self).update(vars(w))

    def __copy__(self) -> QuantizedWeight:
        return self.to(self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        result = copy.copy(self)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    @staticmethod
    def _of(data: Tensor, scales: Tensor | None, format: str, dtype: torch.dtype) -> QuantizedWeight:
        """The inverse of `as_triple`. It checks nothing."""
        return QuantizedWeight(_data=data, _scales=scales, _format=format, _dtype=dtype)

    @property
    def _is_packed(self) -> bool:
        return not hasattr(self, "scales")

    @property
    def _stored(self) -> Quantized:
        return Quantized(self.data, getattr(self, "scales", None), self._format)

    def _input(self, x: Tensor) -> Tensor:
        """`x` in a type that this can multiply. A norm can hand over float32, which only the CPU takes."""
        if x.dtype != torch.float32 or x.is_cpu or torch.is_autocast_enabled("cuda"):
            return x
        return x.to(torch.bfloat16 if self.dtype == torch.float32 else self.dtype)


def as_triple(w: Tensor | QuantizedWeight) -> tuple[Tensor, Tensor | None, str]:
    """A weight as the operations take it: its data, its scales or None, and its format. A quantised one is frozen."""
    if not isinstance(w, QuantizedWeight):
        return w, None, ""
    data, scales = w.data, getattr(w, "scales", None)
    if scales is not None and (data.requires_grad or scales.requires_grad):
        data, scales = data.detach(), scales.detach()
    return data, scales, w._format


def casts_rows(w: Tensor | QuantizedWeight, input_format: str | None) -> bool:
    """Whether the rows that meet `w` are cast to FP8 on its device, so that a dispatch may as well cast them."""
    if not isinstance(w, QuantizedWeight) or not multiplies_fp8(w.data, "4-bit" if w._is_packed else "fp8"):
        return False
    return (input_format == "fp8" and fact(w._format, "takes_fp8_inputs")) if w._is_packed else True


def quantize(
    weight: Tensor,
    format: str,
    *,
    group_size: int | None = None,
    zeros: str | None = None,
    block: str | tuple[int, int] | None = None,
) -> QuantizedWeight:
    """Quantises `weight`, [N, K] or [E, N, K], on its own device. No gradient flows back to it.

    `"fp8"` is E4M3 with a float32 scale for each `block` of each matrix: (128, 128) by default, or any (rows, columns),
    "channel" or "tensor". `"fp6"` (or `"fp6_e3m2"`) and `"fp6_e2m3"` have a scale for each row, `"mxfp4"` and `"mxfp8"`
    a power of two for each 32 inputs, and `"nvfp4"` an E4M3 scale for each 16. `"int4"` and `"int8"` have a scale for
    each `group_size` inputs (-1 is a whole row), and `zeros` that are "integer", "symmetric" or, for int4, "float". The
    defaults are 128 and "float" for int4, and -1 and "symmetric" for int8.

    NaN and Inf are refused. Only FP8 with the default blocks can be made in compiled code or a CUDA graph, where they
    make all of that matrix's values NaN instead.
    """
    require_matrices("weight", weight, FLOATS)
    # With options that are not FP8's, the native module refuses it.
    if format == "fp8" and group_size is None and zeros is None:
        return QuantizedWeight._of(*_fp8_blocks.quantize(weight, block), weight.dtype)
    packed = str(WeightFormat.for_quantizing(format, weight.shape, _saved.name_of(weight.dtype), group_size, zeros))
    if block is not None:
        raise ValueError(f"`block` is {block!r}, but applies only to 'fp8', not to {format!r}; leave it out")
    require_plain("weight", weight)
    return QuantizedWeight._of(_packed.quantize(weight.detach(), packed, 1), None, packed, weight.dtype)


def _as_bytes(part: Any, signed: torch.dtype) -> Any:
    """Codes or zeros of the type `signed` as they are saved. An int8 is stored 128 higher."""
    if not isinstance(part, Tensor) or part.dtype != signed:
        return part
    return part.view(torch.uint8) ^ 128 if signed == torch.int8 else part.view(torch.uint8)


def _of_each_output(global_scales: Tensor, codes: Tensor) -> Tensor:
    require_matrices("codes", codes, (torch.uint8,))
    require_tensor("global_scales", global_scales, FLOATS)
    require_global_scales("global_scales", global_scales)
    *experts, outputs, _ = codes.shape
    runs = global_scales.expand(experts).unsqueeze(-1) if list(global_scales.shape) in ([], experts) else global_scales
    if list(runs.shape[:-1]) != experts or not runs.shape[-1] or outputs % runs.shape[-1]:
        raise ValueError(
            f"`global_scales` has shape {list(global_scales.shape)}, but must be [], {experts}, or that with one more "
            f"dimension that divides the {outputs} outputs"
        )
    return runs.float().repeat_interleave(outputs // runs.shape[-1], -1)
