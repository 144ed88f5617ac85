"""The gradients of every operation against float64 autograd."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import expertway as ew
from expertway import functional
from support import reference
from support.problems import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    HALVES,
    Data,
    assert_same_step,
    check_gradients,
    differentiate,
    embedded,
    memcheck,
)
from support.reference import TOLERANCE, assert_gradients_match, assert_same_bits

NAMES = ("x", "topk_weights", "gate_up", "down", "gate_up_bias", "down_bias")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("T", "H", "I", "E", "k"),
    [memcheck(5, 40, 24, 1, 1), (1, 136, 72, 8, 8), (300, 264, 136, 3, 2), (16, 2688, 40, 3, 2), (33, 40, 24, 33, 31)],
)
def test_shapes(device, dtype, T, H, I, E, k):
    check_gradients(Data(device, dtype).layer(T, H, I, E, k, biases=True))


@pytest.mark.parametrize("k", [10, 16])
def test_many_experts(device, k):
    check_gradients(Data(device).layer(70, 40, 24, 512, k))


@pytest.mark.cuda
@pytest.mark.parametrize("size", [(300, 2880, 360, 4, 4), (40, 6144, 200, 3, 2), (4000, 520, 328, 24, 4)], ids=str)
def test_large_shapes(size):
    check_gradients(Data("cuda").layer(*size, biases=True))


def test_small_gpus(small_gpu):
    check_gradients(Data(small_gpu).layer(600, 264, 136, 6, 2, biases=True))


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("counts", [memcheck([1, 7, 33, 129]), [16, 16, 16, 0], [0, 353, 0, 177]], ids=str)
def test_rows_per_expert(device, counts, transposed):
    layer = Data(device).layer(counts=counts, transposed=transposed, biases=True)
    got = check_gradients(layer)
    for name in NAMES[2:]:
        assert got[name].stride() == layer[name].stride()
        assert [bool(each.any()) for each in got[name]] == [count > 0 for count in counts]


def away_from_the_clamp(layer):
    """Drops the slots where rounding could move a value across the limit, which would switch its gradient."""
    activation = layer["activation"]
    activation = ew.Activation(activation) if isinstance(activation, str) else activation
    limit = activation.limit or (7.0 if activation.kind == "swiglu_oai" else None)
    if limit is None or activation.kind == "situ":
        return layer
    every = torch.einsum("th,eoh->teo", layer["x"].double(), layer["gate_up"].double()) + layer["gate_up_bias"]
    values = every.take_along_dim(layer["ids"][..., None], dim=1)
    gate, up = (values[..., 0::2], values[..., 1::2]) if layer["interleaved"] else values.chunk(2, dim=-1)
    clamped = torch.cat([F.silu(gate) if activation.kind == "swiglu_post_clamp" else gate, up.abs()], dim=-1)
    near = ((clamped / limit - 1).abs() < 2**-7).any(dim=-1)
    assert near.double().mean() < 0.7
    assert (clamped[~near] > 1.25 * limit).any()
    return layer | {"ids": layer["ids"].masked_fill(near, -1)}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    cases = [(False, False, BF16), (True, True, F16)] + [(True, False, F32)] * (device == "cpu")
    for interleaved, transposed, dtype in cases:
        options = {"activation": ACTIVATIONS[name], "interleaved": interleaved and name not in reference.UNGATED}
        layer = Data(device, dtype).layer(150, 72, 40, 3, transposed=transposed, biases=True, gain=3.0, **options)
        check_gradients(away_from_the_clamp(layer))


def test_a_dropped_slot_fails_the_measure():
    data = Data("cpu")
    layer, grad = data.layer(300, biases=True), data.normal(300, 136)
    want = reference.gradients(reference.experts, layer, grad)
    layer["ids"][7, 1] = -1
    for name, gradient in differentiate(ew.experts, layer, grad)[1].items():
        with pytest.raises(AssertionError, match=f"`{name}`"):
            assert_gradients_match({name: gradient}, want, TOLERANCE[BF16])


@pytest.mark.parametrize("name", ["x", "topk_weights", "gate_up"])
def test_a_dropped_tile_of_k_fails_the_measure(name):
    data = Data("cpu")
    layer, grad = data.layer(300, 2880, E=2), data.normal(300, 2880)
    want = reference.gradients(reference.experts, layer, grad)
    grad[:, -16:] = 0
    with pytest.raises(AssertionError, match=f"`{name}`"):
        assert_gradients_match(differentiate(ew.experts, layer, grad, [name])[1], want, TOLERANCE[BF16])


def test_each_gradient_alone(device):
    data = Data(device)
    layer, grad = data.layer(biases=True), data.normal(37, 136)
    y, every = differentiate(ew.experts, layer, grad)
    for name in NAMES:
        assert_same_step(differentiate(ew.experts, layer, grad, [name]), (y, {name: every[name]}))


@pytest.mark.parametrize(("ids", "floats"), [(torch.int32, BF16), memcheck(torch.int64, F32)], ids=str)
def test_types_of_small_operands(device, ids, floats):
    layer = Data(device).layer(biases=True)
    layer |= {name: layer[name].to(floats) for name in ("topk_weights", "gate_up_bias", "down_bias")}
    check_gradients(layer | {"ids": layer["ids"].to(ids)})


def test_a_float32_bias_loses_one_rounding_at_most(device):
    data = Data(device)
    layer, grad = data.layer(600) | {"down_bias": data.normal(6, 136, dtype=F32)}, data.normal(600, 136)
    got = differentiate(ew.experts, layer, grad, ["down_bias"])[1]["down_bias"]
    want = reference.gradients(reference.experts, layer, grad)["down_bias"]
    reference.assert_within(got, want, 2**-8 * want.abs() + 2**-13 * want.square().mean().sqrt())


def awkward(tensor):
    shifted = tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)
    return shifted, tensor.T.contiguous().T, tensor.repeat_interleave(2, dim=1)[:, ::2], embedded(tensor)


def test_layouts(device):
    data = Data(device)
    layer, grad = data.layer(biases=True), data.normal(37, 136)
    want = differentiate(ew.experts, layer, grad)
    small = ("x", "topk_weights", "gate_up_bias", "down_bias")
    sliced = layer | {name: embedded(layer[name]) for name in ("gate_up", "down")}
    for other_grad, *others in zip(awkward(grad), *(awkward(layer[name]) for name in small), strict=True):
        assert_same_step(differentiate(ew.experts, sliced | dict(zip(small, others, strict=True)), other_grad), want)
    expanded = {name: layer[name][:1].expand_as(layer[name]) for name in ("x", "topk_weights", "down_bias")}
    check_gradients(layer | expanded, grad=grad.new_ones(()).expand_as(grad))


@pytest.mark.memcheck
@pytest.mark.parametrize("T", [0, 9])
def test_no_rows(device, T):
    layer = Data(device).layer(T, biases=True)
    got = check_gradients(layer | {"ids": torch.full_like(layer["ids"], -1)})
    assert not any(gradient.any() for gradient in got.values())


@pytest.mark.memcheck
def test_ids(device):
    layer = Data(device).layer(k=3, biases=True)
    ids = layer["ids"]
    ids[0::5, 0], ids[1::5, 1], ids[2::5, 2], ids[3], ids[4] = -1, 6, 2 - 2**32, 5, -1
    unused = (ids < 0) | (ids >= 6)
    got = check_gradients(layer | {"topk_weights": layer["topk_weights"].masked_fill(unused, math.nan)})
    assert not got["topk_weights"][unused].any()


def test_what_is_not_used_may_hold_nan(device):
    data = Data(device)
    layer, grad = data.layer(counts=[0, 40, 0, 9], biases=True), data.normal(25, 136)
    layer["ids"][3] = -1
    want = differentiate(ew.experts, layer, grad)
    layer["x"][3] = grad[3] = math.nan
    for name in NAMES[2:]:
        layer[name][::2] = math.nan
    assert_same_step(differentiate(ew.experts, layer, grad), want)


def test_a_nan_token_affects_only_itself_and_its_experts(device):
    data = Data(device)
    layer, grad = data.layer(biases=True), data.normal(37, 136)
    want = differentiate(ew.experts, layer, grad)[1]
    layer["x"][4] = math.nan
    for name, got in differentiate(ew.experts, layer, grad)[1].items():
        if name != "down_bias":
            spoiled = 4 if name in ("x", "topk_weights") else layer["ids"][4]
            assert got[spoiled].isnan().all()
            got[spoiled] = want[name][spoiled]
        assert_same_bits(got, want[name])


@pytest.mark.parametrize("T", [9, 300])
def test_a_hundred_steps_from_stale_memory_give_the_same_bits(device, memory, T):
    data = Data(device)
    layer, grad = data.layer(T, 72, 40, biases=True), data.normal(T, 72)
    layer["ids"][::3, 0] = -1
    want = differentiate(ew.experts, layer, grad)
    for memory.byte in (0xFF, 0x00, 0x01, 0x7F) * 25:
        assert_same_step(differentiate(ew.experts, layer, grad), want)


def test_quantized_experts_pass_gradients_on(device):
    data = Data(device)
    layer, grad = data.layer(60, 144, 80, biases=True), data.normal(60, 144)
    # Hopper's cast of this `x` is exact, as the largest value of each block is 448 / 128.
    layer["x"] = layer["x"].clamp(-3.5, 3.5).to(torch.float8_e4m3fn).to(BF16)
    layer["x"][:, ::128] = 3.5
    quantized = layer | {name: ew.quantize(layer[name], "fp8") for name in ("gate_up", "down")}
    y, got = differentiate(ew.experts, quantized, grad)
    assert_same_bits(y, ew.experts(**quantized))
    decoded = layer | {name: quantized[name].dequantize(F32) for name in ("gate_up", "down")}
    assert_gradients_match(got, reference.gradients(reference.experts, decoded, grad), TOLERANCE[BF16])


@pytest.mark.parametrize("outputs", [memcheck(60), 1, 136])
@pytest.mark.parametrize("transposed", [False, True])
def test_linear(device, outputs, transposed):
    for dtype, leading in zip(
        [BF16, F16, BF16, F32 if device == "cpu" else F16], [(3, 50), (), (0,), (300,)], strict=True
    ):
        data = Data(device, dtype)
        # The stride of a transposed weight must be whole vectors, however many outputs there are.
        w = data.weights(-(-outputs // 8) * 8, 72, transposed=transposed)[:outputs]
        check_gradients({"x": data.normal(*leading, 72), "w": w, "bias": data.normal(outputs, dtype=F32)}, "linear")


@pytest.mark.parametrize("counts", [memcheck([1, 7, 33, 129]), [16, 16, 16, 0], [0, 0, 0, 0]], ids=str)
def test_grouped_linear(device, counts):
    for transposed, (spare, outputs) in itertools.product([False, True], [(0, 136), (5, 60)]):
        data, rows = Data(device), sum(counts)
        x, grad = data.normal(rows + spare, 72), data.normal(rows + spare, outputs)
        x[rows:] = grad[rows:] = math.nan
        arguments = {"x": x, "w": data.weights(4, 136, 72, transposed=transposed)[:, :outputs]}
        arguments |= {"counts": torch.tensor(counts, device=device), "bias": data.normal(4, outputs)}
        check_gradients(arguments, "grouped_linear", grad)


def test_layouts_and_single_gradients_of_linear(device):
    data = Data(device)
    arguments, grad = {"x": data.normal(9, 72), "w": data.weights(40, 72), "bias": data.normal(40)}, data.normal(9, 40)
    y, every = differentiate(ew.linear, arguments, grad)
    for x, other_grad in zip(awkward(arguments["x"]), awkward(grad), strict=True):
        assert_same_step(differentiate(ew.linear, arguments | {"x": x}, other_grad), (y, every))
    for name in arguments:
        assert_same_step(differentiate(ew.linear, arguments, grad, [name]), (y, {name: every[name]}))
    check_gradients(arguments, "linear", grad.new_ones(()).expand_as(grad))


@pytest.mark.parametrize("outputs", [60, 144])
def test_a_quantized_linear_passes_gradients_on(device, outputs):
    data = Data(device)
    w, grad = ew.quantize(data.weights(outputs, 144), "fp8"), data.normal(9, outputs)
    arguments = {"x": data.normal(9, 144), "w": w, "bias": data.normal(outputs)}
    y, got = differentiate(ew.linear, arguments, grad)
    assert_same_bits(y, ew.linear(**arguments))
    want = reference.gradients(reference.linear, arguments | {"w": w.dequantize(F32)}, grad)
    assert_gradients_match(got, want, TOLERANCE[BF16])


@pytest.mark.parametrize(
    ("score", "renormalize"), [("softmax", True), ("softmax", False), ("sigmoid", True), ("sqrtsoftplus", True)]
)
def test_a_router(device, score, renormalize):
    data = Data(device)
    arguments = {"x": data.normal(200, 72), "w": data.weights(60, 72), "bias": data.normal(60, std=0.1)}
    grad, correction = data.normal(200, 4, dtype=F32), data.normal(60, std=0.002, dtype=F32).requires_grad_()

    def route(**arguments):
        logits = functional.float32_linear(**arguments)
        assert logits.dtype == F32
        return ew.route(logits, 4, score=score, renormalize=renormalize, bias=correction, scale=2.5)

    def float64(**arguments):
        logits = reference.linear(**arguments)
        chosen = reference.SCORES[score](logits).gather(1, ids.to(logits.device))
        return 2.5 * chosen / (chosen.sum(dim=1, keepdim=True) if renormalize else 1)

    ids, topk_weights = route(**arguments)
    assert torch.autograd.grad(topk_weights, correction, grad, allow_unused=True) == (None,)
    got = differentiate(lambda **arguments: route(**arguments)[1], arguments, grad)[1]
    assert_gradients_match(got, reference.gradients(float64, arguments, grad), TOLERANCE[BF16])
