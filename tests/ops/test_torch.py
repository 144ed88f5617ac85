"""The operations as citizens of PyTorch: the compiler, fake tensors and autograd."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import expertway as ew
from support.problems import BF16, F32, Data
from support.reference import assert_same_bits

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def block(x, router, gate_up, down, out):
    """Every operation, with and without `out`."""
    logits = ew.linear(x[None], router, out=x.new_empty((1, x.shape[0], router.shape[0]), dtype=F32))[0]
    ids, topk_weights = ew.route(logits, 2, score="sigmoid", scale=2.5)
    y = ew.experts(x, ids, topk_weights, gate_up, down, activation=ew.Activation("swiglu", limit=3.0))
    ew.experts(y, ids, topk_weights, gate_up, down, out=out)
    return ew.grouped_linear(out, gate_up, ids.new_zeros(gate_up.shape[0])), ew.linear(out, router)


def block_arguments(device, T):
    data = Data(device)
    layer = data.layer(T, transposed=True)
    return layer["x"], data.weights(6, 136), layer["gate_up"], layer["down"], torch.zeros_like(layer["x"])


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_serves_every_token_count(device, backend):
    if backend == "inductor" and not shutil.which("g++"):
        pytest.skip("inductor needs a C++ compiler")
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for T in (5, 40, 300):
        eager_arguments, arguments = block_arguments(device, T), block_arguments(device, T)
        with torch.compiler.set_stance("default" if T == 5 else "fail_on_recompile"):
            results = compiled(*arguments)
        for got, want in zip((*results, arguments[-1]), (*block(*eager_arguments), eager_arguments[-1]), strict=True):
            assert_same_bits(got, want)


def test_fake_tensors(device):
    arguments = block_arguments(device, 5)
    with FakeTensorMode() as mode:
        fakes = block(*map(mode.from_tensor, arguments))
    for fake, real in zip(fakes, block(*arguments), strict=True):
        assert (fake.shape, fake.stride(), fake.dtype, fake.device) == (real.shape, real.stride(), BF16, real.device)


def test_meta_tensors():
    results = block(*(tensor.to("meta") for tensor in block_arguments("cpu", 5)))
    assert [(result.device.type, *result.shape) for result in results] == [("meta", 5, 144), ("meta", 5, 6)]


def test_unsupported_ways_to_ask_for_a_gradient_fail():
    x, w = Data("cpu").normal(4, 8), Data("cpu").weights(8, 8)
    with pytest.raises(ew.Error, match="no_grad"):
        ew.linear(x, torch.nn.Parameter(w), out=torch.empty_like(x))
    with forward_ad.dual_level(), pytest.raises(ew.Error, match="forward-mode"):
        ew.linear(forward_ad.make_dual(x, x), w)
    with pytest.raises(RuntimeError, match="with functorch transforms"):
        torch.func.grad(lambda x: ew.linear(x, w).sum())(x)
    with pytest.raises(ew.Error, match="forward-mode"):
        torch.func.jvp(lambda x: ew.linear(x, w), (x,), (x,))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_parameters_without_gradients(mode):
    x, w = Data("cpu").normal(4, 8), torch.nn.Parameter(Data("cpu").weights(8, 8))
    with mode():
        got = ew.linear(x, w)
        assert_same_bits(ew.linear(x, w, out=torch.empty_like(x)), got)
    assert not got.requires_grad


def test_autograd_sees_that_out_was_overwritten():
    x, w = Data("cpu").normal(4, 8), Data("cpu").weights(8, 8)
    saved = torch.ones_like(x)
    product = x.clone().requires_grad_() * saved
    ew.linear(x, w, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_lazily_negated_tensors_count_as_their_values():
    x, w = Data("cpu").normal(4, 8), Data("cpu").weights(8, 8)
    assert_same_bits(ew.linear(x._neg_view(), w), ew.linear(-x, w))
    with pytest.raises(TypeError, match="`out`"):
        ew.linear(x, w, out=torch.empty_like(x)._neg_view())


def test_pytorch_is_imported_on_first_use_even_inside_the_compiler():
    program = """if True:
        import sys, expertway as ew
        assert "torch" not in sys.modules and issubclass(ew.Error, RuntimeError)
        import torch
        double = torch.compile(lambda x: ew.linear(x, 2 * torch.eye(8)), fullgraph=True, backend="eager")
        assert double(torch.ones(8)).tolist() == [2] * 8
    """
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONPATH": ":".join(sys.path)})
