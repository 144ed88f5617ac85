"""The public operations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._ops import _training
from ._ops._shards import local_experts, no_experts
from ._runtime import _library
from ._runtime._activation import Activation
from ._runtime._kernels import FLOATS
from ._runtime._library import _call, _problem
from ._runtime._torch import any_autocast_enabled
from ._runtime._weights import Quantized
from .quantization._quantized import QuantizedWeight, as_triple
from .quantization._recipe import Recipe

if TYPE_CHECKING:
    from .distributed.group import ExpertGroup

_NO_SCALES = (None, "")


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts from `logits`, [T, E]. Returns int64 ids and float32 weights, both [T, top_k].

    Experts are ranked by `score` ("softmax" or "sigmoid") plus `bias`, [E]. With `groups`, only the `keep_groups`
    runs of experts whose two best have the largest sums are considered. Slots come best first, and ties go to the
    lower id. A slot's weight is its unbiased score, divided by the token's sum if `renormalize`, times `scale`.
    """
    # The dispatcher would take None for False, the opposite of the default.
    if renormalize is None:
        raise TypeError("`renormalize` is None, but must be of type bool")
    return _call(_training.route, logits, top_k, score, renormalize, bias, groups, keep_groups, scale)


def experts(
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    *,
    activation: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recipe: Recipe | None = None,
    ep: ExpertGroup | None = None,
    group: ExpertGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sends each token of `x`, [T, H], through the experts `ids`, [T, k], and sums the results by `topk_weights`.

    `gate_up` is [E, 2I, H], with the gate rows first unless `interleaved` ([E, I, H] for an ungated activation), and
    `down` is [E, H, I]. Both are read in place; pass a transposed view of weights stored the other way round.
    A slot whose id is negative or E is skipped, and a larger id is an error, or on a GPU makes its token NaN. With a
    `recipe`, the products run in FP8.

    With `ep` (or `group`, its other name), all of its ranks call this at once. Ids then count the experts of all ranks,
    and the weights are those of `ep.local_experts`. Of a `DTensor` that is sharded by expert, this rank's part is used.
    """
    gate = (
        (activation.kind, activation.limit, activation.alpha)
        if isinstance(activation, Activation)
        else (activation, None, None)
    )
    given = group if ep is None else ep
    if given is not None:
        _require_group("group" if ep is None else "ep", given)
    try:
        gate_up, down = local_experts("gate_up", gate_up, given), local_experts("down", down, given)
        if gate_up_bias is not None or down_bias is not None:
            gate_up_bias = local_experts("gate_up_bias", gate_up_bias, given)
            down_bias = local_experts("down_bias", down_bias, given)
        # Unlike a cast of it, this is the same from call to call.
        source = gate_up
        if any_autocast_enabled() and out is None:
            x, gate_up, down = _autocast(x, gate_up, down)
        plain = isinstance(gate_up, Tensor) and isinstance(down, Tensor)
        scales: tuple[Any, ...] = ()
        if not plain:
            first, second = as_triple(gate_up), as_triple(down)
            gate_up, down, scales = first[0], second[0], first[1:] + second[1:]
        args = (x, ids, topk_weights, gate_up, down, gate_up_bias, down_bias, *gate, interleaved)
        trains = recipe is not None or (
            out is None and torch.is_grad_enabled() and _any_requires_grad(x, topk_weights, *args[3:7])
        )
        if given is None:
            if trains:
                return _trained_experts(args, None, _recipe_number(recipe, scales, out), scales)
            return _call_form(_library.experts if plain else _library.scaled_experts, args + scales, out)

        if ep is not None and group is not None:
            raise TypeError("`ep` and `group` are both given, but are one argument; pass only one")
        source = source.data if isinstance(source, QuantizedWeight) else source
        if not isinstance(source, Tensor):
            raise TypeError(f"`gate_up` {_problem('Tensor', source)}")
        if trains:
            return _trained_across(given, source, args, _recipe_number(recipe, scales, out), scales)
        forms = _library.experts_across if plain else _library.scaled_experts_across
        return _call_form(forms, (given._turn, given._number, source, *args, *scales), out)
    except Exception as error:
        # A rank that went on instead would meet this call of the others with its next one.
        if given is not None:
            given._refuse(error)
        raise


def _trained_experts(args: tuple[Any, ...], most_rows: int | None, recipe: int, scales: tuple[Any, ...]) -> Tensor:
    if _holds_none(args[3]):
        return no_experts(args[0], args[0].shape, *args[2:7])
    # The operation turns `keep` on by itself when a gradient is needed.
    return _call(_training.experts, *args, most_rows, recipe, False, *(scales or _NO_SCALES * 2))[0]


def _trained_across(
    group: ExpertGroup, source: Tensor, args: tuple[Any, ...], recipe: int, scales: tuple[Any, ...]
) -> Tensor:
    # It imports the compiler, which takes a second.
    from .distributed import _across

    def local(x: Tensor, ids: Tensor, topk_weights: Tensor, most_rows: int) -> Tensor:
        return _trained_experts((x, ids, topk_weights, *args[3:]), most_rows, recipe, scales)

    gate_up = args[3]
    shape = Quantized(gate_up, *scales[:2]).shape if scales and scales[1] else gate_up.shape
    if len(shape) != 3:
        raise ValueError(f"`gate_up` has shape {list(shape)}, but must be [experts, outputs, hidden]")
    return _across.experts(group, *args[:3], local, held=shape[0], source=source, activation=args[7:10])


def _holds_none(w: Any) -> bool:
    """Whether `w` is the weight of a rank without experts."""
    return isinstance(w, Tensor | QuantizedWeight) and w.shape[:1] == (0,)


def _require_group(name: str, value: Any) -> None:
    # Importing the class would cost programs on one device a second.
    if not hasattr(value, "_run_layer"):
        raise TypeError(f"`{name}` is of type {type(value).__name__}, but must be an ew.ExpertGroup")


def linear(
    x: Tensor,
    w: Tensor | QuantizedWeight,
    *,
    bias: Tensor | None = None,
    recipe: Recipe | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ w.T + bias` for `x` [..., inputs] and `w` [outputs, inputs]. `out` may be float32."""
    return _linear(x, w, None, bias, recipe, out)


def grouped_linear(
    x: Tensor,
    w: Tensor | QuantizedWeight,
    counts: Tensor,
    *,
    bias: Tensor | None = None,
    recipe: Recipe | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A `linear` for each expert of `w`, [E, outputs, inputs], over rows of `x` that are sorted by expert.

    `counts`, [E] on `x`'s device, gives each expert's rows. Rows beyond their sum come out as zeros. Of a
    `DTensor` that is sharded by expert, this rank's part is used.
    """
    if counts is None:
        raise TypeError("`counts` is None, but must be a tensor")
    w, bias = local_experts("w", w), local_experts("bias", bias)
    if _holds_none(w) and len(w.shape) == 3 and isinstance(x, Tensor):
        (x,) = _autocast(x)
        return no_experts(x, (*x.shape[:-1], w.shape[1]), w, bias) if out is None else out.zero_()
    return _linear(x, w, counts, bias, recipe, out)


def float32_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """A `linear` whose FP32 sums are not rounded, for a router's logits."""
    if any_autocast_enabled():
        x, w = _autocast(x, w)
    return _call(_training.linear, x, w, None, bias, True, 0, *_NO_SCALES)


def _linear(
    x: Tensor, w: Any, counts: Tensor | None, bias: Tensor | None, recipe: Recipe | None, out: Tensor | None
) -> Tensor:
    if any_autocast_enabled() and out is None:
        x, w = _autocast(x, w)
    triple = (w,) if isinstance(w, Tensor) else as_triple(w)
    w, scales = triple[0], triple[1:]
    if recipe is not None or (out is None and torch.is_grad_enabled() and _any_requires_grad(x, w, bias)):
        number = _recipe_number(recipe, scales, out)
        return _call(_training.linear, x, w, counts, bias, False, number, *(scales or _NO_SCALES))
    return _call_form(_library.scaled_linear if scales else _library.linear, (x, w, counts, bias, *scales), out)


def _any_requires_grad(*values: Any) -> bool:
    for value in values:  # noqa: SIM110 - a generator would take twice as long
        if isinstance(value, Tensor) and value.requires_grad:
            return True
    return False


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type that autocast gives the products of `x`, if it is on."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else None


def _autocast(x: Any, *weights: Any) -> tuple[Any, ...]:
    """Like PyTorch's own rule, this leaves float64 alone."""
    dtype = autocast_dtype(x) if isinstance(x, Tensor) else None
    if dtype is None:
        return x, *weights
    return tuple(
        each.to(dtype) if isinstance(each, Tensor) and each.dtype in FLOATS else each for each in (x, *weights)
    )


def _recipe_number(recipe: Any, scales: tuple[Any, ...], out: Tensor | None) -> int:
    if recipe is None:
        return 0
    if not isinstance(recipe, Recipe):
        raise TypeError(f"`recipe` is {recipe!r}, but must be an ew.Recipe, such as ew.Recipe('block')")
    if any(scales[1::2]):
        raise TypeError("`recipe` is given with a QuantizedWeight, but casts 16-bit weights; leave it out")
    if out is not None:
        raise TypeError("`recipe` and `out` are both given, but a recipe makes its own result; leave `out` out")
    return recipe._number


def _call_form(forms: _library.Forms, args: tuple[Any, ...], out: Tensor | None) -> Tensor:
    if out is None:
        return _call(forms.new, *args)
    _call(forms.into, *args, out)
    return out
