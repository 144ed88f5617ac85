"""What engines need of `ew.experts`: an expert map, an output scale, batch invariance, and movable weights."""

import math
import os
import subprocess
import sys

import pytest
import torch

import expertway as ew
from support import quantized, reference
from support.formats import every_format, layer_in, weights_of
from support.low_bit import MXFP4, NVFP4, Kind, random_parts
from support.problems import BF16, DEVICES_AND_DTYPES, F16, F32, Data, assert_same_step, differentiate, memcheck
from support.reference import assert_same_bits

# Of 9 experts, these weights hold four.
EXPERT_MAP = [-1, 2, -1, 0, 3, -1, -7, 1, 4]


def with_global_ids(data, tokens, dtype=torch.int32):
    """A layer with a map, and the same one with local ids."""
    layer = data.layer(T=tokens, E=4, k=3)
    ids = torch.randint(-1, len(EXPERT_MAP) + 1, (tokens, 3), generator=data.generator)
    local = torch.tensor([*EXPERT_MAP, -1])[ids].to(data.device)
    expert_map = torch.tensor(EXPERT_MAP, dtype=dtype, device=data.device)
    return layer | {"ids": ids.to(data.device), "expert_map": expert_map}, layer | {"ids": local}


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("tokens", [0, memcheck(2), 10, memcheck(37), 1500])
def test_an_expert_map_and_an_output_scale(device, tokens, dtype):
    mapped, local = with_global_ids(Data(device), tokens, dtype)
    reference.assert_matches(ew.experts(**mapped, output_scale=-2.5), -2.5 * reference.experts(**local))
    local["topk_weights"] = local["topk_weights"] * 1.7
    got = ew.experts(**mapped, output_scale=1.7, batch_invariant=True)
    assert_same_bits(got, ew.experts(**local, batch_invariant=True))


def test_gradients_pass_through_a_map_and_a_scale(device):
    data = Data(device)
    (mapped, local), grad = with_global_ids(data, 37), data.normal(37, 136)
    want = differentiate(lambda topk_weights, **call: ew.experts(topk_weights=1.7 * topk_weights, **call), local, grad)
    assert_same_step(differentiate(lambda **call: ew.experts(**call, output_scale=1.7), mapped, grad), want)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("tokens", [memcheck(2), 37])
@pytest.mark.parametrize("culprit", ["ids", "expert_map"])
def test_an_id_beyond_the_map_or_the_weights(device, culprit, tokens, trains):
    layer, _ = with_global_ids(Data(device), tokens)
    layer["x"].requires_grad_(trains)
    layer["ids"].clamp_(min=1)[1, 2] = 10 if culprit == "ids" else 0
    layer["expert_map"][0] = 5
    if device == "cuda":
        assert ew.experts(**layer).isnan().all(dim=1).tolist() == [token == 1 for token in range(tokens)]
    else:
        with pytest.raises(
            ValueError, match=r"`ids` has 10" if culprit == "ids" else r"`expert_map` has 5 for expert 0"
        ):
            ew.experts(**layer)


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"expert_map": [0, 1]}, TypeError, "`expert_map` is of type list"),
        ({"expert_map": torch.zeros(6)}, TypeError, "`expert_map` is .*float32, but must be .*int32 or .*int64"),
        ({"expert_map": torch.zeros(1, 6).int()}, ValueError, r"`expert_map` has shape \[1, 6\]"),
        ({"expert_map": torch.zeros(0).int()}, ValueError, r"`expert_map` has (0 entries|shape \[0\])"),
        ({"output_scale": math.nan}, ValueError, "`output_scale` is (NaN|nan), but must be finite"),
        ({"output_scale": 1e39}, ValueError, "`output_scale` is .*, but must be finite in float32"),
        ({"output_scale": None}, TypeError, "`output_scale` is None, but must be of type float"),
        ({"output_scale": torch.tensor(1.0)}, TypeError, r"`output_scale` is tensor\(1.\), but must be of type float"),
        ({"batch_invariant": "yes"}, TypeError, "`batch_invariant` is 'yes', but must be of type bool"),
    ],
)
def test_bad_options(options, error, message, trains):
    layer = Data("cpu").layer()
    layer["x"].requires_grad_(trains)
    with pytest.raises(error, match=message):
        ew.experts(**layer, **options)


def batch(layer, tokens):
    return layer | {name: layer[name][tokens] for name in ("x", "ids", "topk_weights")}


@every_format
@pytest.mark.parametrize(("device", "dtype"), DEVICES_AND_DTYPES)
def test_a_token_has_the_same_bits_in_every_batch(device, format, dtype):
    most, hidden = (8192, 1040) if device == "cuda" else (520, 272)
    layer, decoded = layer_in(format, Data(device, dtype), T=most, H=hidden, I=272, E=8, biases=True)
    whole = ew.experts(**layer, batch_invariant=True)
    quantized.assert_matches(whole[:9], quantized.experts(**batch(decoded, slice(9))))
    # A difference in the last bit of an FP32 sum shows in only one of many results.
    for first in range(0, 512 * (device == "cuda"), 4):
        assert_same_bits(
            ew.experts(**batch(layer, slice(first, first + 4)), batch_invariant=True), whole[first : first + 4]
        )
    for size in (1, 2, 3, 5, 8, 16, 17, 33, 64, 65, 97, 128, 250, 511, 1000, 2047, 4096):
        for tokens in (slice(size), slice(most - size - 1, most - 1)) if size < most else ():
            assert_same_bits(ew.experts(**batch(layer, tokens), batch_invariant=True), whole[tokens])


@pytest.mark.memcheck
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "gelu"])
@pytest.mark.parametrize(
    ("kind", "scale"), [(MXFP4, 100), (NVFP4, 0x20), (Kind("int4", -1, "integer", F32), None)], ids=str
)
def test_scales_that_cannot_be_folded_keep_a_tokens_bits(device, kind, scale, activation):
    """One such scale changes how its neighbours' sums are added."""
    data = Data(device)
    layer = data.layer(T=200, H=392, I=200, E=4, activation=activation, interleaved=activation == "swiglu_oai")
    for name in ("gate_up", "down"):
        parts = random_parts(data.generator, kind, *layer[name].shape)
        if scale is not None:
            parts.scales.view(torch.uint8)[torch.rand(parts.scales.shape, generator=data.generator) < 1e-3] = scale
        layer[name] = parts.weight(device)
    layer |= {"input_format": "fp8", "batch_invariant": True}
    whole = ew.experts(**layer)
    for first in range(0, 200, 4):
        assert_same_bits(ew.experts(**batch(layer, slice(first, first + 4))), whole[first : first + 4])


def test_without_the_option_bits_depend_on_the_batch(device):
    """Otherwise the test above would show nothing."""
    layer = Data(device, BF16 if device == "cuda" else F32).layer(T=520, H=1040, I=272, E=8)
    alone = torch.cat([ew.experts(**batch(layer, slice(token, token + 1))) for token in range(64)])
    assert not torch.equal(alone, ew.experts(**layer)[:64])


@pytest.mark.parametrize("recipe", [None, "block"])
def test_training_is_batch_invariant_too(casting_device, recipe):
    layer = Data(casting_device).layer(T=300, H=272, I=144) | {"batch_invariant": True}
    inferred = ew.experts(**layer)
    layer |= {"x": layer["x"].requires_grad_(), "recipe": recipe and ew.Recipe(recipe)}
    whole = ew.experts(**layer).detach()
    assert recipe or torch.equal(whole, inferred)
    for size in (1, 7, 40):
        assert_same_bits(ew.experts(**batch(layer, slice(size))).detach(), whole[:size])


def test_a_scale_for_the_whole_batch_is_refused():
    with pytest.raises(ValueError, match="`batch_invariant` is true, but this `recipe` has one scale"):
        ew.experts(**Data("cpu").layer(H=144, I=80), batch_invariant=True, recipe=ew.Recipe("current"))


@pytest.mark.usefixtures("fresh_compiler")
def test_torch_compile(device):
    layer = with_global_ids(Data(device), 37)[0] | {"output_scale": 2.5, "batch_invariant": True}
    compiled = torch.compile(ew.experts, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(**layer), ew.experts(**layer))
    layer["x"].requires_grad_()
    assert_same_bits(compiled(**layer).detach(), ew.experts(**layer).detach())


def replayed(layer):
    """A function that gives the layer's result, from a graph on a GPU."""
    if layer["x"].is_cpu:
        return lambda: ew.experts(**layer)
    ew.warm_up(**weights_of(layer))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = ew.experts(**layer)
    return lambda: graph.replay() or y.clone()


@pytest.mark.parametrize("format", ["fp8", "channel", "int4-64-integer-f16-reordered", "nvfp4-a8", "mxfp8"])
def test_experts_are_moved_and_overwritten_in_place(device, format):
    (layer, _), (other, _) = (layer_in(format, Data(device, seed=seed), H=272, I=144) for seed in (0, 1))
    names, order = ("gate_up", "down"), torch.tensor([3, 0, 5, 1, 2, 4], device=device)
    run = replayed(layer)
    before = run()
    for tensor in (tensor for name in names for tensor in layer[name].tensors().values()):
        rows = tensor.view(len(order), -1).view(torch.uint8)
        rows.copy_(rows[order])
    assert not torch.equal(run(), before)
    layer["ids"].copy_(order.argsort()[layer["ids"]])
    assert_same_bits(run(), before)

    want = ew.experts(**layer | {name: other[name] for name in names})
    assert all(layer[name].copy_(other[name]) is layer[name] for name in names)
    assert_same_bits(run(), want)
    some = layer["down"].with_tensors({name: tensor[2:5] for name, tensor in layer["down"].tensors().items()})
    assert_same_bits(some.dequantize(), other["down"].dequantize()[2:5])
    assert some.data.data_ptr() == layer["down"].data[2].data_ptr()


def test_tensors_that_do_not_fit_are_refused():
    w = Data("cpu").weights(4, 32, 256)
    floats, integers, fp8 = ew.quantize(w, "int4"), ew.quantize(w, "int4", zeros="integer"), ew.quantize(w, "fp8")
    with pytest.raises(ValueError, match=r"`source` has the format and shapes .*integer.*, but must have .*float"):
        floats.copy_(integers)
    with pytest.raises(ValueError, match="`source` has the format and shapes"):
        floats.copy_(ew.quantize(w[:1], "int4"))
    with pytest.raises(TypeError, match="`source` is of type Tensor"):
        floats.copy_(w)
    with pytest.raises(ValueError, match=r"`tensors` is \['data'\], but must be a mapping with the keys"):
        fp8.with_tensors(floats.tensors())
    with pytest.raises(ValueError, match=r"`data` has shape .*, but must be \[experts, \d+\]"):
        floats.with_tensors(ew.quantize(w, "fp6").tensors())
    with pytest.raises(
        ValueError, match=r"`scales` has shape \[1, 1, 2\] on cpu, but with this `data` must be \[4, 1, 2\]"
    ):
        fp8.with_tensors({"data": fp8.data, "scales": fp8.scales[:1]})
    shared = ew.QuantizedWeight.fp8(fp8.data.clone(), fp8.scales[:1].expand(4, -1, -1))
    with pytest.raises(ValueError, match="`scales` is expanded"):
        shared.copy_(ew.quantize(-w, "fp8"))
    assert torch.equal(shared.data.view(torch.uint8), fp8.data.view(torch.uint8))


def test_warm_up_checks_its_arguments():
    call = weights_of(Data("cpu").layer())
    assert ew.warm_up(**call) is None
    with pytest.raises(ValueError, match="`gate_up` has shape"):
        ew.warm_up(**call, activation="relu2")
    with pytest.raises(TypeError, match="`gate_up` is bfloat16, but must be float16"):
        ew.warm_up(**call, dtype=F16)
    with pytest.raises(ValueError, match=r"`down` has shape \[136, 72\]"):
        ew.warm_up(call["gate_up"], call["down"][0])
    for name, value in (("activation", 3), ("interleaved", "x"), ("down", call["down"].to_sparse())):
        with pytest.raises(TypeError, match=f"`{name}` is"):
            ew.warm_up(**call | {name: value})
    with pytest.raises(ValueError, match="`gate_up` is on meta"):
        ew.warm_up(call["gate_up"].to("meta"), call["down"].to("meta"))


_AFTER_WARM_UP = """
import os, sys, torch, expertway as ew
from support.formats import layer_in, weights_of
from support.problems import Data

layer, _ = layer_in(sys.argv[1], Data("cuda"), T=3000, H=256, I=128, E=8)
call, x, counts = weights_of(layer), layer["x"], torch.ones(8, dtype=torch.int32, device="cuda")
kernels = lambda: sorted(name for _, _, names in os.walk(os.environ["EXPERTWAY_CACHE"]) for name in names)
ew.warm_up(**call)
compiled = kernels()
for tokens in (1, 8, 16, 40, 64, 80, 96, 128, 500, 3000):
    for call["batch_invariant"] in (False, True):
        ew.experts(x[:tokens], layer["ids"][:tokens], layer["topk_weights"][:tokens], **call)
        for rows in (x[:tokens], x[: tokens // 8 * 8].view(8, -1, 256)):
            ew.grouped_experts(rows, counts, **call, output_scale=2.0)
            ew.grouped_experts(rows.to(torch.float8_e4m3fn), counts, **call, scales=rows[..., :2].float())
assert compiled and kernels() == compiled, set(kernels()) - set(compiled)
"""


@pytest.mark.cuda
@pytest.mark.long
@pytest.mark.parametrize("format", ["fp8", "fp8+mxfp4-a8", "plain+act-order"])
def test_no_kernel_is_compiled_after_a_warm_up(format, tmp_path):
    variables = {"EXPERTWAY_CACHE": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", _AFTER_WARM_UP, format], env=os.environ | variables, check=True, timeout=280)
