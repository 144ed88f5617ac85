"""Refuses a checkpoint whose tensors transformers would cast or drop, and so load as other values than they mean."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from .._native import Error

_FLOATS = ("BF16", "F16", "F32", "F64")
# What quantisers call the tensors that they store beside a weight.
_SIDE_TENSOR = re.compile(r"scale|zero|offset|quant|g_idx|absmax|amax|^SCB$|^_?weight_|(^|_)zp$")
# The KV cache and the attention are not quantised, so their scales are not needed.
_CACHE_SCALE = re.compile(r"\.([qkv]|kv|prob)_scale$")
_ADVICE = "the model is quantised in a way that this loader does not read, or that config.json does not describe"


def _owners(names: Iterable[str]) -> set[str]:
    """The names, and those of all the modules above them."""
    return {name.rsplit(".", cut)[0] for name in names for cut in range(name.count(".") + 1)}


def _is_side_tensor(name: str) -> bool:
    return bool(_SIDE_TENSOR.search(name.rpartition(".")[2]))


def require_exact(tensors: Mapping[str, Any], modules: Iterable[str], target: Callable[[str], Tensor | None]) -> None:
    """`tensors` are left to transformers and `modules` are quantised. `target` gives the model's tensor for a name."""
    targets = {name: target(name) for name in tensors}
    for name, tensor in targets.items():
        if tensor is not None and tensor.is_floating_point() and (dtype := tensors[name].get_dtype()) not in _FLOATS:
            raise Error(f"`{name}` is {dtype}, but must be BF16, F16 or F32; {_ADVICE}")
    quantised = {f"{module}.weight": target(f"{module}.weight") for module in modules}
    targets |= quantised
    read = _owners(name for name, tensor in targets.items() if tensor is not None)
    known = read | _owners(name for name in targets if not _is_side_tensor(name))
    for name in (name for name in tensors if targets[name] is None and not _CACHE_SCALE.search(name)):
        owner = name.rpartition(".")[0]
        if quantised.get(f"{owner}.weight") is not None:
            raise Error(f"`{name}` has no known role in a module that is quantised as config.json describes")
        while owner and owner not in known:
            owner = owner.rpartition(".")[0]
        # A whole part may go unread, such as a vision tower or a layer for speculative decoding.
        if _is_side_tensor(name) and (not owner or owner in read):
            raise Error(f"`{name}` would be dropped unread; {_ADVICE}")
