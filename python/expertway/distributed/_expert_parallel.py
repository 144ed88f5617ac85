"""A differentiable layer across ranks: a dispatch, this rank's experts, and a combine.

Import this only once there is a group, since it brings in torch.compile.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._ops._experts import Experts
from ._exchange import Dispatch
from ._exchange_gradients import send_dispatch
from ._options import SendOptions
from .group import ExpertGroup


@torch.compiler.disable
def train(group: ExpertGroup, layer_key: Tensor, call: Experts, local: Callable[[Experts], Tensor]) -> Tensor:
    """`local` runs this rank's experts on the tokens that arrive. `layer_key` is the weight that identifies the layer.

    Ranks must run the same exchanges in backward, so `local` must use its rows and weights even when there are none.
    """
    with group._native, group._refusing():
        if (held := call.gate_up_shape()[0]) != len(own := group.local_experts):
            raise ValueError(
                f"`gate_up` and `down` hold {held} experts, but must hold this rank's {len(own)}, "
                f"which are {own.start}..{own.stop}"
            )
        layer = SendOptions(layer=group._identify(layer_key), activation=(call.activation, call.limit, call.alpha))
        received = group._exchange(send_dispatch, Dispatch(call.x, call.ids, call.topk_weights), layer)
        assert received.ids is not None and received.topk_weights is not None
        slots = received.route._slots
        most_rows = received.ids.numel() if slots is None else slots
        rows = local(
            call._replace(x=received.x, ids=received.ids, topk_weights=received.topk_weights, most_rows=most_rows)
        )
        return group.combine(rows, received.route)
