"""The options of native exchanges that only this package uses. The native module reads them by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .._native import View


class Watch(NamedTuple):
    masks: View | None = None
    waits: View | None = None
    one_round: bool = False


class Sending(NamedTuple):
    watch: Watch
    experts: int | None = None
    # Bounds on any rank's batch, on the tokens that arrive and on their rows, and each expert's rows or 0.
    room: tuple[int, int, int, int] | None = None
    rounding: int | None = None
    destinations: tuple[View, View] | None = None
    power_of_two: bool = False
    packed: bool = False


class Receiving(NamedTuple):
    tally: View | None = None
    rank_ends: View | None = None
    expert_ends: View | None = None
    spans: View | None = None
    source_tokens: View | None = None
    sources: View | None = None
    batch_stride: int = 0
    scale_block: int = 0
    all_weights: bool = False
    leaves_gaps: bool = False


class Summing(NamedTuple):
    watch: Watch
    ids: View | None = None
    carried: tuple[View, View] | None = None
    selects: bool = False
