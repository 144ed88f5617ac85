"""`ew.QuantizedWeight`, and the operations on FP8 weights against float64 on the decoded weights."""

import io
import math
import os
import pickle

import pytest
import torch
import torch.nn.functional as F

import expertway as ew
from support import quantized, reference
from support.problems import BF16, F16, F32, HALVES, Data, assert_margins_untouched, embedded, memcheck
from support.quantized import E4M3, assert_gemm, decoded, random_weight
from support.reference import assert_same_bits

fp8 = ew.QuantizedWeight.fp8
COUNTS = [0, 1, 7, 33, 129, 300, 700]


def fp8_layer(data, T=37, H=144, I=80, E=6, k=2, *, counts=None, biases=False, blocks=None, **options):
    """Keyword arguments for `ew.experts`. `blocks` holds options of `random_weight`."""
    E = E if counts is None else len(counts)
    layer = data.tokens(data.ids(T, E, k) if counts is None else data.ids_with_counts(counts, k), H) | options
    projected = I if options.get("activation") in reference.UNGATED else 2 * I
    layer["gate_up"] = random_weight(data, E, projected, H, **blocks or {})
    layer["down"] = random_weight(data, E, H, I, **blocks or {})
    if biases:
        layer |= {"gate_up_bias": data.normal(E, projected), "down_bias": data.normal(E, H)}
    return layer


def check_layer(layer):
    got = ew.experts(**layer)
    assert (got.dtype, got.device) == (layer["x"].dtype, layer["x"].device)
    quantized.assert_matches(got, quantized.experts(**layer))
    return got


def check_grouped(data, counts, outputs, inputs, tail=0, **blocks):
    x, w = data.normal(sum(counts) + tail, inputs), random_weight(data, len(counts), outputs, inputs, **blocks)
    counts, bias = torch.tensor(counts, device=data.device), data.normal(len(counts), outputs)
    assert_gemm(ew.grouped_linear(x, w, counts, bias=bias), reference.grouped_linear, x, w, counts, bias=bias)


def sliced(w):
    """An equal weight whose data and scales lie inside larger tensors of NaN."""
    data = embedded(w.data.float(), margin=16)
    data = data._base.to(E4M3).as_strided(data.shape, data.stride(), data.storage_offset())
    return fp8(data, embedded(w.scales.mT.contiguous().mT, margin=1), block_rows=w.block_rows)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("shape", [(16, 16), (144, 272), (3, 160, 144)], ids=str)
def test_quantize_follows_transformer_engine(device, dtype, shape):
    weight = Data(device, dtype).normal(*shape, std=0.02)
    weight[..., 128:, :128] = 0
    w = ew.quantize(weight.clone().requires_grad_(), "fp8")
    assert (w.format, w.shape, w.device, w.dtype, w.block_rows) == ("fp8", shape, weight.device, dtype, 128)

    padded = F.pad(weight.cpu().float(), (0, -shape[-1] % 128, 0, -shape[-2] % 128))
    amax = padded.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128)).abs().amax(dim=(-3, -1))
    multiplier = torch.where(amax > 0, torch.full_like(amax, 448) / amax, 1)
    want = (padded * multiplier.repeat_interleave(128, -1).repeat_interleave(128, -2)).to(E4M3)
    assert torch.equal(w.data.cpu().view(torch.uint8), want.view(torch.uint8)[..., : shape[-2], : shape[-1]])
    assert_same_bits(w.scales.cpu(), 1 / multiplier)
    assert_same_bits(w.dequantize().cpu(), decoded(w).float().to(dtype))


def test_quantize_takes_a_transposed_view(device):
    weight = Data(device).weights(2, 144, 80, transposed=True)
    assert_same_bits(ew.quantize(weight, "fp8").dequantize(), ew.quantize(weight.contiguous(), "fp8").dequantize())


@pytest.mark.parametrize("shared", [(), (0,), (1,), (2,), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("block_rows", [48, 128])
def test_scales_may_be_shared_along_any_dimension(device, block_rows, shared):
    data = Data(device)
    w = random_weight(data, 3, 144, 272, block_rows=block_rows)
    w = fp8(w.data, w.scales[tuple(slice(1 if dim in shared else None) for dim in range(3))], block_rows=block_rows)
    assert_same_bits(w.dequantize(F32).cpu(), decoded(w).float())
    first = fp8(w.data[0], w.scales[0], block_rows=block_rows, dtype=F16)
    assert_same_bits(first.dequantize().cpu(), decoded(first).float().half())
    for sizes in ([3, 8, 9], [3, 1, 5]):
        x, counts = data.normal(sum(sizes), 272), torch.tensor(sizes, device=device)
        assert_gemm(ew.grouped_linear(x, w, counts), reference.grouped_linear, x, w, counts)


@pytest.mark.parametrize("dtype", [BF16, torch.float8_e8m0fnu], ids=str)
def test_narrow_scales_are_widened(device, dtype):
    scales = 2.0 ** torch.tensor([[-20, -3], [0, 9]])
    w = fp8(torch.ones(144, 144).to(E4M3).to(device), scales.to(dtype).to(device))
    assert_same_bits(w.scales.cpu(), scales)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [
        (0, 16, 16),
        memcheck(1, 16, 16),
        (7, 2880, 144),
        (64, 1, 512),
        (33, 80, 2880),
        memcheck(193, 144, 80),
        (700, 272, 400),
    ],
)
def test_linear(device, dtype, rows, outputs, inputs):
    data = Data(device, dtype)
    x, w, bias = data.normal(rows, inputs), random_weight(data, outputs, inputs), data.normal(outputs)
    assert_gemm(ew.linear(x, w), reference.linear, x, w)
    assert_gemm(ew.linear(x, w, bias=bias), reference.linear, x, w, bias=bias)


@pytest.mark.parametrize("rows", [3, 300])
def test_slices_and_a_float32_result(device, rows):
    data = Data(device)
    x, w = embedded(data.normal(rows, 272)), sliced(random_weight(data, 144, 272))
    out = embedded(torch.empty(rows, 144, device=device))
    assert ew.linear(x, w, out=out) is out
    assert_gemm(out, reference.linear, x, w)
    assert_margins_untouched(out)


@pytest.mark.parametrize("block_rows", [16, 32, 48, 64, 128, 256])
@pytest.mark.parametrize("counts", [COUNTS, [9, 0, 11], [2, 0, 5]], ids=["many", "few", "small_m"])
def test_grouped_linear(device, counts, block_rows):
    check_grouped(Data(device), counts, 272, 144, tail=5, block_rows=block_rows)


@pytest.mark.parametrize("rows", [3, 40, 300])
def test_rows_are_cast_from_sm_89_on(device, rows):
    """Beside 448, the cast turns 17 into 16. What is expected comes from the GPU, and not from the library."""
    arch = 0
    if device == "cuda":
        own = "sm_{}{}".format(*torch.cuda.get_device_capability())
        arch = int((os.environ.get("EXPERTWAY_ARCH") or own).removeprefix("sm_").removesuffix("a"))
    x, value = torch.full((rows, 256), 17.0, dtype=BF16, device=device), 16.0 if arch >= 89 else 17.0
    x[:, ::128] = 448
    w = fp8(torch.eye(256).to(E4M3)[None], torch.ones(1, 1, 1)).to(device)
    want, counts = torch.where(x == 17, value, x), torch.tensor([rows], device=device)
    assert_same_bits(ew.linear(x, fp8(w.data[0], w.scales[0])), want)
    assert_same_bits(ew.grouped_linear(x, w, counts), want)

    # SiLU leaves such values as they are, so either GEMM's cast shows alone.
    plain, ids = torch.eye(256, dtype=BF16, device=device)[None], torch.zeros(rows, 1, dtype=torch.int32, device=device)
    for weights in ((w, plain), (plain, w), (w, w)):
        assert_same_bits(ew.experts(x, ids, torch.ones_like(ids, dtype=F32), *weights, activation="silu"), want)
        assert_same_bits(ew.grouped_experts(x, counts, *weights, activation="silu"), want)


@pytest.mark.parametrize("block_rows", [16, 128])
def test_each_block_of_each_row_has_its_own_scale(device, block_rows):
    data = Data(device)
    w, counts = random_weight(data, len(COUNTS), 144, 656, block_rows=block_rows), torch.tensor(COUNTS, device=device)
    factors = 2 ** data.normal(sum(COUNTS), 6, std=2.0)
    x = data.normal(sum(COUNTS), 656) * factors.repeat_interleave(128, 1)[:, :656]
    assert_gemm(ew.grouped_linear(x, w, counts), reference.grouped_linear, x, w, counts)


def test_a_scale_is_not_rounded_to_16_bits(device):
    w = fp8(torch.ones(16, 256).to(E4M3), torch.full((1, 2), 1.01 * 2**-8)).to(device)
    # A GPU has another kernel for more rows.
    for rows in (3, 20) if device == "cuda" else (3,):
        out = ew.linear(torch.ones(rows, 256, dtype=BF16, device=device), w, out=torch.empty(rows, 16, device=device))
        torch.testing.assert_close(out.cpu(), torch.full((rows, 16), 1.01), rtol=2**-20, atol=0)


@pytest.mark.parametrize("rows", [16, 8])
@pytest.mark.parametrize("dtype", HALVES)
def test_every_code_is_decoded(device, dtype, rows):
    codes = torch.arange(256, dtype=torch.uint8)
    codes[codes % 128 == 127] = 0
    w = fp8(codes.view(E4M3).view(16, 16), torch.ones(1, 1)).to(device)
    x = 448 * torch.eye(16, dtype=dtype, device=device)
    got = torch.cat([ew.linear(part, w, out=torch.empty(rows, 16, device=device)) for part in x.split(rows)])
    torch.testing.assert_close(got.cpu().double(), 448 * decoded(w).T, rtol=2**-20, atol=0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "sizes",
    [
        {"T": 0},
        memcheck({"T": 1, "H": 16, "I": 16}),
        memcheck({}),
        {"counts": [0, 0, 0, 0]},
        {"counts": COUNTS},
        {"counts": COUNTS, "H": 256, "I": 128},
        {"T": 9, "H": 2880, "E": 2},
        {"T": 9, "I": 2880, "E": 2},
    ],
    ids=lambda sizes: "-".join(f"{name}{value}" for name, value in sizes.items()).replace(" ", ""),
)
def test_layer_shapes(device, dtype, sizes):
    check_layer(fp8_layer(Data(device, dtype), **sizes))


@pytest.mark.parametrize(
    "activation",
    [
        *("swiglu", "swiglu_oai", "geglu", "geglu_tanh", "relu2", "situ", "sreglu", "silu", "gelu"),
        pytest.param(ew.Activation("swiglu", limit=1.0), id="clamped"),
        pytest.param(ew.Activation("swiglu_post_clamp", limit=1.0), id="post_clamp"),
    ],
)
def test_activations_with_biases(device, activation):
    check_layer(fp8_layer(Data(device), activation=activation, biases=True))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "blocks", [{"block_rows": 16}, {"block_rows": 32}, {"block_rows": 64}, {}, {"one_scale": True}], ids=str
)
@pytest.mark.parametrize("tokens", [5, 15, 400])
def test_block_rows_and_interleaving(device, tokens, blocks, interleaved):
    check_layer(fp8_layer(Data(device), T=tokens, I=208, E=3, blocks=blocks, interleaved=interleaved, biases=True))


def test_float32_tokens_on_the_cpu():
    check_layer(fp8_layer(Data("cpu", F32)))


def test_the_bound_sees_a_wrong_scale(device):
    layer = fp8_layer(Data(device), H=272)
    want = quantized.experts(**layer)
    layer["gate_up"].scales[3, 1, 1] *= 2
    with pytest.raises(AssertionError, match="elements differ"):
        quantized.assert_matches(ew.experts(**layer), want)


def test_small_gpus(small_gpu):
    data = Data(small_gpu)
    check_layer(fp8_layer(data, counts=COUNTS))
    check_layer(fp8_layer(data, T=9, H=2880, E=2))
    check_grouped(data, COUNTS, 272, 144)


@pytest.mark.parametrize("tokens", [37, 400])
def test_stale_memory_slices_and_a_nan_token_change_nothing_else(device, memory, tokens):
    layer = fp8_layer(Data(device), T=tokens)
    want = check_layer(layer)
    memory.byte = 0
    assert_same_bits(ew.experts(**layer), want)
    memory.byte = 0xFF
    assert_same_bits(ew.experts(**layer | {name: sliced(layer[name]) for name in ("gate_up", "down")}), want)
    layer["x"][5] = math.nan
    got, others = ew.experts(**layer), torch.arange(tokens, device=device) != 5
    assert got[5].isnan().all()
    assert_same_bits(got[others], want[others])


@pytest.mark.cuda
def test_graphs_follow_new_tokens_and_scales():
    data, graphs = Data("cuda"), []
    layer = fp8_layer(data, T=400)
    for tokens in (1, 8):
        inputs, graph = data.tokens(data.ids(tokens, 6, 2), 144), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            graphs.append((graph, inputs, ew.experts(**layer | inputs)))
    check_layer(layer)
    layer["down"].scales.mul_(3)
    for graph, inputs, y in graphs:
        for name, tensor in data.tokens(data.ids(len(y), 6, 2), 144).items():
            inputs[name].copy_(tensor)
        graph.replay()
        assert_same_bits(y, check_layer(layer | inputs))


def test_weights_are_passed_made_and_decoded_inside_compiled_code(device):
    data = Data(device)
    layer, weight = fp8_layer(data), data.weights(48, 144)

    def run(layer, weight):
        down = fp8(layer["down"].data, layer["down"].scales)
        w = ew.quantize(weight, "fp8")
        return ew.linear(ew.experts(**dict(layer, down=down)), w), w.dequantize()

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for got, want in zip(compiled(layer, weight), run(layer, weight), strict=True):
        assert_same_bits(got, want)


def test_a_weight_is_pickled_and_saved(device):
    w, file = sliced(random_weight(Data(device), 2, 144, 144)), io.BytesIO()
    torch.save([w.data, w], file)
    file.seek(0)
    with torch.serialization.safe_globals([ew.QuantizedWeight]):
        data, saved = torch.load(file)
    assert data.dtype == E4M3
    for again in (saved, pickle.loads(pickle.dumps(w))):
        assert_same_bits(again.dequantize(), w.dequantize())


DATA, SCALES = torch.zeros(2, 144, 272).to(E4M3), torch.ones(2, 2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fp8(DATA.float(), SCALES), TypeError, "`data` is torch.float32, but must be torch.float8_e4m3fn"),
        (lambda: fp8(DATA.view(torch.float8_e5m2), SCALES), TypeError, "`data` is torch.float8_e5m2"),
        (lambda: fp8(DATA[0, 0], SCALES), ValueError, r"`data` has shape \[272\]"),
        (lambda: fp8(DATA, 1.0), TypeError, "`scales` is of type float"),
        (lambda: fp8(DATA, SCALES.byte()), TypeError, "`scales` is torch.uint8"),
        (lambda: fp8(DATA, SCALES.mT), ValueError, r"`scales` has shape \[2, 3, 2\], but must be \[2, 2, 3\]"),
        (lambda: fp8(DATA, SCALES[0]), ValueError, r"`scales` has shape \[2, 3\]"),
        (lambda: fp8(DATA, SCALES.to("meta")), ValueError, "`scales` is on meta"),
        (lambda: fp8(DATA, SCALES, block_rows=-16), ValueError, "`block_rows` is -16"),
        (lambda: fp8(DATA, SCALES, block_rows=0), ValueError, "`block_rows` is 0"),
        (lambda: fp8(DATA, SCALES, block_rows=128.0), TypeError, "`block_rows` is 128.0"),
        (lambda: fp8(DATA, SCALES, dtype=E4M3), TypeError, "`dtype` is torch.float8_e4m3fn"),
        (lambda: fp8(DATA, SCALES).dequantize(torch.int8), TypeError, "`dtype` is torch.int8"),
        (lambda: fp8(DATA, SCALES).to(F16), TypeError, "`device` is torch.float16"),
        (lambda: ew.quantize(DATA.float(), "int3"), ValueError, "`format` is 'int3', but must be 'fp8'"),
        (lambda: ew.quantize(DATA.float(), E4M3), TypeError, "`format` is torch.float8_e4m3fn"),
        (lambda: ew.quantize(DATA, "fp8"), TypeError, "`weight` is torch.float8_e4m3fn"),
        (lambda: ew.quantize(torch.ones(16), "fp8"), ValueError, r"`weight` has shape \[16\]"),
    ],
)
def test_a_bad_weight_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_weights_that_the_kernels_cannot_take_are_explained(device):
    data = Data(device)
    x, w = data.normal(4, 144), random_weight(data, 144, 144)
    with pytest.raises(ValueError, match=r"`w`.*multiple of 16"):
        ew.linear(x[:, :136], fp8(w.data[:, :136], w.scales))
    with pytest.raises(ValueError, match=r"`w`.*strides"):
        ew.linear(x, fp8(w.data.T, w.scales))
    with pytest.raises(TypeError, match="needs its scales"):
        ew.linear(x, w.data)
    with pytest.raises(ValueError, match="meta"):
        ew.linear(x, w.to("meta"))
    with pytest.raises(ValueError, match="multiple of 16"):
        ew.experts(**fp8_layer(data, I=72))
    w.scales = w.scales.repeat(2, 1)
    with pytest.raises(ValueError, match=r"scales.* has shape \[4, 2\]"):
        ew.linear(x, w)
