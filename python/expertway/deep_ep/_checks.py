"""Checks of arguments, which name them as DeepEP does."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime._library import unfit_reason
from .._runtime._tensors import MAX_EXPERTS, MAX_TOP_K, reader

MIB = 2**20
INDICES = (torch.int64, torch.int32)
HALVES = (torch.bfloat16, torch.float16)
FLOAT32, INT32 = (torch.float32,), (torch.int32,)
SCALES = (torch.float32, torch.int32)
_FLOATS = HALVES + FLOAT32
CPU = torch.device("cpu")


class ArgumentError(AssertionError, RuntimeError, ValueError):
    """A refused argument. DeepEP raises one of the first two, depending on where it checks."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ArgumentError(message)


def raise_if_refusal(error: BaseException | None) -> None:
    """Gives the native module's refusals our type."""
    if isinstance(error, (ValueError, TypeError)) and not isinstance(error, ArgumentError):
        raise ArgumentError(error) from None


def up(value: int, multiple: int) -> int:
    return value + -value % multiple


def integer(name: str, value: Any, least: int = 1, most: int = 2**62, step: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"`{name}` is {value!r}, but must be an integer") from None
    if not least <= number <= most or number % step:
        span = f"at least {least}" if most == 2**62 and number <= most else f"from {least} to {most}"
        raise ArgumentError(f"`{name}` is {number}, but must be {span}" + f" and a multiple of {step}" * (step > 1))
    return number


def expert_count(value: Any, ranks: int, name: str = "num_experts") -> int:
    return integer(name, value, ranks, MAX_EXPERTS, ranks)


def tensor(
    name: str,
    value: Any,
    device: torch.device | None,
    dtypes: tuple[torch.dtype, ...],
    shape: tuple[int | str, ...] | None,
) -> Tensor:
    """No `dtypes` means any. A size in `shape` that is a name may be anything."""
    if shape is not None and reader.fits(value, device, dtypes, shape):
        return value
    if problem := unfit_reason("Tensor", value):
        raise ArgumentError(f"`{name}` {problem}")
    if device is not None and value.device != device:
        raise ArgumentError(f"`{name}` is on {value.device}, but must be on {device}, where the call runs")
    if dtypes and value.dtype not in dtypes:
        raise ArgumentError(f"`{name}` is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")
    sizes = value.shape
    if shape is not None and sizes != shape and not _fits(sizes, shape):
        raise ArgumentError(f"`{name}` has shape {list(sizes)}, but must be [{', '.join(map(str, shape))}]")
    return value


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    return len(sizes) == len(shape) and all(a == b or isinstance(b, str) for a, b in zip(sizes, shape, strict=True))


def written(name: str, value: Any, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor | None:
    """An optional tensor that is written in place."""
    if value is not None and not tensor(name, value, device, (dtype,), shape).is_contiguous():
        raise ArgumentError(f"`{name}` has strides {list(value.stride())}, but must be contiguous")
    return value


def slots(name: str, value: Any, device: torch.device, tokens: int | str) -> int:
    """The top-k of experts' ids, [tokens, top_k]."""
    top_k = tensor(name, value, device, INDICES, (tokens, "top_k")).shape[1]
    if not 1 <= top_k <= MAX_TOP_K:
        raise ArgumentError(f"`{name}` has {top_k} slots a token, but must have 1 to {MAX_TOP_K}")
    return top_k


def summands(value: Any, device: torch.device, shape: tuple[int | str, ...]) -> torch.Size:
    """The shape of `x`, where its values are computed with and not only copied."""
    sizes = tensor("x", value, device, _FLOATS if device == CPU else HALVES, shape).shape
    if not (hidden := sizes[-1]) or hidden % 8:
        raise ArgumentError(f"`x` has rows of {hidden} elements, but must have a positive multiple of 8")
    return sizes


def biases(bias: Any, x: Tensor, tokens: int) -> list[Tensor]:
    if bias is None:
        return []
    given = bias if isinstance(bias, (tuple, list)) else [bias]
    if len(given) > 2:
        raise ArgumentError(f"`bias` has {len(given)} tensors, but may have at most 2")
    return [tensor("bias", each, x.device, (x.dtype,), (tokens, x.shape[1])) for each in given if each is not None]
