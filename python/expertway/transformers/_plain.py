"""Gives quantised modules the plain parameters that transformers would have built: decoded ones, or stand-ins."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from .._arguments import require_float
from .._native import Error
from ..nn._held import HeldLinear, HeldWeight
from ._probe import NAME, STACKS, WEIGHTS, has_experts, is_fp8, is_low_bit, runs
from ._quantizer import _require_expertway

# Every experts class of transformers registers its parameters in this order, by which PEFT names their adapters.
_ORDER = ["weight", *STACKS]


class StandIn(nn.Parameter):
    """Has the shape, type and device of a quantised weight's values. It takes no memory, and reads as NaN."""


def is_quantised(module: Any) -> bool:
    """Whether Expertway runs this very module on quantised weights, even if stand-ins have their places now."""
    stands_in = any(isinstance(parameter, StandIn) for parameter in module._parameters.values())
    return stands_in or is_low_bit(module) or (is_fp8(module) and runs(module))


def stand_in(module: Any, name: str) -> StandIn:
    w = getattr(module, name)
    shape = list(w.shape)
    if isinstance(w, HeldWeight) and has_experts(module):
        # Its `shape` counts only this rank's experts.
        shape = [len(w.data), *(reversed(shape[1:]) if module.is_transposed else shape[1:])]
    dtype = w.dtype if w.dtype.itemsize > 1 else getattr(module.config, "dtype", None) or torch.bfloat16
    nan = torch.full((), torch.nan, dtype=dtype, device=w.device)
    return StandIn(nan.expand(shape), getattr(w, "requires_grad", False))


@contextlib.contextmanager
def stand_ins(model: nn.Module) -> Iterator[None]:
    """For a while, `model` has the classes and parameters of one that is not quantised. It must not be run."""
    before = [(module, type(module), module._parameters, module._modules) for module in model.modules()]
    before = [state for state in before if is_quantised(state[0])]
    try:
        for module, *_ in before:
            names = _held(module) or [name for name in WEIGHTS if name in module._parameters]
            _replace(module, {name: stand_in(module, name) for name in names})
        yield
    finally:
        for module, cls, parameters, children in before:
            for name, parameter in parameters.items():
                if parameter is not None:
                    parameter.requires_grad_(module.get_parameter(name).requires_grad)
            module.__class__, module._parameters, module._modules = cls, parameters, children


def allow_dequantize() -> None:
    """Makes transformers' `model.dequantize()` decode the weights that Expertway holds."""
    base: Any = PreTrainedModel
    own = base.dequantize

    @functools.wraps(own)
    def dequantize(self: Any, dtype: torch.dtype | None = None) -> Any:
        if not any(map(is_low_bit, self.modules())):
            return own(self, dtype)
        _decode(self, dtype if dtype is None else require_float(dtype))
        return self

    base.dequantize = dequantize


def _decode(model: Any, dtype: torch.dtype | None) -> None:
    if any(hasattr(module, "_expertway_layer") for module in model.modules()):
        raise Error("experts that are spread over ranks cannot be decoded in place; load the model without `ep`")
    trains = not hasattr(model, "peft_config")
    for module in list(filter(is_low_bit, model.modules())):
        weights = {name: getattr(module, name).weight.dequantize(dtype) for name in _held(module)}
        if getattr(module, "is_transposed", False):
            weights = {name: w.mT.contiguous() for name, w in weights.items()}
        _replace(module, {name: nn.Parameter(w, trains) for name, w in weights.items()})
        vars(module).pop("input_format", None)
        for key in [key for key, hook in module._forward_pre_hooks.items() if hook is _require_expertway]:
            del module._forward_pre_hooks[key]
    # The loader set these so that transformers alone would refuse the saved model.
    vars(model.config).pop("quantization_config", None)
    if vars(model.config).get("experts_implementation") == NAME:
        del model.config.experts_implementation
    model._weight_conversions = None


def _held(module: nn.Module) -> list[str]:
    return [name for name, child in module._modules.items() if isinstance(child, HeldWeight)]


def _replace(module: Any, weights: dict[str, Any]) -> None:
    """Leaves the module's old dictionaries as they were, so that they can be put back."""
    parameters = module._parameters | weights
    module._parameters = {name: parameters[name] for name in _ORDER if name in parameters} | parameters
    module._modules = {name: child for name, child in module._modules.items() if name not in weights}
    if isinstance(module, HeldLinear):
        module.__class__ = nn.Linear  # type: ignore[assignment]
