"""The forward and the backward pass of a layer across ranks, each whole and outside autograd.

They make the same exchanges as a differentiable dispatch, experts and combine. Where the group allows it, a pass runs
those beside its GEMMs.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import _experts
from .._ops._experts import Experts
from . import _exchange_gradients
from ._exchange import Combine, Dispatch
from ._layer_dispatch import dispatch
from ._options import SendOptions
from ._route import Route
from .group import ExpertGroup


class Kept(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    route: Route
    # The fields in which the call of this rank's experts differs from the layer's. `x` is None if no gradient needs it.
    arrived: dict[str, Any]
    saved: Sequence[Tensor]


class Forward(NamedTuple):
    group: ExpertGroup
    layer_key: Tensor
    # The fields that need gradients.
    wanted: list[str]
    is_grad_enabled: bool

    def run(self, layer: Experts) -> tuple[Tensor, Kept]:
        overlaps = _overlaps(self.group, layer)
        rows, kept = self._run_experts(layer, overlaps)
        return rows if overlaps else self.group._exchange(Combine(rows, kept.route).send), kept

    def repeat(self, layer: Experts) -> Kept:
        """The same without the combine."""
        return self._run_experts(layer, overlaps=False)[1]

    def _run_experts(self, layer: Experts, overlaps: bool) -> tuple[Tensor, Kept]:
        group, layer_key, wanted, is_grad_enabled = self
        label = _exchange_gradients.label_of("x" in wanted, "topk_weights" in wanted, is_grad_enabled)

        def send(group: ExpertGroup, call: Dispatch, options: SendOptions) -> Any:
            return call.send(group, options._replace(label=label, defers_rows=overlaps))

        local, route = dispatch(group, layer_key, layer, send)
        if not group.local_experts:
            rows, saved = torch.zeros_like(local.x), []
        elif not overlaps:
            rows, *saved = _experts.forward_saving(*local) if wanted else [_experts.experts(*local)]
        elif wanted:
            rows, *saved = _experts._forward_saving(local, _across(group, route))
        else:
            rows, saved = _experts._experts(local, across=_across(group, route)), []
        arrived = {name: getattr(local, name) for name in ("ids", "topk_weights", "most_rows")}
        return rows, Kept(route, arrived | {"x": local.x if _experts._NEED_X.intersection(wanted) else None}, saved)


def backward(
    group: ExpertGroup, kept: Kept, layer: Experts, grad: Tensor, wanted: list[str], main_grads: Any = None
) -> dict[str, Tensor]:
    """The `wanted` gradients by name, except for those that are added to `main_grads`."""
    overlaps = _overlaps(group, layer._replace(x=grad))
    grads = _exchange_gradients.of_only_combine(group, kept.route, grad, defers_rows=overlaps)
    local = layer._replace(**kept.arrived)
    if local.x is None:
        local = local._replace(x=grads)
    if group.local_experts:
        across = _across(group, kept.route) if overlaps else None
        found = _experts.gradients(grads, wanted, _experts._Saved(*kept.saved), local, main_grads, across)
    else:
        found = {name: _experts.gradient_like(local, name).zero_() for name in wanted}
    # A pass that overlaps has sent both back with the gradient of `x`.
    if ("x" in found or "topk_weights" in found) and not (overlaps and "x" in found):
        sent = found.get("x"), found.get("topk_weights")
        returned = _exchange_gradients.of_dispatch(group, kept.route, len(grads), *sent)
        found |= {
            name: result
            for name, result in zip(("x", "topk_weights"), returned, strict=True)
            if name in found and result is not None
        }
    return found


def _overlaps(group: ExpertGroup, layer: Experts) -> bool:
    """Such a pass is no operation, so it cannot serve a FLOP counter, or arguments that need the dispatcher."""
    return group._native.may_overlap and bool(group.local_experts) and _experts.experts.is_plain(layer)


def _across(group: ExpertGroup, route: Route) -> Any:
    return group._native, group._place(), route._native, route._late_rows
