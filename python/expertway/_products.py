"""The matrix products that training is made of, on real tensors."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor


class Scaled(NamedTuple):
    """FP8 values, [..., rows, columns], and the float32 scales that restore them.

    There is a scale for each `block_rows` rows by 128 columns. A dimension of `scales` whose size is 1 is shared.
    """

    data: Tensor
    scales: Tensor
    block_rows: int
