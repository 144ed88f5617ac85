"""Checks, then times, the whole BF16 layer on a GPU beside its peers.

Each figure is the median of CUDA-graph replays with L2 flushed between them. `expertway` and `transformers` run the
whole layer. `torch` (`torch._grouped_mm`) and `deepgemm` run only the two grouped GEMMs, on rows already sorted.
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
from torch import Tensor

import expertway as ew

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
import reference

DEVICE = "cuda"
# Hidden size, intermediate size, experts, top-k.
SHAPES = {"A": (2048, 768, 128, 8), "B": (7168, 2048, 32, 8)}
CHECKED_ROWS = 48

# What to time, and a check of what it returns.
Contender = tuple[Callable[[], Any], Callable[[Any], None]]


@dataclass
class Problem:
    x: Tensor
    ids: Tensor
    topk_weights: Tensor
    gate_up: Tensor
    down: Tensor

    def counts(self) -> Tensor:
        return self.ids.flatten().bincount(minlength=len(self.down))

    def check_layer(self, y: Tensor, slack: float = 1.0) -> None:
        rows = sample(len(self.x))
        want = reference.experts(self.x[rows], self.ids[rows], self.topk_weights[rows], self.gate_up, self.down)
        assert y.isfinite().all(), "some results are not finite"
        reference.assert_matches(y[rows], want, slack)

    def two_gemms(self, row_experts: Tensor, gemm: Callable[[Tensor, Tensor], Tensor]) -> Contender:
        """`row_experts` names each sorted row's expert, or -1 for padding."""
        operands = [(normal(len(row_experts), w.shape[2]), w) for w in (self.gate_up, self.down)]

        def check(results: list[Tensor]) -> None:
            rows = (row_experts >= 0).nonzero().flatten()
            rows = rows[sample(len(rows))]
            counts = row_experts[rows].bincount(minlength=len(self.down))
            for got, (a, w) in zip(results, operands, strict=True):
                reference.assert_matches(got[rows], reference.grouped_linear(a[rows], w, counts))

        return lambda: [gemm(a, w) for a, w in operands], check


def normal(*shape: int, std: float = 1.0) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(std=std)


def sample(count: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, CHECKED_ROWS), device=DEVICE).round().long()


def draw(tokens: int, top_k: int, routing: str, gate_up: Tensor, down: Tensor) -> Problem:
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


def transformers_layer(p: Problem) -> Contender:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = Qwen3MoeConfig(num_experts=len(p.down), experts_implementation="grouped_mm")
    with torch.device("meta"):
        module = Qwen3MoeExperts(config)
    module.gate_up_proj, module.down_proj = (torch.nn.Parameter(w, requires_grad=False) for w in (p.gate_up, p.down))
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

    def gemm(a: Tensor, w: Tensor) -> Tensor:
        result = a.new_empty(len(a), w.shape[1])
        deep_gemm.m_grouped_bf16_gemm_nt_contiguous(a, w, result, row_experts)
        return result

    return p.two_gemms(row_experts, gemm)


PEERS = {"transformers": transformers_layer, "torch": torch_gemms, "deepgemm": deepgemm_gemms}
BARE_GEMMS = ("torch", "deepgemm")


def measure(contender: Contender, seconds: float) -> dict[str, float]:
    from triton.testing import do_bench

    run, check = contender
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    graph.replay()
    check(result)
    median, tail = do_bench(graph.replay, warmup=200 * seconds, rep=800 * seconds, quantiles=[0.5, 0.95])
    return {"us": 1e3 * median, "p95_us": 1e3 * tail}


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
    counts, per_expert = p.counts(), p.gate_up[0].numel() + p.down[0].numel()
    ours["tflops"] = 2 * p.ids.numel() * per_expert / ours["us"] / 1e6
    ours["weight_gb_per_s"] = int(counts.count_nonzero()) * per_expert * p.down.element_size() / ours["us"] / 1e3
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
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--seconds", type=float, default=0.25, help="time spent on each figure")
    parser.add_argument("--json", type=Path, default=Path("layer.json"), help="where to write the results")
    args = parser.parse_args()
    if min(args.tokens) < 1 or not args.seconds > 0:
        parser.error("--tokens and --seconds must be above 0")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; benches/cpu.py times the CPU")

    absent: dict[str, str] = {}
    results: list[dict[str, Any]] = []
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "missing": absent, "results": results}
    print(f"{report['gpu']}, PyTorch {report['torch']}; times in microseconds")
    print_row(["", "expertway", *args.peers, "/ best GEMMs", "TFLOP/s", "weights GB/s", "host time", "scratch MiB"])
    for shape in args.shapes:
        hidden, intermediate, experts, top_k = SHAPES[shape]
        torch.manual_seed(0)
        gate_up = normal(experts, 2 * intermediate, hidden, std=hidden**-0.5)
        down = normal(experts, hidden, intermediate, std=intermediate**-0.5)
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
