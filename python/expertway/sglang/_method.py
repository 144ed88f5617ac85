"""A layer's quantisation method: SGLang's own creates and loads the parameters, and this one multiplies them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.runner import MoeRunner
from sglang.srt.layers.moe.utils import MoeRunnerBackend, get_moe_a2a_backend
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.runtime_context import get_exec
from torch import Tensor, nn

from .. import functional
from .._engines._parts import (
    GLOBAL_SCALES,
    IGNORED,
    PREFIXES,
    Weight,
    describe,
    make_dummy_valid,
    require_one_act_order,
)
from .._engines._refusal import Refusal
from .._native import Error
from ..quantization._quantized import BLOCK, casts_rows
from . import _formats, _refusals
from ._formats import Parts
from ._runner import BACKEND, Experts, chosen

_NO_UPDATES = (
    "Expertway has repacked the weights of {}, so they cannot be updated; restart with the new checkpoint, or choose "
    "another `--moe-runner-backend`"
)
_NO_EXPORTS = (
    "Expertway holds the weights of {} in a layout that SGLang could not load again; choose another "
    "`--moe-runner-backend` to export them"
)


def _refuse_to_load(layer_name: str, *unused: Any, **options: Any) -> None:
    raise Error(_NO_UPDATES.format(layer_name))


def _load_act_order(
    loader: Callable[..., None], param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int
) -> None:
    require_one_act_order("SGLang", param, loaded_weight, weight_name, expert_id)
    loader(param, loaded_weight, weight_name, shard_id, expert_id)


class Method(FusedMoEMethodBase):
    """Creating its weights raises a `Refusal` for a layer that must stay with SGLang."""

    def __init__(self, is_fused: bool) -> None:
        self._is_fused, self._is_dummy = is_fused, _refusals.load_format() == "dummy"
        self._repacked: dict[str, Weight] = {}

    def create_weights(self, layer: Any, **options: Any) -> None:
        _refusals.check_layer(layer)
        _refusals.activation_of(layer.moe_runner_config)
        self._output_scale = _refusals.output_scale(layer.moe_runner_config)
        self._create_as_stock(layer, options)
        Parts.refuse_unapplied(name for name, _ in layer.named_parameters() if not name.startswith(PREFIXES))
        sizes = layer.num_local_experts, layer.hidden_size, _formats.intermediate_size(layer, self.stock)
        read = functools.partial(_formats.read, stock=self.stock)
        weight = Parts.rehearse(layer, read, sizes, layer.moe_runner_config.is_gated, layer.with_bias)
        for name, parameter in layer.named_parameters():
            # A loader that leaves one out must not pass unnoticed.
            if name.endswith(GLOBAL_SCALES):
                parameter.data.fill_(torch.nan)
            elif name.startswith("w13_") and name.endswith("g_idx"):
                parameter.weight_loader = functools.partial(_load_act_order, parameter.weight_loader)
        # SGLang would load what it exports in the layout of its own kernels.
        layer._weight_export_error = _NO_EXPORTS.format(layer.layer_name)
        self._input_format = _formats.input_format(layer, self.stock)
        self.description = describe(weight, self._input_format)

    def _create_as_stock(self, layer: Any, options: dict[str, Any]) -> None:
        config = layer.quant_config
        name, backend = "" if config is None else config.get_name(), BACKEND
        # Before Blackwell, ModelOpt's NVFP4 can be built only for Marlin, which loads it as it is.
        if name.startswith("modelopt"):
            backend = MoeRunnerBackend.MARLIN
        # For Triton, SGLang refines the FP8 blocks that tensor parallelism splits. Or it cuts the last short.
        elif name == "fp8" and not (config.is_fp4_experts or config.use_mxfp8 or layer.allow_fp8_blockwise_tail):
            backend = MoeRunnerBackend.TRITON
        try:
            with chosen(backend):
                method = None if config is None else config.get_quant_method(layer, layer.layer_name)
                method = UnquantizedFusedMoEMethod() if method is None else method
                method.moe_runner_config = layer.moe_runner_config
                method.create_weights(layer=layer, **options)
        except (AssertionError, NotImplementedError, ValueError) as error:
            raise Refusal(f"SGLang's method does not create this layer's weights for Expertway ({error})") from None
        self.stock = method if layer.scheme is None else layer.scheme
        _formats.require_known(self.stock, self._is_fused)
        # The layer's loaders follow this method, which for some kernels would put the up projection first.
        layer.weight_load_method = method
        if getattr(method, "load_up_proj_weight_first", False):
            method.load_up_proj_weight_first = False

    def create_moe_runner(self, layer: Any, moe_runner_config: Any) -> None:
        self.runner = MoeRunner(BACKEND, moe_runner_config)

    @torch.no_grad()
    def process_weights_after_loading(self, layer: Any) -> None:
        """It is called again after an update, which has written into the parameters."""
        gate_up, down = (self._weight(layer, prefix) for prefix in PREFIXES)
        biases = (getattr(layer, prefix + Parts.bias, None) for prefix in PREFIXES)
        gate_up_bias, down_bias = (None if bias is None else bias.data for bias in biases)
        is_deterministic = get_exec().deterministic.enable_deterministic_inference
        try:
            # A model may change its clamp once the layer is built.
            activation, interleaved = _refusals.activation_of(layer.moe_runner_config)
        except Refusal as refusal:
            raise Error(f"in {layer.layer_name}, {refusal}; choose another `--moe-runner-backend`") from None
        options: Any = {"activation": activation, "interleaved": interleaved, "input_format": self._input_format}
        functional.warm_up(gate_up, down, dtype=layer.params_dtype, **options)
        options |= {"gate_up_bias": gate_up_bias, "down_bias": down_bias, "batch_invariant": is_deterministic}
        self._experts = Experts(gate_up, down, options | {"output_scale": self._output_scale})
        if get_moe_a2a_backend().is_deepep():
            self._use_deep_ep(layer, wants_fp8=casts_rows(gate_up, self._input_format) and not is_deterministic)

    def _weight(self, layer: Any, prefix: str) -> Weight:
        if prefix in self._repacked:
            return self._repacked[prefix]
        parts = Parts(layer, prefix)
        loaded = {prefix + name: parameter for name, parameter in parts.left.items() if name not in IGNORED}
        if self._is_dummy:
            for name, parameter in loaded.items():
                make_dummy_valid(name, parameter.data, self._group_size)
                if name.endswith(GLOBAL_SCALES):
                    parameter.data.fill_(1)
        try:
            weight = _formats.read(parts, self.stock)
        except ValueError as error:
            raise ValueError(f"in `{prefix}*` of {layer.layer_name}, {error}") from None
        if isinstance(weight, Tensor):
            return weight
        weight.dtype, tensors = layer.params_dtype, weight.tensors()
        addresses = {parameter.data_ptr() for parameter in loaded.values()}
        if all(tensor.data_ptr() in addresses for tensor in tensors.values()):
            return weight
        # The loaded parameters stay, since a model's loader passes over a name that it does not find. Each has a byte
        # for each expert, because some models give EPLB every parameter to move by its rows.
        kept = {name: weight.data.new_zeros(len(weight.data), 1, dtype=torch.uint8) for name in loaded}
        kept |= {f"{prefix}expertway_{name}": tensor for name, tensor in tensors.items()}
        for name, tensor in kept.items():
            parameter = nn.Parameter(tensor, requires_grad=False)
            vars(parameter)["weight_loader"] = functools.partial(_refuse_to_load, layer.layer_name)
            setattr(layer, name, parameter)
        # A loader may still hold the old parameters.
        for parameter in loaded.values():
            parameter.data = parameter.data.new_empty(0)
        # SGLang looks for this before any update.
        layer._derived_weight_cache_error = _NO_UPDATES.format(layer.layer_name)
        self._repacked[prefix] = weight
        return weight

    def _group_size(self) -> int | None:
        return getattr(self.stock, "group_size", None) or self.stock.quant_config.group_size

    def _use_deep_ep(self, layer: Any, wants_fp8: bool) -> None:
        # Without this flag, the layer would look for kernels of its own in place of the runner.
        layer.deprecate_flag = True
        # Only the low-latency mode's rows can be FP8.
        is_fp8 = wants_fp8 and layer.hidden_size % BLOCK == 0
        layer.dispatcher.set_quant_config(
            {"dispatcher_output_dtype": "bf16", "low_latency_dispatcher_output_dtype": "fp8" if is_fp8 else "bf16"}
        )

    def apply(self, layer: Any, dispatch_output: Any) -> Any:
        return self.runner.run(dispatch_output, self._experts)
