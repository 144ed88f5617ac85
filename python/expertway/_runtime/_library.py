"""Registers the operations with PyTorch's dispatcher. The schemas are private.

The dispatcher is what keeps tensors without plain storage (fake, meta, sparse, distributed, lazily negated) away
from the kernels. The low-level interface is used because `torch.library.custom_op` costs several times as much a call.
Even that is much of a call's host time, so a call skips the dispatcher if that would only hand it to its kernel.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._native import Error, Signature
from ._tensors import reader
from ._torch import any_requires_grad
from ._tracing import NeverRepeated

_library = torch.library.Library("expertway", "DEF")
_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
# PyTorch 2.7 lacks the faster one.
_any_requires_grad = getattr(torch._C, "_any_requires_grad", any_requires_grad)
_PLAIN_DEVICES = ("cpu", "cuda", "meta")
_SCHEMA_TYPES = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    bool: "bool",
    int: "int",
    int | None: "SymInt?",
    float: "float",
    float | None: "float?",
    str: "str",
}
_COMPLAINTS = (RuntimeError, AttributeError, TypeError)
_WRITTEN = {
    "out": "Tensor(a!)",
    "order_token": "Tensor(b!)",
    "main_grad": "Tensor(c!)?",
    "down_main_grad": "Tensor(d!)?",
}
# PyTorch 2.7 lacks this tag.
_UNCAPTURED = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
_Key = torch._C.DispatchKey
_PLAIN_KEYS = {
    torch._C.DispatchKeySet(backend).add(autograd).raw_repr()
    for backend, autograd in ((_Key.CPU, _Key.AutogradCPU), (_Key.CUDA, _Key.AutogradCUDA))
}
# What a thread adds to every call's keys: by default, and in inference mode. Each dispatch mode, functorch transform
# and tracer adds a key of its own.
_BACKEND_SELECT = torch._C.DispatchKeySet(_Key.BackendSelect)
_PLAIN_THREAD_KEYS = {_BACKEND_SELECT.add(_Key.ADInplaceOrView).raw_repr(), _BACKEND_SELECT.raw_repr()}
_thread_keys = torch._C._dispatch_tls_local_include_set
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
# This is of one thread, whereas the profiler's Python flag is of all.
_is_profiling = torch._C._autograd._profiler_enabled


def define(name: str, signature: str, kernel: Callable[..., Any], fake: Callable[..., Any], *tags: Any) -> Any:
    _library.define(name + signature, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_fixed_stride_order, *tags))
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
_no_gradient = define(
    "no_gradient",
    "(Tensor grad, str name, SymInt[] shape, ScalarType dtype) -> Tensor",
    _raise_no_gradient,
    lambda grad, name, shape, dtype: grad.new_empty(shape, dtype=dtype),
)


def call_op(op: Any, *args: Any) -> Any:
    try:
        return op(*args)
    except _COMPLAINTS:
        _name_the_culprit(op, args)
        raise


def _name_the_culprit(op: Any, args: Sequence[Any]) -> None:
    """The dispatcher's own complaints name no argument. Looking only after one keeps good calls cheap."""
    for parameter, value in zip(op._schema.arguments, args, strict=True):
        if problem := unfit_reason(str(parameter.type), value):
            raise TypeError(f"`{parameter.name}` {problem}") from None


def unfit_reason(schema_type: str, value: object) -> str | None:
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
    if value.layout != torch.strided or value.is_nested or value.is_quantized or value.is_neg() or value.is_conj():
        return "is sparse, nested, quantized, or lazily negated or conjugated, but must be a plain dense tensor"
    if value.device.type not in _PLAIN_DEVICES:
        return f"is on {value.device}, but must be on the CPU or a CUDA device"
    if type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not torch.compiler.is_compiling():
        advice = ", such as its `to_local()`" if hasattr(value, "to_local") else ""
        return f"is a {type(value).__name__}, but must be a plain tensor that holds its own values{advice}"
    return None


class Operation:
    """An operation whose arguments are the fields of named records, one record after another.

    The kernel, the fake and `flops` are given those records. No gradient gets past unnoticed: when one is needed,
    `function` is applied, and the default one fails in the backward pass. Fields named `out` and `order_token` are
    written to. One that `keeps_memory` between calls is left out of the compiler's CUDA graphs.
    """

    def __init__(
        self,
        name: str,
        records: Sequence[Any],
        returns: str,
        kernel: Callable[..., Any],
        fake: Callable[..., Any],
        function: Any = None,
        *,
        flops: Callable[..., int] | None = None,
        keeps_memory: bool = False,
    ) -> None:
        self.name, self._function = name, function or _NoGradient
        ends = list(itertools.accumulate(len(record._fields) for record in records))
        self._spans = list(zip(records, [0, *ends], ends, strict=False))
        self._kernel, self._writes = self._given(kernel), records[0] is Out
        self._flops = None if flops is None else self._given(flops)
        parameters = [parameter for record in records for parameter in _parameters(record)]
        # Each argument costs host time, so a call that leaves out the fields with defaults has a form of its own.
        required = len(parameters) - len(records[-1]._field_defaults)
        self._ops, self._exchanges = {}, any("order_token" in record._fields for record in records)
        self._is_plain = Signature(reader, [_SCHEMA_TYPES[hint] for hint in _hints(records)]).is_plain
        for count, form in {required: f"{name}_plain", len(parameters): name}.items():
            schema = f"({', '.join(parameters[:count])}) -> {returns}"
            self._ops[count] = define(form, schema, self._kernel, self._given(fake), *_UNCAPTURED * keeps_memory)
            _library.impl(form, self._autograd, "Autograd", with_keyset=True)

    def __call__(self, *args: Any) -> Any:
        """`args` is the records' fields: all of them, or all that have no default."""
        # The compiler and a function mode would see the questions that are put to the tensors, so they come first.
        if (
            not is_dynamo_compiling()
            and not _has_function_mode()
            and self.is_plain(args)
            and forward_ad._current_level < 0
            and not (profiler._is_profiler_enabled or _is_profiling())
        ):
            return self._kernel(*args)
        if not is_dynamo_compiling() and _count_dispatch_modes():
            self._teach_flop_counters()
        return call_op(self._ops[len(args)], *args)

    def is_plain(self, args: tuple[Any, ...]) -> bool:
        """Whether the dispatcher would hand these straight to the kernel, with no gradient and no mode to see them."""
        return self._is_plain(args, torch.is_grad_enabled()) and _thread_keys().raw_repr() in _PLAIN_THREAD_KEYS

    def _given(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Makes a function of the records into one of their fields."""
        if len(self._spans) > 1:
            return lambda *args: function(*[record(*args[start:end]) for record, start, end in self._spans])
        # The commonest calls have one record, and this makes it in less than half the time.
        record, _, count = self._spans[0]
        defaults, new = tuple(record._field_defaults.values()), tuple.__new__
        return lambda *args: function(new(record, args if len(args) == count else args + defaults))

    def _teach_flop_counters(self) -> None:
        """Gives the formula to each `FlopCounterMode` that is active, unless it has one of the caller's.

        `register_flop_formula` would import Triton, and would miss a counter that was made before our first call.
        """
        if (flops := self._flops) is None:
            return
        for mode in _get_current_dispatch_mode_stack():
            if (formulas := getattr(getattr(mode, "counter", None), "flop_registry", None)) is not None:
                for op in self._ops.values():
                    formulas.setdefault(op.overloadpacket, lambda *args, out_val: flops(*args))

    def below_autograd(self, keys: Any, *args: Any) -> Any:
        # An exported graph comes here without `__call__`.
        if _count_dispatch_modes():
            self._teach_flop_counters()
        with torch._C._AutoDispatchBelowAutograd():
            return self._ops[len(args)].redispatch(keys & _BELOW_AUTOGRAD, *args)

    def _autograd(self, keys: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise Error(f"expertway.{self.name} has no forward-mode gradient; pass tensors without tangents")
        if torch.is_grad_enabled() and _any_requires_grad(*args):
            if self._writes:
                raise Error("`out` is given, but an argument requires a gradient; call under torch.no_grad()")
            return self._function.apply(self, keys, *args)
        # A second trip through the dispatcher would add a third to the host time, and here it could only end one way.
        if keys.raw_repr() in _PLAIN_KEYS:
            return self._kernel(*args)
        with NeverRepeated() if self._exchanges else nullcontext():
            return self.below_autograd(keys, *args)


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


class Out(NamedTuple):
    out: Tensor


def writing(name: str, records: Sequence[Any], kernel: Callable[..., Tensor], flops: Callable[..., int]) -> Operation:
    """The form of an operation that takes `out` first, and gives it to `kernel` last."""

    def write(first: Out, *others: Any) -> None:
        torch.autograd.graph.increment_version(kernel(*others, first.out))

    def count(_: Out, *others: Any) -> int:
        return flops(*others)

    return Operation(f"{name}_into", (Out, *records), "()", write, lambda *records: None, flops=count)


def _hints(records: Sequence[Any]) -> list[Any]:
    return [hint for record in records for hint in get_type_hints(record).values()]


def _parameters(record: Any) -> list[str]:
    return [f"{_WRITTEN.get(name) or _SCHEMA_TYPES[hint]} {name}" for name, hint in get_type_hints(record).items()]


class _NoGradient(torch.autograd.Function):
    """Ties an operation's results to its inputs, so that a backward pass through it fails instead of stopping there."""

    @staticmethod
    def forward(ctx: Any, operation: Operation, keys: Any, *args: Any) -> Any:
        ctx.op_name = operation.name
        ctx.inputs = [(arg.shape, arg.dtype) if isinstance(arg, Tensor) and arg.requires_grad else None for arg in args]
        return operation.below_autograd(keys, *args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *(like and _no_gradient(grads[-1], ctx.op_name, *like) for like in ctx.inputs)
