"""An eager call skips PyTorch's dispatcher, but only where it would do no more than call the kernel."""

import contextlib
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import expertway as ew
from expertway import _native
from expertway._ops import _experts
from expertway._runtime import _tensors
from support.problems import Data
from support.reference import assert_same_bits

TENSORS = ["x", "ids", "topk_weights", "gate_up", "down", "gate_up_bias", "down_bias"]


class Subclass(torch.Tensor):
    pass


def takes_dispatcher(layer):
    spies = {count: mock.Mock(wraps=op) for count, op in _experts.experts._ops.items()}
    with mock.patch.dict(_experts.experts._ops, spies):
        ew.experts(**layer)
    return any(spy.called for spy in spies.values())


def layer_in(format, device):
    layer = Data(device).layer(H=128, I=128, biases=True)
    return layer | {name: ew.quantize(layer[name], format) for name in ("gate_up", "down") if format}


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs DLPack's C API")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_a_plain_call_skips_the_dispatcher(device, format, mode):
    with mode():
        assert not takes_dispatcher(layer_in(format, device))


@pytest.mark.parametrize("name", TENSORS)
def test_one_unusual_tensor_is_enough_to_take_it(device, name):
    layer = Data(device).layer(biases=True)
    tensor, want = layer[name], ew.experts(**layer)
    unusual = [tensor.as_subclass(Subclass), (-tensor)._neg_view()]
    for each in unusual + ([torch.nn.Parameter(tensor)] if name != "ids" else []):
        assert takes_dispatcher(layer | {name: each})
        assert_same_bits(ew.experts(**layer | {name: each}).detach().as_subclass(torch.Tensor), want)


@pytest.mark.parametrize("base", [TorchDispatchMode, TorchFunctionMode])
def test_modes_see_the_operation(base):
    def record(self, function, types, args=(), kwargs=None):
        seen.append(str(function))
        return function(*args, **kwargs or {})

    layer, seen = Data("cpu").layer(), []
    hook = "__torch_dispatch__" if base is TorchDispatchMode else "__torch_function__"
    with type("Mode", (base,), {hook: record})():
        ew.experts(**layer)
    assert any(name.startswith("expertway.experts") for name in seen)


def test_the_profiler_sees_the_operation():
    layer = Data("cpu").layer()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ew.experts(**layer)
    assert any(event.name.startswith("expertway::experts") for event in profile.events())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tracers_and_transforms_see_the_operation():
    x, other, w = Data("cpu").normal(4, 8), torch.ones(4, 8).bfloat16(), Data("cpu").weights(8, 8)

    def project(x):
        return ew.linear(x, w)

    for traced in (make_fx(project)(x), make_fx(project, pre_dispatch=True)(x), torch.jit.trace(project, x)):
        assert_same_bits(traced(other), project(other))
    assert_same_bits(torch.func.functionalize(project)(x), project(x))
    assert_same_bits(torch.vmap(project)(torch.stack([x, other]))[1], project(other))


@pytest.mark.parametrize("format", [None, "fp8", "int4"])
def test_tensors_that_python_describes_give_the_same_bits(device, format, monkeypatch):
    """Without DLPack's C API, it describes them all."""
    layer = layer_in(format, device)
    want = ew.experts(**layer)
    monkeypatch.setattr(_tensors, "reader", _native.Reader((), _tensors.view_of, _tensors.weight_view, _tensors.dense))
    assert_same_bits(ew.experts(**layer), want)


def test_copies_of_strided_arguments_last_until_the_call_has_run(device):
    layer = Data(device).layer(biases=True)
    strided = {name: layer[name].T.contiguous().T for name in TENSORS if layer[name].dim() == 2}
    assert_same_bits(ew.experts(**layer | strided), ew.experts(**layer))


def test_a_copy_on_write_result_leaves_its_twin_alone(device):
    layer = Data(device).layer()
    twin = torch.zeros_like(layer["x"])
    out = ew.experts(**layer, out=twin._lazy_clone())
    assert_same_bits(out, ew.experts(**layer))
    assert not twin.any()
