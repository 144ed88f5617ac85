"""FP8 training against float64 with the same casts."""

import copy
import io
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from expertway.quantization import _recipe
from support import recipe_reference, reference
from support.problems import BF16, F16, F32, Data, assert_same_step, differentiate, embedded, memcheck
from support.recipe_reference import E4M3, E5M2
from support.reference import TOLERANCE, assert_gradients_match, assert_same_bits
from support.steps import allocations

SCALINGS = ["block", "current", "delayed"]
# The options of a recipe, and what they must mean.
RECIPES = [
    memcheck({}, ("block", True, E4M3), BF16),
    ({"power_of_two": False, "gradients": "e5m2"}, ("block", False, E5M2), F16),
    memcheck({"scaling": "current"}, ("current", False, E5M2), BF16),
    ({"scaling": "current", "power_of_two": True, "gradients": "e4m3"}, ("current", True, E4M3), F16),
    ({"scaling": "delayed"}, ("delayed", True, E5M2), BF16),
    ({"scaling": "delayed", "power_of_two": False, "margin": 2}, ("delayed", False, E5M2, 2), F16),
]
COUNTS = [129, 0, 33, 260]


@pytest.fixture
def device(casting_device):
    return casting_device


def check_step(operation, arguments, grad, recipe, meaning):
    """One step, held to the reference that casts as the back end does. Returns the gradients."""
    casts = recipe_reference.Casts(grad.dtype, _recipe.emulates_hopper or multiplies_fp8(grad, "training"), *meaning)
    with torch.no_grad():
        inferred = getattr(ew, operation)(**arguments, recipe=recipe)
    with allocations() as made:
        y, got = differentiate(getattr(ew, operation), arguments | {"recipe": recipe}, grad)
    staged = []
    if operation == "experts":
        # The second tensor like the pre-activation is its gradient, and the weighted activation comes next.
        shape = arguments["ids"].numel(), arguments["gate_up"].shape[1]
        start = [place for place, each in enumerate(made) if (each.shape, each.dtype) == (shape, y.dtype)][1]
        staged.append(made[start : start + 2])
    assert_same_bits(y, inferred)
    want_y, want = getattr(recipe_reference, operation)(casts, grad, *staged, **arguments)
    # The cast of an activation may round the other way, and FP8 tensor cores sum to only about 13 bits.
    whole_fp8_layer = casts.of_activations and operation == "experts"
    assert_gradients_match({"y": y}, {"y": want_y}, 2**-3 if whole_fp8_layer else TOLERANCE[y.dtype])
    assert_gradients_match(got, want, 2**-5 if whole_fp8_layer else TOLERANCE[y.dtype])
    return got


def problem(device, dtype=BF16, seed=0, **options):
    data = Data(device, dtype, seed)
    layer = data.layer(H=272, I=144, counts=COUNTS, biases=True, **options)
    return layer, data.normal(*layer["x"].shape)


@pytest.mark.parametrize(("options", "meaning", "dtype"), RECIPES, ids=str)
def test_experts(device, options, meaning, dtype):
    recipe = ew.Recipe(**options)
    for transposed in (False, True):
        layer, grad = problem(device, dtype, transposed=transposed)
        got = check_step("experts", layer, grad, recipe, meaning)
        assert not any(got[name][1].any() for name in ("gate_up", "down", "gate_up_bias", "down_bias"))
    for name, exact in reference.gradients(reference.experts, layer, grad).items():
        assert F.cosine_similarity(got[name].double().flatten(), exact.flatten(), dim=0) > 0.99


@pytest.mark.parametrize(("options", "meaning", "dtype"), RECIPES, ids=str)
def test_grouped_linear(device, options, meaning, dtype):
    data, recipe = Data(device, dtype), ew.Recipe(**options)
    for transposed in (False, True):
        arguments = {"x": data.normal(sum(COUNTS), 272), "w": data.weights(4, 144, 272, transposed=transposed)}
        arguments["counts"] = torch.tensor(COUNTS, device=device)
        check_step("grouped_linear", arguments, data.normal(sum(COUNTS), 144), recipe, meaning)


def test_small_gradients_are_not_flushed(device):
    """The cast that inference makes for FP8 weights would turn them into zeros."""
    data = Data(device)
    arguments, grad = {"x": data.normal(150, 144), "w": data.weights(48, 144)}, data.normal(150, 48)
    for own in ({"recipe": ew.Recipe()}, {"w": ew.quantize(arguments["w"], "fp8")}):
        large, small = (differentiate(ew.linear, arguments | own, each)[1]["x"] for each in (grad, 2**-40 * grad))
        assert_same_bits(small, 2**-40 * large)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_linear_is_one_group(device, scaling):
    data = Data(device)
    x, w, bias, grad = data.normal(3, 50, 144), data.weights(48, 144), data.normal(48), data.normal(3, 50, 48)
    y, got = differentiate(ew.linear, {"x": x, "w": w, "bias": bias, "recipe": ew.Recipe(scaling)}, grad)
    grouped = {"x": x.view(150, 144), "w": w[None], "bias": bias[None], "counts": torch.tensor([150], device=device)}
    want_y, want = differentiate(ew.grouped_linear, grouped | {"recipe": ew.Recipe(scaling)}, grad.view(150, 48))
    assert_same_step((y, got), (want_y.view_as(y), {name: want[name].view_as(got[name]) for name in want}))
    assert not torch.equal(y, ew.linear(x, w, bias=bias))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_what_is_not_used_sets_no_scale(device, scaling):
    layer, grad = problem(device)
    layer["ids"][5] = -1
    counts = torch.tensor([5, 0, 0, 0], device=device)
    clean, soiled = ((ew.Recipe(scaling), ew.Recipe(scaling)) for _ in range(2))

    def steps(recipes):
        linear = {"x": layer["x"][:6], "w": layer["gate_up"][:, :272], "counts": counts, "recipe": recipes[1]}
        yield differentiate(ew.experts, layer | {"recipe": recipes[0]}, grad)
        yield differentiate(ew.grouped_linear, linear, grad[:6])

    for garbage in (1e30, math.nan):
        layer["x"][5] = grad[5] = 0
        want = list(steps(clean))
        layer["x"][5] = grad[5] = garbage
        for got, each in zip(steps(soiled), want, strict=True):
            assert_same_step(got, each)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_stale_memory_layouts_and_frozen_arguments_change_no_bit(device, memory, scaling):
    layer, grad = problem(device, recipe=ew.Recipe(scaling))
    y, want = differentiate(ew.experts, layer, grad)
    sliced = layer | {name: embedded(layer[name]) for name in ("x", "gate_up", "down")}
    for memory.byte, names in ((0x00, list(want)), (0x7F, ["x"]), (0x01, ["gate_up"]), (0xFF, ["down"])):
        got = differentiate(ew.experts, sliced, embedded(grad), names)
        assert_same_step(got, (y, {name: want[name] for name in names}))


@pytest.mark.memcheck
@pytest.mark.parametrize("scaling", SCALINGS)
@pytest.mark.parametrize("T", [0, 3])
def test_no_rows(device, scaling, T):
    layer = Data(device).layer(T, 32, 16, biases=True, recipe=ew.Recipe(scaling))
    layer["ids"][:] = -1
    linear = {"x": layer["x"], "w": layer["gate_up"], "counts": layer["ids"].new_zeros(6), "recipe": ew.Recipe(scaling)}
    for operation, arguments in ((ew.experts, layer), (ew.grouped_linear, linear)):
        y, got = differentiate(operation, arguments, torch.ones_like(layer["x"]))
        assert not any(each.any() for each in (y, *got.values()))


@pytest.mark.parametrize("scaling", SCALINGS)
def test_copies_go_on_alike_and_apart(device, scaling):
    recipe, loaded, file = ew.Recipe(scaling), ew.Recipe(scaling), io.BytesIO()
    layer, grad = problem(device)
    differentiate(ew.experts, layer | {"recipe": recipe}, grad)
    torch.save(recipe.state_dict(), file)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    with torch.inference_mode():
        copies = [loaded, copy.copy(recipe), copy.deepcopy(recipe), pickle.loads(pickle.dumps(recipe))]
    for each in copies:
        assert repr(each) == repr(recipe)
        if scaling == "delayed":
            assert_same_bits(each.amax_history.cpu(), recipe.amax_history.cpu())
            assert each.amax_history.data_ptr() != recipe.amax_history.data_ptr()
    layer, grad = problem(device, seed=1, gain=3.0)
    want = differentiate(ew.experts, layer | {"recipe": recipe}, grad)
    for each in copies:
        assert_same_step(differentiate(ew.experts, layer | {"recipe": each}, grad), want)


def test_a_recipe_lasts_until_the_backward_pass():
    layer, grad = problem("cpu")
    want = differentiate(ew.experts, layer | {"recipe": ew.Recipe("delayed")}, grad, ["x"])[1]["x"]
    y = ew.experts(**layer | {"x": layer["x"].requires_grad_()}, recipe=ew.Recipe("delayed"))
    assert_same_bits(torch.autograd.grad(y, layer["x"], grad)[0], want)


def test_what_a_recipe_refuses(device):
    data, recipe = Data(device), ew.Recipe("delayed")
    x, w = data.normal(4, 32), data.weights(48, 32)
    for error, message, call in [
        (ValueError, r"`w` has shape \[40, 32\].* 16", lambda: ew.linear(x, w[:40], recipe=ew.Recipe())),
        (ValueError, "`gate_up` has shape.* 16", lambda: ew.experts(**data.layer(), recipe=ew.Recipe())),
        (TypeError, "float32", lambda: ew.linear(x.to(F32), w.to(F32), recipe=ew.Recipe())),
        (TypeError, "QuantizedWeight", lambda: ew.linear(x, ew.quantize(w, "fp8"), recipe=ew.Recipe())),
        (TypeError, "`out`", lambda: ew.linear(x, w, recipe=ew.Recipe(), out=x.new_empty(4, 48))),
        (TypeError, "`recipe` is 'block'", lambda: ew.linear(x, w, recipe="block")),
        (ValueError, "version 4", lambda: recipe.load_state_dict(recipe.state_dict() | {"version": 4})),
        (ValueError, "`state` differs", lambda: recipe.load_state_dict(ew.Recipe().state_dict())),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize(
    ("scaling", "options", "name", "error"),
    [
        ("tensor", {}, "scaling", ValueError),
        (None, {}, "scaling", TypeError),
        ("block", {"gradients": "e3m4"}, "gradients", ValueError),
        ("block", {"power_of_two": 1}, "power_of_two", TypeError),
        ("current", {"history": 16}, "history", ValueError),
        ("delayed", {"history": 0}, "history", ValueError),
        ("delayed", {"history": 2.0}, "history", TypeError),
        ("delayed", {"margin": "1"}, "margin", TypeError),
        ("delayed", {"algorithm": "mean"}, "algorithm", ValueError),
    ],
)
def test_bad_options(scaling, options, name, error):
    with pytest.raises(error, match=f"`{name}`"):
        ew.Recipe(scaling, **options)
