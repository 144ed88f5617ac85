"""Processes that are late, die, disagree or exit, and arguments that are wrong."""

import gc
import os
import stat
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from support.exchange_faults import bad_arguments, disagreements, interrupted, there_and_back
from support.ranks import check_echo, check_received, on_ranks


def late(rank):
    group, own = rank.group(6, 8, 64, 2, timeout=0.5), rank.own(rank.batches([8] * 3, 6, 64, 2))
    group.timeout = 30
    time.sleep(2 * (rank.number == 1))
    check_echo(there_and_back(group, own), group, own, 6)
    waits = group.statistics().wait_seconds
    assert rank.number == 1 or waits[1] == max(waits) > 1

    group.timeout = 1
    if rank.number == 2:
        dist.barrier()
    with pytest.raises(ew.Error, match="rank 2 did not reach an exchange within the timeout of 1s") as error:
        there_and_back(group, own)
    assert error.value.failed_rank == 2 and ew.Error("not a group's").failed_rank is None
    if rank.number != 2:
        dist.barrier()


def test_a_late_rank_is_waited_for_until_the_timeout(device):
    on_ranks(3, device, late)


def one_is_killed(rank, graphs, masks):
    group, batches = rank.group(8, 16, 64, 3, mask_failed=masks), rank.batches([16] * 4, 8, 64, 3)
    own, out = rank.own(batches), torch.zeros(16, 64, dtype=torch.bfloat16, device=rank.device)
    if graphs:
        dispatch, combine = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(dispatch):
            received = group.dispatch(**own)
        with torch.cuda.graph(combine):
            group.combine(received.x, received.route, out=out)
        dispatch.replay()
    else:
        received = group.dispatch(**own)
    check_received(received, group, batches)
    if rank.number == 2:
        # A child that outlives it, as a data loader's worker may, keeps its sockets open.
        if rank.device == "cpu" and os.fork() == 0:
            time.sleep(3)
            os._exit(0)
        rank.dies()

    def finish():
        combine.replay() if graphs else group.combine(received.x, received.route, out=out)
        group.check()

    if masks:
        finish()
        check_echo(out, group, own, 8, masked=[2])
        check_echo(there_and_back(group, own), group, own, 8, masked=[2])
        assert group.statistics().masked == [2]
        return
    with pytest.raises(ew.Error, match="the process of rank 2 has ended"):
        finish()
    assert out.isnan().all()
    with pytest.raises(ew.Error, match="rank 2") as error:
        group.dispatch(**own)
    assert error.value.failed_rank == 2
    if graphs:
        dispatch.replay()
        assert received.x.isnan().all()


@pytest.mark.parametrize("masks", [False, True], ids=["fails", "masks"])
def test_a_killed_rank_is_named_or_masked(device, masks):
    on_ranks(4, device, one_is_killed, False, masks, killed=[2])


@pytest.mark.cuda
@pytest.mark.parametrize("masks", [False, True], ids=["fails", "masks"])
def test_a_killed_rank_is_named_or_masked_in_a_graph(masks):
    on_ranks(4, "cuda", one_is_killed, True, masks, killed=[2])


def test_disagreements_are_errors_on_every_rank(device):
    on_ranks(3, device, disagreements)


def test_a_bad_argument_is_named_on_every_rank(device):
    on_ranks(2, device, bad_arguments)


def no_memory_for_autocast(rank):
    group, own = rank.group(4, 8, 64, 2), rank.own(rank.batches([8] * 2, 4, 64, 2))
    gate_up, down = torch.zeros(2, 16, 64, device=rank.device), torch.zeros(2, 64, 8, device=rank.device)
    if rank.number == 1:
        gate_up = gate_up[:1, :1, :1].expand(2, 2**28, 2**28)
    error, message = (RuntimeError, "allocate") if rank.number == 1 else (ew.Error, "rank 1.*allocate")
    with torch.autocast(rank.device, torch.bfloat16), pytest.raises(error, match=message):
        ew.experts(**own, gate_up=gate_up, down=down, ep=group)
        group.check()
    dist.barrier()


def test_a_rank_that_cannot_cast_its_weights_leaves_the_group(device):
    on_ranks(2, device, no_memory_for_autocast)


def test_ctrl_c_or_a_handler_that_closes_ends_a_wait(device):
    on_ranks(2, device, interrupted)


def windows():
    found = []
    for file in Path("/proc/self/fd").iterdir():
        with suppress(FileNotFoundError):
            found += [file] * ("expertway-window" in os.readlink(file))
    return found


def private_and_forked(rank):
    group, own = rank.group(2, 4, 64, 1), rank.own(rank.batches([4, 4], 2, 64, 1))
    assert [(stat.S_IMODE(file.stat().st_mode), file.stat().st_nlink) for file in windows()] == [(0o600, 0)] * 2
    if (child := os.fork()) == 0:
        try:
            with pytest.raises(ValueError, match="forked"):
                group.dispatch(**own)
            group.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    check_echo(there_and_back(group, own), group, own, 2)
    del group
    gc.collect()
    assert not windows()
    assert "expertway-window" not in Path("/proc/self/maps").read_text()


@pytest.mark.cpu
def test_windows_are_private_and_nameless_and_survive_a_fork():
    on_ranks(2, "cpu", private_and_forked)


EXITS = """
import sys, time, torch, torch.distributed as dist, expertway as ew
store, device, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
group = ew.ExpertGroup(num_experts=2, max_tokens=4, hidden=64, top_k=1, device=device, timeout=10)
x = torch.ones(4, 64, dtype=torch.bfloat16, device=device)
received = group.dispatch(x, torch.full((4, 1), 1 - rank, device=device))
y = group.combine(received.x, received.route)
if rank == 0:
    raise RuntimeError("the program's own")
time.sleep(5)
group.check()
assert torch.equal(y, x)
del group
"""


@pytest.mark.slow
def test_one_rank_raises_and_the_other_drops_its_group_later(device, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(Path(ew.__file__).parents[1])}
    command = [sys.executable, "-c", EXITS, tmp_path / "store", device]
    ranks = [subprocess.Popen([*command, rank], env=environment, stderr=subprocess.PIPE, text=True) for rank in "01"]
    try:
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 0], errors
    assert errors[0].strip().endswith("RuntimeError: the program's own")
