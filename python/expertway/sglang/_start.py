"""Offers the switch to SGLang, and acts on it as a process starts.

SGLang keeps the arguments as they were given, and resolves a view of them. In that view the switch becomes `auto`, so a
layer that stays with SGLang gets the runner that it would get without Expertway.
"""

import functools
from collections.abc import Callable
from typing import Any

from .._native import Error
from . import _seams
from ._switch import NAME, is_on


def _is_on_for_any(server_args: Any) -> bool:
    return is_on(server_args, for_draft=False) or is_on(server_args, for_draft=True)


def _resolve_as_auto(server_args: Any, first_step: Callable[[Any], None]) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    if _is_on_for_any(server_args) and server_args.use_ray:
        raise Error(
            "`--moe-runner-backend` is expertway, but with `--use-ray` SGLang loads no plugins in its schedulers; "
            "leave out one of the two"
        )
    for field in ("moe_runner_backend", "speculative_moe_runner_backend"):
        if getattr(server_args, field) == NAME:
            declare_resolution(server_args, NAME, **{field: "auto", f"_{field}_explicitly_set": False})
    first_step(server_args)


def _after_publishing(context: Any, server_args: Any, *, role: str, **unused: Any) -> None:
    """Only a scheduler builds layers, and only now does it know its arguments."""
    if role == "scheduler" and _is_on_for_any(server_args):
        _seams.check()
        from . import _layer

        _layer.install()


@functools.cache
def offer() -> None:
    from sglang.srt.arg_groups.choices import add_moe_runner_backend_choices
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    register_resolution_hook("validate_removed_options")(_resolve_as_auto)
    HookRegistry.register("sglang.srt.runtime_context.publish", _after_publishing, HookType.AFTER)
    add_moe_runner_backend_choices([NAME])
