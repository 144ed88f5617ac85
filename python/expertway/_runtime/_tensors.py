"""Describes real tensors to the native module, and allocates for it.

Only an operation's kernel calls in here, and only with dense CPU or CUDA tensors whose memory holds their values.
A local variable or the native call holds each tensor until the call has run, which keeps its address valid.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _native

DTYPES = [getattr(torch, name) for name in _native.DTYPES]
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
BYTE_CODE = DTYPE_CODES[torch.uint8]
_FP8_CODES = {DTYPE_CODES[torch.float8_e4m3fn], DTYPE_CODES[torch.float8_e5m2]}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
# The native module's limits, for checks that must name other arguments than it would.
MAX_EXPERTS, MAX_TOP_K = 2048, 32
VECTOR_BYTES = 16
# Without storage an address is a bare offset. Real ones are seldom this low, which spares most calls the test for that.
_LOW_ADDRESS = 2**40
_ALL_MEMORY = ctypes.c_uint8 * 2**47

# Tests replace these, to run on fewer SMs and to start from memory that is not clean.
sm_budget = 0
empty_like = torch.empty_like
new_empty = Tensor.new_empty

# These are what Inductor's code calls. They skip the dispatcher, which halves their time.
_direct: Any = torch._C._dynamo.guards
reinterpret: Callable[[Tensor, tuple[int, ...], tuple[int, ...]], Tensor] = _direct._reinterpret_tensor


def strided_allocator(index: int) -> _native.StridedAllocator:
    """A source of tensors on that device, until the current GPU changes. Tests replace this too."""
    if index < 0:
        return _direct._empty_strided_cpu
    if torch._C._cuda_getDevice() == index:
        return _direct._empty_strided_cuda
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=index)


def execution_context(index: int) -> _native.Context:
    if index < 0:
        return index, 0, torch.get_num_threads()
    return index, torch._C._cuda_getCurrentRawStream(index), sm_budget


def address_of(name: str, tensor: Tensor) -> int:
    address = tensor.data_ptr()
    if address < _LOW_ADDRESS and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"`{name}` has had its storage freed, but must hold its values")
    return address


def view_of(name: str, tensor: Tensor, index: int, is_dense: bool = False) -> _native.View:
    if tensor.get_device() != index:
        expected = "cpu" if index < 0 else f"cuda:{index}"
        raise ValueError(f"`{name}` is on {tensor.device}, but the first argument is on {expected}; move it there")
    if (address := tensor.data_ptr()) < _LOW_ADDRESS:
        address_of(name, tensor)
    try:
        return name, address, DTYPE_CODES[tensor.dtype], tensor.shape, None if is_dense else tensor.stride(), index
    except KeyError:
        raise TypeError(
            f"`{name}` is {tensor.dtype}, but values must be bfloat16, float16 or float32, and indices int32 or int64"
        ) from None


def weight_view(name: str, data: Tensor, scales: Tensor | None, format: str, index: int) -> _native.Weight:
    view = view_of(name, data, index)
    if scales is None and view[2] in _FP8_CODES:
        raise TypeError(
            f"`{name}` is {data.dtype}, which needs its scales; pass ew.QuantizedWeight.fp8({name}, scales)"
        )
    return view, None if scales is None else view_of(f"{name}.scales", scales, index), format


def readable_rows(x: Tensor) -> Tensor:
    """`x` itself if kernels can read its rows where they lie, or else a copy."""
    if x.data_ptr() % VECTOR_BYTES == 0:
        if x.is_contiguous():
            return x
        if x.dim() == 2:
            row_stride, step = x.stride()
            if step == 1 and row_stride >= x.shape[1] and row_stride * x.element_size() % VECTOR_BYTES == 0:
                return x
    return x.clone(memory_format=torch.contiguous_format)


def dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % tensor.element_size() == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


# It reads tensors of these types by itself if PyTorch has DLPack's C API. Whatever is unusual goes to the functions.
reader = _native.Reader((Tensor, torch.nn.Parameter), view_of, weight_view, dense)


def optional_view(name: str, tensor: Tensor | None, index: int) -> _native.View | None:
    return None if tensor is None else view_of(name, tensor, index)


def multiplies_fp8(like: Tensor, use: str = "fp8") -> bool:
    """Whether `like`'s device multiplies in FP8: with `"fp8"` weights, with `"4-bit"` ones, or in `"training"`."""
    return _native.multiplies_fp8(execution_context(like.get_device()))[("fp8", "4-bit", "training").index(use)]


def new_scratch(like: Tensor, size: int) -> Tensor:
    return new_empty(like, size, dtype=torch.uint8)


def run(call: _native.Call, out: Tensor) -> Tensor:
    call.run(out, new_scratch(out, call.scratch_bytes))
    return out


def tensor_allocator(like: Tensor) -> _native.TensorAllocator:
    """A source of results and temporaries on `like`'s device."""
    return lambda dtype, shape: new_empty(like, shape, dtype=DTYPES[dtype])


def steps(like: Tensor) -> _native.Steps:
    """The steps of training on `like`'s device."""
    return _native.Steps(execution_context(like.get_device()), tensor_allocator(like))


def exchange_memory(like: Tensor, scratch: list[Tensor], of_route: list[Tensor]) -> _native.ExchangeMemory:
    """A source of bytes on `like`'s device, which live as long as one of the two lists holds them."""

    def allocate(size: int, for_route: bool) -> Tensor:
        owner = of_route if for_route else scratch
        owner.append(new_empty(like, size, dtype=torch.uint8))
        return owner[-1]

    return allocate


def host_bytes(address: int, size: int) -> Tensor:
    """A view of memory that the native module owns."""
    return torch.frombuffer(_ALL_MEMORY.from_address(address), dtype=torch.uint8, count=size)
