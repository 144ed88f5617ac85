"""Trains a small Qwen3-MoE from scratch on the bytes of a text, with transformers' experts and then with Expertway's.

Every run starts from the same weights and sees the same batches. It fails if its mean loss over the last steps is
further from transformers' than 1% in BF16, or 3% in FP8.
"""

import argparse
import json
import math
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import expertway.transformers

LAST_STEPS = 20
BF16_LIMIT, FP8_LIMIT = 0.01, 0.03
# Low enough that runs which differ only in rounding stay together.
PEAK_RATE = 1e-3
BALANCING = 0.02


def make_model(implementation: str, args: argparse.Namespace) -> torch.nn.Module:
    """The experts hold four fifths of its parameters."""
    config = Qwen3MoeConfig(
        vocab_size=256,
        hidden_size=128,
        num_hidden_layers=args.layers,
        num_attention_heads=4,
        num_key_value_heads=4,
        head_dim=32,
        # With full attention, 200 steps learn little more than pairs of bytes, which hardly needs experts.
        use_sliding_window=True,
        sliding_window=4,
        num_experts=args.experts,
        num_experts_per_tok=args.experts // 2,
        moe_intermediate_size=128,
        norm_topk_prob=True,
        output_router_logits=True,
        router_aux_loss_coef=BALANCING,
        initializer_range=0.05,
        use_cache=False,
    )
    torch.manual_seed(args.seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, experts_implementation=implementation)
    torch.nn.init.normal_(model.get_input_embeddings().weight, std=0.1)
    # Rounding can swap a token's last expert for the next best. A decided router gives that one little weight.
    for layer in model.model.layers:
        torch.nn.init.normal_(layer.mlp.gate.weight, std=0.2)
    return model.to(args.device).train()


def make_batches(text: bytes, args: argparse.Namespace) -> Tensor:
    """[steps, batch, length] bytes, from random places in the text."""
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, args.length, 1)
    starts = torch.randint(len(windows), (args.steps, args.batch), generator=torch.Generator().manual_seed(args.seed))
    return windows[starts].long().to(args.device)


def train(model: torch.nn.Module, batches: Tensor) -> list[float]:
    """Returns each step's loss without the balancing term. The optimizer keeps an FP32 copy of the BF16 model."""
    weights = list(model.parameters())
    masters = [weight.detach().float() for weight in weights]
    optimizer = torch.optim.AdamW(masters, betas=(0.9, 0.95), fused=True)
    losses = []
    for step, tokens in enumerate(batches):
        output = model(tokens, labels=tokens)
        for master, grad in zip(masters, torch.autograd.grad(output.loss, weights), strict=True):
            master.grad = grad.float()
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        warm_up, decay = min(1, 10 * (step + 1) / len(batches)), (1 + math.cos(math.pi * step / len(batches))) / 2
        optimizer.param_groups[0]["lr"] = PEAK_RATE * warm_up * decay
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.detach().copy_(master)
        losses.append((output.loss - BALANCING * output.aux_loss).detach())
    return torch.stack(losses).tolist()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} must be above 0")
    return int(text)


def parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, bytes]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="a file; by default, the manual that ships with Python")
    parser.add_argument("--recipes", nargs="*", choices=["block", "current", "delayed"], default=["block"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    for name, default in {"steps": 200, "batch": 8, "length": 64, "layers": 2, "experts": 8}.items():
        parser.add_argument(f"--{name}", type=positive, default=default, help=f"default: {default}")
    parser.add_argument("--seed", type=int, default=0, help="of the first weights and the batches")
    parser.add_argument("--json", type=Path, help="where to write the results, with every step's loss")
    args = parser.parse_args(argv)
    if args.length < 2 or not 2 <= args.experts <= 64:
        parser.error("--length must be at least 2, and --experts, of which each token uses half, 2 to 64")
    try:
        text = args.text.read_bytes() if args.text else "\n".join(topics.values()).encode()
    except OSError as error:
        parser.error(f"cannot read {args.text}: {error.strerror}")
    if len(text) < args.length:
        parser.error(f"the text has {len(text)} bytes, but must have at least --length, {args.length}")
    return args, text


def main(argv: Sequence[str] | None = None) -> int:
    args, text = parse(argv)
    batches = make_batches(text, args)
    recipes = {"stock": None, "bf16": None} | {"fp8" if r == "block" else f"fp8-{r}": r for r in args.recipes}
    results: dict[str, dict] = {}
    print(f"{args.steps} steps on {args.device}; mean loss of the last {min(LAST_STEPS, args.steps)}")
    for name, recipe in recipes.items():
        model = make_model("grouped_mm" if name == "stock" else "expertway", args)
        if recipe:
            expertway.transformers.set_recipe(model, recipe)
        start = time.perf_counter()
        losses = train(model, batches)
        seconds, loss = time.perf_counter() - start, statistics.fmean(losses[-LAST_STEPS:])
        distance = loss / results.get("stock", {"loss": loss})["loss"] - 1
        limit = FP8_LIMIT if recipe else BF16_LIMIT
        follows = abs(distance) <= limit
        results[name] = {"loss": loss, "distance": distance, "follows": follows, "seconds": seconds, "losses": losses}
        verdict = "" if follows else f"  FAILED: the limit is {limit:.0%}"
        print(f"{name:<12}{loss:8.4f}{distance:+9.2%} from stock{seconds:7.1f} s{verdict}", flush=True)
        if args.json:
            args.json.write_text(json.dumps(results, indent=1))
    return 0 if all(result["follows"] for result in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
