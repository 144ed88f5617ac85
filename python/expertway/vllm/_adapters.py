"""A layer's LoRA adapters, held as the kernels read them, and each token's choice among them."""

import math
from typing import Any

import torch
from torch import Tensor

from .._engines._refusal import require
from .._ops._lora import RANK_STEP, LoRA

# The layer's limits on the sum of all adapters' ranks, and on the elements of one expert's factor.
_MAX_RANK, _MAX_ELEMENTS = 2**14, 2**30


def rank_of(config: Any) -> int:
    """The greatest rank of an adapter's experts. Only vLLM 0.36 can set it apart from that of other layers."""
    return getattr(config, "max_expert_lora_rank", None) or config.max_lora_rank


def _padded(rank: int, slots: int) -> int:
    """The layer copies factors that it would have to pad."""
    return rank + -rank % (RANK_STEP // math.gcd(RANK_STEP, slots))


def require_room(config: Any, moe: Any) -> None:
    """Whether gate and up have a term each is not known until vLLM wraps the layer, so this takes it that they do."""
    slots, rank, parts = config.max_loras, rank_of(config), 1 + moe.is_act_and_mul
    total = slots * _padded(parts * rank, slots)
    most = min(_MAX_RANK, _MAX_ELEMENTS // max(moe.hidden_dim, parts * moe.intermediate_size_per_partition))
    require(total <= most, f"{slots} LoRA adapters of rank {rank} need {total} ranks in all, but at most {most} fit")


class Factors:
    """The terms of one weight, of `shape` [E, outputs, inputs], for `slots` adapters.

    vLLM may give an adapter two `parts`, for gate and up. They become one term of twice the rank, in whose `b` each
    part has only its own outputs. `a_parts` and `b_parts` are views with the shapes of vLLM's stacked tensors.
    """

    def __init__(
        self, shape: torch.Size, slots: int, rank: int, parts: int = 1, interleaved: bool = False, **kind: Any
    ) -> None:
        (experts, outputs, inputs), width = shape, _padded(parts * rank, slots)
        self.a = torch.zeros(experts, slots, width, inputs, **kind).transpose(0, 1)
        self.b = torch.zeros(experts, outputs, slots, width, **kind).permute(2, 0, 1, 3)
        rows = [self.b[:, :, part::parts] for part in range(parts)] if interleaved else self.b.chunk(parts, 2)
        self.a_parts = tuple(self.a.narrow(2, part * rank, rank) for part in range(parts))
        self.b_parts = tuple(own.narrow(3, part * rank, rank) for part, own in enumerate(rows))

    def clear(self, slot: int) -> None:
        self.a[slot].zero_()
        self.b[slot].zero_()

    def isolate(self, slot: int) -> None:
        """Moves any NaN or infinity of a new adapter from `b` to `a`, where it spoils only that adapter's tokens.

        Every token is multiplied by all of `b`, with zeros at the ranks of other adapters. That includes unused slots,
        whose memory vLLM's sleep mode may have discarded.
        """
        self.a[slot].masked_fill_(~self.b[slot].isfinite().all(1)[..., None], torch.nan)
        self.b.nan_to_num_(0, 0, 0)


class Adapters:
    """`punica` is the object in which vLLM puts each token's slot before a step."""

    def __init__(self, gate_up: Factors, down: Factors, punica: Any, batch_invariant: bool) -> None:
        self._gate_up, self._down = (gate_up.a, gate_up.b), (down.a, down.b)
        # The copy in `token_mapping_meta` would not do: vLLM 0.26 leaves it stale in a step without adapters.
        self._slots: Tensor = punica._token_lora_indices
        if punica.indices_len[0] is None:
            # vLLM never writes the slots of the rows that pad a batch.
            self._slots.fill_(-1)
        # This flag is on the host. vLLM's own kernels branch on it too, so its CUDA graphs are chosen to match.
        meta = None if batch_invariant else getattr(punica, "token_mapping_meta", None)
        self._has_none: Tensor | None = None if meta is None else meta.no_lora_flag_cpu
        self._has_run = False

    def of_batch(self, tokens: int) -> LoRA | None:
        """None if no token has an adapter, except in the first call, by which vLLM measures the memory of a step."""
        if self._has_run and self._has_none is not None and self._has_none.item():
            return None
        self._has_run = True
        # vLLM has multiplied `b` by the scale.
        return LoRA(gate_up=self._gate_up, down=self._down, adapter_ids=self._slots[:tokens])
