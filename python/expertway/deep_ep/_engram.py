"""Engram: a table in host memory, of which each rank writes a shard, and any rank reads rows."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .. import _native
from .._runtime import _streams, _tensors
from . import _checks
from ._checks import CPU, MIB, ArgumentError, require, up
from ._link import Link
from ._runtime import Owner
from ._stream_scope import AT_ONCE, StreamScope

_ENGRAM = "Engram"
_MAX_ROW_BYTES = 2**20


@dataclass
class _Table:
    link: Link
    entries: int
    row_bytes: int
    dtype: torch.dtype = torch.bfloat16
    scales: Tensor | None = None
    readers: dict[torch.device, _native.Table] = field(default_factory=dict)

    def on(self, device: torch.device) -> _native.Table:
        if device not in self.readers:
            context = _tensors.execution_context(-1 if device == CPU else device.index)
            self.readers[device] = _native.Table(self.link.native, context, self.entries, self.row_bytes)
        return self.readers[device]


class Engram(Owner):
    num_ranks: int
    _table_bytes: int
    _table: _Table | None = None

    @staticmethod
    def get_engram_storage_size_hint(
        num_entries: int, hidden: int, num_max_tokens_per_rank: int, dtype: torch.dtype = torch.bfloat16
    ) -> tuple[int, int]:
        """The buffer's bytes on the GPU and on the host."""
        row_bytes = up(_checks.integer("hidden", hidden) * dtype.itemsize, 32)
        fetched = _checks.integer("num_max_tokens_per_rank", num_max_tokens_per_rank)
        return up(row_bytes * fetched, 2 * MIB), up(row_bytes * _checks.integer("num_entries", num_entries), 2 * MIB)

    @torch.compiler.disable
    def engram_write(self, storage: Tensor, sf: Tensor | None = None) -> None:
        """Every rank gives its shard, [entries, hidden], at once. FP8 needs `sf`, the scales of all ranks' rows."""
        runtime = self._live()
        runtime.require_one_node("engram_write")
        runtime.synchronize()
        runtime.ranks.agree(lambda: (self._check_shard(storage, sf), None))
        sizes = len(storage), storage[0].nbytes
        try:
            if self._table is None or (self._table.entries, self._table.row_bytes) != sizes:
                link = runtime.latest.get(_ENGRAM) or runtime.join(_ENGRAM, CPU, self._table_bytes)
                self._close_table()
                self._table = _Table(link, *sizes)
            self._table.dtype, self._table.scales = storage.dtype, sf
            address = self._table.on(runtime.ranks.home).own_shard
            _tensors.host_bytes(address, storage.nbytes).view(storage.dtype).view(storage.shape).copy_(storage.detach())
            runtime.node_link.barrier()
        except BaseException as error:
            self._close_table()
            runtime.end(error)
            raise

    @torch.compiler.disable
    def engram_fetch(
        self, indices: Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = False
    ) -> Callable[[], tuple[Tensor, Tensor | None]]:
        """Starts reading the rows that `indices`, [T, J], names. The result gives them, [T, J * hidden], and scales."""
        device, table = self._live().device_of(indices), self._table
        if table is None:
            raise ArgumentError("there is no table to fetch from; call `engram_write` first")
        tokens, each = _checks.tensor("indices", indices, device, _checks.INDICES, ("tokens", "rows")).shape
        scope = StreamScope(indices.get_device(), None, AT_ONCE)
        data = scope.empty((tokens, each * table.row_bytes // table.dtype.itemsize), table.dtype)
        scales, scale_views = None, None
        if table.scales is not None:
            count = each * _checks.tensor("sf", table.scales, device, (), None).shape[1]
            if use_tma_aligned_col_major_sf:
                pitch = up(tokens, 4)
                scales = scope.empty((count, pitch), table.scales.dtype).as_strided((tokens, count), (1, pitch))
            else:
                scales = scope.empty((tokens, count), table.scales.dtype)
            scale_views = (
                scope.read("sf", table.scales, dtype=torch.int32),
                scope.describe("sf", scales.view(torch.int32)),
            )
        with scope:
            views = scope.read("indices", indices), scope.describe("data", data, torch.uint8)
            table.on(device).fetch(scope.context, views, scale_views)
        mark = None if device == CPU else _streams.Mark(device)

        @torch.compiler.disable
        def wait() -> tuple[Tensor, Tensor | None]:
            if mark is not None:
                mark.hand_over((data, scales))
            return data, scales

        return wait

    def _check_shard(self, storage: Tensor, sf: Tensor | None) -> dict[str, object]:
        device, dtypes = self._live().device_of(storage), (*_checks.HALVES, torch.float8_e4m3fn)
        entries, hidden = _checks.tensor("storage", storage, device, dtypes, ("entries", "hidden")).shape
        _checks.integer("len(storage)", entries, most=(2**31 - 1) // self.num_ranks)
        _checks.integer("storage[0].nbytes", hidden * storage.element_size(), 8, _MAX_ROW_BYTES, 8)
        require(
            storage.nbytes <= self._table_bytes,
            f"`storage` has {storage.nbytes} bytes, but `num_cpu_bytes` is {self._table_bytes}; raise it",
        )
        require((sf is not None) == (storage.element_size() == 1), "`sf` must be given exactly when `storage` is FP8")
        if sf is not None:
            _checks.tensor("sf", sf, device, _checks.SCALES, (self.num_ranks * entries, "scales"))
        return {"the shape of `storage`": [entries, hidden], "the type of `storage`": str(storage.dtype)}

    def _close_table(self) -> None:
        table, self._table = self._table, None
        for reader in table.readers.values() if table else ():
            reader.close()
