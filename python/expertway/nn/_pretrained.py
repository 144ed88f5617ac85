"""Reads the parts of a layer from a checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from .. import _native
from .._runtime._activation import Activation
from .._runtime._tensors import FLOATS
from ..quantization._quantized import QuantizedWeight
from . import _loading
from ._parts import FLOAT32, MATRICES, ROUTED, Parts

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup


def read(
    stored: _native.StoredLayer,
    request: _loading.Request,
    *,
    input_format: str | None,
    device: torch.device,
    dtype: torch.dtype | None,
    ep: ExpertGroup | None,
) -> Parts:
    if dtype is None:
        dtype = own if (own := getattr(torch, stored.dtype)) in FLOATS else torch.bfloat16
    shapes = dict(stored.shapes)
    if ep and shapes["down"][0] != ep._experts:
        raise ValueError(f"`ep` was made for {ep._experts} experts, but the layer has {shapes['down'][0]}")
    planned, input_format = _plan(stored, request, input_format, dtype)
    tensors, low_bit, block_rows = {}, {}, {}
    wide = (*FLOAT32, "router") if "float32_router" in stored.steps else FLOAT32
    for name in (name for name in shapes if not name.endswith("_scales")):
        some = ep.local_experts if ep and name in ROUTED else None
        if name not in planned:
            element = torch.int32 if name == "token_experts" else torch.float32 if name in wide else dtype
            tensors[name] = _loading.read_tensor(stored, name, element, some).to(device)
        elif (w := _loading.read_weight(stored, name, request, dtype, device, some))._is_packed:
            low_bit[name] = w
        else:
            tensors[name], tensors[f"{name}_scales"], block_rows[name] = w.data, w.scales.contiguous(), w.block_rows
    activation, shared_activation = (
        Activation(kind, limit=limit, alpha=alpha)
        for kind, limit, alpha in (stored.activation, stored.shared_activation)
    )
    return Parts(
        tensors=tensors,
        routing=stored.routing,
        activation=activation,
        shared_activation=shared_activation,
        float32_logits=stored.float32_logits,
        low_bit=low_bit,
        block_rows=block_rows,
        steps=stored.steps,
        dtype=dtype if "router" in wide else None,
        input_format=input_format,
    )


def _plan(
    stored: _native.StoredLayer, request: _loading.Request, input_format: str | None, dtype: torch.dtype
) -> tuple[dict[str, QuantizedWeight], str | None]:
    """Checks the options. Returns each weight that will be quantised, on the meta device, and the `input_format`."""
    shapes, is_declared = dict(stored.shapes), stored.fp8_inputs
    planned: dict[str, QuantizedWeight] = {}
    for name in (name for name in MATRICES if name in shapes):
        w = _loading.as_stored(stored, name, dtype)
        if request.converts(w):
            request.require_sizes("the layer's", *shapes[name.replace("gate_up", "down")][1:])
            w, is_declared = request.unfilled(shapes[name], dtype), False
        elif w is not None and name in ROUTED:
            request.require_as_stored(w)
        planned |= {} if w is None else {name: w}
    if input_format == "fp8" and not _loading.takes_fp8_inputs(w for name, w in planned.items() if name in ROUTED):
        raise _loading.unfit_input_format()
    return planned, ("fp8" if is_declared else None) if input_format == "auto" else input_format
