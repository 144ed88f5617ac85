"""A differentiable layer across ranks: a dispatch, this rank's experts, and a combine.

Import this only once there is a group, since it brings in torch.compile.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._ops._experts import Experts
from . import _compiled
from ._exchange_gradients import send_dispatch
from ._layer_dispatch import dispatch
from .group import ExpertGroup


def train(group: ExpertGroup, layer_key: Tensor, call: Experts, local: Callable[[Experts], Tensor]) -> Tensor:
    """`local` runs this rank's experts on the tokens that arrive. `layer_key` is the weight that identifies the layer.

    Ranks must run the same exchanges in backward, so `local` must use its rows and weights even when there are none.
    """
    if torch.compiler.is_compiling():
        return _compiled.train(group, layer_key, call)
    return train_eagerly(group, layer_key, call, local)


@torch.compiler.disable
def train_eagerly(group: ExpertGroup, layer_key: Tensor, call: Experts, local: Callable[[Experts], Tensor]) -> Tensor:
    with group._native, group._refusing():
        arrived, route = dispatch(group, layer_key, call, send_dispatch)
        return group.combine(local(arrived), route)
