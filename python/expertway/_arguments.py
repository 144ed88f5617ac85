"""Checks of arguments that several packages make. Each error names the argument, and says what would work."""

import math
import operator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ._runtime._tensors import FLOATS


def require_type(name: str, value: Any, kind: Any, wanted: str) -> Any:
    """The error shows only the type of `value`, which may be large or secret."""
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` is of type {type(value).__name__}, but must be {wanted}")
    return value


def require_option(name: str, value: Any, kind: Any, wanted: str = "") -> Any:
    """The error shows `value` itself."""
    if not isinstance(value, kind):
        raise TypeError(f"`{name}` is {value!r}, but must be {wanted or f'of type {kind.__name__}'}")
    return value


def require_integer(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"`{name}` is {value!r}, but must be an integer")
    return operator.index(value)


def require_count(name: str, value: Any) -> int:
    if not 0 < (count := require_integer(name, value)) < 2**63:
        raise ValueError(f"`{name}` is {value}, but must be above 0 and fit in 64 bits")
    return count


def require_magnitude(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"`{name}` is {value!r}, but must be a number")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"`{name}` is {value}, but must be finite and not negative")
    return float(value)


def require_float(dtype: Any) -> torch.dtype:
    if dtype not in FLOATS:
        raise TypeError(f"`dtype` is {dtype!r}, but must be torch.bfloat16, torch.float16 or torch.float32")
    return dtype


def require_tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...] = ()) -> None:
    """No `dtypes` means any."""
    require_type(name, value, Tensor, "a tensor")
    if dtypes and value.dtype not in dtypes:
        raise TypeError(f"`{name}` is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")
