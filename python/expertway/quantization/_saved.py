"""The saved form of a quantised weight. Later releases must read it, so no number here may change its meaning."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from . import _packed

if TYPE_CHECKING:
    from ._quantized import QuantizedWeight

_VERSION = 1
_CHOICES: dict[str, tuple[Any, ...]] = {
    "format": ("fp8", "int4", "fp6_e3m2", "fp6_e2m3", "mxfp4"),
    "dtype": (torch.bfloat16, torch.float16, torch.float32),
    "zeros": ("symmetric", "integer", "float"),
    "reordered": (False, True),
}


class _Header(NamedTuple):
    """It repeats what the tensors show, so that a lost or cut-off one cannot pass for another weight."""

    version: int
    format: int
    dtype: int
    # 0 for a single matrix.
    experts: int
    outputs: int
    inputs: int
    # The inputs of an int4 group or the rows of an FP8 block, and otherwise 0.
    block: int
    zeros: int
    reordered: int


def _header(w: QuantizedWeight) -> _Header:
    block, zeros, reordered = w.block_rows if w.format == "fp8" else 0, 0, 0
    if w.format == "int4":
        packing = _packed.Packing(*w._packing)
        block, reordered = packing.group_inputs, packing.reordered
        zeros = _CHOICES["zeros"].index(_packed.ZEROS[packing.zeros])
    format, dtype = _CHOICES["format"].index(w.format), _CHOICES["dtype"].index(w.dtype)
    experts, outputs, inputs = (0, *w.shape)[-3:]
    return _Header(_VERSION, format, dtype, experts, outputs, inputs, block, zeros, reordered)


def save(w: QuantizedWeight, prefix: str) -> dict[str, Tensor]:
    _require_prefix(prefix)
    if w._packing:
        parts = _packed.unpack(w.data, w._packing)
    else:
        place = "meta" if w.data.is_meta else "cpu"
        parts = {"codes": w.data.detach().to(place).contiguous(), "scales": w.scales.detach().to(place).contiguous()}
    parts["header"] = torch.tensor(_header(w), dtype=torch.int64, device="cpu")
    return {prefix + name: part for name, part in parts.items()}


def load(kind: type[QuantizedWeight], state: Mapping[str, Tensor], prefix: str) -> QuantizedWeight:
    _require_prefix(prefix)
    if not isinstance(state, Mapping):
        raise TypeError(f"`state` is of type {type(state).__name__}, but must be a mapping from names to tensors")
    parts = {name.removeprefix(prefix): state[name] for name in state if str(name).startswith(prefix)}
    header = _read_header(parts.pop("header", None), f"`{prefix}header`")
    format, dtype = _CHOICES["format"][header.format], _CHOICES["dtype"][header.dtype]
    names = ["codes", "scales", *["zeros"] * bool(header.zeros), *["groups"] * header.reordered]
    if set(parts) != set(names):
        raise ValueError(f"`state` has {sorted(parts)} beside `{prefix}header`, but that calls for {sorted(names)}")

    codes, scales = parts["codes"], parts["scales"]
    try:
        if format == "fp8":
            w = kind._fp8(codes, scales, header.block, dtype)
        elif format == "int4":
            w = kind._low_bit(format, codes, scales, dtype, parts.get("zeros"), header.block, parts.get("groups"))
        else:
            w = kind._low_bit(format, codes, scales, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the tensors beside `{prefix}header` make no weight: {error}") from None
    for field, said, found in zip(header._fields, header, _header(w), strict=True):
        if said != found:
            raise ValueError(f"`{prefix}header` has {field} {said}, but the tensors have {found}; `state` is damaged")
    return w


def _read_header(header: object, name: str) -> _Header:
    if header is None:
        raise ValueError(f"`state` has no {name}, but must be the `state_dict` of a QuantizedWeight")
    if not isinstance(header, Tensor) or header.dtype != torch.int64 or header.dim() != 1 or header.is_meta:
        raise TypeError(f"{name} is {header!r}, but must be a vector of int64 values")
    if len(header) and (version := int(header[0])) != _VERSION:
        advice = "load it with a newer Expertway" if version > _VERSION else "`state` is damaged"
        raise ValueError(f"{name} has version {version}, but this release reads version {_VERSION}; {advice}")
    if len(header) != len(_Header._fields):
        raise ValueError(f"{name} has {len(header)} values, but must have {len(_Header._fields)}; `state` is damaged")
    fields = _Header(*header.tolist())
    for field, choices in _CHOICES.items():
        if not 0 <= (value := getattr(fields, field)) < len(choices):
            raise ValueError(f"{name} has {field} {value}, but this release knows only 0 to {len(choices) - 1}")
    return fields


def _require_prefix(prefix: object) -> None:
    if not isinstance(prefix, str):
        raise TypeError(f"`prefix` is {prefix!r}, but must be a string")
