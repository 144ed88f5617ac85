"""A write into a tensor of a `state_dict` reaches the module, whatever the format of its weights."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load, save
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import expertway as ew
from expertway.nn._held import HeldWeight
from support import two_layers
from support.problems import BF16, Data
from support.reference import assert_same_bits

FORMATS = [
    {},
    *({"quantize": name} for name in ("fp8", "int4", "fp6", "mxfp4")),
    {"quantize": "int4", "zeros": "integer"},
]


def into_each(module, new, write):
    for key, entry in module.state_dict().items():
        write(entry, new[key])


def by_expert(entry, new):
    for index in range(len(entry)):
        entry[index] = new[index]


def in_inference_mode(module, new):
    with torch.inference_mode():
        into_each(module, new, lambda entry, values: entry.data.copy_(values))


def through_files(module, new, folder):
    dcp.save(new, checkpoint_id=folder)
    dcp.load(module.state_dict(), checkpoint_id=folder)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore:Detected an existing checkpoint")
@pytest.mark.parametrize("options", FORMATS, ids=lambda options: "-".join(options.values()) or "bf16")
def test_every_way_to_update_a_layer_reaches_it(tmp_path, device, options):
    folder, x = two_layers.write(tmp_path, 4), Data(device).normal(9, two_layers.H)
    old, new = (ew.MoE.from_pretrained(folder, layer=i, device=device, dtype=BF16, **options) for i in range(2))
    updates = [
        lambda module, state: into_each(module, state, torch.Tensor.copy_),
        lambda module, state: into_each(module, state, lambda entry, values: entry.data.copy_(values)),
        lambda module, state: into_each(module, state, by_expert),
        lambda module, state: through_files(module, state, tmp_path / "saved"),
        in_inference_mode,
        set_model_state_dict,
        # A wrapper puts a prefix before every key.
        lambda module, state: set_model_state_dict(torch.compile(module), state),
    ]
    for update in updates:
        layer = copy.deepcopy(old)
        update(layer, get_model_state_dict(new))
        assert_same_bits(layer(x), new(x))
    assert not torch.equal(old(x), new(x))


def held(*shape, seed=0, format="int4", device="cpu"):
    return nn.Sequential(HeldWeight(ew.quantize(Data(device, seed=seed).normal(*shape), format)))


@pytest.mark.parametrize("shape", [(16, 64), (3, 16, 64)])
def test_a_write_changes_only_its_own_part_of_the_weight_as_it_is_now(device, shape):
    module, other = held(*shape, device=device), held(*shape, seed=1, device=device)
    stale = module.state_dict()
    module.load_state_dict(other.state_dict())
    stale["0.scales"].copy_(2 * other.state_dict()["0.scales"])
    want = other.state_dict() | {"0.scales": stale["0.scales"]}
    assert_same_bits(
        module[0].weight.dequantize().cpu(), ew.QuantizedWeight.from_state_dict(want, prefix="0.").dequantize()
    )


@pytest.mark.cpu
def test_a_write_of_another_format_is_refused():
    module, other = held(16, 64, format="fp6_e3m2"), held(16, 64, format="fp6_e2m3")
    with pytest.raises(ValueError, match=r"`0\.header` was given format 3, but the module's weight has 2"):
        into_each(module, other.state_dict(), torch.Tensor.copy_)


@pytest.mark.cpu
def test_copies_of_a_state_are_plain_tensors_that_leave_the_module_alone():
    module, file = held(3, 16, 64), io.BytesIO()
    state, want = module.state_dict(), module[0].weight.dequantize()
    torch.save(state, file)
    clones = {key: entry.clone() for key, entry in state.items()}
    for copies in (torch.load(io.BytesIO(file.getvalue())), load(save(state)), copy.deepcopy(state), clones):
        assert all(type(entry) is torch.Tensor and torch.equal(entry, state[key]) for key, entry in copies.items())
        copies["0.scales"].zero_()
    assert_same_bits(module[0].weight.dequantize(), want)


@pytest.mark.parametrize("quantize", ["fp8", "int4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_state_with_a_scale_that_is_not_finite_is_refused(tmp_path, device, quantize, value):
    layer = ew.MoE.from_pretrained(two_layers.write(tmp_path, 4), layer=0, device=device, dtype=BF16, quantize=quantize)
    state, x = copy.deepcopy(layer.state_dict()), Data(device).normal(9, two_layers.H)
    key, want = "down_scales" if quantize == "fp8" else "down.scales", layer(x)
    state[key][2, 0, 0] = value
    with pytest.raises(ValueError, match=f"`{key}` .* must be finite"):
        layer.load_state_dict(state)
    assert_same_bits(layer(x), want)
