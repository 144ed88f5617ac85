"""All-gather in sessions, as dispatches that send every row to every rank."""

import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from ..distributed._options import Capacity, SendOptions
from . import _checks
from ._call import Call, Routing, barrier
from ._checks import MIB, ArgumentError, require, up
from ._elastic_exchange import ELASTIC
from ._payload import BYTES, BYTES_CODE, first_of
from ._ranks import group_size
from ._runtime import Owner
from ._stream_scope import Timing

Shapes: TypeAlias = Sequence[int] | Sequence[Sequence[int]]
# A tensor is cut into rows of a size between these. Where none divides it, it goes through a padded copy.
_LEAST_ROW_BYTES, _MOST_ROW_BYTES = 256, 4096
_RESULT_ALIGNMENT = 32


def _several(shapes: Any) -> bool:
    return len(shapes) > 0 and isinstance(shapes[0], (tuple, list))


class Gather(Owner):
    rank_idx: int
    num_ranks: int
    # The most bytes and gathers of a session, and how many of each the open one has used.
    _session_limits: tuple[int, int] | None = None
    _session_use: tuple[int, int] | None = None
    _session_space: Tensor | None = None

    @staticmethod
    def get_agrs_num_max_session_bytes(group: dist.ProcessGroup, shapes: Shapes, dtype: torch.dtype) -> int:
        """What the results of gathering one shape, or several, take up."""
        every: Any = shapes if _several(shapes) else [shapes]
        return sum(up(group_size(group) * math.prod(shape) * dtype.itemsize, _RESULT_ALIGNMENT) for shape in every)

    @staticmethod
    def get_agrs_buffer_size_hint(group: dist.ProcessGroup, num_max_session_bytes: int) -> int:
        return up(_checks.integer("num_max_session_bytes", num_max_session_bytes), 2 * MIB)

    def agrs_set_config(self, num_max_session_bytes: int, num_max_all_gathers_per_session: int) -> None:
        """Every rank sets the same limits at once, outside a session."""
        runtime = self._live()
        runtime.synchronize()

        def check() -> tuple[dict[str, object], tuple[int, int]]:
            require(self._session_use is None, "a session is open; close it first")
            size = _checks.integer("num_max_session_bytes", num_max_session_bytes)
            count = _checks.integer("num_max_all_gathers_per_session", num_max_all_gathers_per_session)
            return {"`num_max_session_bytes`": size, "`num_max_all_gathers_per_session`": count}, (size, count)

        self._session_limits, self._session_space = runtime.ranks.agree(check)[0], None
        self._space(runtime.latest[ELASTIC].device)

    def create_agrs_session(self) -> None:
        """Opens a session, whose results take the place of the last one's."""
        self._live()
        require(self._session_limits, "a session has no limits yet; call `agrs_set_config` first")
        require(self._session_use is None, "a session is open already; close it first")
        self._session_use = 0, 0

    def destroy_agrs_session(self) -> None:
        """Closes the session, and makes the current stream wait until every rank has."""
        self._open_session()
        self._session_use = None
        barrier(self._live(), ELASTIC, here=False)

    @contextmanager
    def agrs_new_session(self, enabled: bool = True) -> Iterator[None]:
        if not enabled:
            yield
            return
        self.create_agrs_session()
        try:
            yield
        finally:
            self.destroy_agrs_session()

    def agrs_get_inplace_tensor(self, shapes: Shapes, dtype: torch.dtype) -> Tensor | tuple[Tensor, ...]:
        """This rank's part of the next gather's results, for one shape or several."""
        every: Any = shapes if _several(shapes) else [shapes]
        results, _ = self._next_results(self._live().latest[ELASTIC].device, [(shape, dtype) for shape in every])
        own = tuple(result[self.rank_idx] for result in results)
        return own if _several(shapes) else own[0]

    @torch.compiler.disable
    def all_gather(self, t: Tensor | Sequence[Tensor]) -> tuple[Any, ...]:
        """Returns [ranks, *shape] for each tensor, and then a function that makes the current stream wait for them."""
        with Call(self._live(), ELASTIC, first_of(t)) as call:
            parts = [
                _checks.tensor("t", part, call.device, (), None) for part in (t if isinstance(t, Sequence) else [t])
            ]
            (_, gathers), (_, most) = self._open_session()
            require(
                gathers < most, f"the session has had {gathers} gathers, which is `num_max_all_gathers_per_session`"
            )
            results, end = self._next_results(call.device, [(part.shape, part.dtype) for part in parts])
            call.start(Timing(is_async=True, allocates_on_comm_stream=True)).tensors.extend(parts + results)
            for part, result in zip(parts, results, strict=True):
                if part.numel():
                    label = zlib.crc32(f"{part.numel()} {part.dtype}".encode())
                    self._gather(call, _bytes_of(part.detach().contiguous()), _bytes_of(result), label)
            self._session_use = end, gathers + 1
        return *results, call.event.current_stream_wait

    def _gather(self, call: Call, own: Tensor, whole: Tensor, label: int) -> None:
        scope, ranks, size = call.scope, self.num_ranks, len(own)
        width = math.gcd(size, _MOST_ROW_BYTES)
        if width < _LEAST_ROW_BYTES:
            padded = torch.nn.functional.pad(own, (0, -size % _LEAST_ROW_BYTES))
            gathered = scope.empty((ranks, len(padded)), torch.uint8)
            self._gather(call, padded, gathered.view(-1), label)
            whole.view(ranks, size).copy_(gathered[:, :size])
            return
        rows, counts = size // width, own.new_zeros(ranks, dtype=torch.int32)
        x = own.view(rows, width), BYTES_CODE, None
        # One dispatch sends a row to only so many ranks.
        for first in range(0, ranks, _checks.MAX_TOP_K):
            targets = range(first, min(first + _checks.MAX_TOP_K, ranks))
            goes, count = own.new_zeros(rows, ranks), ranks * rows * (self.rank_idx in targets)
            goes[:, targets.start : targets.stop] = 1
            extras = SendOptions(call.link.options, ranks, Capacity(rows, rows, count, count), label=label)
            outputs = _native.DispatchOutputs(scope.describe("out", whole.view(-1, width)[:count], BYTES))
            sent = call.dispatch(Routing(ELASTIC, call.device, rows, 0), x, extras, destinations=(goes, counts))
            sent.receive(scope, outputs)

    def _open_session(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """What it has used, and its limits."""
        if self._session_use is None or self._session_limits is None:
            raise ArgumentError("no session is open; call `create_agrs_session` first")
        return self._session_use, self._session_limits

    def _space(self, device: torch.device) -> Tensor:
        assert self._session_limits is not None
        if self._session_space is None or self._session_space.device != device:
            with torch.inference_mode(False):
                size = up(self._session_limits[0], _RESULT_ALIGNMENT)
                self._session_space = torch.empty(size, dtype=torch.uint8, device=device)
        return self._session_space

    def _next_results(
        self, device: torch.device, parts: Sequence[tuple[Sequence[int], torch.dtype]]
    ) -> tuple[list[Tensor], int]:
        """Their tensors, and the bytes that the session will then have used."""
        ((used, _), (most, _)), results = self._open_session(), []
        for shape, dtype in parts:
            end = used + self.num_ranks * math.prod(shape) * dtype.itemsize
            require(end <= most, f"the session would need {end} bytes, but `num_max_session_bytes` is {most}")
            results.append(self._space(device)[used:end].view(dtype).view(self.num_ranks, *shape))
            used = up(end, _RESULT_ALIGNMENT)
        return results, used


def _bytes_of(tensor: Tensor) -> Tensor:
    """Of a contiguous tensor."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
