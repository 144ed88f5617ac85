"""The layers that the GPU benchmarks run: shapes, random weights and routings, and checks of the results."""

import functools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from expertway.quantization._quantized import casts_rows
from timing import Contender

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import reference

DEVICE = "cuda"
# The arguments of `ew.quantize` for each kind of weights. A name that ends in "-a8" also has FP8 activations.
QUANTIZED: dict[str, dict[str, Any]] = {
    **{name: {"format": name} for name in ("fp8", "int4", "fp6", "mxfp4", "nvfp4", "mxfp8", "int8")},
    "int4-symmetric": {"format": "int4", "zeros": "symmetric"},
    "fp8-channel": {"format": "fp8", "block": "channel"},
    "fp8-32": {"format": "fp8", "block": (32, 32)},
    "int4-a8": {"format": "int4", "zeros": "symmetric"},
    "mxfp4-a8": {"format": "mxfp4"},
}
FORMATS = ("bf16", *QUANTIZED)
ROUTINGS = ("uniform", "skewed", "hot")
HOT_OVER_MEAN = 4
FP8_BLOCK = 128
CHECKED_ROWS = 48


class Shape(NamedTuple):
    hidden: int
    intermediate: int
    experts: int
    top_k: int

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The outputs and inputs of an expert's gate/up and down weights."""
        return [(2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)]


SHAPES = {
    "A": Shape(2048, 768, 128, 8),
    "B": Shape(7168, 2048, 32, 8),
    "C": Shape(2048, 512, 256, 8),
    "D": Shape(4096, 256, 256, 6),
    "mixtral": Shape(4096, 14336, 8, 2),
    "gpt-oss": Shape(2880, 2880, 32, 4),
    "qwen3-235b": Shape(4096, 1536, 128, 8),
    "granite": Shape(1024, 512, 32, 8),
}
SHAPE_HELP = f"{', '.join(SHAPES)}, or H,I,E,k"


def shape_name(text: str) -> str:
    """An argument that names one of `SHAPES`, or adds to them."""
    if text not in SHAPES:
        shape = Shape(*map(int, text.split(",")))
        if min(shape) < 1 or shape.top_k > shape.experts:
            raise ValueError(text)
        SHAPES[text] = shape
    return text


class Weights:
    """A layer's BF16 weights, quantised to `format`."""

    def __init__(self, gate_up: Tensor, down: Tensor, format: str = "bf16") -> None:
        self.format = format
        self.stored = [w if format == "bf16" else ew.quantize(w, **QUANTIZED[format]) for w in (gate_up, down)]
        self.input_format = "fp8" if format.endswith("-a8") else None

    @property
    def multiplies_fp8(self) -> bool:
        """Whether a large batch meets them in FP8."""
        return casts_rows(self.stored[0], self.input_format)

    @functools.cached_property
    def values(self) -> list[Tensor]:
        """What the stored weights stand for. Low-bit kernels decode to BF16, and FP8 ones scale in float32."""
        dtype = torch.float32 if self.format in ("fp8", "fp8-channel") or self.input_format else torch.bfloat16
        return [w if isinstance(w, Tensor) else w.dequantize(dtype) for w in self.stored]


@dataclass
class Problem:
    x: Tensor
    ids: Tensor
    topk_weights: Tensor
    weights: Weights

    def run(self, input_format: str | None) -> Tensor:
        gate_up, down = self.weights.stored
        return ew.experts(self.x, self.ids, self.topk_weights, gate_up, down, input_format=input_format)

    def counts(self) -> Tensor:
        return self.ids.flatten().bincount(minlength=self.weights.stored[0].shape[0])

    def weight_bytes(self) -> int:
        """Of the weights and scales of the experts that have rows."""
        counts = self.counts()
        return sum(w.nbytes for w in self.weights.stored) * int(counts.count_nonzero()) // len(counts)

    def row_experts(self) -> Tensor:
        """The expert of each row, once rows are sorted."""
        return self.ids.flatten().sort().values

    def check_layer(self, y: Tensor, slack: float = 1.0) -> None:
        assert y.isfinite().all(), "some results are not finite"
        # One rounding of an activation can flip its FP8 value.
        reference.assert_matches(y[sample(len(y))], self._sampled_results, 4.0 if self._casts else slack)

    @functools.cached_property
    def _casts(self) -> bool:
        if self.weights.input_format:
            # The smallest batches keep their activations.
            return not torch.equal(self.run(self.weights.input_format), self.run(None))
        return self.weights.multiplies_fp8

    @functools.cached_property
    def _sampled_results(self) -> Tensor:
        rows = sample(len(self.x))
        x, ids, topk_weights = self.x[rows], self.ids[rows], self.topk_weights[rows]
        gate_up, down = self.weights.values
        if not self._casts:
            return reference.experts(x, ids, topk_weights, gate_up, down)
        x = decode_rows(*cast_rows(x))
        want = torch.zeros_like(x)
        for e in ids.unique().tolist():
            token, slot = (ids == e).nonzero().unbind(1)
            hidden = reference.activate(x[token] @ gate_up[e].double().T, "swiglu")
            y = decode_rows(*cast_rows(hidden.bfloat16())) @ down[e].double().T
            want.index_add_(0, token, y * topk_weights[token, slot, None])
        return want


def expertway_layer(p: Problem) -> Contender:
    return functools.partial(p.run, p.weights.input_format), p.check_layer


def backend() -> str:
    """The kernels that Expertway uses on this GPU. Only Hopper's train in FP8."""
    return "hopper" if multiplies_fp8(torch.empty(0, device=DEVICE), "training") else "portable"


def check_gemm(got: Tensor, a: Tensor, values: Tensor, row_experts: Tensor) -> None:
    """Checks a grouped GEMM, whose `row_experts` are sorted."""
    rows = sample(len(a))
    experts, counts = (each.tolist() for each in row_experts[rows].unique_consecutive(return_counts=True))
    want = [own @ values[e].double().T for e, own in zip(experts, a[rows].double().split(counts), strict=True)]
    reference.assert_matches(got[rows], torch.cat(want))


def cast_rows(a: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 in blocks of 1 by 128, by DeepEP's formula, and the scales."""
    blocks = F.pad(a, (0, -a.shape[1] % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK)).float()
    largest = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-4)
    data = (blocks * torch.full_like(largest, 448).div(largest)).clamp_(-448, 448).flatten(1)[:, : a.shape[1]]
    return data.contiguous().to(torch.float8_e4m3fn), largest[..., 0] * (1 / 448)


def decode_rows(data: Tensor, scales: Tensor) -> Tensor:
    return data.view(torch.float8_e4m3fn).double() * scales.repeat_interleave(FP8_BLOCK, dim=1)[:, : data.shape[1]]


def normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=std)


def sample(count: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, CHECKED_ROWS), device=DEVICE).round().long()


def draw_weights(shape: Shape) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    gate_up, down = (normal(shape.experts, outputs, inputs, std=inputs**-0.5) for outputs, inputs in shape.matrices)
    return gate_up, down


def draw_routing(shape: Shape, tokens: int, routing: str) -> tuple[Tensor, Tensor]:
    """Ids and their weights, which depend only on the arguments."""
    torch.manual_seed(tokens)
    scores = torch.rand(tokens, shape.experts, device=DEVICE)
    if routing == "skewed":
        # Weighted sampling without replacement, in which the n-th most popular expert has weight n^-0.5.
        scores **= (torch.randperm(shape.experts, device=DEVICE) + 1) ** 0.5
    elif routing == "hot":
        # One expert is the first choice of just enough tokens, and the last of the others.
        load = math.ceil(HOT_OVER_MEAN * tokens * shape.top_k / shape.experts)
        scores[:, shape.experts // 2] = torch.where(torch.randperm(tokens, device=DEVICE) < load, 1.0, -1.0)
    values, ids = scores.topk(shape.top_k)
    return ids, values.softmax(dim=1).bfloat16()


def draw(shape: Shape, tokens: int, routing: str, weights: Weights) -> Problem:
    ids, topk_weights = draw_routing(shape, tokens, routing)
    return Problem(normal(tokens, shape.hidden), ids, topk_weights, weights)
