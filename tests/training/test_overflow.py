"""Whatever an infinity makes non-finite in 16 bits is non-finite in FP8, so that a GradScaler skips the step."""

import math

import pytest
import torch

import expertway as ew
from expertway import te
from expertway.quantization._recipe import HISTORY_HEADER
from support.problems import BF16, F16, HALVES, Data, assert_same_step, differentiate
from support.reference import assert_same_bits
from support.steps import cast_operand

SCALINGS = ["block", "current", "delayed"]
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture
def device(casting_device):
    return casting_device


def problem(operation, data):
    if operation == "experts":
        return data.layer(H=144, I=48, counts=[9, 0, 13], biases=True), data.normal(11, 144)
    if operation == "linear":
        return {"x": data.normal(11, 144), "w": data.weights(48, 144)}, data.normal(11, 48)
    counts = torch.tensor([4, 0, 7], device=data.device)
    return {"x": data.normal(11, 144), "w": data.weights(3, 48, 144), "counts": counts}, data.normal(11, 48)


def with_infinity(tensor, sign=1):
    tensor = tensor.clone()
    tensor.view(-1)[-3] = sign * math.inf
    return tensor


def assert_no_more_finite(got, want):
    got, want = ({"y": y} | grads for y, grads in (got, want))
    assert not all(each.isfinite().all() for each in want.values())
    for name, each in want.items():
        assert not (got[name].isfinite() & ~each.isfinite()).any(), name


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("name", ["linear", "grouped_linear", "experts"])
def test_an_infinity_in_any_operand(device, name, scaling, dtype):
    operation, recipe = getattr(ew, name), {"recipe": ew.Recipe(scaling)}
    arguments, grad = problem(name, Data(device, dtype))
    clean = differentiate(operation, arguments | recipe, grad)
    # One in `gate_up_bias` makes an infinite activation out of finite operands.
    for key in sorted(arguments.keys() & {"x", "w", "gate_up", "down", "gate_up_bias"} | {"grad"}):
        sign = -1 if key in ("w", "down") else 1
        poisoned = arguments if key == "grad" else arguments | {key: with_infinity(arguments[key], sign)}
        its_grad = with_infinity(grad) if key == "grad" else grad
        assert_no_more_finite(*(differentiate(operation, poisoned | each, its_grad) for each in (recipe, {})))
    assert_same_step(differentiate(operation, arguments | recipe, grad), clean)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_an_activation_that_overflows_float16(device, scaling):
    layer, grad = problem("experts", Data(device, F16))
    layer["x"][4] *= 4000
    want = differentiate(ew.experts, layer, grad)
    assert layer["x"].isfinite().all() and not want[0][4].isfinite().any()
    assert not differentiate(ew.experts, layer | {"recipe": ew.Recipe(scaling)}, grad)[0][4].isfinite().any()


@pytest.mark.parametrize("scaling", SCALINGS)
def test_an_infinity_that_is_not_used_affects_nothing(device, scaling):
    for name in ("experts", "grouped_linear"):
        (arguments, grad), recipe = problem(name, Data(device)), {"recipe": ew.Recipe(scaling)}
        if name == "experts":
            arguments["ids"][-1] = -1
        else:
            arguments["counts"][-1] -= 1
        want = differentiate(getattr(ew, name), arguments | recipe, grad)
        arguments["x"] = with_infinity(arguments["x"])
        assert_same_step(differentiate(getattr(ew, name), arguments | recipe, with_infinity(grad)), want)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_grad_scaler_skips_the_step_and_then_goes_on(device, scaling):
    module = te.GroupedLinear(2, 32, 16, bias=False, device=device, recipe=ew.Recipe(scaling))
    optimizer, x = torch.optim.SGD(module.parameters(), lr=0.1), Data(device, F16).normal(6, 32, std=0.01)
    scaler, moved = torch.amp.GradScaler(device, init_scale=2.0**16), []
    for _ in range(2):
        before = module.weight0.detach().clone()
        with torch.autocast(device, F16):
            loss = module(x, [2, 4]).float().sum()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(module.weight0, before))
    assert moved == [False, True]


@pytest.mark.parametrize("element", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("scaling", SCALINGS)
def test_the_scale_of_an_infinite_activation_is_nan(device, scaling, element):
    """In every layout that Hopper's GEMMs take."""
    x, counts = Data(device).normal(5, 144), torch.tensor([1, 2], device=device)
    history = torch.zeros(HISTORY_HEADER + 2, device=device) if scaling == "delayed" else None
    options = {"rows": True, "columns": True, "power_of_two": scaling != "current", "history": history}
    for gather, source in ((None, 2), (torch.tensor([4, -1, 3, 2], dtype=torch.int32, device=device), 3)):
        poisoned = x.clone()
        poisoned[source, 130] = -math.inf
        # By the last of these, a history expects the scale of the finite values.
        for values in (x, x, x, x, poisoned):
            plain, turned = cast_operand(
                values, element, 1 if scaling == "block" else None, counts=counts, gather=gather, **options
            )
        if scaling == "block":
            assert plain.scales[:3].isnan().nonzero().tolist() == [[2, 1]]
            assert turned.scales[:, :2].isnan().nonzero().tolist() == [[130, 1]]
        else:
            assert plain.scales.isnan().all() and turned.scales.isnan().all()
    assert history is None or history.isfinite().all()


def test_ew_cast_still_saturates(device):
    x = with_infinity(Data(device).normal(4, 16))
    for options in ({}, {"block": (1, 128)}, {"history": ew.AmaxHistory()}):
        assert ew.cast(x, **options).dequantize()[-1, -3] == 448


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("dtype", HALVES)
def test_inference_with_fp8_weights_keeps_an_infinity(device, dtype, tokens):
    """From sm_89 on, DeepEP's formula casts the tokens and the activations."""
    layer = Data(device, dtype).layer(tokens, 144, 48, 2, biases=True)
    layer |= {name: ew.quantize(layer[name], "fp8") for name in ("gate_up", "down")}
    x, clean = with_infinity(layer["x"]), ew.experts(**layer)
    y = ew.experts(**layer | {"x": x})
    assert not y[-1].isfinite().any()
    assert_same_bits(y[:-1], clean[:-1])
    assert not ew.experts(**layer | {"gate_up_bias": with_infinity(layer["gate_up_bias"])}).isfinite().any()
    assert not ew.linear(x, ew.quantize(Data(device, dtype).weights(48, 144), "fp8"))[-1].isfinite().any()
    for power_of_two in (False, True):
        cast = ew.cast(x, block=(1, 128), formula="deep_ep", power_of_two=power_of_two)
        assert not cast.dequantize(BF16)[-1, -3].isfinite()
