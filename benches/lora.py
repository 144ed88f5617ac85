"""Checks, then times, a LoRA step on a GPU beside a step through frozen experts.

Both find the gradients of the tokens and the routing weights. LoRA's also finds those of float32 factors on both
weights. Method and columns are those of training.py.
"""

import argparse
import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import expertway as ew
import timing
import workloads
from training import Step, Truth
from workloads import Problem, Weights, normal

SCALE = 2.0


def draw_factors(shape: workloads.Shape, rank: int) -> list[Tensor]:
    sides = [side for outputs, inputs in shape.matrices for side in ((rank, inputs), (outputs, rank))]
    return [normal(shape.experts, *side, std=0.5 / side[1] ** 0.5).float().requires_grad_() for side in sides]


def make_step(p: Problem, y_grad: Tensor, factors: Sequence[Tensor]) -> Step:
    x, topk_weights = (each.detach().requires_grad_() for each in (p.x, p.topk_weights))
    lora = ew.LoRA(gate_up=(factors[0], factors[1]), down=(factors[2], factors[3]), scale=SCALE) if factors else None
    forward = partial(ew.experts, x, p.ids, topk_weights, *p.weights.stored, lora=lora)
    return Step(forward, [x, topk_weights, *factors], y_grad)


@torch.no_grad()
def merged(p: Problem, factors: Sequence[Tensor]) -> Problem:
    terms = zip(p.weights.values, factors[::2], factors[1::2], strict=True)
    return Problem(p.x, p.ids, p.topk_weights, Weights(*(w.float().baddbmm(b, a, alpha=SCALE) for w, a, b in terms)))


def check(truth: Truth, factors: Sequence[Tensor], grads: Sequence[Tensor]) -> None:
    """The gradient of `b` follows from that of the merged weight. That of `a` would need all of its rows."""
    pairs = [(grads[0][truth.tokens], truth.want[0]), (grads[1][truth.tokens].view(1, -1), truth.want[1])]
    for a, b_grad, w_grad in zip(factors[::2], grads[3::2], truth.want[2:], strict=False):
        got = b_grad[truth.expert, workloads.sample(b_grad.shape[1])].bfloat16()
        pairs.append((got.view(1, -1), (SCALE * w_grad @ a[truth.expert].detach().double().T).view(1, -1)))
    assert all(grad.isfinite().all() for grad in grads), "some gradients are not finite"
    for got, want in pairs:
        workloads.reference.assert_matches(got.bfloat16(), want)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", type=workloads.shape_name, default=["A"], help=workloads.SHAPE_HELP)
    parser.add_argument("--formats", nargs="+", choices=["bf16", "int4", "mxfp4", "nvfp4"], default=["bf16", "int4"])
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=0.6, help="time spent on each figure")
    args = parser.parse_args()
    if min(args.tokens, args.rank) < 1 or not args.seconds > 0:
        parser.error("--tokens, --rank and --seconds must be above 0")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; forward and backward, rank {args.rank}")
    timing.print_row(["".ljust(24), "microseconds", "/ frozen", "saved MiB", "peak MiB"])
    for shape_name in args.shapes:
        shape = workloads.SHAPES[shape_name]
        plain, factors = workloads.draw_weights(shape), draw_factors(shape, args.rank)
        for format in args.formats:
            p = workloads.draw(shape, args.tokens, "uniform", Weights(*plain, format))
            cases = {"frozen": (Truth(p), []), "lora": (Truth(merged(p, factors)), factors)}
            steps = {name: make_step(p, truth.y_grad, own) for name, (truth, own) in cases.items()}
            runs = {name: timing.checked_graph((steps[name], partial(check, *cases[name]))) for name in cases}
            times = timing.time_in_turns(runs, args.seconds)
            for name, step in steps.items():
                us, memory = times[name]["us"], [f"{size / 2**20:.0f}" for size in step.memory().values()]
                label = f"{shape_name} {args.tokens} {format} {name}".ljust(24)
                timing.print_row([label, f"{us:.0f}", f"{us / times['frozen']['us']:.2f}", *memory])
    return 0


if __name__ == "__main__":
    sys.exit(main())
