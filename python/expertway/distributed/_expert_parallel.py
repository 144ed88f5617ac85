"""A differentiable layer across ranks: a dispatch, this rank's experts, and a combine.

Import this only once there is a group, since it brings in torch.compile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._ops import _main_grad
from .._ops._autograd import refuse_second_order, restore, returned, save, wanted
from .._ops._experts import _DIFFERENTIABLE, Experts
from ..quantization._recipe import numbered
from . import _compiled, _layer_passes
from ._exchange_gradients import leave_on_failure, send_dispatch
from ._layer_dispatch import dispatch
from .group import ExpertGroup

_Local = Callable[[Any, Experts], Tensor]


def train(group: ExpertGroup, layer_key: Tensor, call: Experts, main_grads: Any, local: _Local) -> Tensor:
    """`local` runs this rank's experts on the tokens that arrive. `layer_key` is the weight that identifies the layer.

    Ranks must run the same exchanges in backward, so `local` must use its rows and weights even when there are none.
    """
    if torch.compiler.is_compiling() and main_grads is None:
        return _compiled.train(group, layer_key, call)
    return _train_eagerly(group, layer_key, call, main_grads, local)


@torch.compiler.disable
def _train_eagerly(group: ExpertGroup, layer_key: Tensor, call: Experts, main_grads: Any, local: _Local) -> Tensor:
    with group._native, group._refusing():
        # The other way refuses tangents by name.
        if group._native.may_overlap and forward_ad._current_level < 0:
            sums = None
            if main_grads is not None and group.local_experts and wanted(call, ("gate_up", "down")):
                sums, call = _main_grad._with_sums(call, gate_up=main_grads[0], down=main_grads[1])
            names = wanted(call, _DIFFERENTIABLE) if torch.is_grad_enabled() else []
            return _Overlapped.apply(
                _layer_passes.Forward(group, layer_key, names, torch.is_grad_enabled()), sums, *call
            )
        arrived, route = dispatch(group, layer_key, call, send_dispatch)
        return group.combine(local(main_grads, arrived), route)


class _Overlapped(torch.autograd.Function):
    """The whole layer as one node, so that its exchanges can run beside its GEMMs."""

    @staticmethod
    def forward(ctx: Any, forward: _layer_passes.Forward, sums: Any, *fields: Any) -> Tensor:
        layer = Experts(*fields)
        y, kept = forward.run(layer)
        ctx.group, ctx.wanted, ctx.sums, ctx.route = forward.group, forward.wanted, sums, kept.route
        ctx.recipe = numbered(layer.recipe)
        save(ctx, layer._replace(**kept.arrived), *kept.saved)
        return y

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        group = ctx.group
        with group._native, group._refusing():
            leave_on_failure(group)
            refuse_second_order("experts")
            local, saved = restore(ctx)
            kept = _layer_passes.Kept(ctx.route, {}, saved)
            request = _main_grad._resolve(ctx) if ctx.sums else (ctx.wanted, None)
            return returned(ctx, _layer_passes.backward(group, kept, local, grads[0], *request))
