"""How training casts the operands of its matrix products to FP8."""

from __future__ import annotations

import copy
import functools
import itertools
import warnings
from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ._cast import AmaxHistory, cast_operand
from ._native import Error
from ._products import Scaled, casts_activations
from ._quantized import BLOCK, STEP

# Version 1 lacks the key "gradients".
_VERSION = 2
# More calls than a pipeline makes before its first backward pass.
_CALLS_BEFORE_WARNING = 128
_FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_HISTORY_DEFAULTS = {"history": 1024, "margin": 0, "algorithm": "max"}
# `weighted` is the activation times its routing weight, and `kept_grads` the gradient of the activation's input.
_ROLES = ("x", "w", "gate_up", "down", "activation", "weighted", "grads", "kept_grads")
# The rest of a history's state is its format, which its role decides.
_SAVED = ("multiplier", "amaxes")
_GRADIENT_ROLES = ("grads", "kept_grads")

# The dispatcher passes only plain values, so an operation names its recipe by number, with 0 for none. Recipes without
# state are numbered by their settings: then layers share one compiled graph, which needs no object to stay alive.
_STATELESS = tuple(itertools.product(("block", "current"), (False, True), _FORMATS))
_numbers = itertools.count(1 + len(_STATELESS))
_delayed: WeakValueDictionary[int, Recipe] = WeakValueDictionary()


class Recipe:
    """FP8 training with 16-bit master weights, as the `recipe` of `experts`, `grouped_linear` and `linear`.

    - ``"block"``: a scale for each 1x128 values of activations and gradients, and each 128x128 of weights
    - ``"current"``: one scale for each tensor, from its own largest value
    - ``"delayed"``: one scale for each tensor, from the last `history` steps. Each layer needs a recipe of its own.

    By default ``"block"`` has scales that are powers of two and E4M3 `gradients`, and the others have plain scales and
    E5M2 gradients. `history`, `margin` and `algorithm` are the options of `AmaxHistory`.
    """

    def __init__(
        self,
        scaling: str = "block",
        *,
        power_of_two: bool | None = None,
        gradients: str | None = None,
        history: int = 1024,
        margin: int = 0,
        algorithm: str = "max",
    ) -> None:
        _require_one_of("scaling", scaling, ("block", "current", "delayed"))
        if not (power_of_two is None or isinstance(power_of_two, bool)):
            raise TypeError(f"`power_of_two` is {power_of_two!r}, but must be True, False or None")
        if gradients is not None:
            _require_one_of("gradients", gradients, tuple(_FORMATS))
        self._scaling = scaling
        self._power_of_two = scaling == "block" if power_of_two is None else power_of_two
        self._gradients = gradients or ("e4m3" if scaling == "block" else "e5m2")
        self._options = {"history": history, "margin": margin, "algorithm": algorithm}
        self._histories: dict[str, AmaxHistory] = {}
        self._served: str | None = None
        self._calls, self._has_scales = 0, False
        if scaling == "delayed":
            if power_of_two:
                raise ValueError("`power_of_two` is True, but applies only to 'block' and 'current' scaling")
            if isinstance(history, bool) or not isinstance(history, int):
                raise TypeError(f"`history` is {history!r}, but must be an integer")
            if history < 1:
                raise ValueError(f"`history` is {history}, but must be above 0")
            self._histories = {role: AmaxHistory(length=history, margin=margin, algorithm=algorithm) for role in _ROLES}
        else:
            for name, value in self._options.items():
                if value != _HISTORY_DEFAULTS[name]:
                    raise ValueError(f"`{name}` is {value!r}, but applies only to 'delayed' scaling")
        self._take_number()

    def state_dict(self) -> dict[str, Any]:
        """A version number, the gradients' format, and for delayed scaling a copy of each operand's history."""
        state: dict[str, Any] = {"version": _VERSION, "gradients": self._gradients}
        for role, history in self._histories.items():
            own = history.state_dict()
            state |= {f"{role}.{key}": own[key] for key in _SAVED}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over the state of a recipe that has the same settings. A refused state changes nothing."""
        if not isinstance(state, Mapping):
            raise TypeError(f"`state` is of type {type(state).__name__}, but must be a recipe's state_dict")
        if state.get("version") == 1:
            state = {**state, "version": _VERSION, "gradients": self._gradients}
        if state.get("version") != _VERSION:
            raise ValueError(f"`state` has version {state.get('version')!r}, but must have 1 or {_VERSION}")
        if differing := sorted(map(str, state.keys() ^ self.state_dict().keys())):
            raise ValueError(f"`state` differs in the key {differing[0]!r}, but must come from a {self!r}")
        # The other format's multipliers are 128 times too large or too small.
        if self._histories and state["gradients"] != self._gradients:
            raise ValueError(f"`state` has gradients={state['gradients']!r}, but must come from a {self!r}")
        # Copies go first, so that every history is checked before any changes.
        for histories in (copy.deepcopy(self._histories), self._histories):
            for role, history in histories.items():
                history.load_state_dict(history.state_dict() | {key: state[f"{role}.{key}"] for key in _SAVED})
        self._has_scales = True

    def __repr__(self) -> str:
        options = self._options if self._histories else {"power_of_two": self._power_of_two}
        listed = "".join(f", {name}={value!r}" for name, value in options.items())
        return f"Recipe({self._scaling!r}, gradients={self._gradients!r}{listed})"

    def __copy__(self) -> Recipe:
        # Two layers that shared histories would silently set each other's scales.
        return copy.deepcopy(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy may serve another layer, or the same one on another device.
        self.__dict__.update(state, _served=None)
        self._take_number()

    def _take_number(self) -> None:
        if self._histories:
            self._number = next(_numbers)
            _delayed[self._number] = self
        else:
            self._number = 1 + _STATELESS.index((self._scaling, self._power_of_two, self._gradients))

    def _serve(self, weights: dict[str, Tensor]) -> None:
        for name, w in weights.items():
            if w.element_size() != 2:
                raise TypeError(f"`{name}` is {w.dtype}, but must be bfloat16 or float16 with a `recipe`; use autocast")
            if w.shape[-1] % STEP or w.shape[-2] % STEP:
                raise ValueError(
                    f"`{name}` has shape {list(w.shape)}, but with a `recipe` its last two sizes must be multiples of "
                    f"{STEP}"
                )
        if self._histories:
            found = " and ".join(f"`{name}` {list(w.shape)} on {w.device}" for name, w in weights.items())
            self._served = self._served or found
            if found != self._served:
                raise ValueError(
                    f"`recipe` holds the history of {self._served}, but is given {found}; make one for each layer"
                )
            self._calls += 1
            if self._calls == _CALLS_BEFORE_WARNING and not self._has_scales:
                warnings.warn(
                    f"the delayed `recipe` of {found} has had {self._calls} calls and no backward pass, so its scales "
                    "are still 1 and small values are lost; use 'block' or 'current' where no gradient passes",
                    stacklevel=2,
                )


def _require_one_of(name: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        error = ValueError if isinstance(value, str) else TypeError
        raise error(f"`{name}` is {value!r}, but must be one of {', '.join(map(repr, choices))}")


@functools.cache
def _stateless(number: int) -> Recipe:
    scaling, power_of_two, gradients = _STATELESS[number - 1]
    return Recipe(scaling, power_of_two=power_of_two, gradients=gradients)


def numbered(number: int) -> Recipe | None:
    if number <= len(_STATELESS):
        return _stateless(number) if number else None
    if (recipe := _delayed.get(number)) is None:
        raise Error("the recipe of this call no longer exists; keep it until the backward pass has run")
    return recipe


class Casts:
    """The casts of one pass, on real tensors. An operand that is not to be cast comes back as it is."""

    def __init__(self, number: int, like: Tensor) -> None:
        self._recipe = recipe = numbered(number)
        self._blocks = recipe is not None and recipe._scaling == "block"
        self.of_activations = recipe is not None and casts_activations(like)
        # The `cast` of a product whose result the next one takes.
        self.fused = recipe._power_of_two if recipe and self.of_activations and self._blocks else None

    def check(self, **weights: Any) -> None:
        if self._recipe:
            self._recipe._serve(weights)

    def weight(self, role: str, w: Any, *, transposed: bool = False) -> Any:
        """`w` or its transpose. The FP8 copy has contiguous rows, whichever way `w` is stored."""
        if not self._recipe:
            return w.mT if transposed else w
        return self._cast(role, w, BLOCK, rows=not transposed, columns=transposed)[transposed]

    def rows(self, role: str, x: Any, counts: Tensor | None) -> Any:
        """`x` for `product`."""
        return self.both(role, x, counts, rows=True, columns=False)[0]

    def tokens(self, role: str, x: Tensor, row_of_slot: Tensor) -> Any:
        """`x`, [T, H], for a `product` that gathers it."""
        if not self.of_activations or self._blocks:
            return self.rows(role, x, None)
        # A token without a used slot may hold anything, which must not set the scale of the others.
        tokens = torch.arange(len(x), dtype=torch.int32, device=x.device)
        used = torch.where(row_of_slot.amax(dim=1) >= 0, tokens, -1)
        return self._cast(role, x, 1, rows=True, columns=False, gather=used)[0]

    def columns(self, role: str, x: Tensor, counts: Tensor | None, gather: Tensor | None = None) -> Any:
        """`x` for `weight_gradient`. A copy has been gathered already."""
        if not self.of_activations:
            return x
        return self._cast(role, x, 1, rows=False, columns=True, counts=counts, gather=gather)[1]

    def both(self, role: str, x: Any, counts: Tensor | None, *, rows: bool, columns: bool) -> tuple[Any, Any]:
        """Those of `rows` and `columns` that are asked for, from one read."""
        if not self.of_activations or isinstance(x, Scaled) or not (rows or columns):
            return x if rows else None, x if columns else None
        return self._cast(role, x, 1, rows=rows, columns=columns, counts=counts)

    def end_step(self) -> None:
        """Only a backward pass ends a step, so that a recomputed forward pass sees the scales of the first."""
        if self._recipe:
            self._recipe._has_scales = True
            for history in self._recipe._histories.values():
                history.update()

    def _cast(self, role: str, x: Tensor, block_rows: int, **options: Any) -> tuple[Scaled | None, Scaled | None]:
        recipe = self._recipe
        assert recipe is not None
        return cast_operand(
            x,
            _FORMATS[recipe._gradients if role in _GRADIENT_ROLES else "e4m3"],
            block_rows if self._blocks else None,
            power_of_two=recipe._power_of_two,
            history=recipe._histories.get(role),
            **options,
        )
