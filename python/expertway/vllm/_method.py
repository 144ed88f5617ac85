"""A layer's quantisation method: vLLM's own creates and loads the parameters, and this one multiplies them."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, all2all_utils
from vllm.model_executor.layers.fused_moe.config import FusedMoEQuantConfig
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import MoEPrepareAndFinalizeNoDPEPModular

from .. import functional
from .._engines._parts import IGNORED, PREFIXES, Weight, describe
from ..quantization._checks import require_finite_scales
from ..quantization._quantized import BLOCK, QuantizedWeight, as_triple, casts_rows
from . import _formats, _refusals, _unloaded
from ._adapters import Adapters
from ._experts import BatchedExperts, Experts
from ._formats import Parts

# What vLLM's loaders ask a method for.
_FOR_LOADERS = ("use_global_sf", "uses_weight_scale_2_pattern", "weight_dtype", "weight_scale_refine")


def _parameter(data: Tensor, loader: Any) -> nn.Parameter:
    parameter = nn.Parameter(data, requires_grad=False)
    vars(parameter)["weight_loader"] = loader
    return parameter


def _ignore(param: Tensor, *unused: Any, **options: Any) -> bool:
    return True


class _Stored(NamedTuple):
    """The names of the parameters that hold a weight. Nothing else does, so EPLB can move experts by their rows."""

    data: str
    scales: str | None
    format: str

    def weight(self, layer: Any) -> Weight:
        data = getattr(layer, self.data).data
        scales = None if self.scales is None else getattr(layer, self.scales).data
        return QuantizedWeight._of(data, scales, self.format, layer.params_dtype) if self.format else data


class Method(FusedMoEMethodBase):
    """Making one, or its weights, raises a `Refusal` for a layer that must stay with `stock`."""

    supports_eplb = True
    moe_kernel: Any
    # Set once vLLM has wrapped the layer for LoRA. `check_lora` has then ruled out every dispatcher.
    adapters: Adapters | None = None

    def __init__(self, layer: Any, stock: Any) -> None:
        super().__init__(layer.moe_config)
        _refusals.check_settings(layer)
        _refusals.check_lora(layer)
        _refusals.check_model(layer)
        _formats.require_known(layer, stock)
        self.stock, self.activation = stock, _refusals.activation_of(layer)
        self.input_format = _formats.input_format(layer, stock)
        self.is_interleaved = self.moe.activation.value == "swigluoai"
        self._stored: dict[str, _Stored] = {}
        # The layer's own parameters, whose addresses CUDA graphs capture.
        self._parameters: dict[str, nn.Parameter] = {}
        for name in _FOR_LOADERS:
            if hasattr(stock, name):
                setattr(self, name, getattr(stock, name))

    def create_weights(self, layer: Any, **options: Any) -> None:
        # Padding would cost time, and vLLM leaves it uninitialised when it loads new weights.
        hidden, inner = self.moe.hidden_dim_unpadded, _formats.intermediate_size(layer)
        layer.hidden_size, layer.intermediate_size_per_partition = hidden, inner
        options |= {"hidden_size": hidden, "intermediate_size_per_partition": inner}
        before = dict(layer.named_parameters())
        self.stock.create_weights(layer=layer, **options)

        created = (name for name, _ in layer.named_parameters() if name not in before)
        Parts.refuse_unapplied(name for name in created if not name.startswith(PREFIXES))
        read, sizes = functools.partial(_formats.read, stock=self.stock), (layer.local_num_experts, hidden, inner)
        weight = Parts.rehearse(layer, read, sizes, self.moe.is_act_and_mul, self.moe.has_bias)
        _unloaded.preset(layer, self.stock)
        # An update processes a layer once it has counted enough values. Gate and up share these parameters, which would
        # count twice, and the last expert's tensors would come too late.
        for name in (prefix + end for prefix in PREFIXES for end in IGNORED):
            if getattr(layer, name, None) is not None:
                setattr(layer, name, _parameter(torch.empty(0), _ignore))
        self.description = describe(weight, self.input_format)

    @torch.no_grad()
    def process_weights_after_loading(self, layer: Any) -> None:
        """When it is called again, it writes any newly loaded parameters into those of the first call."""
        # A LoRA wrapper shows this method as its own. A pass over the model reaches the layer inside it too.
        if hasattr(layer, "base_layer"):
            return
        for prefix in PREFIXES:
            stored = self._stored.get(prefix)
            if stored is None or getattr(layer, stored.data) is not self._parameters[stored.data]:
                self._convert(layer, prefix)
            elif stored.scales is not None:
                require_finite_scales(f"{layer.layer_name}.{stored.scales}", getattr(layer, stored.scales))
            if (bias := getattr(layer, name := f"{prefix}bias", None)) is not None:
                # vLLM 0.36 makes biases for GPTQ, in case the checkpoint has some.
                is_used = self.moe.has_bias or name in layer._loaded_expert_biases
                self._keep(layer, name, bias.data if is_used else bias.data.new_empty(0))
        if self.moe_kernel is None:
            self.moe_kernel = self._make_kernel(layer)

    def _make_kernel(self, layer: Any) -> Any:
        config = self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        options: Any = {"activation": self.activation, "interleaved": self.is_interleaved}
        options["input_format"] = self.input_format
        functional.warm_up(*self.weights(layer), dtype=self.moe.in_dtype, **options)
        dispatcher = all2all_utils.maybe_make_prepare_finalize(
            self.moe, config, layer._expert_routing_tables(), allow_new_interface=True
        )
        if self.moe.use_deepep_ll_kernels:
            experts = BatchedExperts(self.moe, config, self.moe.max_num_tokens, dispatcher.num_dispatchers())
        else:
            experts = Experts(self.moe, config)
        biases = {"gate_up_bias": config.w1_bias, "down_bias": config.w2_bias}
        self._options = experts.options = options | biases | {"batch_invariant": bool(envs.VLLM_BATCH_INVARIANT)}
        self._has_no_dispatch = type(dispatcher) is MoEPrepareAndFinalizeNoDPEPModular
        return FusedMoEKernel(dispatcher, experts)

    def _convert(self, layer: Any, prefix: str) -> None:
        parts = Parts(layer, prefix)
        loaded = [prefix + name for name in parts.left]
        try:
            data, scales, format = as_triple(_formats.read(parts, self.stock))
        except ValueError as error:
            raise ValueError(f"in `{prefix}*` of {layer.layer_name}, {error}") from None
        stored = self._stored[prefix] = _Stored(parts.taken[0], None if scales is None else parts.taken[1], format)
        kept = {stored.data: data} | ({} if scales is None else {parts.taken[1]: scales})
        # The others become empty, but stay: loaders look a name up even for the tensors of another rank's expert.
        for name in loaded:
            self._keep(layer, name, kept.get(name, data.new_empty(0)))

    def _keep(self, layer: Any, name: str, data: Tensor) -> None:
        loaded = getattr(layer, name)
        if name in self._parameters:
            self._parameters[name].data.copy_(data)
        elif data.data_ptr() == loaded.data_ptr():
            # It is used as loaded, and so can keep its loader.
            loaded.data, self._parameters[name] = data, loaded
        else:
            self._parameters[name] = _parameter(data.contiguous(), layer.load_repacked)
        setattr(layer, name, self._parameters[name])

    def weights(self, layer: Any) -> tuple[Weight, Weight]:
        return self._stored["w13_"].weight(layer), self._stored["w2_"].weight(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """The format that it names is that in which rows are dispatched. Only `grouped_experts` takes them in FP8."""
        biases = (getattr(layer, f"{prefix}bias", None) for prefix in PREFIXES)
        gate_up_bias, down_bias = (bias if bias is not None and bias.numel() else None for bias in biases)
        gate_up, _ = self.weights(layer)
        casts = self.moe.use_deepep_ll_kernels and casts_rows(gate_up, self.input_format)
        rows = {"quant_dtype": torch.float8_e4m3fn, "block_shape": [BLOCK, BLOCK]} if casts else {}
        return FusedMoEQuantConfig.make(**rows, w1_bias=gate_up_bias, w2_bias=down_bias)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        # With nothing to dispatch, the modular kernel would only add a copy of the result.
        if self._has_no_dispatch:
            if layer.apply_router_weight_on_input:
                x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
            gate_up, down = self.weights(layer)
            lora = None if self.adapters is None else self.adapters.of_batch(len(x))
            return functional.experts(
                x, topk_ids, topk_weights, gate_up, down, expert_map=layer.expert_map, lora=lora, **self._options
            )
        # The modular kernel reads only the shapes of the weights.
        return self.moe_kernel.apply(
            x,
            *self.weights(layer),
            topk_weights,
            topk_ids,
            layer.activation,
            layer.global_num_experts,
            layer.expert_map,
            layer.apply_router_weight_on_input,
            shared_experts,
            shared_experts_input,
        )


@functools.cache
def named(name: str) -> type[Method]:
    """`Method` under the name of one of vLLM's. Its loader transposes and places tensors by the class's name."""
    return type(name, (Method,), {"__module__": __name__})
