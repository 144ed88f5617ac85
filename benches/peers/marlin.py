"""vLLM's Marlin layer."""

from functools import partial

import torch
import vllm._custom_ops as ops
from torch import Tensor
from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
from vllm.model_executor.layers.quantization.utils.marlin_utils import marlin_permute_scales
from vllm.model_executor.layers.quantization.utils.marlin_utils_fp4 import mxfp4_marlin_process_scales
from vllm.scalar_type import scalar_types

from peers import Job
from peers.base import Base, Batch
from peers.codes import INT4_GROUP, quantize
from timing import Run
from workloads import Shape

E8M0 = torch.float8_e8m0fnu


def repack(w: Tensor, format: str) -> tuple[Tensor, Tensor]:
    (codes, scales), (_, outputs, inputs) = quantize(w, format), w.shape
    codes = ops.gptq_marlin_moe_repack(codes.view(torch.int32).mT.contiguous(), inputs, outputs, 4)
    if format != "mxfp4":
        return codes, torch.stack(
            [marlin_permute_scales(s.T.contiguous(), inputs, outputs, INT4_GROUP) for s in scales]
        )
    permuted = [marlin_permute_scales(s.T.contiguous(), inputs, outputs, 32) for s in scales.view(E8M0).bfloat16()]
    return codes, torch.stack([mxfp4_marlin_process_scales(s).to(E8M0).view(torch.uint8) for s in permuted]).view(E8M0)


def total(rows: Tensor, y: Tensor, *_: object) -> Tensor:
    ops.moe_sum(rows, y)
    return y


class Layer(Base):
    def __init__(self, job: Job, shape: Shape, weights: list[Tensor]) -> None:
        super().__init__(job, shape, weights)
        self.codes, self.scales = zip(*(repack(w, job.format) for w in weights), strict=True)
        self.locks = weights[0].new_zeros(4096, dtype=torch.int32)

    def variants(self, batch: Batch) -> dict[str, Run]:
        kind = scalar_types.float4_e2m1f if self.job.format == "mxfp4" else scalar_types.uint4b8
        arguments = batch.x, *self.codes, None, None, *self.scales, batch.topk_weights, batch.ids, kind.id
        return {"default": partial(fused_marlin_moe, *arguments, moe_sum=total, workspace=self.locks)}
