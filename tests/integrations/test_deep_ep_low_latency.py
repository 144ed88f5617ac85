"""V1's `Buffer` in low-latency mode: formats, hooks, statistics, streams and graphs."""

import pytest
import torch

from support import deep_ep_low_latency as low_latency
from support import deep_ep_reference as reference
from support.deep_ep_low_latency import BASICS, CHECKS, on_a_buffer
from support.deep_ep_reference import LowLatency
from support.ranks import Rank, each_check


@each_check(*((ranks, on_a_buffer(*CHECKS, low_latency.unusual_settings)) for ranks in (2, 4)))
def test_between_processes(pool, device, ranks, check):
    pool(ranks, device, check)


@pytest.mark.cuda
@each_check(
    (1, on_a_buffer(*CHECKS), pytest.mark.memcheck),
    (2, on_a_buffer(low_latency.streams, low_latency.graphs)),
    (8, on_a_buffer(*BASICS, low_latency.fp8_formats, low_latency.graphs)),
)
def test_on_a_gpu(pool, ranks, check):
    pool(ranks, "cuda", check)


@pytest.mark.cpu
@each_check(
    *((ranks, on_a_buffer(*CHECKS)) for ranks in (1, 3)),
    *((ranks, on_a_buffer(*BASICS)) for ranks in (8, 9)),
    (33, on_a_buffer(low_latency.completion), pytest.mark.slow),
)
def test_between_threads(ranks, check):
    reference.on_threads(ranks, check)


@pytest.mark.cpu
def test_the_reference_depends_on_order_and_rounds_once():
    case = LowLatency(Rank(0, 4, "cpu"))
    products = case.partial_sum(0).float() * (case.weights * (case.ids >= 0))[:, :, None]
    assert (sum(products.unbind(1)).bfloat16() != case.combined()).sum() > 20
    assert (case.combined(order=[3, 2, 1, 0]) != case.combined()).sum() > 20
    a, b = torch.tensor([1 + 2**-23]), torch.tensor([2**-24 - 2**-47])
    assert reference.fused_multiply_add(a, b, a) == a != (a.double() * b + a).float()
