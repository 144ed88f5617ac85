"""Scales that are NaN or infinite, and weights that would be quantised to hide such a value, are refused."""

import math
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import expertway as ew
import expertway.torchao as tiled
from support.checkpoints import BLOCK, CONFIG, make_fp8, make_tensors, write
from support.low_bit import ACT_ORDER, FP6, INT4, MXFP4, Kind, assert_equal, random_parts
from support.packed_checkpoints import awq, compressed, gptq, make_int4, make_mxfp4
from support.problems import BF16, F16, F32, Data
from support.quantized import E4M3
from support.reference import assert_same_bits

Weight, E8M0 = ew.QuantizedWeight, torch.float8_e8m0fnu
BAD = pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
UP = BLOCK + "experts.2.up_proj."


def poison(tensor, value, place=None):
    """Changes one element, by default the last, and returns how an error describes it. E8M0 has only NaN."""
    place = [size - 1 for size in tensor.shape] if place is None else place
    if tensor.element_size() == 1:
        tensor.view(torch.uint8)[tuple(place)], value = 255, math.nan
    else:
        tensor[tuple(place)] = value
    return re.escape(f"is {'NaN' if math.isnan(value) else value} at {place}")


CHECKPOINTS = {
    "fp8": (make_fp8, UP + "weight_scale_inv"),
    "fp8-shared": (make_fp8, BLOCK + "shared_experts.down_proj.weight_scale_inv"),
    "fp8-bf16": (lambda: make_fp8(scale_dtype=BF16), UP + "weight_scale_inv"),
    "fp8-e8m0": (lambda: make_fp8(scale_dtype=E8M0), UP + "weight_scale_inv"),
    "fp8-whole": (lambda: make_fp8(block=None), UP + "weight_scale_inv"),
    "gptq": (lambda: make_int4(gptq()), UP + "scales"),
    "gptq-shared": (lambda: make_int4(gptq(desc_act=True)), BLOCK + "shared_experts.down_proj.scales"),
    "awq": (lambda: make_int4(awq()), UP + "scales"),
    "compressed": (lambda: make_int4(compressed(), scale_dtype=F32), UP + "weight_scale"),
    "mxfp4": (make_mxfp4, BLOCK + "experts.gate_up_proj_scales"),
}


def bad_checkpoint(folder, kind, value):
    make, name = CHECKPOINTS[kind]
    config, tensors, _ = make()
    message = f"`{name}` {poison(tensors[name], value)}, but scales must be finite"
    return write(folder, config, tensors), message


@BAD
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_layer_is_refused(tmp_path, kind, value):
    folder, message = bad_checkpoint(tmp_path, kind, value)
    for format in (None, "int4") if kind.startswith("fp8") else (None,):
        with pytest.raises(ew.Error, match=message):
            ew.MoE.from_pretrained(folder, layer=1, quantize=format)


@pytest.mark.parametrize("kind", ["fp8", "gptq", "mxfp4"])
def test_the_command_line_refuses_it_too(tmp_path, kind):
    folder, message = bad_checkpoint(tmp_path, kind, math.inf)
    command = [sys.executable, "-m", "expertway", "run", "--model", folder, "--layer", "1", "--device", "cpu"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and re.search(message, done.stderr), done.stderr


LOW_BIT = pytest.mark.parametrize(
    ("kind", "part"),
    [*((kind, "scales") for kind in (INT4, ACT_ORDER, Kind("int4", 32, scale_dtype=F32), FP6, MXFP4)), (INT4, "zeros")],
    ids=str,
)


def bad_parts(kind, part, value):
    parts = random_parts(Data("cpu").generator, kind, 3, 8, 256)
    return parts, poison(getattr(parts, part), value, [1, 5, 0])


@BAD
@LOW_BIT
def test_a_low_bit_constructor_refuses(device, kind, part, value):
    parts, found = bad_parts(kind, part, value)
    with pytest.raises(ValueError, match=f"^`{part}` {found}, but must be finite"):
        parts.weight(device)


@LOW_BIT
def test_a_pickle_opens_and_its_state_is_refused_until_repaired(kind, part):
    parts, found = bad_parts(kind, part, math.nan)
    w = pickle.loads(pickle.dumps(parts.unchecked_weight()))
    assert_equal(w.dequantize(F32), parts.values())
    state = w.state_dict(prefix="down.")
    repair = "byte of 255 in that tensor with 0" if kind == MXFP4 else re.escape("nan_to_num_(0, 0, 0)")
    with pytest.raises(ValueError, match=f"^`down.{part}` {found}.*{repair}"):
        Weight.from_state_dict(state, prefix="down.")
    bad = state[f"down.{part}"]
    bad.masked_fill_(bad == 255, 0) if kind == MXFP4 else bad.nan_to_num_(0, 0, 0)
    got, sound = Weight.from_state_dict(state, prefix="down.").dequantize(F32), parts.values().isfinite()
    assert got.isfinite().all()
    assert_equal(got[sound], parts.values()[sound])


@BAD
def test_an_fp8_pickle_opens_and_its_state_is_refused(device, value):
    w = ew.quantize(Data(device).weights(2, 144, 144), "fp8")
    found = poison(w.scales, value)
    state = pickle.loads(pickle.dumps(w)).state_dict(prefix="down.")
    with pytest.raises(ValueError, match=f"^`down.scales` {found}.*nan_to_num_"):
        Weight.from_state_dict({name: tensor.to(device) for name, tensor in state.items()}, prefix="down.")


@BAD
@pytest.mark.parametrize("dtype", [F32, F16, E8M0], ids=str)
def test_the_fp8_constructor_refuses_on_the_cpu(dtype, value):
    scales = torch.ones(2, 2).to(dtype)
    found = poison(scales, value)
    with pytest.raises(ValueError, match=f"^`scales` {found}"):
        Weight.fp8(torch.ones(144, 144).to(E4M3), scales)


@pytest.mark.cuda
def test_the_fp8_constructor_never_waits_for_the_gpu():
    data, scales = torch.ones(16, 16).to(E4M3).cuda(), torch.full((1, 1), math.nan).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        w = Weight.fp8(data, scales)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert w.dequantize().isnan().all()


@BAD
@pytest.mark.parametrize("which", [0, 1], ids=["scale", "zero"])
def test_torchaos_layout_is_refused(value, which):
    w = ew.quantize(Data("cpu").weights(8, 1024), "int4")
    packed, scales_and_zeros, group_size = tiled.export(w)
    found = poison(scales_and_zeros, value, [3, 2, which])
    with pytest.raises(ValueError, match=f"^`scales_and_zeros` {found}"):
        tiled.load(packed, scales_and_zeros, group_size)
    pytest.importorskip("torchao")
    tensor = w.to_torchao()
    found = poison(tensor.scale_and_zero, value, [3, 2, which])
    with pytest.raises(ValueError, match=f"^`weight.scale_and_zero` {found}"):
        Weight.from_torchao(tensor)


@BAD
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_quantize_refuses_in_the_same_words_for_fp8(device, dtype, value):
    weight = Data(device, dtype).weights(3, 144, 272, transposed=True)
    found = poison(weight[1], value, [130, 200])
    for format in ("fp8", "int4"):
        with pytest.raises(ValueError, match=f"^in expert 1, `weight` {found}, but must be finite$"):
            ew.quantize(weight, format)
        with pytest.raises(ValueError, match=f"^`weight` {found}, but must be finite$"):
            ew.quantize(weight[1], format)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_the_extremes_of_a_type_have_finite_fp8_scales(device, dtype):
    limits = torch.finfo(dtype)
    weight = torch.tensor([limits.max, -limits.max, limits.tiny * limits.eps, 0], dtype=dtype).to(device)
    assert ew.quantize(weight.view(4, 1, 1).repeat(1, 16, 16), "fp8").scales.isfinite().all()


@BAD
def test_a_layer_is_not_quantised_to_fp8(tmp_path, device, value):
    tensors = make_tensors()
    found = poison(tensors[BLOCK + "experts.2.down_proj.weight"], value)
    with pytest.raises((ew.Error, ValueError), match=f"expert 2.*{found}"):
        ew.MoE.from_pretrained(write(tmp_path, CONFIG, tensors), layer=1, quantize="fp8", device=device)


def round_trip(weight):
    return ew.quantize(weight, "fp8").dequantize()


def check_overflow_shows(run, weight):
    """`run` reads `weight`."""
    want = round_trip(weight)
    assert_same_bits(run(), want)
    for value in (math.inf, -math.inf, math.nan):
        weight[1, 130, 7] = value
        got = run()
        assert got[1].isnan().all()
        assert_same_bits(got[0], want[0])


@pytest.mark.parametrize("how", ["compile", "make_fx"])
def test_traced_code_gives_nan_where_it_cannot_refuse(device, fresh_compiler, how):
    weight = Data(device).weights(2, 144, 144)
    if how == "compile":
        traced = torch.compile(round_trip, fullgraph=True, backend="aot_eager")
    else:
        traced = make_fx(round_trip)(weight)
    check_overflow_shows(lambda: traced(weight), weight)


@pytest.mark.cuda
def test_a_cuda_graph_gives_nan_where_it_cannot_refuse():
    weight, graph = Data("cuda").weights(2, 144, 144), torch.cuda.CUDAGraph()
    round_trip(weight)
    with torch.cuda.graph(graph):
        got = round_trip(weight)
    check_overflow_shows(lambda: graph.replay() or got, weight)


def test_weights_without_values_are_quantised_and_wrapped():
    real = torch.ones(2, 144, 144)
    assert ew.quantize(real.to("meta"), "fp8").scales.shape == (2, 2, 2)
    assert ew.quantize(real[:, :0], "fp8").shape == (2, 0, 144)
    w = ew.quantize(real, "fp8")
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert ew.quantize(real, "fp8").shape == Weight.fp8(w.data, w.scales).shape == real.shape
