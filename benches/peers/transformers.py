"""transformers' layer, with `grouped_mm`."""

from typing import Any

import torch
from torch import Tensor

from peers import Job
from peers.base import Base, Batch
from timing import Run
from workloads import Shape


def transformers_experts(weights: list[Tensor], trains: bool = False) -> Any:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(num_experts=len(weights[0]), experts_implementation="grouped_mm")
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(w, requires_grad=trains) for w in weights)
    return module


class Layer(Base):
    def __init__(self, job: Job, shape: Shape, weights: list[Tensor]) -> None:
        super().__init__(job, shape, weights)
        self.module = transformers_experts(weights)

    def variants(self, batch: Batch) -> dict[str, Run]:
        ids, topk_weights = batch.ids.long(), batch.topk_weights.bfloat16()
        return {"default": lambda: self.module(batch.x, ids, topk_weights)}
