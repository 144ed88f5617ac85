"""Ids by which ranks notice that they are calling different layers, even of the same shape."""

import itertools
from collections import Counter
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from .._runtime import _streams

# The number of a checkpoint's layer is its index plus a multiple of the first. Those of new layers and of `shard`'s
# weights start at the second, and those of plain weights are below it.
_LOADED, _MADE = 1_000_000, 500_000


class LayerIds:
    """Numbers the layers of a group alike on all ranks. A layer is known by the memory of its first weight."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._loads = device, Counter[int]()
        self._made, self._arrivals = itertools.count(), itertools.count()
        self._numbers: WeakKeyDictionary[torch.UntypedStorage, dict[int, int]] = WeakKeyDictionary()

    def loaded(self, index: int) -> int:
        """The number of a checkpoint's layer `index`, whatever the order in which a rank loads its layers."""
        self._loads[index] += 1
        return (self._loads[index] * _LOADED + index) % 2**32

    def new(self) -> int:
        """The next number for a new layer or a weight of `ExpertGroup.shard`."""
        return _MADE + next(self._made) % _MADE

    def made(self, weight: Tensor) -> None:
        """Numbers a weight of `ExpertGroup.shard` in the order of their making, unless it has a number."""
        number = self.new()
        self.assign(weight, self._known(weight) or number)

    def assign(self, weight: Tensor, number: int) -> None:
        self._numbers.setdefault(weight.untyped_storage(), {})[int(weight.storage_offset())] = number

    def number(self, weight: Tensor) -> int:
        """Other weights count in the order of their first calls. Those calls get 0, which agrees with any number."""
        if not weight.numel():
            return 0
        # Ranks need not capture the same graphs.
        if not (number := self._known(weight)) and not _streams.is_capturing(self._device):
            self.assign(weight, 1 + next(self._arrivals) % (_MADE - 1))
        return number

    def _known(self, weight: Tensor) -> int:
        return self._numbers.get(weight.untyped_storage(), {}).get(int(weight.storage_offset()), 0)
