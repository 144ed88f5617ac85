"""Turns the options that only inference's kernels apply into the ids and weights that training and an exchange take."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .._arguments import require_tensor
from .._runtime._tensors import FLOATS, INDICES

# Above any number of experts. The layer then fails on the CPU, and gives NaN on a GPU.
_INVALID = 2**31 - 1


def mapped(ids: Tensor, expert_map: Tensor, experts: int) -> Tensor:
    require_tensor("ids", ids, INDICES)
    require_tensor("expert_map", expert_map, INDICES)
    if expert_map.dim() != 1 or not len(expert_map) or expert_map.device != ids.device:
        raise ValueError(
            f"`expert_map` has shape {list(expert_map.shape)} on {expert_map.device}, but must be [global experts] on "
            f"{ids.device}"
        )
    size = len(expert_map)
    if _can_read(ids) and (ids > size).any():
        raise ValueError(f"`ids` has {int(ids.max())}, but an id must be below the {size} entries of `expert_map`")
    local = F.pad(expert_map, (0, 1), value=-1)[ids.clamp(-1, size)]
    if _can_read(local) and (wrong := local > experts).any():
        raise ValueError(
            f"`expert_map` has {int(local[wrong][0])} for expert {int(ids[wrong][0])}, but an id must be below the "
            f"number of experts, {experts}; give an expert that is elsewhere -1"
        )
    return torch.where(ids > size, _INVALID, local)


def scaled(name: str, weights: Tensor, output_scale: float) -> Tensor:
    require_tensor(name, weights, FLOATS)
    if not math.fabs(output_scale) <= torch.finfo(torch.float32).max:
        raise ValueError(f"`output_scale` is {output_scale}, but must be finite in float32")
    return weights.float() * output_scale


def of_grouped_rows(rows: Tensor, counts: Tensor, row_weights: Tensor | None, experts: int) -> tuple[Tensor, Tensor]:
    """The id and the weight of each row, as one slot."""
    require_tensor("rows", rows, FLOATS)
    require_tensor("counts", counts, INDICES)
    leading, is_padded = rows.shape[:-1], rows.dim() == 3
    if rows.dim() != 2 and not (is_padded and len(rows) == experts):
        raise ValueError(
            f"`rows` has shape {list(rows.shape)}, but must be [rows, hidden] or [{experts}, capacity, hidden]"
        )
    weights = rows.new_ones(leading, dtype=torch.float32) if row_weights is None else row_weights
    require_tensor("row_weights", weights, FLOATS)
    for name, given, shape in (("counts", counts, (experts,)), ("row_weights", weights, leading)):
        if given.shape != shape or given.device != rows.device:
            raise ValueError(
                f"`{name}` has shape {list(given.shape)} on {given.device}, but must be {list(shape)} on {rows.device}"
            )
    room, places = leading[-1], torch.arange(leading[-1], device=rows.device)
    fits = ((counts >= 0) & (counts <= room)).all()
    if is_padded:
        ids = torch.where(places < counts[:, None], torch.arange(experts, device=rows.device)[:, None], -1)
    else:
        ids, fits = torch.searchsorted(counts.cumsum(0), places, right=True), fits & (counts.sum() <= room)
    if _can_read(counts) and not fits:
        raise ValueError(f"`counts` is {counts.tolist()}, but must not be negative, and must fit in {room} rows")
    return torch.where(fits, ids, _INVALID).view(-1, 1), weights.reshape(-1, 1)


def _can_read(tensor: Tensor) -> bool:
    return tensor.is_cpu and type(tensor) is Tensor and not torch.compiler.is_compiling()
