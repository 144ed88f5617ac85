"""How the operations take weights that are sharded by expert. It does without importing `DTensor`, which is slow."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..quantization._quantized import QuantizedWeight

_PLAIN = (Tensor, torch.nn.Parameter, type(None))


def local_experts(name: str, w: Any, ep: Any = None) -> Any:
    """This rank's part of `w` if it is a `DTensor`, which must then be `ep`'s. Anything else comes back as it is."""
    if type(w) in _PLAIN:
        return w
    if isinstance(w, QuantizedWeight):
        if not hasattr(w.data, "device_mesh"):
            return w
        data, scales = local_experts(name, w.data, ep), local_experts(f"{name}.scales", w.scales, ep)
        return QuantizedWeight._of(data, scales, w._format, w.dtype)
    if not hasattr(w, "device_mesh"):
        return w
    rank, ranks = place(name, w)
    if ep is not None and (rank, ranks, w._spec.shape[0]) != (ep.rank, ep.ranks, ep._experts):
        raise ValueError(
            f"`{name}` is shard {rank} of {ranks} of {w.shape[0]} experts, but `ep` needs shard {ep.rank} of "
            f"{ep.ranks} of {ep._experts}; shard it over the ranks of `ep`"
        )
    if not (torch.is_grad_enabled() and w.requires_grad):
        return w._local_tensor
    if not torch.compiler.is_compiling():
        restore_hooks(w)
    # Copies of an expert get different tokens, so each has a part of the gradient.
    partial = torch.distributed.tensor.Partial()
    return w.to_local(grad_placements=[each if each.is_shard() else partial for each in w.placements])


def place(name: str, w: Any) -> tuple[int, int]:
    """Which of how many shards a `DTensor` holds. One that has been unpickled holds that of the rank that saved it."""
    mesh, placements = w._spec.mesh, w._spec.placements
    split = [dim for dim, each in enumerate(placements) if not each.is_replicate()]
    if len(split) != 1 or type(placements[split[0]]).__name__ != "Shard" or placements[split[0]].dim != 0:
        raise ValueError(
            f"`{name}` is a DTensor with placements {placements}, but must be sharded by expert: Shard(0) on one "
            "dimension of its mesh, and Replicate() on any others"
        )
    return mesh.get_coordinate()[split[0]], mesh.size(split[0])


def restore_hooks(parameter: Any) -> None:
    """`Module.to` and its like give a `DTensor` parameter a new tensor, which silently lacks the parameter's hooks."""
    if parameter._backward_hooks:
        parameter._backward_hooks = parameter._backward_hooks
    if parameter._post_accumulate_grad_hooks:
        parameter._post_accumulate_grad_hooks = parameter._post_accumulate_grad_hooks


def no_experts(x: Tensor, shape: Sequence[int], *others: Any) -> Tensor:
    """The result of a rank that holds no experts: zeros, which pass gradients of zero to all the inputs."""
    y = x.new_zeros(shape)
    for each in (x, *others):
        if isinstance(each, Tensor) and each.requires_grad:
            # A gradient that is not in its `DTensor`'s storage order would be gathered, on this rank alone.
            stored = each.mT if each.dim() > 1 and each.stride(-1) != 1 else each
            # Squaring saves a tensor, as experts do, so activation checkpointing repeats the same exchanges here.
            y = y + stored[:0].sum().square().to(y.dtype)
    return y
