"""Humming's layer: the calls of vLLM's `HummingIndexedExperts.apply`, and of its loader."""

import json
import traceback
from functools import partial
from typing import Any

import torch
from humming.forward import humming_forward, may_process_input
from humming.kernel.humming import HummingKernel
from humming.schema import BaseWeightSchema, HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_and_transform_humming_tensors
from humming.tune import get_heuristics_config
from torch import Tensor
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
from vllm.model_executor.layers.quantization.utils.humming.activation import get_humming_activation

from peers import Job
from peers.base import Base, Batch
from peers.codes import E4M3, INT4_GROUP, NVFP4_SCALE, quantize
from timing import Run
from workloads import FP8_BLOCK, Shape

FP8_ROWS = {"a_dtype": "float8e4m3"}
# The format of the weights, and the schema of the activations. In vLLM, FP8 activations are opt-in.
FORMATS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("int4-symmetric", "mxfp4", "nvfp4")},
    "fp8": ("fp8", {**FP8_ROWS, "input_scale_group_size": FP8_BLOCK}),
    "fp8-channel": ("fp8-channel", FP8_ROWS),
    "int4-a8": ("int4-symmetric", FP8_ROWS),
    "mxfp4-a8": ("mxfp4", FP8_ROWS),
}
NATIVE: dict[str, dict[str, Any]] = {
    "int4-symmetric": {"b_dtype": "uint4", "weight_scale_group_size": INT4_GROUP},
    "fp8-channel": {"b_dtype": "float8e4m3"},
}
CHECKPOINTS: dict[str, dict[str, Any]] = {
    "fp8": {"quant_method": "fp8", "weight_block_size": [FP8_BLOCK, FP8_BLOCK]},
    "mxfp4": {"quant_method": "mxfp4"},
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
}
COMPUTE = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": "indexed"})
SILU = get_humming_activation(MoEActivation.SILU)

# Its tunings by the number of rows, which take seconds to make.
_tables: dict[tuple[str, Shape], list[Any]] = {}


def repack(w: Tensor, format: str, stacks: int) -> tuple[Any, dict[str, Tensor | None]]:
    """The config and tensors of a weight that is a stack of that many matrices."""
    (stored, rows), (E, N, K) = FORMATS[format], w.shape
    codes, scales = quantize(w, stored)
    if stored in NATIVE:
        schema = HummingWeightSchema(**NATIVE[stored])
        tensors = {"weight": codes.view(torch.int32), "weight_scale": scales}
    else:
        schema = BaseWeightSchema.from_config(dict(CHECKPOINTS[stored]))
        tensors = {"weight": codes, "weight_scale_inv" if stored == "fp8" else "weight_scale": scales}
    if stored == "nvfp4":
        tensors["weight_scale_2"] = torch.full((E, stacks), NVFP4_SCALE, device=w.device)
    # Checkpoints use the code -8, and so stay unsigned. These weights do not, and would become sign and magnitude.
    schema, tensors = schema.convert_humming(
        tensors, [N // stacks] * stacks, [K], w.dtype, E, convert_symmetric_integer=False
    )
    config, tensors = prepare_and_transform_humming_tensors(
        tensors, N, K, schema, HummingInputSchema(**rows), E, 256, 128, torch_dtype=w.dtype, device=w.device
    )
    return config, {name: tensors.get(name) for name in ("weight", "weight_scale", "zero_point", "weight_scale_2")}


class Layer(Base):
    def __init__(self, job: Job, shape: Shape, weights: list[Tensor]) -> None:
        super().__init__(job, shape, weights)
        packed = repack(weights[0], job.format, 2), repack(weights[1], job.format, 1)
        self.configs, self.tensors = [config for config, _ in packed], [tensors for _, tensors in packed]
        self.locks = weights[0].new_zeros(4096, dtype=torch.int32)
        torch.cuda.empty_cache()
        if (job.format, shape) not in _tables:
            _tables[job.format, shape] = [get_heuristics_config(c, gemm_type="indexed") for c in self.configs]
        self.tables = _tables[job.format, shape]
        for config, table in zip(self.configs, self.tables, strict=True):
            # This compiles in parallel, and only what is needed. vLLM compiles the whole table.
            needed = [row for row in table if any(row[0] < T * shape.top_k <= row[1] for T in job.tokens)]
            try:
                HummingKernel.prepare_kernels(config.to_str(), COMPUTE, json.dumps(needed))
            except Exception:
                # Only the points that need the failed kernel are lost.
                traceback.print_exc()

    def variants(self, batch: Batch) -> dict[str, Run]:
        tunings = [next(own for low, high, own in table if low < batch.ids.numel() <= high) for table in self.tables]
        return {"default": partial(self._run, *batch, tunings)}

    def _run(self, x: Tensor, ids: Tensor, topk_weights: Tensor, tunings: list[dict[str, Any]]) -> Tensor:
        H, _, E, k = self.shape
        heights = [tuning["block_shape"][0] for tuning in tunings]
        orders = {m: moe_align_block_size(ids, m, E, None, ignore_invalid_experts=True) for m in dict.fromkeys(heights)}
        rows = x
        for gemm, (outputs, _) in enumerate(self.shape.matrices):
            inputs, scales = self._inputs(gemm, rows)
            rows = humming_forward(
                self.configs[gemm],
                inputs=inputs,
                input_scale=scales,
                outputs=x.new_empty(ids.numel(), outputs),
                locks=self.locks,
                valid_shape_m=ids.numel(),
                compute_config=COMPUTE,
                tuning_config=json.dumps(tunings[gemm]),
                top_k=1 if gemm else k,
                **self.tensors[gemm],
                **dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), orders[heights[gemm]], strict=False)),
            )
        return moe_fused_mul_sum(rows.view(len(x), k, H), topk_weights, torch.empty_like(x), ids)

    def _inputs(self, gemm: int, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Applies the activation before the second GEMM, and casts to FP8 if the format does."""
        config = self.configs[gemm]
        if gemm == 0 and not config.input_quant_mode.should_quantize:
            return rows, None
        dtype = E4M3 if FORMATS[self.job.format][1] else rows.dtype
        outputs = rows.new_empty(len(rows), self.shape.matrices[gemm][1], dtype=dtype)
        rows, by_group, by_token = may_process_input(config, inputs=rows, outputs=outputs, **(SILU if gemm else {}))
        return rows, by_group if config.input_quant_mode.has_group_scale else by_token
