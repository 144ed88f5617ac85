"""`ew.experts` and `ew.grouped_experts` as the core of SGLang's runner, between a dispatcher's two halves."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import msgspec
import torch
from sglang.srt.distributed.device_communicators.pynccl_allocator import use_symmetric_memory
from sglang.srt.layers.dp_attention import is_allocation_symmetric
from sglang.srt.layers.moe.moe_runner.base import DispatchMoeRunnerCore
from sglang.srt.layers.moe.token_dispatcher.deepep import (
    DeepEPLLCombineInput,
    DeepEPLLDispatchOutput,
    DeepEPNormalCombineInput,
    DeepEPNormalDispatchOutput,
)
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import TopKOutputChecker
from sglang.srt.layers.moe.utils import RegisteredMoeRunnerBackend, current_moe_backends
from sglang.srt.runtime_context import get_model, get_parallel
from torch import Tensor

from .. import functional
from .._engines._parts import Weight
from .._native import Error
from ._switch import NAME

BACKEND = RegisteredMoeRunnerBackend(NAME)


def chosen(backend: Any) -> AbstractContextManager[Any]:
    """Within this context, SGLang takes `backend` for the runner that was asked for."""
    return get_model().override(moe_backends=msgspec.structs.replace(current_moe_backends(), runner_backend=backend))


class Experts(NamedTuple):
    """What SGLang calls a runner's quant info. Its tensors are views of the layer's parameters."""

    gate_up: Weight
    down: Weight
    # Those that both of our functions take.
    options: dict[str, Any]


class Core(DispatchMoeRunnerCore):
    runner_backend = BACKEND

    def run_from_dispatch(
        self, dispatch_output: Any, quant_info: Experts, runner_config: Any, hooks: Any = None
    ) -> Any:
        given, (gate_up, down, options) = dispatch_output, quant_info
        x, scales = given.hidden_states, given.hidden_states_scale
        # torch.compile cannot trace the methods of `given.format`.
        if isinstance(given, DeepEPLLDispatchOutput):
            y = functional.grouped_experts(x, given.masked_m, gate_up, down, scales=scales, **options)
            return DeepEPLLCombineInput(y, given.topk_ids, given.topk_weights)
        if scales is not None:
            raise _unexpected(f"rows of {x.dtype} with scales")
        if isinstance(given, DeepEPNormalDispatchOutput):
            y = functional.experts(x, given.topk_ids, given.topk_weights, gate_up, down, **options)
            return DeepEPNormalCombineInput(y, given.topk_ids, given.topk_weights)
        if not TopKOutputChecker.format_is_standard(given.topk_output):
            raise _unexpected(f"a {type(given.topk_output).__name__} in place of ids and weights")
        return StandardCombineInput(_weighted_sums(x, given.topk_output, quant_info, runner_config))


def _weighted_sums(x: Tensor, routing: Any, experts: Experts, config: Any) -> Tensor:
    """The standard dispatcher has made the ids local."""
    weights = routing.topk_weights
    if config.apply_router_weight_on_input:
        x, weights = (x * weights).to(x.dtype), torch.ones_like(weights)
    # The all-reduce that follows is faster in this memory.
    with use_symmetric_memory(get_parallel().tp_group, disabled=not is_allocation_symmetric()):
        out = x.new_empty(x.shape)
    gate_up, down, options = experts
    return functional.experts(x, routing.topk_ids, weights, gate_up, down, out=out, **options)


def _unexpected(found: str) -> Error:
    return Error(f"SGLang's model gives its experts {found}, which Expertway does not take; choose another runner")
