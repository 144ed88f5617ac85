"""The function between an expert's two GEMMs."""

from dataclasses import KW_ONLY, dataclass

import torch

from .. import _native
from .._pickles import public


@public
@dataclass(frozen=True)
class Activation:
    """What an expert applies to its first projection.

    ``kind`` is a name such as ``"swiglu"``. ``limit`` bounds a gated kind's gate and up values, and ``alpha`` is for a
    kind whose formula has one. ``None`` leaves each at the kind's default. The API reference has every formula.
    """

    kind: str
    _: KW_ONLY
    limit: float | None = None
    alpha: float | None = None

    def __post_init__(self) -> None:
        # The compiler cannot trace into the native module. The operation repeats the check when it runs.
        if torch.compiler.is_compiling():
            return
        if not isinstance(self.kind, str):
            raise TypeError(f"`kind` is {self.kind!r}, but must be a string such as 'swiglu'")
        for name, value in (("limit", self.limit), ("alpha", self.alpha)):
            if not isinstance(value, (int, float, type(None))):
                raise TypeError(f"`{name}` is {value!r}, but must be a number or None")
        _native.Activation((self.kind, self.limit, self.alpha))
