"""Checks transformers' models as they are built, loaded and switched to Expertway.

transformers accepts any registered `experts_implementation` for any model, and tells the implementation nothing. So
three of its methods are wrapped.
"""

import functools
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedModel

from .._native import Error
from . import _adopted, _decoded, _order
from ._probe import NAME as NAME
from ._probe import has_experts, runs


def watch_models() -> None:
    _adopted.hook_classes()
    base: Any = PreTrainedModel
    post_init, load, switch = base.post_init, base._load_pretrained_model, base.set_experts_implementation

    @functools.wraps(post_init)
    def checked_post_init(self: Any) -> None:
        if _is_chosen(self.config):
            _adopted.adopt(self)
            if _is_complete():
                _check(self)
        post_init(self)

    @functools.wraps(load)
    def checked_load(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kw: Any
    ) -> Any:
        # By now a quantiser has replaced whatever modules it will.
        if _is_chosen(model.config):
            _check(model)
        # Whatever the implementation, since it can be switched to Expertway later.
        _order.settle(model, load_config.weight_mapping or (), state_dict, checkpoint_files or ())
        result = load(model, state_dict, checkpoint_files, load_config, *args, **kw)
        _decoded.note_faults(model, load_config.hf_quantizer, result[0].unexpected_keys)
        if _is_chosen(model.config):
            _decoded.require_sound(model)
        return result

    @functools.wraps(switch)
    def checked_switch(self: Any, experts_implementation: Any) -> None:
        given = experts_implementation
        chosen = NAME in (given.values() if isinstance(given, dict) else [given])
        if chosen:
            require_experts(self)
            _decoded.require_sound(self)
        switch(self, given)
        # transformers misses an adopted module, and one that has its own copy of the config.
        for module in filter(has_experts, self.modules()):
            own = given if isinstance(given, str) else None
            if isinstance(given, dict) and _adopted.is_adopted(module):
                parts = (name for name in self.config.sub_configs if getattr(self.config, name) is module.config)
                own = given.get(next(parts, ""))
            if own == NAME or (own and runs(module)):
                module.config._experts_implementation = own
        if chosen:
            _check(self)

    base.post_init, base.set_experts_implementation = checked_post_init, checked_switch
    base._load_pretrained_model = staticmethod(checked_load)


def require_experts(model: Any) -> None:
    _adopted.adopt(model)
    if any(map(has_experts, model.modules())):
        return
    if others := idle_classes(model):
        reason = f"its experts ({others}) do not take an `experts_implementation`"
    else:
        reason = "it has no experts that take an `experts_implementation`"
    advice = 'Use experts_implementation="eager"'
    if getattr(model, "quantization_method", None) == "mxfp4":
        advice = "Load it with expertway.transformers.from_pretrained"
    raise Error(f"Expertway would run no part of {type(model).__name__}: {reason}. {advice}.")


def _is_chosen(config: Any) -> bool:
    parts = (getattr(config, name, None) for name in getattr(config, "sub_configs", ()))
    return getattr(config, "_experts_implementation", None) == NAME or any(map(_is_chosen, parts))


def _is_complete() -> bool:
    """Whether the model whose constructor is ending is whole: no other constructor and no loader will add to it.

    The parts of a model, such as a vision tower, inherit its implementation, and need have no experts.
    """
    constructors, frame = 0, inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "from_pretrained":
            return False
        constructors += frame.f_code.co_name == "__init__" and isinstance(frame.f_locals.get("self"), PreTrainedModel)
    return constructors == 1


def _idle_experts(module: Any, name: str = "") -> Iterator[Any]:
    """The outermost modules that hold routed experts, to judge by their names, and that Expertway does not run."""
    called = f"{name} {type(module).__name__}".lower()
    if has_experts(module):
        if not runs(module):
            yield module
    elif "experts" in called and "shared" not in called and not any(map(has_experts, module.modules())):
        yield module
    else:
        for child_name, child in module.named_children():
            yield from _idle_experts(child, child_name)


def idle_classes(model: Any) -> str:
    return ", ".join(sorted({type(module).__name__ for module in _idle_experts(model)}))


def _check(model: Any) -> None:
    require_experts(model)
    name, idle = type(model).__name__, idle_classes(model)
    if not any(map(runs, model.modules())):
        raise Error(
            f"Expertway would run no part of {name}: the setting does not reach its experts ({idle}). Pass "
            f'experts_implementation="{NAME}" for the whole model.'
        )
    if idle:
        warnings.warn(f"Expertway runs only some experts of {name}; {idle} stay with transformers", stacklevel=3)
