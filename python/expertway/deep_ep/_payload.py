"""Rows that a dispatch only copies: of any type, and with or without scales."""

from __future__ import annotations

import functools
import zlib
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._runtime._tensors import DTYPE_CODES
from . import _checks
from ._checks import ArgumentError

Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]
# The native exchange moves rows of this type as they are, whatever their bytes hold.
BYTES = torch.float8_e4m3fn
BYTES_CODE = DTYPE_CODES[BYTES]


def first_of(x: Any) -> Any:
    return x[0] if isinstance(x, (tuple, list)) and x else x


@functools.cache
def _label(*dtypes: torch.dtype) -> int:
    return zlib.crc32(str(dtypes).encode())


class Payload:
    """The native module reads the attributes by name, to allocate results like these rows."""

    scales: Tensor | None = None

    def __init__(self, x: Any, device: torch.device, tokens: int | str = "tokens") -> None:
        is_pair = isinstance(x, (tuple, list))
        if is_pair and len(x) != 2:
            raise ArgumentError(f"`x` has {len(x)} parts, but must be a tensor or a pair of rows and scales")
        data = _checks.tensor("x", x[0] if is_pair else x, device, (), (tokens, "hidden"))
        self.tokens, self.hidden = data.shape
        self.dtype = dtype = data.dtype
        self.row_bytes = row_bytes = self.hidden * dtype.itemsize
        if not row_bytes or row_bytes % 8:
            raise ArgumentError(f"`x` has rows of {row_bytes} bytes, but must have a positive multiple of 8")
        if is_pair:
            self.scales = _checks.tensor("x[1]", x[1], device, _checks.SCALES, (self.tokens, "scales"))
        keeps_type = not is_pair and dtype in _checks.HALVES and self.hidden % 8 == 0
        self.sent = data, DTYPE_CODES[dtype] if keeps_type else BYTES_CODE, self.scales
        # By this, ranks that would take each other's bytes for another type are told.
        self.label = _label(dtype, torch.float32 if self.scales is None else self.scales.dtype)
