"""The function between an expert's two matrix products."""

from dataclasses import KW_ONLY, dataclass

import torch

from .. import _native
from .._pickles import public


@public
@dataclass(frozen=True)
class Activation:
    """What an expert applies to its first projection.

    With ``g = min(gate, limit)`` and ``u = clamp(up, -limit, limit)``, ``kind`` is one of:

    - ``"swiglu"``: ``silu(g) * u``
    - ``"swiglu_post_clamp"``: ``min(silu(gate), limit) * u``
    - ``"swiglu_oai"``: ``g * sigmoid(alpha * g) * (u + 1)``, by default with ``limit=7`` and ``alpha=1.702``
    - ``"geglu"``, ``"geglu_tanh"``: ``gelu(g) * u``, exact or by the tanh formula
    - ``"relu2"``: ``max(up, 0) ** 2``, with no gate

    Only ``swiglu_oai`` clamps by default, and only it takes ``alpha``.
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
            if not isinstance(value, int | float | None):
                raise TypeError(f"`{name}` is {value!r}, but must be a number or None")
        _native.check_activation((self.kind, self.limit, self.alpha))
