"""Joins a model that holds one rank's experts to its group: how it runs, generates and loads a state."""

from __future__ import annotations

from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..distributed._roll_call import roll_call
from ..functional import autocast_dtype, experts
from ..nn import _state
from ..nn._held import HeldWeight
from ._probe import STACKS, has_experts
from ._saving import save_pretrained

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup


class Layer:
    """Runs one experts module on its group. It is the module's `_expertway_layer`."""

    def __init__(self, ep: ExpertGroup, path: str) -> None:
        self.ep, self.path = ep, path
        # Within `generate`, the first layer tells the ranks that have finished that another pass is coming.
        self.is_generating = self.calls_roll = False
        # The type, H and k of its last call within `generate`.
        self.last: tuple[torch.dtype, int, int] | None = None

    def run(self, x: Tensor, ids: Tensor, topk_weights: Tensor, **operands: Any) -> Tensor:
        if self.is_generating:
            self.last = x.dtype, x.shape[1], ids.shape[1]
        if self.calls_roll:
            roll_call(self.ep, is_busy=True)
        # FSDP's mixed precision casts the other parameters, but not spread experts.
        weights = operands["gate_up"], operands["down"]
        is_wider = not autocast_dtype(x) and any(isinstance(w, Tensor) and w.dtype != x.dtype for w in weights)
        with torch.autocast(x.device.type, x.dtype) if is_wider else nullcontext():
            return experts(x, ids, topk_weights, **operands, ep=self.ep)

    def serve(self, model: nn.Module) -> None:
        """Takes part in other ranks' call, with no tokens. An adapter may since have taken the module's place."""
        assert self.last is not None
        dtype, hidden, top_k = self.last
        x = torch.empty(0, hidden, dtype=dtype, device=self.ep.device)
        slots = (x.new_empty((0, top_k), dtype=each) for each in (torch.int64, torch.float32))
        model.get_submodule(self.path)(x, *slots)


def join(model: Any, ep: ExpertGroup) -> None:
    model.to(ep.device)
    layers = []
    for path, module in model.named_modules():
        if has_experts(module):
            _shard(module, ep)
            module._expertway_layer = Layer(ep, path)
            module.register_load_state_dict_pre_hook(_keep_own_experts)
            layers.append(module._expertway_layer)
        elif isinstance(module, PreTrainedModel) and any(map(has_experts, module.modules())):
            module.save_pretrained = partial(save_pretrained, module)
    if model.can_generate():
        model.generate = partial(_generate, model, layers)


def _shard(module: nn.Module, ep: ExpertGroup) -> None:
    for name in STACKS:
        if isinstance(own := getattr(module, name, None), HeldWeight):
            ep._layers.made(own.data)
            # Ranks must list their tensors in one order, whichever they have read first.
            delattr(module, name)
            setattr(module, name, HeldWeight(own.weight, ep._shard))
        elif own is not None:
            # They must agree on the strides too, and `contiguous` leaves those of an empty tensor as they are.
            dense = own if own.numel() else own.new_empty(own.shape)
            setattr(module, name, nn.Parameter(ep.shard(dense), own.requires_grad))


def _keep_own_experts(module: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    _state.keep_own_experts(state, prefix, module._expertway_layer.ep, STACKS)


def _generate(model: Any, layers: list[Layer], /, *args: Any, **options: Any) -> Any:
    """A rank that has finished goes on running its experts for the others, until all have."""
    generate, first, ep = type(model).generate, layers[0], layers[0].ep
    # A model can be its own assistant.
    if first.is_generating:
        return generate(model, *args, **options)
    try:
        for layer in layers:
            layer.is_generating, layer.calls_roll = True, layer is first
        with ep._refusing(), torch.no_grad():
            result = generate(model, *args, **options)
            first.calls_roll = False
            while roll_call(ep, is_busy=False):
                for layer in layers:
                    layer.serve(model)
            # On a GPU, a fault would only have left NaN.
            ep.check()
            return result
    finally:
        for layer in layers:
            layer.is_generating = layer.calls_roll = False
