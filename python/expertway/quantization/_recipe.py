"""How training casts the operands of its GEMMs to FP8."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _native
from .._arguments import require_option, require_type
from .._native import Error
from .._pickles import public
from .._runtime import _tensors
from ._cast import check_history_options

# Version 2 has the state of an `AmaxHistory` for each role.
_VERSION = 3
_FORMATS = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
_HISTORY_DEFAULTS = {"history": 1024, "margin": 0, "algorithm": "max"}
# A history has a row for each operand. A row starts with a header, whose first float is the magnitude expected.
_OPERANDS, HISTORY_HEADER = _native.HISTORY_HEADER_SHAPE
# What a state of version 2 calls those rows.
_VERSION_2_ROLES = ("x", "w", "gate_up", "down", "activation", "weighted", "grads", "kept_grads")
_CPU = torch.device("cpu")

# The dispatcher passes only plain values, so an operation names its recipe by number, with 0 for none. Recipes without
# state are numbered by their settings: then layers share one compiled graph, which needs no object to stay alive.
_STATELESS = tuple(itertools.product(("block", "current"), (False, True), _FORMATS))
_numbers = itertools.count(1 + len(_STATELESS))
_delayed: WeakValueDictionary[int, Recipe] = WeakValueDictionary()

# Tests set this, to have the CPU make the casts of activations and gradients that Hopper makes.
emulates_hopper = False


@public
class Recipe:
    """FP8 training with 16-bit master weights, as the `recipe` of `experts`, `grouped_linear` and `linear`.

    - ``"block"``: a scale for each 1x128 values of activations and gradients, and each 128x128 of weights
    - ``"current"``: one scale for each tensor, from its own largest value
    - ``"delayed"``: the same, but earlier casts predict the scale, which saves a read whenever they are right

    By default scales are powers of two except with ``"current"``, and `gradients` are E5M2 except with ``"block"``.
    A delayed recipe expects the largest value of an operand's last `history` casts, or with the `algorithm`
    ``"most_recent"`` that of its last. No result depends on either. `margin` makes its scales 2^`margin` times larger.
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
        require_option("power_of_two", power_of_two, (bool, type(None)), "True, False or None")
        if gradients is not None:
            _require_one_of("gradients", gradients, tuple(_FORMATS))
        self._scaling = scaling
        self._power_of_two = scaling != "current" if power_of_two is None else power_of_two
        self._gradients = gradients or ("e4m3" if scaling == "block" else "e5m2")
        self._options: dict[str, Any] = {"history": history, "margin": margin, "algorithm": algorithm}
        # One for each device that has cast, the latest last. None is ever replaced, because a CUDA graph may hold it.
        self._histories: dict[torch.device, Tensor] = {}
        if scaling == "delayed":
            check_history_options("history", history, margin, algorithm)
            floats = HISTORY_HEADER + (history if algorithm == "max" else 1)
            # Tensors made in inference mode could not be loaded into outside it.
            with torch.inference_mode(False):
                self._histories[_CPU] = torch.zeros(_OPERANDS, floats, dtype=torch.float32, device=_CPU)
            self._number = next(_numbers)
            _delayed[self._number] = self
        else:
            for name, value in self._options.items():
                if value != _HISTORY_DEFAULTS[name]:
                    raise ValueError(f"`{name}` is {value!r}, but applies only to 'delayed' scaling")
            self._number = 1 + _STATELESS.index((self._scaling, self._power_of_two, self._gradients))

    @property
    def amax_history(self) -> Tensor | None:
        """What a delayed recipe predicts its scales from: float32, with a row for each operand."""
        return list(self._histories.values())[-1] if self._histories else None

    def state_dict(self) -> dict[str, Any]:
        """A version number, and for delayed scaling a copy of `amax_history`."""
        history = self.amax_history
        return {"version": _VERSION} | ({} if history is None else {"amax_history": history.clone()})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes over the state of a recipe that has the same `scaling`. A refused state changes nothing."""
        require_type("state", state, Mapping, "a recipe's state_dict")
        if (version := state.get("version")) not in (2, _VERSION):
            raise ValueError(f"`state` has version {version!r}, but must have 2 or {_VERSION}")
        keys = set(self.state_dict())
        if version == 2:
            keys = {"version", "gradients"}
            keys |= {
                f"{role}.{key}" for role in _VERSION_2_ROLES for key in ("multiplier", "amaxes") if self._histories
            }
        if differing := sorted(map(str, state.keys() ^ keys)):
            raise ValueError(f"`state` differs in the key {differing[0]!r}, but must come from a {self!r}")
        if self._histories and version == 2:
            self._remember([state[f"{role}.amaxes"] for role in _VERSION_2_ROLES])
        elif self._histories:
            self._restore("`amax_history` of `state`", state["amax_history"])

    def __repr__(self) -> str:
        options = {"power_of_two": self._power_of_two} | (self._options if self._histories else {})
        listed = "".join(f", {name}={value!r}" for name, value in options.items())
        return f"Recipe({self._scaling!r}, gradients={self._gradients!r}{listed})"

    def __getstate__(self) -> dict[str, Any]:
        settings = {name: getattr(self, name) for name in ("_scaling", "_power_of_two", "_gradients", "_options")}
        return settings | {"amax_history": self.amax_history}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of version 2 has an `AmaxHistory` for each role, and its delayed scales had no choice of rounding.
        earlier = state.get("_histories")
        power_of_two = None if earlier else state["_power_of_two"]
        settings = {"power_of_two": power_of_two, "gradients": state["_gradients"], **state["_options"]}
        Recipe.__init__(self, state["_scaling"], **settings)
        if earlier:
            self._remember([earlier[role].amaxes for role in _VERSION_2_ROLES])
        elif self._histories:
            self._restore("`amax_history`", state["amax_history"])

    def _restore(self, name: str, history: Any) -> None:
        """Takes over another recipe's `amax_history`. Of one with another length, only what it expects is kept."""
        if not isinstance(history, Tensor):
            raise TypeError(f"{name} is of type {type(history).__name__}, but must be a tensor")
        if history.dim() != 2 or len(history) != _OPERANDS or history.shape[1] <= HISTORY_HEADER:
            raise ValueError(f"{name} has shape {list(history.shape)}, but must be [{_OPERANDS}, 4 or more]")
        if history.is_meta:
            return
        for own in list(self._histories.values()):
            if own.shape != history.shape:
                self._remember(list(history[:, :1]))
                break
            own.copy_(history.detach())

    def _remember(self, amaxes: list[Any]) -> None:
        """Starts afresh from each role's magnitudes, the latest last."""
        history = torch.zeros_like(self._histories[_CPU])
        for role, row, own in zip(_VERSION_2_ROLES, history, amaxes, strict=True):
            if not isinstance(own, Tensor) or own.dim() != 1 or not len(own):
                raise ValueError(f"`state` has {role}.amaxes={own!r}, but must have a vector of magnitudes")
            if not own.is_meta:
                latest = own.detach()[HISTORY_HEADER - len(row) :].nan_to_num(posinf=0)
                row[0], row[-len(latest) :] = latest.max(), latest
        self._restore("`amax_history`", history)

    def _history(self, device: torch.device) -> Tensor | None:
        if (latest := self.amax_history) is None:
            return None
        if device not in self._histories:
            with torch.inference_mode(False):
                self._histories.setdefault(device, latest.to(device))
        return self._histories[device]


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


class _RecipeView(NamedTuple):
    """A recipe as the native module reads it."""

    in_blocks: bool
    power_of_two: bool
    gradients: int
    margin: int
    history: _native.View | None
    emulates_hopper: bool


def recipe_view(number: int, like: Tensor) -> _RecipeView | None:
    """The recipe that has this `number`, on `like`'s device."""
    if (recipe := numbered(number)) is None:
        return None
    return _RecipeView(
        in_blocks=recipe._scaling == "block",
        power_of_two=recipe._power_of_two,
        gradients=_tensors.DTYPES.index(_FORMATS[recipe._gradients]),
        margin=recipe._options["margin"],
        history=_tensors.optional_view("history", recipe._history(like.device), like.get_device()),
        emulates_hopper=emulates_hopper,
    )


def start_pass(
    call: _native.Call,
    like: Tensor,
    number: int,
    first: Tensor | None,
    second: Tensor | None = None,
    across: Any = None,
) -> _native.TrainingCall:
    """A forward or backward pass of `call` on `like`'s device, with that recipe and any casts of the weights."""
    casts = [_tensors.optional_view("casts", cast, like.get_device()) for cast in (first, second)]
    return _native.TrainingCall(call, _tensors.tensor_allocator(like), recipe_view(number, like), casts, across)
