"""Quantising, packing and decoding weights on real tensors, and those operations in the dispatcher.

Only decoding runs on a GPU. For the rest, tensors pass through the host one matrix at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import define
from .._runtime._weights import Quantized, describe

PARTS = _native.WeightFormat.PARTS


def empty(like: Tensor, experts: Sequence[int], format: str) -> Tensor:
    """Room on `like`'s device for one packed matrix, or for as many as `experts` holds."""
    return _tensors.new_empty(like, (*experts, describe(format).matrix_bytes), dtype=torch.uint8)


def span(name: str, tensor: Tensor | None) -> _native.Bytes:
    """The memory of a contiguous CPU tensor."""
    return (0, 0) if tensor is None else (_tensors.address_of(name, tensor), tensor.nbytes)


def on_host(name: str, tensor: Tensor) -> Tensor:
    """`tensor` itself if it is contiguous and on the CPU, or else such a copy."""
    _tensors.address_of(name, tensor)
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


def _quantize(weight: Tensor, format: str) -> Tensor:
    def write(index: tuple[int, ...], out: _native.Bytes) -> None:
        matrix = _tensors.dense(weight[index]).cpu()
        _native.quantize(_tensors.execution_context(-1), format, _tensors.view_of("weight", matrix, -1), out)

    _tensors.address_of("weight", weight)
    return _filled(empty(weight, weight.shape[:-2], format), write)


def _pack(codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor | None, format: str) -> Tensor:
    def write(index: tuple[int, ...], out: _native.Bytes) -> None:
        held = {name: on_host(name, part[index]) for name, part in given.items()}
        _native.pack(_tensors.execution_context(-1), format, [span(name, held.get(name)) for name in PARTS], out)

    given = {name: part for name, part in zip(PARTS, (codes, scales, zeros, groups), strict=True) if part is not None}
    for name, part in given.items():
        _tensors.address_of(name, part)
    return _filled(empty(codes, codes.shape[:-2], format), write)


def unpack(data: Tensor, format: str) -> dict[str, Tensor]:
    """The saved parts, on the CPU. Those of a weight that has no values are of its kind."""
    real, experts = type(data).__torch_dispatch__ is Tensor.__torch_dispatch__ and not data.is_meta, data.shape[:-1]
    parts = {
        name: data.new_empty((*experts, *shape), dtype=getattr(torch, dtype), device="cpu" if real else None)
        for name, shape, dtype in describe(format).parts
    }
    if not real:
        return parts
    _tensors.address_of("data", data)
    for index in matrices(experts):
        held = on_host("data", data[index])
        outs = [span(name, parts[name][index] if name in parts else None) for name in PARTS]
        _native.unpack(_tensors.execution_context(-1), format, span("data", held), outs)
    return parts


def _dequantize(data: Tensor, scales: Tensor | None, format: str, dtype: torch.dtype) -> Tensor:
    index, w = data.get_device(), Quantized(data if data.stride(-1) == 1 else data.contiguous(), scales, format)
    out = _tensors.new_empty(data, w.shape, dtype=dtype)
    _native.decode(
        _tensors.execution_context(index), _tensors.weight_view("w", *w, index), _tensors.view_of("out", out, index)
    )
    return out


quantize = define(
    "quantize_packed",
    "(Tensor weight, str format) -> Tensor",
    _quantize,
    lambda weight, format: empty(weight, weight.shape[:-2], format),
)
pack = define(
    "pack",
    "(Tensor codes, Tensor scales, Tensor? zeros, Tensor? groups, str format) -> Tensor",
    _pack,
    lambda codes, *others: empty(codes, codes.shape[:-2], others[-1]),
)
dequantize = define(
    "dequantize_weight",
    "(Tensor data, Tensor? scales, str format, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda data, scales, format, dtype: data.new_empty(Quantized(data, scales, format).shape, dtype=dtype),
)
