"""Weights that torchao writes, and its tensor-core-tiled int4 layout in both directions."""

import pytest
import torch
import torch.nn.functional as F
from torchao import quantization
from torchao.prototype.mx_formats import mx_tensor
from torchao.quantization import Int4TilePackedTo4dTensor, Int4WeightOnlyConfig, quant_primitives, quantize_, utils

import expertway as ew
import expertway.torchao as tiled
from support import reference
from support.low_bit import (
    ACT_ORDER,
    FIELDS,
    FP6,
    INT4,
    Kind,
    assert_equal,
    assert_same_state,
    random_parts,
    random_weight,
    to_stream,
)
from support.problems import BF16, F16, F32, Data
from support.reference import assert_gemm, assert_matches, assert_same_bits

GROUP_SIZES = [32, 64, 128, 256]
Domain = quant_primitives.ZeroPointDomain


def uneven(data, *shape):
    """Weights whose rows differ in size."""
    return data.normal(*shape, std=0.02) * data.normal(*shape[:-1], 1).exp()


def random_codes(*shape):
    """Codes, and the same in pairs as PyTorch takes them."""
    codes = torch.randint(16, shape, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return codes, (codes[..., ::2] << 4 | codes[..., 1::2]).byte()


def groupwise(weight, group_size, domain):
    """torchao's codes, scales and zeros, its values of them in float32, and our weight of them."""
    options = {"groupsize": group_size, "zero_point_domain": domain}
    scales, zeros = utils.get_groupwise_affine_qparams(
        weight, dtype=weight.dtype, preserve_zero=domain == Domain.INT, **options
    )
    codes = utils.groupwise_affine_quantize_tensor_from_qparams(weight, scales, zeros, **options)
    wide = zeros if domain == Domain.INT else zeros.float()
    values = utils.groupwise_affine_dequantize_tensor_from_qparams(codes, scales.float(), wide, **options)
    own = zeros.byte() if domain == Domain.INT else zeros
    return (
        (codes, scales, zeros),
        values,
        ew.QuantizedWeight.int4(to_stream(codes, 4), scales, own, group_size=group_size),
    )


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("domain", [Domain.FLOAT, Domain.INT], ids=str)
@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_groupwise_weights_load_to_torchaos_values(group_size, domain, dtype):
    parts, values, w = groupwise(uneven(Data("cpu", dtype), 24, 512), group_size, domain)
    assert_equal(w.dequantize(F32), values)
    narrow = utils.groupwise_affine_dequantize_tensor_from_qparams(*parts, 4, group_size, domain)
    if domain == Domain.INT:
        assert_equal(w.dequantize(dtype), narrow)
    else:
        # In 16 bits, torchao's helper rounds the product before it adds the zero. Its GPU kernel does not.
        products = (parts[0] - 8).unflatten(1, (-1, group_size)) * parts[1][..., None].double()
        bound = torch.finfo(dtype).eps * (products.flatten(1).abs() + values.abs()) + 2**-24
        reference.assert_within(w.dequantize(dtype), narrow.double(), bound)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_quantize_gives_torchaos_int4(group_size):
    weight = uneven(Data("cpu"), 40, 1024)
    assert_same_state(
        ew.quantize(weight, "int4", group_size=group_size), groupwise(weight, group_size, Domain.FLOAT)[2]
    )


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("format", ["fp6_e3m2", "fp6_e2m3"])
def test_floatx_weights_load_to_torchaos_values_and_quantize_gives_them(format, dtype):
    weight, fields = uneven(Data("cpu", dtype), 24, 520), FIELDS[format]
    scales = quant_primitives._choose_qparams_affine_floatx(weight, *fields)
    codes = quant_primitives._quantize_affine_floatx(weight, scales, *fields)
    w = ew.QuantizedWeight.fp6(to_stream(codes, 6), scales[:, None], format=format, dtype=dtype)
    assert_same_bits(w.dequantize(), quant_primitives._dequantize_affine_floatx(codes, scales, *fields, dtype))
    assert_same_state(ew.quantize(weight, format), w)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize("mode", ["FLOOR", "CEIL", "EVEN", "RCEIL"])
def test_mx_weights_load_to_torchaos_values_and_quantize_gives_its_default(mode, dtype):
    weight, element = uneven(Data("cpu", dtype), 3, 24, 288), torch.float4_e2m1fn_x2
    weight[1, :, 32:64] = 0
    scales, codes = mx_tensor.to_mx(weight, element, 32, mx_tensor.ScaleCalculationMode[mode])
    w = ew.QuantizedWeight.mxfp4(codes, scales, dtype=dtype)
    assert_same_bits(w.dequantize(), mx_tensor.to_dtype(codes, scales, element, 32, dtype))
    if mode == "FLOOR":
        assert_same_state(ew.quantize(weight, "mxfp4"), w)


@pytest.mark.parametrize("t", [2, 4, 8])
def test_each_nibble_is_where_the_layout_says(t):
    codes, pairs = random_codes(2, 13, 384)
    packed, padded = tiled.pack(pairs, t), F.pad(codes, (0, 0, 0, 3))
    assert (packed.shape, packed.dtype) == ((2, 2, 24 // t, 32, t // 2), torch.int32)
    a, b, lane, j, p = torch.meshgrid(*map(torch.arange, (*packed.shape[1:], 8)), indexing="ij")
    want = padded[:, 8 * a + lane // 4, 16 * t * b + 32 * j + 2 * (lane % 4) + 8 * (p % 4) + p // 4]
    assert torch.equal(packed[..., None] >> 4 * p & 15, want.long())
    assert torch.equal(tiled.unpack(packed), padded)


@pytest.mark.cuda
@pytest.mark.parametrize("t", [2, 4, 8])
@pytest.mark.parametrize("shape", [(8, 128), (136, 1152)], ids=str)
def test_packing_equals_pytorchs(shape, t):
    codes, pairs = (tensor.cuda() for tensor in random_codes(*shape))
    want = torch._convert_weight_to_int4pack(pairs, t)
    assert torch.equal(tiled.pack(pairs, t), want)
    assert torch.equal(tiled.unpack(want), codes)


@pytest.mark.parametrize("group_size", GROUP_SIZES)
def test_tiled_weights_load_and_export_unchanged(device, group_size):
    parts = random_parts(Data(device).generator, Kind("int4", group_size, "float"), 2, 24, 512)
    pairs = (parts.codes[..., ::2] << 4 | parts.codes[..., 1::2]).byte().to(device)
    given = tiled.pack(pairs, 4), utils.pack_tinygemm_scales_and_zeros(parts.scales, parts.zeros).to(device)
    w = tiled.load(*given, group_size)
    assert w.device.type == device
    assert_equal(tiled.dequantize(*given, group_size), parts.values())
    *back, size = tiled.export(w, inner_k_tiles=4)
    assert size == group_size and all(torch.equal(*pair) for pair in zip(back, given, strict=True))


EXPORTED = [INT4, Kind("int4", 256, "float"), Kind("int4", 96), Kind("int4", -1, "float")]


@pytest.mark.parametrize("shape", [(13, 328), (3, 16, 1024), (5, 8)], ids=str)
@pytest.mark.parametrize("kind", EXPORTED, ids=str)
def test_a_weight_goes_to_torchaos_tensor_and_back(kind, shape):
    w, values = random_weight(Data("cpu"), kind, *shape)
    tensor = w.to_torchao()
    assert isinstance(tensor, Int4TilePackedTo4dTensor) and tensor.shape == shape
    assert_equal(ew.QuantizedWeight.from_torchao(tensor).dequantize(F32), values)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", EXPORTED, ids=str)
def test_torchao_multiplies_by_our_weight(kind):
    data = Data("cuda")
    (w, values), x = random_weight(data, kind, 76, 328), data.normal(5, 328)
    assert_matches(F.linear(x, w.to_torchao()), reference.linear(x, values))


@pytest.mark.cuda
@pytest.mark.parametrize(("outputs", "inputs", "group_size"), [(64, 1024, 128), (76, 1088, 32)])
def test_a_model_that_torchao_quantised_loads_unchanged(outputs, inputs, group_size):
    data, model = Data("cuda"), torch.nn.Linear(inputs, outputs, bias=False, device="cuda", dtype=BF16)
    weight = uneven(data, outputs, inputs)
    model.weight.data.copy_(weight)
    quantize_(model, Int4WeightOnlyConfig(group_size, int4_packing_format="tile_packed_to_4d"))
    w = ew.QuantizedWeight.from_torchao(model.weight)
    assert (w.shape, w.device) == (weight.shape, weight.device)
    # Rows that each pick one input show what torchao's kernel decodes.
    values = model(torch.eye(inputs, dtype=BF16, device="cuda")).T
    assert_equal(w.dequantize(), values.cpu())
    x = data.normal(9, inputs)
    assert_gemm(ew.linear(x, w), reference.linear, x, values)


@pytest.mark.cuda
def test_torchaos_stack_of_experts_loads_unchanged():
    weight = uneven(Data("cuda"), 3, 16, 1024)
    tensor = Int4TilePackedTo4dTensor.from_hp(weight, [1, 1, 64])
    w = ew.QuantizedWeight.from_torchao(tensor)
    back = w.to_torchao()
    assert torch.equal(back.qdata, tensor.qdata) and torch.equal(back.scale_and_zero, tensor.scale_and_zero)
    # Half of a step, and as much again for the quantiser's own roundings.
    steps = w.state_dict()["scales"].repeat_interleave(64, -1).double()
    reference.assert_within(w.dequantize(F32), weight.cpu().double(), steps)


PAIRS, PACKED = torch.zeros(8, 64, dtype=torch.uint8), torch.zeros(1, 1, 32, 4, dtype=torch.int32)
GRID = torch.ones(2, 8, 2, dtype=BF16)


def from_torchao(block_size=(1, 64), shape=(8, 128), **options):
    return ew.QuantizedWeight.from_torchao(Int4TilePackedTo4dTensor(PACKED, GRID, list(block_size), shape, **options))


def export(kind):
    return tiled.export(random_weight(Data("cpu"), kind, 8, 128)[0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tiled.pack(PAIRS.int(), 8), TypeError, "`codes` is torch.int32, but must be torch.uint8"),
        (lambda: tiled.pack(PAIRS, 3), ValueError, "`inner_k_tiles` is 3, but must be 2, 4 or 8"),
        (lambda: tiled.pack(PAIRS[:, :48], 4), ValueError, "`codes` has 96 inputs.*a multiple of 64"),
        (lambda: tiled.pack(PAIRS.to("meta"), 8), ValueError, "`codes` is a meta or fake tensor"),
        (lambda: tiled.unpack(PAIRS), TypeError, "`packed` is torch.uint8"),
        (lambda: tiled.unpack(PACKED[0]), ValueError, r"`packed` has shape \[1, 32, 4\]"),
        (lambda: tiled.load(PACKED, GRID.half(), 64), TypeError, "`scales_and_zeros` is torch.float16"),
        (lambda: tiled.load(PACKED, GRID, 32), ValueError, r"`scales_and_zeros` has shape.*must be \[4, 8, 2\]"),
        (lambda: tiled.load(PACKED, GRID, 256), ValueError, "`group_size` is 256.*divide K, 128"),
        (lambda: ew.QuantizedWeight.from_torchao(GRID), TypeError, "`weight` is of type Tensor"),
        (lambda: from_torchao(act_pre_scale=torch.ones(128)), ValueError, "`act_pre_scale`"),
        (lambda: from_torchao(block_size=(2, 64)), ValueError, r"`block_size` \[2, 64\]"),
        (lambda: from_torchao(shape=(9, 128)), ValueError, r"`weight` has shape \[9, 128\]"),
        (lambda: from_torchao(shape=(8, 100)), ValueError, "multiple of 8 inputs"),
        (lambda: tiled.export(GRID), TypeError, "`w` is of type Tensor"),
        (lambda: export(FP6), ValueError, "cannot hold.*fp6_e3m2"),
        (lambda: export(Kind("int4", 64, "integer")), ValueError, "cannot hold.*'integer'"),
        (lambda: export(Kind("int4", 64, "float", F16)), ValueError, "bfloat16 scales"),
        (lambda: export(ACT_ORDER._replace(zeros="float", scale_dtype=BF16)), ValueError, "no `groups`"),
    ],
)
def test_what_does_not_fit_the_layout_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def float8(shape, granularity, **options):
    kind, *sizes = granularity
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return quantization.Float8Tensor.from_hp(weight, granularity=getattr(quantization, kind)(*sizes), **options)


@pytest.mark.parametrize(
    ("shape", "granularity"),
    [
        ((40, 272), ["PerTensor"]),
        ((3, 40, 272), ["PerTensor"]),
        ((256, 384), ["PerBlock", [128, 128]]),
        ((96, 512), ["PerBlock", [32, 256]]),
        ((3, 128, 256), ["PerBlock", [1, 64, 128]]),
        ((3, 40, 272), ["PerRow"]),
        ((40, 72), ["PerRow"]),
        ((3, 48, 192), ["PerBlock", [1, 24, 64]]),
    ],
    ids=str,
)
def test_a_float8_tensor_keeps_its_values(shape, granularity):
    tensor = float8(shape, granularity)
    w, want = ew.QuantizedWeight.from_torchao(tensor), tensor.dequantize(torch.float32)
    tensor.qdata.zero_()
    tensor.scale.zero_()
    assert (w.format, w.dtype) == ("fp8", torch.bfloat16)
    torch.testing.assert_close(w.dequantize(torch.float32), want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("granularity", "options", "message"),
    [
        (["PerRow", 0], {}, r"`block_size` \[64, 1\], but a block must span a whole row or a multiple of 32"),
        (["PerBlock", [64, 16]], {}, r"`block_size` \[64, 16\]"),
        (["PerTensor"], {"float8_dtype": torch.float8_e5m2}, "`weight.qdata` is torch.float8_e5m2"),
    ],
)
def test_a_float8_tensor_that_does_not_fit_is_refused_by_name(granularity, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ew.QuantizedWeight.from_torchao(float8((64, 256), granularity, **options))


@pytest.mark.parametrize("mapping", ["SYMMETRIC", "ASYMMETRIC"])
@pytest.mark.parametrize(
    ("shape", "granularity"),
    [((40, 72), ["PerRow"]), ((3, 40, 72), ["PerTensor"]), ((3, 40, 192), ["PerGroup", 64])],
    ids=str,
)
def test_an_int8_tensor_keeps_its_values(shape, granularity, mapping):
    weight = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 1).bfloat16()
    granularity = getattr(quantization, granularity[0])(*granularity[1:])
    tensor = quantization.Int8Tensor.from_hp(weight, granularity, getattr(quantization.MappingType, mapping))
    w = ew.QuantizedWeight.from_torchao(tensor)
    assert (w.format, w.dtype) == ("int8", BF16)
    torch.testing.assert_close(w.dequantize(F32), tensor.dequantize(F32), rtol=0, atol=0)
    tensor.act_pre_scale = torch.ones(shape[-1])
    with pytest.raises(ValueError, match="`act_pre_scale`"):
        ew.QuantizedWeight.from_torchao(tensor)
