"""The signals of a GEMM that runs beside a low-latency combine, in SGLang's single-batch overlap."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from . import _checks
from ._checks import ArgumentError, require
from ._link import Link
from ._stream_scope import StreamScope

_WORDS, _MAX_THRESHOLD, _MAX_BLOCK_ROWS = (torch.int32, torch.uint32), 2**31 - 1, 2**20


class Signals(NamedTuple):
    """`values` is [local experts, blocks]. With `counts`, only blocks that have rows are signalled."""

    values: Tensor
    threshold: int
    counts: Tensor | None = None
    block_rows: int = 0

    def wait(self, link: Link, scope: StreamScope) -> None:
        """On the caller's stream, where the rows are copied if kernels cannot read them as they lie."""
        rows = None if self.counts is None else (scope.read("packed_recv_count", self.counts), self.block_rows)
        context = _tensors.execution_context(link.index)
        _native.wait_for_signals(link.native, context, scope.read("signals", self.values), rows, self.threshold)


def signals_of(
    device: torch.device, shape: Sequence[int], by_block: tuple[Any, Any, Any, Any], by_expert: tuple[Any, Any]
) -> Signals:
    """For rows of `shape`. DeepGEMM signals each block of an expert's rows, and FlashInfer each expert."""
    (comp_signal, counts, block_m, threshold), (src_signals, expected), (held, rows, _) = by_block, by_expert, shape
    require(
        (comp_signal is None) != (src_signals is None),
        "`overlap` is set, but needs exactly one of `comp_signal` and `src_signals`",
    )
    if src_signals is not None:
        values = _words("src_signals", src_signals, device, held, 1)
        return Signals(values, _checks.integer("src_signal_expect_value", expected, most=_MAX_THRESHOLD))
    block_rows = _checks.integer("block_m", block_m, most=_MAX_BLOCK_ROWS)
    return Signals(
        _words("comp_signal", comp_signal, device, held, -(-rows // block_rows)),
        _checks.integer("threshold", threshold, most=_MAX_THRESHOLD),
        _checks.tensor("packed_recv_count", counts, device, _checks.INT32, (held,)),
        block_rows,
    )


def _words(name: str, value: Any, device: torch.device, experts: int, blocks: int) -> Tensor:
    """The first signals, in place. SGLang makes room for the smallest blocks, before the GEMM chooses its own."""
    if not _checks.tensor(name, value, device, _WORDS, None).is_contiguous():
        raise ArgumentError(f"`{name}` has strides {list(value.stride())}, but must be contiguous")
    if value.numel() < experts * blocks:
        raise ArgumentError(
            f"`{name}` has {value.numel()} signals, but must have {blocks} for each of {experts} experts"
        )
    return value.view(-1)[: experts * blocks].view(torch.int32).view(experts, blocks)
