"""Reads `--moe-runner-backend expertway`."""

from collections.abc import Sequence
from typing import Any

NAME = "expertway"


def is_in(command: Sequence[str]) -> bool:
    return f"moe-runner-backend {NAME}" in " ".join(command).replace("=", " ")


def is_on(server_args: Any, for_draft: bool) -> bool:
    """A draft model follows the target, unless it has a runner of its own."""
    return ((for_draft and server_args.speculative_moe_runner_backend) or server_args.moe_runner_backend) == NAME
