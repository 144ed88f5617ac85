"""A whole MoE layer of a pretrained model."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from . import _kernels, _native
from ._activation import Activation
from ._ops import _require_group, experts, linear, route

if TYPE_CHECKING:
    from .group import ExpertGroup

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_WEIGHTS = ("router", "router_bias", "gate_up", "gate_up_bias", "down", "down_bias", "shared_gate_up", "shared_down")
_ROUTED = ("gate_up", "gate_up_bias", "down", "down_bias")


class MoE(nn.Module):
    """The router, routed experts and shared expert of one layer. Make one with `from_pretrained`."""

    router: Tensor
    router_bias: Tensor | None
    correction_bias: Tensor | None
    gate_up: Tensor
    gate_up_bias: Tensor | None
    down: Tensor
    down_bias: Tensor | None
    shared_gate_up: Tensor | None
    shared_down: Tensor | None

    def __init__(
        self, *, _stored: _native.StoredLayer, _tensors: Mapping[str, Tensor], _ep: ExpertGroup | None = None
    ) -> None:
        super().__init__()
        self._ep = _ep
        kind, limit, alpha = _stored.activation
        self._activation = Activation(kind, limit=limit, alpha=alpha)
        self._routing = _stored.routing
        self._float32_logits = _stored.float32_logits
        for name in _WEIGHTS:
            weight = _tensors.get(name)
            self.register_parameter(name, None if weight is None else nn.Parameter(weight, requires_grad=False))
        self.register_buffer("correction_bias", _tensors.get("correction_bias"))

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        layer: int,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        ep: ExpertGroup | None = None,
    ) -> MoE:
        """Reads only the tensors of `layer`, counted from 0, from a model's folder or from the Hugging Face hub.

        By default the layer is on PyTorch's default device, in the type that its experts are stored in. With `ep`, it
        is on the group's device and reads only this rank's experts, and all ranks call it at once.
        """
        if not isinstance(folder_or_hub_id, str | os.PathLike):
            raise TypeError(f"`folder_or_hub_id` is {folder_or_hub_id!r}, but must be a string or a path")
        if isinstance(layer, bool) or not hasattr(layer, "__index__"):
            raise TypeError(f"`layer` is {layer!r}, but must be an integer")
        if not 0 <= layer < 2**32:
            raise ValueError(f"`layer` is {layer}, but must be the number of a layer, counted from 0")
        if dtype is not None and dtype not in _FLOATS:
            raise TypeError(f"`dtype` is {dtype!r}, but must be torch.bfloat16, torch.float16 or torch.float32")
        if ep is not None:
            _require_group("ep", ep)
        # A device that does not exist fails here, before anything is downloaded.
        device = torch.empty(0, device=ep.device if ep and device is None else device).device

        stored = _native.StoredLayer(os.path.expanduser(folder_or_hub_id), operator.index(layer))
        dtype = dtype or getattr(torch, stored.dtype)
        tensors = {}
        for name, shape in stored.shapes:
            first = 0
            if ep and name in _ROUTED:
                if shape[0] != ep._experts:
                    raise ValueError(f"`ep` was made for {ep._experts} experts, but the layer has {shape[0]}")
                first, shape[0] = ep.local_experts.start, len(ep.local_experts)
            tensor = torch.empty(shape, dtype=torch.float32 if name == "correction_bias" else dtype, device="cpu")
            stored.read(name, first, _kernels._view(name, tensor, -1))
            tensors[name] = tensor.to(device)
        return cls(_stored=stored, _tensors=tensors, _ep=ep)

    def forward(self, x: Tensor) -> Tensor:
        """The layer's output for `x`, [..., H], in the same shape. No norm or residual is applied."""
        try:
            return self._forward(x)
        except Exception as error:
            if self._ep is not None:
                self._ep._native.refuse(str(error))
            raise

    def _forward(self, x: Tensor) -> Tensor:
        hidden = self.router.shape[1]
        if not isinstance(x, Tensor) or x.dtype != self.router.dtype:
            found = x.dtype if isinstance(x, Tensor) else f"of type {type(x).__name__}"
            raise TypeError(f"`x` is {found}, but must be a tensor of the layer's type, {self.router.dtype}")
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise ValueError(f"`x` has shape {list(x.shape)}, but must be [..., {hidden}]")
        if x.device != self.router.device:
            raise ValueError(f"`x` is on {x.device}, but the layer is on {self.router.device}; move one of them")

        tokens = x.reshape(math.prod(x.shape[:-1]), hidden)
        y = experts(
            tokens,
            *self._route(self._logits(tokens)),
            self.gate_up,
            self.down,
            activation=self._activation,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            ep=self._ep,
        )
        if self.shared_gate_up is not None and self.shared_down is not None:
            slots = _first_experts(tokens, 1)
            y = y + experts(tokens, *slots, self.shared_gate_up, self.shared_down, activation=self._activation)
        return y.view(x.shape)

    def warm_up(self) -> None:
        """Compiles, in parallel, every kernel that the layer can need on its device and in its type."""
        if self.router.is_meta:
            return
        index, token = self.router.get_device(), self.router[:1]

        def view(tensor: Tensor | None) -> Any:
            return None if tensor is None else _kernels._view("weights", tensor, index)

        def experts_call(slots: tuple[Tensor, Tensor], *weights: Tensor | None) -> _native.Call:
            gate_up, down, gate_up_bias, down_bias = map(view, weights)
            inputs, gate = (view(token), view(slots[0]), view(slots[1])), self._activation
            spec = (gate.kind, gate.limit, gate.alpha)
            return _native.experts(place, inputs, (gate_up, down), (gate_up_bias, down_bias), spec, False)

        place = _kernels._place(index)
        routed, shared = _first_experts(token, self._routing["top_k"]), _first_experts(token, 1)
        calls = [
            experts_call(routed, self.gate_up, self.down, self.gate_up_bias, self.down_bias),
            _native.linear(place, view(token), view(self.router), None, view(self.router_bias)),
        ]
        if self.shared_gate_up is not None:
            calls.append(experts_call(shared, self.shared_gate_up, self.shared_down, None, None))
        with ThreadPoolExecutor(len(calls)) as pool:
            compiling = [pool.submit(call.warm_up) for call in calls]
            # Routing has one kernel, whatever the number of tokens.
            self._route(token.new_zeros(1, len(self.router), dtype=torch.float32 if self._float32_logits else None))
            for job in compiling:
                job.result()

    def extra_repr(self) -> str:
        count, hidden, intermediate = len(self.router), *self.down.shape[1:]
        held = "" if self._ep is None else f", local_experts={self._ep.local_experts}"
        shared = "" if self.shared_down is None else f", shared_intermediate={self.shared_down.shape[2]}"
        top_k = self._routing["top_k"]
        return f"hidden={hidden}, intermediate={intermediate}, experts={count}, top_k={top_k}{shared}{held}"

    def _logits(self, tokens: Tensor) -> Tensor:
        if not self._float32_logits:
            return linear(tokens, self.router, bias=self.router_bias)
        out = tokens.new_empty((tokens.shape[0], self.router.shape[0]), dtype=torch.float32)
        # `out` refuses inputs that require a gradient. A backward pass to `tokens` is still refused, by `experts`.
        return linear(tokens.detach(), self.router, bias=self.router_bias, out=out)

    def _route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        return route(logits, bias=self.correction_bias, **self._routing)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoE:
        # The differences between experts' biases are smaller than a 16-bit type can hold, so casts leave them alone.
        exact = self.correction_bias
        super()._apply(fn, recurse)
        if exact is not None and self.correction_bias is not None and self.correction_bias.dtype != exact.dtype:
            self.correction_bias = exact.to(self.correction_bias.device)
        return self


def _first_experts(tokens: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    """Slots that all name expert 0, with weight 1."""
    shape = (tokens.shape[0], top_k)
    return tokens.new_zeros(shape, dtype=torch.int64), tokens.new_ones(shape, dtype=torch.float32)
