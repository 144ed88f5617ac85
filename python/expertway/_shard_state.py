"""Finds this rank's experts in the state of a layer that is spread over a group."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from . import _network
from ._shards import place

if TYPE_CHECKING:
    from .group import ExpertGroup


def own_experts(entries: Mapping[str, Tensor], ep: ExpertGroup) -> dict[str, Tensor]:
    """This rank's part of each entry: of a `DTensor`, of a plain tensor with all experts, or of one with a rank's."""
    own, found, unnamed = ep.local_experts, {}, {}
    for key, entry in entries.items():
        if hasattr(entry, "device_mesh"):
            found[key] = _of_dtensor(key, entry, ep)
        elif len(entry) == ep._experts:
            found[key] = entry[own.start : own.stop]
        else:
            unnamed[key] = entry
    return found | (_of_ranks(unnamed, ep) if unnamed else {})


def _of_dtensor(key: str, entry: Tensor, ep: ExpertGroup) -> Tensor:
    rank, ranks = place(key, entry)
    if len(entry) != ep._experts or (ranks > 1 and (rank, ranks) != (ep.rank, ep.ranks)):
        raise ValueError(
            f"`{key}` is shard {rank} of {ranks} of {len(entry)} experts, but this rank needs shard {ep.rank} of "
            f"{ep.ranks} of {ep._experts}; load on each rank what that rank has saved, or use "
            "torch.distributed.checkpoint, which loads on any number of ranks"
        )
    local = entry._local_tensor  # type: ignore[attr-defined]
    return local[ep.local_experts.start : ep.local_experts.stop] if ranks == 1 else local


def _of_ranks(entries: dict[str, Tensor], ep: ExpertGroup) -> dict[str, Tensor]:
    """Plain tensors do not say whose experts they hold, so all ranks compare theirs."""
    key, first = next(iter(entries.items()))
    checksum = 0
    for entry in entries.values():
        checksum = zlib.crc32(_bytes(entry).numpy(), checksum)
    summaries = _gather((sorted({len(entry) for entry in entries.values()}), checksum), ep)
    counts, experts, ranks = [lengths for lengths, _ in summaries], ep._experts, ep.ranks
    each = -(-experts // ranks)
    sharded = [[max(0, min(each, experts - rank * each))] for rank in range(ranks)]
    # Release 0.1.0 gave each of the first ranks one of the experts that were left over.
    balanced = [[experts // ranks + (rank < experts % ranks)] for rank in range(ranks)]
    if counts not in (sharded, balanced):
        raise ValueError(
            f"`{key}` holds {len(first)} experts, and the ranks' states hold {counts}, but each must hold all "
            f"{experts} or its own share, {sharded}"
        )
    for rank, summary in enumerate(summaries):
        if summary[0] != [0] and (other := summaries.index(summary)) != rank:
            raise ValueError(
                f"ranks {other} and {rank} were given the same `{key}`, but it holds one rank's experts; load on each "
                "rank what that rank has saved. If their experts really are equal, pass `ep.shard(tensor)`"
            )
    if counts == sharded:
        return entries
    start = sum(count for (count,) in counts[: ep.rank])
    return {key: _moved(entry, start, ep) for key, entry in entries.items()}


def _moved(entry: Tensor, start: int, ep: ExpertGroup) -> Tensor:
    """This rank's experts, where it was given those from `start` on."""
    given = dict(enumerate(_bytes(entry), start))
    for others in _gather(
        {expert: data.clone() for expert, data in given.items() if expert not in ep.local_experts}, ep
    ):
        given |= others
    if not ep.local_experts:
        return entry[:0]
    return torch.stack([given[expert] for expert in ep.local_experts]).view(entry.dtype).to(entry.device)


def _bytes(entry: Tensor) -> Tensor:
    return entry.detach().cpu().contiguous().view(torch.uint8)


def _gather(value: object, ep: ExpertGroup) -> list:
    return _network.gather_objects(value, ep._mesh.get_group(), ep.device)
