"""Memory that shows when a kernel reads what it has not written."""

import torch

from expertway._runtime import _tensors

_STRIDED_ALLOCATOR = _tensors.strided_allocator


class Memory:
    """Stands in for the allocator of outputs and scratch, and hands out memory that is not clean."""

    def __init__(self):
        self.byte = 0xFF  # NaN in every float type, and -1 in every integer type
        self.scratch_bytes = None

    def poison(self, tensor):
        if tensor.dtype == torch.uint8:
            self.scratch_bytes = tensor.numel()
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).fill_(self.byte)
        return tensor

    def strided_allocator(self, index):
        def allocate(shape, strides, dtype):
            tensor = _STRIDED_ALLOCATOR(index)(shape, strides, dtype)
            self.poison(tensor.as_strided((tensor.untyped_storage().nbytes() // dtype.itemsize,), (1,)))
            return tensor

        return allocate
