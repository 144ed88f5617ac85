"""Quantising, packing and decoding weights on real tensors, and those operations in the dispatcher.

Each works on its tensors' device, a matrix at a time. Unpacking alone is done on the CPU, where its results go.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from .. import _native
from .._runtime import _tensors
from .._runtime._library import define
from .._runtime._weights import Quantized, describe

PARTS = _native.WeightFormat.PARTS
Index = tuple[int, ...]


def empty(like: Tensor, experts: Sequence[int], format: str) -> Tensor:
    """Room on `like`'s device for one packed matrix, or for as many as `experts` holds."""
    return _tensors.new_empty(like, (*experts, describe(format).matrix_bytes), dtype=torch.uint8)


def span(name: str, tensor: Tensor | None) -> _native.Bytes:
    """The memory of a contiguous tensor."""
    return (0, 0) if tensor is None else (_tensors.address_of(name, tensor), tensor.nbytes)


def on_host(name: str, tensor: Tensor) -> Tensor:
    """`tensor` itself if it is contiguous and on the CPU, or else such a copy."""
    _tensors.address_of(name, tensor)
    return tensor.contiguous().cpu()


def matrices(experts: Sequence[int]) -> list[Index]:
    return [(expert,) for expert in range(experts[0])] if experts else [()]


def _spans(parts: Mapping[str, Tensor]) -> list[_native.Bytes]:
    return [span(name, parts.get(name)) for name in PARTS]


def _empty_parts(like: Tensor, format: str) -> dict[str, Tensor]:
    parts = describe(format).parts
    return {name: _tensors.new_empty(like, shape, dtype=getattr(torch, dtype)) for name, shape, dtype in parts}


@contextmanager
def _naming(index: Index) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in expert {index[0]}, {error}" if index else str(error)) from None


class _Gpu:
    """The scratch memory for the matrices of `like`, and a flag for each that its kernels raise at a bad value."""

    def __init__(self, like: Tensor, format: str, block_rows: int = 1) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise _native.Error("a CUDA graph cannot capture the making of this weight; make it before the capture")
        self.context, self.format = _tensors.execution_context(like.get_device()), format
        self.scratch = like.new_empty(describe(format).scratch_bytes(block_rows), dtype=torch.uint8)
        self.faults = like.new_zeros(like.shape[:-2], dtype=torch.int32)

    def parts(self, index: Index, parts: Mapping[str, Tensor]) -> _native.GpuParts:
        return self.format, _spans(parts), span("scratch", self.scratch), self.faults[index].data_ptr()

    def explain(self, on_cpu: Callable[[Index, Tensor], None]) -> None:
        """Waits, and has the CPU repeat any matrix that was refused, to say why."""
        for place in self.faults.cpu().nonzero().tolist():
            on_cpu(tuple(place), empty(torch.empty(0, device="cpu"), (), self.format))
            raise _native.Error("the GPU refused a weight that the CPU accepts")


def _quantize_each(
    weight: Tensor,
    format: str,
    block_rows: int,
    data: Tensor | None,
    keep: Callable[[Index, dict[str, Tensor]], None] | None = None,
) -> None:
    """Packs each matrix into `data`, or else gives its saved parts to `keep`."""

    def on_cpu(index: Index, out: Tensor) -> None:
        matrix = _tensors.dense(weight[index]).cpu()
        with _naming(index):
            view = _tensors.view_of("weight", matrix, -1)
            _native.quantize(_tensors.execution_context(-1), format, view, block_rows, span("data", out))

    _tensors.address_of("weight", weight)
    if weight.is_cpu:
        for index in matrices(weight.shape[:-2]):
            on_cpu(index, out := empty(weight, (), format) if data is None else data[index])
            if keep:
                keep(index, unpack(out, format))
        return
    gpu, parts = _Gpu(weight, format, block_rows), _empty_parts(weight, format)
    for index in matrices(weight.shape[:-2]):
        gpu.scratch.zero_()
        view, saved = _tensors.view_of("weight", weight[index], weight.get_device()), gpu.parts(index, parts)
        _native.quantize_on_gpu(gpu.context, view, block_rows, saved)
        if data is not None:
            _native.pack_on_gpu(gpu.context, saved, span("data", data[index]))
        if keep:
            keep(index, parts)
    gpu.explain(on_cpu)


def _quantize(weight: Tensor, format: str, block_rows: int) -> Tensor:
    data = empty(weight, weight.shape[:-2], format)
    _quantize_each(weight, format, block_rows, data)
    return data


def _empty_fp8(weight: Tensor, format: str, block_rows: int) -> tuple[Tensor, Tensor]:
    *experts, outputs, inputs = weight.shape
    grid = (*experts, -(-outputs // block_rows), -(-inputs // describe(format).group_size))
    return weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn), weight.new_empty(grid, dtype=torch.float32)


def _quantize_fp8(weight: Tensor, format: str, block_rows: int) -> tuple[Tensor, Tensor]:
    def keep(index: Index, parts: dict[str, Tensor]) -> None:
        data[index].view(torch.uint8).copy_(parts["codes"])
        scales[index].copy_(parts["scales"][::block_rows])

    data, scales = _empty_fp8(weight, format, block_rows)
    _quantize_each(weight, format, block_rows, None, keep)
    return data, scales


def _pack(
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    groups: Tensor | None,
    global_scales: Tensor | None,
    format: str,
) -> Tensor:
    def on_cpu(index: Index, out: Tensor) -> None:
        held = {name: on_host(name, part[index]) for name, part in given.items()}
        with _naming(index):
            _native.pack(_tensors.execution_context(-1), format, _spans(held), span("data", out))

    parts = zip(PARTS, (codes, scales, zeros, groups, global_scales), strict=True)
    given, data = {name: part for name, part in parts if part is not None}, empty(codes, codes.shape[:-2], format)
    for name, part in given.items():
        _tensors.address_of(name, part)
    if codes.is_cpu:
        for index in matrices(codes.shape[:-2]):
            on_cpu(index, data[index])
        return data
    gpu = _Gpu(codes, format)
    for index in matrices(codes.shape[:-2]):
        held = {name: _tensors.dense(part[index]) for name, part in given.items()}
        _native.pack_on_gpu(gpu.context, gpu.parts(index, held), span("data", data[index]))
        del held
    gpu.explain(on_cpu)
    return data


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
        outs = _spans({name: part[index] for name, part in parts.items()})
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
    "(Tensor weight, str format, int block_rows) -> Tensor",
    _quantize,
    lambda weight, format, block_rows: empty(weight, weight.shape[:-2], format),
)
# Plain E4M3 values, and a scale for each `block_rows` outputs by each group of the format.
quantize_fp8 = define(
    "quantize_fp8", "(Tensor weight, str format, int block_rows) -> (Tensor, Tensor)", _quantize_fp8, _empty_fp8
)
pack = define(
    "pack",
    "(Tensor codes, Tensor scales, Tensor? zeros, Tensor? groups, Tensor? global_scales, str format) -> Tensor",
    _pack,
    lambda codes, *others: empty(codes, codes.shape[:-2], others[-1]),
)
dequantize = define(
    "dequantize_weight",
    "(Tensor data, Tensor? scales, str format, ScalarType dtype) -> Tensor",
    _dequantize,
    lambda data, scales, format, dtype: data.new_empty(Quantized(data, scales, format).shape, dtype=dtype),
)
