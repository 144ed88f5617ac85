"""Hopper finds the activation's gradient inside a dgrad or a cast. Both must give the bits of the separate kernel."""

import pytest
import torch

import expertway as ew
from expertway._runtime._tensors import multiplies_fp8
from support.problems import ACTIVATIONS, HALVES, Data, check_gradients, differentiate, memcheck
from support.reference import assert_same_bits

pytestmark = pytest.mark.cuda
# The experts with 1 and 16 rows give both blocks of a cluster the same tile.
COUNTS = [700, 1, 0, 16, 353, 130]
FUSED = ["swiglu", "swiglu_limit", "swiglu_oai", "geglu_tanh"]


@pytest.fixture(autouse=True)
def needs_hopper():
    if not multiplies_fp8(torch.empty(0, device="cuda"), "training"):
        pytest.skip("needs Hopper's kernels")


def traced(arguments, grad, names=None):
    """The gradients, and the names of the kernels that found them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        _, gradients = differentiate(ew.experts, arguments, grad, names)
        torch.cuda.synchronize()
    return gradients, " ".join(event.key for event in profile.key_averages())


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("interleaved", "transposed"), [memcheck(False, False), memcheck(True, True)])
@pytest.mark.parametrize("I", [8, 200, 392])
def test_in_the_dgrad(dtype, interleaved, transposed, I):
    options = {"interleaved": interleaved, "transposed": transposed, "biases": True}
    check_gradients(Data("cuda", dtype).layer(counts=COUNTS, H=456, I=I, **options))


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("interleaved", [False, True])
def test_the_dgrad_has_the_bits_of_the_separate_kernel(name, interleaved):
    """Experts without rows lower the mean number of rows, which chooses a GEMM without that epilogue."""
    data, names = Data("cuda"), ["x", "topk_weights", "gate_up", "down"]
    options = {"activation": ACTIVATIONS[name], "interleaved": interleaved, "batch_invariant": True}
    padded = data.layer(counts=COUNTS + [0] * 20, H=136, I=392, gain=3.0, **options)
    layer = padded | {name: padded[name][: len(COUNTS)] for name in ("gate_up", "down")}
    grad = data.normal(*layer["x"].shape)
    (got, kernels), (want, others) = traced(layer, grad), traced(padded, grad)
    assert "_dglu" in kernels and "activation_gradient" not in kernels and "activation_gradient" in others
    for name in names:
        assert_same_bits(got[name], want[name][: len(got[name])])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", [memcheck("swiglu"), "swiglu_oai"])
@pytest.mark.parametrize("options", [{}, {"gradients": "e5m2", "power_of_two": False}], ids=str)
def test_the_casts_have_the_bits_of_the_separate_kernels(dtype, name, options):
    """The gradient of a bias needs the results in 16 bits."""
    data = Data("cuda", dtype)
    layer = data.layer(counts=COUNTS, H=144, I=384, biases=True, activation=name, recipe=ew.Recipe(**options))
    grad = data.normal(*layer["x"].shape)
    want, others = traced(layer, grad)
    assert "casting_activation_gradient" not in others
    for names in (["x", "topk_weights", "gate_up", "down"], ["x"], ["gate_up"], ["down"], ["topk_weights"]):
        got, kernels = traced(layer, grad, names)
        assert "casting_activation_gradient" in kernels
        for name in names:
            assert_same_bits(got[name], want[name])
