"""Checks, then times, a transformers model of Qwen3-30B-A3B's shape on a GPU, with stock experts and with Expertway's.

All share one set of random BF16 weights, and take turns. With fewer layers than the real 48, the vocabulary shrinks in
proportion, so that the output layer keeps its share of the time. Stock is `grouped_mm`, and in decoding also
`batched_mm`, which `generate` switches to. A decoding step has a static cache, and is timed eagerly and as a graph.
"""

import argparse
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM, StaticCache

import expertway.transformers  # noqa: F401 - registers the implementation
import timing
import workloads

LAYERS, VOCABULARY = 48, 151936
ATTENTION = {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
# cuDNN's attention compiles for each shape, which would take most of the run.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
STOCK, STOCK_DECODING, OURS = "grouped_mm", "batched_mm", "expertway"
# Of the RMS of a token's logits, and of the loss.
LOGITS_TOLERANCE, LOSS_TOLERANCE = 2**-4, 2**-7
CHECKED_POSITIONS = 64

Model = Any
Result = dict[str, Any]


def make_models(shape: workloads.Shape, layers: int) -> dict[str, Model]:
    sizes = {"hidden_size": shape.hidden, "moe_intermediate_size": shape.intermediate, "num_experts": shape.experts}
    sizes |= {"num_experts_per_tok": shape.top_k, "num_hidden_layers": layers}
    sizes["vocab_size"] = VOCABULARY * layers // LAYERS // 128 * 128
    models = {}
    for name in (STOCK, STOCK_DECODING, OURS):
        config = Qwen3MoeConfig(**sizes, **ATTENTION, norm_topk_prob=True, experts_implementation=name)
        with torch.device("meta"):
            models[name] = Qwen3MoeForCausalLM(config)
    torch.manual_seed(0)
    state = {name: draw_parameter(name, empty.shape) for name, empty in models[STOCK].state_dict().items()}
    for model in models.values():
        model.load_state_dict(state, assign=True)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(workloads.DEVICE)
    return models


def draw_parameter(name: str, shape: torch.Size) -> Tensor:
    """Activations keep an RMS near 1, so that tokens stay distinct and spread over the experts."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16, device=workloads.DEVICE)
    return workloads.normal(*shape, std=1.0 if "embed_tokens" in name else shape[-1] ** -0.5)


def draw_tokens(model: Model, batch: int, length: int) -> Tensor:
    return torch.randint(model.config.vocab_size, (batch, length), device=workloads.DEVICE)


@contextmanager
def one_routing(models: Mapping[str, Model]) -> Iterator[None]:
    """All models take the routing of the first that runs, since a rounding can tip a router's choice."""
    first: dict[int, Any] = {}
    hooks = [
        layer.mlp.gate.register_forward_hook(lambda _gate, _inputs, own, index=index: first.setdefault(index, own))
        for model in models.values()
        for index, layer in enumerate(model.model.layers)
    ]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def check_logits(got: Tensor, want: Tensor) -> float:
    error = float(((got.float() - want.float()).norm(dim=-1) / want.float().norm(dim=-1)).max())
    assert error <= LOGITS_TOLERANCE, f"a token's logits are off by {error:.3f} of their RMS"
    return error


def check_agreement(models: Mapping[str, Model], runs: Mapping[str, timing.Run]) -> Result:
    with one_routing(models):
        logits = {name: run() for name, run in runs.items()}
    return {"logits_error": max(check_logits(own, logits[STOCK]) for own in logits.values())}


def compare(runs: Mapping[str, timing.Run], tokens: int, seconds: float) -> Result:
    times = timing.time_in_turns(runs, seconds)
    speed_up = min(figures["us"] for name, figures in times.items() if name != OURS) / times[OURS]["us"]
    rated = {name: figures | {"tokens_per_s": 1e6 * tokens / figures["us"]} for name, figures in times.items()}
    return {"tokens": tokens, "speed_up": speed_up} | rated


@torch.no_grad()
def prefill(models: Mapping[str, Model], tokens: Tensor, seconds: float) -> Result:
    def runs(positions: int) -> dict[str, timing.Run]:
        def logits(model: Model) -> Tensor:
            return model(tokens, logits_to_keep=positions).logits

        return {name: partial(logits, models[name]) for name in (STOCK, OURS)}

    return check_agreement(models, runs(CHECKED_POSITIONS)) | compare(runs(1), tokens.numel(), seconds)


def training(models: Mapping[str, Model], tokens: Tensor, seconds: float) -> Result:
    def step(model: Model) -> tuple[Tensor, tuple[Tensor, ...]]:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        return loss.detach(), torch.autograd.grad(loss, list(model.parameters()))

    def checked_loss(run: timing.Run) -> float:
        loss, gradients = run()
        assert all(gradient.isfinite().all() for gradient in gradients), "some gradients are not finite"
        return float(loss)

    runs = {name: partial(step, models[name]) for name in (STOCK, OURS)}
    try:
        losses = {name: checked_loss(run) for name, run in runs.items()}
    except torch.OutOfMemoryError as error:
        return timing.failure(error)
    assert abs(losses[OURS] / losses[STOCK] - 1) <= LOSS_TOLERANCE, f"the losses differ: {losses}"
    return {"losses": losses} | compare(runs, tokens.numel(), seconds)


def decoding_steps(models: Mapping[str, Model], batch: int, context: int) -> dict[str, timing.Run]:
    """Each call decodes the same token, after `context` others."""
    stock = models[STOCK]
    prompt, token = draw_tokens(stock, batch, context), draw_tokens(stock, batch, 1)
    cache = StaticCache(config=stock.config, max_cache_len=context + 1)

    @torch.no_grad()
    def step(model: Model) -> Tensor:
        for layer in cache.layers:
            layer.cumulative_length.fill_(context)
        return model(token, past_key_values=cache).logits

    with torch.no_grad():
        stock(prompt, past_key_values=cache, logits_to_keep=1)
    return {name: partial(step, model) for name, model in models.items()}


def graph_of(step: timing.Run) -> timing.Graph:
    # A wait of the host raises here, where it is harmless. Inside a capture it would break the stream.
    torch.cuda.set_sync_debug_mode("error")
    try:
        want = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = timing.Graph(step)
    check_logits(graph(), want)
    return graph


def measure(models: Mapping[str, Model], args: argparse.Namespace) -> Iterator[tuple[str, Result]]:
    tokens = draw_tokens(models[STOCK], *args.sequences)
    yield "prefill", prefill(models, tokens, args.seconds)
    yield "training", training(models, tokens, args.seconds)
    steps = {batch: decoding_steps(models, batch, args.context) for batch in args.batches}
    for batch, runs in steps.items():
        yield f"decode {batch}, eager", check_agreement(models, runs) | compare(runs, batch, args.seconds)
    for batch, runs in steps.items():
        try:
            result = compare({name: graph_of(run) for name, run in runs.items()}, batch, args.seconds)
        except RuntimeError as error:
            result = timing.failure(error)
        yield f"decode {batch}, graph", result


def print_result(phase: str, result: Result) -> None:
    if "failed" in result:
        print(f"{phase} failed: {result['failed'][:400]}", flush=True)
        return
    rates = [f"{result[name]['tokens_per_s']:.0f}" if name in result else "-" for name in (STOCK, STOCK_DECODING, OURS)]
    timing.print_row([phase, *rates, f"{result['speed_up']:.2f}", f"{result[OURS]['us']:.0f}"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="1.2 GB each, and as much again in training")
    parser.add_argument("--shape", type=workloads.shape_name, default="A", help=workloads.SHAPE_HELP)
    parser.add_argument("--sequences", nargs=2, type=int, default=[4, 2048], help="their count and length, in prefill")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16], help="in decoding")
    parser.add_argument("--context", type=int, default=256, help="tokens before the one that is decoded")
    parser.add_argument("--seconds", type=float, default=0.15, help="time spent on each figure")
    parser.add_argument("--json", type=Path, default=Path("model.json"), help="where to write the results")
    args = parser.parse_args()
    if min(args.layers, *args.sequences, *args.batches, args.context) < 1 or not args.seconds > 0:
        parser.error("counts and --seconds must be above 0")
    if args.sequences[1] < 2:
        parser.error("--sequences must be at least 2 tokens long, to have a loss")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    shape, results = workloads.SHAPES[args.shape], []
    models = make_models(shape, args.layers)
    report = timing.describe_gpu() | {"transformers": transformers.__version__, "backend": workloads.backend()}
    report |= {"dims": shape, "vocabulary": models[STOCK].config.vocab_size}
    report |= {name: vars(args)[name] for name in ("layers", "sequences", "context")}
    print(f"{report['gpu']}, {args.layers} layers; tokens a second")
    timing.print_row(["", STOCK, STOCK_DECODING, OURS, "speed-up", "our step, us"])
    with sdpa_kernel(ATTENTION_KERNELS):
        for phase, result in measure(models, args):
            results.append({"phase": phase} | result)
            print_result(phase, result)
            args.json.write_text(json.dumps(report | {"results": results}, indent=1))


if __name__ == "__main__":
    main()
