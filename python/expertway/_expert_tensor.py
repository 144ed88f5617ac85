"""The `DTensor` of experts that are spread over a group.

PyTorch's optimisers and `clip_grad_norm_` pass all of a model's tensors to one operation, and `DTensor` refuses a list
that mixes it with plain tensors or with another mesh. Spread experts always have such neighbours.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim import optimizer
from torch.utils import _foreach_utils

from . import _shard_state, _write_through

_OVER_LISTS = ("_foreach_", "_fused_", "_amp_foreach_")
# FSDP2 and FSDP1 have no hook, but these functions of theirs look at each parameter before any is taken over.
_FSDP_CHECKS = ("_verify_managed_param", "_validate_tensors_to_flatten")


class ExpertTensor(DTensor):
    """A `DTensor`, `Shard(0)` over the ranks of an `ExpertGroup`. So are its gradient and its optimiser's state."""

    __slots__ = ()
    # Files name the class by this.
    __module__ = "expertway"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            if sys._getframe(1).f_code.co_name in _FSDP_CHECKS:
                raise ValueError(
                    "the module has experts that are spread over an ExpertGroup, which FSDP must not shard again; call "
                    "ew.fully_shard, with the same arguments, in place of PyTorch's fully_shard"
                )
            inputs = _write_through.tensors_among((*args, *kwargs.values()))
            _require_one_rank(inputs)
            with _write_through.watching(inputs):
                if getattr(func, "__name__", "").startswith(_OVER_LISTS):
                    result = _by_mesh(func, args, kwargs)
                elif func is torch.stack and len(args) == 1 and not kwargs and not any(each.dim() for each in inputs):
                    result = _stack_scalars(inputs)
                else:
                    result = func(*args, **kwargs)
            for each in _write_through.tensors_among([result]):
                if type(each) is DTensor and not any(each is given for given in inputs):
                    each.__class__ = cls
            return result

    @staticmethod
    def __tensor_unflatten__(*flat: Any) -> Any:
        tensor = DTensor.__tensor_unflatten__(*flat)
        tensor.__class__ = ExpertTensor
        return tensor


def shard(local: Tensor, mesh: DeviceMesh, experts: int) -> ExpertTensor:
    """Unlike `DTensor.from_local`, this leaves `local` on its device."""
    shape = torch.Size((experts, *local.shape[1:]))
    meta = TensorMeta(shape, torch.empty_like(local, device="meta").stride(), local.dtype)
    return ExpertTensor(local.detach(), DTensorSpec(mesh, (Shard(0),), meta), requires_grad=False)  # type: ignore[call-arg]


@functools.cache
def watch_optimizers() -> None:
    """From now on, an optimiser that has loaded plain tensors for spread experts shards them before its next step."""
    optimizer.register_optimizer_step_pre_hook(lambda stepping, *_: _shard_states(stepping))


def _shard_states(stepping: torch.optim.Optimizer) -> None:
    # Left plain, one rank's moments would pass for all in the next distributed checkpoint.
    for parameter, state in stepping.state.items():
        if type(parameter) is not ExpertTensor:
            continue
        mesh, shape = parameter._spec.mesh, parameter._spec.shape
        plain = {key: each for key, each in state.items() if type(each) is Tensor and each.dim() == len(shape)}
        for key, own in _shard_state.own_experts(plain, mesh, shape[0]).items() if plain else ():
            state[key] = shard(own.clone(), mesh, shape[0])


def _require_one_rank(tensors: Sequence[Tensor]) -> None:
    """A shard that another rank has pickled still has that rank's place in its mesh."""
    places: dict[DeviceMesh, Any] = {}
    for mesh in (each.device_mesh for each in tensors if isinstance(each, DTensor)):
        if (first := places.setdefault(mesh, mesh.get_coordinate())) != (second := mesh.get_coordinate()):
            raise ValueError(
                f"the tensors are shard {first} and shard {second} of their experts, so one comes from another rank's "
                "file; load on each rank what that rank has saved, or use torch.distributed.checkpoint"
            )


def _grouped(keys: Iterable[Hashable]) -> Iterable[list[int]]:
    """The positions of each key."""
    groups: dict[Hashable, list[int]] = {}
    for position, key in enumerate(keys):
        groups.setdefault(key, []).append(position)
    return groups.values()


def _by_mesh(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Calls an operation over lists once for each mesh in the first list, and once for its plain tensors."""
    results: dict[int, Any] = {}
    args = [each.full_tensor() if isinstance(each, DTensor) else each for each in args]
    # GradScaler's check shares its verdict between the ranks of a mesh, so plain tensors come first.
    groups = _grouped(getattr(each, "device_mesh", None) for each in args[0])
    for group in sorted(groups, key=lambda group: isinstance(args[0][group[0]], DTensor)):
        some = [[each[i] for i in group] if isinstance(each, list | tuple) and each else each for each in args]
        results.update(zip(group, func(*some, **kwargs) or (), strict=False))
    return [results[position] for position in sorted(results)] or None


def _stack_scalars(scalars: Sequence[Tensor]) -> Tensor:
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


torch.serialization.add_safe_globals([ExpertTensor])
# PyTorch takes its foreach kernels by default only for these types.
optimizer._foreach_supported_types.append(ExpertTensor)
_foreach_utils._foreach_supported_types.append(ExpertTensor)
