"""`GroupedLinear`."""

from __future__ import annotations

import contextlib
import itertools
import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._arguments import require_tensor
from .._runtime._torch import any_autocast_enabled
from ..functional import grouped_linear
from ..nn import _recipe_state
from ..nn._microbatches import drop_casts, kept_cast
from ..quantization._recipe import Recipe
from ._parameters import is_plain, join, joined_main_grad

_INITIAL_STD = 0.023


class GroupedLinear(nn.Module):
    """A linear layer for each of `num_gemms` experts, over rows that are sorted by expert.

    The arguments are TransformerEngine's. `recipe`, which is also an attribute, selects FP8.
    """

    # The step from one expert's parameters to the next one's, in the buffer that holds them all.
    _step = 1

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: torch.device | str | int = "cuda",
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
        *,
        recipe: Recipe | None = None,
    ) -> None:
        super().__init__()
        _check_sizes(num_gemms=num_gemms, in_features=in_features, out_features=out_features)
        _refuse_tensor_parallelism(tp_group, tp_size, parallel_mode)
        _refuse(ub_overlap_rs=ub_overlap_rs, ub_overlap_ag=ub_overlap_ag, delay_wgrad_compute=delay_wgrad_compute)
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.use_bias, self.return_bias, self.fuse_wgrad_accumulation = bias, return_bias, fuse_wgrad_accumulation
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.init_method, self.name, self.recipe = init_method, name, recipe
        _recipe_state.attach(self, "recipe")

        shapes = {"weight": (out_features, in_features), "bias": (out_features,)}
        wholes = {k: torch.empty(num_gemms, *shapes[k], dtype=params_dtype, device=device) for k in self._kinds()}
        # An optimizer's state is saved by position, so the order is TransformerEngine's: weight0, bias0, weight1...
        for expert, kind in itertools.product(range(num_gemms), wholes):
            if not self._is_single(kind):
                self.register_parameter(
                    f"{kind}{expert}", nn.Parameter(wholes[kind][range(num_gemms)[:: self._step][expert]])
                )
        for kind in filter(self._is_single, wholes):
            self.register_parameter(kind, nn.Parameter(wholes[kind]))
        self.reset_parameters(defer_init=wholes["weight"].is_meta)

    def _kinds(self) -> tuple[str, ...]:
        return ("weight", "bias") if self.use_bias else ("weight",)

    def _is_single(self, kind: str) -> bool:
        return self.single_grouped_weight if kind == "weight" else self.single_grouped_bias

    def _names(self, kind: str) -> list[str]:
        return [kind] if self._is_single(kind) else [f"{kind}{expert}" for expert in range(self.num_gemms)]

    def _parts(self, kind: str) -> list[Tensor]:
        return [getattr(self, name) for name in self._names(kind)]

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        """Calls `init_method` on each expert's weight, and zeroes the biases."""
        if defer_init:
            return
        initialize = self.init_method or (lambda weight: weight.normal_(std=_INITIAL_STD))
        tracker = self.get_rng_state_tracker
        stream = [self.rng_tracker_name] if self.rng_tracker_name else []
        weights = self._parts("weight")
        with contextlib.nullcontext() if tracker is None else tracker().fork(*stream):
            for weight in weights[0].unbind() if self.single_grouped_weight else weights:
                initialize(weight)
        for bias in self._parts("bias") if self.use_bias else ():
            bias.zero_()

    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor | list[Tensor]]:
        """`inp` is [rows, in_features], and `m_splits` gives each expert's number of rows."""
        if dgrad_out is not None:
            raise ValueError("`dgrad_out` is given, but must be None: autograd allocates the input's gradient")
        require_tensor("inp", inp)
        if inp.dim() < 2 or inp.shape[-1] != self.in_features:
            raise ValueError(f"`inp` has shape {list(inp.shape)}, but must be [rows, {self.in_features}]")
        if out is not None and inp.dim() != 2:
            raise ValueError(f"`inp` has shape {list(inp.shape)}, but must be a matrix when `out` is given")
        rows = inp.flatten(0, -2)
        counts = _counts(m_splits, self.num_gemms, rows)
        fused, overwrite = self.fuse_wgrad_accumulation, bool(is_first_microbatch)
        parts, single = self._parts("weight"), self.single_grouped_weight
        weight = join(parts, single, fused=fused, overwrite=overwrite)
        if inp.dtype != weight.dtype and not any_autocast_enabled():
            raise TypeError(f"`inp` is {inp.dtype}, but the weights are {weight.dtype}; set `params_dtype` to match")
        bias = join(self._parts("bias"), self.single_grouped_bias) if self.use_bias and not self.return_bias else None
        cast = kept_cast(self, self._names("weight")[0], weight, self.recipe, is_first_microbatch)
        main_grad = partial(joined_main_grad, parts, single, overwrite) if fused else None
        y = grouped_linear(rows, weight, counts, bias=bias, recipe=self.recipe, cast=cast, main_grad=main_grad, out=out)
        if inp.dim() != 2:
            y = y.unflatten(0, inp.shape[:-1])
        if not self.return_bias:
            return y
        if not self.use_bias:
            return y, [weight.new_empty(0)] * self.num_gemms
        biases = self._parts("bias")
        return y, biases[0] if self.single_grouped_bias else biases

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> GroupedLinear:
        """`.to()` and its like give each parameter a buffer of its own, so those that moved are put back into one."""
        firsts = {kind: self._parts(kind)[0] for kind in self._kinds() if not self._is_single(kind)}
        homes = {kind: first.untyped_storage() for kind, first in firsts.items() if is_plain(first)}
        drop_casts(self)
        super()._apply(fn, recurse)
        del firsts
        for kind in list(homes):
            parts = self._parts(kind)
            if all(map(is_plain, parts)) and homes.pop(kind) is not parts[0].untyped_storage():
                whole = parts[0].new_empty(len(parts), *parts[0].shape)
                for part, place in zip(parts[:: self._step], whole.unbind(), strict=True):
                    part.data = place.copy_(part.data)
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # An earlier release's pickle has no hooks.
        _recipe_state.attach(self, "recipe")

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8)

    def set_extra_state(self, state: Any) -> None:
        """TransformerEngine's is a pickle, which could run any code, so it is never read."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """Takes either layout of the parameters, with or without extra state. `state_dict` is a copy."""
        state_dict.setdefault(prefix + "_extra_state", None)
        for kind in self._kinds():
            whole, parts = prefix + kind, [f"{prefix}{kind}{expert}" for expert in range(self.num_gemms)]
            found = [key in state_dict for key in parts]
            if self._is_single(kind) and whole not in state_dict and all(found):
                state_dict[whole] = torch.stack([state_dict.pop(key) for key in parts])
            elif not self._is_single(kind) and not any(found) and len(state_dict.get(whole, ())) == len(parts):
                state_dict.update(zip(parts, state_dict.pop(whole).unbind(), strict=True))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.num_gemms}, {self.in_features}, {self.out_features}, bias={self.use_bias}, recipe={self.recipe}"


def _check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not isinstance(size, numbers.Integral) or size < 1:
            raise ValueError(f"`{name}` is {size!r}, but must be an integer above 0")
    if sizes["in_features"] % 8:
        raise ValueError(f"`in_features` is {sizes['in_features']}, but must be a multiple of 8")


def _refuse_tensor_parallelism(group: Any, size: int, mode: str | None) -> None:
    if mode not in (None, "row", "column"):
        raise ValueError(f"`parallel_mode` is {mode!r}, but must be None, 'row' or 'column'")
    ranks = size if group is None else group.size()
    if ranks != 1:
        found = f"`tp_size` is {size}" if group is None else f"`tp_group` has {ranks} ranks"
        raise ValueError(f"{found}, but there is no tensor parallelism; leave it out, and pass one rank's sizes")


def _refuse(**options: bool) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"`{name}` is {value!r}, but only False is supported")


def _counts(m_splits: Any, experts: int, rows: Tensor) -> Tensor:
    if isinstance(m_splits, Tensor):
        if m_splits.shape != (experts,) or m_splits.dtype not in (torch.int32, torch.int64):
            found = f"{m_splits.dtype} of shape {list(m_splits.shape)}"
            raise ValueError(f"`m_splits` is {found}, but must be int32 or int64 of shape [{experts}]")
        if m_splits.device == rows.device:
            return m_splits
        m_splits = m_splits.tolist()
    if not isinstance(m_splits, (list, tuple)) or not all(isinstance(n, (int, numbers.Integral)) for n in m_splits):
        raise TypeError(f"`m_splits` is {m_splits!r}, but must be a list of integers or a tensor")
    if len(m_splits) != experts or min(m_splits) < 0 or sum(m_splits) != rows.shape[0]:
        wanted = f"{experts} counts, none negative, that add up to the {rows.shape[0]} rows of `inp`"
        raise ValueError(f"`m_splits` is {list(m_splits)}, but must be {wanted}")
    if rows.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing():
        raise ValueError(f"`m_splits` is on the host, but must be a tensor on {rows.device} in a CUDA graph")
    return torch.tensor(m_splits, dtype=torch.int64, device="cpu").to(rows.device, non_blocking=True)
