"""What the autograd functions of the operations share.

Each pass is one operation, which torch.compile does not look into.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import Error


def refuse_second_order(name: str) -> None:
    # What was saved has no history, so a graph of the backward pass would silently lack terms.
    if torch.is_grad_enabled():
        raise Error(f"expertway.{name} has no second gradient; differentiate it without `create_graph=True`")


def wanted(record: Any, names: Iterable[str]) -> list[str]:
    """Those of the fields `names` that require a gradient."""
    return [name for name in names if getattr(getattr(record, name), "requires_grad", False)]


def save(ctx: Any, record: Any, *others: Tensor) -> None:
    """Tensors go through `save_for_backward`, where checkpointing and hooks can reach them."""
    ctx.constants = record._make(None if isinstance(value, Tensor) else value for value in record)
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in record), *others)


def restore(ctx: Any) -> tuple[Any, Sequence[Tensor]]:
    """The record and the other tensors that `save` was given."""
    tensors, constants = ctx.saved_tensors, ctx.constants
    values = (constant if tensor is None else tensor for constant, tensor in zip(constants, tensors, strict=False))
    return constants._make(values), tensors[len(constants) :]


def returned(ctx: Any, gradients: Mapping[str, Tensor]) -> tuple[Tensor | None, ...]:
    """What `backward` returns: nothing for the operation and the dispatch keys, then an entry for each field given."""
    return (None, None, *map(gradients.get, ctx.constants._fields))[: len(ctx.needs_input_grad)]


def weight_gradient_like(w: Tensor) -> Tensor:
    """A weight's gradient is dense, and in the weight's storage order."""
    return w.new_empty(w.shape) if w.stride(-1) == 1 else w.new_empty(w.mT.shape).mT
