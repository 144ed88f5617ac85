"""The casts in plain NumPy, from their published rules. It shares no code, and no trick, with the kernels."""

import numpy as np
import torch

F = np.float32
FLT_MAX = np.finfo(F).max


def _values(exponent_bits, mantissa_bits, finite_codes):
    """The value of each finite code that is not negative."""
    exponent, mantissa = np.divmod(np.arange(finite_codes), 2**mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    return ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (np.maximum(exponent, 1) - bias)


E4M3, E5M2, E2M1 = _values(4, 3, 0x7F), _values(5, 2, 0x7C), _values(2, 1, 8)
ELEMENTS = {"e4m3": E4M3, "e5m2": E5M2, "mxfp8": E4M3, "mxfp8_e5m2": E5M2, "nvfp4": E2M1}


def encode(x, values):
    """The nearest code, the even one on a tie, saturating. NaN gets the highest positive code."""
    sign = 8 if values is E2M1 else 0x80
    middles, magnitude = ((values[1:] + values[:-1]) / 2).astype(F), np.abs(x)
    below = np.searchsorted(middles, magnitude)
    code = below + ((np.append(middles, F("nan"))[below] == magnitude) & (below % 2 == 1))
    return np.where(np.isnan(x), sign - 1, code + sign * np.signbit(x)).astype(np.uint8)


def decode(codes, values):
    sign = 8 if values is E2M1 else 0x80
    magnitudes = np.append(values, [np.inf if values is E5M2 else np.nan, np.nan, np.nan, np.nan]).astype(F)
    return np.where(codes & sign, -magnitudes[codes % sign], magnitudes[codes % sign])


def amax(x):
    return np.fmax.reduce(np.abs(x), axis=None, initial=F(0))


def block_amax(x, block):
    if block is None:
        return np.full((1,) * x.ndim, amax(x))
    *leading, rows, columns = x.shape
    x = np.pad(np.abs(x), [(0, 0)] * len(leading) + [(0, -rows % block[0]), (0, -columns % block[1])])
    blocks = x.reshape(*leading, x.shape[-2] // block[0], block[0], x.shape[-1] // block[1], block[1])
    return np.fmax.reduce(blocks, axis=(-3, -1), initial=F(0))


def spread(per_block, block, shape):
    if block is None:
        return per_block
    return per_block.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def transformer_engine(a, largest, overflow, power_of_two=False, epsilon=0.0):
    a = np.maximum(a, F(epsilon))
    multiplier = F(largest) / a
    multiplier = np.where(np.isinf(multiplier), F(overflow), multiplier)
    if power_of_two:
        multiplier = np.ldexp(F(0.5), np.frexp(multiplier)[1])
    multiplier = np.where((a == 0) | np.isinf(a), F(1), multiplier)
    return multiplier, F(1) / multiplier


def ceil_log2(v):
    fraction, exponent = np.frexp(v)
    return exponent - (fraction == 0.5)


def deep_ep(a, power_of_two):
    a = np.maximum(a, F(1e-4))
    scale = a * (F(1) / F(448))
    if not power_of_two:
        return F(448) / a, scale
    scale = np.where(np.isinf(scale), scale, np.ldexp(F(1), ceil_log2(scale)))
    return F(1) / scale, scale


@np.errstate(all="ignore")
def cast(x, format="e4m3", *, block=None, power_of_two=False, epsilon=0.0, formula="", multiplier=None):
    """Returns the data as bytes, the scales, NVFP4's tensor scale, and the float32 values that they stand for."""
    largest_input, values, tensor_scale = torch.finfo(x.dtype).max, ELEMENTS[format], None
    x = x.detach().cpu().float().numpy()
    x = np.where(np.isnan(x), F("nan"), x)  # NumPy's fmax does not skip a signalling NaN
    block = {"mxfp8": (1, 32), "mxfp8_e5m2": (1, 32), "nvfp4": (1, 16)}.get(format, block)
    a = block_amax(x, block)
    if format == "nvfp4":
        whole, tensor_scale = transformer_engine(amax(x), 2688, FLT_MAX)
        scales = encode(a * (whole * (F(1) / F(6))), E4M3)
        restoring = decode(scales, E4M3)
        multiplier = np.minimum(F(1) / (restoring * tensor_scale), FLT_MAX)
    elif format.startswith("mx"):
        v = a * (F(1) / F(values[-1]))
        exponent = np.where(np.isinf(v), 127, np.where(v <= 2.0**-127, -127, ceil_log2(v)))
        scales, restoring, multiplier = (exponent + 127).astype(np.uint8), *np.ldexp(F(1), [exponent, -exponent])
    else:
        if multiplier is not None:
            scales = np.full_like(a, F(1) / multiplier)
        elif formula == "deep_ep":
            multiplier, scales = deep_ep(a, power_of_two)
        else:
            overflow = FLT_MAX if block is None else largest_input
            multiplier, scales = transformer_engine(a, values[-1], overflow, power_of_two, epsilon)
        restoring = scales
    codes = encode(x * spread(multiplier, block, x.shape), values)
    restored = decode(codes, values) * spread(restoring, block, x.shape)
    if format == "nvfp4":
        codes, restored = codes[..., ::2] | codes[..., 1::2] << 4, restored * tensor_scale
    return codes, scales, tensor_scale, restored


class History:
    def __init__(self, largest, length, margin, algorithm):
        self.multiplier, self.amaxes = F(1), [F(0)] * length
        self.numerator, self.algorithm = F(largest * 2.0**-margin), algorithm

    def record(self, x):
        self.amaxes[0] = max(self.amaxes[0], amax(x.cpu().float().numpy()))

    @np.errstate(all="ignore")
    def update(self):
        h = self.amaxes
        a = max(h) if self.algorithm == "max" else h[0]
        self.amaxes = [F(0), *h[2:], h[0]][: len(h)]
        if 0 < a < np.inf:
            self.multiplier = min(self.numerator / a, FLT_MAX)


def assert_same_bits(got, want):
    """Floats may differ only in which NaN they are. `want` gives FP8 as bytes."""
    want = want if isinstance(want, torch.Tensor) else torch.from_numpy(np.array(want))
    got, want = (t.cpu().view(torch.uint8) if t.element_size() == 1 else t.cpu() for t in (got, want))
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.element_size()]
    same = (got.view(bits) == want.view(bits)) | (got.isnan() & want.isnan())
    assert same.all(), f"{int((~same).sum())} differ, first at {(at := tuple((~same).nonzero()[0].tolist()))}: " + (
        f"{got[at].item()} for {want[at].item()}"
    )


def assert_cast(got, x, format="e4m3", **options):
    """Checks an `ew.Cast`, its inverse, and the same for its transposed copy if it has one."""
    codes, scales, tensor_scale, restored = cast(x, format, **options)
    assert_same_bits(got.scales, scales)
    assert_same_bits(got.data, codes)
    if tensor_scale is None:
        assert got.tensor_scale is None
    else:
        assert_same_bits(got.tensor_scale, tensor_scale)
    assert_same_bits(got.dequantize(torch.float32), restored)
    assert_same_bits(got.dequantize(), torch.from_numpy(restored).to(x.dtype))
    assert got.data.is_contiguous()
    if got.transposed is not None:
        assert_cast(got.transposed, x.mT, format, **options)
