"""Refuses the settings of a training framework, whose user has asked for Expertway by name."""

from typing import NoReturn

from .._native import Error


def refuse(name: str, value: object, wanted: str, reason: str) -> NoReturn:
    raise ValueError(f"`{name}` is {value!r}, but with Expertway's experts must be {wanted}: {reason}")


def require_multiple(name: str, size: int, step: int) -> None:
    if size % step:
        refuse(name, size, f"a multiple of {step}", "the kernels read whole vectors")


def require_release(framework: str, version: str, release: str) -> None:
    """Another release may have settings that nobody has checked, which would be ignored without a word."""
    if version.split(".")[:2] != release.split("."):
        raise Error(f"{framework} is version {version}, but Expertway's experts need {release}")
