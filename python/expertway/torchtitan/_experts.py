"""The routed experts of torchtitan's `MoE`."""

from dataclasses import dataclass
from typing import Any

import spmd_types
import torch_remat
from torch import Tensor
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher

from .._engines._settings import refuse
from ..functional import experts, grouped_experts
from . import _settings


class FusedExperts(RoutedExperts):
    """Keeps the stock submodules, by which torchtitan initialises, shards and saves the parameters."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):
        pass

    def __init__(self, config: Config) -> None:
        _settings.check(config)
        super().__init__(config)
        self._activation = _settings.activation_of(config)

    # A sharding config refers to the arguments by these names.
    def forward(
        self,
        x_TD: Tensor,
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Tensor:
        """As in the stock experts, padding is computed like any token."""
        if spmd_types.is_type_checking():
            refuse("debug.spmd_typechecking", True, "False", "Expertway's operations have no SPMD types")
        dispatcher = self.token_dispatcher
        if type(dispatcher) is LocalTokenDispatcher or (
            type(dispatcher) is AllToAllTokenDispatcher and dispatcher.ep_mesh is None
        ):
            # These would only sort and sum, which the kernels do on their way.
            y = self._as_region(experts, x_TD, topk_expert_ids_TK, topk_scores_TK)
            torch_remat.recompute_needs_tensor(y)
            return y
        rows, counts, route = dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        return dispatcher.combine(self._as_region(grouped_experts, rows, counts), route, x_TD)

    def _as_region(self, operation: Any, x: Tensor, *routing: Tensor) -> Tensor:
        """The layer saves what `w13` does, its input and its result, so `w13`'s policy says whether to recompute it."""

        def run(x: Tensor, *routing: Tensor) -> Tensor:
            gate_up_bias, down_bias = getattr(self.w13, "bias", None), getattr(self.w2, "bias", None)
            return operation(
                x.bfloat16(),
                *routing,
                self.w13.weight.flatten(1, 2).bfloat16(),
                self.w2.weight.bfloat16(),
                activation=self._activation,
                gate_up_bias=None if gate_up_bias is None else gate_up_bias.flatten(1),
                down_bias=down_bias,
                batch_invariant=is_in_batch_invariant_mode(),
            ).to(x.dtype)

        name, recompute = self.w13.remat_region_name("grouped_mm"), self.w13.remat_should_recompute("grouped_mm")
        return torch_remat.region(run, name, recompute=recompute)(x, *routing)
