"""`ew.cast` and its inverse, bit for bit. Outputs and scratch start as NaN, as in every test."""

import pytest
import torch

import expertway as ew
from support import cast_reference
from support.cast_reference import assert_cast, assert_same_bits
from support.problems import draw

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
LINE, SQUARE = (1, 128), (128, 128)


def cases(*options):
    return [pytest.param(case, id="-".join(str(value) for value in case.values())) for case in options]


LAYOUTS = [{"format": "e4m3", "block": block} for block in (None, LINE, SQUARE)]
LAYOUTS += [{"format": "mxfp8"}, {"format": "nvfp4"}]
RULES = [
    {"format": format, "block": block, "formula": formula, "power_of_two": power_of_two}
    for format, formula in (("e4m3", "transformer_engine"), ("e5m2", "transformer_engine"), ("e4m3", "deep_ep"))
    for block in (None, LINE, SQUARE)
    for power_of_two in (False, True)
]
RULES += [{"format": "mxfp8"}, {"format": "mxfp8_e5m2"}, {"format": "nvfp4"}]


def every(dtype):
    return torch.arange(2**16).to(torch.int16).view(dtype)


def check(x, transposed=True, **options):
    got = ew.cast(x, transposed=transposed, **options)
    assert (got.transposed is not None) == transposed
    assert_cast(got, x, **options)
    return got


def test_the_reference_rounds_as_pytorch_does():
    x = every(BF16).float()
    x = x[~x.isnan()]
    for dtype, values in ((torch.float8_e4m3fn, cast_reference.E4M3), (torch.float8_e5m2, cast_reference.E5M2)):
        assert_same_bits(x.clamp(-values[-1], values[-1]).to(dtype), cast_reference.encode(x.numpy(), values))
    assert cast_reference.E2M1.tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]


@pytest.mark.parametrize("options", cases(*RULES))
def test_every_bf16_value_as_an_element(device, options):
    # Along rows a value meets its neighbours. Down columns it meets every other binade, infinities and NaN.
    x = every(BF16).view(512, 128).to(device)
    check(x, **options)
    if options.get("block") is None:
        check(torch.where(x.abs() < 500, x, 0), transposed=False, **options)


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_16_bit_value_unscaled(device, format, dtype):
    x = every(dtype).view(256, 256).to(device)
    got = ew.cast(x, format, history=ew.AmaxHistory(), transposed=True)
    assert_cast(got, x, format, multiplier=cast_reference.F(1))


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("options", cases(*(rule for rule in RULES if rule.get("block", LINE) == LINE)))
def test_every_16_bit_value_as_the_amax_of_a_line(device, options, dtype, monkeypatch):
    # Two columns are all that a block has, so the reference need not pad them to its width.
    block_amax = cast_reference.block_amax
    monkeypatch.setattr(cast_reference, "block_amax", lambda x, block: block_amax(x, (1, 2)))
    monkeypatch.setattr(cast_reference, "spread", lambda per_block, block, shape: per_block)
    x = torch.stack([every(dtype) * -0.7, every(dtype)], dim=1).to(device)
    got = check(x, transposed=False, **options)
    turned = ew.cast(x.mT.contiguous(), transposed=True, **options).transposed
    assert_same_bits(turned.data, got.data)
    assert_same_bits(turned.scales, got.scales)
    if options["format"] == "nvfp4":
        check(torch.where(x.abs() < 500, x, 0), transposed=False, **options)


@pytest.mark.parametrize("options", cases(*(rule for rule in RULES if rule.get("block") == SQUARE)))
def test_every_bf16_value_as_the_amax_of_a_square(device, options):
    # A matrix of one row has the same one block under both shapes, and the test above vouches for lines.
    x = torch.stack([every(BF16) * -0.7, every(BF16)], dim=1).to(device)
    got, want = ew.cast(x[:, None], **options), ew.cast(x, **options | {"block": LINE})
    assert_same_bits(got.data[:, 0], want.data)
    assert_same_bits(got.scales[:, 0], want.scales)


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("options", cases(*(rule for rule in RULES if rule.get("block") is None)))
def test_extremes_as_the_amax_of_a_tensor(device, options, dtype):
    most = torch.finfo(dtype).max
    for amax in (0.0, 1e-45, 1e-40, 1.3e-36, 1.4e-36, 1e-4, 448.0, 450.0, most, torch.inf, torch.nan):
        check(torch.tensor([[amax * 0.7, -amax]], dtype=dtype, device=device), transposed=False, **options)


@pytest.mark.parametrize("options", cases(*RULES))
def test_zeros_stay_zeros(device, options):
    x = torch.zeros(130, 258, dtype=BF16, device=device)
    x[129, 131] = 3.0
    got = check(x, **options)
    for restored in (got.dequantize(F32), got.transposed.dequantize(F32).mT):
        assert restored.nonzero().tolist() == [[129, 131]]


@pytest.mark.parametrize("shape", [(0, 6), (6, 0), (0, 4, 4), (1, 1), (7, 129), (33, 2), (136, 272), (3, 130, 22)])
@pytest.mark.parametrize("options", cases(*LAYOUTS))
def test_shapes(device, options, shape):
    if options["format"] == "nvfp4":
        shape = (*shape[:-2], *(size + size % 2 for size in shape[-2:]))
    check(draw(device, *shape), **options)


@pytest.mark.memcheck
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize("options", cases(*LAYOUTS))
def test_input_types(device, options, dtype):
    check(draw(device, 2, 130, 136, dtype=dtype), **options)
    check(draw(device, 10, 134, dtype=dtype), **options)


@pytest.mark.parametrize("options", cases(*LAYOUTS))
def test_strided_inputs(device, options):
    x = draw(device, 2, 40, 288)
    for view in (x[:, :, 8:148], x[1, ::2, 1:131], x.mT, x[0, :, ::2], x[0, :1].expand(4, -1), x.transpose(0, 1)):
        check(view, **options)


@pytest.mark.parametrize("options", cases(*LAYOUTS))
def test_one_side_alone_and_clean_memory_give_the_same_bits(device, options, memory):
    x = draw(device, 258, 300)
    want = ew.cast(x, transposed=True, **options)
    memory.byte = 0x7B  # a huge number, which unlike NaN would count towards an amax
    for got, side in ((ew.cast(x, **options), want), (ew.cast(x.mT, **options), want.transposed)):
        assert_same_bits(got.data, side.data)
        assert_same_bits(got.scales, side.scales)


@pytest.mark.parametrize("options", cases({"format": "e4m3"}, {"format": "nvfp4"}))
def test_blocks_that_take_many_tiles(small_gpu, options):
    check(draw(small_gpu, 700, 648), **options)


@pytest.mark.parametrize("block", [None, LINE, SQUARE])
def test_epsilon(device, block):
    x = draw(device, 130, 130) * 1e-3
    got = check(x, block=block, epsilon=7.0)
    assert (got.scales == 1 / 64).all()
    check(x, block=block, epsilon=0.01, power_of_two=True)


def test_scales_lie_as_transformer_engine_has_them(device):
    x = draw(device, 130, 300)
    lines = ew.cast(x, block=LINE, transposed=True)
    assert (lines.scales.stride(), lines.transposed.scales.stride()) == ((1, 132), (1, 300))
    assert ew.cast(x, block=SQUARE).scales.is_contiguous()
    for format, padded_shape in (("mxfp8", (256, 12)), ("nvfp4", (256, 20))):
        scales = ew.cast(x, format).scales.view(torch.uint8)
        want = torch.zeros(padded_shape, dtype=torch.uint8, device=device)
        want[:130, : scales.shape[1]] = scales
        assert torch.equal(scales.as_strided(padded_shape, scales.stride()), want)


@pytest.mark.parametrize("format", ["e4m3", "e5m2", "mxfp8"])
def test_every_code_is_restored(device, format):
    like = ew.cast(torch.ones(256, 256, device=device), format)
    codes = torch.arange(256, dtype=torch.uint8, device=device)
    want = codes.view(like.data.dtype).float().expand(256, 256)
    if format == "mxfp8":
        scales, want = codes[:, None].expand(256, 8), want * (codes.double()[:, None] - 127).exp2().float()
        want[255] = torch.nan
    else:
        scales = torch.ones(1, 1, device=device)
    got = ew.Cast(codes.expand(256, 256).view(like.data.dtype), scales, format).dequantize(F32)
    assert_same_bits(got, want)


def test_results_are_detached(device):
    got = ew.cast(draw(device, 4, 8).requires_grad_(), block=LINE)
    assert not any(t.requires_grad for t in (got.data, got.scales, got.dequantize()))


@pytest.mark.parametrize("options", cases(*LAYOUTS))
def test_meta_tensors_get_the_real_layout(options):
    real, meta = (ew.cast(draw(device, 2, 6, 34), transposed=True, **options) for device in ("cpu", "meta"))
    for a, b in ((real, meta), (real.transposed, meta.transposed)):
        for s, t in ((a.data, b.data), (a.scales, b.scales), (a.dequantize(), b.dequantize())):
            assert (s.shape, s.stride(), s.dtype) == (t.shape, t.stride(), t.dtype)


def test_compiled(device):
    def step(x, history):
        casts = [ew.cast(x, block=LINE, transposed=True).transposed, ew.cast(x, "nvfp4"), ew.cast(x, history=history)]
        history.update()
        return [t for c in casts for t in (c.data, c.scales, c.dequantize())]

    compiled, histories = torch.compile(step, fullgraph=True, backend="aot_eager"), (ew.AmaxHistory(), ew.AmaxHistory())
    for factor in (1, 3):
        x = draw(device, 6, 130) * factor
        for got, want in zip(compiled(x, histories[0]), step(x, histories[1]), strict=True):
            assert_same_bits(got, want)
    assert_same_bits(histories[0].amaxes, histories[1].amaxes)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "`x` is of type list"),
        ({"x": torch.ones(4)}, ValueError, r"`x` has shape \[4\]"),
        ({"x": torch.ones(2, 2, dtype=torch.float64)}, TypeError, "`x` is torch.float64"),
        ({"x": torch.ones(2, 2).to_sparse()}, TypeError, "`x` is sparse"),
        ({"x": torch.ones(1, 1).expand(2**31, 1)}, ValueError, "no dimension may be above"),
        ({"x": torch.ones(2, 3), "format": "nvfp4"}, ValueError, "last dimension must be even"),
        ({"format": "nvfp4", "transposed": True}, ValueError, "last two dimensions must be even"),
        ({"format": "int4"}, ValueError, "`format` is 'int4'"),
        ({"block": (1, 64)}, ValueError, r"`block` is \(1, 64\)"),
        ({"block": 128}, ValueError, "`block` is 128"),
        ({"format": "mxfp8", "block": LINE}, ValueError, "blocks of its own"),
        ({"format": "mxfp8", "power_of_two": True}, ValueError, "`power_of_two` is set"),
        ({"format": "nvfp4", "epsilon": 0.1}, ValueError, "`epsilon` is set"),
        ({"epsilon": -1.0}, ValueError, "`epsilon` is -1"),
        ({"epsilon": torch.nan}, ValueError, "`epsilon` is NaN"),
        ({"epsilon": "small"}, TypeError, "`epsilon` is 'small'"),
        ({"formula": "ocp"}, ValueError, '`formula` is "ocp"'),
        ({"formula": "deep_ep", "format": "e5m2"}, ValueError, "only to E4M3"),
        ({"formula": "deep_ep", "epsilon": 0.5}, ValueError, "fixes it at 1e-4"),
        ({"history": 3}, TypeError, "`history` is of type int"),
        ({"history": ew.AmaxHistory(), "block": LINE}, ValueError, "`history` is given"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ew.cast(**{"x": torch.ones(3, 4)} | change)


def test_bad_arguments_of_the_inverse(device):
    good = ew.cast(draw(device, 4, 256), block=LINE)
    with pytest.raises(TypeError, match=r"`dtype` is torch\.int32"):
        good.dequantize(torch.int32)
    with pytest.raises(ValueError, match=r"`scales` has shape \[4, 1\], but must be \[4, 2\]"):
        ew.Cast(good.data, good.scales[:, :1], block=LINE).dequantize()
    with pytest.raises(TypeError, match="`data` is float8_e4m3fn, but must be float8_e5m2"):
        ew.Cast(good.data, good.scales, "e5m2", LINE).dequantize()
    packed = ew.cast(draw(device, 4, 32), "nvfp4")
    with pytest.raises(ValueError, match="`tensor_scale` is missing"):
        ew.Cast(packed.data, packed.scales, "nvfp4").dequantize()


@pytest.mark.cuda
@pytest.mark.huge
@pytest.mark.xdist_group("huge")
def test_over_2_to_the_31_elements():
    x = torch.zeros(128 * 2342, 7168, dtype=BF16, device="cuda")
    x[-128:] = corner = draw("cuda", 128, 7168)
    for block in (None, LINE):
        got, want = ew.cast(x, block=block, transposed=True), check(corner, block=block)
        assert_same_bits(got.data[-128:], want.data)
        assert_same_bits(got.scales[-128:], want.scales)
        assert_same_bits(got.transposed.data[:, -128:], want.transposed.data)
        assert_same_bits(got.transposed.scales[:, -1:], want.transposed.scales)
        assert_same_bits(got.dequantize()[-128:], want.dequantize())
        assert got.data[:-128].view(torch.uint8).max() == 0
