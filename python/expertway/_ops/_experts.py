"""The layer: its record, kernels, fakes and gradient."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import Operation, writing
from .._runtime._tensors import execution_context, optional_view, readable_rows, view_of
from .._runtime._weights import weight_shape
from ..quantization._recipe import numbered, start_pass
from ._autograd import refuse_second_order, restore, returned, save, wanted, weight_gradient_like
from ._flops import per_row, rows_in_use
from ._lora import FACTORS, RANK_STEP

# The dispatcher passes only plain values, so an operation names its `ExpertGroup` by number.
groups: WeakValueDictionary[int, Any] = WeakValueDictionary()

_WEIGHTS = ("gate_up", "down")
_DIFFERENTIABLE = ("x", "topk_weights", *_WEIGHTS, "gate_up_bias", "down_bias", *FACTORS)
# The gradients that read `x`.
_NEED_X = {"gate_up", "gate_up_a"}


class Experts(NamedTuple):
    x: Tensor
    ids: Tensor
    topk_weights: Tensor
    gate_up: Tensor
    down: Tensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation: str
    limit: float | None
    alpha: float | None
    interleaved: bool
    gate_up_scales: Tensor | None = None
    gate_up_format: str = ""
    down_scales: Tensor | None = None
    down_format: str = ""
    # The number of a `Recipe`, or 0 for none.
    recipe: int = 0
    # A bound on the used slots, which a rank knows of the tokens that it has received.
    most_rows: int | None = None
    fp8_inputs: bool = False
    expert_map: Tensor | None = None
    output_scale: float = 1.0
    batch_invariant: bool = False
    # The bytes of each weight's `WeightCast`.
    gate_up_cast: Tensor | None = None
    down_cast: Tensor | None = None
    # The rest is a `LoRA`, with its adapters side by side along the rank. A call without one has 0 `adapters`.
    gate_up_a: Tensor | None = None
    gate_up_b: Tensor | None = None
    gate_up_lora_scale: float = 1.0
    down_a: Tensor | None = None
    down_b: Tensor | None = None
    down_lora_scale: float = 1.0
    adapter_ids: Tensor | None = None
    adapters: int = 0

    def gate_up_shape(self) -> torch.Size:
        """[experts, outputs, hidden], whatever the format."""
        shape = weight_shape(self.gate_up, self.gate_up_scales, self.gate_up_format)
        if len(shape) != 3:
            raise ValueError(f"`gate_up` has shape {list(shape)}, but must be [experts, outputs, hidden]")
        return shape


class ExpertParallel(NamedTuple):
    """What expert parallelism adds to a call."""

    # Calls write to this, which keeps them in order under torch.compile.
    order_token: Tensor
    group: int
    # The weight that identifies the layer.
    layer_key: Tensor


class _Saved(NamedTuple):
    pre_activation: Tensor
    shrunk: Tensor
    counts: Tensor
    token_of_row: Tensor
    row_of_slot: Tensor


class _Backward(NamedTuple):
    grad: Tensor
    # The names of the fields whose gradients are returned, between spaces.
    wanted: str


class _MainGrads(NamedTuple):
    main_grad: Tensor | None
    down_main_grad: Tensor | None


def checked(layer: Experts, x: Tensor) -> _native.Call:
    """The native call. `x` is `readable_rows` of the layer's."""
    return _native.experts(_tensors.reader, execution_context(x.get_device()), x, layer)


def warm_up(layer: Experts) -> None:
    """Compiles every kernel that inference with these weights can need, for any number of tokens."""
    checked(layer, readable_rows(layer.x)).warm_up()


def _start_pass(layer: Experts, x: Tensor, across: Any = None) -> _native.TrainingCall:
    """With `across`, the pass ends in a combine, and its results are those of this rank's own tokens."""
    return start_pass(checked(layer, x), x, layer.recipe, layer.gate_up_cast, layer.down_cast, across)


def _experts(layer: Experts, out: Tensor | None = None, across: Any = None) -> Tensor:
    x = readable_rows(layer.x)
    if layer.recipe or layer.adapters or layer.most_rows is not None:
        return _start_pass(layer, x, across).experts_forward(layer.most_rows)
    y = _tensors.empty_like(x) if out is None else out
    _native.run_experts(_tensors.reader, execution_context(x.get_device()), x, layer, y, _tensors.new_scratch)
    return y


def group_numbered(number: int) -> Any:
    if (group := groups.get(number)) is None:
        raise _native.Error("the expert group of this call no longer exists")
    return group


def _expert_parallel(parallel: ExpertParallel, layer: Experts, out: Tensor | None = None) -> Tensor:
    group = group_numbered(parallel.group)
    try:
        call = checked(layer, x := readable_rows(layer.x))
        y = _tensors.empty_like(x) if out is None else out
        group._run_layer(parallel.layer_key, call, y, x.get_device())
        return y
    except (ValueError, TypeError, RuntimeError) as error:
        # A compiled graph comes straight here, so nobody else would tell the other ranks.
        group._native.refuse(str(error))
        raise


def _forward_saving(layer: Experts, across: Any = None) -> tuple[Tensor, ...]:
    y, saved = _start_pass(layer, readable_rows(layer.x), across).experts_forward_saving(layer.most_rows)
    return y, *saved


def _backward(
    given: _Backward, saved: _Saved, layer: Experts, main_grads: Any = (None, None), across: Any = None
) -> list[Tensor]:
    grad, index, names = readable_rows(given.grad), layer.x.get_device(), given.wanted.split()
    # `x` is only a stand-in otherwise, and must not be copied a second time.
    call = _start_pass(layer, readable_rows(layer.x) if _NEED_X.intersection(names) else grad, across)
    parts = [readable_rows(part.contiguous()) for part in saved]
    views = [view_of(name, part, index) for name, part in zip(saved._fields, parts, strict=True)]
    totals = [optional_view("main_grads", total, index) for total in main_grads]
    found = call.experts_backward(views, view_of("grad", grad, index), names, totals)
    return [found[name] for name in names if name in found]


def _fake(*records: Any) -> Tensor:
    return records[-1].x.new_empty(records[-1].x.shape)


def _fake_forward_saving(layer: Experts) -> tuple[Tensor, ...]:
    x, (experts, outputs, _) = layer.x, layer.gate_up_shape()
    rows = layer.ids.numel() if layer.most_rows is None else layer.most_rows
    indices = (x.new_empty(shape, dtype=torch.int32) for shape in ((experts,), (rows,), layer.ids.shape))
    ranks = sum(-(-a.shape[1] // RANK_STEP) * RANK_STEP for a in (layer.gate_up_a, layer.down_a) if a is not None)
    return _fake(layer), x.new_empty((rows, outputs)), x.new_empty((rows, ranks)), *indices


def _fake_backward(given: _Backward, saved: _Saved, layer: Experts) -> list[Tensor]:
    return [gradient_like(layer, name) for name in given.wanted.split()]


def _fake_backward_adding(totals: _MainGrads, given: _Backward, saved: _Saved, layer: Experts) -> list[Tensor]:
    return [gradient_like(layer, name) for name in _returned_names(given.wanted.split(), totals)]


def gradient_like(layer: Experts, name: str) -> Tensor:
    like = getattr(layer, name)
    return weight_gradient_like(like) if name in _WEIGHTS else like.new_empty(like.shape)


def _flops_per_row(layer: Experts) -> tuple[int, int]:
    """Of the first GEMM and of the second."""
    return per_row(layer.gate_up_shape()), per_row(weight_shape(layer.down, layer.down_scales, layer.down_format))


def _factor_flops(layer: Experts) -> dict[str, int]:
    """For a row and each of LoRA's factors."""
    factors = {name: getattr(layer, name) for name in FACTORS}
    return {name: 0 if factor is None else per_row(factor.shape) // layer.adapters for name, factor in factors.items()}


def _flops(layer: Experts, experts: int | None = None) -> int:
    """`experts` is how many the ids count, if the weights hold only some."""
    ids, experts = layer.ids, layer.gate_up_shape()[0] if experts is None else experts
    if layer.expert_map is not None:
        ids = torch.nn.functional.pad(layer.expert_map, (0, 1), value=-1)[ids.clamp(-1, len(layer.expert_map))]
    most = ids.numel() if layer.most_rows is None else layer.most_rows
    return rows_in_use((ids >= 0) & (ids < experts), most) * sum(
        (*_flops_per_row(layer), *_factor_flops(layer).values())
    )


def _expert_parallel_flops(parallel: ExpertParallel, layer: Experts) -> int:
    """Those of this rank's tokens, wherever their experts are."""
    return _flops(layer, groups[parallel.group]._experts)


def _backward_flops(given: _Backward, saved: _Saved, layer: Experts) -> int:
    names, (first, second) = set(given.wanted.split()), _flops_per_row(layer)
    factors = _factor_flops(layer)
    flops = sum(count for name, count in ({"gate_up": first, "down": second} | factors).items() if name in names)
    # These are the dgrads.
    flops += bool(names - {"down_bias", "down_b"}) * (second + factors["down_a"] + factors["down_b"])
    flops += ("x" in names) * (first + factors["gate_up_a"]) + bool(names & {"x", "gate_up_a"}) * factors["gate_up_b"]
    return rows_in_use(saved.counts, saved.token_of_row.shape[0]) * flops


def forward_pass(ctx: Any, layer: Experts, run: Callable[..., Any]) -> Tensor:
    """`run` is `forward_saving`, at some level of the dispatcher."""
    y, *saved = run(*layer)
    ctx.set_materialize_grads(False)
    # Holding the recipe keeps one alive that the caller made for one call.
    ctx.wanted, ctx.recipe = wanted(layer, _DIFFERENTIABLE), numbered(layer.recipe)
    x: Any = layer.x if _NEED_X.intersection(ctx.wanted) else None
    ids: Any = layer.ids if "topk_weights" in ctx.wanted and layer.down_bias is not None else None
    save(ctx, layer._replace(x=x, ids=ids), *saved)
    return y


def backward_pass(ctx: Any, grad: Tensor | None, names: list[str], main_grads: Any = None) -> Any:
    """`names` are the fields whose gradients it finds."""
    refuse_second_order("experts")
    if grad is None:
        return returned(ctx, {})
    layer, parts = restore(ctx)
    saved = _Saved(*parts)
    # Where `x` or `ids` is not read, any tensor of the right shape and type stands in.
    x, ids = grad if layer.x is None else layer.x, saved.row_of_slot if layer.ids is None else layer.ids
    return returned(ctx, gradients(grad, names, saved, layer._replace(x=x, ids=ids), main_grads))


def gradients(
    grad: Tensor, names: list[str], saved: _Saved, layer: Experts, main_grads: Any, across: Any = None
) -> dict[str, Tensor]:
    """Those of `names`, except for any that are added to `main_grads`. With `across`, no operation is dispatched."""
    given = _Backward(grad, " ".join(names))
    if across:
        found = _backward(given, saved, layer, main_grads or (None, None), across)
    elif main_grads is None:
        found = backward(*given, *saved, *layer)
    else:
        found = backward_adding(*main_grads, *given, *saved, *layer)
    return dict(zip(_returned_names(names, main_grads or (None, None)), found, strict=True))


def _returned_names(names: list[str], main_grads: Any) -> list[str]:
    added = [name for name, total in zip(_WEIGHTS, main_grads, strict=True) if total is not None]
    return [name for name in names if name not in added]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, keys: Any, *args: Any) -> Any:
        return forward_pass(ctx, Experts(*args), partial(forward_saving.below_autograd, keys))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return backward_pass(ctx, grads[0], ctx.wanted)


experts = Operation("experts", [Experts], "Tensor", _experts, _fake, _Function, flops=_flops)
experts_into = writing("experts", [Experts], _experts, _flops)
expert_parallel = Operation(
    "expert_parallel", [ExpertParallel, Experts], "Tensor", _expert_parallel, _fake, flops=_expert_parallel_flops
)
expert_parallel_into = writing("expert_parallel", [ExpertParallel, Experts], _expert_parallel, _expert_parallel_flops)
forward_saving = Operation(
    "experts_forward_saving",
    [Experts],
    "(Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward_saving,
    _fake_forward_saving,
    flops=_flops,
)
backward = Operation(
    "experts_backward", [_Backward, _Saved, Experts], "Tensor[]", _backward, _fake_backward, flops=_backward_flops
)
backward_adding = Operation(
    "experts_backward_adding",
    [_MainGrads, _Backward, _Saved, Experts],
    "Tensor[]",
    lambda totals, given, saved, layer: _backward(given, saved, layer, totals),
    _fake_backward_adding,
    flops=lambda _, *others: _backward_flops(*others),
)
