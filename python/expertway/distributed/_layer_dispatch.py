"""The dispatch of a layer that trains across ranks, which is the same in eager and in compiled code."""

from collections.abc import Callable

from torch import Tensor

from .._ops._experts import Experts
from ._exchange import Dispatch
from ._options import SendOptions
from ._route import Received, Route
from .group import ExpertGroup


def dispatch(
    group: ExpertGroup, layer_key: Tensor, call: Experts, send: Callable[..., Callable[[], Received]]
) -> tuple[Experts, Route]:
    """The call of this rank's experts on the tokens that arrive, and their route. `send` is as `send_dispatch`."""
    if (held := call.gate_up_shape()[0]) != len(own := group.local_experts):
        raise ValueError(
            f"`gate_up` and `down` hold {held} experts, but must hold this rank's {len(own)}, "
            f"which are {own.start}..{own.stop}"
        )
    layer = SendOptions(layer=group._identify(layer_key), activation=(call.activation, call.limit, call.alpha))
    received = group._exchange(send, Dispatch(call.x, call.ids, call.topk_weights), layer)
    assert received.ids is not None and received.topk_weights is not None
    slots = received.route._slots
    most_rows = received.ids.numel() if slots is None else slots
    local = call._replace(x=received.x, ids=received.ids, topk_weights=received.topk_weights, most_rows=most_rows)
    return local, received.route
