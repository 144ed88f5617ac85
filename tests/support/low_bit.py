"""Low-bit weights for the tests, with their values in float64 from the formats' definitions."""

import math
from typing import NamedTuple

import torch

import expertway as ew
from expertway.quantization._saved import low_bit_from_parts
from support.problems import BF16, F16, F32

# Bits of exponent and of mantissa.
FIELDS = {"fp6_e3m2": (3, 2), "fp6_e2m3": (2, 3), "mxfp4": (2, 1)}


class Kind(NamedTuple):
    format: str
    group_size: int = -1
    zeros: str = "symmetric"
    scale_dtype: torch.dtype = BF16
    reordered: bool = False

    def __str__(self):
        scales = {BF16: "bf16", F16: "f16", F32: "f32"}[self.scale_dtype]
        if self.format != "int4":
            return self.format if self.format == "mxfp4" else f"{self.format}-{scales}"
        return f"int4-{self.group_size}-{self.zeros}-{scales}" + "-reordered" * self.reordered

    @property
    def bits(self):
        return 6 if self.format.startswith("fp6") else 4

    def inputs_of_group(self, inputs):
        return 32 if self.format == "mxfp4" else inputs if self.group_size == -1 else self.group_size


INT4, FP6, MXFP4 = Kind("int4", 128, "float"), Kind("fp6_e3m2"), Kind("mxfp4")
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
    return torch.tensor(magnitudes + [-magnitude for magnitude in magnitudes], dtype=torch.float64)


class Parts(NamedTuple):
    """A weight on the CPU, with an element of `codes` for each value."""

    kind: Kind
    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None = None
    groups: torch.Tensor | None = None

    def values(self):
        kind, codes, inputs = self.kind, self.codes.long(), self.codes.shape[-1]
        groups = torch.arange(inputs) // kind.inputs_of_group(inputs) if self.groups is None else self.groups.long()
        groups = groups.unsqueeze(-2).expand(codes.shape)
        scales = self.scales.double().gather(-1, groups)
        if kind.format == "mxfp4":
            scales = torch.where(scales == 255, math.nan, 2 ** (scales - 127))
        if kind.format != "int4":
            return float_values(kind.format)[codes] * scales
        zeros = 8 if self.zeros is None else self.zeros.double().gather(-1, groups)
        return (codes - 8) * scales + zeros if kind.zeros == "float" else (codes - zeros) * scales

    def weight(self, device="cpu"):
        kind = self.kind
        codes, scales, zeros, groups = (
            None if part is None else part.to(device) for part in (to_stream(self.codes, kind.bits), *self[2:])
        )
        if kind.format == "int4":
            return ew.QuantizedWeight.int4(codes, scales, zeros, group_size=kind.group_size, groups=groups)
        if kind.format == "mxfp4":
            return ew.QuantizedWeight.mxfp4(codes, scales)
        return ew.QuantizedWeight.fp6(codes, scales, format=kind.format)

    def unchecked_weight(self, device="cpu"):
        """As from a pickle, which alone can hold scales that are not finite."""
        kind, codes = self.kind, to_stream(self.codes, self.kind.bits)
        parts = {"codes": codes, "scales": self.scales, "zeros": self.zeros, "groups": self.groups}
        return ew.QuantizedWeight._of(*low_bit_from_parts(kind.format, kind.group_size, **parts), BF16).to(device)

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
    typical = 8 if kind.format == "int4" else float(float_values(kind.format).std())
    exponents = integers(-1, 2, grid) - round(math.log2(typical * inputs**0.5))
    if kind.format == "mxfp4":
        return Parts(kind, codes, (127 + exponents).to(torch.uint8))
    unit = 2.0 ** (exponents - 3) * (2 * integers(0, 2, grid) - 1)
    scales = (integers(8, 16, grid) * unit).to(kind.scale_dtype)
    zeros = {"integer": integers(0, 17, grid).byte(), "float": (integers(-60, 61, grid) * unit).to(kind.scale_dtype)}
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
        assert part.dtype == want[name].dtype and torch.equal(part, want[name]), name
