"""Measures a model's perplexity and memory with its routed experts in each quantised format.

A name that ends in `-a8` has FP8 activations. On the CPU, those casts are simulated, for SwiGLU experts.
torchao's int4 quantiser is measured too. Its codes, scales and zeros run on the same kernels as ours.
"""

import argparse
import json
import math
import platform
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torchao.quantization.utils import get_groupwise_affine_qparams, groupwise_affine_quantize_tensor_from_qparams

import expertway as ew
from expertway.transformers import from_pretrained

WINDOW = 512
TOPICS = ("objects", "execmodel", "exceptions", "import", "calls", "comparisons", "specialnames", "compound")
FORMATS: dict[str, dict[str, Any]] = {
    "fp6_e2m3": {"quantize": "fp6_e2m3"},
    "fp6_e3m2": {"quantize": "fp6_e3m2"},
    "int4-32": {"quantize": "int4", "group_size": 32},
    "int4-128": {"quantize": "int4", "group_size": 128},
    "int4-128-integer": {"quantize": "int4", "group_size": 128, "zeros": "integer"},
    "int4-128-symmetric": {"quantize": "int4", "group_size": 128, "zeros": "symmetric"},
    "mxfp4": {"quantize": "mxfp4"},
    "nvfp4": {"quantize": "nvfp4"},
    "int8": {"quantize": "int8"},
    "mxfp8": {"quantize": "mxfp8"},
    "fp8-channel": {"quantize": "fp8", "block": "channel"},
    "fp8-32": {"quantize": "fp8", "block": (32, 32)},
    "fp8-channel-a8": {"quantize": "fp8", "block": "channel", "input_format": "fp8"},
    "int4-128-a8": {"quantize": "int4", "input_format": "fp8"},
    "mxfp4-a8": {"quantize": "mxfp4", "input_format": "fp8"},
    "nvfp4-a8": {"quantize": "nvfp4", "input_format": "fp8"},
}
BESIDE_TORCHAO = ("int4-32", "int4-128")


def experts_of(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "is_concatenated")}


def by_torchao(weight: Tensor, group_size: int) -> ew.QuantizedWeight:
    """torchao's helpers leave the codes unpacked only on the CPU."""
    parts = []
    for matrix in weight.cpu():
        scales, zeros = get_groupwise_affine_qparams(matrix, 4, group_size)
        codes = groupwise_affine_quantize_tensor_from_qparams(matrix, scales, zeros, 4, group_size).byte()
        parts.append((codes[:, ::2] | codes[:, 1::2] << 4, scales, zeros))
    codes, scales, zeros = map(torch.stack, zip(*parts, strict=True))
    return ew.QuantizedWeight.int4(codes, scales, zeros, group_size=group_size)


def requantize_with_torchao(model: nn.Module, original: nn.Module, group_size: int) -> None:
    for path, module in experts_of(original).items():
        for name in ("gate_up_proj", "down_proj"):
            weight = getattr(module, name)
            state = by_torchao(weight.mT.contiguous() if module.is_transposed else weight, group_size).state_dict()
            model.get_submodule(f"{path}.{name}").load_state_dict(state)


def rounded_nvfp4(w: ew.QuantizedWeight) -> Tensor:
    """Its values as FP8 tensor cores take them: each code times its scale has four significant bits."""
    global_scales = w.state_dict()["global_scales"].unsqueeze(-1)
    mantissas, exponents = (w.dequantize(torch.float32) / global_scales).bfloat16().float().frexp()
    return torch.ldexp((16 * mantissas).round() / 16, exponents) * global_scales


def experts_as_on_hopper(module: Any, x: Tensor, ids: Tensor, topk_weights: Tensor) -> Tensor:
    def gemm(rows: Tensor, w: ew.QuantizedWeight) -> Tensor:
        rows = ew.cast(rows, "e4m3", block=(1, 128), formula="deep_ep").dequantize(torch.float32)
        return ew.grouped_linear(rows, rounded_nvfp4(w) if w.format == "nvfp4" else w, counts)

    slots, counts = ids.flatten().argsort(stable=True), ids.flatten().bincount(minlength=module.num_experts)
    gate, up = gemm(x[slots // ids.shape[1]], module.gate_up_proj.weight).chunk(2, dim=1)
    rows = gemm((F.silu(gate) * up).to(x.dtype), module.down_proj.weight).to(x.dtype)
    return (rows[slots.argsort()].unflatten(0, ids.shape) * topk_weights.float()[..., None]).sum(dim=1).to(x.dtype)


def predict(model: Any, windows: Tensor) -> list[Tensor]:
    return [model(window[None].to(model.device), use_cache=False).logits[0, :-1].cpu() for window in windows]


def measure(name: str, model: Any, logits: list[Tensor], baseline: list[Tensor], windows: Tensor) -> dict[str, Any]:
    loss = divergence = 0.0
    for got, want, window in zip(logits, baseline, windows, strict=True):
        got, want = got.float().log_softmax(dim=1), want.float().log_softmax(dim=1)
        loss += F.nll_loss(got, window[1:]).item() / len(windows)
        divergence += F.kl_div(got, want, log_target=True, reduction="batchmean").item() / len(windows)
    held = [tensor for module in experts_of(model).values() for tensor in (*module.parameters(), *module.buffers())]
    experts, whole = sum(tensor.nbytes for tensor in held) / 1e6, model.get_memory_footprint() / 1e6
    print(f"{name:<20}{math.exp(loss):>12.3f}{divergence:>12.4f}{experts:>14.0f}{whole:>12.0f}", flush=True)
    return {"format": name, "perplexity": math.exp(loss), "kl": divergence, "experts_mb": experts, "model_mb": whole}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a folder or a hub id")
    parser.add_argument("--text", type=Path, help="a UTF-8 file; by default, Python's reference manual")
    parser.add_argument("--windows", type=int, default=4, help=f"how many runs of {WINDOW} tokens are scored")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="also writes the results to this file")
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()

    manual = " ".join(word for topic in TOPICS for word in topics[topic].split())
    text = args.text.read_text(encoding="utf-8") if args.text else manual
    tokens = transformers.AutoTokenizer.from_pretrained(args.model)(text, return_tensors="pt").input_ids[0]
    if not 1 <= args.windows <= len(tokens) // WINDOW:
        parser.error(f"--windows is {args.windows}, but the text fills {len(tokens) // WINDOW}")
    windows = tokens[: args.windows * WINDOW].view(-1, WINDOW)

    print(f"{'experts':<20}{'perplexity':>12}{'KL':>12}{'experts, MB':>14}{'model, MB':>12}")
    original = from_pretrained(args.model, dtype=torch.bfloat16).to(args.device)
    baseline = predict(original, windows)
    rows = [measure("bfloat16", original, baseline, baseline, windows)]
    for name in args.formats:
        model = from_pretrained(args.model, dtype=torch.bfloat16, **FORMATS[name]).to(args.device)
        for module in experts_of(model).values() if name.endswith("-a8") and args.device == "cpu" else ():
            module.forward = partial(experts_as_on_hopper, module)
        rows.append(measure(name, model, predict(model, windows), baseline, windows))
        if name in BESIDE_TORCHAO:
            requantize_with_torchao(model, original, FORMATS[name]["group_size"])
            rows.append(measure(f"{name}-torchao", model, predict(model, windows), baseline, windows))
    if args.json:
        source = args.text.name if args.text else f"the reference manual of Python {platform.python_version()}"
        report = {"model": args.model, "text": source, "tokens": windows.numel(), "device": args.device, "rows": rows}
        args.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
