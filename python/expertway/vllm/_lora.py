"""The classes in which vLLM wraps Expertway's layers to give them LoRA adapters. vLLM still loads and shards those."""

import functools
from typing import Any

from vllm import envs
from vllm.lora import utils
from vllm.lora.layers import FusedMoE3DWithLoRA, FusedMoEWithLoRA

from ._adapters import Adapters, Factors, rank_of
from ._formats import intermediate_step
from ._method import Method


class _Wrapper(FusedMoEWithLoRA):
    def __init__(self, base_layer: Any) -> None:
        method = base_layer.routed_experts.quant_method
        super().__init__(base_layer)
        # vLLM has put in a method that takes the parameters for plain weights. It is a submodule, and ours is not.
        del base_layer.routed_experts.quant_method
        base_layer._replace_quant_method(method)

    @classmethod
    def can_replace_layer(cls, source_layer: Any, **others: Any) -> bool:
        fits = super().can_replace_layer(source_layer, **others)
        return fits and isinstance(source_layer.routed_experts.quant_method, Method)

    @property
    def intermediate_size_per_partition(self) -> int:
        """The step between the ranks' shares of an adapter, which must be that between their shares of the weights."""
        return intermediate_step(self.base_layer.routed_experts)

    def _create_lora_a_weights(self, max_loras: int, lora_config: Any) -> None:
        # Splitting the other two factors would take an exchange in the middle of each GEMM. The sums are the same.
        self.fully_sharded = False
        layer = self.base_layer.routed_experts
        gate_up, down = layer.quant_method.weights(layer)
        sizes, kind = (max_loras, rank_of(lora_config)), {"dtype": layer.params_dtype, "device": self.device}
        self._gate_up = Factors(gate_up.shape, *sizes, self._w13_slices, layer.quant_method.is_interleaved, **kind)
        self._down = Factors(down.shape, *sizes, **kind)
        self.w13_lora_a_stacked, self.w2_lora_a_stacked = self._gate_up.a_parts, self._down.a_parts

    def _create_lora_b_weights(self, max_loras: int, lora_config: Any) -> None:
        self.w13_lora_b_stacked, self.w2_lora_b_stacked = self._gate_up.b_parts, self._down.b_parts

    def reset_lora(self, index: int) -> None:
        self._gate_up.clear(index)
        self._down.clear(index)
        self.adapter_enabled[index] = 0

    def set_lora(self, index: int, lora_a: Any, lora_b: Any) -> None:
        super().set_lora(index, lora_a, lora_b)
        self._gate_up.isolate(index)
        self._down.isolate(index)

    def set_mapping(self, punica_wrapper: Any) -> None:
        self.punica_wrapper = punica_wrapper
        self.quant_method.adapters = Adapters(self._gate_up, self._down, punica_wrapper, envs.VLLM_BATCH_INVARIANT)


@functools.cache
def install() -> None:
    """vLLM takes the first class that fits a layer, and tells its two kinds of wrapper apart by their names."""
    ours = (
        type(stock.__name__, (_Wrapper, stock), {"__module__": __name__})
        for stock in (FusedMoEWithLoRA, FusedMoE3DWithLoRA)
    )
    utils._all_lora_classes = (*ours, *utils._all_lora_classes)
