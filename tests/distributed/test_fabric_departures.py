"""Ranks of a node that spans machines learn through the store that one has left.

CPU ranks have no fabric. So a rank leaves a twin of the group, of which the group's sockets know nothing, and the
twin's reports are posted under the group's name.
"""

import time
from unittest import mock

import pytest
import torch.distributed as dist

import expertway as ew
from expertway.distributed import _network
from support.exchange_faults import there_and_back
from support.internode_faults import EXPERTS, HIDDEN, TOKENS, TOP_K, takes
from support.ranks import check_echo, on_ranks

pytestmark = pytest.mark.cpu

LOOK, TIMEOUT = 0.05, 20


def one_leaves(rank, how, masks):
    group, twin = (rank.group(EXPERTS, TOKENS, HIDDEN, TOP_K, timeout=TIMEOUT, mask_failed=masks) for _ in range(2))
    assert not group._native.uses_fabric()
    store = _network._store(group._native.name)
    own = rank.own(rank.batches(rank.cycle(TOKENS), EXPERTS, HIDDEN, TOP_K))
    # A rank that has died is reported by another of its machine.
    watched = [group] * (rank.number == 0) + [twin] * (rank.number == (0 if how == "dies" else 1))
    reporters = [_network.watch_fabric(each._native, store, rank.number) for each in watched]
    pending = group.start_dispatch(**own)
    if rank.number == 1:
        pending.wait()
        twin._native.refuse("its ids are wrong") if how == "refuses" else twin.close()
    else:
        deadline = time.monotonic() + TIMEOUT / 2
        with takes(TIMEOUT / 2):
            while group._native.departed() != [1] and time.monotonic() < deadline:
                time.sleep(LOOK)
            # What the rank sent before it left is still received.
            pending.wait()
            group.check()
            if masks:
                check_echo(there_and_back(group, own), group, own, EXPERTS, masked=[1])
                assert group.statistics().masked == [1]
            else:
                words = {"refuses": "its ids are wrong", "closes": "has closed", "dies": "its process has ended"}
                with pytest.raises(ew.Error, match=f"rank 1 .*{words[how]}") as raised:
                    there_and_back(group, own)
                assert raised.value.failed_rank == 1
    dist.barrier()
    group.close()
    twin.close()
    for reporter in reporters:
        reporter.join(TIMEOUT)
        assert not reporter.is_alive()


def every_way(rank):
    with mock.patch.object(_network, "_FABRIC_LOOK_SECONDS", LOOK):
        for how in ("refuses", "closes", "dies"):
            for masks in (False, True):
                one_leaves(rank, how, masks)


def test_only_a_wait_for_the_rank_fails_or_masks_it():
    on_ranks(2, "cpu", every_way)


def quiet_store(rank):
    with rank.group(EXPERTS, TOKENS, HIDDEN, TOP_K) as group:
        with pytest.raises(ValueError, match="`rank` is 0, but must be another of the node's ranks"):
            group._native.notify_departure(0, None, "")
        store, began = mock.Mock(**{"check.return_value": False}), time.monotonic()
        reporter = _network.watch_fabric(group._native, store, 0)
        time.sleep(0.3)
        assert len(store.mock_calls) <= time.monotonic() - began
        # The store's host may have gone first.
        store.append.side_effect = RuntimeError("connection reset")
    reporter.join(TIMEOUT)
    assert store.append.call_count == 1 and not reporter.is_alive()


def test_a_healthy_rank_asks_the_store_at_most_once_a_second():
    on_ranks(1, "cpu", quiet_store)
