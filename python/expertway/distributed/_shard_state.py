"""Finds this rank's experts in the state of a spread layer, or of its optimiser, and gathers those of all."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import DeviceMesh

from .._ops._shards import place
from . import _network


def own_experts(entries: Mapping[str, Tensor], mesh: DeviceMesh, experts: int) -> dict[str, Tensor]:
    """This rank's part of each entry: of a `DTensor`, of a plain tensor with all experts, or of one with a rank's."""
    # `Shard(0)` splits as `chunk` does, which leaves out the empty parts at the end.
    shares = [*map(len, torch.empty(experts, device="meta").chunk(mesh.size())), *[0] * mesh.size()][: mesh.size()]
    own, found, unnamed = _own(shares, mesh), {}, {}
    for key, entry in entries.items():
        if hasattr(entry, "device_mesh"):
            entry, is_whole = _of_dtensor(key, entry, mesh, experts)
            found[key] = entry[own.start : own.stop] if is_whole else entry
        elif len(entry) == experts:
            found[key] = entry[own.start : own.stop]
        else:
            unnamed[key] = entry
    return found | (_of_ranks(unnamed, shares, mesh) if unnamed else {})


def on_first_rank(entry: Any) -> Tensor | None:
    """All experts of an `ExpertTensor`, on the CPU of its first rank. Unlike `full_tensor`, this moves any type."""
    parts = _network.gather_on_first(_bytes(entry._local_tensor).clone(), entry.device_mesh)
    return torch.cat(parts).view(entry.dtype) if parts else None


def _own(counts: Sequence[int], mesh: DeviceMesh) -> range:
    """This rank's experts, given how many each rank has."""
    rank = mesh.get_local_rank()
    return range(sum(counts[:rank]), sum(counts[: rank + 1]))


def _of_dtensor(key: str, entry: Any, mesh: DeviceMesh, experts: int) -> tuple[Tensor, bool]:
    """Its local tensor, and whether that has all experts."""
    rank, ranks = place(key, entry)
    if len(entry) != experts or (ranks > 1 and (rank, ranks) != (mesh.get_local_rank(), mesh.size())):
        raise ValueError(
            f"`{key}` is shard {rank} of {ranks} of {len(entry)} experts, but this rank needs shard "
            f"{mesh.get_local_rank()} of {mesh.size()} of {experts}; load on each rank what that rank has saved, or "
            "use torch.distributed.checkpoint, which loads on any number of ranks"
        )
    return entry._local_tensor, ranks == 1


def _of_ranks(entries: dict[str, Tensor], shares: list[int], mesh: DeviceMesh) -> dict[str, Tensor]:
    """Plain tensors do not say whose experts they hold, so all ranks compare theirs."""
    key, checksum, experts, ranks = next(iter(entries)), 0, sum(shares), mesh.size()
    for entry in entries.values():
        checksum = zlib.crc32(_bytes(entry).numpy().data, checksum) if entry.numel() else checksum
    summaries = _network.gather_over((sorted({len(entry) for entry in entries.values()}), checksum), mesh)
    counts = [lengths for lengths, _ in summaries]
    sharded = [[share] for share in shares]
    # Release 0.1.0 gave each of the first ranks one of the experts that were left over.
    balanced = [[experts // ranks + (rank < experts % ranks)] for rank in range(ranks)]
    if counts not in (sharded, balanced):
        raise ValueError(
            f"`{key}` holds {len(entries[key])} experts, and the ranks' states hold {counts}, but each must hold all "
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
    start, own = _own([count for (count,) in counts], mesh).start, _own(shares, mesh)
    return {key: _moved(entry, start, own, mesh) for key, entry in entries.items()}


def _moved(entry: Tensor, start: int, own: range, mesh: DeviceMesh) -> Tensor:
    """The experts `own`, where this rank was given those from `start` on."""
    given = dict(enumerate(_bytes(entry), start))
    for more in _network.gather_over(
        {expert: data.clone() for expert, data in given.items() if expert not in own}, mesh
    ):
        given |= more
    return torch.stack([given[expert] for expert in own]).view(entry.dtype).to(entry.device) if own else entry[:0]


def _bytes(entry: Tensor) -> Tensor:
    return entry.detach().cpu().contiguous().view(torch.uint8)
