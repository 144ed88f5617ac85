"""Finds which way round a checkpoint holds fused experts, where transformers goes by each tensor's shape alone.

Qwen3-VL is published with inputs first, and saved by transformers with outputs first. transformers transposes what
does not fit, and so leaves a square matrix as it is. Both weights are never square, so the pair shows the order.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict


class _TransposeTogether(Transpose):
    """Transposes every tensor of the modules in `paths`, and others by their shapes. Saving is as it was."""

    def __init__(self, replaced: Transpose, paths: set[str]) -> None:
        super().__init__(replaced.dim0, replaced.dim1, check_dims=True)
        self.paths = paths

    def convert(self, *args: Any, **options: Any) -> Any:
        by_shape = options["full_layer_name"].rpartition(".")[0] not in self.paths
        return Transpose(self.dim0, self.dim1, check_dims=by_shape).convert(*args, **options)


def _goes_by_shape(step: Any) -> bool:
    return type(step) is Transpose and step.check_dims and {step.dim0, step.dim1} == {1, 2}


def settle(model: Any, conversions: Sequence[Any], tensors: Mapping[str, Any] | None, files: Sequence[str]) -> None:
    """Changes `conversions` to suit the checkpoint, which is `tensors` or else `files`."""
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    guessing = [each for each in converters if any(map(_goes_by_shape, each.operations))]
    if not guessing:
        return
    if tensors is None:
        tensors = {name: t for file in files for name, t in load_state_dict(file, map_location="meta").items()}
    renamings, state = [each for each in conversions if isinstance(each, WeightRenaming)], model.state_dict()
    fitting, transposed = set[str](), set[str]()
    for source, tensor in tensors.items():
        name, pattern = rename_source_key(source, renamings, guessing, model.base_model_prefix, state)
        shape = list(tensor.get_shape() if hasattr(tensor, "get_shape") else tensor.shape)
        if pattern is None or name not in state or len(shape) != 3 or shape[1] == shape[2]:
            continue
        if shape == list(state[name].shape):
            fitting.add(name.rpartition(".")[0])
        elif [shape[0], shape[2], shape[1]] == list(state[name].shape):
            transposed.add(name.rpartition(".")[0])
    for each in guessing:
        each.operations = [
            _TransposeTogether(step, transposed - fitting) if _goes_by_shape(step) else step for step in each.operations
        ]
