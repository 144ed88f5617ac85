"""Operations over lists in which `DTensor`s lie beside plain tensors, or beside those of other meshes.

PyTorch's optimisers and `clip_grad_norm_` pass all of a model's tensors to one operation, and `DTensor` refuses such a
list. Spread experts always have such neighbours.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from .._runtime._write_through import tensors_among

PREFIXES = ("_foreach_", "_fused_", "_amp_foreach_")


def by_mesh(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls an operation over lists once for each mesh in the first list, and once for its plain tensors."""
    results: dict[int, Any] = {}
    args = [each.full_tensor() if isinstance(each, DTensor) else each for each in args]
    groups = _grouped(getattr(each, "device_mesh", None) for each in args[0])
    # GradScaler's check shares its verdict between the ranks of a mesh, so plain tensors come first.
    for group in sorted(groups, key=lambda group: isinstance(args[0][group[0]], DTensor)):
        some = [[each[i] for i in group] if isinstance(each, (list, tuple)) and each else each for each in args]
        results.update(zip(group, _call(func, some, kwargs) or (), strict=False))
    return [results[position] for position in sorted(results)] or None


def _call(func: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> Any:
    """An update in place is elementwise, and runs on the local tensors: `DTensor` knows only some of them."""
    name, first = func.__name__, args[0][0]
    if not name.endswith("_") or name.startswith("_amp_") or not isinstance(first, DTensor):
        return func(*args, **kwargs)
    operands = [each for each in tensors_among(args) if each.dim() or isinstance(each, DTensor)]
    layouts = {(getattr(each, "device_mesh", None), getattr(each, "placements", None)) for each in operands}
    if len(layouts) > 1 or any(each.is_partial() for each in first.placements):
        return func(*args, **kwargs)
    local = [[getattr(t, "_local_tensor", t) for t in each] if isinstance(each, list) else each for each in args]
    func(*local, **kwargs)
    torch.autograd.graph.increment_version(args[0])
    return args[0]


def stack_scalars(scalars: Sequence[Tensor]) -> Tensor:
    """Every rank gets the whole values, as a `DTensor` if all lie on one mesh. These are the norms of gradients."""
    whole: dict[int, Tensor] = {}
    meshes = [getattr(each, "device_mesh", None) for each in scalars]
    for group in _grouped((mesh, getattr(each, "placements", ())) for mesh, each in zip(meshes, scalars, strict=True)):
        stacked = torch.stack([scalars[i] for i in group])
        whole.update(zip(group, stacked.full_tensor() if isinstance(stacked, DTensor) else stacked, strict=True))
    result = torch.stack([whole[position] for position in sorted(whole)])
    if meshes[0] is None or len(set(meshes)) > 1:
        return result
    return DTensor.from_local(result, meshes[0], [Replicate()] * meshes[0].ndim)


def _grouped(keys: Iterable[Hashable]) -> Iterable[list[int]]:
    """The positions of each key."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return groups.values()
