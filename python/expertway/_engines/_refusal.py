"""Leaves a layer to its engine."""

import inspect
import traceback


class Refusal(Exception):
    """Says why a layer stays with the engine."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


def building_modules(package: str) -> list[str]:
    """The modules of `package` that are on the stack, innermost first, by their names within it."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [name.removeprefix(f"{package}.") for name in modules if name.startswith(f"{package}.")]
