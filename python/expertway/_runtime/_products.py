"""The matrix products that training is made of, on real tensors."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from . import _kernels
from ._weights import Quantized, fp8_format

_BLOCK = 128


class Scaled(NamedTuple):
    """FP8 values, [..., rows, columns], and the float32 scales that restore them.

    There is a scale for each `block_rows` rows by 128 columns. A dimension of `scales` whose size is 1 is shared.
    """

    data: Tensor
    scales: Tensor
    block_rows: int

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def format(self) -> str:
        return fp8_format(self.block_rows)


Weight = Tensor | Scaled | Quantized


def casts_activations(like: Tensor) -> bool:
    """Whether `like`'s device multiplies FP8 by FP8."""
    return _native.casts_activations(_kernels._place(like.get_device()))


def product(
    x: Tensor | Scaled,
    w: Weight,
    counts: Tensor | None,
    dtype: torch.dtype,
    *,
    gather: Tensor | None = None,
    bias: Tensor | None = None,
    activation: _native.ActivationSpec | None = None,
    interleaved: bool = False,
    kept: Tensor | None = None,
    cast: bool | None = None,
    out: Tensor | None = None,
    steady: bool = False,
) -> Any:
    """Row r of the result is `activation(x[gather[r]] @ w[its group].T + bias)`. `kept` gets the activation's input.

    Rows that no group owns are zeros, or with `gather` are left unwritten. Unless `cast` is None, the result is a
    `Scaled`, and `cast` says whether its scales are powers of two. Spare rows never change a `steady` row's bits.
    """
    rows, scales = _parts(x)
    index, count = rows.get_device(), len(rows if gather is None else gather)
    counts, bias = (None if each is None else _kernels._dense(each) for each in (counts, bias))
    width = w.shape[-2] // (2 if activation and activation[0] != "relu2" else 1)
    if out is None:
        out = _kernels.new_empty(rows, (count, width), dtype=dtype if cast is None else torch.float8_e4m3fn)
    result: Tensor | Scaled = out
    cast_view = None
    if cast is not None:
        out_scales = _kernels.new_empty(rows, (-(-width // _BLOCK), count), dtype=torch.float32).T
        result, cast_view = Scaled(out, out_scales, 1), (_kernels._view("cast", out_scales, index), cast)
    # Only the result of 16-bit rows can be float32 on a GPU.
    rounding = dtype if scales is not None else rows.dtype
    _native.product(
        _kernels._place(index),
        (
            _operand("x", rows, scales, gather),
            _kernels.weight_view("w", w, index),
            _optional("counts", counts, index),
            _optional("bias", bias, index),
        ),
        activation and (activation, interleaved),
        (_kernels._view("out", out, index), _kernels._DTYPE_CODES[rounding], _optional("kept", kept, index), cast_view),
        steady,
        _kernels.allocator(out, []),
    )
    return result


def weight_gradient(
    grads: Tensor | Scaled,
    inputs: Tensor | Scaled,
    counts: Tensor | None,
    like: Tensor,
    *,
    gather_grads: Tensor | None = None,
    gather_inputs: Tensor | None = None,
) -> Tensor:
    """For each group, the sum over its rows of `outer(grads[row], inputs[row])`, in the storage order of `like`.

    One side may be gathered. FP8 sides are transposed, with each group padded to 128 rows.
    """
    *groups, outputs, width = like.shape
    transposed = like.stride(-1) != 1
    out = _kernels.new_empty(like, (*groups, width, outputs)).mT if transposed else _kernels.new_empty(like, like.shape)
    index, counts = out.get_device(), None if counts is None else _kernels._dense(counts)
    sides = [("inputs", *_parts(inputs), gather_inputs), ("grads", *_parts(grads), gather_grads)]
    # The native module gathers only its second operand.
    swapped = gather_inputs is not None
    _native.weight_gradient(
        _kernels._place(index),
        (_operand(*sides[swapped]), _operand(*sides[not swapped]), _optional("counts", counts, index)),
        _kernels._view("out", out.mT if swapped else out, index),
        _kernels.allocator(out, []),
    )
    return out


def _parts(rows: Tensor | Scaled) -> tuple[Tensor, Tensor | None]:
    return (rows.data, rows.scales) if isinstance(rows, Scaled) else (_kernels._rows(rows), None)


def _optional(name: str, tensor: Tensor | None, index: int) -> _native.View | None:
    return None if tensor is None else _kernels._view(name, tensor, index)


def _operand(name: str, rows: Tensor, scales: Tensor | None, gather: Tensor | None) -> _native.Operand:
    index = rows.get_device()
    return _kernels._view(name, rows, index), _optional("scales", scales, index), _optional("gather", gather, index)
