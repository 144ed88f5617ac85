"""The steps that only some model families take, around `route` and `experts`.

`steps` maps the name of a field of Rust's `LayerConfig` to its value, and has only those that change anything.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..functional import route


def normalized(x: Tensor, weight: Tensor | None, steps: Mapping[str, float]) -> Tensor:
    """An RMS norm in float32, if there is a weight."""
    if weight is None:
        return x
    wide = x.float()
    return (wide * (wide.square().mean(dim=1, keepdim=True) + steps.get("norm_epsilon", 0)).rsqrt() * weight).to(
        x.dtype
    )


def looked_up(table: Tensor | None, token_ids: Tensor | None, x: Tensor, is_real: Tensor | None) -> Tensor | None:
    """Each token's experts, in a layer that has a table of them."""
    if table is None:
        return None
    if not isinstance(token_ids, Tensor) or token_ids.dtype not in (torch.int64, torch.int32):
        found = token_ids.dtype if isinstance(token_ids, Tensor) else f"of type {type(token_ids).__name__}"
        raise TypeError(f"`token_ids` is {found}, but this layer looks its experts up by token; pass an int64 tensor")
    if token_ids.shape != x.shape[:-1] or token_ids.device != x.device:
        raise ValueError(
            f"`token_ids` is {list(token_ids.shape)} on {token_ids.device}, but must be {list(x.shape[:-1])} on "
            f"{x.device}, with an id for each token of `x`"
        )
    token_ids = token_ids if is_real is None else token_ids.where(is_real.view(token_ids.shape), 0)
    try:
        # Inductor would count a negative id from the end.
        return table.index_select(0, token_ids.where(token_ids >= 0, len(table)).flatten()).long()
    except IndexError:
        raise IndexError(f"`token_ids` holds an id that is not from 0 to {len(table) - 1}") from None


def in_thirds(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Three matrices of 16 bits, one above the other, whose sum is a float32 `weight`. The first takes its gradient."""

    def low_bits(w: Tensor) -> Tensor:
        # Inductor would drop a cast to 16 bits and back.
        return w - (w.view(torch.int32) & -(2**16)).view(torch.float32)

    rest = low_bits(weight.detach())
    last = low_bits(rest)
    return torch.cat([weight - rest, rest - last, last]).to(dtype)


def slots(
    logits: Tensor, bias: Tensor | None, given: Tensor | None, options: Mapping[str, Any], steps: Mapping[str, float]
) -> tuple[Tensor, Tensor]:
    """The ids and weights. `options` are those of `route`, and `given` is the ids if they were looked up."""
    if given is not None:
        order, weights = route(logits.gather(1, given), **options)
        return given.gather(1, order), weights
    if "groups_by_best" in steps:
        runs = logits.detach().unflatten(1, (options["groups"], -1))
        best = runs.amax(dim=2)
        dropped = torch.ones_like(best, dtype=torch.bool).scatter(1, best.topk(options["keep_groups"]).indices, False)
        ids, _ = route(runs.masked_fill(dropped[:, :, None], -torch.inf).flatten(1), options["top_k"])
        return ids, logits.float().softmax(dim=1).gather(1, ids) * options["scale"]
    if "sum_offset" in steps or "sum_floor" in steps:
        ids, scores = route(logits, bias=bias, **{**options, "renormalize": False, "scale": 1.0})
        total = (scores.sum(dim=1, keepdim=True) + steps.get("sum_offset", 0)).clamp(min=steps.get("sum_floor", 0))
        return ids, scores / total * options["scale"]
    return route(logits, bias=bias, **options)


def routed(
    run: Callable[[Tensor, Tensor, Tensor], Tensor],
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    scored: int,
    steps: Mapping[str, float],
) -> Tensor:
    """The sum of each token's slots. `run` is `experts` with its weights, and the router has `scored` outputs."""
    if "weights_inputs" in steps:
        return weighted_inputs(run, x, ids, weights)
    if "identity_experts" in steps:
        is_identity = ids >= scored - int(steps["identity_experts"])
        passed = (weights * is_identity).sum(dim=1, keepdim=True)
        return (run(x, ids.masked_fill(is_identity, -1), weights) + passed * x).to(x.dtype)
    return run(x, ids, weights)


def weighted_inputs(run: Callable[[Tensor, Tensor, Tensor], Tensor], x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Weights each expert's input and not its result, so every slot runs as a token of its own."""
    rows, column = (x[:, None] * weights[:, :, None].to(x.dtype)).flatten(0, 1), ids.reshape(-1, 1)
    y = run(rows, column, torch.ones_like(column, dtype=torch.float32))
    return y if ids.shape[1] == 1 else y.unflatten(0, ids.shape).sum(dim=1, dtype=y.dtype)


def first_experts(tokens: Tensor, top_k: int, weight: float = 1.0) -> tuple[Tensor, Tensor]:
    """Slots that all name expert 0."""
    shape = (tokens.shape[0], top_k)
    return tokens.new_zeros(shape, dtype=torch.int64), tokens.new_full(shape, weight, dtype=torch.float32)
