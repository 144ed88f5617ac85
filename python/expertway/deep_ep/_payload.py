"""Rows that a dispatch only copies: of any type, and with or without scales."""

from __future__ import annotations

import functools
import zlib
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from ..distributed._options import RecvBuffers
from . import _checks
from ._checks import ArgumentError
from ._stream_scope import StreamScope

Rows: TypeAlias = Tensor | tuple[Tensor, Tensor]
# The native exchange moves rows of this type as they are, whatever their bytes hold.
BYTES = torch.float8_e4m3fn


def first_of(x: Any) -> Any:
    return x[0] if isinstance(x, (tuple, list)) and x else x


@functools.cache
def _label(*dtypes: torch.dtype) -> int:
    return zlib.crc32(str(dtypes).encode())


class Payload:
    received: tuple[Rows, Tensor | None, Tensor | None]

    def __init__(self, x: Any, device: torch.device, tokens: int | str = "tokens") -> None:
        is_pair = isinstance(x, (tuple, list))
        if is_pair and len(x) != 2:
            raise ArgumentError(f"`x` has {len(x)} parts, but must be a tensor or a pair of rows and scales")
        self.data = _checks.tensor("x", first_of(x), device, (), (tokens, "hidden"))
        self.tokens, self.hidden = self.data.shape
        if not (row_bytes := self.hidden * self.data.element_size()) or row_bytes % 8:
            raise ArgumentError(f"`x` has rows of {row_bytes} bytes, but must have a positive multiple of 8")
        self.scales = _checks.tensor("x[1]", x[1], device, _checks.SCALES, (self.tokens, "scales")) if is_pair else None
        keeps_type = not is_pair and self.data.dtype in _checks.HALVES and self.hidden % 8 == 0
        self._sent_as = self.data.dtype if keeps_type else BYTES
        # By this, ranks that would take each other's bytes for another type are told.
        self.label = _label(self.data.dtype, torch.float32 if self.scales is None else self.scales.dtype)

    def read(self, scope: StreamScope) -> tuple[_native.View, _native.View | None]:
        scales = None if self.scales is None else scope.read("x[1]", self.scales, dtype=torch.float32)
        return scope.read("x", self.data, _tensors.readable_rows, self._sent_as), scales

    def allocate_recv(
        self,
        scope: StreamScope,
        rows: int,
        *,
        ids: tuple[int, ...] | None = None,
        weights: tuple[int, ...] | None = None,
        scale_block: int | None = None,
    ) -> RecvBuffers:
        """Sets `received`, with ids and weights of those shapes. With `scale_block`, scales lie column by column."""
        data = scope.empty((rows, self.hidden), self.data.dtype)
        x: Rows = data
        views: list[Any] = [scope.describe("recv_x", data, self._sent_as), None]
        if self.scales is not None:
            count = self.scales.shape[1]
            scales = scope.empty((scale_block or rows, count), self.scales.dtype)
            views[1] = scope.describe("scales", scales, torch.float32)
            x = data, scales if scale_block is None else scales.as_strided((rows, count), (1, scale_block))
        got_ids = scope.empty(ids, torch.int64) if ids else None
        got_weights = scope.empty(weights, torch.float32) if weights else None
        self.received = x, got_ids, got_weights
        views += [None if each is None else scope.describe("slots", each) for each in (got_ids, got_weights)]
        return RecvBuffers(*views)
