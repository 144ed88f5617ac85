"""A delayed recipe's history only predicts: whatever it holds, a step has the bits of "current" in powers of two."""

import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import expertway as ew
from expertway.quantization import _recipe
from support.problems import Data, assert_same_step, differentiate
from support.reference import assert_same_bits

ALGORITHMS = ["max", "most_recent"]
W = _recipe._VERSION_2_ROLES.index("w")


def exact():
    return ew.Recipe("current", power_of_two=True)


def problem(device, gain=1.0, seed=0, H=32):
    data = Data(device, seed=seed)
    layer = data.layer(20, H, 16, 4, gain=gain)
    return layer | {"x": layer["x"] / gain**0.5}, data.normal(20, H, std=gain)


def check(recipe, layer, grad):
    got, want = (differentiate(ew.experts, layer | {"recipe": each}, grad) for each in (recipe, exact()))
    assert_same_step(got, want)


@torch.no_grad()
def test_a_frozen_layer_with_small_weights_is_exact_from_its_first_call(device):
    layer, recipe = Data(device).layer(20, 64, 32, 4), ew.Recipe("delayed")
    layer |= {name: layer[name] * (0.001 / layer[name].std()) for name in ("gate_up", "down")}
    plain = ew.experts(**layer).double()
    for _ in range(5):
        y = ew.experts(**layer, recipe=recipe)
        assert_same_bits(y, ew.experts(**layer, recipe=exact()))
        assert (y - plain).norm() < 0.1 * plain.norm()


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_one_recipe_serves_layers_of_any_size(device, algorithm):
    recipe = ew.Recipe("delayed", history=2, algorithm=algorithm)
    problems = problem(device), problem(device, 2**-8, H=48)
    for which in (0, 0, 0, 1, 0, 1, 1, 1, 1, 0):
        check(recipe, *problems[which])


def test_threads_and_streams_share_a_recipe(device):
    def work(gain):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            layer, grad = problem(device, gain)
            for _ in range(10):
                check(recipe, layer, grad)

    recipe = ew.Recipe("delayed", algorithm="most_recent")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, (1.0, 2**-6)))


@pytest.mark.cuda
def test_a_recipe_serves_two_devices():
    recipe = ew.Recipe("delayed")
    for device in ("cpu", "cuda", "cpu", "cuda"):
        check(recipe, *problem(device))
    assert recipe.amax_history.is_cuda


@pytest.mark.cuda
def test_a_graph_replays_right_and_wrong_predictions():
    recipe, (layer, grad) = ew.Recipe("delayed", algorithm="most_recent"), problem("cuda")
    check(recipe, layer, grad)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = differentiate(ew.experts, layer | {"recipe": recipe}, grad)
    for factor in (1, 1, 1, 1, 8, 1, 1 / 64):
        for tensor in (layer["x"], layer["down"], grad):
            tensor *= factor
        graph.replay()
        assert_same_step(got, differentiate(ew.experts, layer | {"recipe": exact()}, grad))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_pipelines_recomputation_changes_no_bit(device, reentrant):
    """Each call is recomputed after the others' passes, and after a change of its weights' size in theirs."""

    def run(recipe, wrap):
        calls = []
        for seed, gain in enumerate((1.0, 1.0, 1.0, 16.0, 2**-6)):
            layer, grad = problem(device, gain, seed)
            leaves = [layer[name].requires_grad_() for name in ("x", "topk_weights", "gate_up", "down")]
            calls.append(
                (wrap(functools.partial(ew.experts, recipe=recipe), leaves[0], layer["ids"], *leaves[1:]), grad, leaves)
            )
        for y, grad, leaves in calls:
            y.backward(grad)
            yield y.detach(), dict(enumerate(leaf.grad for leaf in leaves))

    recomputed = run(ew.Recipe("delayed"), functools.partial(checkpoint, use_reentrant=reentrant))
    for got, want in zip(recomputed, run(exact(), lambda operation, *args: operation(*args)), strict=True):
        assert_same_step(got, want)


@pytest.mark.parametrize(("options", "remembered"), [({}, 6), ({"history": 2}, 2), ({"algorithm": "most_recent"}, 1)])
def test_the_options_choose_the_prediction(device, options, remembered):
    recipe, x, seen = ew.Recipe("delayed", **options), Data(device).normal(16, 16), []
    for amax in (1.0, 8.0, 2.0, 0.5, 0.25, 4.0):
        ew.linear(x, torch.full_like(x, amax), recipe=recipe)
        seen.append(amax)
        assert recipe.amax_history[W, 0] == max(seen[-remembered:])


def test_each_operand_has_its_own_history(monkeypatch):
    monkeypatch.setattr(_recipe, "emulates_hopper", True)
    recipe, one = ew.Recipe("delayed"), torch.ones(16, 16, dtype=torch.bfloat16)
    x, ids, topk_weights = one[:3] * 2, torch.tensor([[0], [1], [-1]]), torch.full((3, 1), 0.25)
    x[2] = 1000
    gate_up, down = ((value * torch.eye(16, dtype=x.dtype)).repeat(2, 1, 1).requires_grad_() for value in (4, 0.5))
    ew.experts(x, ids, topk_weights, gate_up, down, activation="relu2", recipe=recipe).backward(one[:3] * 256)
    # The pre-activation is 8, and its gradient 256 * 0.5 * 0.25 * 2 * 8.
    amaxes = {
        "x": 2,
        "w": 0,
        "gate_up": 4,
        "down": 0.5,
        "activation": 64,
        "weighted": 16,
        "grads": 256,
        "kept_grads": 512,
    }
    assert dict(zip(_recipe._VERSION_2_ROLES, recipe.amax_history[:, 0].tolist(), strict=True)) == amaxes


def version_2(length):
    state = {"version": 2, "gradients": "e5m2"}
    for number, role in enumerate(_recipe._VERSION_2_ROLES):
        state[f"{role}.multiplier"] = torch.tensor(3.0)
        state[f"{role}.amaxes"] = torch.tensor([0, torch.inf, 20, 10][-length:]) + number
    return state


@pytest.mark.parametrize(("options", "expected"), [({"history": 4}, 20), ({}, 20), ({"algorithm": "most_recent"}, 10)])
def test_a_state_of_version_2_loads(options, expected):
    recipe = ew.Recipe("delayed", **options)
    recipe.load_state_dict(version_2(4))
    assert recipe.amax_history[:, 0].tolist() == list(range(expected, expected + 8))
    check(recipe, *problem("cpu"))
    ew.Recipe("block").load_state_dict({"version": 2, "gradients": "e4m3"})


def test_a_state_of_another_length_keeps_what_it_expects():
    saved, recipe = ew.Recipe("delayed", history=3), ew.Recipe("delayed", gradients="e4m3")
    check(saved, *problem("cpu"))
    recipe.load_state_dict(saved.state_dict())
    assert saved.amax_history.any()
    assert_same_bits(recipe.amax_history[:, 0], saved.amax_history[:, 0])


def test_a_refused_state_changes_nothing():
    recipe = ew.Recipe("delayed")
    for error, message, state in [
        (ValueError, r"has shape \[7, 9\]", {"version": 3, "amax_history": torch.ones(7, 9)}),
        (TypeError, "`amax_history` of `state` is of type list", {"version": 3, "amax_history": []}),
        (ValueError, "kept_grads.amaxes=None", version_2(4) | {"kept_grads.amaxes": None}),
        (ValueError, "version 1", version_2(4) | {"version": 1}),
    ]:
        with pytest.raises(error, match=message):
            recipe.load_state_dict(state)
    assert not recipe.amax_history.any()


def test_a_recipe_made_in_inference_mode_can_be_loaded_into(device):
    with torch.inference_mode():
        recipes = [
            ew.Recipe("delayed"),
            copy.copy(ew.Recipe("delayed")),
            pickle.loads(pickle.dumps(ew.Recipe("delayed"))),
        ]
        for recipe in recipes:
            ew.experts(**problem(device)[0], recipe=recipe)
    for recipe in recipes:
        assert recipe.amax_history.any()
        recipe.load_state_dict(ew.Recipe("delayed").state_dict())
        assert not recipe.amax_history.any()
