"""What Expertway's layer is compared with: transformers' whole layer, and others' two grouped GEMMs alone."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import workloads
from timing import Contender
from workloads import FP8_BLOCK, Problem, Shape, Weights, normal

# Rows in BF16, or in FP8 with their scales.
Rows = Tensor | tuple[Tensor, Tensor]


class Gemm(NamedTuple):
    """A grouped GEMM, with the rows that it reads and the values that its weights stand for."""

    run: Callable[[], Tensor]
    rows: Rows
    values: Tensor


class Peer:
    """Another library, set up once for a shape and its weights. Without that library it raises `ImportError`."""

    formats: ClassVar[tuple[str, ...]] = ("bf16",)
    whole_layer: ClassVar[bool] = False

    def __init__(self, shape: Shape, weights: Weights) -> None:
        self.weights = weights
        # What a reader of its times needs to know.
        self.notes: dict[str, Any] = {}

    def contender(self, p: Problem) -> Contender:
        raise NotImplementedError

    @classmethod
    def prepare(cls, shape: Shape, format: str, routings: Sequence[Tensor]) -> None:
        """Fills the library's cache on disk with the kernels for these tensors of ids."""


def draw_rows(count: int, inputs: int, format: str) -> Rows:
    return workloads.cast_rows(normal(count, inputs)) if format == "fp8" else normal(count, inputs)


def bare_gemms(gemms: Sequence[Gemm], row_experts: Tensor) -> Contender:
    def check(results: list[Tensor]) -> None:
        for got, gemm in zip(results, gemms, strict=True):
            workloads.check_gemm(got, gemm.rows, gemm.values, row_experts)

    return lambda: [gemm.run() for gemm in gemms], check


def transformers_experts(weights: Weights, trains: bool = False) -> Any:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(num_experts=len(weights.values[0]), experts_implementation="grouped_mm")
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(w, requires_grad=trains) for w in weights.values)
    return module


class Transformers(Peer):
    whole_layer = True

    def __init__(self, shape: Shape, weights: Weights) -> None:
        super().__init__(shape, weights)
        self.module = transformers_experts(weights)

    def contender(self, p: Problem) -> Contender:
        # It rounds to BF16 after every step, which can take it past the bound that we are held to.
        return lambda: self.module(p.x, p.ids, p.topk_weights), lambda y: p.check_layer(y, slack=2.0)


class Torch(Peer):
    def contender(self, p: Problem) -> Contender:
        ends, gemms = p.counts().cumsum(0, dtype=torch.int32), []
        for w in self.weights.values:
            rows = normal(p.ids.numel(), w.shape[2])
            gemms.append(Gemm(partial(torch._grouped_mm, rows, w.mT, offs=ends), rows, w))
        return bare_gemms(gemms, p.row_experts())


class DeepGemm(Peer):
    formats = ("bf16", "fp8")

    def __init__(self, shape: Shape, weights: Weights) -> None:
        import deep_gemm

        super().__init__(shape, weights)
        self.notes["version"] = deep_gemm.__version__

    def contender(self, p: Problem) -> Contender:
        row_experts, gemms = self._layout(p.counts()), []
        for w, values in zip(self.weights.stored, self.weights.values, strict=True):
            rows = draw_rows(len(row_experts), w.shape[2], self.weights.format)
            if not isinstance(rows, Tensor):
                # It reads scales by columns, and would otherwise transpose them in every call.
                rows = rows[0], rows[1].T.contiguous().T
            operand = w if isinstance(w, Tensor) else (w.data.contiguous(), w.scales.contiguous())
            gemms.append(Gemm(partial(self._multiply, rows, operand, row_experts), rows, values))
        return bare_gemms(gemms, row_experts)

    @classmethod
    def prepare(cls, shape: Shape, format: str, routings: Sequence[Tensor]) -> None:
        def empty(*sizes: int) -> Any:
            if format == "bf16":
                return torch.empty(sizes, dtype=torch.bfloat16, device=workloads.DEVICE)
            *_, lines, blocks = (math.ceil(size / FP8_BLOCK) for size in sizes)
            data = torch.empty(sizes, dtype=torch.float8_e4m3fn, device=workloads.DEVICE)
            if len(sizes) == 2:
                return data, torch.empty(blocks, sizes[0], device=workloads.DEVICE).T
            return data, torch.empty(sizes[0], lines, blocks, device=workloads.DEVICE)

        layouts = [cls._layout(ids.flatten().bincount(minlength=shape.experts)) for ids in routings]
        # It compiles only when it is called, and chooses a kernel by the sizes alone.
        for outputs, inputs in shape.matrices:
            for layout in layouts:
                cls._multiply(empty(len(layout), inputs), empty(shape.experts, outputs, inputs), layout)
                torch.cuda.empty_cache()

    @staticmethod
    def _layout(counts: Tensor) -> Tensor:
        """Each row's expert, or -1 where an expert's rows are padded to whole tiles."""
        import deep_gemm

        step = int(deep_gemm.get_mk_alignment_for_contiguous_layout())
        runs = [run for e, count in enumerate(counts.tolist()) for run in ((e, count), (-1, -count % step))]
        experts, lengths = torch.tensor(runs, dtype=torch.int32, device=counts.device).unbind(1)
        return experts.repeat_interleave(lengths)

    @staticmethod
    def _multiply(rows: Rows, w: Rows, row_experts: Tensor) -> Tensor:
        import deep_gemm

        if isinstance(w, Tensor):
            multiply, outputs = deep_gemm.m_grouped_bf16_gemm_nt_contiguous, w.shape[1]
        else:
            multiply, outputs = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, w[0].shape[1]
        result = row_experts.new_empty(len(row_experts), outputs, dtype=torch.bfloat16)
        multiply(rows, w, result, row_experts)
        return result


class Humming(Peer):
    """It quantises random weights of its own. Its int4 has no zeros, and its FP8 gets rows that are already cast."""

    formats = ("fp8", "int4", "fp6")
    WEIGHTS: ClassVar[dict[str, dict[str, Any]]] = {
        "fp8": {"dtype": "float8e4m3", "group_size": FP8_BLOCK, "group_size_n": FP8_BLOCK},
        "int4": {"dtype": "uint4", "group_size": 128},
        "fp6": {"dtype": "float6e3m2"},
    }
    FP8_ROWS: ClassVar[dict[str, Any]] = {"dtype": "float8e4m3", "group_size": FP8_BLOCK}
    COMPUTE: ClassVar[dict[str, Any]] = {"gemm_type": "grouped_contiguous"}
    TILE_OUTPUTS = 128
    # Elements, which bounds its temporaries.
    QUANTIZED_AT_ONCE = 2**27

    def __init__(self, shape: Shape, weights: Weights) -> None:
        import humming

        super().__init__(shape, weights)
        matrices = self._matrices(shape, weights.format)
        self.layers = [self._layer(weights.format, shape.experts, *matrix) for matrix in matrices]
        self.notes["version"] = humming.__version__
        if matrices != shape.matrices:
            self.notes["padded_to"] = matrices

    def contender(self, p: Problem) -> Contender:
        offsets, count, gemms = F.pad(p.counts().cumsum(0, dtype=torch.int32), (1, 0)), p.ids.numel(), []
        for layer, values in self.layers:
            rows = draw_rows(count, values.shape[2], self.weights.format)
            data, scales = (rows, None) if isinstance(rows, Tensor) else rows
            configs = {"compute_config": self.COMPUTE, "tuning_config": self._tuning(layer.humming_config, count)}
            gemms.append(Gemm(partial(layer, data, input_scale=scales, expert_layout=offsets, **configs), rows, values))
        return bare_gemms(gemms, p.row_experts())

    @classmethod
    def prepare(cls, shape: Shape, format: str, routings: Sequence[Tensor]) -> None:
        from humming.kernel.humming import HummingKernel
        from humming.transform import prepare_layer_config

        counts = sorted({ids.numel() for ids in routings})
        for outputs, inputs in cls._matrices(shape, format):
            # One narrow expert compiles the kernels that quantise and pack.
            layer, _ = cls._layer(format, 1, cls.TILE_OUTPUTS, inputs)
            schemas = layer.weight_schema, layer.input_schema
            config = prepare_layer_config(outputs, inputs, *schemas, shape.experts, torch_dtype=torch.bfloat16)
            tunings = [[count - 1, count, cls._tuning(config, count)] for count in counts]
            HummingKernel.prepare_kernels(config.to_str(), json.dumps(cls.COMPUTE), json.dumps(tunings))

    @classmethod
    def _tuning(cls, layer_config: Any, rows: int) -> dict[str, Any]:
        """Its default for that many rows. Left to itself, it first compiles its defaults for every other number too."""
        from humming.tune import get_heuristics_config

        return get_heuristics_config(layer_config, shape_m=rows, **cls.COMPUTE)

    @classmethod
    def _matrices(cls, shape: Shape, format: str) -> list[tuple[int, int]]:
        """Sizes rounded up to its narrowest tile, and to whole groups."""
        group = cls.WEIGHTS[format].get("group_size", 1)
        return [(outputs + -outputs % cls.TILE_OUTPUTS, inputs + -inputs % group) for outputs, inputs in shape.matrices]

    @classmethod
    def _layer(cls, format: str, experts: int, outputs: int, inputs: int) -> tuple[Any, Tensor]:
        """A layer, and the values that its weights stand for."""
        from humming.layer import HummingLayer

        configs = dict(cls.WEIGHTS[format]), dict(cls.FP8_ROWS if format == "fp8" else {})
        with torch.device(workloads.DEVICE):
            layer = HummingLayer(outputs, inputs, *configs, num_experts=experts, torch_dtype=torch.bfloat16)
        values, schema = normal(experts, outputs, inputs, std=inputs**-0.5), layer.weight_schema
        step = max(1, cls.QUANTIZED_AT_ONCE // (outputs * inputs))
        for some in (slice(first, first + step) for first in range(0, experts, step)):
            tensors = schema.quant_tensor(values[some], schema, torch.bfloat16)
            values[some] = schema.dequant_tensors(tensors)
            for name, tensor in tensors.items():
                getattr(layer, name).data[some] = tensor
        layer.transform()
        return layer, values


PEERS: dict[str, type[Peer]] = {"transformers": Transformers, "torch": Torch, "deepgemm": DeepGemm, "humming": Humming}
