"""What the operations' formulas for `FlopCounterMode` share. They count the GEMMs, as PyTorch's own do."""

from torch import Tensor


def rows_in_use(counts: Tensor, most: int) -> int:
    """The sum of `counts`, which waits for the GPU. It is `most` for meta and fake tensors, which have no values."""
    total = counts.sum()
    return int(total) if type(total) is Tensor and not total.is_meta else most


def per_row(shape: tuple[int, ...]) -> int:
    """Of a GEMM with a weight of that shape."""
    return 2 * shape[-2] * shape[-1]
