"""V2's `ElasticBuffer`: dispatch, combine, handles, barriers, streams and graphs."""

import pytest
import torch

from support import deep_ep_elastic as v2
from support.deep_ep_elastic import BASICS, CHECKS, on_a_buffer
from support.deep_ep_elastic_reference import (
    EXPANDED,
    PLAIN,
    Elastic,
)
from support.deep_ep_reference import partial_sums, same
from support.ranks import Rank, each_check


@each_check((2, on_a_buffer(*CHECKS, v2.without_record_stream)), (4, on_a_buffer(*CHECKS, v2.subgroups)))
def test_between_processes(pool, device, ranks, check):
    pool(ranks, device, check)


@pytest.mark.cuda
@each_check(
    (1, on_a_buffer(*CHECKS), pytest.mark.memcheck),
    (2, on_a_buffer(v2.streams, v2.barrier_on_streams, v2.graphs)),
    (8, on_a_buffer(*BASICS, v2.graphs)),
)
def test_on_a_gpu(pool, ranks, check):
    pool(ranks, "cuda", check)


@pytest.mark.cpu
def test_the_reference_orders_ranks_by_their_last_slots():
    ids = torch.tensor([[10, 0, 11, 5]])
    case = Elastic(Rank(0, 3, "cpu"), [1] * 3, change=lambda batch: batch._replace(ids=ids))
    a, b, c, d = case.partial_sum(0).float().unbind(1)
    same(case.combined(PLAIN), (b + c + d).bfloat16())
    same(case.combined(EXPANDED), (b + (a + c).bfloat16() + d).bfloat16())
    same(case.combined(EXPANDED, multiple_reduction=False), (a + b + c + d).bfloat16())


@pytest.mark.cpu
def test_the_reference_depends_on_the_order_of_summation():
    case = Elastic(Rank(0, 4, "cpu"), top_k=9, held=9)
    by_rank = case.own.ids.argsort(dim=1)[:, :, None].expand(-1, -1, case.hidden)
    bias = partial_sums(len(case.x), case.hidden, -2, 0)
    for mode, reduces in [(PLAIN, True), (EXPANDED, True), (EXPANDED, False)]:
        addends, want = case.addends(mode, reduces), case.combined(mode, multiple_reduction=reduces)
        for others in (addends.flip(1), addends.gather(1, by_rank)):
            assert (sum(others.unbind(1)).bfloat16() != want).sum() > 20
        bias_last = (sum(addends.unbind(1)) + bias).bfloat16()
        assert (bias_last != case.combined(mode, bias, multiple_reduction=reduces)).sum() > 20
    assert (case.combined(EXPANDED) != case.combined(EXPANDED, multiple_reduction=False)).sum() > 20
