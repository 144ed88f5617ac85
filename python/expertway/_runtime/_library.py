"""Registers the operations with PyTorch's dispatcher. The schemas are private.

The dispatcher is what keeps tensors without plain storage (fake, meta, sparse, distributed, lazily negated) away
from the kernels. The low-level interface is used because `torch.library.custom_op` costs several times as much a call.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._native import Error
from . import _kernels
from ._weights import Quantized

_library = torch.library.Library("expertway", "DEF")
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
_PLAIN_DEVICES = ("cpu", "cuda", "meta")
_Key = torch._C.DispatchKey
_PLAIN_KEYS = {
    torch._C.DispatchKeySet(backend).add(autograd).raw_repr()
    for backend, autograd in ((_Key.CPU, _Key.AutogradCPU), (_Key.CUDA, _Key.AutogradCUDA))
}


def _define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order))
    for key in ("CPU", "CUDA"):
        _library.impl(name, kernel, key)

    def checked_fake(*args: Any) -> Any:
        devices = {str(arg.device) for arg in args if isinstance(arg, Tensor)}
        if len(devices) > 1:
            raise ValueError(f"the tensors are on {' and '.join(sorted(devices))}, but must all be on one device")
        return fake(*args)

    torch.library.register_fake(f"expertway::{name}", checked_fake, lib=_library)
    return getattr(torch.ops.expertway, name).default


def _raise_no_gradient(grad: Tensor, name: str, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise Error(f"expertway.{name} has no gradient; detach its inputs, or train with another implementation")


# An operation and not a plain `raise`, because torch.compile traces the backward pass before anyone asks for it.
_no_gradient = _define(
    "no_gradient",
    "(Tensor grad, str name, SymInt[] shape, ScalarType dtype) -> Tensor",
    _raise_no_gradient,
    lambda grad, name, shape, dtype: grad.new_empty(shape, dtype=dtype),
)


def _call(op: Any, *args: Any) -> Any:
    try:
        return op(*args)
    except (RuntimeError, AttributeError, TypeError):
        # The dispatcher's own complaints name no argument. Looking for the culprit only now keeps good calls cheap.
        for parameter, value in zip(op._schema.arguments, args, strict=True):
            if problem := _problem(str(parameter.type), value):
                raise TypeError(f"`{parameter.name}` {problem}") from None
        raise


def _problem(schema_type: str, value: object) -> str | None:
    """Why `value` cannot be an argument of this type, if it cannot."""
    kind = schema_type.removeprefix("Optional[").removesuffix("]")
    # Lists come from the library itself.
    if kind.startswith("List") or (value is None and kind != schema_type):
        return None
    if kind != "Tensor":
        # A schema shows ScalarType as int.
        allowed = {"int": (int, torch.dtype), "float": (int, float), "bool": (bool,), "str": (str,)}[kind]
        if not isinstance(value, allowed):
            return f"is {value!r}, but must be of type {kind}"
        return f"is {value}, but must fit in 64 bits" if isinstance(value, int) and value.bit_length() > 63 else None
    if not isinstance(value, Tensor):
        return f"is of type {type(value).__name__}, but must be a tensor"
    if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_neg():
        return "is sparse, nested, quantized or lazily negated, but must be a plain dense tensor"
    if value.device.type not in _PLAIN_DEVICES:
        return f"is on {value.device}, but must be on the CPU or a CUDA device"
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not torch.compiler.is_compiling():
        advice = ", such as its `to_local()`" if hasattr(value, "to_local") else ""
        return f"is a {type(value).__name__}, but must be a plain tensor that holds its own values{advice}"
    return None


def below_autograd(op: Any, keys: Any, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & _BELOW_AUTOGRAD, *args)


class _NoGradient(torch.autograd.Function):
    """Ties an operation's results to its inputs, so that a backward pass through it fails instead of stopping there."""

    @staticmethod
    def forward(ctx: Any, op: Any, name: str, keys: Any, *args: Any) -> Any:
        ctx.op_name = name
        ctx.inputs = [(arg.shape, arg.dtype) if isinstance(arg, Tensor) and arg.requires_grad else None for arg in args]
        return below_autograd(op, keys, *args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, None, *(like and _no_gradient(grads[-1], ctx.op_name, *like) for like in ctx.inputs)


def _refuse_tangents(name: str, args: tuple[Any, ...]) -> None:
    if any(isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args):
        raise Error(f"expertway.{name} has no forward-mode gradient; pass tensors without tangents")


def _define_guarded(
    name: str,
    signature: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    writes: bool = False,
    function: Any = _NoGradient,
) -> Any:
    """An operation that no gradient gets past unnoticed. `function` takes over when one is needed."""
    op = _define(name, signature, kernel, fake)

    def autograd(keys: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0:
            _refuse_tangents(name, args)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            if writes:
                raise Error("`out` is given, but an argument requires a gradient; call under torch.no_grad()")
            return function.apply(op, name, keys, *args)
        # A second trip through the dispatcher would add a third to the host time, and here it could only end one way.
        if keys.raw_repr() in _PLAIN_KEYS:
            return kernel(*args)
        return below_autograd(op, keys, *args)

    _library.impl(name, autograd, "Autograd", with_keyset=True)
    return op


def _define_writing(name: str, arguments: str, kernel: Callable[..., Tensor]) -> Any:
    """The form of an operation that takes `out` as its last argument."""

    def write(*args: Any) -> None:
        torch.autograd.graph.increment_version(kernel(*args))

    return _define_guarded(name, f"({arguments}, Tensor(a!) out) -> ()", write, lambda *args: None, writes=True)


def _fake_linear(x: Tensor, w: Tensor, counts: Tensor | None, *_: Any) -> Tensor:
    if w.dim() < 2:
        expected = "[outputs, inputs]" if counts is None else "[experts, outputs, inputs]"
        raise ValueError(f"`w` has shape {list(w.shape)}, but must be {expected}")
    return x.new_empty((*x.shape[:-1], w.shape[-2]))


def _with_scales(
    kernel: Callable[..., Any], fake: Callable[..., Any], arguments: str, *weights: str
) -> tuple[str, Callable[..., Any], Callable[..., Any]]:
    """The arguments, kernel and fake of the form of an operation whose `weights` may be quantised.

    Each one's scales and format follow `arguments`, as `_weights` describes.
    """
    names = [argument.split()[1] for argument in arguments.split(", ")]
    places = [names.index(weight) for weight in weights]

    def joined(*given: Any) -> Any:
        args = list(given)
        for place in places:
            scales, format = args.pop(len(names)), args.pop(len(names))
            if format:
                args[place] = Quantized(args[place], scales, format)
        return kernel(*args)

    def shaped(*given: Any) -> Any:
        args = list(given)
        for number, place in enumerate(places):
            scales, format = given[len(names) + 2 * number :][:2]
            if format and scales is None:
                args[place] = args[place].new_empty(Quantized(args[place], None, format).shape)
        return fake(*args)

    takes = arguments + "".join(f", Tensor? {weight}_scales, str {weight}_format" for weight in weights)
    return takes, joined, shaped


class Forms(NamedTuple):
    """An operation that returns its result, and one that writes it to `out`."""

    new: Any
    into: Any


def _define_forms(
    name: str, arguments: str, kernel: Callable[..., Tensor], fake: Callable[..., Tensor], *weights: str
) -> tuple[Forms, Forms]:
    """The forms for plain weights, and those for quantised ones: apart, because every argument costs host time."""
    plain, scaled = (
        Forms(_define_guarded(op, f"({takes}) -> Tensor", run, shape), _define_writing(f"{op}_into", takes, run))
        for op, takes, run, shape in (
            (name, arguments, kernel, fake),
            (f"scaled_{name}", *_with_scales(kernel, fake, arguments, *weights)),
        )
    )
    return plain, scaled


_EXPERTS = (
    "Tensor x, Tensor ids, Tensor topk_weights, Tensor gate_up, Tensor down, Tensor? gate_up_bias, Tensor? down_bias, "
    "str activation, float? limit, float? alpha, bool interleaved"
)
_LINEAR = "Tensor x, Tensor w, Tensor? counts, Tensor? bias"

experts, scaled_experts = _define_forms(
    "experts", _EXPERTS, _kernels.experts, lambda x, *_: x.new_empty(x.shape), "gate_up", "down"
)
experts_across, scaled_experts_across = _define_forms(
    "experts_across",
    f"Tensor(b!) turn, int group, Tensor source, {_EXPERTS}",
    _kernels.experts_across,
    lambda turn, group, source, x, *_: x.new_empty(x.shape),
    "gate_up",
    "down",
)
linear, scaled_linear = _define_forms("linear", _LINEAR, _kernels.linear, _fake_linear, "w")
