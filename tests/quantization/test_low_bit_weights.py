"""Making, holding and saving low-bit weights."""

import copy
import io
import math
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save
from torch._subclasses import FakeTensorMode

import expertway as ew
from support import quantized
from support.low_bit import (
    ACT_ORDER,
    FP6,
    INT4,
    KINDS,
    MXFP4,
    NVFP4,
    Kind,
    Parts,
    assert_equal,
    assert_same_state,
    float_values,
    from_stream,
    random_layer,
    random_parts,
    random_weight,
)
from support.problems import BF16, F16, F32, Data, draw
from support.reference import assert_same_bits, assert_within

Weight, TESTS = ew.QuantizedWeight, Path(__file__).parents[1]
ZEROS = ["symmetric", "integer", "float"]
SAMPLES = ["fp8", *(f"int4-{name}" for name in (*ZEROS, "reordered")), "fp6_e3m2", "fp6_e2m3", "mxfp4"]
SAMPLES += ["nvfp4", "mxfp8", "int8-integer", "fp8-groups", "fp8-channel"]


def documented_values(state):
    """What a `state_dict` stands for according to the manual, in float64."""
    version, format, _, experts, outputs, inputs, block, zeros, reordered = state["header"].tolist()
    assert version == 1
    if format == 0:
        values = quantized.decode(state["codes"], state["scales"], (block, 128))
    else:
        name = ["int4", "fp6_e3m2", "fp6_e2m3", "mxfp4", "nvfp4", "mxfp8", "int8", "fp8"][format - 1]
        kind = Kind(name, block or -1, ZEROS[zeros])
        others = state["zeros"] if zeros else None, state["groups"] if reordered else None, state.get("global_scales")
        values = Parts(kind, from_stream(state["codes"], kind.bits), state["scales"], *others).values()
    assert values.shape == ((experts,) if experts else ()) + (outputs, inputs)
    return values


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("group_size", [32, 96, None, -1])
@pytest.mark.parametrize(
    ("format", "zeros"), [*(("int4", zeros) for zeros in ZEROS), *(("int8", zeros) for zeros in ZEROS[:2])]
)
def test_integers_are_rounded_to_a_grid_that_spans_each_group(format, zeros, group_size, dtype):
    steps, default = (15, 128) if format == "int4" else (255, 328)
    weight = Data("cpu", dtype).normal(2, 5, 328)
    weight[0, 1], weight[0, 2] = 0, weight[0, 2].abs() + 1
    w = ew.quantize(weight, format, group_size=group_size, zeros=zeros)
    assert (w.format, w.shape, w.dtype, w.state_dict()["scales"].dtype) == (format, weight.shape, dtype, dtype)
    size = {None: default, -1: 328}.get(group_size, group_size)
    for got, group in zip(w.dequantize(F32).split(size, -1), weight.double().split(size, -1), strict=True):
        low, high = group.aminmax(dim=-1, keepdim=True)
        largest = high.maximum(-low)
        spans = {"float": high - low, "integer": high.clamp(min=0) - low.clamp(max=0), "symmetric": 2 * largest}
        # Half of a step, and the roundings of the scale, the zero and torchao's 16-bit arithmetic.
        assert_within(got, group, spans[zeros] / (2 * steps) + 2 * torch.finfo(dtype).eps * largest)


@pytest.mark.parametrize("format", ["fp6", "fp6_e2m3", "mxfp4"])
def test_floats_are_rounded_to_the_nearest_code(format):
    weight = Data("cpu", F16).normal(2, 5, 328)
    w = ew.quantize(weight, format)
    assert w.format == {"fp6": "fp6_e3m2"}.get(format, format)
    scales = w.state_dict()["scales"].double()
    scales = (2 ** (scales - 127)).repeat_interleave(32, -1)[..., :328] if format == "mxfp4" else scales
    least = (weight[..., None] - scales[..., None] * float_values(w.format)).abs().amin(dim=-1)
    assert_within(w.dequantize(F32), weight.double(), least)


@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_block_scaled_floats_have_the_bits_of_a_cast_of_each_matrix(format, dtype):
    weight = draw("cpu", 3, 24, 328, dtype=dtype)
    weight[1], weight[2, 5, 32:64] = 0, 0
    state = ew.quantize(weight, format).state_dict()
    for expert, matrix in enumerate(weight):
        want = ew.cast(matrix, format)
        assert torch.equal(state["codes"][expert], want.data.view(torch.uint8))
        assert torch.equal(state["scales"][expert].view(torch.uint8), want.scales.view(torch.uint8))
        assert format == "mxfp8" or (state["global_scales"][expert] == want.tensor_scale).all()


def test_nvfp4_takes_global_scales_by_tensor_expert_or_run_of_outputs():
    parts, runs = random_parts(Data("cpu").generator, NVFP4, 2, 12, 32), torch.tensor([[0.5, 3], [0.1, 7]])
    for given, each in ((runs, runs.repeat_interleave(6, 1)), (runs[:, 1], runs[:, 1:]), (runs[1, 0], runs[1, 0])):
        want = parts._replace(global_scales=each.expand(2, 12)).values()
        assert_equal(parts._replace(global_scales=given).weight().dequantize(F32), want)


def test_int8_takes_signed_codes_and_zeros():
    codes, zeros = torch.arange(-128, 128).char().view(4, 64), torch.tensor([[-128], [-1], [0], [127]]).char()
    scales = torch.full((4, 1), 0.5)
    assert_equal(Weight.int8(codes, scales).dequantize(F32), codes * 0.5)
    assert_equal(Weight.int8(codes, scales, zeros).dequantize(F32), (codes.float() - zeros) * 0.5)


@pytest.mark.parametrize("format", ["int4", "fp6", "mxfp4", "nvfp4"])
def test_quantize_does_not_depend_on_device_layout_or_threads(device, format):
    weight = Data("cpu").weights(2, 264, 520, transposed=True)
    want, threads = ew.quantize(weight.contiguous(), format), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        got = ew.quantize(weight.to(device).requires_grad_(), format)
    finally:
        torch.set_num_threads(threads)
    assert got.device.type == device and not got.dequantize().requires_grad
    assert_same_state(got, want)


@pytest.mark.parametrize(
    ("format", "options", "bits"),
    [
        ("int4", {}, 4 + 32 / 128),
        ("int4", {"zeros": "integer", "group_size": 64}, 4 + 32 / 64),
        ("int4", {"zeros": "symmetric", "group_size": 32}, 4 + 16 / 32),
        ("int4", {"zeros": "symmetric", "group_size": -1}, 4 + 16 / 1024),
        ("fp6", {}, 6 + 16 / 1024),
        ("mxfp4", {}, 4 + 8 / 32),
        ("nvfp4", {}, 4 + 8 / 16 + 32 / 1024),
        ("mxfp8", {}, 8 + 8 / 32),
        ("int8", {}, 8 + 16 / 1024),
        ("fp8", {"block": (32, 32)}, 8 + 32 / 32),
    ],
    ids=str,
)
def test_a_weight_holds_its_nominal_bytes_once(device, format, options, bits):
    data = Data(device)
    w = ew.quantize(data.weights(3, 24, 1024), format, **options)
    x = data.normal(4, 1024).requires_grad_()
    ew.grouped_linear(x, w, torch.tensor([1, 0, 3], device=device)).sum().backward()
    held = [value.untyped_storage().nbytes() for value in vars(w).values() if torch.is_tensor(value)]
    assert held == [w.nbytes] == [3 * 24 * 1024 * bits / 8]


@pytest.mark.parametrize("kind", [INT4, FP6, MXFP4], ids=str)
def test_a_call_makes_no_decoded_copy(device, memory, kind):
    data = Data(device)
    w = ew.quantize(data.weights(1024, 2048), kind.format)
    ew.linear(data.normal(4, 2048), w)
    assert memory.scratch_bytes < w.nbytes / 2


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_safetensors_keep_the_parts_that_were_given(device, kind):
    parts = random_parts(Data("cpu").generator, kind, 2, 13, 328)
    w = parts.weight(device)
    state = load(save(w.state_dict(prefix="a.") | {"b.codes": torch.zeros(1)}))
    own = {name.removeprefix("a."): part for name, part in state.items() if name.startswith("a.")}
    assert torch.equal(from_stream(own["codes"], kind.bits), parts.codes)
    assert torch.equal(documented_values(own), parts.values())
    again = Weight.from_state_dict({name: part.to(device) for name, part in state.items()}, prefix="a.")
    assert repr(again) == repr(w) and torch.equal(again.data, w.data)


@pytest.mark.parametrize("name", SAMPLES)
def test_files_of_version_1_keep_their_meaning(device, name):
    """These files are never to be written again: they stand for those that users have."""
    state = load_file(TESTS / "saved" / f"{name}.safetensors")
    values = state.pop("values")
    assert_equal(values, documented_values(state))
    w = Weight.from_state_dict(state).to(device)
    assert w.format == name.split("-")[0] and w.dtype == [BF16, F16, F32][state["header"][2]]
    assert_equal(w.dequantize(F32), values)
    assert save(w.state_dict()) == save(state)


@pytest.mark.parametrize("kind", [ACT_ORDER, FP6, NVFP4], ids=str)
def test_pickles_hold_the_saved_layout_and_copies_behave(device, kind):
    w, file = random_weight(Data(device), kind, 2, 13, 328)[0], io.BytesIO()
    torch.save(w, file)
    assert w.data[0, :64].cpu().numpy().tobytes() not in file.getvalue()
    with torch.serialization.safe_globals([Weight]):
        loaded, mapped = (torch.load(io.BytesIO(file.getvalue()), map_location=place) for place in (None, "cpu"))
    deep, shallow = copy.deepcopy(w), copy.copy(w)
    assert [each.device.type for each in (loaded, mapped, deep)] == [device, "cpu", device]
    assert shallow.data.data_ptr() == w.data.data_ptr() != deep.data.data_ptr()
    for each in (loaded, mapped, deep, shallow, pickle.loads(pickle.dumps(w))):
        assert_same_state(each, w)


@pytest.mark.parametrize("mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_weights_without_values_have_shapes(mode):
    real = ew.quantize(torch.ones(3, 24, 72, dtype=F16), "int4", group_size=32)
    shapes = {name: (part.shape, part.dtype) for name, part in real.state_dict().items()}
    with mode():
        w = ew.quantize(torch.empty(3, 24, 72, dtype=F16), "int4", group_size=32)
        y = ew.grouped_linear(torch.empty(5, 72, dtype=F16), w, torch.empty(3, dtype=torch.int64))
        assert (y.shape, w.dequantize().shape, w.nbytes) == ((5, 24), real.shape, real.nbytes)
        assert {name: (part.shape, part.dtype) for name, part in w.state_dict().items()} == shapes


def test_autocast_casts_only_the_tokens(device):
    layer = random_layer(Data(device), INT4)[0]
    with torch.autocast(device, BF16):
        got = ew.experts(**layer | {"x": layer["x"].float()})
    assert_same_bits(got, ew.experts(**layer))


ONES, CODES, SCALES = torch.ones(2, 4, 64), torch.zeros(2, 4, 32, dtype=torch.uint8), torch.ones(2, 4, 2)
GROUPS = (torch.arange(64, dtype=torch.int32) % 2).repeat(2, 1)


def changed(tensor, index, value):
    result = tensor.clone()
    result[index] = value
    return result


def int4(codes=CODES, scales=SCALES, zeros=None, **options):
    return Weight.int4(codes, scales, zeros, **{"group_size": 32} | options)


def nvfp4(global_scales=ONES[:, 0, 0], scale=56):
    return Weight.nvfp4(CODES, torch.full((2, 4, 4), scale, dtype=torch.uint8).view(quantized.E4M3), global_scales)


def freed(tensor):
    result = tensor.clone()
    result.untyped_storage().resize_(0)
    return result


def restore(field=None, value=None, prefix="", **parts):
    state = int4(zeros=SCALES).state_dict()
    if field is not None:
        state["header"][field] = value
    state = {prefix + name: part for name, part in (state | parts).items() if part is not None}
    return Weight.from_state_dict(state, prefix=prefix)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ew.quantize(ONES, "int2"), ValueError, "`format` is 'int2', but must be .*'int4'.*'mxfp4'"),
        (lambda: ew.quantize(ONES[..., :12], "fp6"), ValueError, "`weight` has 4 outputs and 12 inputs.*multiple of 8"),
        (lambda: ew.quantize(ONES[:, :0], "int4"), ValueError, "`weight` has 0 outputs"),
        (lambda: ew.quantize(ONES[0, :1].expand(2**40, 64), "int4"), ValueError, r"1 to 2\^24"),
        (lambda: ew.quantize(ONES.double(), "int4"), TypeError, "`weight` is torch.float64"),
        (lambda: ew.quantize(ONES.to_sparse(), "int4"), TypeError, "`weight` is sparse"),
        (lambda: ew.quantize(freed(ONES), "int4"), ValueError, "`weight` has had its storage freed"),
        (lambda: ew.quantize(changed(ONES, (1, 3, 5), math.nan), "mxfp4"), ValueError, r"expert 1.* NaN at \[3, 5\]"),
        (lambda: ew.quantize(changed(ONES[0], 2, math.inf), "int4"), ValueError, r"^`weight` is inf at \[2, 0\]"),
        (lambda: ew.quantize(ONES, "int4", group_size=48), ValueError, "`group_size` is 48.*multiple of 32, or -1"),
        (lambda: ew.quantize(ONES, "int4", group_size=0), ValueError, "`group_size` is 0"),
        (lambda: ew.quantize(ONES, "int4", group_size=-32), ValueError, "`group_size` is -32"),
        (lambda: ew.quantize(ONES, "int4", group_size=32.0), TypeError, "`group_size` is 32.0"),
        (lambda: ew.quantize(ONES, "int4", zeros=True), ValueError, "`zeros` is 'True', but must be 'float'"),
        (lambda: ew.quantize(ONES, "mxfp4", group_size=32), ValueError, "`group_size` is 32, but applies only to"),
        (lambda: ew.quantize(ONES, "fp8", zeros="float"), ValueError, "`zeros` is 'float', but applies only to"),
        (lambda: ew.quantize(torch.ones(2049, 1, 8), "int4"), ValueError, "holds 2049 experts, .* at most 2048"),
        (lambda: int4(CODES.int()), TypeError, "`codes` is int32, but must be uint8"),
        (lambda: int4(CODES[..., :30]), ValueError, r"`codes` has shape \[2, 4, 30\].*multiple of 4 bytes"),
        (lambda: int4(scales=SCALES.mT), ValueError, r"`scales` has shape \[2, 2, 4\], but must be \[2, 4, 2\]"),
        (lambda: int4(scales=SCALES.to("meta")), ValueError, "`scales` is on meta"),
        (lambda: int4(scales=freed(SCALES)), ValueError, "`scales` has had its storage freed"),
        (lambda: int4(zeros=SCALES.half()), TypeError, "`zeros` is float16, but must be uint8 or float32"),
        (lambda: int4(zeros=changed(SCALES.byte(), (1, 2, 1), 17)), ValueError, r"expert 1, `zeros` is 17 at \[2, 1\]"),
        (lambda: int4(groups=GROUPS.long()), TypeError, "`groups` is int64"),
        (lambda: int4(groups=changed(GROUPS, (0, 7), -1)), ValueError, "`groups` is -1 for input 7"),
        (lambda: int4(groups=changed(GROUPS, (0, 7), 0)), ValueError, "`groups` puts 33 inputs in group 0"),
        (lambda: int4(dtype=torch.int8), TypeError, "`dtype` is torch.int8"),
        (lambda: Weight.fp6(CODES, SCALES), ValueError, "multiple of 6 bytes"),
        (lambda: Weight.fp6(CODES[..., :24], SCALES), ValueError, r"`scales` has shape .* must be \[2, 4, 1\]"),
        (lambda: Weight.fp6(CODES[..., :24], SCALES, format="e3m2"), ValueError, "`format` is 'e3m2'"),
        (lambda: Weight.mxfp4(CODES, SCALES), TypeError, "`scales` is float32"),
        (lambda: ew.quantize(ONES, "int8", zeros="float"), ValueError, "`zeros` is 'float', but for int8 must be"),
        (lambda: nvfp4(torch.ones(3)), ValueError, r"`global_scales` has shape \[3\], but must be \[\], \[2\], or"),
        (lambda: nvfp4(torch.ones(2, 3)), ValueError, "divides the 4 outputs"),
        (lambda: nvfp4(1.0), TypeError, "`global_scales` is of type float"),
        (lambda: nvfp4(torch.tensor([1, math.inf])), ValueError, r"`global_scales` is inf at \[1\]"),
        (
            lambda: nvfp4(torch.tensor(1e37)),
            ValueError,
            r"`global_scales` is 1e\+37 at \[\], but must be at most 2\^118",
        ),
        (lambda: nvfp4(scale=127), ValueError, r"`scales` is NaN at \[0, 0, 0\]"),
        (lambda: nvfp4(scale=255), ValueError, "127 or 255"),
        (lambda: Weight.nvfp4(CODES, ONES[..., :4], ONES[:, 0, 0]), TypeError, "`scales` is float32.*float8_e4m3fn"),
        (lambda: Weight.mxfp8(ONES, SCALES.byte()), TypeError, "`codes` is float32"),
        (lambda: ew.quantize(ONES, "int8", block="channel"), ValueError, "`block` is 'channel', but applies only"),
        (lambda: Weight.from_state_dict([]), TypeError, "`state` is of type list"),
        (lambda: int4().state_dict(prefix=None), TypeError, "`prefix` is None"),
        (lambda: Weight.from_state_dict(int4().state_dict(), prefix="w."), ValueError, "`state` has no `w.header`"),
        (lambda: restore(0, 2), ValueError, "version 2, but this release reads version 1; load it with a newer"),
        (lambda: restore(1, 9), ValueError, "`header` has format 9"),
        (lambda: restore(2, -1), ValueError, "`header` has dtype -1"),
        (lambda: restore(5, 2**62), ValueError, "`header` has inputs 4611686018427387904, but the tensors have 64"),
        (lambda: restore(7, 1), ValueError, "`header` has zeros 1, but the tensors have 2"),
        (lambda: restore(header=torch.ones(9)), TypeError, "must be a vector of int64"),
        (lambda: restore(header=torch.ones(5).long()), ValueError, "`header` has 5 values, but must have 9"),
        (lambda: restore(zeros=None), ValueError, r'has \["codes", "scales"\].*calls for \["codes", "scales", "zeros"'),
        (lambda: restore(groups=GROUPS), ValueError, 'has .*"groups"'),
        (lambda: restore(prefix="w.", codes=CODES.int()), ValueError, "beside `w.header`.*`codes` is int32"),
        (lambda: restore(prefix="w.", scales=SCALES[:1]), ValueError, "beside `w.header`.*`scales` has shape"),
        (lambda: restore(codes=CODES[:1], scales=SCALES[:1], zeros=SCALES[:1]), ValueError, "has experts 2"),
    ],
)
def test_a_bad_weight_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
def test_weights_that_do_not_fit_a_call_are_explained(device, trains):
    data = Data(device)
    layer = random_layer(data, INT4)[0]
    x, w = layer["x"].requires_grad_(trains), random_weight(data, FP6, 24, 64)[0]
    with pytest.raises(ValueError, match=r"`x` has shape \[37, 136\], but must be \[37, 64\]"):
        ew.linear(x, w)
    with pytest.raises(ValueError, match=r"`w` has shape \[6, 144, 136\], but must be \[outputs, inputs\]"):
        ew.linear(x, layer["gate_up"])
    with pytest.raises(ValueError, match="meta"):
        ew.experts(**layer | {"down": layer["down"].to("meta")})
    with pytest.raises(TypeError, match="`recipe` is given with a QuantizedWeight"):
        ew.experts(**layer, recipe=ew.Recipe("block"))


@pytest.mark.cpu
def test_a_failure_to_decode_keeps_its_own_error(monkeypatch):
    def exhausted(*args, **options):
        raise torch.OutOfMemoryError("no room")

    w = ew.quantize(torch.ones(16, 128), "int4")
    monkeypatch.setattr(ew._runtime._tensors, "new_empty", exhausted)
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        w.dequantize()
