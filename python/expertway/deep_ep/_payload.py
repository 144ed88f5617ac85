"""Rows that a dispatch only copies: of any type, and with or without scales."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import _kernels, _native
from . import _checks
from ._checks import ArgumentError
from ._order import Order

Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]
# The native exchange moves rows of this type as they are, whatever their bytes hold.
BYTES = torch.float8_e4m3fn


def first_of(x: Any) -> Any:
    return x[0] if isinstance(x, tuple | list) and x else x


class Landing(NamedTuple):
    """Where a payload arrives."""

    result: Rows
    rows: _native.View
    scales: _native.View | None = None
    scale_block: int = 0


class Payload:
    def __init__(self, x: Any, device: torch.device, tokens: int | str = "tokens") -> None:
        is_pair = isinstance(x, tuple | list)
        if is_pair and len(x) != 2:
            raise ArgumentError(f"`x` has {len(x)} parts, but must be a tensor or a pair of rows and scales")
        self.data = _checks.tensor("x", first_of(x), device, (), (tokens, "hidden"))
        self.tokens, self.hidden = self.data.shape
        if not (row_bytes := self.hidden * self.data.element_size()) or row_bytes % 8:
            raise ArgumentError(f"`x` has rows of {row_bytes} bytes, but must have a positive multiple of 8")
        self.scales = _checks.tensor("x[1]", x[1], device, _checks.SCALES, (self.tokens, "scales")) if is_pair else None
        # Where it can, it keeps its own type, so that ranks which differ in that are told.
        keeps_type = not is_pair and self.data.dtype in _checks.HALVES and self.hidden % 8 == 0
        self._sent_as = self.data.dtype if keeps_type else BYTES

    def read(self, order: Order) -> tuple[_native.View, _native.View | None]:
        scales = None if self.scales is None else order.read("x[1]", self.scales, dtype=torch.float32)
        return order.read("x", self.data, _kernels._rows, self._sent_as), scales

    def land(self, order: Order, rows: int, by_column: bool = False) -> Landing:
        data = order.empty((rows, self.hidden), self.data.dtype)
        view = order.describe("recv_x", data, self._sent_as)
        if self.scales is None:
            return Landing(data, view)
        count, block = self.scales.shape[1], _checks.up(rows, 4) if by_column else 0
        scales = order.empty((block or rows, count), self.scales.dtype)
        result = scales.as_strided((rows, count), (1, block)) if by_column else scales
        return Landing((data, result), view, order.describe("scales", scales, torch.float32), block)
