"""Qwen3-30B-A3B's configuration, and seeded random weights under the names that its published checkpoints have.

The weights spread tokens evenly over the experts. The experts make about 0.4 of the logits' RMS, which is enough for a
wrong layer to show, and little enough that 48 layers do not blow up a rounding error.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

BLOCK = 128
CONFIG: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}
_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": BLOCK, "symmetric": True}
QUANTIZATION: dict[str, Any] = {
    "bf16": None,
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    },
}
BYTES_A_WEIGHT = {"bf16": 2.0, "fp8": 1.0, "int4": 0.52}
# What each makes of an input whose RMS is 1. The last two are for all layers together.
ROUTER_GAIN, ATTENTION_GAIN, DOWN_GAIN = 3.0, 0.3, 1.4

Tensors = Iterator[tuple[str, Tensor]]


def config(format: str, layers: int) -> dict[str, Any]:
    settings = QUANTIZATION[format]
    if format == "fp8":
        settings = settings | {"modules_to_not_convert": [f"model.layers.{n}.mlp.gate" for n in range(layers)]}
    return CONFIG | {"num_hidden_layers": layers} | ({"quantization_config": settings} if settings else {})


def gigabytes(format: str, layers: int) -> float:
    return 1.25 + layers * 0.623 * BYTES_A_WEIGHT[format]


class Writer:
    def __init__(self, format: str, device: torch.device) -> None:
        self.format, self.device = format, device
        self.generator = torch.Generator(device).manual_seed(0)

    def normal(self, *shape: int, std: float) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=self.device).normal_(std=std, generator=self.generator)

    def linears(self, names: list[str], outputs: int, inputs: int, gain: float = 1.0) -> Tensors:
        shape, std = (len(names), outputs, inputs), gain / inputs**0.5
        if self.format == "bf16":
            parts = {"weight": self.normal(*shape, std=std)}
        elif self.format == "fp8":
            scales = self.normal(len(names), outputs // BLOCK, inputs // BLOCK, std=0.2).float().exp() * std / 100
            codes = self.normal(*shape, std=100).clamp_(-448, 448).to(torch.float8_e4m3fn)
            parts = {"weight": codes, "weight_scale_inv": scales}
        else:
            scales = self.normal(len(names), outputs, inputs // BLOCK, std=0.2).exp() * std / 2.5
            codes = self.normal(*shape, std=2.5).round_().clamp_(-7, 7).add_(8).to(torch.uint8)
            words = (codes[..., ::2] | codes[..., 1::2] << 4).view(torch.int32)
            sizes = torch.tensor([[outputs, inputs]] * len(names), device=self.device)
            parts = {"weight_packed": words, "weight_scale": scales, "weight_shape": sizes}
        for end, part in parts.items():
            yield from zip((f"{name}.{end}" for name in names), part, strict=True)

    def tensors(self, config: Any) -> Tensors:
        hidden, inner, head = config.hidden_size, config.moe_intermediate_size, config.head_dim
        queries, keys = head * config.num_attention_heads, head * config.num_key_value_heads
        ones, share = torch.ones(hidden, dtype=torch.bfloat16, device=self.device), config.num_hidden_layers**-0.5
        yield "model.embed_tokens.weight", self.normal(config.vocab_size, hidden, std=1.0)
        yield "lm_head.weight", self.normal(config.vocab_size, hidden, std=hidden**-0.5)
        yield "model.norm.weight", ones
        for layer in (f"model.layers.{number}" for number in range(config.num_hidden_layers)):
            yield from ((f"{layer}.{name}_layernorm.weight", ones) for name in ("input", "post_attention"))
            yield from ((f"{layer}.self_attn.{name}_norm.weight", ones[:head]) for name in "qk")
            yield from self.linears([f"{layer}.self_attn.q_proj"], queries, hidden)
            yield from self.linears([f"{layer}.self_attn.{name}_proj" for name in "kv"], keys, hidden)
            yield from self.linears([f"{layer}.self_attn.o_proj"], hidden, queries, share * ATTENTION_GAIN)
            yield f"{layer}.mlp.gate.weight", self.normal(config.num_experts, hidden, std=ROUTER_GAIN / hidden**0.5)
            experts = [f"{layer}.mlp.experts.{number}" for number in range(config.num_experts)]
            for name in ("gate", "up"):
                yield from self.linears([f"{expert}.{name}_proj" for expert in experts], inner, hidden)
            yield from self.linears([f"{expert}.down_proj" for expert in experts], hidden, inner, share * DOWN_GAIN)
