"""The options of an exchange that only `deep_ep` and backward passes use. The native module reads them by name."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .._native import ActivationSpec, View


class StepOptions(NamedTuple):
    masks: View | None = None
    waits: View | None = None
    one_round: bool = False


class Capacity(NamedTuple):
    """Upper bounds on what a dispatch receives, if its host does not wait for the counts."""

    batch: int
    likely_batch: int
    tokens: int
    rows: int
    expert_rows: int = 0


class SendOptions(NamedTuple):
    options: StepOptions | None = None
    experts: int | None = None
    capacity: Capacity | None = None
    rounding: int | None = None
    label: int = 0
    # Whether the scales of a cast are powers of two, and whether they are packed.
    scale_format: tuple[bool, bool] = (False, False)
    # What ranks compare of the layer that takes the rows.
    layer: int = 0
    activation: ActivationSpec | None = None
    # Whether the rows may be left for a pass of that layer to pull.
    defers_rows: bool = False


class CombineOptions(NamedTuple):
    options: StepOptions | None = None
    carried: tuple[View, View] | None = None
    selects: bool = False
    flat: bool = False
    by_node: bool = False
