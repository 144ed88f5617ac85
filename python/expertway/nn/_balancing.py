"""What keeps a router balanced and stable: two auxiliary losses, and the updates of its correction bias.

Nothing here waits for the GPU.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .._arguments import require_option, require_tensor
from .._runtime._library import define
from .._runtime._torch import is_in_backward

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup

# Below this, softplus equals exp to float32's precision.
_SOFTPLUS_TAIL = -20.0


def real_tokens(mask: Tensor, x: Tensor) -> Tensor:
    """`mask` as a column of booleans."""
    require_tensor("mask", mask, (torch.bool, torch.uint8, torch.int32, torch.int64))
    if mask.shape != x.shape[:-1] or mask.device != x.device:
        raise ValueError(
            f"`mask` is {list(mask.shape)} on {mask.device}, but must be {list(x.shape[:-1])} on {x.device}, with a 1 "
            "for each real token of `x` and a 0 for padding"
        )
    return (mask != 0).reshape(-1, 1)


def count_slots(ids: Tensor, experts: int) -> Tensor:
    # torch.bincount would wait for the GPU.
    slots = ids.flatten()
    return slots.new_zeros(experts).scatter_add_(0, slots.clamp(min=0), (slots >= 0).long())


def ranks_of(process_group: Any, ep: ExpertGroup | None) -> dist.ProcessGroup | None:
    """The ranks that share a batch, or None if this one is alone. In a pipeline, not all do, so it never guesses."""
    if process_group is None:
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        if ranks > 1 and (ep is None or ep.ranks != ranks):
            raise ValueError(
                f"`process_group` is None, but must say which of the {ranks} ranks run this layer on tokens of their "
                "own; pass the data-parallel group, which is torch.distributed.group.WORLD if all do"
            )
        return dist.group.WORLD if ranks > 1 else None
    require_option("process_group", process_group, dist.ProcessGroup, "a process group that this rank is in")
    if ep is not None:
        given, needed = dist.get_process_group_ranks(process_group), dist.get_process_group_ranks(ep._mesh.get_group())
        if not set(needed) <= set(given):
            raise ValueError(f"`process_group` has ranks {given}, but must include all those of `ep`, {needed}")
    return process_group


def checked_routing(routing: Any, router: Tensor) -> tuple[Tensor, Tensor]:
    if not (isinstance(routing, tuple) and len(routing) == 2 and all(isinstance(each, Tensor) for each in routing)):
        raise TypeError(
            f"`routing` is of type {type(routing).__name__}, but must be what the layer returns beside its output, "
            "given return_routing=True"
        )
    logits, counts = routing
    if logits.shape[1:] != router.shape[:1] or counts.shape != router.shape[:1]:
        raise ValueError(
            f"`routing` has logits of shape {list(logits.shape)} and counts of shape {list(counts.shape)}, but this "
            f"layer's are [tokens, {router.shape[0]}] and [{router.shape[0]}]"
        )
    if torch.is_grad_enabled() and router.requires_grad and not logits.requires_grad:
        raise ValueError(
            "`routing` has no gradient, so its loss would train nothing; checkpoint with use_reentrant=False, or take "
            "the loss under torch.no_grad() if you only log it"
        )
    return logits, counts


def balancing_loss(logits: Tensor, counts: Tensor, score: str, top_k: int, ranks: dist.ProcessGroup | None) -> Tensor:
    logits, is_real = _without_padding(logits)
    counts = _total(counts, ranks)
    slots = counts.sum().clamp(min=1)
    probabilities = _log_scores(logits, score).softmax(dim=1).where(is_real, 0).sum(dim=0) * top_k / slots
    return (counts.float() / slots * probabilities).sum() * (len(counts) * _size(ranks))


def z_loss(logits: Tensor, ranks: dist.ProcessGroup | None) -> Tensor:
    logits, is_real = _without_padding(logits)
    squares = logits.logsumexp(dim=1, keepdim=True).square().where(is_real, 0)
    return squares.sum() * _size(ranks) / _total(is_real.sum(), ranks).clamp(min=1)


def _without_padding(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 logits that are 0 for padding, and a column that says which tokens are real."""
    is_real = (logits != -torch.inf).any(dim=1, keepdim=True)
    return logits.float().where(is_real, 0), is_real


def _log_scores(logits: Tensor, score: str) -> Tensor:
    """Their softmax is a token's scores divided by their sum, even if every score would underflow."""
    if score == "sigmoid":
        return F.logsigmoid(logits)
    if score == "sqrtsoftplus":
        return logits.where(logits < _SOFTPLUS_TAIL, F.softplus(logits.clamp(min=_SOFTPLUS_TAIL)).log()) / 2
    return logits


def _size(ranks: dist.ProcessGroup | None) -> int:
    return 1 if ranks is None else dist.get_world_size(ranks)


def _total(counts: Tensor, ranks: dist.ProcessGroup | None) -> Tensor:
    total = counts.clone()
    if ranks is not None:
        dist.all_reduce(total, group=ranks)
    return total


def _add_load(load: Tensor, counts: Tensor) -> None:
    # A call during the backward pass is activation checkpointing's second look at tokens that have been counted.
    if not is_in_backward():
        load.add_(counts)


# An operation, so that a compiled graph asks each time that it runs.
add_load = define("add_load", "(Tensor(a!) load, Tensor counts) -> ()", _add_load, lambda load, counts: None)


def load_beside(bias: Tensor, load: Tensor | None = None) -> Tensor:
    """`load` on the device of `bias`. It starts at zero if there is none, or if it has no values."""
    return bias.new_zeros(bias.shape, dtype=torch.int64) if load is None or load.is_meta else load.to(bias.device)


@torch.no_grad()
def update_bias(bias: Tensor, load: Tensor, rate: float, ranks: dist.ProcessGroup | None) -> Tensor:
    if bias.dtype != torch.float32:
        raise TypeError(f"`correction_bias` is {bias.dtype}, which would round its updates away; keep it float32")
    total = _total(load, ranks)
    # In integers, since float32 cannot tell counts above 2^24 apart.
    bias.add_((total.sum() - total * len(total)).sign(), alpha=rate)
    load.zero_()
    return total
