"""Every test that takes `device` runs on the CPU and on the GPU. EXPERTWAY_ARCH picks the GPU's back end."""

import os
import sys
from contextlib import nullcontext
from pathlib import Path
from tempfile import gettempdir

import pytest
import torch
from filelock import FileLock

from expertway._runtime import _tensors
from expertway.quantization import _recipe
from support import engines, sglang_engine, trainers
from support.memory import Memory
from support.ranks import Pool

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


# Each worker has one pool, whose processes end with the last test that shares them.
POOL = Pool()


def sharers(item):
    """A key that is equal for tests that share processes: those of one function, device, set of ranks and suite."""
    if "pool" not in item.fixturenames:
        return item.nodeid
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return item.path, item.originalname, *(str(params.get(name)) for name in ("device", "ranks", "suite"))


def pytest_configure(config):
    # pytest-xdist would otherwise start with the groups that have the most tests.
    config.option.loadscopereorder = False


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share processes run in a row on one worker. Long tests start first, so that none is the tail."""
    numbers = {}
    for item in items:
        number = numbers.setdefault(sharers(item), len(numbers))
        if "pool" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(f"pool{number}"))

    def order(item):
        starts_ranks = "pool" in item.fixturenames or hasattr(item.module, "on_ranks")
        return not item.get_closest_marker("long"), not starts_ranks, numbers[sharers(item)]

    items.sort(key=order)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("nvshmem") and not os.environ.get("EXPERTWAY_NVSHMEM"):
        pytest.skip("needs EXPERTWAY_NVSHMEM")


@pytest.fixture(autouse=True)
def one_nvshmem_job_at_a_time(request):
    """Where processes share a GPU, NVSHMEM starts them through a file whose name is the same in every job."""
    with (
        FileLock(Path(gettempdir(), "expertway-nvshmem.lock"))
        if request.node.get_closest_marker("nvshmem")
        else nullcontext()
    ):
        yield


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if item.get_closest_marker("huge") and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if nextitem is None or sharers(nextitem) != sharers(item):
        POOL.close()


def pytest_sessionfinish():
    POOL.kill()


@pytest.fixture
def pool():
    """Runs a function on ranks whose processes also serve the test's other cases; see `sharers`."""
    return POOL.run


@pytest.fixture(scope="module", params=[engines.OLD, pytest.param(engines.NEW, marks=pytest.mark.slow)])
def vllm_version(request):
    return request.param


@pytest.fixture(scope="module")
def in_vllm(vllm_version, tmp_path_factory):
    """`in_vllm(ranks, body, *arguments)` is as `pool`, with vLLM. Tests in a row with as many ranks share processes."""
    pool = engines.VllmPool(vllm_version, tmp_path_factory.mktemp("vllm"))
    yield pool
    pool.kill()


@pytest.fixture(scope="module")
def in_sglang(tmp_path_factory):
    """As `in_vllm`, with SGLang."""
    pool = sglang_engine.SglangPool(sglang_engine.environment(tmp_path_factory.mktemp("sglang")))
    yield pool
    pool.kill()


@pytest.fixture(scope="module")
def in_megatron():
    """As `in_vllm`, with Megatron-Core."""
    pool = trainers.TrainerPool(*trainers.MEGATRON)
    yield pool
    pool.kill()


@pytest.fixture(scope="module")
def in_torchtitan():
    """As `in_vllm`, with torchtitan."""
    pool = trainers.TrainerPool(*trainers.TORCHTITAN)
    yield pool
    pool.kill()


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.cpu), pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param("cpu", marks=pytest.mark.cpu),
        pytest.param("cpu as hopper", marks=pytest.mark.cpu),
        pytest.param("cuda", marks=pytest.mark.cuda),
    ]
)
def casting_device(request, monkeypatch):
    """As `device`, and once more the CPU, with recipes that cast activations and gradients as they do on Hopper."""
    monkeypatch.setattr(_recipe, "emulates_hopper", request.param == "cpu as hopper")
    return request.param.split()[0]


@pytest.fixture(autouse=True)
def memory(monkeypatch):
    memory = Memory()
    monkeypatch.setattr(_tensors, "empty_like", lambda like: memory.poison(torch.empty_like(like)))
    monkeypatch.setattr(
        _tensors, "new_empty", lambda like, shape, **dtype: memory.poison(like.new_empty(shape, **dtype))
    )
    monkeypatch.setattr(_tensors, "strided_allocator", memory.strided_allocator)
    return memory


@pytest.fixture
def fresh_compiler():
    yield
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


@pytest.fixture(params=[pytest.param(sms, marks=pytest.mark.cuda, id=f"{sms}sms") for sms in (78, 16, 1)])
def small_gpu(request, monkeypatch):
    monkeypatch.setattr(_tensors, "sm_budget", request.param)
    return "cuda"
