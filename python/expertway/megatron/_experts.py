"""The experts of Megatron's `MoELayer`."""

from typing import Any

import torch
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import TEGroupedMLP
from torch import Tensor

from .._ops._slots import of_grouped_rows
from ..functional import experts
from . import _settings
from ._projection import Projection


class GroupedMLP(TEGroupedMLP):
    """A rank's experts, as the `experts` of Megatron's `MoESubmodules`. It does not need TransformerEngine.

    The base class gives it `sharded_state_dict`, and is how Megatron recognises experts with these parameters.
    """

    def __init__(self, num_local_experts: int, config: Any, *, pg_collection: Any, name: str | None = None) -> None:
        MegatronModule.__init__(self, config)
        self.num_local_experts = num_local_experts
        self.ep_group, self.tp_group = pg_collection.ep, pg_collection.expt_tp
        _settings.check(config, self.tp_group.size())
        self._activation, self.recipe = _settings.activation_of(config), _settings.recipe_of(config)
        # Megatron's schedules set this at the start of each step. Under a loop that never does, no cast is kept.
        self.is_first_microbatch: bool | None = None

        hidden, intermediate = config.moe_latent_size or config.hidden_size, config.moe_ffn_hidden_size
        halves = 2 if config.gated_linear_unit else 1
        self.linear_fc1 = Projection(
            num_local_experts, (halves * intermediate, hidden), 0, halves, config, pg_collection
        )
        self.linear_fc2 = Projection(num_local_experts, (hidden, intermediate), 1, 1, config, pg_collection)
        if config.perform_initialization:
            self.linear_fc1.initialize(config.init_method, config.use_cpu_initialization)
            self.linear_fc2.initialize(config.output_layer_init_method, config.use_cpu_initialization)

    def forward(self, rows: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """`rows` are sorted by expert. Each one's result is multiplied by its one of `probs`, and includes the bias."""
        row_weights: Tensor | None = probs.float()
        if self.config.moe_apply_probs_on_input:
            rows, row_weights = (rows * probs[:, None]).to(rows.dtype), None
        counts = tokens_per_expert.to(rows.device, non_blocking=rows.is_cuda)
        ids, row_weights = of_grouped_rows(rows, counts, row_weights, self.num_local_experts)
        # Numbering the experts as they lie in memory lets the kernels read them in place.
        if backwards := self.linear_fc1.lies_backwards():
            ids = torch.where(ids < self.num_local_experts, self.num_local_experts - 1 - ids, ids)
        is_first = None if self.config.disable_parameter_transpose_cache else self.is_first_microbatch
        self.is_first_microbatch = None if is_first is None else False
        first, second = (each(backwards, self.recipe, is_first) for each in (self.linear_fc1, self.linear_fc2))
        results = experts(
            rows,
            ids,
            row_weights,
            first.weight,
            second.weight,
            activation=self._activation,
            gate_up_bias=first.bias,
            down_bias=second.bias,
            recipe=self.recipe,
            casts=(first.cast, second.cast),
            main_grads=None if first.main_grad is None else (first.main_grad, second.main_grad),
        )
        return results, None

    def backward_dw(self) -> None:
        """Nothing is left for it, because the settings that delay the weights' gradients are refused."""
