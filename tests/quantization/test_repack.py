"""Quantising and packing on a GPU give the CPU's bytes and errors, in little memory."""

import math
import re

import pytest
import torch

import expertway as ew
from support.low_bit import ACT_ORDER, KINDS, random_parts
from support.problems import BF16, F16, F32, Data, draw

pytestmark = pytest.mark.cuda

FORMS = [
    *(
        (format, {"zeros": zeros, "group_size": size})
        for format in ("int4", "int8")
        for zeros, size in (("float", 128), ("float", 32), ("integer", 96), ("symmetric", -1))
        if format == "int4" or zeros != "float"
    ),
    *((format, {}) for format in ("fp6_e3m2", "fp6_e2m3", "mxfp4", "nvfp4", "mxfp8")),
    *(("fp8", {"block": block}) for block in ("channel", "tensor", (32, 32), (1, 64), (16, 256))),
]


def outcome(call, *args, **options):
    """The bytes of a weight, or the message that refuses it."""
    try:
        w = call(*args, **options)
    except ValueError as error:
        return str(error)
    return [part.cpu().contiguous().view(torch.uint8).numpy().tobytes() for part in w._stored[:2] if part is not None]


def hard_weights(dtype):
    """Ordinary, with ties, constant, zero, tiny and huge."""
    plain, limits = draw("cpu", 2, 43, 336, dtype=F32), torch.finfo(dtype)
    steps = (plain * 8).round() / 8
    steps[0, 1], steps[0, 2], steps[0, 3], steps[1] = 3, -0.0, steps[0, 3].abs() + 1, 0
    unit = plain / plain.abs().amax(-1, keepdim=True)
    sizes = (limits.tiny, limits.tiny * 64, limits.max / 3, limits.max)
    return [each.to(dtype) for each in (plain, steps, *(unit * size for size in sizes), unit.abs() * limits.max)]


@pytest.mark.parametrize("dtype", [pytest.param(BF16, marks=pytest.mark.memcheck), F16, F32], ids=str)
@pytest.mark.parametrize(("format", "options"), FORMS, ids=str)
def test_quantize_gives_the_cpus_bytes(format, options, dtype):
    weights = hard_weights(dtype)
    for number, weight in enumerate((*weights, weights[0][0, :, :8], weights[0].mT.contiguous().mT[:, 1:, 8:])):
        on_gpu = torch.empty_strided(weight.shape, weight.stride(), dtype=dtype, device="cuda").copy_(weight)
        assert outcome(ew.quantize, on_gpu, format, **options) == outcome(ew.quantize, weight, format, **options), (
            number
        )


@pytest.mark.memcheck
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_packing_gives_the_cpus_bytes(kind):
    for shape in ((1, 8), (3, 13, 328), (2, 64, 1024)):
        parts = random_parts(Data("cpu").generator, kind, *shape)
        assert torch.equal(parts.weight("cuda").data.cpu(), parts.weight().data)


@pytest.mark.parametrize("value", [math.nan, -math.inf])
@pytest.mark.parametrize(("format", "options"), [FORMS[0], ("nvfp4", {}), ("fp8", {"block": "channel"})], ids=str)
def test_a_weight_that_is_not_finite_is_named(format, options, value):
    weight = torch.ones(3, 24, 64, device="cuda")
    weight[1, 20, 9] = value
    with pytest.raises(ValueError, match=r"in expert 1, `weight` is .* at \[20, 9\]"):
        ew.quantize(weight, format, **options)


@pytest.mark.memcheck
@pytest.mark.parametrize(("part", "value"), [("zeros", 17), ("groups", -1), ("groups", 99), ("groups", 0)])
def test_bad_parts_get_the_cpus_error(part, value):
    parts = random_parts(Data("cpu").generator, ACT_ORDER, 3, 13, 328)
    getattr(parts, part)[2, :9] = value
    with pytest.raises(ValueError, match=re.escape(outcome(parts.weight))):
        parts.weight("cuda")


@pytest.mark.parametrize(
    ("format", "options"), [FORMS[0], ("nvfp4", {}), ("mxfp4", {}), ("fp8", {"block": "channel"})], ids=str
)
def test_at_most_one_experts_worth_of_memory_is_added(format, options):
    def extra(make):
        torch.cuda.reset_peak_memory_stats()
        w = make()
        return w, torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    weight = Data("cuda").weights(32, 512, 1024)
    w, peak = extra(lambda: ew.quantize(weight, format, **options))
    assert peak <= 1.1 * w.nbytes / 32
    state = {name: part.cuda() for name, part in w.state_dict().items()}
    assert extra(lambda: ew.QuantizedWeight.from_state_dict(state))[1] <= w.nbytes / 32


def test_a_capture_is_refused_and_survives():
    weight = torch.ones(8, 64, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ew.Error, match="make it before the capture"):
        ew.quantize(weight + 1, "int8")
