"""The steps of training, one at a time, on tensors whose layout the kernels take."""

from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import torch

from expertway._runtime import _tensors
from expertway._runtime._tensors import DTYPES, optional_view, steps

E4M3 = torch.float8_e4m3fn


class Scaled(NamedTuple):
    """FP8 values, with a scale for each `block_rows` rows by 128 columns. A dimension of size 1 is shared."""

    data: torch.Tensor
    scales: torch.Tensor
    block_rows: int


@contextmanager
def allocations():
    """The tensors that Expertway allocates meanwhile, in order."""
    made, new_empty = [], _tensors.new_empty

    def recorded(*args, **options):
        made.append(new_empty(*args, **options))
        return made[-1]

    with mock.patch.object(_tensors, "new_empty", recorded):
        yield made


def view(tensor, name="tensor"):
    return optional_view(name, tensor, -1 if tensor is None else tensor.get_device())


def _operand(rows, gather):
    data, scales = rows[:2] if isinstance(rows, Scaled) else (rows, None)
    return view(data), view(scales), view(gather)


def sort(ids, experts, most_rows=None):
    """Each expert's count, each row's token and each slot's row."""
    return steps(ids).sort(view(ids), experts, ids.numel() if most_rows is None else most_rows)


def sum_slots(rows, row_of_slot, topk_weights):
    return steps(rows).sum(view(rows), view(row_of_slot), view(topk_weights))


def activation_gradient(pre_activation, grads, row_of_slot, topk_weights, activation, interleaved):
    """The gradient of the pre-activation, the weighted activation, and the gradient of the routing weights."""
    views = [view(tensor) for tensor in (pre_activation, grads, row_of_slot, topk_weights)]
    return steps(grads).activation_gradient(views, (activation, interleaved))


def gemm(
    x,
    w,
    counts,
    dtype,
    *,
    gather=None,
    bias=None,
    activation=None,
    interleaved=False,
    pre_activation=None,
    cast=None,
    batch_invariant=False,
):
    """Unless `cast` is None, the result is a `Scaled`, and `cast` says whether its scales are powers of two."""
    rows = x.data if isinstance(x, Scaled) else x
    call = {
        "x": _operand(x, gather),
        "w": (*_operand(w, None)[:2], f"fp8:{w.block_rows}" if isinstance(w, Scaled) else ""),
        "counts": view(counts),
        "bias": view(bias),
        "activation": activation and (activation, interleaved),
        "pre_activation": view(pre_activation),
        "dtype": DTYPES.index(dtype if isinstance(x, Scaled) else x.dtype),
        "batch_invariant": batch_invariant,
    }
    if cast is None:
        return steps(rows).gemm(call, DTYPES.index(dtype))
    return Scaled(*steps(rows).gemm_and_cast(call, cast), 1)


def wgrad(grads, inputs, counts, like, *, gather_grads=None, gather_inputs=None):
    """For each group, the sum over its rows of `outer(grads[row], inputs[row])`, in the storage order of `like`."""
    out = _tensors.new_empty(like, like.shape) if like.stride(-1) == 1 else _tensors.new_empty(like, like.mT.shape).mT
    steps(like).wgrad(_operand(grads, gather_grads), _operand(inputs, gather_inputs), view(counts), view(out))
    return out


def cast_operand(x, element, block_rows, *, rows, columns, power_of_two, history=None, counts=None, gather=None):
    """The plain and the transposed FP8 operand of a GEMM, as asked for. `block_rows` is None for one scale."""
    format, views = ("e4m3" if element == E4M3 else "e5m2", block_rows), (view(gather), view(counts), view(history))
    sides = steps(x).cast(view(x), format, power_of_two, views, (rows, columns))
    return tuple(side and Scaled(*side, block_rows or 128) for side in sides)
