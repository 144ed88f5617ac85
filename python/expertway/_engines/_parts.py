"""The parameters that an engine's own method creates and loads, before it would repack them for a kernel."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._arguments import require_tensor
from .._native import Error
from ..quantization._quantized import QuantizedWeight
from ._refusal import Refusal, require

Weight = Tensor | QuantizedWeight

PREFIXES = ("w13_", "w2_")
GLOBAL_SCALES = ("weight_scale_2", "weight_global_scale")
# Checkpoints hold these, but they are no part of a weight. The scales serve only an engine's casts of the activations.
IGNORED = ("input_scale", "input_global_scale", "weight_shape")
_UNUSED = (*IGNORED, "g_idx_sort_indices")
# In E8M0, 2^-7.
_DUMMY_SCALE = 120


class Parts:
    """The parameters of `layer` whose names start with `prefix`, which is "w13_" or "w2_", by the rest of their names.

    With `dry_run`, each stands on the meta device for one expert.
    """

    engine: str
    # The rest of the name of the bias, which is no part of the weight.
    bias: str

    def __init__(self, layer: Any, prefix: str, dry_run: bool = False) -> None:
        self.layer, self.prefix, self.dry_run = layer, prefix, dry_run
        self.left = {
            name.removeprefix(prefix): parameter
            for name, parameter in layer.named_parameters(recurse=False)
            if name.startswith(prefix) and name != prefix + self.bias
        }
        # The whole names of those that were read: the codes, then the scales, then any others.
        self.taken: list[str] = []

    def sharding(self) -> tuple[int, int]:
        """The number of ranks that share I, and the share of each."""
        raise NotImplementedError

    def take(self, name: str, *dtypes: torch.dtype) -> Tensor:
        """The parameter, with outputs before inputs. No `dtypes` means any."""
        require(name in self.left, f"{self.engine}'s method has no parameter `{self.prefix}{name}`")
        parameter = self.left.pop(name)
        require_tensor(self.prefix + name, parameter, dtypes)
        self.taken.append(self.prefix + name)
        data = parameter.data[:1].to("meta") if self.dry_run else parameter.data
        return data.mT if getattr(parameter, "is_transposed", False) and data.dim() == 3 else data

    def skip(self, *names: str) -> None:
        for name in names:
            self.left.pop(name, None)

    def require_whole_groups(self, size: int) -> None:
        """Each rank gets an equal share of the scales, wherever their groups end."""
        ranks, inner = self.sharding()
        require(ranks == 1 or inner % size == 0, f"I is {inner} on a rank, which splits groups of {size} inputs")

    def require_unsplit_act_order(self) -> None:
        require(self.sharding()[0] == 1, "tensor parallelism splits the groups of act-order unevenly")

    def require_all_read(self) -> None:
        self.refuse_unapplied(self.prefix + name for name in self.left if name not in _UNUSED)

    @classmethod
    def refuse_unapplied(cls, parameters: Iterable[str]) -> None:
        names = ", ".join(parameters)
        require(not names, f"{cls.engine}'s method has parameters that Expertway would not apply: {names}")

    @classmethod
    def rehearse(
        cls, layer: Any, read: Callable[[Any], Weight], sizes: tuple[int, int, int], is_gated: bool, has_bias: bool
    ) -> Weight:
        """What `read` makes of `down` in a dry run. A layer that does not fit `sizes`, (E, H, I), is refused."""
        experts, hidden, inner = sizes
        shapes = [experts, 2 * inner if is_gated else inner, hidden], [experts, hidden, inner]
        for prefix, shape in zip(PREFIXES, shapes, strict=True):
            parts = cls(layer, prefix, dry_run=True)
            weight = parts._read_as(read, shape)
            parts._require_bias(shape[:2], has_bias)
        return weight

    def _read_as(self, read: Callable[[Any], Weight], shape: list[int]) -> Weight:
        try:
            weight = read(self)
        except (TypeError, ValueError) as error:
            raise Refusal(f"Expertway cannot read the parameters `{self.prefix}*`: {error}") from None
        found = [len(getattr(self.layer, self.taken[0])), *weight.shape[1:]]
        require(found == shape, f"`{self.taken[0]}` stands for a weight of shape {found}, but the layer needs {shape}")
        return weight

    def _require_bias(self, shape: list[int], has_bias: bool) -> None:
        bias = getattr(self.layer, name := self.prefix + self.bias, None)
        found = None if bias is None else list(bias.shape)
        require(
            found == shape or (found is None and not has_bias),
            f"the layer needs `{name}` to be {shape}, but {self.engine}'s method has {found}",
        )


def describe(weight: Weight, input_format: str | None) -> str:
    """A layer's format, as the log gives it."""
    format = weight.format if isinstance(weight, QuantizedWeight) else str(weight.dtype)
    return f"{format}, with FP8 activations on Hopper" if input_format else format


def make_dummy_valid(name: str, data: Tensor, group_size: Callable[[], int | None]) -> None:
    """Engines make dummy values for floats alone."""
    if name.endswith("weight_scale") and data.dtype == torch.uint8:
        data.fill_(_DUMMY_SCALE)
    elif name.endswith("g_idx") and data.numel():
        size = group_size() or -1
        data.copy_(torch.arange(data.shape[1]) // (size if size > 0 else data.shape[1]))


def require_one_act_order(engine: str, parameter: Tensor, loaded: Tensor, name: str, expert: int) -> None:
    """Sees the act-order of a gate or up projection on its way into `parameter`, which holds one for both."""
    first = vars(parameter).setdefault("_orders", {}).setdefault(expert, loaded.cpu().clone())
    if not torch.equal(first, loaded.cpu()):
        raise Error(
            f"in `{name}`, the gate and up of expert {expert} have different act-orders, but {engine} holds one for "
            "both; quantise the model again"
        )
