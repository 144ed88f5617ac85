"""A module's `state_dict()` holds the histories of its recipes."""

import copy
import importlib
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, load_file, save
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import expertway as ew
from expertway import te
from expertway.nn import _recipe_state
from support import checkpoints
from support.problems import BF16, Data
from support.ranks import on_ranks
from support.reference import assert_same_bits

KEYS = ["moe.recipe.amax_history", "moe.shared_recipe.amax_history", "linear.recipe.amax_history"]


class Model(nn.Module):
    def __init__(self, folder, scaling="delayed", device="cpu", **options):
        super().__init__()
        torch.manual_seed(0)
        self.moe = ew.MoE.from_pretrained(folder, layer=1, device=device).requires_grad_()
        self.linear = te.GroupedLinear(2, checkpoints.H, 16, params_dtype=BF16, device=device)
        self.moe.recipe, self.linear.recipe = (scaling and ew.Recipe(scaling, **options) for _ in range(2))

    def forward(self, x):
        return self.linear(self.moe(x), [3, 5])

    def histories(self):
        recipes = self.moe.recipe, self.moe.shared_recipe, self.linear.recipe
        return torch.stack([recipe.amax_history.cpu() for recipe in recipes])


@pytest.fixture
def folder(tmp_path):
    return checkpoints.write(tmp_path)


def step(model, seed=0, device="cpu"):
    model.zero_grad()
    y = model(Data(device, seed=seed).normal(8, checkpoints.H))
    y.float().square().sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01, foreach=False).step()
    return y.detach()


def test_a_resume_changes_no_bit(folder, device):
    model, resumed, forgetful = (Model(folder, device=device) for _ in range(3))
    for seed in range(3):
        step(model, seed, device)
    state = load(save(model.state_dict()))
    assert {key for key in state if "recipe" in key} == set(KEYS) and all(state[key].any() for key in KEYS)
    resumed.load_state_dict(state)
    forgetful.load_state_dict({key: value for key, value in state.items() if key not in KEYS})
    for seed in (3, 4):
        want = step(model, seed, device)
        assert_same_bits(step(resumed, seed, device), want)
        assert_same_bits(step(forgetful, seed, device), want)
    assert_same_bits(resumed.histories(), model.histories())


@pytest.mark.parametrize("scaling", [None, "block", "current"])
def test_states_load_strictly_with_or_without_a_history(folder, scaling):
    delayed, other = Model(folder), Model(folder, scaling)
    assert delayed.state_dict().keys() - other.state_dict().keys() == set(KEYS)
    assert not any("recipe" in key for key in other.state_dict())
    step(delayed)
    other.load_state_dict(delayed.state_dict())
    assert_same_bits(other.moe.down, delayed.moe.down)
    delayed.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*moe\.other\.amax_history"):
        other.load_state_dict(other.state_dict() | {"moe.other.amax_history": torch.zeros(8, 4)})


def test_a_history_of_another_length_loads_and_a_misshapen_one_is_named(folder):
    saved, model = Model(folder, history=2), Model(folder)
    step(saved)
    model.load_state_dict(saved.state_dict())
    assert_same_bits(model.histories()[..., 0], saved.histories()[..., 0])
    with pytest.raises(RuntimeError, match=r"`linear.recipe.amax_history` has shape \[3\]"):
        model.load_state_dict(saved.state_dict() | {KEYS[2]: torch.zeros(3)})


def test_a_shared_recipe_is_saved_by_safetensors(folder):
    model = Model(folder)
    model.linear.recipe = model.moe.shared_recipe = model.moe.recipe
    step(model)
    state = load(save(model.state_dict()))
    for key in KEYS:
        assert_same_bits(state[key], model.moe.recipe.amax_history)


def test_copies_save_and_load_their_own_recipes(folder):
    model = Model(folder)
    fresh = copy.deepcopy(model.state_dict())
    step(model)
    _recipe_state.attach(model.linear, "recipe")
    assert len(model.linear._state_dict_hooks) == len(model.linear._load_state_dict_pre_hooks) == 1
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).half()):
        assert_same_bits(torch.stack([other.state_dict()[key] for key in KEYS]), model.histories())
        other.load_state_dict(fresh, assign=True)
        assert not other.histories().any() and model.histories().any()


def wrapped(wrapper, model):
    if wrapper == "ddp":
        return DistributedDataParallel(model)
    if wrapper == "fsdp":
        mesh = init_device_mesh("cpu", (2,))
        return [fully_shard(module, mesh=mesh) for module in (model.moe, model.linear, model)][-1]
    return torch.compile(model, backend="eager") if wrapper == "compile" else model


def checkpoint_and_resume(rank, folder):
    for wrapper in (None, "ddp", "fsdp", "compile"):
        models = Model(folder), Model(folder), Model(folder, None)
        saved, resumed, plain = (wrapped(wrapper, model) for model in models)
        # Compiling would only take time.
        running = models if wrapper == "compile" else (saved, resumed)
        own = rank.number if wrapper in ("ddp", "fsdp") else 0
        step(running[0], own)
        dcp.save(get_model_state_dict(saved), checkpoint_id=folder / str(wrapper))
        state = get_model_state_dict(resumed)
        assert state.keys() >= set(KEYS)
        dcp.load(state, checkpoint_id=folder / str(wrapper))
        set_model_state_dict(resumed, state)
        # Off Hopper only weights are cast, so the ranks' histories agree.
        assert_same_bits(models[1].histories(), models[0].histories())
        assert_same_bits(step(running[1], 2 + own), step(running[0], 2 + own))

        full = StateDictOptions(full_state_dict=True)
        set_model_state_dict(plain, get_model_state_dict(saved))
        set_model_state_dict(resumed, get_model_state_dict(plain))
        set_model_state_dict(resumed, get_model_state_dict(saved, options=full), options=full)
        assert_same_bits(step(running[1], 4 + own), step(running[0], 4 + own))


def test_distributed_checkpoints_under_each_wrapper(folder):
    on_ranks(2, "cpu", checkpoint_and_resume, folder)


def test_a_transformers_model(tmp_path):
    pytest.importorskip("transformers")
    tiny_model = importlib.import_module("test_transformers_models").tiny_model
    (model, tokens), (other, _) = (tiny_model("gpt_oss", "cpu", BF16) for _ in range(2))
    plain = model.state_dict()
    for scaling in ("block", "delayed", "delayed"):
        ew.transformers.set_recipe(model, scaling)
    want, state = model(tokens).logits, model.state_dict()
    keys = state.keys() - plain.keys()
    assert keys == {f"model.layers.{layer}.mlp.experts.expertway_recipe.amax_history" for layer in range(2)}
    assert get_model_state_dict(model).keys() == state.keys()
    model.load_state_dict(plain)
    for scaling in (None, "block", "delayed"):
        ew.transformers.set_recipe(other, scaling)
        other.load_state_dict(state)
    model.save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    for key in keys:
        assert state[key].any()
        assert_same_bits(other.state_dict()[key], state[key])
        assert_same_bits(stored[key], state[key])
    reloaded = type(model).from_pretrained(tmp_path, experts_implementation="expertway")
    ew.transformers.set_recipe(reloaded, "delayed")
    assert_same_bits(reloaded(tokens).logits, want)
