"""Copies in a `state_dict` that pass writes on to their module, as the module's own tensors would.

Distributed checkpoints and trainers that update a running model both write into the tensors of a `state_dict`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# It is given the copy, and the positions along its first dimension that may have changed.
Writer = Callable[[Tensor, range], None]


class WriteThrough(Tensor):
    """Such a copy, or a view of one. It is saved and cloned as a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is dist.all_reduce or _may_receive(sys._getframe(1)):
            raise ValueError(
                "the tensor is a copy of part of a low-bit weight, and what a collective writes to it would not reach "
                "the module; send or receive a `clone()`, and `copy_` that into it"
            )
        with torch._C.DisableTorchFunctionSubclass():
            with watching(tensors_among((*args, *kwargs.values()))):
                result = func(*args, **kwargs)
            for each in tensors_among([result]):
                if type(each) is Tensor and _writer(each):
                    each.__class__ = cls
            # Nor would a write through NumPy.
            if func in (Tensor.numpy, Tensor.__array__):
                result.flags.writeable = False
            return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_plain(self))


def write_through(copy: Tensor, writer: Writer) -> Tensor:
    """`copy`, which must be contiguous and have its memory to itself. Each write to it is followed by `writer`."""
    if type(copy) is not Tensor or copy.is_meta:
        return copy
    shape, strides, dtype, step = copy.shape, copy.stride(), copy.dtype, copy.stride(0) * copy.element_size()

    def written(view: Tensor) -> None:
        first = int(view.storage_offset())
        last = first + sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))
        start, end = first * view.element_size(), (last + 1) * view.element_size()
        whole = torch.empty(0, dtype=dtype, device=view.device).set_(view.untyped_storage(), 0, shape, strides)
        writer(whole, range(start // step, -(-end // step)))

    # Every view shares the storage, even one that `data` gives.
    copy.untyped_storage()._written = written  # type: ignore[attr-defined]
    return copy.as_subclass(WriteThrough)


@contextmanager
def watching(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Passes on what the body writes to any of `tensors` that is such a copy, or a `DTensor` of one."""
    copies = [(each, each._version) for each in tensors if _writer(_local(each))]
    yield
    for each, version in copies:
        if each._version != version and _local(each).numel():
            _writer(_local(each))(_local(each))


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """Those of `values` that are tensors, and those in the lists among them."""
    lists = (each if isinstance(each, (list, tuple)) else [each] for each in values)
    return [each for some in lists for each in some if isinstance(each, Tensor)]


def _may_receive(caller: FrameType) -> bool:
    """Whether `caller` is a collective that may write. Those write behind the dispatcher's back."""
    if caller.f_globals is not vars(dist.distributed_c10d):
        return False
    if caller.f_code.co_name == "broadcast":
        return bool(caller.f_locals["group_src"] != caller.f_locals["group"].rank())
    return caller.f_code.co_name != "isend"


def _local(tensor: Tensor) -> Tensor:
    return getattr(tensor, "_local_tensor", tensor)


def _writer(tensor: Tensor) -> Any:
    return (
        type(tensor) in (Tensor, WriteThrough)
        and tensor.layout == torch.strided
        and (getattr(tensor.untyped_storage(), "_written", None))
    )


def _plain(tensor: Tensor) -> Tensor:
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.detach()
