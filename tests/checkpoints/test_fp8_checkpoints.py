"""`ew.MoE` with FP8 experts: what it reads from a checkpoint, what it computes, and what it refuses."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load, save

import expertway as ew
from support import quantized
from support.checkpoints import BLOCK, E, assert_holds_layer_1, decoded_state, make_fp8, write
from support.problems import BF16, F16, F32, Data
from support.quantized import E4M3, decode, random_blocks
from support.ranks import on_ranks
from support.reference import assert_same_bits

UP = BLOCK + "experts.2.up_proj.weight"


def load_layer(folder, config, tensors, **options):
    return ew.MoE.from_pretrained(write(folder, config, tensors), layer=1, **options)


def assert_computes(layer, x):
    y, routing = layer(x, return_routing=True)
    ids, topk_weights = ew.route(routing.logits, 2, score="sigmoid", bias=layer.correction_bias, groups=2, scale=2.5)
    state = decoded_state(layer)
    want = quantized.experts(x, ids, topk_weights, state["gate_up"], state["down"])
    slots = torch.zeros_like(ids[:, :1]), torch.ones(len(x), 1)
    quantized.assert_matches(y, want + quantized.experts(x, *slots, state["shared_gate_up"], state["shared_down"]))


@pytest.mark.parametrize(
    ("options", "block_rows"),
    [
        ({"inner": 256}, (128, 128)),
        ({"inner": 192}, (64, 128)),
        ({"inner": 80}, (16, 128)),
        ({"inner": 160, "scale_dtype": BF16}, (32, 128)),
        ({"inner": 144, "scale_dtype": torch.float8_e8m0fnu, "scale_fmt": "ue8m0"}, (16, 128)),
        ({"inner": 128, "block": (64, 256)}, (64, 64)),
        ({"inner": 384, "block": (256, 256)}, (128, 128)),
        ({"inner": 96, "block": (48, 128)}, (16, 16)),
        ({"inner": 160, "block": None}, (32, 128)),
        ({"inner": 80, "block": (1, 512)}, (1, 1)),
        ({"inner": 80, "block": (24, 512)}, (1, 1)),
    ],
    ids=str,
)
def test_weights_stay_fp8_and_keep_their_values(tmp_path, options, block_rows):
    config, tensors, plain = make_fp8(**options)
    layer = ew.MoE.from_pretrained(write(tmp_path, config, tensors, sharded=True), layer=1, dtype=F32)
    assert layer._block_rows == dict(
        zip(("gate_up", "down", "shared_gate_up", "shared_down"), 2 * block_rows, strict=True)
    )
    assert {layer.gate_up.dtype, layer.down.dtype, layer.shared_down.dtype} == {E4M3}
    assert_holds_layer_1(layer, plain)


@pytest.mark.parametrize(
    ("options", "format"),
    [
        ({"block": (32, 32)}, "fp8"),
        ({"block": (32, 32), "scale_dtype": torch.float8_e8m0fnu}, "mxfp8"),
        ({"block": (128, 64), "scale_dtype": torch.float8_e8m0fnu}, "fp8"),
        ({"block": (1, 128), "scale_dtype": F16, "inner": 144}, "fp8"),
        ({"block": (24, 96), "scale_dtype": BF16, "inner": 144}, "fp8"),
        ({"inner": 72}, "fp8"),
    ],
    ids=str,
)
def test_finer_blocks_and_odd_sizes_are_packed_and_keep_their_values(tmp_path, options, format):
    config, tensors, plain = make_fp8(**options)
    layer = load_layer(tmp_path, config, tensors, dtype=F32)
    assert layer.gate_up.weight.format == layer.shared_down.weight.format == format
    assert_holds_layer_1(layer, plain)


def test_the_scales_of_static_activations_are_not_needed(tmp_path):
    config, tensors, plain = make_fp8(block=None, activation_scheme="static")
    tensors = {name.removesuffix("_inv"): tensor for name, tensor in tensors.items()}
    tensors |= {name.replace("weight_", "input_"): torch.ones(()) for name in tensors if name.endswith("_scale")}
    assert_holds_layer_1(load_layer(tmp_path, config, tensors, dtype=F32), plain)


@pytest.mark.parametrize(
    ("left_out", "fp8"), [("shared_experts", ["gate_up", "down"]), ("experts.2.up_proj", ["down", "shared_down"])]
)
def test_a_projection_that_is_not_all_fp8_is_decoded(tmp_path, left_out, fp8):
    config, tensors, plain = make_fp8()
    tensors = {name: tensor for name, tensor in tensors.items() if left_out not in name}
    tensors |= {name: tensor for name, tensor in plain.items() if left_out in name}
    router, scales = random_blocks(torch.Generator().manual_seed(0), (E, 272))
    tensors |= {BLOCK + "gate.weight": router, BLOCK + "gate.weight_scale_inv": scales}
    layer = load_layer(tmp_path, config, tensors, dtype=F32)
    assert [name for name in ("router", "gate_up", "down", "shared_down") if getattr(layer, name).dtype == E4M3] == fp8
    assert_holds_layer_1(layer, plain | {BLOCK + "gate.weight": decode(router, scales).float()})
    assert_computes(layer, Data("cpu", F32).normal(9, 272))


def partly_fp8(folder, **options):
    config, tensors, plain = make_fp8()
    tensors = {name: tensor for name, tensor in tensors.items() if "down_proj" not in name}
    tensors |= {name: tensor for name, tensor in plain.items() if "down_proj" in name}
    return load_layer(folder, config, tensors, dtype=F32, **options)


def test_a_state_that_quantised_a_decoded_projection_again_loads(tmp_path):
    """Version 0.1.0 did so under `quantize="fp8"`."""
    config, _, plain = make_fp8()
    old, layer = load_layer(tmp_path, config, plain, quantize="fp8"), partly_fp8(tmp_path, quantize="fp8")
    assert layer.gate_up_scales.shape != old.gate_up_scales.shape
    layer.load_state_dict(old.state_dict())
    torch.testing.assert_close(decoded_state(layer), decoded_state(old), rtol=0, atol=0)


def test_a_refused_state_leaves_a_partly_fp8_layer_as_it_was(tmp_path):
    layer = partly_fp8(tmp_path)
    before = {name: tensor.clone() for name, tensor in decoded_state(layer).items()}
    for change in ({"gate_up": before["gate_up"][:, :16]}, {"shared_down": before["shared_down"].to(E4M3)}):
        with pytest.raises(TypeError, match="load both layers with the same `quantize`"):
            layer.load_state_dict(before | change)
        assert layer.gate_up.dtype == E4M3
        torch.testing.assert_close(decoded_state(layer), before, rtol=0, atol=0)


def test_a_state_with_both_projections_decoded_loads_into_a_partly_fp8_layer(tmp_path):
    """Version 0.1.0 held such a checkpoint decoded."""
    layer = partly_fp8(tmp_path, input_format="fp8")
    assert (layer.gate_up.dtype, layer.shared_gate_up.dtype) == (E4M3, E4M3)
    old = {name: 2 * tensor.float() for name, tensor in decoded_state(layer).items()}
    layer.load_state_dict(old)
    assert (layer.state_dict().keys(), layer.input_format) == (old.keys(), None)
    for name, tensor in layer.state_dict().items():
        assert_same_bits(tensor, old[name])
    assert_computes(layer, Data("cpu", F32).normal(9, 272))


def fused(inner, apart=False, inputs_first=False):
    """A config and tensors in the form that transformers 5 holds, and the decoded weights."""
    generator, halves = torch.Generator().manual_seed(0), 2 if apart else 1
    gate_up = [random_blocks(generator, (E, 2 * inner // halves, 272)) for _ in range(halves)]
    down = [random_blocks(generator, (E, 272, inner))]
    tensors, want = {BLOCK + "gate.weight": torch.zeros(E, 272)}, {"router": torch.zeros(E, 272)}
    for name, pieces in (("gate_up", gate_up), ("down", down)):
        want[name] = torch.cat([decode(*piece) for piece in pieces], dim=1).float()
        for suffix, parts in zip(("", "_scale_inv"), zip(*pieces, strict=True), strict=True):
            tensor = torch.cat(parts, dim=1)
            tensors[f"{BLOCK}experts.{name}_proj{suffix}"] = tensor.mT.contiguous() if inputs_first else tensor
    router = dict.fromkeys(("n_group", "topk_group", "routed_scaling_factor"))
    return make_fp8(inner=inner)[0] | router | {"model_type": "qwen3_vl_moe"}, tensors, want


@pytest.mark.parametrize("inputs_first", [False, True])
@pytest.mark.parametrize(("inner", "apart"), [(256, False), (144, False), (144, True), (48, True)])
def test_fused_weights_in_either_order(tmp_path, inner, apart, inputs_first):
    config, tensors, want = fused(inner, apart, inputs_first)
    layer = load_layer(tmp_path, config, tensors, dtype=F32)
    assert layer.gate_up.dtype == E4M3
    torch.testing.assert_close(decoded_state(layer), want, rtol=0, atol=0)


def test_fused_scales_that_fit_two_layouts_are_refused(tmp_path):
    with pytest.raises(ew.Error, match="does not show whether gate and up, of 80 rows each"):
        load_layer(tmp_path, *fused(80)[:2])


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"block": (128, 48)}, {}, r"`weight_block_size` in config.json is \[128,48\], but FP8 in blocks that"),
        ({"weight_block_size": [0, 0]}, {}, "`weight_block_size`"),
        ({"weight_block_size": [64, 128]}, {}, r"has shape \[1, 3\], but .* block size make it \[2, 3\]"),
        ({"weight_block_size": None}, {}, r"has shape \[1, 3\]"),
        ({"fmt": "e5m2"}, {}, '`fmt` in config.json is "e5m2"'),
        ({"activation_scheme": "smooth"}, {}, "`activation_scheme`"),
        ({}, {UP + "_scale_inv": None}, f"there is no `{UP}_scale_inv`"),
        ({}, {UP + "_scale_inv": torch.ones(3, 1)}, r"has shape \[3, 1\]"),
        ({}, {UP + "_scale_inv": torch.ones(1, 3).to(E4M3)}, "_scale_inv` is F8_E4M3"),
        ({}, {UP: torch.ones(80, 272)}, "weight_scale_inv` has no known role"),
        ({}, {UP: torch.ones(80, 272).to(torch.float8_e5m2)}, "is F8_E5M2"),
        ({}, {UP: torch.ones(80, 272, dtype=torch.uint8)}, "is U8"),
        ({}, {BLOCK + "gate.e_score_correction_bias": torch.ones(E).to(E4M3)}, "bias` is F8_E4M3"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(tmp_path, options, changes, message):
    config, tensors, _ = make_fp8(**options)
    tensors = {name: tensor for name, tensor in (tensors | changes).items() if tensor is not None}
    with pytest.raises(ew.Error, match=message):
        load_layer(tmp_path, config, tensors)


@pytest.fixture
def layer(tmp_path, device):
    return load_layer(tmp_path, *make_fp8()[:2], device=device)


def test_the_layer_matches_float64_and_compiles(layer, device):
    x = Data(device).normal(50, 272)
    layer.warm_up()
    assert_computes(layer, x)
    assert_same_bits(torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")(x), layer(x))
    assert_computes(layer.half(), x.half())


def test_casts_of_the_module_leave_data_and_scales_alone(layer, device):
    want = save({name: tensor.cpu() for name, tensor in layer.named_buffers()})
    torch.nn.Sequential(layer).half().to("cpu", F32).type(F16).to(device, BF16)
    assert {tensor.device.type for tensor in layer.state_dict().values()} == {device}
    assert save({name: tensor.cpu() for name, tensor in layer.named_buffers()}) == want


def test_a_state_dict_carries_the_layer_but_not_into_another_format(layer, tmp_path, device):
    x, other = Data(device).normal(9, 272), copy.deepcopy(layer).to("meta").to_empty(device=device)
    other.load_state_dict(load(save(layer.state_dict())))
    assert_same_bits(other(x), layer(x))
    config, _, plain = make_fp8()
    wide = load_layer(tmp_path / "wide", config, plain)
    for target, source in ((wide, layer), (layer, wide)):
        with pytest.raises(TypeError, match=r"`gate_up` is torch.*, but the layer's is"):
            target.load_state_dict(source.state_dict(), strict=False)


def test_gradients_pass_frozen_experts(layer, tmp_path, device):
    config, _, plain = make_fp8()
    x, exact = Data(device).normal(20, 272).requires_grad_(), load_layer(tmp_path / "wide", config, plain)
    assert [name for name, _ in layer.requires_grad_().named_parameters()] == ["router"]
    layer(x).backward(x.detach())
    wide_x = x.detach().cpu().float().requires_grad_()
    exact.requires_grad_()(wide_x).backward(wide_x.detach())
    for got, want in ((x.grad, wide_x.grad), (layer.router.grad, exact.router.grad)):
        assert (got.cpu() - want).norm() < (0.02 if device == "cpu" else 0.125) * want.norm()
    with pytest.raises(TypeError, match="the layer's are FP8"):
        layer.recipe = ew.Recipe("block")


def test_a_16_bit_checkpoint_is_quantised_on_request(tmp_path, device):
    wide = ew.MoE.from_pretrained(write(tmp_path), layer=1, device=device)
    layer = ew.MoE.from_pretrained(tmp_path, layer=1, device=device, quantize="fp8")
    state = decoded_state(layer)
    for name in ("gate_up", "down", "shared_gate_up", "shared_down"):
        assert_same_bits(state[name], ew.quantize(getattr(wide, name), "fp8").dequantize(F32).cpu())
    assert_same_bits(layer.router, wide.router)
    assert_computes(layer, Data(device).normal(9, 32))


def test_quantize_keeps_fp8_as_it_is_and_refuses_odd_sizes(tmp_path):
    config, tensors, plain = make_fp8()
    assert_holds_layer_1(load_layer(tmp_path, config, tensors, quantize="fp8", dtype=F32), plain)
    config, _, plain = make_fp8(inner=72)
    with pytest.raises(ValueError, match="multiples of 16, but the layer's are 272 and 72"):
        load_layer(tmp_path, config, plain, quantize="fp8")


def on_a_rank(rank, folder):
    group = rank.group(E, 20, 272, 2)
    layer = ew.MoE.from_pretrained(folder, layer=1, ep=group)
    alone = ew.MoE.from_pretrained(folder, layer=1, device=rank.device)
    layer.warm_up()
    own = slice(group.local_experts.start, group.local_experts.stop)
    for name in ("gate_up", "down"):
        assert_same_bits(decoded_state(layer)[name], decoded_state(alone)[name][own])
    x = Data(rank.device, seed=rank.number).normal([20, 0, 5][rank.number], 272)
    want, whole = alone(x, return_routing=True)
    torch.distributed.barrier()
    y, routing = layer(x, return_routing=True)
    quantized.assert_matches(y, want.double())
    assert torch.equal(routing.counts, whole.counts)


def test_a_rank_reads_only_its_own_experts(tmp_path, device):
    on_ranks(3, device, on_a_rank, write(tmp_path, *make_fp8()[:2]))


def test_the_command_line_runs_the_decoded_layer(tmp_path):
    options = ["--model", write(tmp_path, *make_fp8()[:2]), "--layer", "1", "--device", "cpu", "--tokens", "4"]
    printed = subprocess.check_output([sys.executable, "-m", "expertway", "run", "--json", *options], timeout=60)
    report = json.loads(printed)
    assert report["check"]["matches"] and "decoded from FP8" in report["model"]
