"""OpenAI's triton_kernels, with a plain SwiGLU and with the ids given."""

import importlib.util
import sys
from functools import partial
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from peers import Job
from peers.base import Base, Batch, interleaved
from peers.codes import quantize
from timing import Run
from workloads import Shape

# vLLM's wheel holds a copy, which needs nothing else of vLLM.
if (vllm := importlib.util.find_spec("vllm")) and vllm.origin:
    sys.path.append(str(Path(vllm.origin).with_name("third_party")))

from triton_kernels.matmul_ogs import FlexCtx, FnSpecs, FusedActivation, PrecisionConfig, matmul_ogs
from triton_kernels.matmul_ogs_details import opt_flags
from triton_kernels.numerics import InFlexData
from triton_kernels.routing import routing
from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
from triton_kernels.tensor_details import layout

MOST_TOKENS_FOR_4_WARPS = 512

# A weight and its `PrecisionConfig`.
Operand = tuple[Any, Any]


@triton.jit(repr=lambda _: "_swiglu")
def plain_swiglu(input, alpha):  # type: ignore[no-untyped-def]
    gate, up = tl.split(tl.reshape(input, (input.shape[0], input.shape[1] // 2, 2)))
    gate = gate.to(tl.float32)
    return gate / (1 + tl.exp(-alpha * gate)) * up.to(tl.float32)


SWIGLU = FusedActivation(FnSpecs("plain_swiglu", plain_swiglu, ("alpha",)), (1.0,), 2)


def swizzled(codes: Tensor, scales: Tensor, warps: int) -> Operand:
    code_layout, code_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    scale_layout, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=warps)
    codes = convert_layout(wrap_torch_tensor(codes.mT, dtype=FP4), code_layout, **code_options)
    scales = convert_layout(wrap_torch_tensor(scales.mT), scale_layout, **scale_options)
    return codes, PrecisionConfig(weight_scale=scales, flex_ctx=FlexCtx(rhs_data=InFlexData()))


class Layer(Base):
    def __init__(self, job: Job, shape: Shape, weights: list[Tensor]) -> None:
        super().__init__(job, shape, weights)
        self.choices: dict[str, tuple[list[Operand], dict[str, Any]]]
        if job.format == "bf16":
            operands = [(interleaved(weights[0]).mT, PrecisionConfig()), (weights[1].mT, PrecisionConfig())]
            self.choices = {"default": (operands, {}), "not persistent": (operands, {"is_persistent": False})}
            return
        (codes, scales), down = (quantize(w, "mxfp4") for w in weights)
        parts = [(interleaved(codes), interleaved(scales)), down]
        # vLLM runs it on Hopper with 8 warps and without split-K. 4 warps can suit small batches.
        self.choices = {
            "8 warps": ([swizzled(*part, 8) for part in parts], {"split_k": 1}),
            "4 warps": ([swizzled(*part, 4) for part in parts], {}),
        }

    def variants(self, batch: Batch) -> dict[str, Run]:
        x, ids, topk_weights = batch
        logits = topk_weights.new_full((len(x), self.shape.experts), -1e4).scatter(1, ids.long(), topk_weights.log())
        # With int16 ids, its bit matrix overflows.
        given = ids.sort(dim=1).values.long()

        def run(operands: list[Operand], constraints: dict[str, Any]) -> Tensor:
            (gate_up, first), (down, second) = operands
            opt_flags.reset_opt_flags_constraints()
            opt_flags.update_opt_flags_constraints(constraints)
            data, gather, scatter = routing(logits, self.shape.top_k, expt_indx=given)
            h = matmul_ogs(x, gate_up, None, data, gather_indx=gather, precision_config=first, fused_activation=SWIGLU)
            return matmul_ogs(h, down, None, data, scatter_indx=scatter, precision_config=second, gammas=data.gate_scal)

        names = [name for name in self.choices if name != "4 warps" or len(x) <= MOST_TOKENS_FOR_4_WARPS]
        return {name: partial(run, *self.choices[name]) for name in names}
