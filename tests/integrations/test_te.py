"""`te.GroupedLinear`, against what TransformerEngine documents. TransformerEngine itself is not needed."""

import contextlib
import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load, save

import expertway as ew
from expertway import te
from expertway.te import _linear
from support import reference
from support.problems import BF16, HALVES, Data
from support.reference import assert_matches, assert_same_bits
from support.te_modules import in_float64, make

SPLITS = [7, 0, 33, 1]
SINGLE = {"single_grouped_weight": True, "single_grouped_bias": True}
LAYOUTS = [pytest.param({}, id="each"), pytest.param(SINGLE, id="single")]


def rows(device, dtype=BF16):
    data = Data(device, dtype, seed=9)
    return data.normal(sum(SPLITS), 48).requires_grad_(), data.normal(sum(SPLITS), 32)


def stacked(module, kind, of=lambda parameter: parameter):
    parts = [of(parameter) for name, parameter in module.named_parameters() if name.startswith(kind)]
    return parts[0] if hasattr(module, kind) else torch.stack(parts)


def check_step(module, device, dtype=BF16, splits=SPLITS):
    x, y_grad = rows(device, dtype)
    module.zero_grad()
    y = module(x, splits)
    y.backward(y_grad)
    got = y, x.grad, *(stacked(module, kind, lambda parameter: parameter.grad) for kind in ("weight", "bias"))
    inputs = x, stacked(module, "weight"), stacked(module, "bias")
    want = in_float64(lambda x, w, b: reference.grouped_linear(x, w, torch.tensor(SPLITS), b), inputs, y_grad)
    for pair in zip(got, want, strict=True):
        assert_matches(*pair)
    return got


@pytest.fixture
def weights_seen(monkeypatch):
    seen = []
    monkeypatch.setattr(
        _linear, "grouped_linear", lambda x, w, *a, **k: seen.append(w) or ew.grouped_linear(x, w, *a, **k)
    )
    return seen


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_matches_float64_and_repeats(device, dtype, layout):
    module = make(device, dtype, **layout)
    first = check_step(module, device, dtype)
    for splits in (torch.tensor(SPLITS), torch.tensor(SPLITS, device=device).int()):
        for pair in zip(check_step(module, device, dtype, splits), first, strict=True):
            assert_same_bits(*pair)


def test_no_rows_give_zero_gradients(device):
    module = make(device)
    y = module(rows(device)[0][:0], [0] * 4)
    y.sum().backward()
    assert y.shape == (0, 32) and not any(parameter.grad.any() for parameter in module.parameters())


def flatten_into_one_buffer(module, reverse):
    parameters = list(module.parameters())[:: -1 if reverse else 1]
    flat = torch.cat([parameter.detach().flatten() for parameter in parameters])
    for parameter, place in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        parameter.data = place.view_as(parameter)
    return module.to(flat.device), flat


def swap_two(module):
    module.weight1.data, module.weight2.data = module.weight2.data, module.weight1.data
    return module


def assign(module):
    state = make(module.weight0.device, seed=1).state_dict()
    module.load_state_dict({key: value.clone() for key, value in state.items()}, assign=True)
    return module


def materialize(module):
    empty = te.GroupedLinear(4, 48, 32, params_dtype=BF16, device="meta").to_empty(device=module.weight0.device)
    empty.load_state_dict(module.state_dict())
    return empty


@pytest.mark.parametrize(
    ("change", "in_place"),
    [
        (lambda module: module, True),
        (lambda module: module.to("cpu", torch.float32).to(module.weight0.device, BF16), True),
        (lambda module: flatten_into_one_buffer(module, reverse=False)[0], True),
        (materialize, True),
        (lambda module: flatten_into_one_buffer(module, reverse=True)[0], False),
        (swap_two, False),
        (assign, False),
        (copy.deepcopy, False),
    ],
)
def test_weights_are_read_in_place_where_they_can_be(device, weights_seen, change, in_place):
    module = change(make(device)).to(device)
    check_step(module, device)
    module.weight3.data.mul_(-2)
    check_step(module, device)
    assert [w.data_ptr() == module.weight0.data_ptr() for w in weights_seen] == [in_place] * 2


def test_a_move_to_the_same_place_leaves_parameters_in_their_owners_buffer(device):
    module, flat = flatten_into_one_buffer(make(device), reverse=True)
    flat.zero_()
    assert not any(parameter.any() for parameter in module.parameters())


@pytest.mark.parametrize("change", [lambda module: module, materialize], ids=["new", "from_meta"])
def test_a_weight_changed_before_backward_is_noticed(device, change):
    module = change(make(device))
    y = module(rows(device)[0], SPLITS)
    module.weight2.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_module_made_in_inference_mode_runs(device):
    want = make(device)(rows(device)[0], SPLITS).detach()
    with torch.inference_mode():
        assert_same_bits(make(device)(rows(device)[0], SPLITS), want)


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_state_dicts_have_transformer_engines_keys_and_load_in_either_layout(source, layout):
    saved, module = make("cpu", seed=1, **source), make("cpu", **layout, recipe=ew.Recipe("delayed"))
    state = load(save(saved.state_dict()))
    keys = ["weight", "bias"] if layout else [f"{kind}{e}" for e in range(4) for kind in ("weight", "bias")]
    assert list(module.state_dict()) == [*keys, "_extra_state", "recipe.amax_history"]
    assert (state["_extra_state"].shape, state["_extra_state"].dtype) == ((0,), torch.uint8)
    del state["_extra_state"]
    module.load_state_dict(state)
    for kind in ("weight", "bias"):
        assert_same_bits(stacked(module, kind), stacked(saved, kind))


def test_extra_state_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return type(tmp_path).touch, (tmp_path / "mark",)

    module, pickled = make("cpu"), pickle.dumps(Marker())
    extra = torch.frombuffer(bytearray(pickled), dtype=torch.uint8)
    module.load_state_dict(module.state_dict() | {"_extra_state": extra})
    assert not (tmp_path / "mark").exists() and not module.state_dict()["_extra_state"].numel()
    pickle.loads(pickled)
    assert (tmp_path / "mark").exists()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_main_grads_in_one_buffer_get_the_unrounded_sums(device, layout):
    want = check_step(make(device, **layout), device)[2]
    module, (x, y_grad) = make(device, **layout, fuse_wgrad_accumulation=True), rows(device)
    weights = [parameter for name, parameter in module.named_parameters() if name.startswith("weight")]
    total = torch.ones_like(want, dtype=torch.float32)
    for weight, own in zip(weights, total if len(weights) > 1 else [total], strict=True):
        weight.main_grad, weight.grad_added_to_main_grad = own, False
    module(x, SPLITS, True).backward(y_grad)
    once = total.clone()
    assert torch.equal(once.to(want.dtype), want) and not torch.equal(once, want.float())
    module(x, SPLITS, False).backward(y_grad)
    assert torch.equal(total, 2 * once)
    assert all(weight.grad_added_to_main_grad and not weight.grad.any() for weight in weights)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("megatron", [False, True])
def test_fused_gradients_go_to_main_grad(device, layout, megatron):
    want = check_step(make(device, **layout), device)[2].float()
    module, (x, y_grad) = make(device, **layout, fuse_wgrad_accumulation=True), rows(device)
    with pytest.raises(ew.Error, match="no `main_grad`"):
        module(x, SPLITS).backward(y_grad)
    weights = [parameter for name, parameter in module.named_parameters() if name.startswith("weight")]
    for weight in weights:
        # No wgrad can add to these, so they get its rounded result.
        weight.main_grad = torch.ones(weight.mT.shape, device=device).mT
        if megatron:
            weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, True
    for first, total in [(None, want + 1), (True, want), (False, 2 * want)]:
        module(x, SPLITS, first).backward(y_grad)
        assert torch.equal(stacked(module, "weight", lambda weight: weight.main_grad), total)
    for weight in weights:
        assert weight.grad_added_to_main_grad and not weight.grad.any() if megatron else weight.grad is None


@torch.no_grad()
def test_return_bias_out_and_leading_dimensions(device):
    module, x = make(device, return_bias=True), rows(device)[0]
    want = ew.grouped_linear(x, stacked(module, "weight"), torch.tensor(SPLITS, device=device))
    out = torch.empty_like(want)
    y, biases = module(x, SPLITS, out=out)
    assert y is out and biases[2] is module.bias2
    assert_same_bits(y, want)
    assert_same_bits(module(x[:, None], SPLITS)[0], want[:, None])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_expert_is_initialized_under_the_tracker(layout):
    events = []
    tracker = SimpleNamespace(fork=lambda name: events.append(name) or contextlib.nullcontext())
    options = {"get_rng_state_tracker": lambda: tracker, "rng_tracker_name": "experts", "device": "cpu", **layout}
    module = te.GroupedLinear(3, 8, 16, init_method=lambda w: events.append(w.fill_(len(events)).shape), **options)
    assert events == ["experts", *[(16, 8)] * 3] and not stacked(module, "bias").any()
    assert stacked(module, "weight").mean(dim=(1, 2)).tolist() == [1, 2, 3]
    assert te.GroupedLinear(4, 64, 64, device="cpu").weight3.std().item() == pytest.approx(0.023, rel=0.1)


def test_a_recipe_selects_fp8(device):
    module, (x, y_grad) = make(device, bias=False, recipe=ew.Recipe("block")), rows(device)
    w = stacked(module, "weight").detach().requires_grad_()
    want = ew.grouped_linear(x, w, torch.tensor(SPLITS, device=device), recipe=ew.Recipe("block"))
    got = module(x, SPLITS)
    torch.autograd.backward([got, want], [y_grad] * 2)
    assert_same_bits(got, want)
    assert_same_bits(stacked(module, "weight", lambda weight: weight.grad), w.grad)
    module.recipe = None
    assert not torch.equal(module(x, SPLITS), got)


def test_float32_parameters_train_under_autocast(device):
    module, (x, y_grad) = make(device).float(), rows(device)
    with torch.autocast(device, BF16):
        y = module(x.float(), SPLITS)
    y.backward(y_grad)
    want = check_step(make(device), device)
    assert_same_bits(y, want[0])
    assert_same_bits(stacked(module, "weight", lambda weight: weight.grad).to(BF16), want[2])


@pytest.mark.parametrize(
    "option",
    [
        *({"tp_size": 2}, {"tp_group": SimpleNamespace(size=lambda: 2)}, {"parallel_mode": "both"}),
        *({"ub_overlap_rs": True}, {"ub_overlap_ag": True}, {"delay_wgrad_compute": True}),
        *({"num_gemms": 0}, {"in_features": 12}, {"out_features": 2.0}),
    ],
)
def test_options_that_cannot_be_honoured_are_refused_by_name(option):
    harmless = {"parallel_mode": "row", "sequence_parallel": True, "ub_name": "fc1", "save_original_input": True}
    options = {"num_gemms": 2, "in_features": 8, "out_features": 8, "device": "cpu", **harmless}
    assert te.GroupedLinear(**options).weight1.shape == (8, 8)
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        te.GroupedLinear(**options | option)


def test_bad_calls_are_explained(device):
    module, (x, y_grad) = make(device), rows(device)
    bad_splits = [[7, 34], [7, 0, 33, 2], [7, 0, 33, 0], [8, -1, 33, 1], [7.0, 0, 33, 1], None, torch.ones(4)]
    for option in [*({"m_splits": s} for s in bad_splits), {"inp": y_grad}, {"dgrad_out": x}, {"out": y_grad}]:
        with pytest.raises((ValueError, TypeError, ew.Error), match=f"`{next(iter(option))}`"):
            module(**{"inp": x, "m_splits": SPLITS} | option)
    with pytest.raises(TypeError, match=r"`inp` is torch\.bfloat16, .* torch\.float32; set `params_dtype`"):
        make(device, torch.float32)(x, SPLITS)
