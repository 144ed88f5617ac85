"""Process groups that torch.distributed does not know, which vLLM's elastic EP makes."""

import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from expertway import deep_ep
from support.deep_ep_elastic_reference import Elastic, v2_buffer
from support.deep_ep_reference import MIB, LowLatency, Normal
from support.ranks import UNEQUAL, Rank, on_ranks, topologies


def unregistered(store, number, count):
    store = dist.PrefixStore("stateless", store)
    group, backend = dist.ProcessGroup(store, number, count), dist.ProcessGroup.BackendType.GLOO
    gloo = dist.ProcessGroupGloo(store, number, count, timeout=timedelta(seconds=60))
    group._set_default_backend(backend)
    group._register_backend(torch.device("cpu"), backend, gloo)
    return group


def every_mode(rank, folder, has_default):
    """The ranks are numbered backwards, and each has a default group of its own, or none."""
    dist.barrier()
    dist.destroy_process_group()
    if has_default:
        dist.init_process_group("gloo", f"file://{folder}/own-{rank.number}", world_size=1, rank=0)
    rank = Rank(rank.count - 1 - rank.number, rank.count, rank.device, rank.nodes[::-1])
    group = unregistered(dist.FileStore(os.path.join(folder, "shared")), rank.number, rank.count)
    assert deep_ep.get_physical_domain_size(group) == rank.domains()
    assert deep_ep.ElasticBuffer.get_buffer_size_hint(group, 1024, 1024, 8) == 2 * rank.count * MIB

    first = deep_ep.Buffer(group, 2 * MIB, 8 * MIB, True, explicitly_destroy=True)
    second = v2_buffer(rank, group)
    assert (first.rank, first.group_size) == (second.rank_idx, second.num_ranks) == (rank.number, rank.count)
    Normal(rank).there_and_back(first)
    LowLatency(rank).there_and_back(first)
    Elastic(rank).there_and_back(second)
    first.destroy()
    second.destroy()
    dist.barrier(group)


@topologies(2, UNEQUAL)
@pytest.mark.parametrize("has_default", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_group_that_is_not_registered(tmp_path, device, ranks, has_default):
    if ranks == UNEQUAL and not hasattr(dist.ProcessGroup, "get_group_store"):
        pytest.skip("across nodes, such a group needs PyTorch 2.9")
    on_ranks(ranks, device, every_mode, str(tmp_path), has_default)
