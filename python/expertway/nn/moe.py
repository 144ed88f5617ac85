"""A whole MoE layer, new or of a pretrained model."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .._arguments import require_float, require_integer, require_magnitude, require_option
from .._ops._shards import local_experts, restore_hooks
from .._pickles import public
from .._runtime._activation import Activation
from .._runtime._tensors import FLOATS
from ..functional import autocast_dtype, experts, float32_linear, linear, require_group
from ..quantization._quantized import QuantizedWeight
from ..quantization._recipe import Recipe
from . import _balancing, _loading, _new, _pretrained, _recipe_state, _state, _steps, _warm_up
from ._held import HeldWeight
from ._microbatches import drop_casts, kept_casts
from ._parts import FLOAT32, FURTHER, MATRICES, ROUTED, WEIGHTS, Parts

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup


class Routing(NamedTuple):
    """What a loss that balances the experts needs, for the T tokens of one call on one rank."""

    logits: Tensor
    """[T, E], which gradients flow through. Those of padding are -inf."""
    counts: Tensor
    """[E], int64: the slots that name each expert."""


@public
class MoE(nn.Module):
    """The router, routed experts and shared expert of one layer. The constructor makes a new, trainable one.

    `score`, `renormalize`, `groups`, `keep_groups` and `scale` are as for `ew.route`. `shared_intermediate` adds a
    shared expert of that width, and `bias_update_rate` a `correction_bias` for `update_bias`. `init_std` is for
    `reset_parameters`. With `ep`, all of its ranks make the layer at once, and each holds its own experts.
    """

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

    _init_std: float | None = None
    _bias_update_rate: float | None = None
    # The slots that each expert has had since `update_bias`. Were it a buffer, DDP would overwrite it with rank 0's.
    _load: Tensor | None = None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        renormalize: bool = True,
        groups: int = 1,
        keep_groups: int = 1,
        scale: float = 1.0,
        activation: str | Activation = "swiglu",
        shared_intermediate: int | None = None,
        bias_update_rate: float | None = None,
        init_std: float | None = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        ep: ExpertGroup | None = None,
    ) -> None:
        super().__init__()
        routing = {"top_k": top_k, "score": score, "renormalize": renormalize, "scale": scale}
        parts = _new.empty_parts(
            hidden,
            intermediate,
            num_experts,
            routing=routing | {"groups": groups, "keep_groups": keep_groups},
            activation=activation,
            shared_intermediate=shared_intermediate,
            has_correction_bias=bias_update_rate is not None,
            device=device,
            dtype=dtype,
            ep=ep,
        )
        self._assemble(parts, ep, ep._layers.new() if ep else 0)
        self._init_std = None if init_std is None else require_magnitude("init_std", init_std)
        self.bias_update_rate = bias_update_rate
        self.requires_grad_().reset_parameters()

    def _assemble(self, parts: Parts, ep: ExpertGroup | None, number: int) -> None:
        """`number` identifies the layer to `ep`."""
        self._ep, self._number, self.input_format = ep, number, parts.input_format
        tensors = {name: ep._shard(each) if ep and name in ROUTED else each for name, each in parts.tensors.items()}
        self._block_rows, self._dtype = parts.block_rows, parts.dtype
        self._activation, self._shared_activation = parts.activation, parts.shared_activation
        self._routing, self._steps, self._float32_logits = parts.routing, parts.steps, parts.float32_logits
        for name in (*WEIGHTS, *(name for name in FURTHER if name in tensors)):
            weight = tensors.get(name)
            if name in parts.low_bit:
                self.add_module(name, HeldWeight(parts.low_bit[name], ep._shard if ep and name in ROUTED else None))
            elif name in parts.block_rows:
                self.register_buffer(name, weight)
            else:
                self.register_parameter(name, None if weight is None else nn.Parameter(weight, requires_grad=False))
        for name in (*FLOAT32, *({"token_experts"} & tensors.keys())):
            self.register_buffer(name, tensors.get(name))
        self._mark_absent()
        if ep is not None:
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
        parts = _pretrained.read(stored, request, input_format=input_format, device=device, dtype=dtype, ep=ep)
        loaded = cls.__new__(cls)
        nn.Module.__init__(loaded)
        loaded._assemble(parts, ep, ep._layers.loaded(layer) if ep else 0)
        return loaded

    def reset_parameters(self) -> None:
        """Draws each matrix as `nn.Linear` does, or from a normal distribution if the layer has an `init_std`.

        A seed gives the same layer on any number of ranks. Ranks that share it, by `ep` or FSDP, call this at once.
        """
        if self.token_experts is not None or any(isinstance(self._weight(name), QuantizedWeight) for name in MATRICES):
            raise TypeError("a layer with quantised weights or `token_experts` cannot be reset; load a state into it")
        parameters = {name: getattr(self, name) for name in (*WEIGHTS, *FURTHER)}
        _new.initialize({name: each for name, each in parameters.items() if each is not None}, self._init_std)
        for each in (self.correction_bias, self._load):
            if each is not None:
                each.zero_()

    @property
    def recipe(self) -> Recipe | None:
        """How the routed experts train in FP8. Setting it also puts a copy in `shared_recipe`."""
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | None) -> None:
        require_option("recipe", recipe, Recipe | None, "None or an ew.Recipe, such as ew.Recipe('block')")
        if recipe is not None and self._block_rows:
            raise TypeError("`recipe` is given, but casts 16-bit weights, and the layer's are FP8; leave it None")
        if recipe is not None and any(isinstance(getattr(self, name), HeldWeight) for name in MATRICES):
            raise TypeError("`recipe` is given, but casts 16-bit weights, and the layer's are low-bit; leave it None")
        self._recipe = recipe
        self.shared_recipe = None if self.shared_down is None else copy.deepcopy(recipe)

    @property
    def bias_update_rate(self) -> float | None:
        """The step of `update_bias`. Unless it is None, calls in training mode count each expert's load."""
        return self._bias_update_rate

    @bias_update_rate.setter
    def bias_update_rate(self, rate: float | None) -> None:
        if rate is None:
            self._bias_update_rate = self._load = None
            return
        rate = require_magnitude("bias_update_rate", rate)
        if self.correction_bias is None or self.token_experts is not None:
            raise ValueError(
                f"`bias_update_rate` is {rate}, but no `correction_bias` chooses this layer's experts; leave it None, "
                "or pass it to the constructor of a new layer"
            )
        self._bias_update_rate, self._load = rate, _balancing.load_beside(self.correction_bias, self._load)

    def update_bias(self, *, process_group: dist.ProcessGroup | None = None) -> Tensor:
        """Balances without a loss, as DeepSeek-V3 does. Call it after each step of the optimiser, on all ranks.

        It lowers the `correction_bias` of each expert with more than the mean load since the last update, and raises
        that of each with less. It returns that load, int64 [E]. `process_group` is as for `balancing_loss`.
        """
        if self._bias_update_rate is None or self.correction_bias is None:
            raise ValueError("`bias_update_rate` is None, so no load was counted; set it, to 0.001 for example")
        ranks = _balancing.ranks_of(process_group, self._ep)
        self._load = _balancing.load_beside(self.correction_bias, self._load)
        return _balancing.update_bias(self.correction_bias, self._load, self._bias_update_rate, ranks)

    def balancing_loss(
        self, routing: Routing, *, process_group: dist.ProcessGroup | None = None, local: bool = False
    ) -> Tensor:
        """The Switch Transformer's load-balancing loss for one call's `routing`. It is 1 if the load is even.

        All ranks of `process_group` call this at once, and the mean of their results is the loss of all their tokens
        as one batch. The group can be left out on one rank, or if `ep` has all ranks. With `local`, it is the loss of
        this rank's tokens alone.
        """
        if self.token_experts is not None:
            raise ValueError("this layer looks its experts up in `token_experts`, so no loss can balance them")
        logits, counts = _balancing.checked_routing(routing, self.router)
        ranks = self._ranks_of_loss(process_group, local)
        return _balancing.balancing_loss(logits, counts, self._routing["score"], self._routing["top_k"], ranks)

    def z_loss(
        self, routing: Routing, *, process_group: dist.ProcessGroup | None = None, local: bool = False
    ) -> Tensor:
        """ST-MoE's router z-loss, the mean of `logsumexp(logits) ** 2`. The arguments are as for `balancing_loss`."""
        logits, _ = _balancing.checked_routing(routing, self.router)
        return _balancing.z_loss(logits, self._ranks_of_loss(process_group, local))

    def _ranks_of_loss(self, process_group: dist.ProcessGroup | None, local: bool) -> dist.ProcessGroup | None:
        if require_option("local", local, bool) and process_group is not None:
            raise ValueError("`local` is True, but `process_group` is given too; leave one of them out")
        return None if local else _balancing.ranks_of(process_group, self._ep)

    def forward(
        self,
        x: Tensor,
        *,
        mask: Tensor | None = None,
        token_ids: Tensor | None = None,
        return_routing: bool = False,
        is_first_microbatch: bool | None = None,
    ) -> Tensor | tuple[Tensor, Routing]:
        """The layer's output for `x`, [..., H], in the same shape. No residual is added.

        `mask`, [...], is 0 or False for padding, which reaches no routed expert, loss or count, and comes out as zeros.
        Only a layer that has `token_experts` reads `token_ids`, [...], which are the model's input ids.
        With a recipe, an `is_first_microbatch` of False says that the routed experts are as they were when it was last
        True, so that their FP8 casts can be reused.
        """
        try:
            if is_first_microbatch is not None:
                require_option("is_first_microbatch", is_first_microbatch, bool, "True, False or None")
            x = self._checked(x)
            is_real = None if mask is None else _balancing.real_tokens(mask, x)
            y, logits, ids = self._forward(x, is_real, token_ids, is_first_microbatch)
        except Exception as error:
            if self._ep is not None:
                self._ep._refuse(error)
            raise
        load = self._load if self.training else None
        if load is None and not return_routing:
            return y
        counts = _balancing.count_slots(ids, self.router.shape[0])
        if load is not None:
            # FSDP moves a module without `_apply`.
            if load.device != counts.device:
                self._load = load = _balancing.load_beside(counts, load)
            _balancing.add_load(load, counts)
        if not return_routing:
            return y
        return y, Routing(logits if is_real is None else logits.where(is_real, -torch.inf), counts)

    def _checked(self, x: Tensor) -> Tensor:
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
        return x

    def _forward(
        self, x: Tensor, is_real: Tensor | None, token_ids: Tensor | None, is_first: bool | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, steps = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), self._steps
        # Padding may hold NaN, which a gradient of zero would not keep out of the weights' gradients.
        tokens = tokens if is_real is None else tokens.where(is_real, 0)
        logits, given = self._logits(tokens), _steps.looked_up(self.token_experts, token_ids, x, is_real)
        ids, topk_weights = _steps.slots(logits, self.correction_bias, given, self._routing, steps)
        if self.expert_factors is not None:
            topk_weights = topk_weights * self.expert_factors.float()[ids]
        ids = ids if is_real is None else ids.where(is_real, -1)

        rows = _steps.normalized(tokens, self.routed_input_norm, steps)
        rows = rows if self.to_latent is None else linear(rows, self.to_latent)
        y = _steps.routed(partial(self._routed, is_first), rows, ids, topk_weights, self.router.shape[0], steps)
        y = y if self.from_latent is None else linear(y, self.from_latent)
        y = _steps.normalized(y, self.routed_output_norm, steps)
        if self.shared_down is not None:
            y = y + self._shared(tokens)
        y = y if self.output_bias is None else y + self.output_bias.to(y.dtype)
        y = _steps.normalized(y, self.output_norm, steps)
        return (y if is_real is None else y.where(is_real, 0)).view(x.shape), logits, ids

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

    def _routed(self, is_first: bool | None, x: Tensor, ids: Tensor, topk_weights: Tensor) -> Tensor:
        gate_up, down = self._weight("gate_up"), self._weight("down")
        # FSDP's mixed precision casts the other parameters, but not spread experts.
        is_wider = self._ep is not None and any(isinstance(w, Tensor) and w.dtype != x.dtype for w in (gate_up, down))
        with torch.autocast(x.device.type, x.dtype) if is_wider else nullcontext():
            casts = kept_casts(self, gate_up, down, self._recipe, is_first)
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
                casts=casts,
                ep=self._ep,
            )

    def _shared(self, x: Tensor) -> Tensor:
        ids, factors = _steps.first_experts(x, 1, self._steps.get("shared_scale", 1.0))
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
        _warm_up.compile_kernels(self)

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
        vars(self).update({name: None for name in (*FURTHER, "token_experts") if not hasattr(self, name)})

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

    def _move_load(self) -> None:
        if self._load is not None and self.correction_bias is not None:
            self._load = _balancing.load_beside(self.correction_bias, self._load)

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

        drop_casts(self)
        super()._apply(apply, recurse)
        for parameter in self.parameters(recurse=False):
            restore_hooks(parameter)
        self._number_weights()
        self._move_load()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **options: Any) -> None:
        _state.prepare(self, state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **options)
        self._move_load()
