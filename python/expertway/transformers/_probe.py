"""Finds the arguments with which `experts` computes what a transformers experts module does.

The activation is found by running the module's own code. Names and attributes cannot be trusted for that: models
override the gate, and call their clamps different things.
"""

import contextlib
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from .._native import Error
from .._ops._shards import local_experts
from .._runtime._activation import Activation
from ..functional import experts
from ..nn._held import HeldWeight
from ..quantization._checks import is_readable, require_finite_scales
from ..quantization._quantized import BLOCK, STEP, QuantizedWeight

NAME = "expertway"
WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")
# The tensors of an experts module, whose first dimension counts the experts.
STACKS = tuple(name + end for name in WEIGHTS for end in ("", "_bias"))
# The two closest activations that differ where it matters, exact and tanh GELU, are ten times this far apart.
_TOLERANCE = 1e-5
_HUGE = 2.0**40
_WIDTH = 8
_FP8_SUFFIXES = ("scale_inv", "activation_scale")


def operands(module: Any) -> dict[str, Any]:
    """The module's weights, as arguments of `experts`.

    Nothing else here may read a weight. A parametrised one is computed anew on each read, or kept from the first, and
    so a further read would change its random numbers or what gradient checkpointing records.
    """
    found = _plain_operands(module)
    if is_fp8(module):
        _require_fp8_layout(module, found["down"])
        found["gate_up"] = _fp8_weight(module, _first(module), found["gate_up"])
        found["down"] = _fp8_weight(module, "down_proj", found["down"])
    return found


def has_experts(module: Any) -> bool:
    """Whether this is a module of routed experts that consults `experts_implementation`."""
    return hasattr(module, "is_concatenated")


def runs(module: Any) -> bool:
    """Whether this is a module of routed experts that is set to run on Expertway."""
    return has_experts(module) and module.config._experts_implementation == NAME


def is_low_bit(module: Any) -> bool:
    return any(isinstance(child, HeldWeight) for child in module._modules.values())


def is_fp8(module: Any) -> bool:
    return "down_proj_scale_inv" in module._parameters and hasattr(module, "block_size")


def check_scales(module: Any) -> bool:
    """Refuses FP8 scales that are not finite. Returns False if they cannot be read now."""
    for name in (f"{_first(module)}_scale_inv", "down_proj_scale_inv") if is_fp8(module) else ():
        if not is_readable(scales := getattr(module, name)):
            return False
        try:
            # Selective checkpointing would expect these operations again, and a fake mode would hide their results.
            with _disable_current_modes():
                require_finite_scales(name, scales)
        except ValueError as error:
            raise Error(f"Expertway cannot run {type(module).__name__}: {error}") from None
    return True


def _first(module: Any) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _require_fp8_layout(module: Any, down: Tensor) -> None:
    if down.dtype == torch.int8:
        raise _refusal(module, "its weights are packed FP4")
    if module.is_transposed or not module.is_concatenated:
        raise _refusal(module, "its FP8 weights are transposed or interleaved")
    hidden, inner = down.shape[1:]
    if hidden % STEP or inner % STEP:
        raise _refusal(module, f"its FP8 experts are {hidden} by {inner}, not multiples of {STEP}")


def _fp8_weight(module: Any, name: str, data: Tensor) -> QuantizedWeight:
    """Float32 scales of the usual blocks are read in place. Others are converted on every call, and so never stale."""
    if "parametrizations" in module._modules and name in module.parametrizations:
        raise Error(
            f"Expertway cannot run {type(module).__name__}: its {name} is FP8 and parametrised, but FP8 weights are "
            "frozen and mean nothing without their scales. Use PEFT's LoRA, or load 16-bit weights."
        )
    data, scales = data.detach(), getattr(module, f"{name}_scale_inv").detach()
    if data.dtype != torch.float8_e4m3fn:
        raise _refusal(module, f"its {name} is {data.dtype}, not E4M3")
    count, rows, columns = data.shape
    if module.block_size is None:
        block_rows, block_columns, scales = rows, columns, scales.reshape(count, -1, 1)
    else:
        block_rows, block_columns = module.block_size
        if block_columns < columns and (block_rows % STEP or block_columns % BLOCK):
            raise Error(
                f"Expertway cannot run {type(module).__name__}: its blocks are {block_rows} by {block_columns}, which "
                f"span neither whole rows nor multiples of {STEP} by {BLOCK}, and so must be packed. Load the model "
                "with expertway.transformers.from_pretrained."
            )

    # transformers joins the scales of gate and up as they are, though a checkpoint cuts each into blocks on its own.
    half = rows // 2 if name == "gate_up_proj" else rows
    each, across = -(-half // block_rows), -(-columns // block_columns)
    together = scales.shape == (count, -(-rows // block_rows), across)
    apart = half < rows and half % block_rows != 0 and scales.shape == (count, 2 * each, across)
    if together and apart:
        raise _refusal(
            module,
            f"its scales do not show whether gate and up, of {half} rows each, were cut into blocks of {block_rows} "
            "together or apart",
        )
    if not together and not apart:
        raise _refusal(module, f"its {name}_scale_inv has shape {list(scales.shape)}, which does not fit its blocks")
    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    scales = scales.float()
    if apart and each == 1:
        block_rows = half
    elif apart:
        common = math.gcd(half, block_rows)
        scales = scales.unflatten(1, (2, each)).repeat_interleave(block_rows // common, dim=2)
        scales, block_rows = scales[:, :, : half // common].flatten(1, 2), common
    if across > 1 and block_columns > BLOCK:
        scales = scales.repeat_interleave(block_columns // BLOCK, dim=2)[:, :, : -(-columns // BLOCK)]
    if scales.shape[1] > 1 and block_rows > 1 and block_rows % STEP:
        scales, block_rows = scales.repeat_interleave(block_rows, dim=1)[:, :rows], 1
    return QuantizedWeight._fp8(data, scales, BLOCK if scales.shape[1] == 1 else block_rows, torch.bfloat16)


def _as_operand(module: Any, w: Tensor | HeldWeight) -> Tensor | QuantizedWeight:
    if isinstance(w, HeldWeight):
        return w.weight
    # torch.compile cannot read the placements of a `DTensor` that it has transposed.
    return local_experts("w", w).transpose(1, 2) if module.is_transposed else w


def _plain_operands(module: Any) -> dict[str, Any]:
    gate_up, down = module.gate_up_proj if module.has_gate else module.up_proj, module.down_proj
    gate_up, down = _as_operand(module, gate_up), _as_operand(module, down)
    found = {"gate_up": gate_up, "down": down, "interleaved": module.has_gate and not module.is_concatenated}
    if module.has_bias:
        found["gate_up_bias"] = module.gate_up_proj_bias if module.has_gate else module.up_proj_bias
        found["down_bias"] = module.down_proj_bias
    return found


def identify(module: Any, count: int, inner: int) -> Activation:
    """The activation with which `experts` computes what `module` does, given its E and I. Raises `Error` if none."""
    if getattr(module, "has_post_expert_norm", False):
        raise _refusal(module, "it normalises each expert's result before weighting it")
    first = _first(module)
    known = {first, "down_proj"} | ({f"{first}_bias", "down_proj_bias"} if module.has_bias else set())
    if is_fp8(module):
        # Activations get their scales as they come, so the ones that were fixed by calibration are not needed.
        known |= {f"{name}_{suffix}" for name in (first, "down_proj") for suffix in _FP8_SUFFIXES}
    for name, child in module.named_children():
        known |= {f"{name}.{buffer}" for buffer in child._buffers} if isinstance(child, HeldWeight) else set()
    held = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    if extra := [name for name in held if name not in known and not name.startswith("parametrizations.")]:
        raise _refusal(module, f"it holds {', '.join(extra)}, which would be ignored")

    function = module._apply_gate if module.has_gate else module.act_fn
    name = (
        f"its gate function ({_name(function)}{f' with {_name(module.act_fn)}' if hasattr(module, 'act_fn') else ''})"
    )
    try:
        error, activation = _closest(module, function, inner)
    except Exception as problem:
        raise _refusal(module, f"{name} fails on a sample of values: {problem}") from problem
    if not error <= _TOLERANCE:
        raise _refusal(module, f"{name} is none of the activations that expertway.Activation describes")
    if _forward_differs(module, count, activation):
        raise _refusal(module, f"its forward method does more than two projections around {name}")
    return activation


def _refusal(module: Any, reason: str) -> Error:
    return Error(f'Expertway cannot run {type(module).__name__}: {reason}. Use experts_implementation="eager".')


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _closest(module: Any, function: Callable[[Tensor], Tensor], inner: int) -> tuple[float, Activation]:
    """The known activation nearest to `function`, and how far from it that is at worst."""

    def apply(gate: Tensor, up: Tensor) -> Tensor:
        """Evaluates at the module's own width, with the values repeated to fill it."""
        count = len(gate)
        positions = torch.arange(-(-count // inner) * inner).view(-1, inner) % count
        y = up[positions]
        if module.has_gate:
            y = torch.stack([gate[positions], y], dim=1 if module.is_concatenated else 2).flatten(1)
        return function(y).double().reshape(positions.numel())[:count]

    large = 2.0 ** torch.arange(4, 41, 2, dtype=torch.float64)
    values = torch.cat([torch.arange(-48, 49, dtype=torch.float64) / 4, large, -large])
    gate, up = torch.cartesian_prod(values, values).unbind(1)
    want = apply(gate, up)

    def distance(activation: Activation) -> float:
        limit = _native.Activation((activation.kind, activation.limit, activation.alpha)).limit or math.inf
        scale = (1 + gate.clamp(-8, limit).abs()) * (1 + up.abs().clamp(max=limit)) if module.has_gate else 1
        return (
            ((_evaluate(activation, module.has_gate, gate, up) - want).abs() / (want.abs() + scale))
            .nan_to_num(math.inf)
            .max()
            .item()
        )

    kinds = [each for each in _native.Activation.all() if each.gated == bool(module.has_gate)]
    candidates = [Activation(each.kind) for each in kinds] + (_fitted(kinds, apply) if module.has_gate else [])
    return min(((distance(candidate), candidate) for candidate in candidates), key=lambda pair: pair[0])


def _fitted(kinds: list[_native.Activation], apply: Callable[[Tensor, Tensor], Tensor]) -> list[Activation]:
    """Each kind with the parameters that four points give, if `apply` is `curve(gate) * (clamp(up) + constant)`."""
    small = 0.25
    up = torch.tensor([small, -small, _HUGE, -_HUGE], dtype=torch.float64)
    above, below, top, bottom = apply(torch.full_like(up, small), up)
    curve = (above - below) / (2 * small)
    # Six digits turn 6.9999999 back into the 7 that the model meant.
    limit, alpha = (float(f"{value:.6g}") for value in ((top - bottom) / (2 * curve), (curve / small).logit() / small))
    clamp = limit if small <= limit < _HUGE / 2 else math.inf
    candidates = [Activation(each.kind, limit=clamp) for each in kinds if each.alpha is None and clamp < math.inf]
    for each in kinds:
        # A kind refuses an `alpha` that it cannot have.
        with contextlib.suppress(ValueError):
            candidates.append(Activation(each.kind, limit=clamp, alpha=alpha))
    return candidates


def _evaluate(activation: Activation, gated: bool, gate: Tensor, up: Tensor) -> Tensor:
    """What our CPU kernels make of each pair, between weights that change nothing."""
    eye = torch.eye(2 * _WIDTH, dtype=torch.float32)[None]
    x = torch.zeros(len(gate), 2 * _WIDTH, dtype=torch.float32)
    x[:, 0], x[:, _WIDTH] = gate, up
    ids = torch.zeros(len(x), 1, dtype=torch.int64)
    gate_up = eye if gated else eye[:, _WIDTH:]
    return experts(x, ids, (ids + 1).float(), gate_up, eye[:, :, :_WIDTH], activation=activation)[:, 0].double()


def _forward_differs(module: Any, count: int, activation: Activation) -> bool:
    """Compares the model's eager code with ours, on a copy of the module that has tiny weights.

    Code that cannot run on such a copy is taken to keep to the hook's contract, as transformers' own kernels take it.
    """
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32)

    first, projected = _first(module), _WIDTH * (2 if module.has_gate else 1)
    x = normal(16, _WIDTH) * torch.tensor([0.1, 1, 30, 1000], dtype=torch.float32).repeat(4)[:, None]
    ids, topk_weights = torch.randint(count, (16, 2), generator=generator), normal(16, 2)
    classes: tuple[Any, ...] = type(module).__mro__
    try:
        eager = next(cls.forward for cls in classes if hasattr(cls.forward, "__wrapped__"))
        # The class of a parametrised module refuses to be copied, and would compute the real weights.
        tiny: Any = object.__new__(type_before_parametrizations(module))
        vars(tiny).update(vars(module), _parameters={})
        for name, outputs in ((first, projected), ("down_proj", _WIDTH)):
            weights = normal(count, outputs, _WIDTH)
            tiny._parameters[name] = weights.mT.contiguous() if module.is_transposed else weights
            tiny._parameters[f"{name}_bias"] = normal(count, outputs)
            # An FP8 module looks its scales up, and then ignores them for weights as wide as these.
            tiny._parameters |= {f"{name}_{suffix}": torch.ones(count) for suffix in _FP8_SUFFIXES}
        want = inspect.unwrap(eager)(tiny, x, ids, topk_weights)
    except Exception:
        return False
    got = experts(x, ids, topk_weights, **_plain_operands(tiny), activation=activation)
    return got.shape != want.shape or not ((got - want).abs() <= 1e-3 * (want.abs().amax(1, keepdim=True) + 1)).all()
