"""What the loaders of a layer and of a whole model share: their options, opening a layer, and reading its experts."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._arguments import require_option, require_type
from .._runtime import _tensors
from .._runtime._weights import describe, fact, fp8_format
from ..quantization import _packed
from ..quantization._fp8_blocks import BLOCK, finer_scales
from ..quantization._quantized import STEP, QuantizedWeight, quantize


class Request(NamedTuple):
    """A loader's `quantize`, and the options of `ew.quantize` that go with it."""

    format: str | None
    group_size: int | None
    zeros: str | None
    block: str | tuple[int, int] | None

    def check(self) -> None:
        if self.format is not None:
            _native.WeightFormat.check_name("quantize", self.format)
            self.unfilled((16, 2**16), torch.bfloat16)
        for name, value in zip(self._fields[1:], self[1:], strict=True):
            if self.format is None and value is not None:
                formats = "'fp8'" if name == "block" else "'int4' or 'int8'"
                raise ValueError(f"`{name}` is {value!r}, but applies only with quantize={formats}; leave it out")

    def require_sizes(self, whose: str, hidden: int, inner: int) -> None:
        if self.format == "fp8" and (hidden % STEP or inner % STEP):
            raise ValueError(
                f"`quantize` is 'fp8', which needs H and I to be multiples of {STEP}, but {whose} are {hidden} and "
                f"{inner}; leave it out"
            )

    def apply(self, weight: Tensor) -> QuantizedWeight:
        w = quantize(weight, str(self.format), group_size=self.group_size, zeros=self.zeros, block=self.block)
        if w._is_packed or BLOCK % w.block_rows == 0:
            return w
        # A layer's state does not record `block_rows`. Among the divisors of 128, the shape of the scales shows it.
        rows = math.gcd(w.block_rows, BLOCK)
        scales = finer_scales(w.scales, w.shape[-2], w.block_rows, rows)
        return QuantizedWeight._of(w.data, scales, fp8_format(rows), w.dtype)

    def unfilled(self, shape: Sequence[int], dtype: torch.dtype) -> QuantizedWeight:
        """What it would make of a weight, on the meta device."""
        return self.apply(torch.empty(shape, dtype=dtype, device="meta"))

    def converts(self, w: QuantizedWeight | None) -> bool:
        """Whether it applies to a weight that is stored as `w`, or else unquantised. FP8 can become low-bit."""
        return self.format is not None and (w is None or w.format == "fp8" != self.format)

    def require_as_stored(self, w: QuantizedWeight) -> None:
        """Refuses options that ask for something other than the weight that is stored."""
        if self.format is None:
            return
        asked = self.unfilled(w.shape, torch.bfloat16)
        own, other = describe(w._format), describe(asked._format)
        for name, value, is_same in (
            ("quantize", self.format, other.name == own.name),
            ("group_size", self.group_size, other.group_size == own.group_size),
            ("zeros", self.zeros, other.zeros == own.zeros),
            ("block", self.block, other.name == own.name == "fp8" and _is_same_block(asked, w)),
        ):
            if value is not None and not is_same:
                found = f"{own.name} with {own.zeros} zeros in groups of {own.group_size}" if own.zeros else own.name
                found += " in blocks of {} by {}".format(*_fp8_block(w)) if name == "block" else ""
                raise ValueError(
                    f"`{name}` is {value!r}, but the experts are {found} already, and are never requantised; "
                    "leave it out"
                )


AS_STORED = Request(None, None, None, None)


def _fp8_block(w: QuantizedWeight) -> tuple[int, int]:
    """The rows and columns for which an FP8 weight holds a scale."""
    if w._is_packed:
        return 1, describe(w._format).group_size
    return w.block_rows, w.shape[-1] if w.block_rows == 1 else BLOCK


def _is_same_block(asked: QuantizedWeight, w: QuantizedWeight) -> bool:
    rows, columns = _fp8_block(asked)
    # Gate and up that were cut apart are joined in smaller blocks.
    return _fp8_block(w) in ((rows, columns), (math.gcd(rows, w.shape[-2] // 2), columns))


def check_options(folder_or_hub_id: object, request: Request, input_format: object) -> None:
    """Checks a loader's arguments before anything is read."""
    require_option("folder_or_hub_id", folder_or_hub_id, str | os.PathLike, "a string or a path")
    request.check()
    if input_format is not None and not (isinstance(input_format, str) and input_format in ("auto", "fp8")):
        raise ValueError(f"`input_format` is {input_format!r}, but must be 'auto', 'fp8' or None")


def takes_fp8_inputs(weights: Iterable[Tensor | QuantizedWeight]) -> bool:
    return any(isinstance(w, QuantizedWeight) and fact(w._format, "takes_fp8_inputs") for w in weights)


def unfit_input_format() -> ValueError:
    return ValueError(
        "`input_format` is 'fp8', but the routed experts must then be int4, MXFP4, NVFP4, or FP8 in whole blocks or by "
        "channel; leave it out, or pass `quantize`"
    )


def open_layer(
    folder_or_hub_id: str | os.PathLike[str],
    layer: int,
    *,
    revision: str | None,
    token: str | bool | None,
    agree: Callable[[str, str], str] | None = None,
) -> _native.StoredLayer:
    """`agree` takes a name for the revision, and the commit that this rank has found. It gives all ranks' commit."""
    require_option("revision", revision, str | None, "a string: a branch, tag or commit")
    require_type("token", token, str | bool | None, "a string, True, False or None")
    source = os.path.expanduser(folder_or_hub_id)
    stored = _native.StoredLayer(source, layer, revision, token)
    commit = agree(f"{source}@{revision or 'main'}", stored.commit) if agree and stored.commit else stored.commit
    return stored if commit == stored.commit else _native.StoredLayer(source, layer, commit, token)


def as_stored(stored: _native.StoredLayer, name: str, dtype: torch.dtype) -> QuantizedWeight | None:
    """The part called `name` on the meta device, if it is quantised."""
    shapes, meta = dict(stored.shapes), torch.empty(0, device="meta")
    if packing := stored.packings.get(name):
        return QuantizedWeight._of(_packed.empty(meta, shapes[name][:1], packing), None, packing, dtype)
    if name not in stored.block_rows:
        return None
    data = meta.new_empty(shapes[name], dtype=torch.float8_e4m3fn)
    scales = meta.new_empty(shapes[f"{name}_scales"], dtype=torch.float32)
    return QuantizedWeight._of(data, scales, fp8_format(stored.block_rows[name]), dtype)


def read_tensor(stored: _native.StoredLayer, name: str, dtype: torch.dtype, experts: range | None = None) -> Tensor:
    """The part called `name`, or some experts of it, on the CPU."""
    count, *others = dict(stored.shapes)[name]
    experts = range(count) if experts is None else experts
    tensor = torch.empty(len(experts), *others, dtype=dtype, device="cpu")
    stored.read(name, experts.start, _tensors.view_of(name, tensor, -1))
    return tensor


def read_weight(
    stored: _native.StoredLayer,
    name: str,
    request: Request,
    dtype: torch.dtype,
    device: torch.device | str = "cpu",
    experts: range | None = None,
) -> QuantizedWeight:
    """The same for a part that is stored quantised, or that `request` converts."""
    shape, w = dict(stored.shapes)[name], as_stored(stored, name, dtype)
    experts = range(shape[0]) if experts is None else experts
    if w is None and request.format == "fp8":
        return request.apply(read_tensor(stored, name, dtype, experts).to(device))
    w = request.unfilled(shape, dtype) if w is None or request.converts(w) else w
    if w._is_packed:
        data, scales = _packed.empty(torch.empty(0, device="cpu"), [len(experts)], w._format), None
        out = _tensors.view_of(name, data, -1)
        stored.read_packed(_tensors.execution_context(-1), (name, experts.start), w._format, out)
    else:
        data = read_tensor(stored, name, torch.float8_e4m3fn, experts)
        scales = read_tensor(stored, f"{name}_scales", torch.float32, experts)
    return QuantizedWeight._of(data, scales, w._format, dtype).to(device)
