"""States in which version 0.1.0 held a checkpoint's weights differently from today's layer."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..quantization._fp8_blocks import BLOCK, STEP, finer_scales
from ..quantization._quantized import QuantizedWeight

_PARTNERS = {"gate_up": "down", "down": "gate_up", "shared_gate_up": "shared_down", "shared_down": "shared_gate_up"}


def decoded_weights(
    weights: Mapping[str, Tensor | QuantizedWeight | None], state: Mapping[str, Any], prefix: str, all_experts: int
) -> dict[str, Tensor]:
    """The quantised weights that `state` has decoded, each with the unquantised weight of the other projection.

    Beside such a weight, 0.1.0 decoded block FP8, and any format in a shared expert. `all_experts` is that of the
    layer's group, or 0.
    """
    found = {}
    for name, w in weights.items():
        given, partner = state.get(prefix + name), weights[_PARTNERS[name]]
        if isinstance(w, QuantizedWeight) and isinstance(partner, Tensor) and isinstance(given, Tensor):
            is_shared = name.startswith("shared_")
            counts = (1,) if is_shared else (w.shape[0], all_experts or w.shape[0])
            fits = given.shape[1:] == w.shape[1:] and len(given) in counts
            if fits and given.is_floating_point() and given.itemsize > 1 and (is_shared or not w._is_packed):
                found[name] = partner
    return found


def refine_scales(weights: Mapping[str, Tensor | QuantizedWeight | None], state: dict[str, Any], prefix: str) -> None:
    """Repeats the scales of blocks of 128 rows for a weight that has smaller blocks.

    With `quantize="fp8"`, 0.1.0 quantised a decoded weight again, and so in blocks of 128.
    """
    for name, w in weights.items():
        given = state.get(key := f"{prefix}{name}_scales")
        if isinstance(w, QuantizedWeight) and not w._is_packed and STEP <= w.block_rows < BLOCK:
            grid = tuple(-(-side // BLOCK) for side in w.shape[1:])
            if isinstance(given, Tensor) and not hasattr(given, "placements") and given.shape[1:] == grid:
                state[key] = finer_scales(given, w.shape[1], BLOCK, w.block_rows)
