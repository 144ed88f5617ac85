"""Runs PEFT's LoRA on Expertway's experts and quantised linears.

PEFT keeps its own layers, and so its names, files and methods. While it adds an adapter, it is shown the model that
transformers would have built. Its layers then hand their factors to `ew.experts`, and make no merged weight.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor, nn

from .._native import Error
from .._ops._lora import LoRA
from . import _plain
from ._adopted import is_adopted
from ._counting import held_values
from ._probe import WEIGHTS, has_experts, is_fp8, is_low_bit, runs

_OLDEST = (0, 22)
# These values of `init_lora_weights` neither read nor change the weight.
_STACK_INITS = (True, False, "gaussian", "eva")
_LINEAR_INITS = (*_STACK_INITS, "nora", "orthogonal")


def watch_peft() -> None:
    """Wraps some of PEFT's methods, which do as before for a model that does not use Expertway."""
    try:
        import peft
        from peft.tuners.tuners_utils import BaseTuner
    except Exception:
        # PEFT is missing or broken. Whoever needs it will get the same error.
        return
    wrappers: dict[str, Callable[..., Any]] = {
        "tuners.tuners_utils.BaseTuner.inject_adapter": _inject,
        "tuners.tuners_utils.BaseTuner._check_merge_allowed": _check_merges,
        "tuners.lora.ParamWrapper.forward": _forward,
        "tuners.lora.ParamWrapper.get_param": _get_param,
        "tuners.lora.ParamWrapper.merge": _merge,
        "tuners.lora.Linear.merge": _merge,
        "utils.other.AuxiliaryTrainingWrapper.__init__": _train_whole,
        "PeftModel.get_nb_trainable_parameters": _count,
    }
    if Version(peft.__version__).release < _OLDEST or not all(_find(peft, path) for path in wrappers):
        _wrap(BaseTuner, "inject_adapter", functools.partial(_inject_unsupported, peft.__version__))
        return
    for path, wrapper in wrappers.items():
        owner, _, name = path.rpartition(".")
        _wrap(_find(peft, owner), name, wrapper)


def _find(root: Any, path: str) -> Any:
    return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), root)


def _wrap(cls: Any, name: str, wrapper: Callable[..., Any]) -> None:
    own = getattr(cls, name)

    @functools.wraps(own)
    def method(self: Any, *args: Any, **options: Any) -> Any:
        return wrapper(own, self, *args, **options)

    setattr(cls, name, method)


def _has_quantised(module: nn.Module) -> bool:
    return any(map(_plain.is_quantised, module.modules()))


def _inject_unsupported(version: str, own: Any, tuner: Any, model: nn.Module, *args: Any, **options: Any) -> Any:
    if _has_quantised(model):
        raise Error(f'PEFT {version} cannot adapt quantised weights on Expertway; pip install "peft==0.22.*"')
    with _stock_layouts(model):
        return own(tuner, model, *args, **options)


def _inject(own: Any, tuner: Any, model: nn.Module, adapter_name: str, *args: Any, **options: Any) -> Any:
    if not any(runs(module) or is_low_bit(module) or is_adopted(module) for module in model.modules()):
        return own(tuner, model, adapter_name, *args, **options)
    if (layers := getattr(tuner.peft_config[adapter_name], "layer_replication", None)) and _has_quantised(model):
        raise Error(f"`layer_replication` is {layers}, but layers with quantised weights cannot be copied; pass None")
    create = tuner._create_and_replace

    def checked_create(config: Any, name: str, target: nn.Module, *place: Any, **more: Any) -> Any:
        _check_target(config, target, more.get("current_key"), more.get("parameter_name"))
        return create(config, name, target, *place, **more)

    tuner._create_and_replace = checked_create
    try:
        with _plain.stand_ins(model), _stock_layouts(model):
            return own(tuner, model, adapter_name, *args, **options)
    finally:
        del tuner._create_and_replace


@contextlib.contextmanager
def _stock_layouts(model: nn.Module) -> Iterator[None]:
    """PEFT shapes an adapter by `is_transposed`, which Llama 4's experts have only on Expertway."""
    modules: list[Any] = [each for each in model.modules() if is_adopted(each) and vars(each).get("is_transposed")]
    for module in modules:
        module.is_transposed = False
    try:
        yield
    finally:
        for module in modules:
            module.is_transposed = True


def _check_target(config: Any, target: Any, key: str | None, parameter: str | None) -> None:
    """Refuses what would train nothing, or would read a stand-in."""
    base = target.get_base_layer() if hasattr(target, "get_base_layer") else target
    is_stack = parameter in WEIGHTS and has_experts(base)
    if not (_has_quantised(base) or (is_stack and runs(base))):
        return
    if config.peft_type != "LORA":
        raise Error(
            f"`{key}` is quantised, and so takes a LoraConfig but no {type(config).__name__}. Leave it out of the "
            "targets, or call model.dequantize() first."
        )
    if parameter is not None and not is_stack:
        if parameter.endswith("bias"):
            return
        remedy = "name the experts' weights" if has_experts(base) else "name its module in `target_modules`"
        raise Error(f"`target_parameters` matches `{key}`, which is quantised or a scale; {remedy} instead")
    init, inits = config.init_lora_weights, _STACK_INITS if is_stack else _LINEAR_INITS
    if (init.lower() if isinstance(init, str) else init) not in inits:
        raise Error(f"`init_lora_weights` is {init!r}, but for `{key}` must be one of {', '.join(map(repr, inits))}")
    variants = [field.name for field in dataclasses.fields(config) if field.metadata.get("is_lora_variant")]
    for name in (*variants, "use_qalora"):
        if value := getattr(config, name):
            raise Error(f"`{name}` is {value!r}, but Expertway runs only plain LoRA on `{key}`; leave it out")


def _train_whole(own: Any, wrapper: Any, module_to_save: nn.Module, *args: Any, **options: Any) -> None:
    if any(hasattr(module, "_expertway_layer") for module in module_to_save.modules()):
        raise Error(
            f"`modules_to_save` matches a {type(module_to_save).__name__} whose experts are spread over ranks, and so "
            "cannot be copied. Give them an adapter instead."
        )
    if _has_quantised(module_to_save):
        raise Error(
            f"`modules_to_save` or `trainable_token_indices` matches a {type(module_to_save).__name__} whose weights "
            "are quantised, and so cannot be trained. Give it an adapter instead, or call model.dequantize() first."
        )
    own(wrapper, module_to_save, *args, **options)


def _forward(own: Any, layer: Any, x: Tensor, *args: Any, **options: Any) -> Any:
    """A module has one such layer around it for each adapted weight. Each adds its term to a keyword argument."""
    base, name = layer.get_base_layer(), layer.parameter_name
    is_ours = name in WEIGHTS and has_experts(base) and (runs(base) or is_low_bit(base))
    # In the last three cases, PEFT passes the call on as it is, or refuses it.
    if not is_ours or layer.disable_adapters or layer.merged or options.get("adapter_names") is not None:
        return own(layer, x, *args, **options)
    if terms := [_term(layer, base, adapter) for adapter in layer.active_adapters if adapter in layer.lora_A]:
        options["lora"] = _with_term(options.get("lora"), name, *(terms[0] if len(terms) == 1 else _joined(terms)))
    return layer.base_layer(x, *args, **options)


def _term(layer: Any, base: Any, adapter: str) -> tuple[Tensor, Tensor, float]:
    """Views of an adapter's weights as the `a` and `b` of `ew.LoRA`, and its scale."""
    a = layer.lora_A[adapter].weight.unflatten(0, (layer.num_experts, -1))
    b = layer.lora_B[adapter].weight.unflatten(1, (-1, layer.num_experts)).permute(2, 0, 1)
    # Every rank has the whole adapter, like any other parameter that DDP averages.
    if spread := getattr(base, "_expertway_layer", None):
        own = spread.ep.local_experts
        a, b = a[own.start : own.stop], b[own.start : own.stop]
    # PEFT has taken inputs for outputs in Llama 4, and so learns the transposed product.
    if layer._did_swap_in_out_features == base.is_transposed:
        a, b = b.mT, a.mT
    return a, b, layer.scaling[adapter]


def _joined(terms: list[tuple[Tensor, Tensor, float]]) -> tuple[Tensor, Tensor, float]:
    """A sum of terms is one term, whose rank is the sum of theirs."""
    return torch.cat([a for a, _, _ in terms], dim=1), torch.cat([b * scale for _, b, scale in terms], dim=2), 1.0


def _with_term(lora: Any, name: str, a: Tensor, b: Tensor, scale: float) -> LoRA:
    """`lora` is None, or has the term of the other projection."""
    if name == "down_proj":
        return LoRA(gate_up=lora and lora.gate_up, down=(a, b), scale=(lora.scale[0] if lora else scale, scale))
    return LoRA(gate_up=(a, b), down=lora and lora.down, scale=(scale, lora.scale[1] if lora else scale))


def _get_param(own: Any, layer: Any) -> Any:
    """PEFT casts an adapter to the type of this, which must therefore not be FP8."""
    base, name = layer.get_base_layer(), layer.parameter_name
    return _plain.stand_in(base, name) if name in WEIGHTS and is_fp8(base) and runs(base) else own(layer)


def _check_merges(own: Any, tuner: Any) -> None:
    """Refuses before any layer has been merged."""
    for layer in tuner.model.modules():
        if "lora_A" in layer._modules:
            _require_mergeable(layer)
    own(tuner)


def _merge(own: Any, layer: Any, *args: Any, **options: Any) -> None:
    _require_mergeable(layer)
    own(layer, *args, **options)


def _require_mergeable(layer: Any) -> None:
    base, name = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    if layer.lora_A and hasattr(base, "_expertway_layer"):
        raise Error("an adapter cannot be merged into experts that are spread over ranks; load the model without `ep`")
    if layer.lora_A and _plain.is_quantised(base) and not name.endswith("bias"):
        remedy = "Call" if is_low_bit(base) else "Load the model with expertway.transformers.from_pretrained, and call"
        raise Error(
            "an adapter cannot be merged into quantised weights, since rounding them again would lose much of it. "
            f"{remedy} model.dequantize() first, or keep the adapter unmerged."
        )


def _count(own: Any, model: Any) -> tuple[int, int]:
    trainable, total = own(model)
    return trainable, total + held_values(model)
