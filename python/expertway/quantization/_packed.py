"""Low-bit weights on real tensors, and their operations in the dispatcher.

Only decoding runs on a GPU. For the rest, its tensors pass through the host one matrix at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime import _kernels
from .._runtime._library import _define
from .._runtime._products import Packed

# The native module counts these in the same order.
FORMATS = ("int4", "fp6_e3m2", "fp6_e2m3", "mxfp4")
ZEROS = ("symmetric", "integer", "float")
PARTS = ("codes", "scales", "zeros", "groups")
_MOST_FEATURES = 2**24


class Packing(NamedTuple):
    """Names for the fields of a packing, which travels as a plain tuple. Choices are positions in their lists."""

    format: int
    outputs: int
    inputs: int
    group_size: int
    scale_dtype: int
    zeros: int
    reordered: int

    @property
    def group_inputs(self) -> int:
        """The inputs that share a scale. `group_size` is rounded up when it is a whole row."""
        return min(self.group_size, self.inputs)

    def parts(self) -> dict[str, tuple[list[int], torch.dtype]]:
        """The shape and type of each part that one saved matrix has."""
        bits, scale_dtype = 6 if FORMATS[self.format].startswith("fp6") else 4, _kernels.DTYPES[self.scale_dtype]
        grid = [self.outputs, -(-self.inputs // self.group_size)]
        parts = {"codes": ([self.outputs, self.inputs * bits // 8], torch.uint8), "scales": (grid, scale_dtype)}
        if self.zeros:
            parts["zeros"] = grid, scale_dtype if ZEROS[self.zeros] == "float" else torch.uint8
        if self.reordered:
            parts["groups"] = [self.inputs], torch.int32
        return parts


def packing(
    name: str,
    format: str,
    shape: Sequence[int],
    scale_dtype: torch.dtype,
    group_size: int = -1,
    zeros: str = "symmetric",
    *,
    reordered: bool = False,
) -> tuple[int, ...]:
    """The checked packing of matrices of `shape`, which the argument `name` holds. MXFP4 ignores `scale_dtype`."""
    if isinstance(group_size, bool) or not isinstance(group_size, int):
        raise TypeError(f"`group_size` is {group_size!r}, but must be an integer")
    if group_size != -1 and (group_size <= 0 or (group_size % 32 and group_size < shape[-1])):
        raise ValueError(f"`group_size` is {group_size}, but must be a multiple of 32, or -1 for a whole row")
    if not isinstance(zeros, str) or zeros not in ZEROS:
        raise ValueError(f"`zeros` is {zeros!r}, but must be 'float', 'integer' or 'symmetric'")
    if len(shape) == 3 and shape[0] > _kernels.MAX_EXPERTS:
        raise ValueError(f"`{name}` holds {shape[0]} experts, but must hold at most {_kernels.MAX_EXPERTS}")
    outputs, inputs = shape[-2:]
    if not (0 < outputs <= _MOST_FEATURES and 0 < inputs <= _MOST_FEATURES) or inputs % 8:
        raise ValueError(
            f"`{name}` has {outputs} outputs and {inputs} inputs, but a low-bit weight must have 1 to 2^24 of each, "
            "and a multiple of 8 inputs"
        )
    group_size = inputs if group_size == -1 else min(group_size, inputs)
    choices = _kernels._DTYPE_CODES[scale_dtype], ZEROS.index(zeros), reordered
    return _native.check_packing((FORMATS.index(format), outputs, inputs, group_size, *choices))[0]


def empty(like: Tensor, experts: Sequence[int], packing: Sequence[int]) -> Tensor:
    """Room on `like`'s device for one packed matrix, or for as many as `experts` holds."""
    return _kernels.new_empty(like, (*experts, _native.check_packing(packing)[1]), dtype=torch.uint8)


def span(name: str, tensor: Tensor | None) -> _native.Bytes:
    """The memory of a contiguous CPU tensor."""
    return (0, 0) if tensor is None else (_kernels._address(name, tensor), tensor.nbytes)


def on_host(name: str, tensor: Tensor) -> Tensor:
    """`tensor` itself if it is contiguous and on the CPU, or else such a copy."""
    _kernels._address(name, tensor)
    return tensor.contiguous().cpu()


def _filled(data: Tensor, write: Callable[[tuple[int, ...], _native.Bytes], None]) -> Tensor:
    """`write` is given each matrix's index, and host memory to pack it into."""
    staged = None if data.is_cpu else torch.empty(data.shape[-1], dtype=torch.uint8, device="cpu")
    for index in matrices(data.shape[:-1]):
        try:
            write(index, span("data", data[index] if staged is None else staged))
        except ValueError as error:
            raise ValueError(f"in expert {index[0]}, {error}" if index else str(error)) from None
        if staged is not None:
            data[index].copy_(staged)
    return data


def matrices(experts: Sequence[int]) -> list[tuple[int, ...]]:
    return [(expert,) for expert in range(experts[0])] if experts else [()]


def _quantize(weight: Tensor, packing: Sequence[int]) -> Tensor:
    def write(index: tuple[int, ...], out: _native.Bytes) -> None:
        matrix = _kernels._dense(weight[index]).cpu()
        _native.quantize(_kernels._place(-1), packing, _kernels._view("weight", matrix, -1), out)

    _kernels._address("weight", weight)
    return _filled(empty(weight, weight.shape[:-2], packing), write)


def _pack(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, packing: Sequence[int]) -> Tensor:
    def write(index: tuple[int, ...], out: _native.Bytes) -> None:
        held = {name: on_host(name, part[index]) for name, part in given.items()}
        _native.pack(_kernels._place(-1), packing, [span(name, held.get(name)) for name in PARTS], out)

    given = {name: part for name, part in zip(PARTS, (codes, scales, zeros, groups), strict=True) if part is not None}
    for name, part in given.items():
        _kernels._address(name, part)
    return _filled(empty(codes, codes.shape[:-2], packing), write)


def unpack(data: Tensor, packing: Sequence[int]) -> dict[str, Tensor]:
    """The saved parts, on the CPU. Those of a weight that has no values are of its kind."""
    real, experts = type(data).__torch_dispatch__ is Tensor.__torch_dispatch__ and not data.is_meta, data.shape[:-1]
    parts = {
        name: data.new_empty((*experts, *shape), dtype=dtype, device="cpu" if real else None)
        for name, (shape, dtype) in Packing(*packing).parts().items()
    }
    if not real:
        return parts
    _kernels._address("data", data)
    for index in matrices(experts):
        held = on_host("data", data[index])
        outs = [span(name, parts[name][index] if name in parts else None) for name in PARTS]
        _native.unpack(_kernels._place(-1), packing, span("data", held), outs)
    return parts


def decode(data: Tensor, packing: Sequence[int], first: int, count: int, dtype: torch.dtype) -> Tensor:
    """`count` inputs of every output, from input `first` on."""
    w, index = Packed(data, packing), data.get_device()
    out = _kernels.new_empty(data, (*w.shape[:-1], count), dtype=dtype)
    _native.decode(
        _kernels._place(index), _kernels.weight_view("w", w, index), first, _kernels._view("out", out, index)
    )
    return out


quantize = _define(
    "quantize_packed",
    "(Tensor weight, int[] packing) -> Tensor",
    _quantize,
    lambda weight, packing: empty(weight, weight.shape[:-2], packing),
)
pack = _define(
    "pack",
    "(Tensor codes, Tensor scales, Tensor? zeros, Tensor? groups, int[] packing) -> Tensor",
    _pack,
    lambda codes, *others: empty(codes, codes.shape[:-2], others[-1]),
)
dequantize = _define(
    "dequantize_packed",
    "(Tensor data, int[] packing, ScalarType dtype) -> Tensor",
    lambda data, packing, dtype: decode(data, packing, 0, Packing(*packing).inputs, dtype),
    lambda data, packing, dtype: data.new_empty(Packed(data, packing).shape, dtype=dtype),
)
