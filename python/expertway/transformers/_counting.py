"""Makes `num_parameters()` include the weights that Expertway holds quantised, which are no `nn.Parameter`s."""

import functools
from typing import Any

from transformers import PreTrainedModel

from ..nn._held import HeldWeight


def count_held_weights() -> None:
    base: Any = PreTrainedModel
    count = base.num_parameters

    @functools.wraps(count)
    def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **options: Any) -> int:
        held = () if only_trainable else (each for each in self.modules() if isinstance(each, HeldWeight))
        return count(self, only_trainable, *args, **options) + sum(each.numel() for each in held)

    base.num_parameters = num_parameters
