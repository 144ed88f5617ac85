"""The public operations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ._arguments import require_float, require_option, require_tensor, require_type
from ._ops import _experts, _grouped, _linear, _main_grad, _route, _slots
from ._ops._experts import ExpertParallel, Experts
from ._ops._grouped import GroupedExperts, dtype_code
from ._ops._linear import Linear
from ._ops._lora import FACTORS, NO_LORA, LoRA, fields_of
from ._ops._main_grad import MainGrad
from ._ops._shards import local_experts, no_experts
from ._runtime._activation import Activation
from ._runtime._library import Operation, unfit_reason
from ._runtime._tensors import FLOATS
from ._runtime._torch import any_autocast_enabled, any_requires_grad
from .quantization._quantized import QuantizedWeight, as_triple
from .quantization._recipe import Recipe
from .quantization._weight_cast import WeightCast, cast_of, data_of

if TYPE_CHECKING:
    from .distributed.group import ExpertGroup


def route(
    logits: Tensor,
    top_k: int,
    *,
    score: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    groups: int = 1,
    keep_groups: int = 1,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Chooses each token's experts from `logits`, [T, E]. Returns int64 ids and float32 weights, both [T, top_k].

    Experts are ranked by `score` ("softmax", "sigmoid" or "sqrtsoftplus") plus `bias`, [E]. With `groups`, only the
    `keep_groups` runs of experts whose two best have the largest sums are considered. Slots come best first, and ties
    go to the lower id. A slot's weight is its unbiased score, divided by the token's sum if `renormalize`, times
    `scale`.
    """
    # The dispatcher would take None for False, the opposite of the default.
    if renormalize is None:
        raise TypeError("`renormalize` is None, but must be of type bool")
    return _route.route(logits, top_k, score, renormalize, bias, groups, keep_groups, scale)


def experts(
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    *,
    activation: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    input_format: str | None = None,
    expert_map: Tensor | None = None,
    output_scale: float = 1.0,
    batch_invariant: bool = False,
    lora: LoRA | None = None,
    recipe: Recipe | None = None,
    casts: tuple[WeightCast | None, WeightCast | None] | None = None,
    main_grads: tuple[MainGrad, MainGrad] | None = None,
    ep: ExpertGroup | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sends each token of `x`, [T, H], through the experts `ids`, [T, k], and sums the results by `topk_weights`.

    `gate_up` is [E, 2I, H], with the gate rows first unless `interleaved` ([E, I, H] for an ungated activation), and
    `down` is [E, H, I]. Both are read in place; pass a transposed view of weights stored the other way round.
    A slot whose id is negative or E is skipped, and a larger id is an error, or on a GPU makes its token NaN. With a
    `recipe`, the GEMMs run in FP8. With `input_format="fp8"`, Hopper casts the activations that meet 4-bit weights.

    With an `expert_map`, ids count more experts than the weights hold, and it gives each one's id here, or -1.
    `output_scale` multiplies `topk_weights`. With `batch_invariant`, a token's bits do not depend on its batch.
    `lora` adds a low-rank term to either weight, in any format.

    For microbatches, `casts` has each weight's `cast_weight`, which the recipe then uses. `main_grads` has a float32
    tensor for each weight, to which the backward pass adds that weight's gradient instead of returning it.

    With `ep`, all of its ranks call this at once. Ids then count the experts of all ranks, and the weights are those
    of `ep.local_experts`. Of a `DTensor` that is sharded by expert, this rank's part is used.
    """
    kind, limit, alpha = _parts_of(activation)
    if ep is not None:
        require_group(ep)
    try:
        if main_grads is not None:
            _for_each_weight("main_grads", main_grads, _main_grad.check, gate_up, down)
        gate_up, down = local_experts("gate_up", gate_up, ep), local_experts("down", down, ep)
        if gate_up_bias is not None or down_bias is not None:
            gate_up_bias = local_experts("gate_up_bias", gate_up_bias, ep)
            down_bias = local_experts("down_bias", down_bias, ep)
        # This identifies the layer to the group. It is taken before autocast, whose copy is new in each call.
        layer_key = gate_up
        if any_autocast_enabled() and out is None:
            x, gate_up, down = _autocast(x, gate_up, down)
        optional: tuple[Any, ...] = ()
        if type(output_scale) is not float:
            _require_scale(output_scale)
        if lora is not None and out is not None:
            raise TypeError("`lora` and `out` are both given, but LoRA makes its own result; leave `out` out")
        # Both run on the passes of training, with or without gradients.
        needs_passes = recipe is not None or lora is not None
        adjusts_slots = expert_map is not None or output_scale != 1.0
        if adjusts_slots and (
            ep is not None or _trains(needs_passes, out, x, topk_weights, gate_up, down, gate_up_bias, down_bias)
        ):
            if expert_map is not None:
                ids = _slots.mapped(ids, expert_map, _down_shape(down)[0] if ep is None else ep._experts)
            topk_weights = _slots.scaled("topk_weights", topk_weights, output_scale)
            expert_map, output_scale = None, 1.0
        if (
            adjusts_slots
            or batch_invariant is not False
            or needs_passes
            or casts is not None
            or input_format is not None
            or not (isinstance(gate_up, Tensor) and isinstance(down, Tensor))
        ):
            number = 0 if recipe is None else _recipe_number(recipe, out, gate_up, down)
            cast_bytes = (
                (None, None) if casts is None else _for_each_weight("casts", casts, data_of, gate_up, down, recipe)
            )
            gate_up, gate_up_scales, gate_up_format = as_triple(gate_up)
            down, down_scales, down_format = as_triple(down)
            optional = (
                gate_up_scales,
                gate_up_format,
                down_scales,
                down_format,
                number,
                None,
                input_format is not None and _is_fp8(input_format),
                expert_map,
                output_scale,
                batch_invariant,
                *cast_bytes,
                *(NO_LORA if lora is None else fields_of(lora, ep)),
            )
        # These are the fields of `Experts`. Inference saves the time of making the record.
        layer: Any = x, ids, topk_weights, gate_up, down, gate_up_bias, down_bias, kind, limit, alpha, interleaved
        layer += optional
        # If a gradient is needed, the operation applies its autograd function by itself.
        if ep is None and out is None and main_grads is None and isinstance(gate_up, Tensor) and gate_up.numel():
            return _experts.experts(*layer)
        trains = _trains(needs_passes, out, x, topk_weights, gate_up, down, gate_up_bias, down_bias)
        if ep is None:
            if trains:
                return _train(main_grads, Experts(*layer))
            return _experts.experts(*layer) if out is None else _write(_experts.experts_into, out, *layer)

        layer_key = layer_key.data if isinstance(layer_key, QuantizedWeight) else layer_key
        if not isinstance(layer_key, Tensor):
            raise TypeError(f"`gate_up` {unfit_reason('Tensor', layer_key)}")
        if trains:
            # It imports the compiler, which takes a second.
            from .distributed import _expert_parallel

            return _expert_parallel.train(ep, layer_key, Experts(*layer), main_grads, _train)
        args = *ExpertParallel(ep._turn, ep._number, layer_key), *layer
        return _experts.expert_parallel(*args) if out is None else _write(_experts.expert_parallel_into, out, *args)
    except Exception as error:
        # A rank that went on instead would meet this call of the others with its next one.
        if ep is not None:
            ep._refuse(error)
        raise


def grouped_experts(
    rows: Tensor,
    counts: Tensor,
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    *,
    scales: Tensor | None = None,
    row_weights: Tensor | None = None,
    activation: str | Activation = "swiglu",
    interleaved: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    input_format: str | None = None,
    output_scale: float = 1.0,
    batch_invariant: bool = False,
    lora: LoRA | None = None,
    recipe: Recipe | None = None,
    casts: tuple[WeightCast | None, WeightCast | None] | None = None,
    main_grads: tuple[MainGrad, MainGrad] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Sends each of `rows` through its expert, and multiplies the result by its one of `row_weights`, if there are any.

    `rows` is [M, H] and sorted by expert, or [E, capacity, H]. `counts`, [E] on their device, gives each expert's rows.
    Sorted rows beyond their sum come out as zeros. Padded rows beyond an expert's count are not read, and their results
    are undefined. E4M3 rows need float32 `scales`, [.., ceil(H / 128)]. The other options are as for `experts`.
    """
    require_tensor("rows", rows)
    _require_scale(output_scale)
    if main_grads is not None:
        _for_each_weight("main_grads", main_grads, _main_grad.check, gate_up, down)
    gate_up, down = local_experts("gate_up", gate_up), local_experts("down", down)
    biases = local_experts("gate_up_bias", gate_up_bias), local_experts("down_bias", down_bias)
    if not _trains(
        recipe is not None or lora is not None or casts is not None, out, rows, row_weights, gate_up, down, *biases
    ):
        if any_autocast_enabled() and out is None:
            rows, gate_up, down = _autocast(rows, gate_up, down)
        # FP8 rows do not say what the result is.
        name, typed = ("rows", rows) if scales is None else ("down", down) if out is None else ("out", out)
        dtype = dtype_code(name, getattr(typed, "dtype", rows.dtype))
        stored = *as_triple(gate_up), *as_triple(down), *biases
        options = *_parts_of(activation), interleaved, _is_fp8(input_format), output_scale, batch_invariant
        layer = rows, counts, scales, row_weights, dtype, *stored, *options
        return _grouped.grouped_experts(*layer) if out is None else _write(_grouped.grouped_experts_into, out, *layer)

    if scales is not None:
        raise TypeError(
            "`scales` is given, but FP8 rows are for inference; call under torch.no_grad() with no `recipe` or `lora`"
        )
    ids, weights = _slots.of_grouped_rows(rows, counts, row_weights, _down_shape(down)[0])
    return experts(
        rows.flatten(0, -2),
        ids,
        weights,
        gate_up,
        down,
        activation=activation,
        interleaved=interleaved,
        gate_up_bias=biases[0],
        down_bias=biases[1],
        input_format=input_format,
        output_scale=output_scale,
        batch_invariant=batch_invariant,
        lora=lora,
        recipe=recipe,
        casts=casts,
        main_grads=main_grads,
        out=out,
    ).view(rows.shape)


def warm_up(
    gate_up: Tensor | QuantizedWeight,
    down: Tensor | QuantizedWeight,
    *,
    dtype: torch.dtype | None = None,
    activation: str | Activation = "swiglu",
    interleaved: bool = False,
    input_format: str | None = None,
) -> None:
    """Compiles every kernel that inference by `experts` or `grouped_experts` can need with these weights and options.

    `dtype` is that of the result, by default `down`'s.
    """
    gate_up, down = local_experts("gate_up", gate_up), local_experts("down", down)
    first, second, (kind, *_) = as_triple(gate_up), as_triple(down), _parts_of(activation)
    # These calls do not pass the dispatcher, which makes such checks.
    given = [("gate_up", "Tensor", first[0]), ("down", "Tensor", second[0])]
    for name, schema_type, value in [*given, ("activation", "str", kind), ("interleaved", "bool", interleaved)]:
        if reason := unfit_reason(schema_type, value):
            raise TypeError(f"`{name}` {reason}")
        if isinstance(value, Tensor) and value.is_meta:
            raise ValueError(f"`{name}` is on meta, but must be on the device that will run it")
    shape = _down_shape(down)
    x = second[0].new_empty(1, shape[1], dtype=down.dtype if dtype is None else require_float(dtype))
    ids, counts = x.new_empty(1, 1, dtype=torch.int32), x.new_empty(shape[0], dtype=torch.int32)
    options: Any = None, None, *_parts_of(activation), interleaved
    fp8_inputs, dtype_number = _is_fp8(input_format), dtype_code("down", x.dtype)
    layer = Experts(x, ids, x[:, :1], first[0], second[0], *options, *first[1:], *second[1:])  # type: ignore[call-arg]
    _experts.warm_up(layer._replace(fp8_inputs=fp8_inputs))
    fields: Any = x, counts, None, None, dtype_number, *first, *second, *options, fp8_inputs, 1.0, False
    _grouped.warm_up(GroupedExperts(*fields))


def _parts_of(activation: str | Activation) -> tuple[str, float | None, float | None]:
    if isinstance(activation, Activation):
        return activation.kind, activation.limit, activation.alpha
    return activation, None, None


def _require_scale(output_scale: object) -> None:
    """The dispatcher would read a tensor's value, and so lose its gradient."""
    require_option(
        "output_scale", output_scale, (int, float), "of type float; a tensor can multiply the weights instead"
    )


def _down_shape(down: Any) -> torch.Size:
    require_type("down", down, (Tensor, QuantizedWeight), "a tensor")
    if len(down.shape) != 3:
        raise ValueError(f"`down` has shape {list(down.shape)}, but must be [experts, hidden, intermediate]")
    return down.shape


def _trains(needs_passes: bool, out: Tensor | None, *inputs: Any) -> bool:
    return needs_passes or (out is None and _need_gradients(*inputs))


def _need_gradients(*inputs: Any) -> bool:
    return torch.is_grad_enabled() and any_requires_grad(*inputs)


def _train(main_grads: Any, layer: Experts) -> Tensor:
    if _holds_none(layer.gate_up):
        others = layer.topk_weights, layer.gate_up, layer.down, layer.gate_up_bias, layer.down_bias
        return no_experts(layer.x, layer.x.shape, *others, *(getattr(layer, name) for name in FACTORS))
    if main_grads is not None and _need_gradients(layer.gate_up, layer.down):
        return _main_grad.experts(main_grads, layer)
    return _experts.experts(*layer)


def _for_each_weight(name: str, pair: Any, function: Any, gate_up: Any, down: Any, *others: Any) -> tuple[Any, Any]:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        raise TypeError(f"`{name}` is of type {type(pair).__name__}, but must be a pair, for `gate_up` and `down`")
    return function(f"{name}[0]", pair[0], gate_up, *others), function(f"{name}[1]", pair[1], down, *others)


def _holds_none(w: Any) -> bool:
    """Whether `w` is the weight of a rank without experts."""
    return isinstance(w, (Tensor, QuantizedWeight)) and w.shape[:1] == (0,)


def require_group(value: Any) -> None:
    # Importing the class would cost programs on one device a second.
    if not hasattr(value, "_run_layer"):
        raise TypeError(f"`ep` is of type {type(value).__name__}, but must be an ew.ExpertGroup")


def linear(
    x: Tensor,
    w: Tensor | QuantizedWeight,
    *,
    bias: Tensor | None = None,
    input_format: str | None = None,
    recipe: Recipe | None = None,
    cast: WeightCast | None = None,
    main_grad: MainGrad = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ w.T + bias` for `x` [..., inputs] and `w` [outputs, inputs]. `out` may be float32.

    `cast` and `main_grad` are as one of the `casts` and `main_grads` of `experts`.
    """
    _main_grad.check("main_grad", main_grad, w)
    return _run_linear(x, w, None, bias, input_format, recipe, cast, main_grad, out)


def grouped_linear(
    x: Tensor,
    w: Tensor | QuantizedWeight,
    counts: Tensor,
    *,
    bias: Tensor | None = None,
    input_format: str | None = None,
    recipe: Recipe | None = None,
    cast: WeightCast | None = None,
    main_grad: MainGrad = None,
    out: Tensor | None = None,
) -> Tensor:
    """A `linear` for each expert of `w`, [E, outputs, inputs], over rows of `x` that are sorted by expert.

    `counts`, [E] on `x`'s device, gives each expert's rows. Rows beyond their sum come out as zeros. Of a
    `DTensor` that is sharded by expert, this rank's part is used.
    """
    if counts is None:
        raise TypeError("`counts` is None, but must be a tensor")
    _main_grad.check("main_grad", main_grad, w)
    w, bias = local_experts("w", w), local_experts("bias", bias)
    if _holds_none(w) and len(w.shape) == 3 and isinstance(x, Tensor):
        _is_fp8(input_format)
        (x,) = _autocast(x)
        return no_experts(x, (*x.shape[:-1], w.shape[1]), w, bias) if out is None else out.zero_()
    return _run_linear(x, w, counts, bias, input_format, recipe, cast, main_grad, out)


def cast_weight(w: Tensor, recipe: Recipe) -> WeightCast:
    """The casts that `recipe` makes of `w` in both passes, for calls to share until `w` changes."""
    require_type("recipe", recipe, Recipe, "an ew.Recipe, such as ew.Recipe('block')")
    w = local_experts("w", w)
    require_tensor("w", w)
    return cast_of(_autocast(w)[0], recipe)


def float32_linear(x: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
    """A `linear` whose FP32 sums are not rounded, for a router's logits."""
    if any_autocast_enabled():
        x, w = _autocast(x, w)
    return _linear.linear(*Linear(x, w, None, bias, float32=True))


def _run_linear(
    x: Tensor,
    w: Any,
    counts: Tensor | None,
    bias: Tensor | None,
    input_format: str | None,
    recipe: Recipe | None,
    cast: WeightCast | None,
    main_grad: MainGrad,
    out: Tensor | None,
) -> Tensor:
    if any_autocast_enabled() and out is None:
        x, w = _autocast(x, w)
    call: tuple[Any, ...] = x, w, counts, bias
    if recipe is not None or cast is not None or input_format is not None or not isinstance(w, Tensor):
        (data, scales, format), number = as_triple(w), _recipe_number(recipe, out, w)
        cast_bytes = data_of("cast", cast, w, recipe)
        call = Linear(x, data, counts, bias, scales, format, number, False, _is_fp8(input_format), cast_bytes)
    if main_grad is not None and out is None and _need_gradients(w):
        return _main_grad.linear(main_grad, Linear(*call))
    return _linear.linear(*call) if out is None else _write(_linear.linear_into, out, *call)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The type that autocast gives the GEMMs of `x`, if it is on."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind) else None


def _autocast(x: Any, *weights: Any) -> tuple[Any, ...]:
    """Like PyTorch's own rule, this leaves float64 alone."""
    dtype = autocast_dtype(x) if isinstance(x, Tensor) else None
    if dtype is None:
        return x, *weights
    return tuple(
        each.to(dtype) if isinstance(each, Tensor) and each.dtype in FLOATS else each for each in (x, *weights)
    )


def _is_fp8(input_format: object) -> bool:
    if input_format is not None and not (isinstance(input_format, str) and input_format == "fp8"):
        raise ValueError(f"`input_format` is {input_format!r}, but must be 'fp8' or None")
    return input_format is not None


def _recipe_number(recipe: Any, out: Tensor | None, *weights: Any) -> int:
    if recipe is None:
        return 0
    if not isinstance(recipe, Recipe):
        raise TypeError(f"`recipe` is {recipe!r}, but must be an ew.Recipe, such as ew.Recipe('block')")
    if any(isinstance(w, QuantizedWeight) for w in weights):
        raise TypeError("`recipe` is given with a QuantizedWeight, but casts 16-bit weights; leave it out")
    if out is not None:
        raise TypeError("`recipe` and `out` are both given, but a recipe makes its own result; leave `out` out")
    return recipe._number


def _write(operation: Operation, out: Tensor, *args: Any) -> Tensor:
    operation(out, *args)
    return out
