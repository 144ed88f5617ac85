"""Every kind of file that release 0.1.0 writes still loads, and means what it meant."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import expertway as ew
from expertway import te
from support.problems import BF16
from support.ranks import on_ranks
from support.reference import assert_matches, assert_same_bits

SAVED = Path(__file__).parents[1] / "saved" / "0.1.0"
EXPECTED = load_file(SAVED / "expected.safetensors")
X = EXPECTED["x"]
FORMATS = ["fp8", "int4", "fp6_e3m2", "fp6_e2m3", "mxfp4"]


def load(name):
    path = SAVED / name
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, weights_only=".pickle" not in name)


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    """Checkpoints of the saved layers' shapes, with other values."""
    folder = tmp_path_factory.mktemp("others") / "sources"
    shutil.copytree(SAVED / "sources", folder)
    for file in folder.glob("*/model.safetensors"):
        save_file({name: -2 * tensor.flip(-1) for name, tensor in load_file(file).items()}, file, {"format": "pt"})
    return folder


def other_layer(others, kind):
    model = "gpt_oss" if kind == "biases" else "deepseek_v3"
    return ew.MoE.from_pretrained(others / model, layer=0, quantize=kind if kind in FORMATS else None)


def assert_gives(got, name):
    assert_matches(got.detach(), EXPECTED[name].double())


def assert_near(got, want):
    """`got` went through FP8, and `want` did not."""
    assert (got.float() - want.float()).norm() < 2**-3 * want.float().norm()


def assert_holds(recipe, saved):
    """Each operand had one magnitude in all its steps. The recipe remembers those, in whatever layout it has now."""
    tensors = [value.flatten() for value in recipe.state_dict().values() if isinstance(value, torch.Tensor)]
    magnitudes = {value.max().item() for name, value in saved.items() if name.endswith(".amaxes")}
    assert magnitudes <= {number for tensor in tensors for number in tensor.tolist()}


def assert_trains(module, call, want):
    for _ in range(2):
        y = call()
        assert_near(y, want)
        y.float().square().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in module.parameters())


def test_pickled_weights():
    with torch.serialization.safe_globals([ew.QuantizedWeight]):
        weights = load("weights.pt")
    assert {weight.format for weight in weights.values()} == set(FORMATS)
    for name, weight in weights.items():
        assert weight.format == name.split("-")[0]
        assert_same_bits(weight.dequantize(), EXPECTED[f"weights/{name}"])


@pytest.mark.parametrize(
    "file",
    [f"{kind}.safetensors" for kind in ("shared", "biases", *FORMATS)] + ["biases.pt", "fp8.pt", "int4.pt"],
)
def test_states_of_layers(others, file):
    kind = file.split(".")[0]
    for assign in (False, True):
        layer = other_layer(others, kind)
        layer.load_state_dict(load(f"layers/{file}"), assign=assign)
        assert_gives(layer(X), f"layers/{kind}")


@pytest.mark.parametrize("file", ["delayed.safetensors", "delayed.pt"])
def test_the_state_of_a_layer_that_had_a_delayed_recipe(others, file):
    layer = other_layer(others, "delayed")
    layer.load_state_dict(load(f"layers/{file}"))
    assert_gives(layer(X), "layers/shared")

    for with_histories in (False, True):
        layer = other_layer(others, "delayed").requires_grad_()
        layer.recipe = ew.Recipe("delayed", history=4)
        layer.load_state_dict(load(f"layers/{file}"))
        for name, state in load("layers/delayed.recipes.pt").items() if with_histories else ():
            getattr(layer, name).load_state_dict(state)
            assert_holds(getattr(layer, name), state)
        assert_trains(layer, lambda layer=layer: layer(X), EXPECTED["layers/shared"])


def test_histories_that_were_loaded_first_outlast_a_state_without_any(others):
    layer, states = other_layer(others, "delayed"), load("layers/delayed.recipes.pt")
    layer.recipe = ew.Recipe("delayed", history=4)
    layer.recipe.load_state_dict(states["recipe"])
    layer.load_state_dict(load("layers/delayed.pt"))
    assert_holds(layer.recipe, states["recipe"])


@pytest.mark.parametrize("kind", ["shared", "fp8", "int4"])
def test_pickled_layers(others, kind):
    layer, other = load(f"layers/{kind}.pickle.pt"), other_layer(others, kind)
    assert repr(layer) == repr(other) and layer.recipe is None
    assert_gives(copy.deepcopy(layer)(X), f"layers/{kind}")
    state, y = copy.deepcopy(layer.state_dict()), layer(X)
    layer.load_state_dict(other.state_dict())
    assert_same_bits(layer(X), other(X))
    other.load_state_dict(state)
    assert_same_bits(other(X), y)


def test_a_pickled_layer_with_a_delayed_recipe(others):
    layer, other = load("layers/delayed.pickle.pt"), other_layer(others, "delayed")
    other.recipe = ew.Recipe("delayed", history=4)
    other.load_state_dict(layer.state_dict())
    layer.load_state_dict(copy.deepcopy(layer.state_dict()))
    for name, state in load("layers/delayed.recipes.pt").items():
        assert_holds(getattr(layer, name), state)
    assert_near(other(X), EXPECTED["layers/shared"])
    assert_trains(layer, lambda: layer(X), EXPECTED["layers/shared"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("kind", ["biases", "int4"])
def test_a_distributed_checkpoint(others, kind):
    layer = other_layer(others, kind)
    state = {kind: layer.state_dict()}
    dcp.load(state, checkpoint_id=SAVED / "distributed")
    layer.load_state_dict(state[kind])
    assert_gives(layer(X), f"layers/{kind}")


def step(optimizer):
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.step()


def resume(rank, others):
    pair = dist.new_group([0, 1])
    for member in [rank, rank.within(pair)] if rank.number < 2 else [rank]:
        with member.group(4, len(X), X.shape[1], 2) as ep:
            for kind, saved in load(f"ranks/{member.number}-of-{member.count}.pt").items():
                options = {"quantize": kind} if kind in FORMATS else {}
                layer = ew.MoE.from_pretrained(others / "gpt_oss", layer=0, ep=ep, **options).requires_grad_()
                layer.load_state_dict(saved["layer"])
                y = layer(X)
                assert_matches(y.detach(), saved["y"].double())

                # With gradients of zero, the saved moments alone decide the step.
                optimizer = torch.optim.AdamW(layer.parameters())
                optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))
                assert isinstance(optimizer.state[layer.down_bias]["exp_avg"], ew.ExpertTensor)
                (0 * y).sum().backward()
                step(optimizer)
                want = {name: saved["layer"][name].clone() for name in saved["parameters"]}
                for tensor in want.values():
                    tensor.grad = torch.zeros_like(tensor)
                optimizer = torch.optim.AdamW(want.values())
                optimizer.load_state_dict(saved["optimizer"])
                step(optimizer)
                # Three ranks split their experts differently now.
                ranks = [None] * member.count
                dist.all_gather_object(
                    ranks, {name: tensor.detach() for name, tensor in want.items()}, member.process_group
                )
                for name, got in layer.named_parameters():
                    sharded = isinstance(got, ew.ExpertTensor)
                    whole = torch.cat([each[name] for each in ranks]) if sharded else want[name]
                    torch.testing.assert_close(got.full_tensor() if sharded else got, whole)
                assert not torch.allclose(want["down_bias"], saved["layer"]["down_bias"], atol=0.1)


def test_each_rank_resumes_from_its_own_file(others):
    on_ranks(3, "cpu", resume, others)


RECIPES = {
    "block": {"scaling": "block", "gradients": "e5m2"},
    "current": {"scaling": "current", "power_of_two": True},
    "delayed": {"scaling": "delayed", "history": 4, "margin": 1, "algorithm": "most_recent"},
    "unused": {"scaling": "delayed", "history": 4},
}


@pytest.mark.parametrize("name", RECIPES)
def test_recipes(name):
    state, pickled, loaded = load("recipes.pt")[name], load("recipes.pickle.pt")[name], ew.Recipe(**RECIPES[name])
    assert state["version"] == 2 and repr(pickled) == repr(loaded)
    loaded.load_state_dict(state)
    for recipe in (pickled, loaded):
        assert_holds(recipe, state)
        w = torch.nn.ParameterList([EXPECTED["w"].clone()])
        assert_trains(w, lambda w=w, recipe=recipe: ew.linear(X, w[0], recipe=recipe), X.float() @ w[0].float().T)


def test_histories():
    state, loaded = load("history.pt"), ew.AmaxHistory(length=4, margin=1)
    loaded.load_state_dict(state)
    for history in (loaded, load("history.pickle.pt")):
        assert torch.equal(history.amaxes, state["amaxes"]) and torch.equal(history.multiplier, state["multiplier"])
        assert_same_bits(ew.cast(X, "e5m2", history=history).dequantize(), EXPECTED["history/next"])
        history.update()
        assert torch.equal(history.multiplier, EXPECTED["history/multiplier"])


def test_pickled_casts_and_activations():
    casts = load("casts.pickle.pt")
    assert [cast.format for cast in casts.values()] == ["e5m2", "mxfp8", "nvfp4", "e4m3"]
    for name, cast in (casts | {"transposed": casts["e4m3"].transposed}).items():
        assert_same_bits(cast.dequantize(), EXPECTED[f"casts/{name}"])
    assert load("activations.pickle.pt") == [ew.Activation("relu2"), ew.Activation("swiglu_oai", limit=3.0, alpha=1.5)]


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("file", ["apart.pt", "single.pt"])
def test_states_of_grouped_linears(file, single):
    layout = {"single_grouped_weight": single, "single_grouped_bias": single}
    module = te.GroupedLinear(2, X.shape[1], 16, params_dtype=BF16, device="cpu", **layout)
    module.load_state_dict(load(f"te/{file}"))
    assert_gives(module(X, [3, 5]), "te")
    module.recipe = ew.Recipe("delayed", history=4)
    module.load_state_dict(load(f"te/{file}"))
    assert_trains(module, lambda: module(X, [3, 5]), EXPECTED["te"])


def test_pickled_grouped_linears():
    apart, single = load("te/apart.pickle.pt"), load("te/single.pickle.pt")
    for module in (apart, single):
        module.load_state_dict(copy.deepcopy(module.state_dict()))
    assert apart.recipe is None
    assert_gives(apart(X, [3, 5]), "te")
    assert_holds(single.recipe, load("te/recipe.pt"))
    assert_trains(single, lambda: single(X, [3, 5]), EXPECTED["te"])


@pytest.fixture
def front():
    pytest.importorskip("transformers")
    return pytest.importorskip("expertway.transformers")


def logits(model):
    return model(EXPECTED["ids"]).logits


def test_a_low_bit_model(front, others):
    assert_gives(logits(front.from_pretrained(SAVED / "transformers/int4").float()), "transformers/int4")
    model = front.from_pretrained(others / "qwen3_moe", quantize="int4", group_size=32)
    model.load_state_dict(load("transformers/int4.pt"))
    assert_gives(logits(model.float()), "transformers/int4")


def test_the_state_of_a_model_that_had_a_delayed_recipe(front, others):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(others / "qwen3_moe", experts_implementation="expertway")
    front.set_recipe(model, ew.Recipe("delayed", history=4))
    model.load_state_dict(load("transformers/delayed.pt"))
    recipe = model.model.layers[0].mlp.experts.expertway_recipe
    recipe.load_state_dict(load("transformers/recipe.pt"))
    assert_holds(recipe, load("transformers/recipe.pt"))
    assert_trains(model, lambda: logits(model), EXPECTED["transformers/delayed"])


def test_pickled_models(front, tmp_path):
    import transformers

    version = json.loads((SAVED / "transformers/int4/config.json").read_text())["transformers_version"]
    if transformers.__version__ != version:
        pytest.skip(f"these pickles hold the private state of transformers {version}")
    low_bit, delayed = load("transformers/int4.pickle.pt"), load("transformers/delayed.pickle.pt")
    for model in (low_bit, delayed):
        model.load_state_dict(copy.deepcopy(model.state_dict()))
    low_bit.save_pretrained(tmp_path)
    for model in (low_bit, front.from_pretrained(tmp_path)):
        assert_gives(logits(model.float()), "transformers/int4")
    assert_holds(delayed.model.layers[0].mlp.experts.expertway_recipe, load("transformers/recipe.pt"))
    assert_trains(delayed, lambda: logits(delayed), EXPECTED["transformers/delayed"])
