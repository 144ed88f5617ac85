"""Checks, then times, the layer's forward and backward passes on a GPU beside its peers.

`bf16`, `block`, `current` and `delayed` are Expertway without a recipe and with each. `block-reused` has the weights'
casts from an earlier microbatch. They and `transformers` find the gradients of the tokens, the routing weights and
both weights. `torch` runs only the six grouped GEMMs, on sorted rows.
They take turns. Times are medians with L2 flushed between runs, of CUDA-graph replays where the table says so.
`saved` is what the forward pass holds besides its inputs and its result. `peak` is the most that a step takes besides
its inputs.
"""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import expertway as ew
import timing
import workloads
from peers.transformers import transformers_experts
from timing import Contender
from workloads import Problem, Weights, check_gemm, normal, reference, sample

RECIPES = ("block", "block-reused", "current", "delayed")
OURS = ("bf16", *RECIPES)
CONTENDERS = (*OURS, "transformers", "torch")
GRADIENTS = ("x", "topk_weights", "gate_up", "down")
# Of a row's RMS, against float64 with no casts. The recipes with one scale a tensor cast gradients to E5M2.
FP8_ERRORS = {"block": 0.15, "block-reused": 0.15, "current": 0.25, "delayed": 0.25}
# Delayed scaling needs some steps before it trusts its predictions.
WARM_UP_STEPS = 4


class Truth:
    """Float64 gradients for sampled tokens, and for sampled rows of the busiest expert's weights."""

    def __init__(self, p: Problem) -> None:
        self.p, self.y_grad = p, normal(*p.x.shape)
        self.tokens, self.expert = sample(len(p.x)), int(p.counts().argmax())
        x_grad = torch.zeros_like(p.x[self.tokens], dtype=torch.float64)
        slot_grads = torch.zeros_like(p.ids[self.tokens], dtype=torch.float64)
        for e in p.ids[self.tokens].unique().tolist():
            row, slot = (p.ids[self.tokens] == e).nonzero().unbind(1)
            own, slot_grads[row, slot] = self._through(e, self.tokens[row], slot, slice(0, 2))
            x_grad[row] += own
        token, slot = (p.ids == self.expert).nonzero().unbind(1)
        weight_grads = self._through(self.expert, token, slot, slice(2, 4))
        self.want = x_grad, slot_grads.view(1, -1), *(grad[sample(len(grad))] for grad in weight_grads)

    def _through(self, expert: int, token: Tensor, slot: Tensor, wanted: slice) -> tuple[Tensor, ...]:
        p = self.p
        x, share = p.x[token].double(), p.topk_weights[token, slot].double()
        gate_up, down = (w[expert].double() for w in p.weights.values)
        leaves = [leaf.requires_grad_() for leaf in (x, share, gate_up, down)[wanted]]
        y = reference.activate(x @ gate_up.T, "swiglu") @ down.T * share[:, None]
        return torch.autograd.grad(y, leaves, self.y_grad[token].double())

    def check(self, name: str, grads: Sequence[Tensor]) -> None:
        parts = [grads[0][self.tokens], grads[1][self.tokens].view(1, -1)]
        parts += [grad[self.expert, sample(grad.shape[1])] for grad in grads[2:]]
        for label, whole, got, want in zip(GRADIENTS, grads, parts, self.want, strict=True):
            try:
                assert whole.isfinite().all(), "some values are not finite"
                if name in RECIPES:
                    error = float(((got - want).norm(dim=1) / want.norm(dim=1)).max())
                    assert error <= FP8_ERRORS[name], f"a row is off by {error:.3f} of its RMS"
                else:
                    # transformers rounds to BF16 after every step, which can take it past our bound.
                    reference.assert_matches(got, want, slack=1.0 if name == "bf16" else 2.0)
            except AssertionError as failure:
                raise AssertionError(f"{name}'s gradient of {label}: {failure}") from None


@dataclass
class Step:
    forward: Callable[[], Tensor]
    leaves: Sequence[Tensor]
    y_grad: Tensor

    def __call__(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.forward(), self.leaves, self.y_grad)

    def memory(self) -> dict[str, int]:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        y = self.forward()
        saved = torch.cuda.memory_allocated() - before - y.nbytes
        torch.autograd.grad(y, self.leaves, self.y_grad)
        return {"saved_bytes": saved, "peak_bytes": torch.cuda.max_memory_allocated() - before}


def make_step(name: str, p: Problem, y_grad: Tensor) -> Step:
    x, topk_weights, gate_up, down = (t.detach().requires_grad_() for t in (p.x, p.topk_weights, *p.weights.values))
    if name == "transformers":
        module = transformers_experts(p.weights.values, trains=True)
        leaves = x, topk_weights, module.gate_up_proj, module.down_proj
        return Step(lambda: module(x, p.ids, topk_weights), leaves, y_grad)
    recipe = ew.Recipe(name.removesuffix("-reused")) if name in RECIPES else None
    reuses = recipe is not None and name.endswith("-reused")
    casts = (ew.cast_weight(gate_up, recipe), ew.cast_weight(down, recipe)) if reuses else None
    leaves = x, topk_weights, gate_up, down
    return Step(lambda: ew.experts(x, p.ids, topk_weights, gate_up, down, recipe=recipe, casts=casts), leaves, y_grad)


def six_gemms(p: Problem) -> Contender:
    row_experts, ends = p.row_experts(), p.counts().cumsum(0, dtype=torch.int32)
    rows = len(row_experts)
    operands = [(normal(rows, w.shape[2]), w, normal(rows, w.shape[1])) for w in p.weights.values]

    def run() -> list[list[Tensor]]:
        return [[torch._grouped_mm(*pair, offs=ends) for pair in ((a, w.mT), (g, w), (g.T, a))] for a, w, g in operands]

    def check(results: list[list[Tensor]]) -> None:
        expert = int(p.counts().argmax())
        own = row_experts == expert
        for (y, a_grad, w_grad), (a, w, g) in zip(results, operands, strict=True):
            check_gemm(y, a, w, row_experts)
            check_gemm(a_grad, g, w.mT, row_experts)
            reference.assert_matches(w_grad[expert], g[own].double().T @ a[own].double())

    return run, check


def checked_run(contender: Contender, capture: bool) -> timing.Run:
    run, check = contender
    for _ in range(WARM_UP_STEPS):
        run()
    if capture:
        try:
            return timing.checked_graph(contender)
        except RuntimeError as error:
            print(f"timing without a graph, after: {str(error)[:400]}", file=sys.stderr)
    check(run())
    return run


def time_by_kernel(step: Step, steps: int = 3) -> list[dict[str, Any]]:
    """A kernel that starts while the one before it ends is counted from its start, so the sum can exceed the whole."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(steps):
            step()
        torch.cuda.synchronize()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    kernels = [{"name": e.key, "calls": e.count / steps, "us": e.self_device_time_total / steps} for e in events]
    return [kernel for kernel in kernels if kernel["us"]]


def compare(truth: Truth, names: Sequence[str], seconds: float) -> tuple[dict[str, dict[str, Any]], dict[str, Step]]:
    """Each contender's results, and the steps of ours that passed their check."""
    results: dict[str, dict[str, Any]] = {}
    runs: dict[str, timing.Run] = {}
    steps: dict[str, Step] = {}
    for name in names:
        try:
            if name == "torch":
                runs[name], results[name] = checked_run(six_gemms(truth.p), capture=True), {}
                continue
            step = make_step(name, truth.p, truth.y_grad)
            runs[name], results[name] = checked_run((step, partial(truth.check, name)), name in OURS), step.memory()
            steps |= {name: step} if name in OURS else {}
        except Exception as error:
            results[name] = timing.failure(error)
    times = timing.time_in_turns(runs, seconds)
    operations = 6 * truth.p.ids.numel() * sum(w[0].numel() for w in truth.p.weights.values)
    for name, figures in times.items():
        results[name] |= figures | {"graph": isinstance(runs[name], timing.Graph)}
        results[name]["tflops"] = operations / figures["us"] / 1e6
        if "torch" in times:
            results[name]["over_six_gemms"] = figures["us"] / times["torch"]["us"]
    return results, steps


def print_result(label: str, result: dict[str, Any]) -> None:
    if "failed" in result:
        print(f"{label} failed: {result['failed'][:600]}", flush=True)
        return
    ratio = f"{result['over_six_gemms']:.2f}" if "over_six_gemms" in result else "-"
    memory = [f"{result[key] / 2**20:.0f}" if key in result else "-" for key in ("saved_bytes", "peak_bytes")]
    times = f"{result['us']:.0f}", "yes" if result["graph"] else "no", ratio, f"{result['tflops']:.0f}"
    timing.print_row([label.ljust(20), *times, *memory])
    for kernel in result.get("kernels", ()):
        print(f"{kernel['us']:33.0f}  {kernel['calls']:.0f} x {kernel['name'][:100]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=workloads.shape_name, default=["A", "B"], help=workloads.SHAPE_HELP)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--routing", choices=workloads.ROUTINGS, default="uniform")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--profile", action="store_true", help="also print Expertway's time by kernel")
    parser.add_argument("--seconds", type=float, default=0.4, help="time spent on each figure")
    parser.add_argument("--json", type=Path, default=Path("training.json"), help="where to write the results")
    args = parser.parse_args()
    if args.tokens < 1 or not args.seconds > 0:
        parser.error("--tokens and --seconds must be above 0")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    points: list[dict[str, Any]] = []
    report = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "results": points}
    print(f"{report['gpu']}, PyTorch {report['torch']}; forward and backward")
    timing.print_row(["".ljust(20), "microseconds", "graph", "/ six GEMMs", "TFLOP/s", "saved MiB", "peak MiB"])
    for shape_name in args.shapes:
        shape = workloads.SHAPES[shape_name]
        truth = Truth(workloads.draw(shape, args.tokens, args.routing, Weights(*workloads.draw_weights(shape))))
        results, steps = compare(truth, args.contenders, args.seconds)
        for name, step in steps.items() if args.profile else ():
            results[name]["kernels"] = time_by_kernel(step)
        for name, result in results.items():
            print_result(f"{shape_name} {args.tokens} {name}", result)
        points.append({"shape": shape_name, "dims": shape, "tokens": args.tokens, "routing": args.routing} | results)
        args.json.write_text(json.dumps(report, indent=1))
    return int(any("failed" in point.get(name, {}) for point in points for name in OURS))


if __name__ == "__main__":
    sys.exit(main())
