"""Checks, then times, the whole layer on a GPU beside its peers.

Each figure is the median of CUDA-graph replays with L2 flushed between them. `expertway` and `transformers` run the
whole layer. `torch` (`torch._grouped_mm`) and `deepgemm` run only the two grouped GEMMs, on rows already sorted.
With FP8 weights, `expertway` still starts from BF16 tokens, and `deepgemm` gets rows that are already cast. None of the
peers takes low-bit weights.
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import expertway as ew
from expertway._products import casts_activations

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import reference

DEVICE = "cuda"
# Hidden size, intermediate size, experts, top-k.
SHAPES = {"A": (2048, 768, 128, 8), "B": (7168, 2048, 32, 8)}
CHECKED_ROWS = 48

# What to time, and a check of what it returns.
Contender = tuple[Callable[[], Any], Callable[[Any], None]]
Weight = Tensor | ew.QuantizedWeight


@dataclass
class Problem:
    x: Tensor
    ids: Tensor
    topk_weights: Tensor
    gate_up: Weight
    down: Weight

    @property
    def fp8(self) -> bool:
        return isinstance(self.down, ew.QuantizedWeight) and self.down.format == "fp8"

    def counts(self) -> Tensor:
        return self.ids.flatten().bincount(minlength=self.down.shape[0])

    def check_layer(self, y: Tensor, slack: float = 1.0) -> None:
        rows = sample(len(self.x))
        x, ids, topk_weights = self.x[rows], self.ids[rows], self.topk_weights[rows]
        assert y.isfinite().all(), "some results are not finite"
        if not self.fp8:
            gate_up, down = (w if isinstance(w, Tensor) else w.dequantize() for w in (self.gate_up, self.down))
            return reference.assert_matches(y[rows], reference.experts(x, ids, topk_weights, gate_up, down), slack)
        casts = casts_activations(x)
        operand = (lambda a: decode_rows(*cast_rows(a.bfloat16()))) if casts else Tensor.double
        want = torch.zeros_like(x, dtype=torch.float64)
        for e in ids.unique().tolist():
            token, slot = (ids == e).nonzero().unbind(1)
            hidden = reference.activate(operand(x[token]) @ matrix(self.gate_up, e).T, "swiglu")
            want.index_add_(0, token, operand(hidden) @ matrix(self.down, e).T * topk_weights[token, slot, None])
        # One rounding of an activation can flip its FP8 value.
        return reference.assert_matches(y[rows], want, 4.0 if casts else 1.0)

    def two_gemms(self, row_experts: Tensor, gemm: Callable[[Any, Any], Tensor]) -> Contender:
        """`row_experts` names each sorted row's expert, or -1 for padding. FP8 operands are `(data, scales)`."""
        weights = self.gate_up, self.down
        operands: list[Any] = [(normal(len(row_experts), w.shape[2]), w) for w in weights]
        if self.fp8:
            operands = [(cast_rows(a), (w.data.contiguous(), w.scales.contiguous())) for a, w in operands]

        def check(results: list[Tensor]) -> None:
            for got, (a, _), w in zip(results, operands, weights, strict=True):
                check_product(got, a, w, row_experts)

        return lambda: [gemm(a, w) for a, w in operands], check


def check_product(got: Tensor, a: Tensor | tuple[Tensor, Tensor], w: Weight, row_experts: Tensor) -> None:
    rows = (row_experts >= 0).nonzero().flatten()
    rows = rows[sample(len(rows))]
    inputs = a[rows].double() if isinstance(a, Tensor) else decode_rows(a[0].view(torch.uint8)[rows], a[1][rows])
    experts = row_experts[rows]
    want = torch.cat([inputs[experts == e] @ matrix(w, e).T for e in experts.unique().tolist()])
    reference.assert_matches(got[rows], want)


def matrix(w: Weight, expert: int) -> Tensor:
    """One expert's weight, in float64."""
    if isinstance(w, Tensor):
        return w[expert].detach().double()
    return ew.QuantizedWeight.fp8(w.data[expert], w.scales[expert]).dequantize(torch.float32).double()


def cast_rows(a: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 in blocks of 1 by 128, by DeepEP's formula. The scales are stored by columns, as DeepGEMM reads them."""
    blocks = F.pad(a, (0, -a.shape[1] % 128)).unflatten(1, (-1, 128)).float()
    largest = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-4)
    data = (blocks * torch.full_like(largest, 448).div(largest)).clamp_(-448, 448).flatten(1)[:, : a.shape[1]]
    return data.contiguous().to(torch.float8_e4m3fn), (largest[..., 0] * (1 / 448)).T.contiguous().T


def decode_rows(data: Tensor, scales: Tensor) -> Tensor:
    return data.view(torch.float8_e4m3fn).double() * scales.repeat_interleave(128, dim=1)[:, : data.shape[1]]


def normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=std)


def sample(count: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, CHECKED_ROWS), device=DEVICE).round().long()


def draw_weights(hidden: int, intermediate: int, experts: int) -> tuple[Tensor, Tensor]:
    torch.manual_seed(0)
    gate_up = normal(experts, 2 * intermediate, hidden, std=hidden**-0.5)
    return gate_up, normal(experts, hidden, intermediate, std=intermediate**-0.5)


def draw(tokens: int, top_k: int, routing: str, gate_up: Weight, down: Weight) -> Problem:
    experts, hidden, _ = down.shape
    torch.manual_seed(tokens)
    scores = torch.rand(tokens, experts, device=DEVICE)
    if routing == "skewed":
        # Weighted sampling without replacement, in which the n-th most popular expert has weight n^-0.5.
        scores **= (torch.randperm(experts, device=DEVICE) + 1) ** 0.5
    values, ids = scores.topk(top_k)
    return Problem(normal(tokens, hidden), ids, values.softmax(dim=1).bfloat16(), gate_up, down)


def expertway_layer(p: Problem) -> Contender:
    return lambda: ew.experts(p.x, p.ids, p.topk_weights, p.gate_up, p.down), p.check_layer


def transformers_experts(p: Problem, trains: bool = False) -> torch.nn.Module:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(num_experts=len(p.down), experts_implementation="grouped_mm")
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(w, requires_grad=trains) for w in (p.gate_up, p.down))
    return module


def transformers_layer(p: Problem) -> Contender:
    module = transformers_experts(p)
    # It rounds to BF16 after every step, which can take it past the bound that we are held to.
    return lambda: module(p.x, p.ids, p.topk_weights), lambda y: p.check_layer(y, slack=2.0)


def torch_gemms(p: Problem) -> Contender:
    ends = p.counts().cumsum(0, dtype=torch.int32)
    return p.two_gemms(p.ids.flatten().sort().values, lambda a, w: torch._grouped_mm(a, w.mT, offs=ends))


def deepgemm_gemms(p: Problem) -> Contender:
    import deep_gemm

    step = int(deep_gemm.get_mk_alignment_for_contiguous_layout())
    layout = [row for e, count in enumerate(p.counts().tolist()) for row in [e] * count + [-1] * (-count % step)]
    row_experts = torch.tensor(layout, dtype=torch.int32, device=DEVICE)

    multiply = deep_gemm.m_grouped_fp8_gemm_nt_contiguous if p.fp8 else deep_gemm.m_grouped_bf16_gemm_nt_contiguous

    def gemm(a: Any, w: Any) -> Tensor:
        result = p.x.new_empty(len(layout), (w[0] if p.fp8 else w).shape[1])
        multiply(a, w, result, row_experts)
        return result

    return p.two_gemms(row_experts, gemm)


PEERS = {"transformers": transformers_layer, "torch": torch_gemms, "deepgemm": deepgemm_gemms}
BARE_GEMMS = ("torch", "deepgemm")
PEERS_BY_WEIGHTS = {"bf16": list(PEERS), "fp8": ["deepgemm"], "int4": [], "fp6": [], "mxfp4": []}


def time_calls(run: Callable[[], Any], seconds: float) -> dict[str, float]:
    from triton.testing import do_bench

    median, tail = do_bench(run, warmup=200 * seconds, rep=800 * seconds, quantiles=[0.5, 0.95])
    return {"us": 1e3 * median, "p95_us": 1e3 * tail}


def measure(contender: Contender, seconds: float) -> dict[str, float]:
    run, check = contender
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    graph.replay()
    check(result)
    return time_calls(graph.replay, seconds)


def eager_costs(p: Problem) -> dict[str, float]:
    """The host's time in one call that is not part of a graph, and the memory that call takes beyond its result."""
    run, _ = expertway_layer(p)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    run()
    scratch_bytes = torch.cuda.max_memory_allocated() - before - p.x.nbytes
    times = []
    for _ in range(30):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return {"host_us": 1e6 * statistics.median(times), "scratch_bytes": scratch_bytes}


def compare(p: Problem, peers: list[str], absent: dict[str, str], seconds: float) -> dict[str, Any]:
    """Our own failure ends the run. A peer's is recorded, and one that cannot be imported is not tried again."""
    ours = measure(expertway_layer(p), seconds) | eager_costs(p)
    counts, per_expert = p.counts(), p.gate_up.shape[1:].numel() + p.down.shape[1:].numel()
    ours["tflops"] = 2 * p.ids.numel() * per_expert / ours["us"] / 1e6
    active = int(counts.count_nonzero()) / len(counts)
    ours["weight_gb_per_s"] = active * (p.gate_up.nbytes + p.down.nbytes) / ours["us"] / 1e3
    result: dict[str, Any] = {"busiest_over_mean": float(counts.max() / counts.float().mean()), "expertway": ours}
    for name in peers:
        if name not in absent:
            try:
                result[name] = measure(PEERS[name](p), seconds)
            except ImportError as error:
                absent[name] = str(error)
            except Exception as error:
                result[name] = {"failed": f"{type(error).__name__}: {error}"}
                print(f"{name} failed: {result[name]['failed'][:400]}", file=sys.stderr)
    gemms = [result[name]["us"] for name in BARE_GEMMS if "us" in result.get(name, {})]
    result["over_best_gemms"] = ours["us"] / min(gemms) if gemms else None
    return result


def print_row(cells: list[Any]) -> None:
    print(f"{cells[0]:<18}" + "".join(f"{cell:>13}" for cell in cells[1:]), flush=True)


def print_result(result: dict[str, Any], peers: list[str]) -> None:
    ours, ratio = SimpleNamespace(**result["expertway"]), result["over_best_gemms"]
    times = [
        "missing" if name not in result else f"{result[name]['us']:.1f}" if "us" in result[name] else "failed"
        for name in ("expertway", *peers)
    ]
    rates = [f"{n:.0f}" for n in (ours.tflops, ours.weight_gb_per_s, ours.host_us, ours.scratch_bytes / 2**20)]
    label = "{shape} {tokens} {routing}".format_map(result)
    print_row([label, *times, f"{ratio:.2f}" if ratio else "-", *rates])


def shape_name(text: str) -> str:
    if text not in SHAPES:
        hidden, intermediate, experts, top_k = map(int, text.split(","))
        SHAPES[text] = hidden, intermediate, experts, top_k
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    shapes = "A (Qwen3-30B-A3B), B (32 experts of DeepSeek-V3), or H,I,E,k"
    parser.add_argument("--shapes", nargs="+", type=shape_name, default=list(SHAPES), help=shapes)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 1024, 8192])
    parser.add_argument("--routings", nargs="+", choices=["uniform", "skewed"], default=["uniform", "skewed"])
    parser.add_argument("--weights", choices=PEERS_BY_WEIGHTS, default="bf16")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, all that take such weights")
    parser.add_argument("--seconds", type=float, default=0.25, help="time spent on each figure")
    parser.add_argument("--json", type=Path, default=Path("layer.json"), help="where to write the results")
    args = parser.parse_args()
    if min(args.tokens) < 1 or not args.seconds > 0:
        parser.error("--tokens and --seconds must be above 0")
    able = PEERS_BY_WEIGHTS[args.weights]
    args.peers = able if args.peers is None else args.peers
    if not set(args.peers) <= set(able):
        parser.error(f"with --weights {args.weights}, --peers can only name {', '.join(able) or 'none'}")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; benches/cpu.py times the CPU")

    absent: dict[str, str] = {}
    results: list[dict[str, Any]] = []
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "weights": args.weights}
    report |= {"missing": absent, "results": results}
    print(f"{report['gpu']}, PyTorch {report['torch']}, {args.weights} weights; times in microseconds")
    print_row(["", "expertway", *args.peers, "/ best GEMMs", "TFLOP/s", "weights GB/s", "host time", "scratch MiB"])
    for shape in args.shapes:
        hidden, intermediate, experts, top_k = SHAPES[shape]
        gate_up, down = draw_weights(hidden, intermediate, experts)
        if args.weights != "bf16":
            gate_up, down = ew.quantize(gate_up, args.weights), ew.quantize(down, args.weights)
        for routing in args.routings:
            for tokens in args.tokens:
                result = compare(draw(tokens, top_k, routing, gate_up, down), args.peers, absent, args.seconds)
                results.append({"shape": shape, "dims": SHAPES[shape], "tokens": tokens, "routing": routing} | result)
                print_result(results[-1], args.peers)
                args.json.write_text(json.dumps(report, indent=1))
    for name, reason in absent.items():
        print(f"{name} is missing: {reason}")


if __name__ == "__main__":
    main()
