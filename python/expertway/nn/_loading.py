"""What the loaders of a layer and of a whole model share: their options, opening a layer, and reading its experts."""

import os
from collections.abc import Callable, Sequence

import torch

from .. import _native
from .._arguments import require_option, require_type
from .._runtime import _tensors
from .._runtime._weights import describe
from ..quantization import _packed
from ..quantization._quantized import QuantizedWeight, quantize


def unfilled(
    shape: Sequence[int], dtype: torch.dtype, format: str, group_size: int | None, zeros: str | None
) -> QuantizedWeight:
    """What `quantize` would make of a weight, on the meta device."""
    return quantize(torch.empty(shape, dtype=dtype, device="meta"), format, group_size=group_size, zeros=zeros)


def check_options(folder_or_hub_id: object, format: str | None, group_size: int | None, zeros: str | None) -> None:
    """Checks a loader's source, `quantize`, `group_size` and `zeros` before anything is read."""
    require_option("folder_or_hub_id", folder_or_hub_id, str | os.PathLike, "a string or a path")
    if format is not None:
        _native.WeightFormat.check_name("quantize", format)
        unfilled((16, 2**16), torch.bfloat16, format, group_size, zeros)
    for name, value in (("group_size", group_size), ("zeros", zeros)):
        if format is None and value is not None:
            raise ValueError(f"`{name}` is {value!r}, but applies only with quantize='int4'; leave it out")


def require_as_stored(stored: str, format: str | None, group_size: int | None, zeros: str | None) -> None:
    """Refuses options that ask for something other than the low-bit weight that is stored."""
    if format is None:
        return
    own = describe(stored)
    asked = describe(unfilled(own.matrix_shape, torch.bfloat16, format, group_size, zeros)._format)
    for name, value, is_same in (
        ("quantize", format, asked.name == own.name),
        ("group_size", group_size, asked.group_size == own.group_size),
        ("zeros", zeros, asked.zeros == own.zeros),
    ):
        if value is not None and not is_same:
            found = f"{own.name} with {own.zeros} zeros in groups of {own.group_size}" if own.zeros else own.name
            raise ValueError(
                f"`{name}` is {value!r}, but the experts are {found} already, and are never requantised; leave it out"
            )


def open_layer(
    folder_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    revision: str | None,
    token: str | bool | None,
    agree: Callable[[str, str], str] | None = None,
) -> _native.StoredLayer:
    """`agree` takes a name for the revision, and the commit that this rank has found. It gives all ranks' commit."""
    require_option("revision", revision, str | None, "a string: a branch, tag or commit")
    require_type("token", token, str | bool | None, "a string, True, False or None")
    source = os.path.expanduser(folder_or_hub_id)
    stored = _native.StoredLayer(source, layer, revision, token)
    commit = agree(f"{source}@{revision or 'main'}", stored.commit) if agree and stored.commit else stored.commit
    return stored if commit == stored.commit else _native.StoredLayer(source, layer, commit, token)


def read(stored: _native.StoredLayer, name: str, experts: range, format: str, dtype: torch.dtype) -> QuantizedWeight:
    """Some experts of the part called `name`, on the CPU. They are quantised unless they are stored so."""
    data = _packed.empty(torch.empty(0, device="cpu"), [len(experts)], format)
    stored.read_packed(_tensors.execution_context(-1), (name, experts.start), format, _tensors.view_of(name, data, -1))
    return QuantizedWeight._of(data, None, format, dtype)
