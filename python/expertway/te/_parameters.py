"""Shows a parameter for each expert to the kernels as one tensor, and hands its gradient back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import Error
from .._runtime._tensors import VECTOR_BYTES


def is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter)


def view_as_one(parts: Sequence[Tensor]) -> Tensor | None:
    """`torch.stack(parts)` with no copy, if they lie in one buffer at even, rising steps."""
    first = parts[0]
    if not all(map(is_plain, parts)):
        return None
    storage, start, shape, dtype = first.untyped_storage(), first.storage_offset(), first.shape, first.dtype
    step = parts[1].storage_offset() - start if len(parts) > 1 else first.numel()
    if step < first.numel() or any(elements * dtype.itemsize % VECTOR_BYTES for elements in (start, step)):
        return None
    for index, part in enumerate(parts):
        in_place = part.untyped_storage() is storage and part.storage_offset() == start + index * step
        if not (in_place and part.shape == shape and part.dtype == dtype and part.is_contiguous()):
            return None
    return first.as_strided((len(parts), *shape), (step, *first.stride())).detach()


def _main_grad_of(weight: Any) -> Any:
    return weight.get_main_grad() if hasattr(weight, "get_main_grad") else getattr(weight, "main_grad", None)


def _overwrites(weight: Any, overwrite: bool) -> bool:
    return overwrite or getattr(weight, "overwrite_main_grad", False)


def joined_main_grad(parts: Sequence[Tensor], single: bool, overwrite: bool = False) -> Tensor | None:
    """The `main_grad` of all `parts` as one tensor, ready for a wgrad to add to, if they are float32 and lie so."""
    totals = [_main_grad_of(part) for part in parts]
    for part, total in zip(parts, totals, strict=True):
        if total is None or not part.requires_grad or (total.shape, total.dtype) != (part.shape, torch.float32):
            return None
    if (whole := view_as_one(totals)) is None:
        return None
    for part, total in zip(parts, totals, strict=True):
        if _overwrites(part, overwrite):
            total.zero_()
    return whole[0] if single else whole


def _add_to_main_grad(weight: Any, grad: Tensor, overwrite: bool) -> None:
    if (total := _main_grad_of(weight)) is None or total.shape != grad.shape:
        found = "no `main_grad`" if total is None else f"a `main_grad` of shape {list(total.shape)}"
        raise Error(f"a weight has {found}, but `fuse_wgrad_accumulation` needs one of shape {list(grad.shape)}")
    (total.copy_ if _overwrites(weight, overwrite) else total.add_)(grad)


def _placeholders(weights: Sequence[Any]) -> list[Tensor | None]:
    """What autograd should put in each `grad`, once the gradients are in `main_grad`."""
    if not any(hasattr(weight, "grad_added_to_main_grad") for weight in weights):
        return [None] * len(weights)
    # Megatron's hook runs only if a gradient arrives, and then discards it unless `zero_out_wgrad` is set.
    shared = torch.zeros_like(weights[0])
    for weight in weights:
        weight.grad_added_to_main_grad = True
    return [shared.clone() if getattr(weight, "zero_out_wgrad", False) else shared.detach() for weight in weights]


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, single: bool, fused: bool, overwrite: bool, *parts: Tensor) -> Tensor:
        # Not saved for backward: hooks on saved tensors would hand back copies, which have no `main_grad`.
        ctx.single, ctx.overwrite, ctx.owners = single, overwrite, parts if fused else None
        ctx.set_materialize_grads(not fused)
        whole = parts[0].detach() if single else view_as_one(parts)
        # Through the view autograd watches only the first part, and the others may count their changes apart from it.
        ctx.versions = [] if whole is None else [(part, part._version) for part in parts[1:] if not part.is_inference()]
        return torch.stack(parts) if whole is None else whole

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        if any(part._version != version for part, version in ctx.versions):
            raise Error("a parameter of `GroupedLinear` was modified by an inplace operation before the backward pass")
        # With `fused`, there is no `grad` if the wgrad has added it.
        grads = () if grad is None else [grad] if ctx.single else grad.unbind()
        if ctx.owners is None:
            return None, None, None, *grads
        for owner, own in zip(ctx.owners, grads, strict=False):
            if owner.requires_grad:
                _add_to_main_grad(owner, own, ctx.overwrite)
        placeholders = iter(_placeholders([owner for owner in ctx.owners if owner.requires_grad]))
        return None, None, None, *(next(placeholders) if owner.requires_grad else None for owner in ctx.owners)


@torch._disable_dynamo
def _join_eagerly(*args: Any) -> Tensor:
    return _Join.apply(*args)


def join(parts: Sequence[Tensor], single: bool, *, fused: bool = False, overwrite: bool = False) -> Tensor:
    """All experts' `parts` as one tensor, which a `single` part is already. `fused` gradients go to `main_grad`."""
    if single and not fused:
        return parts[0]
    # A compiled graph cannot see where its inputs lie.
    if not fused and torch.compiler.is_compiling():
        return torch.stack(list(parts))
    return _join_eagerly(single, fused, overwrite, *parts)
