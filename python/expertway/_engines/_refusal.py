"""Leaves a layer to its engine."""

MOST_EXPERTS, MOST_SLOTS = 2048, 32


class Refusal(Exception):
    """Says why a layer stays with the engine."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)
