"""A differentiable layer across ranks: a dispatch, this rank's experts, and a combine.

Import this only once there is a group, since it brings in torch.compile.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .. import _native
from ._exchange import Dispatch, Layer
from ._exchange_gradients import send_dispatch
from ._member import Pending
from .group import ExpertGroup


@torch.compiler.disable
def experts(
    group: ExpertGroup,
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    local: Callable[[Tensor, Tensor, Tensor, int], Tensor],
    *,
    held: int,
    source: Tensor,
    activation: _native.ActivationSpec,
) -> Tensor:
    """`local` runs `held` experts on the rows, ids and weights that arrive, and is told a bound on the used slots.

    Ranks must run the same exchanges in backward, so it must use its rows and weights even when there are none.
    `source` is the weight that identifies the layer.
    """
    with group._blocking, group._refusing():
        if held != len(own := group.local_experts):
            raise ValueError(
                f"`gate_up` and `down` hold {held} experts, but must hold this rank's {len(own)}, "
                f"which are {own.start}..{own.stop}"
            )
        layer = Layer(group._identify(source), activation)
        received = Pending(group, send_dispatch(group, Dispatch(x, ids, topk_weights), layer=layer)).wait()
        assert received.ids is not None
        slots = received.route._slots
        rows = local(received.x, received.ids, received.topk_weights, received.ids.numel() if slots is None else slots)
        return group.combine(rows, received.route)
