"""The `DTensor` of experts that are spread over a group. It mends or refuses what a plain `DTensor` would get wrong."""

import math
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.optim import optimizer
from torch.utils import _foreach_utils

from .._runtime._torch import without_subclass_overrides
from .._runtime._write_through import tensors_among, watching
from . import _mixed_lists, _shard_state

# Functions that cut a tensor along a dimension, and the place of `dim` among their arguments.
_CUTS = {"select": 1, "narrow": 1, "unbind": 1, "split": 2, "chunk": 2, "tensor_split": 2, "split_with_sizes": 2}


class ExpertTensor(DTensor):
    """A `DTensor`, `Shard(0)` over the ranks of an `ExpertGroup`. So are its gradient and its optimiser's state."""

    # Files name the class by this.
    __module__ = "expertway"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with without_subclass_overrides():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            caller, inputs = sys._getframe(1), tensors_among((*args, *kwargs.values()))
            _meet(caller)
            _require_one_rank(inputs)
            with watching(inputs), ExitStack() as modes:
                # A view of a `DTensor` that was made outside inference mode cannot be made inside it.
                if torch.is_inference_mode_enabled() and not any(each.is_inference() for each in inputs):
                    modes.enter_context(torch.inference_mode(False))
                    modes.enter_context(torch.no_grad())
                result = _run(func, args, kwargs, caller)
            for each in tensors_among([result]):
                if type(each) is DTensor and not any(each is given for given in inputs):
                    each.__class__ = cls
            return result

    @staticmethod
    def __tensor_unflatten__(*flat: Any) -> Any:
        tensor = DTensor.__tensor_unflatten__(*flat)
        tensor.__class__ = ExpertTensor
        return tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy


def shard(local: Tensor, mesh: DeviceMesh, experts: int) -> ExpertTensor:
    """Unlike `DTensor.from_local`, this leaves `local` on its device."""
    shape = torch.Size((experts, *local.shape[1:]))
    spec = DTensorSpec(
        mesh, (Shard(0),), TensorMeta(shape, torch.empty_like(local, device="meta").stride(), local.dtype)
    )
    return ExpertTensor(local.detach(), spec, requires_grad=False)


def _meet(caller: FrameType) -> None:
    """FSDP and the optimisers have no hook for a new parameter, but these functions of theirs look at each."""
    function = caller.f_code.co_name
    if function in ("_verify_managed_param", "_validate_tensors_to_flatten"):
        raise ValueError(
            "the module has experts that are spread over an ExpertGroup, which FSDP must not shard again; call "
            "ew.fully_shard, with the same arguments, in place of PyTorch's fully_shard"
        )
    owner = caller.f_locals.get("self") if function == "add_param_group" else None
    if isinstance(owner, torch.optim.Optimizer) and not vars(owner).get("_shards_states"):
        vars(owner)["_shards_states"] = owner.register_load_state_dict_post_hook(_shard_states)


def _run(func: Any, args: Sequence[Any], kwargs: dict[str, Any], caller: FrameType) -> Any:
    name, first = getattr(func, "__name__", ""), args[0] if args else None
    if func in (torch._foreach_norm, torch.linalg.vector_norm) and args[1:] == (math.inf,) and not kwargs:
        return _largest(first) if isinstance(first, Tensor) else list(map(_largest, args[0]))
    if name.startswith(_mixed_lists.PREFIXES):
        return _mixed_lists.by_mesh(func, args, kwargs)
    if func is torch.stack and len(args) == 1 and not kwargs and not any(each.dim() for each in args[0]):
        return _mixed_lists.stack_scalars(args[0])
    if isinstance(first, ExpertTensor):
        if name == "__set__" and func.__self__.__name__ == "data":
            return _set_data(first, args[1])
        # Adafactor takes the norm of a whole parameter so. Anyone else gets this rank's part, as from any `DTensor`.
        if name == "item" and caller.f_globals.get("__name__", "").startswith("torch.optim"):
            return first.full_tensor().item()
        if first.placements[0].is_shard():
            # Copies of the same experts, in several groups, share their gradients so.
            if func is dist.all_reduce:
                return func(first._local_tensor, *args[1:], **kwargs)
            _refuse_cut(name, args, kwargs)
    return func(*args, **kwargs)


def _largest(tensor: Any) -> Tensor:
    """The infinity norm, which PyTorch refuses to take of an empty shard."""
    if not isinstance(tensor, DTensor) or any(each.is_partial() for each in tensor.placements):
        return torch.linalg.vector_norm(tensor, math.inf)
    local = tensor._local_tensor
    largest = torch.linalg.vector_norm(local, math.inf) if local.numel() else local.new_zeros(())
    return DTensor.from_local(largest, tensor.device_mesh, [Partial("max")] * tensor.device_mesh.ndim)


def _set_data(tensor: ExpertTensor, data: Tensor) -> None:
    """`DTensor` would keep its old local tensor."""
    if not isinstance(data, DTensor):
        if data.shape[:1] != tensor._local_tensor.shape[:1]:
            raise ValueError(
                f"`data` has shape {list(data.shape)}, but must be a DTensor, or hold this rank's "
                f"{len(tensor._local_tensor)} experts"
            )
        data = shard(data, tensor.device_mesh, len(tensor))
    tensor.data, tensor._local_tensor, tensor._spec = data, data._local_tensor, data._spec


def _refuse_cut(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """`DTensor` would cut a gathered copy. That waits for all ranks, and a write to the piece is lost."""
    dims, sharded = args[0].dim(), args[0].placements[0].dim
    if name in _CUTS:
        cuts = (args[_CUTS[name]] if len(args) > _CUTS[name] else kwargs.get("dim", 0)) % dims == sharded
    elif name in ("__getitem__", "__setitem__"):
        index = [each for each in (args[1] if isinstance(args[1], tuple) else args[1:2]) if each is not None]
        rest = [slice(None)] * (dims - sum(each is not ... for each in index))
        own = [*(each for given in index for each in (rest if given is ... else [given])), *rest][sharded]
        cuts = not isinstance(own, slice) or own != slice(None)
    else:
        return
    if cuts:
        raise ValueError(
            "the experts are spread over ranks, so they cannot be indexed or split here; index `to_local()` for this "
            "rank's experts, or `full_tensor()`, on all ranks at once, for a copy of all"
        )


def _shard_states(loaded: torch.optim.Optimizer) -> None:
    """Left plain, one rank's moments would pass for those of all ranks in the next distributed checkpoint."""
    for parameter, state in loaded.state.items():
        if isinstance(parameter, ExpertTensor):
            mesh, shape = parameter.device_mesh, parameter.shape
            plain = {key: each for key, each in state.items() if type(each) is Tensor and each.dim() == len(shape)}
            for key, own in _shard_state.own_experts(plain, mesh, shape[0]).items():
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


torch.serialization.add_safe_globals([ExpertTensor])
# PyTorch takes its foreach kernels by default only for these types.
optimizer._foreach_supported_types.append(ExpertTensor)
_foreach_utils._foreach_supported_types.append(ExpertTensor)
