"""Runs the routed experts of SGLang's models, if its `--moe-runner-backend` is `expertway`.

SGLang imports this module in all its processes, whatever the switch says. So it imports neither PyTorch nor SGLang.
"""

import sys

from .._native import Error
from . import _seams, _start, _switch

__all__ = ["register"]


def register() -> None:
    """The entry point that SGLang calls as it starts. Calling it again changes nothing."""
    try:
        _seams.check_start()
    except Error as error:
        # SGLang would log an exception and go on, and then reject the switch without saying why.
        if _switch.is_in(sys.argv):
            raise SystemExit(f"expertway: {error}") from None
        return
    _start.offer()
