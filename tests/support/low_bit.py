"""Low-bit weights for the tests, with their values in float64 from the formats' definitions."""

import math
from typing import NamedTuple

import torch

import expertway as ew
from expertway.quantization._saved import low_bit_from_parts
from support.problems import BF16, F16, F32

# Bits of exponent and of mantissa.
FIELDS = {"fp6_e3m2": (3, 2), "fp6_e2m3": (2, 3), "mxfp4": (2, 1), "nvfp4": (2, 1), "mxfp8": (4, 3), "fp8": (4, 3)}
BITS = {"fp6_e3m2": 6, "fp6_e2m3": 6, "int8": 8, "mxfp8": 8, "fp8": 8}
# The formats whose scales are bytes, and their groups.
FIXED_GROUPS = {"mxfp4": 32, "mxfp8": 32, "nvfp4": 16}
E4M3 = torch.float8_e4m3fn


class Kind(NamedTuple):
    format: str
    group_size: int = -1
    zeros: str = "symmetric"
    scale_dtype: torch.dtype = BF16
    reordered: bool = False

    def __str__(self):
        scales = {BF16: "bf16", F16: "f16", F32: "f32"}[self.scale_dtype]
        if self.format in FIELDS:
            return self.format if self.format in FIXED_GROUPS else f"{self.format}-{scales}"
        return f"{self.format}-{self.group_size}-{self.zeros}-{scales}" + "-reordered" * self.reordered

    @property
    def bits(self):
        return BITS.get(self.format, 4)

    def inputs_of_group(self, inputs):
        return FIXED_GROUPS.get(self.format, inputs if self.group_size == -1 else self.group_size)


INT4, FP6, MXFP4 = Kind("int4", 128, "float"), Kind("fp6_e3m2"), Kind("mxfp4")
NVFP4, MXFP8, INT8, FP8_GROUPS = Kind("nvfp4"), Kind("mxfp8"), Kind("int8"), Kind("fp8", 32, scale_dtype=F32)
ACT_ORDER = Kind("int4", 64, "integer", F16, reordered=True)
# With either type of rows, these reach every decoder, and each of its kinds of zeros.
KINDS = [
    INT4,
    Kind("int4", 32, "integer"),
    Kind("int4", 96),
    Kind("int4", 32, "float", F16),
    Kind("int4", -1, "symmetric", F16),
    ACT_ORDER,
    Kind("int4", 256, "integer", F32),
    FP6,
    Kind("fp6_e2m3", scale_dtype=F16),
    MXFP4,
    NVFP4,
    MXFP8,
    FP8_GROUPS,
    INT8,
    Kind("int8", 96, "integer", F16, reordered=True),
]


def to_stream(codes, bits):
    """Rows of codes as bytes, low bits first."""
    single_bits = (codes[..., None].int() >> torch.arange(bits) & 1).flatten(-2).unflatten(-1, (-1, 8))
    return (single_bits << torch.arange(8)).sum(dim=-1).to(torch.uint8)


def from_stream(stream, bits):
    single_bits = (stream[..., None].int() >> torch.arange(8) & 1).flatten(-2).unflatten(-1, (-1, bits))
    return (single_bits << torch.arange(bits)).sum(dim=-1)


def float_values(format):
    """The value of each code."""
    exponent_bits, mantissa_bits = FIELDS[format]
    bias = 2 ** (exponent_bits - 1) - 1
    magnitudes = [
        ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)
        for exponent in range(2**exponent_bits)
        for mantissa in range(2**mantissa_bits)
    ]
    if exponent_bits == 4:
        magnitudes[-1] = math.nan
    return torch.tensor(magnitudes + [-magnitude for magnitude in magnitudes], dtype=torch.float64)


class Parts(NamedTuple):
    """A weight on the CPU, with an element of `codes` for each value."""

    kind: Kind
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    groups: torch.Tensor | None = None
    global_scales: torch.Tensor | None = None

    def values(self):
        kind, codes, inputs = self.kind, self.codes.long(), self.codes.shape[-1]
        groups = torch.arange(inputs) // kind.inputs_of_group(inputs) if self.groups is None else self.groups.long()
        groups = groups.unsqueeze(-2).expand(codes.shape)
        scales = self.scales.double().gather(-1, groups)
        if kind.format.startswith("mx"):
            scales = torch.where(scales == 255, math.nan, 2 ** (scales - 127))
        if kind.format == "nvfp4":
            scales = (scales * self.global_scales.double().unsqueeze(-1)).float().double()
        if kind.format in FIELDS:
            return float_values(kind.format)[codes] * scales
        middle = 2 ** (kind.bits - 1)
        zeros = middle if self.zeros is None else self.zeros.double().gather(-1, groups)
        return (codes - middle) * scales + zeros if kind.zeros == "float" else (codes - zeros) * scales

    def weight(self, device="cpu"):
        kind = self.kind
        codes, scales, zeros, groups, global_scales = (
            None if part is None else part.to(device) for part in (to_stream(self.codes, kind.bits), *self[2:])
        )
        if kind.format.startswith("fp6"):
            return ew.QuantizedWeight.fp6(codes, scales, format=kind.format)
        make = getattr(ew.QuantizedWeight, kind.format)
        if kind.format == "fp8":
            # One group for a whole row would make a plain FP8 weight.
            if scales.shape[-1] == 1:
                return self.unchecked_weight(device)
            return make(codes.view(E4M3), scales, block_rows=1, block_columns=kind.group_size)
        if kind.format in FIXED_GROUPS:
            return make(codes, scales, *([] if global_scales is None else [global_scales]))
        return make(codes, scales, zeros, group_size=kind.group_size, groups=groups)

    def unchecked_weight(self, device="cpu"):
        """As from a pickle, which alone can hold scales that are not finite."""
        kind, codes = self.kind, to_stream(self.codes, self.kind.bits)
        parts = dict(zip(self._fields[2:], self[2:], strict=True), codes=codes)
        name = "fp8_groups" if kind.format == "fp8" else kind.format
        return ew.QuantizedWeight._of(*low_bit_from_parts(name, kind.group_size, **parts), BF16).to(device)

    def of_experts(self, experts):
        return Parts(self.kind, *(None if part is None else part[experts] for part in self[1:]))


def random_parts(generator, kind, *shape):
    """A weight that keeps the size of its inputs, and whose scales differ enough for a wrong one to show.

    Every value has at most 8 significant bits, so that a kernel which rounds it to either 16-bit type changes nothing.
    """

    def integers(low, high, size):
        return torch.randint(low, high, size, generator=generator)

    *experts, outputs, inputs = shape
    size = kind.inputs_of_group(inputs)
    codes, grid = integers(0, 2**kind.bits, shape), (*experts, outputs, -(-inputs // size))
    if kind.bits == 8 and kind.format in FIELDS:
        codes = (64 * torch.randn(shape, generator=generator)).clamp(-448, 448).to(E4M3).view(torch.uint8).long()
    typical = 64 if kind.bits == 8 else 8 if kind.format == "int4" else float(float_values(kind.format).std())
    exponents = integers(-1, 2, grid) - round(math.log2(typical * inputs**0.5))
    if kind.format.startswith("mx"):
        return Parts(kind, codes, (127 + exponents).to(torch.uint8))
    if kind.format == "nvfp4":
        of_output = exponents.amax(-1) - integers(3, 8, (*experts, outputs))
        scales = integers(8, 16, grid) * 2.0 ** (exponents - 3 - of_output.unsqueeze(-1))
        return Parts(kind, codes, scales.to(E4M3), global_scales=2.0**of_output)
    unit = 2.0 ** (exponents - 3) * (2 * integers(0, 2, grid) - 1)
    # An 8-bit integer leaves no significant bits for its scale.
    is_int8 = kind.format == "int8"
    scales = (integers(8, 9 if is_int8 else 16, grid) * unit).to(kind.scale_dtype)
    zeros = {
        "integer": integers(0, 256 if is_int8 else 17, grid).byte(),
        "float": (integers(-60, 61, grid) * unit).to(kind.scale_dtype),
    }
    groups = torch.rand(*experts, inputs, generator=generator).argsort().int() // size if kind.reordered else None
    return Parts(kind, codes, scales, zeros.get(kind.zeros), groups)


def random_weight(data, kind, *shape):
    """A weight on `data`'s device, and its values."""
    parts = random_parts(data.generator, kind, *shape)
    return parts.weight(data.device), parts.values()


def random_layer(data, kind, *sizes, down_kind=None, **options):
    """Keyword arguments for `ew.experts`, and the same with the weights' values for the reference."""
    layer, values = data.layer(*sizes, **options), {}
    for name, own_kind in (("gate_up", kind), ("down", down_kind or kind)):
        layer[name], values[name] = random_weight(data, own_kind, *layer[name].shape)
    return layer, layer | values


def assert_equal(got, want):
    """`got` is `want` rounded to float32 and then to its own type, with NaN in the same places."""
    torch.testing.assert_close(got.cpu(), want.float().to(got.dtype), rtol=0, atol=0, equal_nan=True)


def assert_same_state(got, want):
    got, want = got.state_dict(), want.state_dict()
    assert got.keys() == want.keys()
    for name, part in got.items():
        assert part.dtype == want[name].dtype and torch.equal(part.view(torch.uint8), want[name].view(torch.uint8)), (
            name
        )
