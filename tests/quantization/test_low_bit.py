"""Low-bit weights: exact decoding, and the operations against float64 on the decoded weights.

A GPU has a kernel for each decoder, type of rows and epilogue. To keep them few, only `swiglu` meets all the others.
"""

import math

import pytest
import torch

import expertway as ew
from support import quantized, reference
from support.low_bit import (
    ACT_ORDER,
    E4M3,
    FP6,
    FP8_GROUPS,
    INT4,
    INT8,
    KINDS,
    MXFP4,
    MXFP8,
    NVFP4,
    Kind,
    Parts,
    assert_equal,
    random_layer,
    random_parts,
    random_weight,
)
from support.problems import BF16, F16, F32, HALVES, Data, assert_margins_untouched, differentiate, embedded, memcheck
from support.reference import TOLERANCE, assert_gemm, assert_gradients_match, assert_matches, assert_same_bits
from support.steps import allocations

COUNTS = [0, 1, 7, 33, 129, 300]
# For bfloat16 rows, one for each decoder.
DECODERS = [INT4, ACT_ORDER, FP6, MXFP4, NVFP4, MXFP8, INT8, FP8_GROUPS]
ZEROS = ["symmetric", "integer", "float"]


def check_layer(layer, decoded):
    got = ew.experts(**layer)
    assert (got.dtype, got.device) == (layer["x"].dtype, layer["x"].device)
    assert_matches(got, reference.experts(**decoded))
    return got


def check_linear(data, kind, rows, outputs, inputs):
    x, (w, values), bias = data.normal(rows, inputs), random_weight(data, kind, outputs, inputs), data.normal(outputs)
    assert_gemm(ew.linear(x, w), reference.linear, x, values)
    assert_gemm(ew.linear(x, w, bias=bias), reference.linear, x, values, bias=bias)


def check_grouped(data, kind, counts, outputs, inputs, tail=0):
    x, (w, values) = data.normal(sum(counts) + tail, inputs), random_weight(data, kind, len(counts), outputs, inputs)
    counts, bias = torch.tensor(counts, device=data.device), data.normal(len(counts), outputs)
    assert_gemm(ew.grouped_linear(x, w, counts, bias=bias), reference.grouped_linear, x, values, counts, bias=bias)


def every_code(kind, outputs=64):
    """Each of 128 inputs meets every code. Scales use all of their bits, and groups of 32 meet every integer zero."""
    codes = (torch.arange(outputs)[:, None] + 3 * torch.arange(128)) % 2**kind.bits
    if kind.format in ("mxfp8", "fp8"):
        # The two that are NaN.
        codes[codes % 128 == 127] = 0
    generator, grid = torch.Generator().manual_seed(0), (outputs, 128 // kind.inputs_of_group(128))
    scales, zeros = ((1 + torch.rand(2, *grid, generator=generator)) / 64).to(kind.scale_dtype)
    integers = (torch.arange(math.prod(grid)) % (256 if kind.bits == 8 else 17)).view(grid).byte()
    return Parts(kind, codes, scales, {"integer": integers, "float": -zeros}.get(kind.zeros))


def check_decoding(parts, device, dtypes):
    """By `dequantize`, and by the GEMM's own decoder, with rows that each pick one input."""
    w, want = parts.weight(device), parts.values()
    for dtype in (BF16, F16, F32):
        assert_equal(w.dequantize(dtype), want)
    for dtype in dtypes:
        # On a GPU, each of these batches has another main loop.
        for rows in (128, 32, 8):
            batches = torch.eye(128, dtype=dtype, device=device).split(rows)
            assert_equal(torch.cat([ew.linear(x, w) for x in batches]).T, want)
    return w


@pytest.mark.parametrize("scale_dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("zeros", ZEROS)
def test_every_int4_code_is_decoded(device, zeros, scale_dtype):
    check_decoding(every_code(Kind("int4", 32, zeros, scale_dtype)), device, (BF16, F16))


@pytest.mark.parametrize("scale_dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("format", ["fp6_e3m2", "fp6_e2m3"])
def test_every_fp6_code_is_decoded(device, format, scale_dtype):
    parts = every_code(Kind(format, scale_dtype=scale_dtype))
    w = check_decoding(parts, device, (BF16, F16))
    assert_same_bits(w.dequantize(F32).cpu(), parts.values().float())


@pytest.mark.parametrize(
    ("low", "high", "dtypes"),
    [(0, 254, ()), (2, 252, (BF16,)), (104, 140, (F16,))],
    ids=["all", "finite_in_bf16", "finite_in_f16"],
)
def test_every_mxfp4_code_is_decoded_with_every_scale(device, low, high, dtypes):
    scales = low + (torch.arange(256)[:, None] + 5 * torch.arange(4)) % (high + 1 - low)
    check_decoding(every_code(MXFP4, 256)._replace(scales=scales.byte()), device, dtypes)


@pytest.mark.parametrize(
    "kind",
    [Kind("int8", 32, zeros, dtype) for zeros, dtype in (("symmetric", F32), ("integer", BF16), ("integer", F16))]
    + [Kind("fp8", 32, scale_dtype=dtype) for dtype in (BF16, F16, F32)],
    ids=str,
)
def test_every_8_bit_code_is_decoded(device, kind):
    check_decoding(every_code(kind, 256), device, (BF16, F16))


@pytest.mark.parametrize(("low", "high", "dtype"), [(10, 245, BF16), (110, 134, F16)], ids=str)
def test_every_mxfp8_code_is_decoded_with_every_scale(device, low, high, dtype):
    scales = low + (torch.arange(256)[:, None] + 5 * torch.arange(4)) % (high + 1 - low)
    check_decoding(every_code(MXFP8, 256)._replace(scales=scales.byte()), device, [dtype])


def test_every_nvfp4_code_is_decoded_with_every_scale(device):
    scales = ((torch.arange(256)[:, None] + 5 * torch.arange(8)) % 256).byte()
    scales[scales % 128 == 127] = 0
    parts = every_code(NVFP4, 256)._replace(scales=scales.view(E4M3), global_scales=2.0 ** (torch.arange(256) % 5 - 2))
    check_decoding(parts, device, (BF16, F16))


@pytest.mark.parametrize("rows", [1, 20, 100])
@pytest.mark.parametrize("kind", [MXFP8, FP8_GROUPS], ids=str)
def test_an_fp8_code_of_nan_poisons_only_its_own_output(device, kind, rows):
    parts = random_parts(Data("cpu").generator, kind, 24, 128)
    parts.codes[3, 70], parts.codes[9, 1] = 127, 255
    got = ew.linear(torch.ones(rows, 128, dtype=BF16, device=device), parts.weight(device))
    assert torch.equal(got.isnan().cpu(), parts.values().isnan().any(1).expand(rows, -1))


@pytest.mark.parametrize("rows", [1, 20, 100])
def test_an_mxfp4_scale_of_nan_poisons_only_its_own_output(device, rows):
    scales = torch.full((64, 4), 127, dtype=torch.uint8)
    scales[5, 3] = 255
    parts = every_code(MXFP4)._replace(scales=scales)
    w = parts.unchecked_weight(device)
    got = ew.linear(torch.ones(rows, 128, dtype=BF16, device=device), w)
    assert_equal(got, parts.values().sum(1).expand(rows, -1))
    assert_equal(w.dequantize(F32), parts.values())


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_ragged_stack_is_decoded(device, kind):
    w, values = random_weight(Data(device), kind, 3, 13, 328)
    assert (w.format, w.shape, w.device.type, w.dtype) == (kind.format, (3, 13, 328), device, BF16)
    assert_equal(w.dequantize(), values)
    assert_equal(w.to("cpu").dequantize(F32), values)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_linear(device, kind, dtype):
    for sizes in [(0, 16, 64), (1, 1, 8), (7, 520, 136), (33, 21, 2880), (193, 72, 328), (400, 264, 512)]:
        check_linear(Data(device, dtype), kind, *sizes)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_grouped_linear(device, kind, dtype):
    check_grouped(Data(device, dtype), kind, COUNTS, 76, 296, tail=5)
    check_grouped(Data(device, dtype), kind, [2, 0, 5], 264, 96)
    check_grouped(Data(device, dtype), kind, [0, 0], 8, 64, tail=3)


@pytest.mark.parametrize("reordered", [False, True], ids=["in_order", "reordered"])
@pytest.mark.parametrize("group_size", [32, 64, 96, 128, 160, 192, 224, 256, -1])
def test_group_sizes(device, group_size, reordered):
    for zeros, scale_dtype, inputs in zip(ZEROS * 2, [BF16] * 3 + [F16, F32, F32], [768, 552] * 3, strict=True):
        for counts in ([3, 18], [3, 2]):
            check_grouped(Data(device), Kind("int4", group_size, zeros, scale_dtype, reordered), counts, 24, inputs)


@pytest.mark.parametrize("rows", [3, 300])
def test_slices_and_a_float32_result(device, rows):
    data = Data(device)
    x, (w, values) = embedded(data.normal(rows, 264)), random_weight(data, INT4, 72, 264)
    for dtype in (BF16, F32):
        out = embedded(torch.empty(rows, 72, dtype=dtype, device=device))
        assert ew.linear(x, w, out=out) is out
        assert_gemm(out, reference.linear, x, values)
        assert_margins_untouched(out)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_layers(device, kind, dtype):
    check_layer(*random_layer(Data(device, dtype), kind, counts=COUNTS, H=264, I=136, biases=True))
    check_layer(*random_layer(Data(device, dtype), kind, counts=[0, 1, 17, 70], H=392, I=136))
    check_layer(*random_layer(Data(device, dtype), kind, T=1, H=256, I=128, E=3))


@pytest.mark.parametrize("kind", DECODERS, ids=str)
@pytest.mark.parametrize(
    "sizes",
    [
        {"T": 0},
        memcheck({"T": 1, "H": 8, "I": 8}),
        memcheck({"H": 8, "I": 8}),
        memcheck({}),
        {"counts": [0, 0, 0, 0]},
        {"counts": [16, 16, 16, 0]},
        {"T": 9, "H": 2880, "I": 24, "E": 2},
        {"T": 9, "H": 24, "I": 2688, "E": 2},
        {"T": 5, "H": 32, "I": 8, "E": 512, "k": 10},
    ],
    ids=lambda sizes: "-".join(f"{name}{value}" for name, value in sizes.items()).replace(" ", ""),
)
def test_layer_shapes(device, kind, sizes):
    check_layer(*random_layer(Data(device), kind, **sizes))


@pytest.mark.parametrize(
    ("kind", "activation", "interleaved"),
    [
        (MXFP4, "swiglu_oai", True),
        (INT4, "swiglu", True),
        (FP6, "geglu_tanh", True),
        (INT4, "relu2", False),
        (MXFP4, "situ", False),
        (FP6, "gelu", False),
        pytest.param(FP6, ew.Activation("swiglu", limit=7.0), False, id="clamped"),
    ],
    ids=str,
)
def test_activations_and_interleaving(device, kind, activation, interleaved):
    options = {"activation": activation, "interleaved": interleaved, "biases": True}
    layer, decoded = random_layer(Data(device), kind, counts=[3, 0, 170], I=136, **options)
    # Far beyond the limits, for the activations that have one.
    layer["x"] *= 16
    check_layer(layer, decoded)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_float32_tokens_on_the_cpu(kind):
    check_layer(*random_layer(Data("cpu", F32), kind))


def test_the_bound_sees_a_wrong_group(device):
    layer, decoded = random_layer(Data(device), Kind("int4", 32), H=264)
    decoded["gate_up"][3, :, 64:96] *= 2
    with pytest.raises(AssertionError, match="elements differ"):
        check_layer(layer, decoded)


@pytest.mark.parametrize("kind", DECODERS, ids=str)
def test_small_gpus(small_gpu, kind):
    check_layer(*random_layer(Data(small_gpu), kind, counts=COUNTS, H=520))
    check_linear(Data(small_gpu), kind, 33, 520, 1160)


@pytest.mark.parametrize("kind", DECODERS, ids=str)
def test_stale_memory_bad_ids_and_a_nan_token_change_nothing_else(device, memory, kind):
    results = []
    for memory.byte in (0x00, 0x7F, 0xFF):
        layer, decoded = random_layer(Data(device), kind, T=200, E=3)
        layer["ids"][:3] = torch.tensor([[-1, 0], [3, 1], [2, 2]], device=device)
        results.append(check_layer(layer, decoded))
        assert_same_bits(results[-1], results[0])
    layer["x"][5] = math.nan
    got, others = ew.experts(**layer), torch.arange(200, device=device) != 5
    assert got[5].isnan().all()
    assert_same_bits(got[others], results[0][others])


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [INT4, ACT_ORDER], ids=str)
def test_graphs_follow_new_tokens(kind):
    data, graphs = Data("cuda"), []
    layer, decoded = random_layer(data, kind, T=400)
    for tokens in (1, 8):
        inputs, graph = data.tokens(data.ids(tokens, 6, 2), 136), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            graphs.append((graph, inputs, ew.experts(**layer | inputs)))
    check_layer(layer, decoded)
    for graph, inputs, y in graphs:
        for name, tensor in data.tokens(data.ids(len(y), 6, 2), 136).items():
            inputs[name].copy_(tensor)
        graph.replay()
        assert_same_bits(y, check_layer(layer | inputs, decoded | inputs))


@pytest.mark.huge
@pytest.mark.xdist_group("huge")
@pytest.mark.parametrize("tail", [0, 4100], ids=["small_m", "staged"])
def test_an_expert_beyond_4_gib(device, tail):
    data = Data(device)
    one = ew.quantize(data.weights(2048, 4096), "int4")
    # Only the last expert is filled, so a CPU touches little of the memory.
    stack = one.data.new_empty((1025, one.nbytes))
    stack[-1] = one.data
    x, counts = data.normal(5 + tail, 4096), torch.zeros(1025, dtype=torch.int64, device=device)
    counts[-1] = 5
    got = ew.grouped_linear(x, ew.QuantizedWeight._of(stack, None, one._format, BF16), counts)
    assert_matches(got[:5], reference.linear(x[:5], one.dequantize(F32)))


@pytest.mark.parametrize("kind", [memcheck(kind) for kind in DECODERS], ids=str)
def test_experts_pass_gradients_on(device, kind):
    data = Data(device)
    (layer, decoded), grad = random_layer(data, kind, counts=[16, 3, 9, 0], biases=True), data.normal(14, 136)
    y, got = differentiate(ew.experts, layer, grad)
    assert list(got) == ["x", "topk_weights", "gate_up_bias", "down_bias"]
    assert_same_bits(y, ew.experts(**layer))
    assert_gradients_match(got, reference.gradients(reference.experts, decoded, grad), TOLERANCE[BF16])


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(9, 60, 136), (0, 16, 64), (3, 8, 8), (20, 24, 1160)])
@pytest.mark.parametrize("kind", DECODERS, ids=str)
def test_linears_pass_gradients_on(device, kind, rows, outputs, inputs):
    data = Data(device)
    counts = {"counts": torch.tensor([rows // 3, 0, rows // 2], device=device)}
    for name, experts, others in (("linear", (), {}), ("grouped_linear", (3,), counts)):
        (w, values), grad = random_weight(data, kind, *experts, outputs, inputs), data.normal(rows, outputs)
        arguments = {"x": data.normal(rows, inputs), "w": w, "bias": data.normal(*experts, outputs)} | others
        _, got = differentiate(getattr(ew, name), arguments, grad)
        want = reference.gradients(getattr(reference, name), arguments | {"w": values}, grad)
        assert_gradients_match(got, want, TOLERANCE[BF16])


def test_backward_decodes_a_part_of_the_weight_at_a_time(device):
    data = Data(device)
    (w, values), grad = random_weight(data, INT4, 48, 1096), data.normal(9, 48)
    with allocations() as made:
        _, got = differentiate(ew.linear, {"x": data.normal(9, 1096), "w": w}, grad)
    sizes = [part.nbytes for part in made if part.dim() == 2 and len(part) == 48]
    assert_gemm(got["x"], reference.linear, grad, values.T)
    assert sum(sizes) == 2 * values.numel()
    assert max(sizes) <= sum(sizes) / 4


@pytest.mark.parametrize("blocks", [{}, {"block_rows": 48}, {"one_scale": True}], ids=str)
@pytest.mark.parametrize("inputs", [16, 272, 1168])
def test_backward_finds_the_scales_of_a_part_of_an_fp8_weight(device, inputs, blocks):
    data, counts = Data(device), torch.tensor([4, 5], device=device)
    w, grad = quantized.random_weight(data, 2, 144, inputs, **blocks), data.normal(9, 144)
    _, got = differentiate(ew.grouped_linear, {"x": data.normal(9, inputs), "w": w, "counts": counts}, grad)
    assert_gemm(got["x"], reference.grouped_linear, grad, quantized.decoded(w).float().to(BF16).mT, counts)


@pytest.mark.usefixtures("fresh_compiler")
def test_weights_are_passed_into_compiled_code(device):
    def run(layer, w):
        return ew.linear(ew.experts(**layer), w), w.dequantize()

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    # The second round makes every size that changes a symbol.
    for kind, tokens, outputs in ((INT4, 9, 48), (FP6, 12, 24)):
        data = Data(device)
        layer, w = random_layer(data, kind, T=tokens)[0], random_weight(data, kind, outputs, 136)[0]
        x, grad = layer["x"].requires_grad_(), data.normal(tokens, outputs)
        got, want = ((*y, *torch.autograd.grad(y[0], x, grad)) for y in (compiled(layer, w), run(layer, w)))
        for pair in zip(got, want, strict=True):
            assert_same_bits(*pair)
