"""Gives each of SGLang's MoE layers Expertway's method as it is built, or else builds it as SGLang would."""

import functools
import inspect
import logging
import pkgutil
from collections.abc import Callable
from typing import Any

from sglang.srt.layers.moe.moe_runner.runner import register_moe_runner_core
from sglang.srt.layers.moe.utils import is_draft_moe_model
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_parallel, get_server_args

from .._engines._refusal import Refusal
from .._engines._report import Report
from . import _refusals, _seams, _switch
from ._method import Method
from ._runner import BACKEND, Core, chosen

_logger = logging.getLogger(__package__)
_report = Report("SGLang", _logger)


def _is_on() -> bool:
    return _switch.is_on(get_server_args(), is_draft_moe_model())


def _build(initialize: Callable[..., None], layer: Any, *args: Any, **options: Any) -> None:
    if not _is_on():
        return initialize(layer, *args, **options)
    given = inspect.signature(initialize).bind(layer, *args, **options)
    given.apply_defaults()
    name = given.arguments["prefix"] or f"layers.{given.arguments['layer_id']}.experts"
    before = dict(vars(layer))
    try:
        _refusals.check_settings()
        _refusals.check_model(layer, given.arguments)
        method = given.arguments["quant_method"] = Method(given.arguments["use_weight_loader_fused"])
        with chosen(BACKEND):
            initialize(*given.args, **given.kwargs)
        return _report.note(name, True, method.description)
    except Refusal as refusal:
        _report.note(name, False, str(refusal))
    # A refusal can come once the parameters exist. SGLang's runner may lay them out otherwise, so it starts afresh.
    vars(layer).clear()
    vars(layer).update(before)
    initialize(layer, *args, **options)


def report() -> None:
    """Each pipeline stage has its own lines."""
    _report.flush(aloud=get_parallel().tp_rank == 0)


def _after_building(model: Any, *unused: Any, **options: Any) -> None:
    if not _report and _is_on() and get_parallel().tp_rank == 0:
        _logger.warning("Expertway finds none of SGLang's MoE layers in %s.", type(model).__name__)
    report()


@functools.cache
def install() -> None:
    register_moe_runner_core(BACKEND.value, Core)
    for target, hook, kind in (
        ("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__", _build, HookType.AROUND),
        ("sglang.srt.model_loader.loader._initialize_model", _after_building, HookType.AFTER),
    ):
        original = pkgutil.resolve_name(target)
        HookRegistry.register(target, hook, kind)
        HookRegistry.apply_hooks()
        # The registry only logs a failure, and passes over a target that it has patched before.
        if pkgutil.resolve_name(target) is original:
            raise _seams.unfit(f"`{target}` cannot be hooked, perhaps because another plugin has hooked it")
