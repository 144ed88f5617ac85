"""V1's `Buffer` with wrong arguments, and with ranks that disagree, are late, die, are masked or rejoin."""

import re
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from support import deep_ep_faults as faults
from support import deep_ep_reference as reference
from support.deep_ep_faults import ODD, close, ends, refused, settle, start
from support.deep_ep_reference import LowLatency, Normal, meet, named, on_a_buffer, same
from support.ranks import each_check, label, on_ranks

OTHERS = [0, 1, 3]


ERRORS = [faults.refused_by_all, faults.wrong_kind_of_buffer, faults.refused_by_one, faults.overflows]
ERRORS += [faults.disagreements, faults.late_and_silent, faults.an_id_above_the_experts, faults.destruction]


@each_check((4, ERRORS))
def test_errors(pool, device, ranks, check):
    pool(ranks, device, check)


def masked(rank, buffer):
    status = torch.full((rank.count,), 7, dtype=torch.int32, device=rank.device)
    assert buffer.low_latency_query_mask_buffer(status) is None
    assert set(status.tolist()) <= {0, 1}
    return status.nonzero()[:, 0].tolist()


def split(rank, buffer):
    """The odd rank and the others mask each other. Returns what this rank has masked."""
    settle(rank, buffer)
    absent = OTHERS if rank.number == ODD else [ODD]
    for other in absent:
        buffer.low_latency_update_mask_buffer(other, True)
    return absent


def rejoin(rank, buffer):
    settle(rank, buffer)
    buffer.low_latency_clean_mask_buffer()
    settle(rank, buffer)


def all_take_part(rank, buffer):
    rejoin(rank, buffer)
    for seed in (7, 8):
        LowLatency(rank, [9] * 4, seed=seed).there_and_back(buffer)
    assert masked(rank, buffer) == []


def masks_are_local(rank, buffer):
    assert masked(rank, buffer) == []
    assert buffer.low_latency_update_mask_buffer(rank.number, True) is None
    buffer.low_latency_update_mask_buffer(rank_to_mask=3 - rank.number, mask=1)
    settle(rank, buffer)
    assert masked(rank, buffer) == sorted([rank.number, 3 - rank.number])
    buffer.low_latency_update_mask_buffer(rank.number)
    assert masked(rank, buffer) == [3 - rank.number]
    if rank.number == ODD:
        for wrong in (-1, 4):
            refused("rank_to_mask", buffer.low_latency_update_mask_buffer, {"rank_to_mask": wrong, "mask": True})
        for wrong in (torch.zeros(3, dtype=torch.int32), torch.zeros(4)):
            refused("mask_status", buffer.low_latency_query_mask_buffer, {"mask_status": wrong.to(rank.device)})
    Normal(rank).there_and_back(buffer)
    assert buffer.low_latency_clean_mask_buffer() is None
    all_take_part(rank, buffer)


def rejoining(rank, buffer):
    for odd_calls, calls in [(0, 1), (0, 2), (0, 5), (1, 1), (3, 0), (2, 3)]:
        with named(f"{odd_calls} dispatches alone, and {calls} by the others"):
            absent = split(rank, buffer)
            for seed in range(odd_calls if rank.number == ODD else calls):
                case = LowLatency(rank, [9] * 4, seed=seed)
                if seed == 1:
                    case.there_and_back(buffer, absent, use_fp8=True)
                    buffer.clean_low_latency_buffer(case.most, case.hidden, case.experts)
                else:
                    case.check_dispatch(case.dispatch(buffer), masked=absent)
            assert masked(rank, buffer) == absent
            all_take_part(rank, buffer)


def masked_between_dispatch_and_combine(rank, buffer):
    case = LowLatency(rank, [9] * 4)
    handle = case.dispatch(buffer)[2]
    absent = split(rank, buffer)
    case.weights.masked_fill_(torch.isin(case.ids // case.held, case.here(torch.tensor(absent))), torch.nan)
    y, _, hook = buffer.low_latency_combine(case.outputs(), case.ids, case.weights, handle, return_recv_hook=True)
    hook()
    same(y, case.combined(absent))
    all_take_part(rank, buffer)


def a_rank_masks_itself(rank, buffer):
    absent = split(rank, buffer)
    if rank.number == ODD:
        buffer.low_latency_update_mask_buffer(ODD, True)
    LowLatency(rank, [9] * 4).there_and_back(buffer, {*absent, ODD})
    all_take_part(rank, buffer)


def timeouts_mask(rank, buffer):
    """First the odd rank is silent. Then it calls while the others still mask it."""
    case, usual = LowLatency(rank, [9] * 4), 10 if rank.device == "cuda" else 30
    settle(rank, buffer)
    buffer.runtime.timeout = 1
    if rank.number != ODD:
        case.there_and_back(buffer, [ODD])
        assert masked(rank, buffer) == [ODD]
    buffer.runtime.timeout = usual
    all_take_part(rank, buffer)

    settle(rank, buffer)
    buffer.low_latency_update_mask_buffer(ODD, rank.number != ODD)
    settle(rank, buffer)
    buffer.runtime.timeout = 0.3 if rank.number == ODD else usual
    absent = OTHERS if rank.number == ODD else [ODD]
    case.there_and_back(buffer, absent)
    assert masked(rank, buffer) == absent
    buffer.runtime.timeout = usual
    all_take_part(rank, buffer)


def recorded(rank, buffer):
    """A function that replays a dispatch and a combine with new routing, and checks them."""
    case = LowLatency(rank, [9] * 4)
    rows = case.outputs()

    def step():
        result = case.dispatch(buffer)
        return result, buffer.low_latency_combine(rows, case.ids, case.weights, result[2])[0]

    graph, (result, y) = reference.capture(step)

    def replay(seed, absent=()):
        fresh = LowLatency(rank, [9] * 4, seed=seed)
        case.load(fresh)
        rows.copy_(fresh.outputs(absent))
        graph.replay()
        fresh.check_dispatch(result, masked=absent)
        same(y, fresh.combined(absent))

    return replay


def rejoining_in_a_graph(rank, buffer):
    replay = recorded(rank, buffer)
    for odd_calls in (0, 1):
        absent = split(rank, buffer)
        for seed in range(odd_calls if rank.number == ODD else 3):
            replay(seed, absent)
        rejoin(rank, buffer)
        replay(4)
        replay(5)


def a_handle_from_before_a_rejoin(rank):
    buffer = start(rank, enable_shrink=True)
    case, absent = LowLatency(rank, [9] * 4), split(rank, buffer)
    handle = case.there_and_back(buffer, absent)
    all_take_part(rank, buffer)
    meet(rank)
    with ends(rank, buffer):
        buffer.low_latency_combine(case.outputs(absent), case.ids, case.weights, handle)
    close(rank, buffer)


def a_rank_destroys_its_buffer(rank):
    for shrinks in (False, True):
        buffer, case, began = start(rank, enable_shrink=shrinks), LowLatency(rank, [9] * 4), time.monotonic()
        if rank.number != ODD and shrinks:
            case.there_and_back(buffer, [ODD])
            assert masked(rank, buffer) == [ODD]
        elif rank.number != ODD:
            with ends(rank, buffer, f"rank {ODD}"):
                case.there_and_back(buffer)
        buffer.destroy()
        assert time.monotonic() - began < 9, "it has taken the timeout"


def a_rank_is_killed(rank):
    normal, low, survivors = Normal(rank, [9] * 4), LowLatency(rank, [9] * 4), dist.new_group(OTHERS)
    buffers = [start(rank, enable_shrink=shrinks) for shrinks in (True, False, True, True)]
    handles = [normal.there_and_back(buffers[0]), *(low.there_and_back(buffer) for buffer in buffers[1:3])]
    replay = recorded(rank, buffers[3]) if rank.device == "cuda" else None
    assert masked(rank, buffers[2]) == []
    settle(rank, buffers[3])
    if rank.number == ODD:
        time.sleep(0.3)
        rank.dies()
    began, inputs = time.monotonic(), (low.outputs(), low.ids, low.weights)
    with named("normal mode"), ends(rank, buffers[0], f"rank {ODD}"):
        buffers[0].combine(normal.outputs(), handles[0])
    with named("without enable_shrink"), pytest.raises(ew.Error, match=re.escape(f"rank {ODD}")):
        y = buffers[1].low_latency_combine(*inputs, handles[1])[0]
        assert y.isnan().all()
        buffers[1].runtime.check()
    same(buffers[2].low_latency_combine(*inputs, handles[2])[0], low.combined([ODD]), "with enable_shrink")
    assert masked(rank, buffers[2]) == [ODD]
    low.there_and_back(buffers[2], [ODD])
    if replay:
        replay(1, [ODD])
    assert time.monotonic() - began < 9, "it has taken the timeout"
    dist.barrier(survivors)
    for buffer in buffers:
        buffer.destroy()


@contextmanager
def shrinking(rank):
    buffer = start(rank, enable_shrink=True)
    yield buffer
    close(rank, buffer)


MASKS = [masks_are_local, rejoining, masked_between_dispatch_and_combine, a_rank_masks_itself, timeouts_mask]
MASKS = [*on_a_buffer(shrinking, *MASKS), a_handle_from_before_a_rejoin, a_rank_destroys_its_buffer]


@pytest.mark.parametrize(
    ("device", "check"),
    [
        *(pytest.param("cpu", check, marks=pytest.mark.cpu) for check in MASKS),
        *(
            pytest.param("cuda", check, marks=pytest.mark.cuda)
            for check in MASKS + on_a_buffer(shrinking, rejoining_in_a_graph)
        ),
    ],
    ids=label,
)
def test_masks(pool, device, check):
    pool(4, device, check)


def test_a_rank_is_killed(device):
    on_ranks(4, device, a_rank_is_killed, killed=[ODD])
