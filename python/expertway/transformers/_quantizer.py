"""Puts low-bit weights into a model while transformers loads it.

Before loading, each weight that is stored low-bit is replaced by a `_Placeholder`. One that is to be quantised is
replaced as it arrives. transformers puts the placeholders on their devices, and they are filled at the end.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    ConversionOps,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .. import _native
from .._native import Error
from .._runtime import _tensors
from ..nn import _loading
from ..nn._held import HeldLinear, HeldWeight
from ..quantization import _packed
from ..quantization._quantized import QuantizedWeight, quantize
from . import _unread
from ._models import NAME, require_experts
from ._probe import has_experts

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


@register_quantization_config(NAME)
class Job(QuantizationConfigMixin):
    """One load, in the form in which transformers hands it to a quantiser."""

    def __init__(
        self,
        stored: _native.StoredModel,
        open_tensor: Callable[[str, str], Any],
        format: str | None,
        group_size: int | None,
        zeros: str | None,
    ) -> None:
        self.quant_method, self.stored, self.open_tensor = NAME, stored, open_tensor
        self.format, self.group_size, self.zeros = format, group_size, zeros
        # What transformers is to load itself.
        self.tensors = {name: open_tensor(name, file) for name, file in stored.other_tensors.items()}

    @classmethod
    def from_dict(cls, *args: Any, **options: Any) -> Job:
        raise Error("the model was saved with low-bit weights; load it with expertway.transformers.from_pretrained")

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}

    def __deepcopy__(self, memo: dict[int, Any]) -> Job:
        return self


class _Placeholder(nn.Module):
    _is_hf_initialized = True
    data: Tensor

    def __init__(self, nbytes: int, make: Callable[[], QuantizedWeight]) -> None:
        super().__init__()
        self.make = make
        self.register_buffer("data", torch.empty(nbytes, dtype=torch.uint8, device="meta"), persistent=False)


def misshapen(name: str, found: Sequence[int], shape: Sequence[int]) -> Error:
    return Error(f"`{name}` has shape {list(found)}, but config.json makes it {list(shape)}")


def _put(model: nn.Module, name: str, value: nn.Module) -> None:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    delattr(owner, attribute)
    owner.add_module(attribute, value)


def _require_expertway(module: Any, args: Any) -> None:
    if module.config._experts_implementation != NAME:
        raise Error(
            f"the experts are low-bit, which {module.config._experts_implementation!r} cannot run; "
            "call model.set_experts_implementation('expertway')"
        )


class _Join(ConversionOps):
    """Joins gate and up one expert at a time, where transformers would hold two copies of them all."""

    def convert(self, input_dict: Any, source_patterns: Any, target_patterns: Any, **_: Any) -> dict[str, Any]:
        gates, ups = (input_dict.pop(pattern, []) for pattern in source_patterns)
        joined = [torch.cat([gates.pop(0), ups.pop(0)]) for _ in range(min(len(gates), len(ups)))]
        return {target_patterns[0]: tuple(joined + gates + ups)}


class _Quantize(ConversionOps):
    def __init__(self, take: Callable[[Any, str, Sequence[Tensor]], None]) -> None:
        self.take = take

    def convert(self, input_dict: Any, model: Any, missing_keys: set[str], **_: Any) -> dict[str, Any]:
        for name, value in input_dict.items():
            self.take(model, name, value[0] if isinstance(value, list) else value)
            missing_keys.discard(name)
        return {}


@register_quantizer(NAME)
class _Quantizer(HfQuantizer):
    is_trainable = True

    def __init__(self, job: Job, **options: Any) -> None:
        super().__init__(job, pre_quantized=False)
        self.job = job
        # The shape of each tensor of the model, by its name.
        self.shapes: dict[str, torch.Size] = {}
        # For each weight that is to be quantised: what it will be, on the meta device.
        self.unfilled: dict[str, QuantizedWeight] = {}
        self.fault: Exception | None = None

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtype = dtype
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        modules = {path: module for path, module in model.named_modules() if has_experts(module)}
        require_experts(model)
        state, conversions = model.state_dict(), get_model_conversion_mapping(model)
        self.shapes = {name: tensor.shape for name, tensor in state.items()}
        kinds = [[each for each in conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)]
        # transformers has made the meta device the default.
        with torch.device("cpu"):
            for name in [name for name in self.job.tensors if name.endswith(".header")]:
                source = name.removesuffix(".header")
                self._plan_saved(model, source, rename_source_key(source, [], [], model.base_model_prefix, state)[0])
            left = dict(self.job.tensors)
            for path, module in modules.items():
                self._plan_experts(model, path, module)
            for source in self.job.stored.modules:
                name, pattern = rename_source_key(f"{source}.weight", *kinds, model.base_model_prefix, state)
                if name in state and pattern is not None:
                    raise Error(f"`{source}` is int4, but transformers would have to convert it to `{name}`")
                if name in state:
                    self._plan_module(model, source, name)

        def target(source: str) -> Tensor | None:
            prefix = model.base_model_prefix
            names = rename_source_key(source, *kinds, prefix, state), rename_source_key(source, [], [], prefix, state)
            return next((state[name] for name, _ in names if name in state), None)

        _unread.require_exact(left, self.job.stored.modules, target)

    def _put_placeholder(self, model: Any, name: str, nbytes: int, make: Callable[[], QuantizedWeight]) -> None:
        path = name.rpartition(".")[0]
        if isinstance(owner := model.get_submodule(path), nn.Linear):
            _put(model, path, HeldLinear(owner))
            model.get_submodule(path).weight = _Placeholder(nbytes, make)
        else:
            _put(model, name, _Placeholder(nbytes, make))

    def _plan_experts(self, model: Any, path: str, module: Any) -> None:
        job, names = self.job, [f"{path}.{name}" for name in _WEIGHTS if f"{path}.{name}" in self.shapes]
        saved = [isinstance(getattr(module, name.rpartition(".")[2]), _Placeholder) for name in names]
        if any(saved) and not all(saved):
            raise Error(f"only one of the two weights of `{path}` is saved in low-bit form")
        stored = job.stored.experts(path, self._shape(model, names[1]), interleaved=not module.is_concatenated)
        if stored is not None:
            if not module.has_gate:
                raise Error(f"its files have gated experts for `{path}`, which has no gate")
            for part, name in zip(("gate_up", "down"), names, strict=True):
                packing, count = stored.packings[part], self.shapes[name][0]
                _loading.require_as_stored(packing, job.format, job.group_size, job.zeros)
                read = partial(_loading.read, stored, part, range(count), packing, self.dtype)
                self._put_placeholder(model, name, count * _native.WeightFormat(packing).matrix_bytes, read)
        elif job.format and not any(saved):
            for name in names:
                shape = self._shape(model, name)
                self.unfilled[name] = _loading.unfilled(shape, self.dtype, job.format, job.group_size, job.zeros)
        elif not any(saved):
            return
        module._is_hf_initialized = True
        module.register_forward_pre_hook(_require_expertway)

    def _plan_module(self, model: Any, source: str, name: str) -> None:
        """An int4 module outside the routed experts stays so if it is a plain linear, and is decoded if not."""
        stored, shape, bias = self.job.stored, self.shapes[name], f"{name.removesuffix('weight')}bias" in self.shapes
        if len(shape) != 2:
            raise Error(f"`{source}` is an int4 matrix, but `{name}` has shape {list(shape)}")
        packing = stored.packing(source, shape, bias)
        if bias and (file := stored.file(f"{source}.bias")):
            self.job.tensors[f"{source}.bias"] = self.job.open_tensor(f"{source}.bias", file)

        def read() -> QuantizedWeight:
            data = _packed.empty(torch.empty(0, device="cpu"), [1], packing)
            stored.read(source, shape, bias, _tensors.view_of(source, data, -1))
            return QuantizedWeight._of(data[0], None, packing, self.dtype)

        if self._is_plain_linear(model, name):
            self._put_placeholder(model, name, _native.WeightFormat(packing).matrix_bytes, read)
        else:
            self.job.tensors[f"{source}.weight"] = read().dequantize(torch.float32)

    def _plan_saved(self, model: Any, source: str, name: str) -> None:
        job = self.job
        keys = [key for part in (*_packed.PARTS, "header") if (key := f"{source}.{part}") in job.tensors]
        if name not in self.shapes:
            return
        path, _, attribute = name.rpartition(".")
        routed = attribute in _WEIGHTS and has_experts(model.get_submodule(path))
        if not routed and not self._is_plain_linear(model, name):
            raise Error(f"`{source}` is low-bit, but belongs neither to experts nor to a linear")
        parts, shape = {key: job.tensors.pop(key) for key in keys}, self._shape(model, name)

        def read() -> QuantizedWeight:
            try:
                w = QuantizedWeight.from_state_dict({key: parts[key][...] for key in keys}, prefix=f"{source}.")
            except (TypeError, ValueError) as error:
                raise Error(str(error)) from None
            if list(w.shape) != shape or not w._is_packed:
                raise Error(f"`{source}` is {w}, but config.json makes it a low-bit weight of shape {shape}")
            if routed:
                _loading.require_as_stored(w._format, job.format, job.group_size, job.zeros)
            return QuantizedWeight._of(w.data, None, w._format, self.dtype)

        # Near enough for a device map: codes are bytes, and the other large parts mostly have 16 bits.
        sizes = [torch.Size(parts[key].get_shape()).numel() * (1 if key.endswith("codes") else 2) for key in keys]
        self._put_placeholder(model, name, sum(sizes), read)

    def _shape(self, model: Any, name: str) -> list[int]:
        """With the outputs before the inputs."""
        *experts, rows, columns = self.shapes[name]
        transposed = getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)
        return [*experts, columns, rows] if transposed else [*experts, rows, columns]

    def _is_plain_linear(self, model: Any, name: str) -> bool:
        (path, _, attribute), tied = name.rpartition("."), model.all_tied_weights_keys
        is_linear = attribute == "weight" and type(model.get_submodule(path)) is nn.Linear
        return is_linear and name not in (*tied, *tied.values())

    def update_weight_conversions(self, conversions: list[Any], model: Any = None) -> list[Any]:
        for each in conversions if self.unfilled else ():
            steps = [(type(step), getattr(step, "dim", None)) for step in getattr(each, "operations", ())]
            if steps == [(MergeModulelist, 0), (Concatenate, 1)] and each.target_patterns[0].endswith("gate_up_proj"):
                # The quantiser runs on the host.
                each.operations, each.force_cpu = [_Join()], True
        return conversions

    def param_needs_quantization(self, model: Any, name: str, **options: Any) -> bool:
        return name in self.unfilled

    def param_element_size(self, model: Any, name: str, param: Tensor) -> float:
        return self.unfilled[name].nbytes / param.numel() if name in self.unfilled else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._quantize)

    def _quantize(self, model: Any, name: str, matrices: Sequence[Tensor]) -> None:
        job, unfilled, shape = self.job, self.unfilled[name], self.shapes[name]
        # transformers would bury an exception in a report of its own.
        if len(matrices) != shape[0] or any(matrix.shape != shape[1:] for matrix in matrices):
            self.fault = self.fault or Error(f"its tensors for `{name}` do not make the shape {list(shape)}")
        data = torch.empty_like(unfilled.data, device="meta" if self.fault else "cpu")
        self._put_placeholder(model, name, 0, partial(QuantizedWeight._of, data, None, unfilled._format, self.dtype))
        transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
        for expert, matrix in enumerate(() if self.fault else matrices):
            try:
                matrix = matrix.cpu().mT if transposed else matrix.cpu()
                data[expert] = quantize(matrix, unfilled.format, group_size=job.group_size, zeros=job.zeros).data
            except ValueError as error:
                self.fault = Error(f"cannot quantise expert {expert} of `{name}`: {error}")
                break

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        if self.fault:
            raise self.fault
        # Some versions of transformers leave this check to the quantiser.
        for name, tensor in model.state_dict().items():
            if tensor.shape != self.shapes.get(name, tensor.shape):
                raise misshapen(name, tensor.shape, self.shapes[name])
        for name in [name for name, module in model.named_modules() if isinstance(module, _Placeholder)]:
            placeholder = model.get_submodule(name)
            device, placeholder.data = placeholder.data.device, None
            _put(model, name, HeldWeight(placeholder.make().to(device)))
