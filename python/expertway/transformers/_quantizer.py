"""Puts quantised weights into a model while transformers loads it.

Before loading, each weight that is stored quantised is replaced by a `_Placeholder`. One that is to be quantised is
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
from ..nn import _loading
from ..nn._held import HeldLinear, HeldWeight
from ..quantization import _packed
from ..quantization._quantized import QuantizedWeight
from . import _unread
from ._models import NAME, require_experts
from ._probe import WEIGHTS, has_experts
from ._share import Share


@register_quantization_config(NAME)
class Job(QuantizationConfigMixin):
    """One load, in the form in which transformers hands it to a quantiser."""

    def __init__(
        self,
        stored: _native.StoredModel,
        open_tensor: Callable[[str, str], Any],
        request: _loading.Request,
        input_format: str | None,
        casting: list[str],
        share: Share | None,
    ) -> None:
        self.quant_method, self.stored, self.request, self.input_format = NAME, stored, request, input_format
        # The experts whose inputs are cast to FP8, by their names in the base model: first as saved, then as loaded.
        self.casting = casting
        # With a group, what this rank takes of the experts.
        self.share = share
        # What transformers is to load itself.
        self.tensors = {name: open_tensor(name, file) for name, file in stored.other_tensors.items()}

    @classmethod
    def from_dict(cls, *args: Any, **options: Any) -> Job:
        raise Error("the model was saved with quantised weights; load it with expertway.transformers.from_pretrained")

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}

    def __deepcopy__(self, memo: dict[int, Any]) -> Job:
        return self


class _Placeholder(nn.Module):
    _is_hf_initialized = True
    data: Tensor

    def __init__(self, nbytes: int, make: Callable[[], QuantizedWeight | Tensor]) -> None:
        super().__init__()
        self.make = make
        self.register_buffer("data", torch.empty(nbytes, dtype=torch.uint8, device="meta"), persistent=False)


class _Decoded:
    """Stands for a tensor in a file, and decodes a stored weight only when transformers asks for its values."""

    def __init__(self, stored: _native.StoredLayer, shape: Sequence[int]) -> None:
        self.stored, self.shape = stored, list(shape)

    def get_shape(self) -> list[int]:
        return self.shape

    def get_dtype(self) -> str:
        return "F32"

    def __getitem__(self, index: Any) -> Tensor:
        return _loading.read_tensor(self.stored, "down", torch.float32)[0][index]


def misshapen(name: str, found: Sequence[int], shape: Sequence[int]) -> Error:
    return Error(f"`{name}` has shape {list(found)}, but config.json makes it {list(shape)}")


def _put(model: nn.Module, name: str, value: nn.Module | nn.Parameter) -> None:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    delattr(owner, attribute)
    setattr(owner, attribute, value)


def _require_expertway(module: Any, args: Any) -> None:
    if module.config._experts_implementation != NAME:
        raise Error(
            f"the experts are {'spread over ranks' if hasattr(module, '_expertway_layer') else 'quantised'}, which "
            f"{module.config._experts_implementation!r} cannot run; "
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
        # The experts for whose inputs the checkpoint asks for FP8.
        self.declared: set[str] = set()

    def is_serializable(self) -> bool:
        return True

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        self.dtype = dtype
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        modules = {path: module for path, module in model.named_modules() if has_experts(module)}
        require_experts(model)
        if self.job.share:
            self.job.share.narrow_model(model)
        state, conversions = model.state_dict(), get_model_conversion_mapping(model)
        self.shapes = {name: tensor.shape for name, tensor in state.items()}
        kinds = [[each for each in conversions if isinstance(each, kind)] for kind in (WeightRenaming, WeightConverter)]
        # transformers has made the meta device the default.
        with torch.device("cpu"):
            for name in [name for name in self.job.tensors if name.endswith(".header")]:
                source = name.removesuffix(".header")
                self._plan_saved(model, source, rename_source_key(source, [], [], model.base_model_prefix, state)[0])
            for path, module in modules.items():
                self._plan_experts(model, path, module)
            for source in self.job.stored.modules:
                name, pattern = rename_source_key(f"{source}.weight", *kinds, model.base_model_prefix, state)
                if name in state and pattern is not None:
                    raise Error(f"`{source}` is quantised, but transformers would have to convert it to `{name}`")
                if name in state:
                    self._plan_module(model, source, name)

        def target(source: str) -> tuple[str, str | None]:
            prefix = model.base_model_prefix
            found = rename_source_key(source, *kinds, prefix, state)
            return found if found[0] in state else rename_source_key(source, [], [], prefix, state)

        _unread.require_exact(self.job.tensors, self.job.stored.modules, lambda source: state.get(target(source)[0]))
        if self.job.share:
            self.job.share.narrow_tensors(self.job.tensors, target, kinds[1])

    def _put_placeholder(self, model: Any, name: str, nbytes: int, make: Callable[[], Any]) -> None:
        path = name.rpartition(".")[0]
        if isinstance(owner := model.get_submodule(path), nn.Linear):
            model.set_submodule(path, HeldLinear(owner))
            model.get_submodule(path).weight = _Placeholder(nbytes, make)
        else:
            _put(model, name, _Placeholder(nbytes, make))

    def _plan_stored(
        self, model: Any, name: str, stored: _native.StoredLayer, part: str, request: _loading.Request
    ) -> None:
        """The weight called `name` will be `part`, as it is stored unless `request` converts it."""
        w, index = _loading.as_stored(stored, part, self.dtype), 0 if len(self.shapes[name]) == 2 else ...
        some = self.job.share.experts if self.job.share and index is ... else None
        if request.converts(w):
            w = self._unfilled(model, name)
        elif w is not None:
            request.require_as_stored(w)
        transposed = getattr(model.get_submodule(name.rpartition(".")[0]), "is_transposed", False)

        def read() -> QuantizedWeight | Tensor:
            if w is None:
                plain = _loading.read_tensor(stored, part, self.dtype, some)
                return plain.mT.contiguous() if transposed else plain
            data, scales, format = _loading.read_weight(stored, part, request, self.dtype, experts=some)._stored
            return QuantizedWeight._of(data[index], None if scales is None else scales[index], format, self.dtype)

        # `w` may have the experts of all ranks.
        values = self.shapes[name].numel()
        nbytes = values * self.dtype.itemsize if w is None else w.nbytes * values // max(w.shape.numel(), 1)
        self._put_placeholder(model, name, nbytes, read)

    def _plan_experts(self, model: Any, path: str, module: Any) -> None:
        job, names = self.job, [f"{path}.{name}" for name in WEIGHTS if f"{path}.{name}" in self.shapes]
        unsaved = [name for name in names if not isinstance(getattr(module, name.rpartition(".")[2]), _Placeholder)]
        count, *sizes = self._shape(model, names[1])
        shape = [job.share.count if job.share else count, *sizes]
        stored = job.stored.experts(path, shape, module.has_gate, not module.is_concatenated)
        if stored is not None:
            for part, name in zip(("gate_up", "down"), names, strict=True):
                self._plan_stored(model, name, stored, part, job.request)
            converts = (
                job.request.converts(_loading.as_stored(stored, part, self.dtype)) for part in ("gate_up", "down")
            )
            self.declared |= {path} if stored.fp8_inputs and not any(converts) else set()
        elif job.request.format:
            self.unfilled |= {name: self._unfilled(model, name) for name in unsaved}
        elif unsaved == names and not job.share:
            return
        module._is_hf_initialized = True
        module.register_forward_pre_hook(_require_expertway)

    def _unfilled(self, model: Any, name: str) -> QuantizedWeight:
        path = name.rpartition(".")[0]
        self.job.request.require_sizes(f"those of `{path}`", *self._shape(model, f"{path}.down_proj")[1:])
        return self.job.request.unfilled(self._shape(model, name), self.dtype)

    def _plan_module(self, model: Any, source: str, name: str) -> None:
        """A quantised module outside the routed experts stays so if it is a plain linear, and is decoded if not."""
        shape, has_bias = self.shapes[name], f"{name.removesuffix('weight')}bias" in self.shapes
        if len(shape) != 2:
            raise Error(f"`{source}` is quantised, but `{name}` has shape {list(shape)}, and so is no matrix")
        stored, taken = self.job.stored.module(source, shape, has_bias)
        for tensor in taken:
            del self.job.tensors[tensor]
        if self._is_plain_linear(model, name) and (stored.packings or stored.block_rows):
            self._plan_stored(model, name, stored, "down", _loading.AS_STORED)
        else:
            self.job.tensors[f"{source}.weight"] = _Decoded(stored, shape)

    def _plan_saved(self, model: Any, source: str, name: str) -> None:
        job = self.job
        keys = [key for part in (*_packed.PARTS, "header") if (key := f"{source}.{part}") in job.tensors]
        if name not in self.shapes:
            return
        path, _, attribute = name.rpartition(".")
        routed = attribute in WEIGHTS and has_experts(model.get_submodule(path))
        if not routed and not self._is_plain_linear(model, name):
            raise Error(f"`{source}` is quantised, but belongs neither to experts nor to a linear")
        parts, shape = {key: job.tensors.pop(key) for key in keys}, self._shape(model, name)
        parts = job.share.of_saved(parts) if job.share and routed else parts

        def read() -> QuantizedWeight:
            try:
                w = QuantizedWeight.from_state_dict({key: parts[key][...] for key in keys}, prefix=f"{source}.")
            except (TypeError, ValueError) as error:
                raise Error(str(error)) from None
            if list(w.shape) != shape:
                raise Error(f"`{source}` is {w}, but config.json makes its shape {shape}")
            if routed:
                job.request.require_as_stored(w)
            return QuantizedWeight._of(*w._stored, self.dtype)

        # Near enough for a device map: codes are bytes, and the other large parts mostly have 16 bits.
        large = (key for key in keys if not key.endswith("header"))
        sizes = [torch.Size(parts[key].get_shape()).numel() * (1 if key.endswith("codes") else 2) for key in large]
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
        unfilled, shape = self.unfilled[name], self.shapes[name]
        # transformers would bury an exception in a report of its own.
        if len(matrices) != shape[0] or any(matrix.shape != shape[1:] for matrix in matrices):
            self.fault = self.fault or Error(f"its tensors for `{name}` do not make the shape {list(shape)}")
        place = "meta" if self.fault else "cpu"
        data = torch.empty_like(unfilled.data, device=place)
        scales = None if unfilled._is_packed else unfilled.scales.new_empty(unfilled.scales.shape, device=place)
        self._put_placeholder(model, name, 0, partial(QuantizedWeight._of, data, scales, unfilled._format, self.dtype))
        transposed = model.get_submodule(name.rpartition(".")[0]).is_transposed
        for expert, matrix in enumerate(() if self.fault else matrices):
            try:
                matrix = matrix.cpu().mT if transposed else matrix.cpu()
                w = self.job.request.apply(matrix)
                data[expert] = w.data
                if scales is not None:
                    scales[expert] = w.scales
            except ValueError as error:
                first = self.job.share.experts.start if self.job.share else 0
                self.fault = Error(f"cannot quantise expert {first + expert} of `{name}`: {error}")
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
            w = placeholder.make().to(device)
            _put(model, name, nn.Parameter(w) if isinstance(w, Tensor) else HeldWeight(w))
        self._set_input_formats(model)

    def _set_input_formats(self, model: Any) -> None:
        job, casting = self.job, []
        for path, module in ((path, module) for path, module in model.named_modules() if has_experts(module)):
            name = path.removeprefix(f"{model.base_model_prefix}.")
            is_declared = path in self.declared or name in job.casting
            is_wanted = is_declared if job.input_format == "auto" else job.input_format == "fp8"
            weights = (held.weight for held in module.children() if isinstance(held, HeldWeight))
            module.input_format = "fp8" if is_wanted and _loading.takes_fp8_inputs(weights) else None
            casting += [name] if module.input_format else []
        if job.input_format == "fp8" and not casting:
            raise _loading.unfit_input_format()
        job.casting = casting
