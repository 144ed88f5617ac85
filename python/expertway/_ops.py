"""The public operations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import _library
from ._activation import Activation

if TYPE_CHECKING:
    from ._quantized import QuantizedWeight
    from .group import ExpertGroup

_PLAIN_DEVICES = ("cpu", "cuda", "meta")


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
    return _call(_library.route, logits, top_k, score, renormalize, bias, groups, keep_groups, scale)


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
    ep: ExpertGroup | None = None,
    group: ExpertGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sends each token of `x`, [T, H], through the experts `ids`, [T, k], and sums the results by `topk_weights`.

    `gate_up` is [E, 2I, H], with the gate rows first unless `interleaved` ([E, I, H] for an ungated activation), and
    `down` is [E, H, I]. Both are read in place; pass a transposed view of weights stored the other way round.
    A slot whose id is outside 0 <= id < E is skipped.

    With `ep` (or `group`, its other name), all of its ranks call this at once. Ids then count the experts of all ranks,
    and the weights are those of `ep.local_experts`.
    """
    gate = (
        (activation.kind, activation.limit, activation.alpha)
        if isinstance(activation, Activation)
        else (activation, None, None)
    )
    plain = isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    scales: tuple[Any, ...] = ()
    if not plain:
        (gate_up, first), (down, second) = _split(gate_up), _split(down)
        scales = (*first, *second)
    args = (x, ids, topk_weights, gate_up, down, gate_up_bias, down_bias, *gate, interleaved, *scales)
    if ep is not None or group is not None:
        forms = _library.experts_across if plain else _library.scaled_experts_across
        return _experts_across(forms, ep, group, args, out)
    return _call_form(_library.experts if plain else _library.scaled_experts, args, out)


def _split(w: Any) -> tuple[Tensor, tuple[Tensor | None, int]]:
    """A weight's data, and its scales and block rows."""
    return (w.data, (w.scales, w.block_rows)) if hasattr(w, "block_rows") else (w, (None, 0))


def _require_group(name: str, value: Any) -> ExpertGroup:
    # Importing the class would cost programs on one device a second.
    if not hasattr(value, "_run_layer"):
        raise TypeError(f"`{name}` is of type {type(value).__name__}, but must be an ew.ExpertGroup")
    return value


def _experts_across(forms: _library.Forms, ep: Any, group: Any, args: tuple[Any, ...], out: Tensor | None) -> Tensor:
    given = _require_group("group", group) if ep is None else _require_group("ep", ep)
    try:
        if ep is not None and group is not None:
            raise TypeError("`ep` and `group` are both given, but are one argument; pass only one")
        return _call_form(forms, (given._turn, given._number, *args), out)
    except Exception as error:
        given._native.refuse(str(error))
        raise


def linear(x: Tensor, w: Tensor | QuantizedWeight, *, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """`x @ w.T + bias` for `x` [..., inputs] and `w` [outputs, inputs]. `out` may be float32."""
    return _linear(x, w, None, bias, out)


def grouped_linear(
    x: Tensor, w: Tensor | QuantizedWeight, counts: Tensor, *, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """A `linear` for each expert of `w`, [E, outputs, inputs], over rows of `x` that are sorted by expert.

    `counts`, [E] on `x`'s device, gives each expert's rows. Rows beyond their sum come out as zeros.
    """
    if counts is None:
        raise TypeError("`counts` is None, but must be a tensor")
    return _linear(x, w, counts, bias, out)


def _linear(
    x: Tensor, w: Tensor | QuantizedWeight, counts: Tensor | None, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    if isinstance(w, Tensor):
        return _call_form(_library.linear, (x, w, counts, bias), out)
    data, scales = _split(w)
    return _call_form(_library.scaled_linear, (x, data, counts, bias, *scales), out)


def _call_form(forms: _library.Forms, args: tuple[Any, ...], out: Tensor | None) -> Tensor:
    if out is None:
        return _call(forms.new, *args)
    _call(forms.into, *args, out)
    return out


def _call(op: Any, *args: Any) -> Any:
    try:
        return op(*args)
    except (RuntimeError, AttributeError, TypeError):
        # The dispatcher's own complaints name no argument. Looking for the culprit only now keeps good calls cheap.
        for parameter, value in zip(op._schema.arguments, args, strict=True):
            if problem := _problem(str(parameter.type), value):
                raise TypeError(f"`{parameter.name}` {problem}") from None
        raise


def _problem(schema_type: str, value: object) -> str | None:
    """Why `value` cannot be an argument of this type, if it cannot."""
    kind = schema_type.removeprefix("Optional[").removesuffix("]")
    if value is None and kind != schema_type:
        return None
    if kind != "Tensor":
        allowed = {"int": (int,), "float": (int, float), "bool": (bool,), "str": (str,)}[kind]
        if not isinstance(value, allowed):
            return f"is {value!r}, but must be of type {kind}"
        return f"is {value}, but must fit in 64 bits" if isinstance(value, int) and value.bit_length() > 63 else None
    if not isinstance(value, Tensor):
        return f"is of type {type(value).__name__}, but must be a tensor"
    if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_neg():
        return "is sparse, nested, quantized or lazily negated, but must be a plain dense tensor"
    if value.device.type not in _PLAIN_DEVICES:
        return f"is on {value.device}, but must be on the CPU or a CUDA device"
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not torch.compiler.is_compiling():
        return f"is a {type(value).__name__}, but must be a plain tensor that holds its own values"
    return None
