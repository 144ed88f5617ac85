"""FP8 weights with a scale for each channel, for the tensor, or for blocks of any size."""

import pytest
import torch
import torch.nn.functional as F

import expertway as ew
from support import quantized, reference
from support.low_bit import assert_equal
from support.problems import BF16, F16, F32, HALVES, Data, draw, memcheck
from support.quantized import E4M3, assert_gemm, decode, random_blocks
from support.reference import assert_same_bits

fp8 = ew.QuantizedWeight.fp8
# With whether the weight stays plain.
BLOCKS = {
    (1, 288): True,
    (5, 288): True,
    (72, 288): True,
    (16, 256): True,
    (72, 128): True,
    (32, 32): False,
    (1, 128): False,
    (24, 128): False,
    (64, 96): False,
}


def by_channel(data, *shape):
    return fp8(*random_blocks(data.generator, shape, (1, shape[-1])), block_rows=1).to(data.device)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("block", ["channel", "tensor", *BLOCKS], ids=str)
def test_quantize_scales_each_block_as_transformer_engine_does(device, block, dtype):
    weight = draw("cpu", 2, 72, 288, dtype=dtype)
    weight[1, :64] = 0
    w = ew.quantize(weight.to(device), "fp8", block=block)
    assert (w.format, w.shape, w.dtype, w.device.type) == ("fp8", weight.shape, dtype, device)
    assert hasattr(w, "scales") == BLOCKS.get(block, True)

    rows, columns = {"channel": (1, 288), "tensor": (72, 288)}.get(block, block)
    padded = F.pad(weight.float(), (0, -288 % columns, 0, -72 % rows))
    amax = padded.unflatten(-1, (-1, columns)).unflatten(-3, (-1, rows)).abs().amax(dim=(-3, -1))
    multipliers = torch.where(amax > 0, torch.full_like(amax, 448) / amax, 1)
    codes = (weight * decode(torch.ones_like(weight), multipliers, (rows, columns)).float()).to(E4M3)
    assert_equal(w.dequantize(F32), decode(codes, 1 / multipliers, (rows, columns)))


@pytest.mark.parametrize("scale_dtype", [F32, BF16, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_any_blocks_are_wrapped_saved_and_multiplied(device, block, scale_dtype):
    data = Data(device)
    codes, scales = random_blocks(data.generator, (3, 72, 288), block)
    # A power of two leaves nothing to round.
    codes, scales = codes.to(device), scales.log2().round().exp2().to(scale_dtype).to(device)
    w, values = fp8(codes, scales, block_rows=block[0], block_columns=block[1]), decode(codes, scales, block)
    assert (w.data is codes) == BLOCKS[block]
    assert_equal(ew.QuantizedWeight.from_state_dict(w.state_dict()).dequantize(F32), values)
    x, counts = data.normal(45, 288), torch.tensor([4, 0, 41], device=device)
    check = assert_gemm if BLOCKS[block] else reference.assert_gemm
    check(ew.grouped_linear(x, w, counts), reference.grouped_linear, x, values, counts)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "sizes", [memcheck((1, 3, 16)), (7, 2880, 144), (33, 85, 2880), memcheck((193, 264, 80)), (700, 520, 400)], ids=str
)
def test_linear_by_channel(device, dtype, sizes):
    data, (rows, outputs, inputs) = Data(device, dtype), sizes
    x, w, bias = data.normal(rows, inputs), by_channel(data, outputs, inputs), data.normal(outputs)
    assert_gemm(ew.linear(x, w, bias=bias), reference.linear, x, w, bias=bias)
    (got,), grad = torch.autograd.grad(ew.linear(x.requires_grad_(), w), x, grad := data.normal(rows, outputs)), grad
    reference.assert_gemm(got, reference.linear, grad, w.dequantize(dtype).T.cpu().double())


@pytest.mark.parametrize("counts", [[2, 0, 5], memcheck([9, 0, 70]), [0, 1, 33, 129, 700]], ids=str)
@pytest.mark.parametrize("options", [{}, {"interleaved": True}, {"activation": "relu2"}], ids=str)
def test_layers_by_channel(device, counts, options):
    data = Data(device)
    layer = data.layer(counts=counts, H=272, I=208, biases=True, **options)
    layer |= {name: by_channel(data, *layer[name].shape) for name in ("gate_up", "down")}
    quantized.assert_matches(ew.experts(**layer), quantized.experts(**layer))


@pytest.mark.usefixtures("fresh_compiler")
def test_a_weight_by_channel_is_wrapped_in_compiled_code(device):
    def run(x, codes, scales):
        return ew.linear(x, fp8(codes, scales, block_rows=1))

    x, w = Data(device).normal(20, 144), by_channel(Data(device), 24, 144)
    assert_same_bits(torch.compile(run, fullgraph=True, backend="aot_eager")(x, w.data, w.scales), ew.linear(x, w))


ONES, CODES = torch.ones(64, 64), torch.ones(64, 64).to(E4M3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: ew.quantize(ONES, "fp8", block="row"),
            ValueError,
            "`block` is 'row', but must be 'channel', 'tensor' or",
        ),
        (lambda: ew.quantize(ONES, "fp8", block=128), ValueError, "`block` is 128"),
        (lambda: ew.quantize(ONES, "fp8", block=(16, 16)), ValueError, "second side of `block` is 16.*multiple of 32"),
        (lambda: ew.quantize(ONES, "fp8", block=(0, 32)), ValueError, "first side of `block` is 0"),
        (lambda: ew.quantize(ONES, "fp8", block=(1.0, 32)), TypeError, "first side of `block` is 1.0"),
        (lambda: ew.quantize(ONES / 0, "fp8", block="channel"), ValueError, r"`weight` is inf at \[0, 0\]"),
        (lambda: fp8(CODES, ONES[:2, :2], block_columns=48), ValueError, "`block_columns` is 48"),
        (
            lambda: fp8(CODES, ONES[:2, :3], block_rows=32, block_columns=32),
            ValueError,
            r"must be \[2, 2\] for blocks of 32 by 32",
        ),
        (lambda: fp8(CODES, ONES[:2, :2] / 0, block_rows=32, block_columns=32), ValueError, "`scales` is inf"),
    ],
)
def test_a_bad_block_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()
