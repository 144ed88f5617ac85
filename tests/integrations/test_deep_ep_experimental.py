"""The experimental parts of `ElasticBuffer`: Engram, pipeline send and receive, and all-gather."""

import pytest
import torch.distributed as dist

from support.deep_ep_experimental import CHECKS, ON_ANY_GROUP, Elastic
from support.deep_ep_reference import FP8, MIB
from support.ranks import each_check


def whole_and_split(rank, check):
    check(rank, dist.group.WORLD)
    if rank.count == 4:
        alone, three = dist.new_group([0]), dist.new_group([1, 2, 3])
        group = three if rank.number else alone
        if rank.number or check in ON_ANY_GROUP:
            check(rank.within(group), group)


@each_check((2, CHECKS), (4, CHECKS))
def test_engram_pipeline_and_all_gather(pool, device, ranks, check):
    """Four ranks then split into groups of one and three."""
    pool(ranks, device, whole_and_split, check)


@pytest.mark.cuda
@each_check((8, CHECKS))
def test_eight_ranks(pool, ranks, check):
    pool(ranks, "cuda", whole_and_split, check)


def test_size_hints():
    assert Elastic.get_engram_storage_size_hint(100_000, 136, 20_000) == (6 * MIB, 28 * MIB)
    assert Elastic.get_engram_storage_size_hint(100_000, 136, 20_000, dtype=FP8) == (4 * MIB, 16 * MIB)
    assert Elastic.get_pp_buffer_size_hint(MIB, 3) == 12 * MIB
    assert Elastic.get_pp_buffer_size_hint(num_max_tensor_bytes=MIB + 1, num_max_inflight_tensors=1) == 6 * MIB
