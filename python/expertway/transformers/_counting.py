"""Makes `num_parameters()` include the weights that Expertway holds quantised, which are no `nn.Parameter`s."""

import functools
from typing import Any

from transformers import PreTrainedModel

from ..nn._held import HeldWeight


def held_values(model: Any) -> int:
    return sum(each.numel() for each in model.modules() if isinstance(each, HeldWeight))


def count_held_weights() -> None:
    base: Any = PreTrainedModel
    count = base.num_parameters

    @functools.wraps(count)
    def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **options: Any) -> int:
        return count(self, only_trainable, *args, **options) + (0 if only_trainable else held_values(self))

    base.num_parameters = num_parameters
