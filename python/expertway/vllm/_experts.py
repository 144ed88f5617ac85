"""`ew.experts` as the middle of vLLM's modular kernel, between a dispatcher's two halves."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEActivationFormat, FusedMoEExpertsModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from .. import functional
from .._ops import _experts
from .._runtime._activation import Activation
from ..quantization._quantized import as_triple
from ._formats import Weight


def _local_ids(ids: Tensor, expert_map: Tensor | None) -> Tensor:
    """Another rank's experts become -1, which the ids of padding rows are already."""
    return ids if expert_map is None else torch.where(ids < 0, -1, expert_map[ids])


class Experts(FusedMoEExpertsModular):
    # The kernels make their own casts.
    expects_unquantized_inputs = True

    def __init__(self, moe: Any, quant_config: Any, activation: Activation, input_format: str | None) -> None:
        super().__init__(moe, quant_config)
        self._activation, self._input_format = activation, input_format
        self._interleaved = moe.activation.value == "swigluoai"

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
        hidden = self.moe_config.hidden_dim_unpadded
        # DeepEP's rows may be padded. The weights never are.
        if hidden_states.shape[1] != hidden:
            output[:, hidden:].zero_()
            hidden_states, output = hidden_states[:, :hidden], output[:, :hidden]
        functional.experts(
            hidden_states,
            _local_ids(topk_ids, expert_map),
            # The dispatcher has then weighted the rows.
            torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights,
            w1,
            w2,
            activation=self._activation,
            interleaved=self._interleaved,
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            input_format=self._input_format,
            out=output,
        )

    def warm_up(self, gate_up: Weight, down: Weight) -> None:
        """Compiles every kernel that `apply` can need, for any number of tokens."""
        (gate_up_data, *gate_up_storage), (down_data, *down_storage) = as_triple(gate_up), as_triple(down)
        moe, gate = self.moe_config, self._activation
        x = gate_up_data.new_zeros(1, moe.hidden_dim_unpadded, dtype=moe.in_dtype)
        ids = x.new_zeros(1, moe.experts_per_token, dtype=torch.int32)
        fields: Any = (
            *(x, ids, ids.float(), gate_up_data, down_data, self.w1_bias, self.w2_bias),
            *(gate.kind, gate.limit, gate.alpha, self._interleaved, *gate_up_storage, *down_storage),
        )
        _experts.warm_up(_experts.Experts(*fields)._replace(fp8_inputs=self._input_format == "fp8"))

    def workspace_shapes(self, rows: int, outputs: int, hidden: int, *unused: Any) -> tuple[tuple[int, ...], ...]:
        """Only the result is in vLLM's workspace. Scratch memory comes from PyTorch's allocator."""
        return (0,), (0,), (rows, hidden)

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    @staticmethod
    def activation_format() -> Any:
        # Where vLLM has the first, it means the second with rows whose ids are all -1.
        return getattr(FusedMoEActivationFormat, "PaddedStandard", FusedMoEActivationFormat.Standard)

    @staticmethod
    def _is_candidate(*unused: Any) -> bool:
        """vLLM's own choice among kernels must pass this class over, since it lays out weights for its own."""
        return False

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _is_candidate
    _supports_activation = _supports_parallel_config = _is_candidate
