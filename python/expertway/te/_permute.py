"""`moe_permute`, `moe_unpermute`, and the two layouts of their `row_id_map`."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_option, require_tensor
from .._runtime._tensors import FLOATS, INDICES, MAX_TOP_K
from . import _rows

_HALVES = (torch.bfloat16, torch.float16)
_MASKS = (torch.bool, torch.uint8, torch.int8, *INDICES)


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """Copies each token of `inp`, [T, H], once for each of its experts. Returns the rows, by expert, and their map.

    `routing_map` is a "mask", [T, E], or an "index" of experts, [T, k]. The result has `num_out_tokens` rows: any more
    are dropped, and any fewer are followed by zeros. `max_token_num` has no effect.
    """
    if not _is_index(map_type):
        rows, _, row_id_map = _permute_by_mask(inp, None, routing_map, num_out_tokens)
        return rows, row_id_map
    _check_rows(inp)
    _check("routing_map", routing_map, inp, INDICES, inp.shape[0], "top_k")
    if not 1 <= routing_map.shape[1] <= MAX_TOP_K:
        raise ValueError(f"`routing_map` has {routing_map.shape[1]} slots a token, but must have 1 to {MAX_TOP_K}")
    count = _integer("num_out_tokens", num_out_tokens)
    count = count if count > 0 else routing_map.numel()
    row_of_slot = _rows.sort(routing_map)
    row_of_slot = torch.where(row_of_slot < count, row_of_slot, -1)
    return _rows.Permute.apply(inp, row_of_slot, _rows.slot_of_row(row_of_slot, count)), row_of_slot.T.flatten()


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask. Returns the rows, each row's entry of `probs`, [T, E], and the map."""
    require_tensor("probs", probs)
    return _permute_by_mask(inp, probs, routing_map, num_out_tokens)


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """`moe_permute_with_probs`, with zeros that fill each expert's rows to a multiple of `align_size`.

    Also returns the `pad_offsets` that `moe_unpermute` needs (None if nothing was added), and the padded counts.
    It waits for the GPU, since the result's size depends on the counts.
    """
    require_tensor("probs", probs)
    require_tensor("tokens_per_expert", tokens_per_expert)
    _check_mask(inp, probs, routing_map)
    if (step := _integer("align_size", align_size)) < 1:
        raise ValueError(f"`align_size` is {step}, but must be above 0")
    counts = routing_map.count_nonzero(dim=0)
    if (given := tokens_per_expert.tolist()) != (found := counts.tolist()):
        raise ValueError(f"`tokens_per_expert` is {given}, but must be the counts of `routing_map`, {found}")
    total = sum(count + -count % step for count in found)
    padding = -counts % step
    pad_offsets = None if total == sum(found) else padding.cumsum(0) - padding
    return *_permute_by_mask(inp, probs, routing_map, total, pad_offsets), pad_offsets, counts + padding


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sums each token's rows of `inp` in FP32, weighted by `merging_probs` (or `probs`, its older name) if given.

    The probabilities have the shape of the `routing_map`. An "index" map does not say how many tokens it holds: with
    neither them nor `restore_shape`, each of its slots is taken for a token.
    """
    if probs is not None and merging_probs is not None:
        raise ValueError("`merging_probs` and `probs` are both given, but are one argument; pass only one")
    weights = merging_probs if probs is None else probs
    _check_rows(inp)
    if restore_shape is not None and len(restore_shape) != 2:
        raise ValueError(f"`restore_shape` is {list(restore_shape)}, but must be [tokens, {inp.shape[1]}]")
    if _is_index(map_type):
        if pad_offsets is not None:
            raise ValueError("`pad_offsets` is given, but must be None when `map_type` is 'index'")
        row_of_slot = _read_index_map(inp, row_id_map, weights, restore_shape)
    else:
        _check("row_id_map", row_id_map, inp, INDICES, "tokens", "2 * experts + 1")
        tokens, width = row_id_map.shape
        if width < 3 or width % 2 == 0:
            raise ValueError(f"`row_id_map` has shape {[tokens, width]}, but must be [tokens, 2 * experts + 1]")
        if pad_offsets is not None:
            _check("pad_offsets", pad_offsets, inp, INDICES, width // 2)
        row_of_slot, experts = _read_mask_map(row_id_map, pad_offsets)
        if weights is not None:
            _check("merging_probs", weights, inp, (*FLOATS, torch.float64), tokens, width // 2)
            weights = weights.gather(1, experts)
    shape = [row_of_slot.shape[0], inp.shape[1]]
    if restore_shape is not None and list(restore_shape) != shape:
        raise ValueError(f"`restore_shape` is {list(restore_shape)}, but `row_id_map` and `inp` make {shape}")
    return _rows.Unpermute.apply(inp, row_of_slot.int(), None if weights is None else weights.float())


def _permute_by_mask(
    inp: Tensor, probs: Tensor | None, routing_map: Tensor, num_out_tokens: int, pad_offsets: Tensor | None = None
) -> tuple[Tensor, Any, Tensor]:
    _check_mask(inp, probs, routing_map)
    count = _integer("num_out_tokens", num_out_tokens)
    count = count if count > 0 else int(routing_map.count_nonzero())
    row_id_map = _mask_map(routing_map != 0, count)
    row_of_slot, experts = _read_mask_map(row_id_map, pad_offsets)
    slots = _rows.slot_of_row(row_of_slot, count)
    row_probs = None if probs is None else _rows.pick(probs.gather(1, experts).flatten(), slots)
    return _rows.Permute.apply(inp, row_of_slot, slots), row_probs, row_id_map


def _mask_map(mask: Tensor, count: int) -> Tensor:
    """For each token: its n rows, then their experts, both filled to E columns with -1, and last n."""
    rows = mask.T.flatten().cumsum(0, dtype=torch.int32).view(mask.T.shape).T - 1
    kept = mask & (rows < count)
    used, experts = kept.to(torch.uint8).sort(dim=1, descending=True, stable=True)
    halves = [torch.where(used.bool(), half, -1) for half in (rows.gather(1, experts), experts.int())]
    return torch.cat([*halves, kept.sum(dim=1, keepdim=True, dtype=torch.int32)], dim=1)


def _read_mask_map(row_id_map: Tensor, pad_offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each slot's row and expert. The map counts rows as if there were no padding, and may hold anything past n."""
    width = row_id_map.shape[1] // 2
    rows, experts, used = row_id_map.split([width, width, 1], dim=1)
    experts = experts.clamp(0, width - 1).long()
    if pad_offsets is not None:
        rows = rows + pad_offsets.int()[experts]
    return torch.where(torch.arange(width, device=rows.device) < used, rows, -1), experts


def _read_index_map(inp: Tensor, row_id_map: Tensor, weights: Tensor | None, shape: Sequence[int] | None) -> Tensor:
    _check("row_id_map", row_id_map, inp, INDICES, "top_k * tokens")
    slots = row_id_map.shape[0]
    if weights is not None:
        _check("merging_probs", weights, inp, (*FLOATS, torch.float64), "tokens", "top_k")
        name, (tokens, top_k) = "merging_probs", weights.shape
    else:
        name, tokens = "restore_shape", slots if shape is None else shape[0]
        top_k = slots // tokens if tokens else 1
    if tokens * top_k != slots or not 1 <= top_k <= MAX_TOP_K:
        wanted = f"the {slots} slots of `row_id_map`, with 1 to {MAX_TOP_K} a token"
        raise ValueError(f"`{name}` makes {tokens} tokens of {top_k} slots, but must match {wanted}")
    return row_id_map.reshape(top_k, tokens).T


def _is_index(map_type: str) -> bool:
    if map_type not in ("mask", "index"):
        raise ValueError(f"`map_type` is {map_type!r}, but must be 'mask' or 'index'")
    return map_type == "index"


def _integer(name: str, value: Any) -> int:
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    return int(require_option(name, number, (int, numbers.Integral), "an integer"))


def _check(name: str, value: Tensor, inp: Tensor, dtypes: Sequence[torch.dtype], *shape: int | str) -> None:
    """A name in `shape` stands for any size."""
    require_tensor(name, value)
    if value.dtype not in dtypes:
        raise TypeError(f"`{name}` is {value.dtype}, but on {inp.device} must be one of {', '.join(map(str, dtypes))}")
    if value.device != inp.device:
        raise ValueError(f"`{name}` is on {value.device}, but `inp` is on {inp.device}; move it there")
    sizes = zip(value.shape, shape, strict=False)
    if value.dim() != len(shape) or any(not isinstance(want, str) and size != want for size, want in sizes):
        raise ValueError(f"`{name}` has shape {list(value.shape)}, but must be [{', '.join(map(str, shape))}]")


def _check_rows(inp: Tensor) -> None:
    require_tensor("inp", inp)
    _check("inp", inp, inp, _HALVES if inp.is_cuda else FLOATS, "rows", "hidden")


def _check_mask(inp: Tensor, probs: Tensor | None, routing_map: Tensor) -> None:
    _check_rows(inp)
    _check("routing_map", routing_map, inp, _MASKS, inp.shape[0], "experts")
    if not routing_map.shape[1]:
        raise ValueError(f"`routing_map` has shape {list(routing_map.shape)}, but must have a column for each expert")
    if probs is not None:
        _check("probs", probs, inp, (*FLOATS, torch.float64), *routing_map.shape)
