"""`input_format="fp8"` with 4-bit weights, and layers whose two weights differ in format."""

import functools
import math

import pytest
import torch

import expertway as ew
from support import quantized, reference
from support.formats import SYMMETRIC, casts_for_4_bit, multiplied
from support.low_bit import ACT_ORDER, E4M3, FP6, INT4, INT8, MXFP4, NVFP4, Kind, random_parts
from support.problems import BF16, F16, F32, HALVES, Data, assert_margins_untouched, differentiate, embedded, memcheck
from support.reference import TOLERANCE, assert_gradients_match, assert_same_bits

FP8 = {"input_format": "fp8"}
DECODERS = [SYMMETRIC, MXFP4, NVFP4]
KINDS = [*DECODERS, INT4, Kind("int4", 256, "integer", F32), Kind("int4", -1, "integer", F16)]
# Every width of tile.
COUNTS = [0, 1, 7, 20, 33, 50, 70, 90, 100, 129, 300]
assert_gemm = functools.partial(quantized.assert_gemm, use="4-bit")


def weight(data, kind, *shape):
    parts = random_parts(data.generator, kind, *shape)
    return parts.weight(data.device), multiplied(parts, data.device)


def layer_of(data, kinds, **options):
    """Arguments for `ew.experts`, and for the reference. A kind may also be "plain", "fp8" or "channel"."""
    layer, values = data.layer(**options), {}
    for name, kind in zip(("gate_up", "down"), kinds, strict=True):
        if kind in ("fp8", "channel"):
            layer[name] = ew.quantize(layer[name], "fp8", block="channel" if kind == "channel" else None)
        elif kind != "plain":
            layer[name], values[name] = weight(data, kind, *layer[name].shape)
    casts = [kind in ("fp8", "channel") or (kind in KINDS and casts_for_4_bit(data.device)) for kind in kinds]
    return layer, layer | values | {"casts": casts}


def check_layer(layer, decoded, **options):
    """Training casts in a kernel of its own, so its bits check the cast in the epilogue."""
    got = ew.experts(**layer, **options)
    quantized.assert_matches(got, quantized.experts(**decoded))
    assert_same_bits(got, ew.experts(**layer | {"x": layer["x"].clone().requires_grad_()}, **options).detach())
    return got


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_linears(device, kind, dtype):
    data = Data(device, dtype)
    for rows, outputs, inputs in [(0, 16, 64), (9, 1, 8), (17, 520, 136), (33, 21, 2880), (400, 264, 328)]:
        x, (w, values), bias = data.normal(rows, inputs), weight(data, kind, outputs, inputs), data.normal(outputs)
        assert_gemm(ew.linear(x, w, bias=bias, **FP8), reference.linear, x, values, bias=bias)
    x, (w, values) = data.normal(sum(COUNTS) + 5, 1024), weight(data, kind, len(COUNTS), 264, 1024)
    counts = torch.tensor(COUNTS, device=device)
    assert_gemm(ew.grouped_linear(x, w, counts, **FP8), reference.grouped_linear, x, values, counts)


@pytest.mark.parametrize("kind", DECODERS, ids=str)
def test_slices_and_a_float32_result(device, kind):
    data = Data(device)
    x, (w, values) = embedded(data.normal(150, 264)), weight(data, kind, 72, 264)
    for dtype in (BF16, F32):
        out = ew.linear(x, w, out=embedded(torch.empty(150, 72, dtype=dtype, device=device)), **FP8)
        assert_gemm(out, reference.linear, x, values)
        assert_margins_untouched(out)


def picked(parts, device):
    """Each weight, as the GEMM finds it with a row that has only that input."""
    outputs, inputs = parts.codes.shape
    x, w = 448 * torch.eye(inputs, dtype=BF16, device=device), parts.weight(device)
    whole, in_parts = torch.empty(2, inputs, outputs, device=device)
    ew.linear(x, w, out=whole, **FP8)
    for rows, out in zip(x.split(32), in_parts.split(32), strict=True):
        ew.linear(rows, w, out=out, **FP8)
    assert torch.equal(whole, in_parts)
    return whole.cpu().double().T / 448


@pytest.mark.parametrize("span", [(106, 133), (105, 107), (132, 134), (20, 220)], ids=str)
def test_no_mxfp4_scale_is_flushed_or_clipped(device, span):
    data = Data("cpu")
    parts = random_parts(data.generator, MXFP4, 512, 384)
    # The first outputs keep their ordinary scales, and so does one k-block of the others.
    for inputs in (slice(0, 4), slice(8, 12)):
        parts.scales[128:, inputs] = torch.randint(*span, (384, 4), generator=data.generator)
    torch.testing.assert_close(picked(parts, device), parts.values(), rtol=2**-20, atol=0)


@pytest.mark.parametrize("span", [(0x28, 0x7F), (0x27, 0x29), (0, 0x7F), (0x80, 0xFF)], ids=str)
def test_no_nvfp4_scale_is_flushed_or_clipped(device, span):
    data = Data("cpu")
    parts = random_parts(data.generator, NVFP4, 256, 256)
    parts = parts._replace(scales=torch.randint(*span, (256, 16), generator=data.generator).byte().view(E4M3))
    torch.testing.assert_close(picked(parts, device), multiplied(parts, device), rtol=2**-20, atol=0)


@pytest.mark.parametrize("kind", [SYMMETRIC, Kind("int4", 128, "integer", F32)], ids=str)
def test_no_int4_scale_is_flushed_or_clipped(device, kind):
    data = Data("cpu")
    parts = random_parts(data.generator, kind, 256, 384)
    parts.scales.mul_(2.0 ** torch.randint(-90, 90, parts.scales.shape, generator=data.generator))
    torch.testing.assert_close(picked(parts, device), parts.values(), rtol=2**-20, atol=0)


@pytest.mark.parametrize("kind", [Kind("int4", 32), Kind("int4", 64, "float"), ACT_ORDER], ids=str)
def test_fine_groups_keep_their_activations(device, kind):
    x, (w, _) = Data(device).normal(40, 512), weight(Data(device), kind, 24, 512)
    assert_same_bits(ew.linear(x, w, **FP8), ew.linear(x, w))


@pytest.mark.parametrize("kind", DECODERS, ids=str)
def test_the_smallest_batches_keep_their_activations(device, kind):
    layer = layer_of(Data(device), (kind, kind), T=3, H=256)[0]
    assert_same_bits(ew.experts(**layer, **FP8), ew.experts(**layer))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", DECODERS, ids=str)
def test_few_rows_keep_their_activations_beyond_the_small_m_gemm(kind):
    layer = layer_of(Data("cuda"), (kind, kind), T=48, H=1024, I=384, E=128, k=8)[0]
    assert_same_bits(ew.experts(**layer, **FP8), ew.experts(**layer))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_layers(device, kind, dtype):
    for counts in (COUNTS, [0, 1, 17, 70]):
        check_layer(*layer_of(Data(device, dtype), (kind, kind), counts=counts, H=264, I=328, biases=True), **FP8)


@pytest.mark.parametrize("kind", DECODERS, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        {"T": 0},
        memcheck({"H": 8, "I": 8}),
        memcheck({}),
        {"counts": [0, 0, 0, 70]},
        {"H": 2880, "I": 24},
        {"H": 24, "I": 2880},
    ],
    ids=str,
)
def test_layer_shapes(device, kind, sizes):
    check_layer(*layer_of(Data(device), (kind, kind), **sizes), **FP8)


@pytest.mark.parametrize(
    ("kind", "activation", "interleaved"),
    [(MXFP4, "swiglu_oai", True), (MXFP4, "situ", False), (NVFP4, "relu2", False)],
    ids=str,
)
def test_activations_and_interleaving(device, kind, activation, interleaved):
    options = {"activation": activation, "interleaved": interleaved, "biases": True}
    for counts in ([3, 0, 170, 100], [3, 0, 40]):
        check_layer(*layer_of(Data(device), (kind, kind), counts=counts, I=328, **options), **FP8)


@pytest.mark.parametrize("counts", [[2, 0, 1], memcheck([5, 0, 40]), [5, 0, 700]], ids=str)
@pytest.mark.parametrize(
    "kinds",
    [
        (INT4, FP6),
        (MXFP4, ACT_ORDER),
        (ACT_ORDER, NVFP4),
        (NVFP4, MXFP4),
        (MXFP4, "fp8"),
        ("channel", MXFP4),
        ("fp8", "channel"),
        ("fp8", INT8),
        ("plain", "fp8"),
        (MXFP4, "plain"),
    ],
    ids=lambda kinds: "+".join(map(str, kinds)),
)
def test_the_two_weights_may_differ_in_format(device, kinds, counts):
    layer, decoded = layer_of(Data(device), kinds, counts=counts, H=272, I=144)
    if sum(counts) > 8:
        check_layer(layer, decoded, **FP8)
    layer, decoded = layer_of(Data("cpu"), kinds, counts=counts, H=272, I=144)
    moved = {name: value.to(device) for name, value in layer.items()}
    check_layer(moved, decoded | {"x": moved["x"], "casts": [kind in ("fp8", "channel") for kind in kinds]})


def test_small_gpus(small_gpu):
    check_layer(*layer_of(Data(small_gpu), (MXFP4, SYMMETRIC), counts=COUNTS, H=520), **FP8)


def test_stale_memory_and_a_nan_token_change_nothing_else(device, memory):
    results = []
    for memory.byte in (0x00, 0x7F, 0xFF):
        layer, decoded = layer_of(Data(device), (MXFP4, MXFP4), T=200, E=3)
        layer["ids"][:3] = torch.tensor([[-1, 0], [3, 1], [2, 2]], device=device)
        results.append(check_layer(layer, decoded, **FP8))
        assert_same_bits(results[-1], results[0])
    layer["x"][5] = math.nan
    got, others = ew.experts(**layer, **FP8), torch.arange(200, device=device) != 5
    assert got[5].isnan().all()
    assert_same_bits(got[others], results[0][others])


def test_the_gradient_of_x_does_not_depend_on_the_cast(device):
    data = Data(device)
    (w, values), grad = weight(data, MXFP4, 72, 264), data.normal(40, 72)
    arguments = {"x": data.normal(40, 264), "w": w}
    y, got = differentiate(ew.linear, arguments | FP8, grad)
    assert_same_bits(y, ew.linear(**arguments, **FP8))
    assert_gradients_match(got, reference.gradients(reference.linear, arguments | {"w": values}, grad), TOLERANCE[BF16])


@pytest.mark.usefixtures("fresh_compiler")
def test_it_is_compiled(device):
    layer = layer_of(Data(device), (MXFP4, MXFP4))[0]
    compiled = torch.compile(ew.experts, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(**layer, **FP8), ew.experts(**layer, **FP8))


def test_a_bad_input_format_is_explained(device):
    data = Data(device)
    layer, plain = layer_of(data, (FP6, INT8))[0], data.layer()
    for other in ("int8", True, ["fp8"]):
        with pytest.raises(ValueError, match=r"`input_format` is .*, but must be 'fp8' or None"):
            ew.experts(**layer, input_format=other)
    for arguments in (layer, plain):
        with pytest.raises(ValueError, match="`input_format` is 'fp8', but `gate_up` or `down` must then be int4"):
            ew.experts(**arguments, **FP8)
    with pytest.raises(ValueError, match="but `w` must then be"):
        ew.linear(plain["x"], plain["gate_up"][0], **FP8)
    narrow = data.layer(H=144)
    with pytest.raises(ValueError, match="with an FP8 `gate_up` its last dimension must be a multiple of 16"):
        ew.experts(**narrow | {"gate_up": ew.quantize(narrow["gate_up"], "fp8")})
