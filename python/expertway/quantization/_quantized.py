"""Weights that are stored in fewer than 16 bits."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, is_fake

from .._pickles import public
from .._runtime._kernels import FLOATS
from .._runtime._library import _call, _problem
from .._runtime._products import Packed, Scaled
from .._runtime._torch import is_proxy_tracing
from . import _packed, _saved
from ._cast import Cast, cast
from ._packed import Packing

FORMATS = ("fp8", *_packed.FORMATS, "fp6")
BLOCK = 128
STEP = 16
_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
# Elements, which bounds the float32 temporary to 256 MiB.
_DECODED_AT_ONCE = 2**26


@public
class QuantizedWeight:
    """A weight, [N, K] or [E, N, K], that `experts`, `linear` and `grouped_linear` take in place of a tensor.

    Make one with `quantize`, or wrap tensors that are already quantised with `fp8`, `int4`, `fp6` or `mxfp4`.
    """

    # Only an FP8 weight has these two.
    scales: Tensor
    block_rows: int
    # Only a low-bit weight has one. Its `data` is then in a private layout, which must never reach a file.
    _packing: tuple[int, ...] = ()

    def __init__(self, *, _format: str, _data: Tensor, _dtype: torch.dtype) -> None:
        self.format = _format
        self.data = _data
        self.dtype = _dtype

    @staticmethod
    def fp8(
        data: Tensor, scales: Tensor, *, block_rows: int = BLOCK, dtype: torch.dtype = torch.bfloat16
    ) -> QuantizedWeight:
        """Wraps E4M3 `data`, whose value at [n, k] is multiplied by `scales[n // block_rows, k // 128]`.

        `scales` has as many dimensions as `data`, and one of size 1 is shared. Nothing is copied, except that 16-bit
        and E8M0 scales are widened to float32. `dtype` is what `dequantize` returns by default. Scales on the CPU
        must be finite. Those on a GPU are not looked at, since that would wait for it.
        """
        w = QuantizedWeight._fp8(data, scales, block_rows, dtype)
        if scales.is_cpu:
            require_finite_scales("scales", scales)
        return w

    @staticmethod
    def _fp8(data: Tensor, scales: Tensor, block_rows: int, dtype: torch.dtype) -> QuantizedWeight:
        """Checks types and shapes, but no values."""
        _require_matrices("data", data, (torch.float8_e4m3fn,))
        _require_tensor("scales", scales, (*FLOATS, torch.float8_e8m0fnu))
        _require_float(dtype)
        if isinstance(block_rows, bool) or not isinstance(block_rows, int):
            raise TypeError(f"`block_rows` is {block_rows!r}, but must be an integer")
        if not 0 < block_rows < 2**31 or block_rows % STEP:
            raise ValueError(f"`block_rows` is {block_rows}, but must be a positive multiple of {STEP} below 2^31")
        blocks = _blocks(data, block_rows)
        if scales.dim() != data.dim() or any(
            scales.shape[i] != 1 and scales.shape[i] != n for i, n in enumerate(blocks)
        ):
            raise ValueError(
                f"`scales` has shape {list(scales.shape)}, but must be {blocks} for `data` of shape {list(data.shape)} "
                f"in blocks of {block_rows} by {BLOCK}, or have 1 for a dimension that shares its scales"
            )
        if scales.device != data.device:
            raise ValueError(f"`scales` is on {scales.device}, but `data` is on {data.device}; move it there")
        return QuantizedWeight._blockwise(data, scales.float(), block_rows, dtype)

    @staticmethod
    def int4(
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        group_size: int,
        groups: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> QuantizedWeight:
        """Packs a copy of uint8 `codes`, [.., N, K / 2], which have the even inputs in their low nibbles.

        `scales` and `zeros` are [.., N, ceil(K / group_size)]. A code `q` stands for `(q - 8) * scale` without `zeros`,
        `(q - zero) * scale` if they are uint8, and `(q - 8) * scale + zero` if they are of the scales' type.
        A `group_size` of -1 is a whole row. `groups`, int32 [.., K], gives each input's group if groups are not runs.
        """
        w = QuantizedWeight._low_bit("int4", codes, scales, dtype, zeros, group_size, groups)
        _require_finite_parts("", scales, zeros)
        return w

    @staticmethod
    def fp6(
        codes: Tensor, scales: Tensor, *, format: str = "fp6_e3m2", dtype: torch.dtype = torch.bfloat16
    ) -> QuantizedWeight:
        """Packs a copy of uint8 `codes`, [.., N, K * 3 / 4], low bits first. `scales` is [.., N, 1]."""
        if format not in ("fp6_e3m2", "fp6_e2m3"):
            raise ValueError(f"`format` is {format!r}, but must be 'fp6_e3m2' or 'fp6_e2m3'")
        w = QuantizedWeight._low_bit(format, codes, scales, dtype)
        require_finite_scales("scales", scales)
        return w

    @staticmethod
    def mxfp4(codes: Tensor, scales: Tensor, *, dtype: torch.dtype = torch.bfloat16) -> QuantizedWeight:
        """Packs a copy of uint8 `codes`, [.., N, K / 2], low nibbles first. `scales` is E8M0, [.., N, ceil(K / 32)]."""
        w = QuantizedWeight._low_bit("mxfp4", codes, scales, dtype)
        require_finite_scales("scales", scales)
        return w

    @staticmethod
    def _low_bit(
        format: str,
        codes: Tensor,
        scales: Tensor,
        dtype: torch.dtype,
        zeros: Tensor | None = None,
        group_size: int = -1,
        groups: Tensor | None = None,
    ) -> QuantizedWeight:
        """Packs any low-bit format, whether or not its scales are finite."""
        _require_tensor("scales", scales, _E8M0 if format == "mxfp4" else FLOATS)
        if zeros is not None:
            _require_tensor("zeros", zeros, (torch.uint8, scales.dtype))
        if groups is not None:
            _require_tensor("groups", groups, (torch.int32,))
        scales = scales.view(torch.uint8) if format == "mxfp4" else scales
        kind = "symmetric" if zeros is None else "integer" if zeros.dtype == torch.uint8 else "float"
        shape = _coded_shape(codes, 6 if format.startswith("fp6") else 4)
        packing = _packed.packing("codes", format, shape, scales.dtype, group_size, kind, reordered=groups is not None)
        return _from_parts(packing, [codes, scales, zeros, groups], dtype)

    @staticmethod
    def from_torchao(weight: Tensor) -> QuantizedWeight:
        """A copy of torchao's `Int4TilePackedTo4dTensor`, with the same codes, scales and zeros."""
        from ..torchao import _from_tensor

        return _from_tensor(weight)

    def to_torchao(self) -> Tensor:
        """A copy as torchao's `Int4TilePackedTo4dTensor`, if that can hold the same values."""
        from ..torchao import _to_tensor

        return _to_tensor(self)

    @staticmethod
    def from_state_dict(state: Mapping[str, Tensor], *, prefix: str = "") -> QuantizedWeight:
        """The weight whose `state_dict` is the entries that start with `prefix`, on the device of its codes."""
        w = _saved.load(QuantizedWeight, state, prefix)
        _require_finite_parts(prefix, state[f"{prefix}scales"], state.get(f"{prefix}zeros"))
        return w

    def state_dict(self, *, prefix: str = "") -> dict[str, Tensor]:
        """CPU tensors in a versioned layout that depends on no device or kernel. Their names start with `prefix`."""
        return _saved.save(self, prefix)

    @property
    def shape(self) -> torch.Size:
        """The shape of the weight that this stands for."""
        return Packed(self.data, self._packing).shape if self._packing else self.data.shape

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        """The memory that it takes, scales included."""
        return self.data.nbytes + (0 if self._packing else self.scales.nbytes)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight's values, worked out in float32 and rounded to `dtype`, by default `self.dtype`."""
        dtype = self.dtype if dtype is None else _require_float(dtype)
        if self._packing:
            return _call(_packed.dequantize, self.data, self._packing, dtype)
        data, scales = self.data.detach(), self.scales.detach()
        if self.block_rows == BLOCK:
            return Cast(data, scales.expand(_blocks(data, BLOCK)), block=(BLOCK, BLOCK)).dequantize(dtype)
        if data.dim() == 2:
            return _decode(data, scales, self.block_rows).to(dtype)
        result, scales = data.new_empty(data.shape, dtype=dtype), scales.expand(data.shape[0], -1, -1)
        step = max(1, _DECODED_AT_ONCE // max(1, data.shape[1] * data.shape[2]))
        for first in range(0, data.shape[0], step):
            some = slice(first, first + step)
            result[some] = _decode(data[some], scales[some], self.block_rows)
        return result

    def to(self, device: torch.device | str | int) -> QuantizedWeight:
        """The same weight on `device`."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"`device` is {device!r}, but must be a device; `dequantize` gives other types")
        if self._packing:
            return QuantizedWeight._packed(self.data.to(device), self._packing, self.dtype)
        return QuantizedWeight._blockwise(self.data.to(device), self.scales.to(device), self.block_rows, self.dtype)

    def __repr__(self) -> str:
        options = "" if self._packing else f"block_rows={self.block_rows}, "
        if self.format == "int4":
            packing = Packing(*self._packing)
            options = f"group_size={packing.group_inputs}, zeros={_packed.ZEROS[packing.zeros]!r}, "
        return (
            f"QuantizedWeight(format={self.format!r}, shape={list(self.shape)}, {options}"
            f"dtype={self.dtype}, device='{self.device}')"
        )

    def __getstate__(self) -> dict[str, Any]:
        if not self._packing:
            # `pickle` writes an FP8 tensor, but cannot read it back.
            return vars(self) | {"data": self.data.view(torch.uint8)}
        # The device goes as a tensor, so that `torch.load` can map it.
        return {"saved": self.state_dict(), "place": self.data.new_empty(0)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "saved" in state:
            # Its scales are not checked, since a pickle that does not open cannot be repaired.
            state = vars(_saved.load(QuantizedWeight, state["saved"], "").to(state["place"].device))
        vars(self).update(state)
        if not self._packing:
            self.data = self.data.view(torch.float8_e4m3fn)

    def __copy__(self) -> QuantizedWeight:
        return self.to(self.device)

    def __deepcopy__(self, memo: dict[int, Any]) -> QuantizedWeight:
        result = copy.copy(self)
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result

    @staticmethod
    def _blockwise(data: Tensor, scales: Tensor, block_rows: int, dtype: torch.dtype) -> QuantizedWeight:
        w = QuantizedWeight(_format="fp8", _data=data, _dtype=dtype)
        w.scales, w.block_rows = scales, block_rows
        return w

    @staticmethod
    def _packed(data: Tensor, packing: Sequence[int], dtype: torch.dtype) -> QuantizedWeight:
        w = QuantizedWeight(_format=_packed.FORMATS[packing[0]], _data=data, _dtype=dtype)
        w._packing = tuple(packing)
        return w

    def _input(self, x: Tensor) -> Tensor:
        """`x` in a type that this can multiply. A norm can hand over float32, which only the CPU takes."""
        if x.dtype != torch.float32 or x.is_cpu or torch.is_autocast_enabled("cuda"):
            return x
        return x.to(torch.bfloat16 if self.dtype == torch.float32 else self.dtype)

    def _scaled(self) -> Scaled | Packed:
        """What `_kernels` takes."""
        return Packed(self.data, self._packing) if self._packing else Scaled(self.data, self.scales, self.block_rows)


def quantize(
    weight: Tensor, format: str, *, group_size: int | None = None, zeros: str | None = None
) -> QuantizedWeight:
    """Quantises `weight`, [N, K] or [E, N, K]. The result is on its device, and no gradient flows back to it.

    `"fp8"` is E4M3 with a float32 scale for each 128 by 128 block of each matrix. `"fp6"` (or `"fp6_e3m2"`) and
    `"fp6_e2m3"` have a scale for each row, and `"mxfp4"` a power of two for each 32 inputs. `"int4"` has a scale for
    each `group_size` inputs (128 by default, or -1 for a whole row), and `zeros` that are "float" (the default),
    "integer" or "symmetric".

    NaN and Inf are refused. In compiled code or a CUDA graph, they make all of that FP8 matrix's values NaN instead.
    """
    _require_matrices("weight", weight, FLOATS)
    require_format("format", format)
    for name, value in (("group_size", group_size), ("zeros", zeros)):
        if value is not None and format != "int4":
            raise ValueError(f"`{name}` is {value!r}, but applies only to 'int4', not to {format!r}; leave it out")
    if format != "fp8":
        _require_plain("weight", weight)
        options = (128 if group_size is None else group_size, "float" if zeros is None else zeros)
        format = "fp6_e3m2" if format == "fp6" else format
        packing = _packed.packing("weight", format, weight.shape, weight.dtype, *(options if format == "int4" else ()))
        return QuantizedWeight._packed(_packed.quantize(weight.detach(), packing), packing, weight.dtype)
    values = weight.detach()
    blocks = cast(values, "e4m3", block=(BLOCK, BLOCK))
    if not values.numel():
        return QuantizedWeight._blockwise(blocks.data, blocks.scales, BLOCK, weight.dtype)
    # The cast saturates. Unlike `isfinite`, these make no tensor of the weight's size.
    finite = values.amax((-2, -1), keepdim=True).isfinite() & values.amin((-2, -1), keepdim=True).isfinite()
    if is_readable(finite) and not finite.all():
        expert = _first(~finite)[:-2]
        matrix = values[tuple(expert)]
        where = f"in expert {expert[0]}, " if expert else ""
        raise ValueError(f"{where}`weight` {_first_fault(matrix)}, but must be finite")
    return QuantizedWeight._blockwise(blocks.data, blocks.scales.masked_fill(~finite, math.nan), BLOCK, weight.dtype)


def require_finite_scales(name: str, scales: Tensor) -> None:
    """Refuses NaN and Inf in float or E8M0 `scales`, unless they cannot be read now. It waits for their GPU."""
    if not is_readable(scales):
        return
    scales, e8m0 = scales.detach(), scales.dtype in _E8M0
    values = scales.view(torch.float8_e8m0fnu).float() if e8m0 else scales
    if is_readable(finite := values.isfinite().all()) and not finite:
        repair = "replace each byte of 255 in that tensor with 0" if e8m0 else "call `nan_to_num_(0, 0, 0)` on it"
        raise ValueError(
            f"`{name}` {_first_fault(values)}, but must be finite; quantise the weight again, or, to give up the "
            f"values that it spoils, {repair}"
        )


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can look at the values now: not while code is traced, nor while a CUDA graph is captured."""
    if torch.compiler.is_compiling() or tensor.is_meta or is_fake(tensor):
        return False
    if is_proxy_tracing():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _require_finite_parts(prefix: str, scales: Tensor, zeros: Tensor | None) -> None:
    require_finite_scales(f"{prefix}scales", scales)
    if zeros is not None and zeros.is_floating_point():
        require_finite_scales(f"{prefix}zeros", zeros)


def _first(mask: Tensor) -> list[int]:
    return [int(index) for index in torch.unravel_index(mask.flatten().byte().argmax().cpu(), mask.shape)]


def _first_fault(values: Tensor) -> str:
    place = _first(~values.isfinite())
    value = float(values[tuple(place)])
    return f"is {'NaN' if math.isnan(value) else value} at {place}"


def _coded_shape(codes: Tensor, bits: int) -> list[int]:
    _require_matrices("codes", codes, (torch.uint8,))
    if codes.shape[-1] % bits:
        raise ValueError(
            f"`codes` has shape {list(codes.shape)}, but a row must be a multiple of {bits} bytes, which hold 8 inputs"
        )
    return [*codes.shape[:-1], codes.shape[-1] * 8 // bits]


def _from_parts(packing: tuple[int, ...], parts: list[Any], dtype: torch.dtype) -> QuantizedWeight:
    codes, fields = parts[0], Packing(*packing)
    _require_float(dtype)
    for name, (shape, _) in fields.parts().items():
        part, shape = parts[_packed.PARTS.index(name)], [*codes.shape[:-2], *shape]
        _require_plain(name, part)
        if list(part.shape) != shape:
            groups = f" in groups of {fields.group_inputs}" if _packed.FORMATS[fields.format] == "int4" else ""
            raise ValueError(
                f"`{name}` has shape {list(part.shape)}, but must be {shape} for `codes` of shape "
                f"{list(codes.shape)}{groups}"
            )
        if part.device != codes.device:
            raise ValueError(f"`{name}` is on {part.device}, but `codes` is on {codes.device}; move it there")
    data = _packed.pack(*(None if part is None else part.detach() for part in parts), packing)
    return QuantizedWeight._packed(data, packing, dtype)


def _require_plain(name: str, value: Tensor) -> None:
    if not isinstance(value, FakeTensor) and (problem := _problem("Tensor", value)):
        raise TypeError(f"`{name}` {problem}")


def _blocks(data: Tensor, block_rows: int) -> list[int]:
    return [*data.shape[:-2], -(-data.shape[-2] // block_rows), -(-data.shape[-1] // BLOCK)]


def _decode(data: Tensor, scales: Tensor, block_rows: int) -> Tensor:
    """For the blocks that `Cast` does not have."""
    if scales.shape[-2] != 1:
        scales = scales.index_select(-2, torch.arange(data.shape[-2], device=data.device) // block_rows)
    values, whole = data.float(), data.shape[-1] // BLOCK
    values[..., : whole * BLOCK].unflatten(-1, (whole, BLOCK)).mul_(scales[..., :whole, None])
    values[..., whole * BLOCK :].mul_(scales[..., -1:])
    return values


def require_format(name: str, format: object) -> None:
    if not isinstance(format, str):
        raise TypeError(f"`{name}` is {format!r}, but must be a string such as 'fp8'")
    if format not in FORMATS:
        raise ValueError(f"`{name}` is {format!r}, but must be {' or '.join(map(repr, FORMATS))}")


def _require_float(dtype: torch.dtype) -> torch.dtype:
    if dtype not in FLOATS:
        raise TypeError(f"`dtype` is {dtype!r}, but must be torch.bfloat16, torch.float16 or torch.float32")
    return dtype


def _require_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` is of type {type(value).__name__}, but must be a tensor")
    if value.dtype not in dtypes:
        raise TypeError(f"`{name}` is {value.dtype}, but must be {' or '.join(map(str, dtypes))}")


def _require_matrices(name: str, value: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    _require_tensor(name, value, dtypes)
    if value.dim() not in (2, 3):
        shapes = "[outputs, inputs] or [experts, outputs, inputs]"
        raise ValueError(f"`{name}` has shape {list(value.shape)}, but must be {shapes}")
