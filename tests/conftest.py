"""Every test that takes `device` runs on the CPU and on the GPU. EXPERTWAY_ARCH picks the GPU's back end."""

import os
import sys

import pytest
import torch

from expertway._runtime import _kernels

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


def pytest_runtest_teardown(item):
    if item.get_closest_marker("huge") and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


class Memory:
    """Stands in for the allocator of outputs and scratch, and hands out memory that is not clean."""

    def __init__(self):
        self.byte = 0xFF  # NaN in every float type, and -1 in every integer type
        self.scratch_bytes = None

    def soil(self, tensor):
        if tensor.dtype == torch.uint8:
            self.scratch_bytes = tensor.numel()
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).fill_(self.byte)
        return tensor


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    memory = Memory()
    monkeypatch.setattr(_kernels, "empty_like", lambda like: memory.soil(torch.empty_like(like)))
    monkeypatch.setattr(_kernels, "new_empty", lambda like, shape, **dtype: memory.soil(like.new_empty(shape, **dtype)))
    return memory


@pytest.fixture
def fresh_compiler():
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture(params=[pytest.param(sms, marks=pytest.mark.cuda, id=f"{sms}sms") for sms in (78, 16, 1)])
def small_gpu(request, monkeypatch):
    monkeypatch.setattr(_kernels, "sm_budget", request.param)
    return "cuda"
