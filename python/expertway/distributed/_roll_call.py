"""Tells each rank of a group whether any of them has work left.

It goes through the group's own exchange, so it has the group's deadline and faults, and a CUDA graph can capture it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from .._ops import _experts
from .._runtime._library import Operation

if TYPE_CHECKING:
    from .group import ExpertGroup


class _Answer(NamedTuple):
    order_token: Tensor
    group: int
    is_busy: bool


def roll_call(group: ExpertGroup, *, is_busy: bool) -> Tensor:
    """A boolean scalar: whether any rank `is_busy`. All ranks call this at once."""
    return _operation(*_Answer(group._turn, group._number, is_busy))


def _ask(answer: _Answer) -> Tensor:
    """Each rank sends one token to the holder of expert 0, and gets back the sum of them all."""
    group = _experts.group_numbered(answer.group)
    token = torch.full((1, 8), answer.is_busy, dtype=torch.bfloat16, device=group.device)
    received = group.dispatch(token, token.new_zeros((1, 1), dtype=torch.int64))
    sums = received.x.sum(dim=0).repeat(len(received.x), 1)
    return group.combine(sums, received.route)[0, 0] > 0


_operation = Operation(
    "roll_call", [_Answer], "Tensor", _ask, lambda answer: answer.order_token.new_empty((), dtype=torch.bool)
)
