"""Importing this module lets transformers' models take `experts_implementation="expertway"`."""

import copy
import operator
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import ALL_FP8_EXPERTS_FUNCTIONS
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from .._arguments import require_option, require_type
from .._ops._lora import LoRA
from .._runtime._activation import Activation
from ..functional import autocast_dtype, experts
from ..nn import _recipe_state
from ..quantization._quantized import QuantizedWeight
from ..quantization._recipe import Recipe
from . import _probe
from ._counting import count_held_weights
from ._models import watch_models
from ._peft import watch_peft
from ._plain import allow_dequantize
from ._pretrained import from_pretrained
from ._saving import gather_state

__all__ = ["from_pretrained", "gather_state", "set_recipe"]

# For each module: what it looked like when it was probed, and the answer.
_probed: weakref.WeakKeyDictionary[Any, tuple[Any, Activation]] = weakref.WeakKeyDictionary()
# The probed modules whose scales could not be read yet.
_unchecked: weakref.WeakSet[Any] = weakref.WeakSet()


def set_recipe(model: nn.Module, recipe: str | Recipe | None) -> None:
    """Trains the routed experts of `model` in FP8, or with None in their own type again.

    Each experts module gets its own copy of `recipe`, as `expertway_recipe`. A string stands for `Recipe(recipe)`.
    """
    require_type("model", model, nn.Module, "a torch.nn.Module")
    require_option("recipe", recipe, str | Recipe | None, "an ew.Recipe, a string such as 'block', or None")
    chosen = Recipe(recipe) if isinstance(recipe, str) else recipe
    modules: list[Any] = list(filter(_probe.has_experts, model.modules()))
    if chosen is not None:
        if not any(module.config._experts_implementation == "expertway" for module in modules):
            raise ValueError(
                '`model` has no experts that run on Expertway; load it with experts_implementation="expertway"'
            )
        if any(map(_probe.is_fp8, modules)):
            raise TypeError("`recipe` is given, but casts 16-bit weights, and those of `model` are FP8; pass None")
        if any(map(_probe.is_low_bit, modules)):
            raise TypeError(
                "`recipe` is given, but casts 16-bit weights, and those of `model` are quantised; pass None"
            )
    for module in modules:
        module.expertway_recipe = copy.deepcopy(chosen)
        _recipe_state.attach(module, "expertway_recipe")


def _forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, *, lora: LoRA | None = None
) -> Tensor:
    x, operands, recipe = hidden_states, _probe.operands(module), getattr(module, "expertway_recipe", None)
    down, spread = operands["down"], getattr(module, "_expertway_layer", None)
    activation = (_traced_activation if torch.compiler.is_dynamo_compiling() else _activation)(module, down)
    operands["lora"] = lora
    # A norm can hand over float32.
    w = down if isinstance(down, Tensor) else operands["gate_up"]
    if not isinstance(w, Tensor):
        x = w._input(x)
    elif x.dtype != w.dtype and not autocast_dtype(x) and not (spread and w.dtype == torch.float32):
        x = x.to(w.dtype)
    cast, run = getattr(module, "input_format", None), spread.run if spread else experts
    y = run(x, top_k_index, top_k_weights, **operands, activation=activation, input_format=cast, recipe=recipe)
    return y if y.dtype == hidden_states.dtype else y.to(hidden_states.dtype)


def _numbers(module: Any) -> tuple[tuple[str, float], ...]:
    return tuple([item for item in vars(module).items() if isinstance(item[1], (int, float))])


def _activation(module: Any, down: Tensor | QuantizedWeight) -> Activation:
    """Probes a module on first use, and again whenever one of its numbers or functions has been replaced."""
    gate = module._apply_gate
    state = _numbers(module), getattr(gate, "__func__", gate), getattr(module, "act_fn", None)
    known = _probed.get(module)
    if known is None or known[0] != state:
        # PyTorch's modes belong to a thread, so a new one is free of fake tensors, tracing, autocast and the like.
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(_probe.identify, module, int(down.shape[0]) or 1, int(down.shape[2])).result()
        known = _probed[module] = state, found
        _unchecked.add(module)
    if _unchecked and module in _unchecked and _probe.check_scales(module):
        _unchecked.discard(module)
    return known[1]


def _traced_activation(module: Any, down: Tensor | QuantizedWeight) -> Activation:
    """Probes while torch.compile traces. The graph can be reused for any other module that has the same gate."""
    # Unlike `int`, this turns a symbolic size into a number.
    shape = [operator.index(size) for size in down.shape]
    kind, limit, alpha, numbers = module._expertway_probe(shape)
    # These lines are here for the guards that they leave: on every number, and on all else that the gate reads.
    for name, value in numbers:
        if getattr(module, name) != value:
            raise RuntimeError(f"`{name}` of an experts module was changed inside a compiled function")
    sample = torch.zeros(1, 2 * shape[2], dtype=torch.float32, device=down.device)
    (module._apply_gate if module.has_gate else module.act_fn)(sample)
    return Activation(kind, limit=limit, alpha=alpha)


@torch.compiler.assume_constant_result
def _expertway_probe(module: Any, down_shape: list[int]) -> Any:
    activation = _activation(module, torch.empty(down_shape, device="meta"))
    floats = tuple(item for item in _numbers(module) if isinstance(item[1], float) and item[1] == item[1])
    return activation.kind, activation.limit, activation.alpha, floats


# torch.compile gives such a function a real module only as the `self` of a method. A probe at load time would miss
# modules that are built alone, or whose gate is replaced later.
nn.Module._expertway_probe = _expertway_probe  # type: ignore[attr-defined]
ALL_EXPERTS_FUNCTIONS.register("expertway", _forward)
# FP8 modules consult a table of their own.
ALL_FP8_EXPERTS_FUNCTIONS.register("expertway", _forward)
watch_models()
count_held_weights()
allow_dequantize()
watch_peft()
