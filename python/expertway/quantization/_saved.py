"""Makes a quantised weight from its parts, and saves and loads those. The native module owns the saved header."""

import operator
from collections.abc import Mapping

import torch
from torch import Tensor

from .._arguments import require_option, require_tensor, require_type
from .._native import WeightFormat
from .._runtime._tensors import FLOATS
from .._runtime._weights import Quantized, describe, fp8_format
from . import _packed
from ._checks import require_plain


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def fp8_from_parts(data: Tensor, scales: Tensor, block_rows: int) -> Quantized:
    """Copies nothing, except to widen the scales."""
    require_tensor("data", data, (torch.float8_e4m3fn,))
    require_tensor("scales", scales, (*FLOATS, torch.float8_e8m0fnu))
    if torch.compiler.is_compiling():
        # This fixes a symbolic integer. The shapes may stay symbolic, since each operation checks them when it runs.
        format = fp8_format(operator.index(block_rows))
    else:
        format = fp8_format(block_rows)
        WeightFormat.check_fp8_shapes(data.shape, scales.shape, block_rows)
    _require_beside("data", data, "scales", scales)
    return Quantized(data, scales.float(), format)


def low_bit_from_parts(name: str, group_size: int, **parts: Tensor | None) -> Quantized:
    """Packs a copy, in the format called `name`."""
    given = {key: part for key, part in parts.items() if part is not None}
    return _pack(given, str(WeightFormat.of_parts(name, group_size, _shapes(given))))


def save(w: Quantized, dtype: torch.dtype, prefix: str) -> dict[str, Tensor]:
    require_option("prefix", prefix, str, "a string")
    if w.scales is None:
        parts = _packed.unpack(w.data, w.format)
    else:
        place = "meta" if w.data.is_meta else "cpu"
        parts = {"codes": w.data.detach().to(place).contiguous(), "scales": w.scales.detach().to(place).contiguous()}
    parts["header"] = torch.tensor(describe(w.format).header(w.shape, name_of(dtype)), dtype=torch.int64, device="cpu")
    return {prefix + name: part for name, part in parts.items()}


def load(state: Mapping[str, Tensor], prefix: str) -> tuple[Tensor, Tensor | None, str, torch.dtype]:
    """The weight's data, scales and format, and the type that it is decoded to."""
    require_option("prefix", prefix, str, "a string")
    require_type("state", state, Mapping, "a mapping from names to tensors")
    parts = {name.removeprefix(prefix): state[name] for name in state if str(name).startswith(prefix)}
    header, name = parts.pop("header", None), f"`{prefix}header`"
    if header is None:
        raise ValueError(f"`state` has no {name}, but must be the `state_dict` of a QuantizedWeight")
    if not isinstance(header, Tensor) or header.dtype != torch.int64 or header.dim() != 1 or header.is_meta:
        raise TypeError(f"{name} is {header!r}, but must be a vector of int64 values")
    format, dtype = WeightFormat.read_header(prefix, header.tolist(), _shapes(parts))
    try:
        if format.block_rows is None:
            w = _pack(parts, str(format))
        else:
            w = fp8_from_parts(parts["codes"], parts["scales"], format.block_rows)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the tensors beside {name} make no weight: {error}") from None
    return *w, getattr(torch, dtype)


def _shapes(parts: Mapping[str, object]) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The name of each part's type, and its shape. The native module refuses what is no tensor by that name."""
    return {
        name: (name_of(part.dtype), part.shape) if isinstance(part, Tensor) else (f"of type {type(part).__name__}", ())
        for name, part in parts.items()
    }


def _pack(parts: Mapping[str, Tensor], format: str) -> Quantized:
    for name, part in parts.items():
        require_plain(name, part)
        _require_beside("codes", parts["codes"], name, part)
    detached = {name: part.detach() for name, part in parts.items()}
    if detached["scales"].dtype == torch.float8_e8m0fnu:
        detached["scales"] = detached["scales"].view(torch.uint8)
    return Quantized(_packed.pack(*map(detached.get, _packed.PARTS), format), None, format)


def _require_beside(first_name: str, first: Tensor, name: str, part: Tensor) -> None:
    if part.device != first.device:
        raise ValueError(f"`{name}` is on {part.device}, but `{first_name}` is on {first.device}; move it there")
