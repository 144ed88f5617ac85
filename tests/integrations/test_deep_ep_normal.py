"""V1's `Buffer` in normal mode: layout, dispatch, combine, streams and graphs."""

import pytest

from support import deep_ep_normal as v1
from support import deep_ep_reference as reference
from support.deep_ep_normal import BASICS, CHECKS, on_a_buffer
from support.deep_ep_reference import Normal
from support.ranks import Rank, each_check


@each_check(
    (2, on_a_buffer(*CHECKS, v1.unusual_settings, v1.under_torch_compile)),
    (4, on_a_buffer(*CHECKS, v1.unusual_settings)),
)
def test_between_processes(pool, device, ranks, check):
    pool(ranks, device, check)


@pytest.mark.cuda
@each_check(
    (1, on_a_buffer(*CHECKS, v1.large_batches), pytest.mark.memcheck),
    (2, on_a_buffer(v1.streams, v1.graphs, v1.large_batches)),
    (8, on_a_buffer(*BASICS, v1.more_than_the_buffer_holds, v1.exact_capacity_beside_a_large_batch, v1.graphs)),
)
def test_on_a_gpu(pool, ranks, check):
    pool(ranks, "cuda", check)


@pytest.mark.cpu
@each_check(
    *((ranks, on_a_buffer(*CHECKS)) for ranks in (1, 3)),
    (8, on_a_buffer(*BASICS)),
    (9, on_a_buffer(*BASICS, v1.internode_calls)),
    (33, on_a_buffer(*BASICS, v1.internode_calls), pytest.mark.slow),
)
def test_between_threads(ranks, check):
    reference.on_threads(ranks, check)


@pytest.mark.cpu
def test_the_reference_depends_on_the_order_of_summation():
    case = Normal(Rank(0, 4, "cpu"))
    backwards = sum(case.partial_sum(0, holder).float() * case.route[:, holder, None] for holder in (3, 2, 1, 0))
    assert (backwards.bfloat16() != case.combined()).sum() > 20
