"""Expertway as the middle of vLLM's modular kernel, between a dispatcher's two halves."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from .. import functional
from .._engines._parts import Weight
from ..quantization._quantized import BLOCK


class _Base(FusedMoEExpertsModular):
    """`options` are keyword arguments that both of Expertway's operations take."""

    options: dict[str, Any]

    def unpadded(self, rows: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
        """DeepEP's rows may be padded. The weights never are."""
        hidden = self.moe_config.hidden_dim_unpadded
        if rows.shape[-1] == hidden:
            return rows, output
        output[..., hidden:].zero_()
        return rows[..., :hidden], output[..., :hidden]

    @staticmethod
    def _is_candidate(*unused: Any) -> bool:
        """vLLM's own choice among kernels must pass this class over, since it lays out weights for its own."""
        return False

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _is_candidate
    _supports_activation = _supports_parallel_config = _is_candidate


class Experts(_Base):
    """For dispatchers that give unsorted rows with their ids, and take back weighted sums."""

    # The kernels make their own casts.
    expects_unquantized_inputs = True

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Weight,
        w2: Weight,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **unused: Any,
    ) -> None:
        x, out = self.unpadded(hidden_states, output)
        # The dispatcher has then weighted the rows.
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        functional.experts(x, topk_ids, weights, w1, w2, expert_map=expert_map, out=out, **self.options)

    def workspace_shapes(self, rows: int, outputs: int, hidden: int, *unused: Any) -> tuple[tuple[int, ...], ...]:
        """Only the result is in vLLM's workspace. Scratch memory comes from PyTorch's allocator."""
        return (0,), (0,), (rows, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @staticmethod
    def supports_lora() -> bool:
        """The method applies the adapters. Without `LoRAExpertsMixin`, any wrapper but ours fails as it is set up."""
        return True

    @staticmethod
    def activation_format() -> Any:
        # Where vLLM has the first, it means the second with rows whose ids are all -1.
        return getattr(FusedMoEActivationFormat, "PaddedStandard", FusedMoEActivationFormat.Standard)


class BatchedExperts(_Base):
    """For DeepEP's low-latency mode, which gives each expert its rows, and weights and sums their results itself."""

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        w1: Weight,
        w2: Weight,
        a1q_scale: Tensor | None,
        expert_tokens_meta: Any,
        **unused: Any,
    ) -> None:
        rows, out = self.unpadded(hidden_states, output)
        scales = None if a1q_scale is None else a1q_scale[..., : -(-rows.shape[-1] // BLOCK)]
        counts = expert_tokens_meta.expert_num_tokens
        functional.grouped_experts(rows, counts, w1, w2, scales=scales, out=out, **self.options)

    def workspace_shapes(
        self, capacity: int, outputs: int, hidden: int, top_k: int, all_experts: int, experts: int, *unused: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (experts, capacity, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.BatchedExperts
