"""Compares an engine's private interfaces with those that an integration was written for."""

import inspect
import pkgutil


def first_change(engine: str, arguments: dict[str, str]) -> str | None:
    """`arguments` has the names of all the arguments of each function, which is given as "module:name"."""
    for name, names in arguments.items():
        wanted = " ".join(names.split())
        try:
            found = " ".join(inspect.signature(pkgutil.resolve_name(name)).parameters)
        except (ImportError, AttributeError) as error:
            return f"this {engine} has no `{name}` ({error})"
        if found != wanted:
            return f"this {engine}'s `{name}` takes ({found}) and not ({wanted})"
    return None
