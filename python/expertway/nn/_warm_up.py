"""Compiles a layer's kernels ahead of its first call."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._ops import _experts, _linear
from .._ops._shards import local_experts
from .._runtime._activation import Activation
from .._runtime._tensors import readable_rows
from ..quantization._quantized import as_triple
from . import _steps
from ._parts import PROJECTIONS


def compile_kernels(layer: Any) -> None:
    if layer.router.is_meta:
        return

    def weight(w: Any) -> tuple[Tensor, Tensor | None, str]:
        return as_triple(local_experts("weights", w))

    def experts_call(token: Tensor, top_k: int, prefix: str, gate: Activation, *biases: Any) -> _native.Call:
        own = layer._weight(f"{prefix}gate_up"), layer._weight(f"{prefix}down")
        first, second, x = weight(own[0]), weight(own[1]), readable_rows(local_experts("tensor", token))
        options = *(local_experts("bias", bias) for bias in biases), gate.kind, gate.limit, gate.alpha, False
        fields: Any = x, *_steps.first_experts(x, top_k), first[0], second[0], *options, *first[1:], *second[1:]
        call = _experts.Experts(*fields)._replace(fp8_inputs=layer._input_format_for(own) == "fp8")
        return _experts.checked(call, x)

    def linear_call(token: Tensor, w: Any, bias: Tensor | None = None) -> _native.Call:
        (data, *storage), x = weight(w), local_experts("tensor", token)
        fields: Any = x, data, None, local_experts("bias", bias), *storage
        return _linear.checked(_linear.Linear(*fields))

    router = layer._router_for(layer._own_dtype())
    token = router[:1]
    row = token if layer.from_latent is None else layer.from_latent[:1]
    top_k = 1 if "weights_inputs" in layer._steps else layer._routing["top_k"]
    calls = [
        experts_call(row, top_k, "", layer._activation, layer.gate_up_bias, layer.down_bias),
        linear_call(token, router, layer.router_bias),
    ]
    if layer.shared_gate_up is not None:
        calls.append(experts_call(token, 1, "shared_", layer._shared_activation, None, None))
    for w in (getattr(layer, name) for name in PROJECTIONS):
        calls += [] if w is None else [linear_call(w[:1], w)]
    with ThreadPoolExecutor(len(calls)) as pool:
        compiling = [pool.submit(call.warm_up) for call in calls]
        # Routing has one kernel, whatever the number of tokens.
        logits = token.new_zeros(1, len(layer.router), dtype=torch.float32 if layer._float32_logits else None)
        given = None if layer.token_experts is None else layer.token_experts[:1].long()
        _steps.slots(logits, layer.correction_bias, given, layer._routing, layer._steps)
        for job in compiling:
            job.result()
