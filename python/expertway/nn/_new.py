"""The parts of a new layer, and their initial values.

Each matrix has a stream of random numbers of its own, so its values do not depend on which rank holds it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native
from .._arguments import require_count, require_float, require_option
from .._runtime._activation import Activation
from ..functional import require_group, route
from ._parts import NORMS, Parts

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup

_MOST_EXPERTS, _WIDTH_STEP, _WIDEST = 2048, 8, 2**23


def empty_parts(
    hidden: int,
    intermediate: int,
    num_experts: int,
    *,
    routing: dict[str, Any],
    activation: str | Activation,
    shared_intermediate: int | None,
    has_correction_bias: bool,
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    ep: ExpertGroup | None,
) -> Parts:
    """Checks the arguments of `MoE`, and allocates its tensors."""
    hidden, intermediate = _width("hidden", hidden), _width("intermediate", intermediate)
    if (num_experts := require_count("num_experts", num_experts)) > _MOST_EXPERTS:
        raise ValueError(f"`num_experts` is {num_experts}, but must be at most {_MOST_EXPERTS}")
    routing = _checked_routing(routing, num_experts)
    require_option("activation", activation, str | Activation, "a string such as 'swiglu', or an ew.Activation")
    activation = Activation(activation) if isinstance(activation, str) else activation
    dtype = require_float(torch.get_default_dtype() if dtype is None else dtype)
    if ep is not None:
        require_group(ep)
        if num_experts != ep._experts:
            raise ValueError(f"`ep` was made for {ep._experts} experts, but `num_experts` is {num_experts}")
        device = ep.device if device is None and not torch.empty(0).is_meta else device

    halves = 2 if _native.Activation((activation.kind, activation.limit, activation.alpha)).gated else 1
    held = num_experts if ep is None else len(ep.local_experts)
    shapes: dict[str, tuple[int, ...]] = {"router": (num_experts, hidden)}
    shapes |= {"gate_up": (held, halves * intermediate, hidden), "down": (held, hidden, intermediate)}
    if shared_intermediate is not None:
        shared = _width("shared_intermediate", shared_intermediate)
        shapes |= {"shared_gate_up": (1, halves * shared, hidden), "shared_down": (1, hidden, shared)}
    tensors = {name: torch.empty(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    if has_correction_bias:
        tensors["correction_bias"] = torch.empty(num_experts, dtype=torch.float32, device=device)
    return Parts(
        tensors=tensors, routing=routing, activation=activation, shared_activation=activation, float32_logits=True
    )


def _width(name: str, value: object) -> int:
    if (width := require_count(name, value)) % _WIDTH_STEP or width > _WIDEST:
        raise ValueError(f"`{name}` is {width}, but must be a multiple of {_WIDTH_STEP}, and at most {_WIDEST}")
    return width


def _checked_routing(options: dict[str, Any], num_experts: int) -> dict[str, Any]:
    require_option("renormalize", options["renormalize"], bool)
    require_option("scale", options["scale"], int | float, "of type float")
    options = options | {name: require_count(name, options[name]) for name in ("top_k", "groups", "keep_groups")}
    route(torch.empty(0, num_experts, dtype=torch.float32, device="cpu"), **options)
    return options


@torch.no_grad()
def initialize(parameters: dict[str, Any], std: float | None) -> None:
    """All ranks that hold a shard of one of `parameters` call this at once."""
    shards = {name: getattr(each, "_local_tensor", each) for name, each in parameters.items()}
    # Meta and fake tensors take no random numbers, so a seed gives the same layer once they have been materialised.
    if all(local.untyped_storage().device.type == "meta" for local in shards.values()):
        return
    seed = _common_seed(parameters.values())
    for name, parameter in parameters.items():
        local = shards[name]
        if parameter.dim() == 1 or name.endswith("_bias"):
            local.fill_(1 if name in (*NORMS, "expert_factors") else 0)
            continue
        *stack, rows, columns = _held(name, parameter)
        experts, matrices = (stack[0], local) if stack else (range(1), local[None])
        for expert, matrix in zip(experts, matrices, strict=True):
            whole = _random_matrix(parameter.shape[-2:], std, seed + expert, local.device)
            matrix.copy_(whole[rows.start : rows.stop, columns.start : columns.stop])
        seed += math.prod(parameter.shape[:-2])


def _common_seed(parameters: Iterable[Any]) -> int:
    """A draw from PyTorch's default generator: that of the first rank, if the parameters are sharded."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    for mesh in dict.fromkeys(each.device_mesh for each in parameters if hasattr(each, "device_mesh")):
        # Importing this would cost programs on one device a second.
        from ..distributed._network import gather_over

        for group in mesh.get_all_groups():
            seed = gather_over(seed, mesh, group)[0]
    return seed


def _held(name: str, parameter: Any) -> list[range]:
    """The indices that this rank holds, in each dimension."""
    held = [range(size) for size in parameter.shape]
    for axis, placement in enumerate(getattr(parameter, "placements", ())):
        if type(placement).__name__ == "Shard":
            mesh, indices = parameter.device_mesh, held[placement.dim]
            share = -(-len(indices) // mesh.size(axis))
            held[placement.dim] = indices[mesh.get_local_rank(axis) * share :][:share]
        elif not placement.is_replicate():
            raise ValueError(
                f"`{name}` has placements {parameter.placements}, but each must be Shard or Replicate; initialise the "
                "layer before you distribute it"
            )
    return held


def _random_matrix(shape: torch.Size, std: float | None, seed: int, device: torch.device) -> Tensor:
    matrix, generator = torch.empty(shape, dtype=torch.float32, device=device), torch.Generator(device)
    generator.manual_seed(seed)
    if std is not None:
        return matrix.normal_(0, std, generator=generator)
    bound = shape[1] ** -0.5
    return matrix.uniform_(-bound, bound, generator=generator)
