"""A whole MoE layer of a pretrained model."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _native
from .._arguments import require_float, require_integer, require_option
from .._ops import _experts, _linear
from .._ops._shards import local_experts, restore_hooks
from .._pickles import public
from .._runtime._activation import Activation
from .._runtime._tensors import FLOATS, readable_rows
from ..distributed import _shard_state
from ..functional import autocast_dtype, experts, float32_linear, linear, require_group
from ..quantization import _packed
from ..quantization._checks import require_finite_scales
from ..quantization._quantized import QuantizedWeight, as_triple
from ..quantization._recipe import Recipe
from . import _loading, _migrations, _recipe_state, _steps
from ._held import HeldWeight

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup

_WEIGHTS = ("router", "router_bias", "gate_up", "gate_up_bias", "down", "down_bias", "shared_gate_up", "shared_down")
_PROJECTIONS = ("shared_gate", "to_latent", "from_latent")
_NORMS = tuple(
    f"{of}_norm" for of in ("router", "routed_input", "routed_output", "shared_input", "shared_output", "output")
)
# The parameters that only some families have.
_FURTHER = (*_PROJECTIONS, *_NORMS, "expert_factors", "output_bias")
_MATRICES = ("gate_up", "down", "shared_gate_up", "shared_down")
_FLOAT32 = ("correction_bias", *(f"{name}_scales" for name in _MATRICES))
_WIDE = (*FLOATS, torch.float64)
_ROUTED = ("gate_up", "gate_up_bias", "gate_up_scales", "down", "down_bias", "down_scales")


class Routing(NamedTuple):
    """What a loss that balances the experts needs, for the T tokens of one call on one rank."""

    logits: Tensor
    """[T, E], which gradients flow through."""
    counts: Tensor
    """[E], int64: the slots that name each expert."""


@public
class MoE(nn.Module):
    """The router, routed experts and shared expert of one layer. Make one with `from_pretrained`."""

    router: Tensor
    router_bias: Tensor | None
    correction_bias: Tensor | None
    gate_up: Tensor | HeldWeight
    gate_up_bias: Tensor | None
    down: Tensor | HeldWeight
    down_bias: Tensor | None
    shared_gate_up: Tensor | HeldWeight | None
    shared_down: Tensor | HeldWeight | None
    shared_gate: Tensor | None
    to_latent: Tensor | None
    from_latent: Tensor | None
    router_norm: Tensor | None
    routed_input_norm: Tensor | None
    routed_output_norm: Tensor | None
    shared_input_norm: Tensor | None
    shared_output_norm: Tensor | None
    output_norm: Tensor | None
    expert_factors: Tensor | None
    output_bias: Tensor | None
    token_experts: Tensor | None
    shared_recipe: Recipe | None
    input_format: str | None
    """As for `ew.experts`. The shared expert follows it if its weights can."""

    def __init__(
        self,
        *,
        _stored: _native.StoredLayer,
        _tensors: Mapping[str, Tensor],
        _low_bit: Mapping[str, QuantizedWeight],
        _block_rows: Mapping[str, int],
        _ep: ExpertGroup | None = None,
        _number: int = 0,
        _dtype: torch.dtype | None = None,
        _input_format: str | None = None,
    ) -> None:
        super().__init__()
        self._ep, self._number, self.input_format = _ep, _number, _input_format
        tensors = {name: _ep._shard(each) if _ep and name in _ROUTED else each for name, each in _tensors.items()}
        self._block_rows = dict(_block_rows)
        self._activation, self._shared_activation = (
            Activation(kind, limit=limit, alpha=alpha)
            for kind, limit, alpha in (_stored.activation, _stored.shared_activation)
        )
        self._routing, self._steps = _stored.routing, _stored.steps
        self._float32_logits = _stored.float32_logits
        # The layer's type, if its router stays float32. Otherwise the router's type is the layer's.
        self._dtype = _dtype if "float32_router" in self._steps else None
        for name in (*_WEIGHTS, *(name for name in _FURTHER if name in tensors)):
            weight = tensors.get(name)
            if name in _low_bit:
                self.add_module(name, HeldWeight(_low_bit[name], _ep._shard if _ep and name in _ROUTED else None))
            elif name in _block_rows:
                self.register_buffer(name, weight)
            else:
                self.register_parameter(name, None if weight is None else nn.Parameter(weight, requires_grad=False))
        for name in (*_FLOAT32, *({"token_experts"} & tensors.keys())):
            self.register_buffer(name, tensors.get(name))
        self._mark_absent()
        if _ep is not None:
            self._number_weights()
            self.register_load_state_dict_post_hook(MoE._number_weights)
        self.recipe = None
        _recipe_state.attach(self, "recipe", "shared_recipe")

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        *,
        layer: int,
        quantize: str | None = None,
        group_size: int | None = None,
        zeros: str | None = None,
        block: str | tuple[int, int] | None = None,
        input_format: str | None = "auto",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        ep: ExpertGroup | None = None,
        revision: str | None = None,
        token: str | bool | None = None,
    ) -> MoE:
        """Reads only the tensors of `layer`, counted from 0, from a model's folder or from the Hugging Face hub.

        By default the layer is on PyTorch's default device, in the type that its experts are stored in. With `ep`, it
        is on the group's device and reads only this rank's experts, which become `DTensor`s.

        Experts that are stored quantised stay so. `quantize` names a format of `ew.quantize` for the others, and
        `group_size`, `zeros` and `block` are as there. `input_format` is as for `ew.experts`, and "auto" is "fp8" if
        the checkpoint quantises the inputs of int4 or MXFP4 experts. `revision` and `token` are as in
        `huggingface_hub`.
        """
        request = _loading.Request(quantize, group_size, zeros, block)
        _loading.check_options(folder_or_hub_id, request, input_format)
        layer = require_integer("layer", layer)
        if not 0 <= layer < 2**32:
            raise ValueError(f"`layer` is {layer}, but must be the number of a layer, counted from 0")
        dtype = None if dtype is None else require_float(dtype)
        if ep is not None:
            require_group(ep)
        # A device that does not exist fails here, before anything is downloaded.
        device = torch.empty(0, device=ep.device if ep and device is None else device).device

        stored = _loading.open_layer(
            folder_or_hub_id, layer, revision=revision, token=token, agree=ep._agree if ep else None
        )
        if dtype is None:
            dtype = own if (own := getattr(torch, stored.dtype)) in FLOATS else torch.bfloat16
        shapes = dict(stored.shapes)
        if ep and shapes["down"][0] != ep._experts:
            raise ValueError(f"`ep` was made for {ep._experts} experts, but the layer has {shapes['down'][0]}")
        planned, input_format = _plan(stored, request, input_format, dtype)
        tensors, low_bit, block_rows = {}, {}, {}
        wide = (*_FLOAT32, "router") if "float32_router" in stored.steps else _FLOAT32
        for name in (name for name in shapes if not name.endswith("_scales")):
            some = ep.local_experts if ep and name in _ROUTED else None
            if name not in planned:
                element = torch.int32 if name == "token_experts" else torch.float32 if name in wide else dtype
                tensors[name] = _loading.read_tensor(stored, name, element, some).to(device)
            elif (w := _loading.read_weight(stored, name, request, dtype, device, some))._is_packed:
                low_bit[name] = w
            else:
                tensors[name], tensors[f"{name}_scales"], block_rows[name] = w.data, w.scales.contiguous(), w.block_rows
        number = ep._layers.loaded(layer) if ep else 0
        return cls(
            _stored=stored,
            _tensors=tensors,
            _low_bit=low_bit,
            _block_rows=block_rows,
            _ep=ep,
            _number=number,
            _dtype=dtype,
            _input_format=input_format,
        )

    @property
    def recipe(self) -> Recipe | None:
        """How the routed experts train in FP8. Setting it also puts a copy in `shared_recipe`."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        require_option("recipe", recipe, Recipe | None, "None or an ew.Recipe, such as ew.Recipe('block')")
        if recipe is not None and self._block_rows:
            raise TypeError("`recipe` is given, but casts 16-bit weights, and the layer's are FP8; leave it None")
        if recipe is not None and any(isinstance(getattr(self, name), HeldWeight) for name in _MATRICES):
            raise TypeError("`recipe` is given, but casts 16-bit weights, and the layer's are low-bit; leave it None")
        self._recipe = recipe
        self.shared_recipe = None if self.shared_down is None else copy.deepcopy(recipe)

    def forward(
        self, x: Tensor, *, token_ids: Tensor | None = None, return_routing: bool = False
    ) -> Tensor | tuple[Tensor, Routing]:
        """The layer's output for `x`, [..., H], in the same shape. No residual is added.

        Only a layer that has `token_experts` reads `token_ids`, [...], which are the model's input ids.
        """
        try:
            y, logits, ids = self._forward(x, token_ids)
        except Exception as error:
            if self._ep is not None:
                self._ep._refuse(error)
            raise
        if not return_routing:
            return y
        # torch.bincount would wait for the GPU.
        slots = ids.flatten()
        return y, Routing(logits, slots.new_zeros(self.router.shape[0]).scatter_add_(0, slots, torch.ones_like(slots)))

    def _forward(self, x: Tensor, token_ids: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        hidden = self.router.shape[1]
        if isinstance(x, Tensor) and x.dtype in FLOATS and (dtype := autocast_dtype(x)):
            # Once, and not in each of the three operations, which would each keep a copy for the backward pass.
            x = x.to(dtype)
        elif not isinstance(x, Tensor) or x.dtype != self._own_dtype():
            found = x.dtype if isinstance(x, Tensor) else f"of type {type(x).__name__}"
            raise TypeError(f"`x` is {found}, but must be a tensor of the layer's type, {self._own_dtype()}")
        if x.dim() == 0 or x.shape[-1] != hidden:
            raise ValueError(f"`x` has shape {list(x.shape)}, but must be [..., {hidden}]")
        if x.device != self.router.device:
            raise ValueError(f"`x` is on {x.device}, but the layer is on {self.router.device}; move one of them")

        tokens, steps = x.reshape(math.prod(x.shape[:-1]), hidden), self._steps
        logits, given = self._logits(tokens), _steps.looked_up(self.token_experts, token_ids, x)
        ids, topk_weights = _steps.slots(logits, self.correction_bias, given, self._routing, steps)
        if self.expert_factors is not None:
            topk_weights = topk_weights * self.expert_factors.float()[ids]

        rows = _steps.normalized(tokens, self.routed_input_norm, steps)
        rows = rows if self.to_latent is None else linear(rows, self.to_latent)
        y = _steps.routed(self._routed, rows, ids, topk_weights, self.router.shape[0], steps)
        y = y if self.from_latent is None else linear(y, self.from_latent)
        y = _steps.normalized(y, self.routed_output_norm, steps)
        if self.shared_down is not None:
            y = y + self._shared(tokens)
        y = y if self.output_bias is None else y + self.output_bias.to(y.dtype)
        return _steps.normalized(y, self.output_norm, steps).view(x.shape), logits, ids

    def _own_dtype(self) -> torch.dtype:
        # FSDP's mixed precision casts even a float32 router.
        dtype = self.router.dtype
        return self._dtype if self._dtype is not None and dtype == torch.float32 else dtype

    def _router_for(self, dtype: torch.dtype) -> Tensor:
        """The weight that tokens of this type are multiplied by."""
        is_split = self._dtype is not None and self.router.dtype == torch.float32 != dtype
        return _steps.in_thirds(self.router, dtype) if is_split else self.router

    def _logits(self, x: Tensor) -> Tensor:
        if self.router_norm is not None:
            x = _steps.normalized(x, self.router_norm.float() * self.router.shape[1] ** -0.5, self._steps)
        if self._dtype is not None:
            logits = float32_linear(x, self._router_for(x.dtype), None).unflatten(1, (-1, len(self.router))).sum(dim=1)
            logits = logits if self.router_bias is None else logits + self.router_bias
        elif self._float32_logits:
            logits = float32_linear(x, self.router, self.router_bias)
        else:
            logits = linear(x, self.router, bias=self.router_bias)
        cap = self._steps.get("logit_cap")
        return logits if cap is None else (logits.float() / cap).tanh() * cap

    def _routed(self, x: Tensor, ids: Tensor, topk_weights: Tensor) -> Tensor:
        gate_up, down = self._weight("gate_up"), self._weight("down")
        # FSDP's mixed precision casts the other parameters, but not spread experts.
        is_wider = self._ep is not None and any(isinstance(w, Tensor) and w.dtype != x.dtype for w in (gate_up, down))
        with torch.autocast(x.device.type, x.dtype) if is_wider else nullcontext():
            return experts(
                x,
                ids,
                topk_weights,
                gate_up,
                down,
                activation=self._activation,
                gate_up_bias=self.gate_up_bias,
                down_bias=self.down_bias,
                input_format=self.input_format,
                recipe=self._recipe,
                ep=self._ep,
            )

    def _shared(self, x: Tensor) -> Tensor:
        ids, factors = _first_experts(x, 1, self._steps.get("shared_scale", 1.0))
        if self.shared_gate is not None:
            factors = factors * float32_linear(x, self.shared_gate, None).sigmoid()
        rows = _steps.normalized(x, self.shared_input_norm, self._steps)
        weights = self._weight("shared_gate_up"), self._weight("shared_down")
        cast, gate = self._input_format_for(weights), self._shared_activation
        y = experts(rows, ids, factors, *weights, activation=gate, input_format=cast, recipe=self.shared_recipe)
        return _steps.normalized(y, self.shared_output_norm, self._steps)

    def _input_format_for(self, weights: tuple[Tensor | QuantizedWeight, ...]) -> str | None:
        return self.input_format if self.input_format and _loading.takes_fp8_inputs(weights) else None

    def warm_up(self) -> None:
        """Compiles, in parallel, every kernel that inference can need on the layer's device and in its type."""
        if self.router.is_meta:
            return

        def weight(w: Any) -> tuple[Tensor, Tensor | None, str]:
            return as_triple(local_experts("weights", w))

        def experts_call(token: Tensor, top_k: int, prefix: str, gate: Activation, *biases: Any) -> _native.Call:
            own = self._weight(f"{prefix}gate_up"), self._weight(f"{prefix}down")
            first, second, x = weight(own[0]), weight(own[1]), readable_rows(local_experts("tensor", token))
            options = *(local_experts("bias", bias) for bias in biases), gate.kind, gate.limit, gate.alpha, False
            fields: Any = x, *_first_experts(x, top_k), first[0], second[0], *options, *first[1:], *second[1:]
            layer = _experts.Experts(*fields)._replace(fp8_inputs=self._input_format_for(own) == "fp8")
            return _experts.checked(layer, x)

        def linear_call(token: Tensor, w: Any, bias: Tensor | None = None) -> _native.Call:
            (data, *storage), x = weight(w), local_experts("tensor", token)
            fields: Any = x, data, None, local_experts("bias", bias), *storage
            return _linear.checked(_linear.Linear(*fields))

        router = self._router_for(self._own_dtype())
        token = router[:1]
        row = token if self.from_latent is None else self.from_latent[:1]
        top_k = 1 if "weights_inputs" in self._steps else self._routing["top_k"]
        calls = [
            experts_call(row, top_k, "", self._activation, self.gate_up_bias, self.down_bias),
            linear_call(token, router, self.router_bias),
        ]
        if self.shared_gate_up is not None:
            calls.append(experts_call(token, 1, "shared_", self._shared_activation, None, None))
        for w in (getattr(self, name) for name in _PROJECTIONS):
            calls += [] if w is None else [linear_call(w[:1], w)]
        with ThreadPoolExecutor(len(calls)) as pool:
            compiling = [pool.submit(call.warm_up) for call in calls]
            # Routing has one kernel, whatever the number of tokens.
            logits = token.new_zeros(1, len(self.router), dtype=torch.float32 if self._float32_logits else None)
            given = None if self.token_experts is None else self.token_experts[:1].long()
            _steps.slots(logits, self.correction_bias, given, self._routing, self._steps)
            for job in compiling:
                job.result()

    def extra_repr(self) -> str:
        count, hidden, intermediate = *self.router.shape, self.down.shape[2]
        count -= int(self._steps.get("identity_experts", 0))
        held = "" if self._ep is None else f", local_experts={self._ep.local_experts}"
        shared = "" if self.shared_down is None else f", shared_intermediate={self.shared_down.shape[2]}"
        shared += "" if self.to_latent is None else f", latent={len(self.to_latent)}"
        formats = [getattr(self._weight(name), "format", "plain") for name in ("gate_up", "down")]
        format = "" if set(formats) == {"plain"} else f", format={'/'.join(dict.fromkeys(formats))}"
        format += "" if self.input_format is None else f", input_format={self.input_format}"
        top_k = self._routing["top_k"]
        return f"hidden={hidden}, intermediate={intermediate}, experts={count}, top_k={top_k}{shared}{format}{held}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle may be older than these attributes.
        later = {"_steps": {}, "_dtype": None, "_shared_activation": state["_activation"], "input_format": None}
        super().__setstate__(later | state)
        self._mark_absent()
        _recipe_state.attach(self, "recipe", "shared_recipe")

    def _mark_absent(self) -> None:
        """Sets the further parts that the layer lacks to None, as plain attributes, which are the quickest to read."""
        vars(self).update({name: None for name in (*_FURTHER, "token_experts") if not hasattr(self, name)})

    def _weight(self, name: str) -> Tensor | QuantizedWeight:
        weight: Tensor | HeldWeight = getattr(self, name)
        if isinstance(weight, HeldWeight):
            return weight.weight
        if name not in self._block_rows:
            return weight
        scales = local_experts(f"{name}_scales", getattr(self, f"{name}_scales"))
        return QuantizedWeight._fp8(local_experts(name, weight), scales, self._block_rows[name], torch.bfloat16)

    def _number_weights(self, *_: object) -> None:
        """Tells the group which layer the weights belong to, so that ranks which call different ones get an error."""
        if self._ep is not None:
            with torch.no_grad():
                weight = local_experts("gate_up", self._weight("gate_up"))
            self._ep._layers.assign(weight if isinstance(weight, Tensor) else weight.data, self._number)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> MoE:
        # Casts only move the buffers: FP8 weights, their scales, and biases whose differences 16 bits cannot hold.
        buffers = {id(buffer) for buffer in self.buffers(recurse=False)}
        if self._dtype is not None:
            buffers |= {id(each) for each in (self.router, self.router.grad) if each is not None}
            self._dtype = fn(torch.empty(0, dtype=self._dtype, device=self.router.device)).dtype

        def apply(tensor: Tensor) -> Tensor:
            if id(tensor) in buffers:
                sample = fn(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
                return fn(tensor) if sample.dtype == tensor.dtype else tensor.to(sample.device)
            return fn(tensor)

        super()._apply(apply, recurse)
        for parameter in self.parameters(recurse=False):
            restore_hooks(parameter)
        self._number_weights()
        return self

    def _make_room_for_decoded(self, name: str, partner: Tensor) -> None:
        """Replaces a quantised weight by a parameter like that of the other projection."""
        held = self._weight(name)
        room = torch.zeros(held.shape, dtype=partner.dtype, device=held.device)
        room = self._ep._shard(room) if self._ep and name in _ROUTED else room
        delattr(self, name)
        self.register_parameter(name, nn.Parameter(room, requires_grad=partner.requires_grad))
        setattr(self, f"{name}_scales", None)
        self._block_rows.pop(name, None)
        self.input_format = None if name in _ROUTED else self.input_format

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **options: Any) -> None:
        weights = {name: self._weight(name) for name in _MATRICES}
        decoded = _migrations.decoded_weights(weights, state_dict, prefix, self._ep._experts if self._ep else 0)
        # PyTorch would convert to or from FP8 as if there were no scales.
        for name in (name for name in _MATRICES if name not in decoded):
            given, held = state_dict.get(prefix + name), getattr(self, name)
            found = "low-bit" if f"{prefix}{name}.header" in state_dict else getattr(given, "dtype", None)
            own = "low-bit" if isinstance(held, HeldWeight) else getattr(held, "dtype", None)
            if found and own and found != own and not (found in _WIDE and own in _WIDE):
                raise TypeError(
                    f"`{prefix}{name}` is {found}, but the layer's is {own}; load both layers with the same `quantize`"
                )
        for name, partner in decoded.items():
            self._make_room_for_decoded(name, partner)
        _migrations.refine_scales(weights, state_dict, prefix)
        if self._ep is not None:
            _keep_own_experts(state_dict, prefix, self._ep)
        for key in (f"{prefix}{name}_scales" for name in self._block_rows):
            if isinstance(scales := state_dict.get(key), Tensor):
                require_finite_scales(key, local_experts(key, scales))
        super()._load_from_state_dict(state_dict, prefix, *args, **options)


def _plan(
    stored: _native.StoredLayer, request: _loading.Request, input_format: str | None, dtype: torch.dtype
) -> tuple[dict[str, QuantizedWeight], str | None]:
    """Checks the options. Returns each weight that will be quantised, on the meta device, and the `input_format`."""
    shapes, is_declared = dict(stored.shapes), stored.fp8_inputs
    planned: dict[str, QuantizedWeight] = {}
    for name in (name for name in _MATRICES if name in shapes):
        w = _loading.as_stored(stored, name, dtype)
        if request.converts(w):
            request.require_sizes("the layer's", *shapes[name.replace("gate_up", "down")][1:])
            w, is_declared = request.unfilled(shapes[name], dtype), False
        elif w is not None and name in _ROUTED:
            request.require_as_stored(w)
        planned |= {} if w is None else {name: w}
    if input_format == "fp8" and not _loading.takes_fp8_inputs(w for name, w in planned.items() if name in _ROUTED):
        raise _loading.unfit_input_format()
    return planned, ("fp8" if is_declared else None) if input_format == "auto" else input_format


def _keep_own_experts(state: dict[str, Any], prefix: str, ep: ExpertGroup) -> None:
    """Leaves a `DTensor` for each routed parameter or buffer, and this rank's experts of each low-bit part."""
    whole = [prefix + name for name in _ROUTED]
    parts = [f"{prefix}{name}.{part}" for name in ("gate_up", "down") for part in _packed.PARTS]
    entries = {key: state[key] for key in whole + parts if isinstance(state.get(key), Tensor) and state[key].dim()}
    for key, own in _shard_state.own_experts(entries, ep._mesh, ep._experts).items():
        state[key] = ep._shard(own) if key in whole else own


def _first_experts(tokens: Tensor, top_k: int, weight: float = 1.0) -> tuple[Tensor, Tensor]:
    """Slots that all name expert 0."""
    shape = (tokens.shape[0], top_k)
    return tokens.new_zeros(shape, dtype=torch.int64), tokens.new_full(shape, weight, dtype=torch.float32)
