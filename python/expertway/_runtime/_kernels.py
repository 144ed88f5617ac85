"""What the operations do with real tensors: describe them to the native module, allocate, and run.

Only PyTorch's dispatcher calls in here, and only with dense CPU or CUDA tensors whose memory holds their values.
Every tensor that has been described stays in a local variable until the call has run, which keeps its address valid.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .. import _native

if TYPE_CHECKING:
    from ..distributed.group import ExpertGroup
    from ._products import Weight

DTYPES = [getattr(torch, name) for name in _native.DTYPES]
_DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}
_BYTE = _DTYPE_CODES[torch.uint8]
_FP8_CODES = {_DTYPE_CODES[torch.float8_e4m3fn], _DTYPE_CODES[torch.float8_e5m2]}
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# The native module's limits, for checks that must name other arguments than it would.
MAX_EXPERTS, MAX_TOP_K = 2048, 32
_VECTOR_BYTES = 16
_ALL_MEMORY = ctypes.c_uint8 * 2**47

# The dispatcher passes only plain values, so an operation names its group by number.
groups: WeakValueDictionary[int, ExpertGroup] = WeakValueDictionary()

# Tests replace these, to run on fewer SMs and to start from memory that is not clean.
sm_budget = 0
empty_like = torch.empty_like
new_empty = Tensor.new_empty


def _place(index: int) -> _native.Place:
    if index < 0:
        return index, 0, torch.get_num_threads()
    return index, torch._C._cuda_getCurrentRawStream(index), sm_budget


def _address(name: str, tensor: Tensor) -> int:
    address = tensor.data_ptr()
    # Without storage the address is a bare offset. Real ones are seldom that low, which spares most calls the test.
    if address < 2**40 and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise ValueError(f"`{name}` has had its storage freed, but must hold its values")
    return address


def _view(name: str, tensor: Tensor, index: int) -> _native.View:
    if tensor.get_device() != index:
        expected = "cpu" if index < 0 else f"cuda:{index}"
        raise ValueError(f"`{name}` is on {tensor.device}, but the first argument is on {expected}; move it there")
    try:
        return name, _address(name, tensor), _DTYPE_CODES[tensor.dtype], tensor.shape, tensor.stride()
    except KeyError:
        raise TypeError(
            f"`{name}` is {tensor.dtype}, but values must be bfloat16, float16 or float32, and indices int32 or int64"
        ) from None


def weight_view(name: str, w: Weight, index: int) -> Any:
    """What the native module takes for a weight: see `_native.Weight`."""
    if isinstance(w, tuple):
        scales = None if w.scales is None else _view(f"{name}.scales", w.scales, index)
        return _view(name, w.data, index), scales, w.format
    view = _view(name, w, index)
    if view[2] in _FP8_CODES:
        raise TypeError(f"`{name}` is {w.dtype}, which needs its scales; pass ew.QuantizedWeight.fp8({name}, scales)")
    return view, None, ""


def _rows(x: Tensor) -> Tensor:
    """`x` itself if kernels can read its rows where they lie, or else a copy."""
    if x.data_ptr() % _VECTOR_BYTES == 0:
        if x.is_contiguous():
            return x
        if x.dim() == 2:
            row_stride, step = x.stride()
            if step == 1 and row_stride >= x.shape[1] and row_stride * x.element_size() % _VECTOR_BYTES == 0:
                return x
    return x.clone(memory_format=torch.contiguous_format)


def _dense(tensor: Tensor) -> Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % tensor.element_size() == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _run(call: _native.Call, out: Tensor, index: int) -> None:
    size = call.scratch_bytes
    scratch = new_empty(out, size, dtype=torch.uint8)
    call.run(_view("out", out, index), ("scratch", scratch.data_ptr(), _BYTE, (size,), (1,)))


def allocator(like: Tensor, owner: list[Tensor]) -> _native.Allocator:
    """A source of scratch memory on `like`'s device, which lives as long as `owner` holds it."""

    def allocate(size: int) -> _native.View:
        owner.append(new_empty(like, size, dtype=torch.uint8))
        return "scratch", owner[-1].data_ptr(), _BYTE, (size,), (1,)

    return allocate


def network_memory(like: Tensor, scratch: list[Tensor], of_route: list[Tensor]) -> _native.NetworkMemory:
    """The same for an exchange between nodes, which says which of the two lists its memory belongs in."""

    def allocate(size: int, for_route: bool) -> Tensor:
        owner = of_route if for_route else scratch
        owner.append(new_empty(like, size, dtype=torch.uint8))
        return owner[-1]

    return allocate


def host_bytes(address: int, size: int) -> Tensor:
    """A view of memory that the native module owns."""
    return torch.frombuffer(_ALL_MEMORY.from_address(address), dtype=torch.uint8, count=size)


def route(
    logits: Tensor,
    top_k: int,
    score: str,
    renormalize: bool,
    bias: Tensor | None,
    groups: int,
    keep_groups: int,
    scale: float,
) -> tuple[Tensor, Tensor]:
    index = logits.get_device()
    logits, bias = _dense(logits), None if bias is None else _dense(bias)
    shape = routing_shape(logits, top_k)
    ids = new_empty(logits, shape, dtype=torch.int64)
    topk_weights = new_empty(logits, shape, dtype=torch.float32)
    _native.route(
        _place(index),
        (_view("logits", logits, index), None if bias is None else _view("bias", bias, index)),
        (top_k, groups, keep_groups),
        (score, renormalize, scale),
        (_view("ids", ids, index), _view("topk_weights", topk_weights, index)),
    )
    return ids, topk_weights


def routing_shape(logits: Tensor, top_k: int) -> tuple[int, int]:
    """The shape of both results of `route`. Bad arguments get an empty one, and the native module refuses them."""
    if logits.dim() != 2 or not 0 < top_k <= logits.shape[1]:
        return 0, 0
    return logits.shape[0], top_k


def experts(
    x: Tensor,
    ids: Tensor,
    topk_weights: Tensor,
    gate_up: Weight,
    down: Weight,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    limit: float | None,
    alpha: float | None,
    interleaved: bool,
    out: Tensor | None = None,
    *,
    run: Callable[[_native.Call, Tensor, int], None] = _run,
) -> Tensor:
    index = x.get_device()
    x, ids, topk_weights = _rows(x), _dense(ids), _dense(topk_weights)
    gate_up_bias = None if gate_up_bias is None else _dense(gate_up_bias)
    down_bias = None if down_bias is None else _dense(down_bias)
    call = _native.experts(
        _place(index),
        (_view("x", x, index), _view("ids", ids, index), _view("topk_weights", topk_weights, index)),
        (weight_view("gate_up", gate_up, index), weight_view("down", down, index)),
        (
            None if gate_up_bias is None else _view("gate_up_bias", gate_up_bias, index),
            None if down_bias is None else _view("down_bias", down_bias, index),
        ),
        (activation, limit, alpha),
        interleaved,
    )
    if out is None:
        out = empty_like(x)
    run(call, out, index)
    return out


def experts_across(turn: Tensor, group: int, source: Tensor, *args: Any) -> Tensor:
    if (found := groups.get(group)) is None:
        raise _native.Error("the expert group of this call no longer exists")
    try:
        return experts(*args, run=partial(found._run_layer, source))
    except (ValueError, TypeError, RuntimeError) as error:
        # A compiled graph comes straight here, so nobody else would tell the other ranks.
        found._native.refuse(str(error))
        raise


def linear(
    x: Tensor,
    w: Weight,
    counts: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
    run: Callable[[_native.Call, Tensor, int], None] = _run,
) -> Tensor:
    """A grouped product when there are `counts`. Otherwise `x` may have any number of leading dimensions."""
    index, leading = x.get_device(), x.shape[:-1]
    flatten = counts is None and x.dim() not in (0, 2)
    rows = _rows(x.reshape(math.prod(leading), x.shape[-1]) if flatten else x)
    counts, bias = None if counts is None else _dense(counts), None if bias is None else _dense(bias)
    call = _native.linear(
        _place(index),
        _view("x", rows, index),
        weight_view("w", w, index),
        None if counts is None else _view("counts", counts, index),
        None if bias is None else _view("bias", bias, index),
    )
    shape = (*leading, w.shape[-2])
    if out is None:
        out = new_empty(x, shape) if dtype is None else new_empty(x, shape, dtype=dtype)
    run(call, _flat_out(out, shape) if flatten else out, index)
    return out


def _flat_out(out: Tensor, shape: tuple[int, ...]) -> Tensor:
    if out.shape != shape:
        raise ValueError(f"`out` has shape {list(out.shape)}, but must be {list(shape)}")
    try:
        return out.view(math.prod(shape[:-1]), shape[-1])
    except RuntimeError:
        raise ValueError(f"`out` has strides {list(out.stride())}, but its rows must be evenly spaced") from None
