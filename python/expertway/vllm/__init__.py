"""Runs the routed experts of vLLM's models, if EXPERTWAY_VLLM=1.

vLLM imports this module in all its processes, whatever the switch says. So it imports neither PyTorch nor vLLM.
"""

import os

__all__ = ["register"]

_SWITCH = "EXPERTWAY_VLLM"


def register() -> None:
    """The entry point that vLLM calls as it starts. Calling it again changes nothing."""
    value = os.environ.get(_SWITCH, "")
    if value in ("", "0"):
        return
    if value != "1":
        raise ValueError(f"`{_SWITCH}` is {value!r}, but must be 1 to use Expertway in vLLM, or else 0 or unset")
    from . import _seams

    _seams.check()
    from . import _layer

    _layer.install(_SWITCH)
