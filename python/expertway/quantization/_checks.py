"""The checks of a quantised weight's tensors that only PyTorch can make."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake

from .._arguments import require_tensor
from .._runtime._library import unfit_reason
from .._runtime._torch import is_proxy_tracing

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def require_finite_scales(name: str, scales: Tensor) -> None:
    """Refuses NaN and Inf in float, E4M3 or E8M0 `scales`, unless they cannot be read now. It waits for their GPU."""
    if not is_readable(scales):
        return
    scales, e8m0 = scales.detach(), scales.dtype in _E8M0
    if scales.numel() and is_readable(finite := _all_finite(scales)) and not finite:
        values = (scales.view(torch.float8_e8m0fnu) if e8m0 else scales).float()
        bad_bytes = "255" if e8m0 else "127 or 255"
        repair = (
            f"replace each byte of {bad_bytes} in that tensor with 0"
            if scales.itemsize == 1
            else "call `nan_to_num_(0, 0, 0)` on it"
        )
        raise ValueError(
            f"`{name}` {first_fault(values)}, but must be finite; quantise the weight again, or, to give up the "
            f"values that it spoils, {repair}"
        )


def _all_finite(scales: Tensor) -> Tensor:
    """Unlike `isfinite`, this makes no tensor of their size."""
    if scales.itemsize > 1:
        return scales.amin().isfinite() & scales.amax().isfinite()
    finite = scales.view(torch.uint8).amax() < 255
    return finite if scales.dtype in _E8M0 else finite & (scales.view(torch.int8).amax() < 127)


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at the values now: not while code is traced, nor while a CUDA graph is captured."""
    if torch.compiler.is_compiling() or tensor.is_meta or is_fake(tensor) or is_proxy_tracing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def require_global_scales(name: str, scales: Tensor) -> None:
    """Those of NVFP4 must stay finite when any E4M3 scale multiplies them."""
    require_finite_scales(name, scales)
    if is_readable(scales) and is_readable(large := scales.detach().float().abs() > 2.0**118) and large.any():
        place = first_true(large)
        raise ValueError(f"`{name}` is {float(scales[tuple(place)]):.3g} at {place}, but must be at most 2^118")


def require_finite_parts(prefix: str, parts: Mapping[str, Any]) -> None:
    """The names of `parts` start with `prefix`."""
    if (global_scales := parts.get(f"{prefix}global_scales")) is not None:
        require_global_scales(f"{prefix}global_scales", global_scales)
    for name in ("scales", "zeros"):
        if (part := parts.get(prefix + name)) is not None and (name == "scales" or part.is_floating_point()):
            require_finite_scales(prefix + name, part)


def first_true(mask: Tensor) -> list[int]:
    return [int(index) for index in torch.unravel_index(mask.flatten().byte().argmax().cpu(), mask.shape)]


def first_fault(values: Tensor) -> str:
    place = first_true(~values.isfinite())
    value = float(values[tuple(place)])
    return f"is {'NaN' if math.isnan(value) else value} at {place}"


def require_plain(name: str, value: Tensor) -> None:
    if not isinstance(value, FakeTensor) and (problem := unfit_reason("Tensor", value)):
        raise TypeError(f"`{name}` {problem}")


def require_matrices(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    require_tensor(name, value, dtypes)
    if value.dim() not in (2, 3):
        shapes = "[outputs, inputs] or [experts, outputs, inputs]"
        raise ValueError(f"`{name}` has shape {list(value.shape)}, but must be {shapes}")
