"""Narrows a model that is about to be loaded, and its checkpoint, to the experts that one rank holds.

transformers and the quantiser then load it as if it had no others.
"""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import Concatenate, Interleave, MergeModulelist, Transpose, dot_natural_key

from .._native import Error, WeightFormat
from ._models import idle_classes
from ._probe import STACKS, has_experts

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup

_DTYPES = {
    **{"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64", "U8": "uint8", "I8": "int8"},
    **{"I16": "int16", "I32": "int32", "I64": "int64", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"},
}
_EXPERTS = WeightFormat.HEADER_FIELDS.index("experts")


class Share:
    """One rank's share of the checkpoint in `folder`. `files` has the file of each tensor."""

    def __init__(self, ep: ExpertGroup, folder: Path, files: Mapping[str, str]) -> None:
        self.ep, self.experts, self.count = ep, ep.local_experts, ep._experts
        self._folder, self._files = folder, files
        self._starts = functools.cache(_starts)
        # The model's tensors that have been narrowed, by their names.
        self._stacks: dict[str, Tensor] = {}

    def narrow_model(self, model: Any) -> None:
        """Its parameters are on the meta device."""
        modules = {path: module for path, module in model.named_modules() if has_experts(module)}
        _require_spreadable(model, modules)
        for path, module in modules.items():
            if (count := len(module.down_proj)) != self.count:
                raise ValueError(f"`ep` was made for {self.count} experts, but `{path}` has {count}")
            for name in (name for name in STACKS if module._parameters.get(name) is not None):
                own = nn.Parameter(getattr(module, name)[: len(self.experts)].clone())
                self._stacks[f"{path}.{name}"] = module._parameters[name] = own

    def narrow_tensors(
        self, tensors: dict[str, Any], target: Callable[[str], tuple[str, str | None]], converters: Sequence[Any]
    ) -> None:
        """`target` gives a tensor's name in the model, and the pattern of `converters` that it matches, if any."""
        steps_of = {pattern: each.operations for each in converters for pattern in each.source_patterns}
        lists = defaultdict[tuple[str, str | None], list[str]](list)
        for source in sorted(tensors, key=dot_natural_key):
            name, pattern = target(source)
            if name not in self._stacks:
                continue
            steps = steps_of.get(pattern, ())
            if odd := [type(step).__name__ for step in steps if not _keeps_experts_apart(step)]:
                raise Error(
                    f"`{name}` cannot go on an ExpertGroup: transformers makes it with {odd[0]}; leave `ep` out"
                )
            if any(isinstance(step, MergeModulelist) for step in steps):
                lists[name, pattern].append(source)
            else:
                tensors[source] = self._rows(source, tensors[source])
        for (name, _), sources in lists.items():
            if len(sources) != self.count:
                raise Error(f"its files have {len(sources)} tensors like `{sources[0]}`, but must have {self.count}")
            for source in sources[: self.experts.start] + sources[self.experts.stop :]:
                del tensors[source]
            if not self.experts:
                tensors[name] = torch.empty_like(self._stacks[name], device="cpu")

    def of_saved(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        """The same for the tensors of one weight in the saved format."""
        own = {key: part[...] if key.endswith(".header") else self._rows(key, part) for key, part in parts.items()}
        for key, header in own.items():
            if isinstance(header, Tensor) and header.dim() == 1 and len(header) > _EXPERTS:
                if header[_EXPERTS] != self.count:
                    raise Error(f"`{key}` counts {int(header[_EXPERTS])} experts, but config.json gives {self.count}")
                header[_EXPERTS] = len(self.experts)
        return own

    def _rows(self, name: str, whole: Any) -> _Rows:
        if (shape := whole.get_shape())[:1] != [self.count]:
            raise Error(f"`{name}` has shape {shape}, but config.json gives it {self.count} experts")
        if whole.get_dtype() not in _DTYPES:
            raise Error(f"`{name}` is {whole.get_dtype()}, which no weight of an expert can be")
        file = self._folder / self._files[name]
        return _Rows(whole, self.experts, file, self._starts(file)[name])


class _Rows:
    """Stands for some experts of a tensor in a file. safetensors would read them all, and then drop the others."""

    def __init__(self, whole: Any, experts: range, file: Path, start: int) -> None:
        self.whole, self.experts, self.file, self.start = whole, experts, file, start

    def get_shape(self) -> list[int]:
        return [len(self.experts), *self.whole.get_shape()[1:]]

    def get_dtype(self) -> str:
        return self.whole.get_dtype()

    def __getitem__(self, index: Any) -> Tensor:
        rows = torch.empty(self.get_shape(), dtype=getattr(torch, _DTYPES[self.get_dtype()]), device="cpu")
        if rows.numel():
            with self.file.open("rb") as file:
                file.seek(self.start + self.experts.start * rows[0].nbytes)
                if file.readinto(rows.view(-1).view(torch.uint8).numpy().data) != rows.nbytes:
                    raise Error(f"{self.file.name} has been cut short since it was opened")
        return rows[index]


def _starts(path: Path) -> dict[str, int]:
    """Where each tensor begins, in a safetensors file that has been checked."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items() if name != "__metadata__"}


def _keeps_experts_apart(step: Any) -> bool:
    """Whether a step of a conversion gives some experts the same values with or without the others."""
    if type(step) is MergeModulelist:
        return step.dim == 0
    if type(step) is Transpose:
        return min(step.dim0, step.dim1) > 0
    return type(step) in (Concatenate, Interleave) and step.dim > 0


def _require_spreadable(model: Any, modules: Mapping[str, Any]) -> None:
    """Ranks must meet in the same layers, and a rank that waits for others must know which those are."""
    parts = [path for path, module in model.named_modules() if isinstance(module, PreTrainedModel)]
    owners = sorted({max((part for part in parts if path.startswith(f"{part}.")), default="") for path in modules})
    if idle := idle_classes(model):
        reason, advice = f"some of its experts ({idle}) do not take an `experts_implementation`", "leave `ep` out"
    elif len(owners) > 1:
        reason = f"`{owners[0]}` and `{owners[1]}` each have experts, and need not run together"
        advice = "load one of them with `model_class`, or leave `ep` out"
    else:
        return
    raise Error(f"{type(model).__name__} cannot go on an ExpertGroup: {reason}; {advice}")
