"""vLLM's Triton layer, with its default tiles and with those of its nearest tuning table for an H200."""

import importlib
import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton.language as tl
import vllm._custom_ops as ops
from torch import Tensor
from vllm.model_executor.layers.fused_moe import override_config

from peers import Job
from peers.base import Base, Batch
from peers.codes import E4M3, quantize
from timing import Run
from workloads import FP8_BLOCK, Shape

moe: Any = importlib.import_module("vllm.model_executor.layers.fused_moe.fused_moe")

BLOCK = [FP8_BLOCK, FP8_BLOCK]
FP8_OPTIONS = {
    "compute_type": tl.bfloat16,
    "use_fp8_w8a8": True,
    "use_int8_w8a8": False,
    "use_int8_w8a16": False,
    "use_int4_w4a16": False,
    "per_channel_quant": False,
    "block_shape": BLOCK,
}


def nearest_table(shape: Shape, format: str) -> dict[int, dict[str, int]]:
    """Tiles by the number of tokens. The nearest intermediate size counts first, and then the number of experts."""
    ending = ",device_name=NVIDIA_H200" + ",dtype=fp8_w8a8,block_shape=[128,128]" * (format == "fp8") + ".json"
    distances = {}
    for path in Path(moe.__file__).with_name("configs").iterdir():
        if sizes := re.fullmatch(r"E=(\d+),N=(\d+)" + re.escape(ending), path.name):
            distances[path] = abs(int(sizes[2]) - shape.intermediate), abs(int(sizes[1]) - shape.experts)
    table = json.loads(min(distances, key=distances.__getitem__).read_text())
    return {int(tokens): tiles for tokens, tiles in table.items() if tokens.isdigit()}


class Layer(Base):
    def __init__(self, job: Job, shape: Shape, weights: list[Tensor]) -> None:
        super().__init__(job, shape, weights)
        self.table = nearest_table(shape, job.format)
        if job.format == "fp8":
            self.weights, self.scales = zip(*(quantize(w, "fp8") for w in weights), strict=True)
        else:
            self.weights = tuple(weights)

    def variants(self, batch: Batch) -> dict[str, Run]:
        tiles = self.table[min(self.table, key=lambda tokens: abs(tokens - len(batch.x)))]
        return {"default": partial(self._run, batch, {}), "nearest table": partial(self._run, batch, tiles)}

    def _run(self, batch: Batch, tiles: dict[str, int]) -> Tensor:
        with override_config(dict(tiles)):
            if self.job.format == "fp8":
                return self._run_fp8(*batch)
            return moe.fused_experts_impl(batch.x, *self.weights, batch.topk_weights, batch.ids)

    def _run_fp8(self, x: Tensor, ids: Tensor, topk_weights: Tensor) -> Tensor:
        """The calls of `TritonExperts.apply`, which serving uses. `fused_experts` does not fuse SiLU and the cast."""
        (H, I, E, k), T, (gate_up, down) = self.shape, len(x), self.weights
        tiles = moe.try_get_optimal_moe_config(gate_up.size(), down.size(), k, "fp8_w8a8", T, block_shape=BLOCK)
        a, scales = moe.moe_kernel_quantize_input(
            A=x, A_scale=None, quant_dtype=E4M3, per_act_token_quant=False, block_shape=BLOCK
        )
        order = moe._prepare_expert_assignment(ids, tiles, T, k, E, None, block_shape=BLOCK)
        hidden, rows, y = x.new_empty(T, k, 2 * I), x.new_empty(T, k, H), torch.empty_like(x)
        gemm = partial(moe.invoke_fused_moe_triton_kernel, **FP8_OPTIONS)
        gemm(a, gate_up, hidden, scales, self.scales[0], None, *order, False, k, tiles)
        a, scales = ops.silu_and_mul_per_block_quant(hidden.view(-1, 2 * I), group_size=FP8_BLOCK, quant_dtype=E4M3)
        gemm(a, down, rows, scales, self.scales[1], topk_weights, *order, True, 1, tiles)
        ops.moe_sum(rows, y)
        return y
