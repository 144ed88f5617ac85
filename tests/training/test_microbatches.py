"""What microbatches share: the FP8 casts of weights, and float32 sums of their gradients."""

import copy

import pytest
import torch

import expertway as ew
from expertway import te
from expertway.nn import _microbatches
from support import reference
from support.problems import (
    BF16,
    F32,
    HALVES,
    Data,
    assert_margins_untouched,
    assert_same_step,
    differentiate,
    embedded,
    memcheck,
)
from support.reference import assert_same_bits

COUNTS, WEIGHTS = [129, 0, 33, 260], ("gate_up", "down")
RECIPES = [{}, {"scaling": "current"}, {"scaling": "delayed", "margin": 2}]


@pytest.fixture
def device(casting_device):
    return casting_device


def problem(device, dtype=BF16, **options):
    data = Data(device, dtype)
    layer = data.layer(**{"H": 272, "I": 144, "counts": COUNTS} | options)
    return layer, data.normal(*layer["x"].shape)


def casts_of(layer):
    return tuple(ew.cast_weight(layer[name], layer["recipe"]) for name in WEIGHTS)


@pytest.mark.parametrize("options", [memcheck(RECIPES[0]), *RECIPES[1:]], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
def test_casts_stand_for_their_weights(device, options, transposed):
    layer, grad = problem(device, transposed=transposed, recipe=ew.Recipe(**options))
    want, casts = differentiate(ew.experts, layer, grad), casts_of(layer)
    # The weights' values are not read again.
    others = {name: layer[name] * torch.nan for name in WEIGHTS}
    assert_same_step(differentiate(ew.experts, layer | others | {"casts": casts}, grad), want)
    assert_same_step(differentiate(ew.experts, layer | {"down": others["down"], "casts": (None, casts[1])}, grad), want)


@pytest.mark.parametrize("options", RECIPES, ids=str)
def test_a_cast_in_linear_layers(device, options):
    data, recipe = Data(device), ew.Recipe(**options)
    x, w, grad = data.normal(sum(COUNTS), 272), data.weights(4, 144, 272), data.normal(sum(COUNTS), 144)
    grouped = {"w": w, "counts": torch.tensor(COUNTS, device=device)}
    for operation, given in ((ew.linear, {"w": w[0]}), (ew.grouped_linear, grouped)):
        given |= {"x": x, "recipe": recipe}
        reusing = given | {"w": given["w"] * torch.nan, "cast": ew.cast_weight(given["w"], recipe)}
        assert_same_step(differentiate(operation, reusing, grad), differentiate(operation, given, grad))


@pytest.mark.parametrize("scaling", ["block", "current"])
def test_casts_under_autocast_and_compiled(device, scaling, fresh_compiler):
    layer, grad = problem(device, recipe=ew.Recipe(scaling))
    layer |= {name: layer[name].float() * 1.001 for name in WEIGHTS}

    def reusing(**layer):
        return ew.experts(**layer, casts=casts_of(layer))

    with torch.autocast(device, BF16):
        want = differentiate(ew.experts, layer, grad)
        for operation in (reusing, torch.compile(reusing, fullgraph=True, backend="aot_eager")):
            assert_same_step(differentiate(operation, layer, grad), want)
    fake = ew.cast_weight(layer["down"].to("meta", BF16), layer["recipe"])
    assert fake._data.shape == ew.cast_weight(layer["down"].to(BF16), layer["recipe"])._data.shape


def test_a_cast_that_does_not_fit_is_refused():
    layer, _ = problem("cpu", recipe=ew.Recipe())
    first, second = casts_of(layer)
    for change, error, message in [
        ({"casts": first}, TypeError, "`casts` is of type WeightCast, but must be a pair"),
        ({"casts": (layer["gate_up"], None)}, TypeError, r"`casts\[0\]` is of type Tensor"),
        ({"casts": (second, first)}, ValueError, r"`casts\[0\]` is of a weight of shape \[4, 272, 144\]"),
        ({"casts": (None, second), "recipe": None}, ValueError, r"`casts\[1\]` is given with the recipe None"),
        ({"casts": (first, None), "recipe": ew.Recipe(power_of_two=False)}, ValueError, "the one that it was made"),
    ]:
        with pytest.raises(error, match=message):
            ew.experts(**layer | change)
    for w, message in [(layer["down"].float(), "`w` is float32"), (layer["down"][0, 0], r"`w` has shape \[144\]")]:
        with pytest.raises((TypeError, ValueError), match=message):
            ew.cast_weight(w, layer["recipe"])


def leaves(arguments):
    return arguments | {name: arguments[name].detach().requires_grad_() for name in reference.floats(arguments)}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("scaling", [memcheck(None), "block"])
@pytest.mark.parametrize("transposed", [False, True])
def test_main_grads_get_the_unrounded_sums(device, dtype, scaling, transposed):
    layer, grad = problem(device, dtype, transposed=transposed, recipe=scaling and ew.Recipe(scaling))
    _, want = differentiate(ew.experts, layer, grad)
    # The second lies in the other order than its weight.
    zeros = torch.zeros_like(layer["gate_up"], dtype=F32), torch.zeros(layer["down"].mT.shape, device=device).mT
    totals, given = tuple(embedded(each) for each in zeros), leaves(layer)
    results = [ew.experts(**given, main_grads=totals) for _ in range(2)]
    results[0].backward(grad)
    once = [total.clone() for total in totals]
    results[1].backward(grad)
    for name, total, first in zip(WEIGHTS, totals, once, strict=True):
        assert given[name].grad is None
        assert torch.equal(first.to(dtype), want[name]) and not torch.equal(first, want[name].float())
        assert torch.equal(total, 2 * first)
        assert_margins_untouched(total)
    assert_same_bits(given["x"].grad, 2 * want["x"])


@pytest.mark.parametrize("outputs", [5, 8, 136, 264])
def test_main_grad_in_linear_layers(device, outputs):
    data = Data(device)
    x, w, grad = data.normal(sum(COUNTS), 72), data.weights(4, outputs, 72), data.normal(sum(COUNTS), outputs)
    for name, given in (
        ("linear", {"w": w[0]}),
        ("grouped_linear", {"w": w, "counts": torch.tensor(COUNTS).to(device)}),
    ):
        given, total = leaves(given | {"x": x}), torch.ones_like(given["w"], dtype=F32)
        getattr(ew, name)(**given, main_grad=total).backward(grad)
        assert given["w"].grad is None and given["x"].grad is not None
        reference.assert_matches(total, reference.gradients(getattr(reference, name), given, grad)["w"] + 1)


def test_only_a_trained_weight_with_a_main_grad_is_added_to(device, fresh_compiler):
    layer, grad = problem(device)
    _, want = differentiate(ew.experts, layer, grad)
    for operation in (ew.experts, torch.compile(ew.experts, backend="aot_eager")):
        given, total = leaves(layer), torch.zeros_like(layer["down"], dtype=F32)
        operation(**given, main_grads=(None, total)).backward(grad)
        assert_same_bits(given["gate_up"].grad, want["gate_up"])
        assert torch.equal(total.to(BF16), want["down"])
        operation(**leaves(layer) | {"down": layer["down"]}, main_grads=(None, total.zero_())).backward(grad)
        assert not total.any()


@pytest.mark.parametrize("operation", ["experts", "linear"])
def test_a_pass_that_does_not_ask_for_the_weights_adds_nothing(device, operation):
    layer, grad = problem(device, I=272)
    total = torch.zeros_like(layer["down"], dtype=F32)
    if operation == "experts":
        name, given, options = "down", layer, {"main_grads": (None, total)}
    else:
        name, given, total = "w", {"x": layer["x"], "w": layer["down"][0]}, total[0]
        options = {"main_grad": total}
    _, want = differentiate(getattr(ew, operation), given, grad)
    given = leaves(given)
    y = getattr(ew, operation)(**given, **options)
    assert_same_bits(torch.autograd.grad(y, given["x"], grad, retain_graph=True)[0], want["x"])
    assert not total.any()
    y.backward(grad, inputs=[given[name]])
    assert torch.equal(total.to(BF16), want[name])


def test_a_main_grad_that_does_not_fit_is_refused():
    layer, grad = problem("cpu")
    total = torch.zeros_like(layer["down"], dtype=F32)
    for change, error, message in [
        ({"main_grads": total}, TypeError, "`main_grads` is of type Tensor, but must be a pair"),
        ({"main_grads": (total, None)}, ValueError, r"`main_grads\[0\]` .* must be float32 of shape \[4, 288, 272\]"),
        ({"main_grads": (None, total.to(BF16))}, ValueError, r"`main_grads\[1\]` is torch.bfloat16"),
        ({"main_grads": (None, total), "down": ew.quantize(layer["down"], "fp8")}, TypeError, "QuantizedWeight"),
        ({"main_grads": (None, total[:1].expand(4, -1, -1))}, ValueError, r"`main_grads\[1\]` has strides"),
    ]:
        with pytest.raises(error, match=message):
            ew.experts(**leaves(layer) | change).backward(grad)


@pytest.mark.parametrize("kind", ["MoE", "GroupedLinear"])
def test_modules_reuse_casts_only_when_told(device, kind):
    options = {"device": device, "recipe": ew.Recipe()}
    if kind == "MoE":
        module, given = ew.MoE(32, 48, 4, 2, device=device, dtype=BF16), ()
        module.recipe = options["recipe"]
    else:
        module, given = te.GroupedLinear(2, 32, 48, bias=False, params_dtype=BF16, **options), ([3, 6],)
    weights = [value for name, value in module.named_parameters() if name != "router"]
    x = Data(device).normal(9, 32)

    def run(first, module=module):
        return module(x, *given, is_first_microbatch=first)

    def update_unseen():
        for weight in weights:
            weight.data.mul_(1.5)

    before = run(True)
    assert_same_bits(before, run(False))
    update_unseen()
    after = run(False, copy.deepcopy(module))
    assert not torch.equal(after, before)
    assert_same_bits(run(False), before)
    assert_same_bits(run(True), after)
    update_unseen()
    assert not torch.equal(run(None), after)
    assert_same_bits(run(False), run(True))
    with torch.no_grad():
        for weight in weights:
            weight.zero_()
    assert not run(False).any()
    assert module in _microbatches._kept and module.to("meta") not in _microbatches._kept
