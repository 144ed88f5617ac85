"""LoRA's low-rank terms, and the fields that they become in the layer's record."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from .._arguments import require_tensor, require_type
from .._pickles import public
from ._shards import local_experts

FACTORS = ("gate_up_a", "gate_up_b", "down_a", "down_b")
# The kernels pad the ranks of all adapters together to a multiple of this.
RANK_STEP = 16
# The record's fields for a call without LoRA.
NO_LORA = (None, None, 1.0, None, None, 1.0, None, 0)


@public
@dataclass(frozen=True, eq=False)
class LoRA:
    """Low-rank terms for the weights of `experts`. A weight `w` acts as `w + scale * b @ a`, which is never formed.

    `gate_up` and `down` are each a pair `(a, b)`, or None. For a weight [E, outputs, inputs], `a` is [E, rank, inputs]
    and `b` is [E, outputs, rank]. `scale` is a number, or one for each of the two weights.

    With `adapter_ids`, [T], every factor has a further first dimension of adapters. A token takes the one that its id
    names, or none if that is negative.
    """

    _: KW_ONLY
    gate_up: tuple[Tensor, Tensor] | None = None
    down: tuple[Tensor, Tensor] | None = None
    scale: float | tuple[float, float] = 1.0
    adapter_ids: Tensor | None = None


def fields_of(lora: Any, ep: Any) -> tuple[Any, ...]:
    require_type("lora", lora, LoRA, "an ew.LoRA")
    scales = lora.scale if isinstance(lora.scale, (tuple, list)) else (lora.scale,) * 2
    if len(scales) != 2 or not all(isinstance(scale, (int, float)) for scale in scales):
        raise TypeError(f"`lora.scale` is {lora.scale!r}, but must be a number or a pair of numbers")
    if (ids := lora.adapter_ids) is not None:
        require_tensor("lora.adapter_ids", ids)
        if ep is not None:
            raise ValueError("`lora.adapter_ids` is given, but tokens do not take theirs across `ep`; leave one out")
    fields: list[Any] = []
    adapters: list[int] = []
    for name, pair, scale in (("lora.gate_up", lora.gate_up, scales[0]), ("lora.down", lora.down, scales[1])):
        a, b = (None, None) if pair is None else _factors(name, pair, ids is not None, ep)
        if a is not None and b is not None and ids is not None:
            adapters += a.shape[0], b.shape[0]
            # The adapters' ranks lie side by side. This copies nothing if they do so in memory.
            a, b = a.transpose(0, 1).flatten(1, 2), b.permute(1, 2, 0, 3).flatten(2)
        fields += a, b, float(scale)
    if adapters and not 0 < min(adapters) == max(adapters):
        raise ValueError(f"the factors of `lora` have {adapters} adapters, but must all have the same number, above 0")
    return *fields, ids, adapters[0] if adapters else 1


def _factors(name: str, pair: Any, has_adapters: bool, ep: Any) -> list[Tensor]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"`{name}` is of type {type(pair).__name__}, but must be a pair of tensors, or None")
    for index, (factor, sides) in enumerate(zip(pair, ("rank, inputs", "outputs, rank"), strict=True)):
        require_tensor(f"{name}[{index}]", factor)
        if factor.dim() != 3 + has_adapters:
            wanted = f"[adapters, experts, {sides}] with `adapter_ids`" if has_adapters else f"[experts, {sides}]"
            raise ValueError(f"`{name}[{index}]` has shape {list(factor.shape)}, but must be {wanted}")
    return [local_experts(name, factor, ep) for factor in pair]
