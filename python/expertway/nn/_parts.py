"""What a layer is made of, whether it is new or loaded."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._runtime._activation import Activation
from ..quantization._quantized import QuantizedWeight

WEIGHTS = ("router", "router_bias", "gate_up", "gate_up_bias", "down", "down_bias", "shared_gate_up", "shared_down")
PROJECTIONS = ("shared_gate", "to_latent", "from_latent")
NORMS = tuple(
    f"{of}_norm" for of in ("router", "routed_input", "routed_output", "shared_input", "shared_output", "output")
)
# The parameters that only some families have.
FURTHER = (*PROJECTIONS, *NORMS, "expert_factors", "output_bias")
MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
FLOAT32 = ("correction_bias", *(f"{name}_scales" for name in MATRICES))
ROUTED = ("gate_up", "gate_up_bias", "gate_up_scales", "down", "down_bias", "down_scales")


@dataclass(frozen=True, kw_only=True)
class Parts:
    """Of the routed experts, the weights hold only this rank's."""

    tensors: dict[str, Tensor]
    # The options of `route`, but for the tensors.
    routing: dict[str, Any]
    activation: Activation
    shared_activation: Activation
    float32_logits: bool
    low_bit: dict[str, QuantizedWeight] = field(default_factory=dict)
    # For each of `tensors` that is plain FP8.
    block_rows: dict[str, int] = field(default_factory=dict)
    steps: dict[str, float] = field(default_factory=dict)
    # The layer's type, if its router stays float32. Otherwise the router's type is the layer's.
    dtype: torch.dtype | None = None
    input_format: str | None = None
