"""Processes that are late, die, disagree or exit, and arguments that are wrong."""

import gc
import os
import signal
import stat
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from support.problems import F16
from support.ranks import check_echo, check_received, on_ranks


def there_and_back(group, own, out=None):
    received = group.dispatch(**own)
    y = group.combine(received.x, received.route, out=out)
    group.check()
    return y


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
    with pytest.raises(ew.Error, match="rank 2 did not reach an exchange within the timeout of 1s"):
        there_and_back(group, own)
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
    with pytest.raises(ew.Error, match="rank 2"):
        group.dispatch(**own)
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


def disagreements(rank):
    odd, usual = rank.number == 1, {"experts": 6, "max_tokens": 8, "hidden": 64, "top_k": 2}
    for name, value, message in [
        ("max_tokens", 9, "`max_tokens` is 8 on rank 0 and 9 on rank 1"),
        ("hidden", 72, "`hidden` is 64 on rank 0 and 72 on rank 1"),
        ("experts", 7, "`num_experts` is 6 on rank 0 and 7 on rank 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            rank.group(**usual | ({name: value} if odd else {}))
    with pytest.raises(TypeError if odd else ew.Error, match=r"`top_k` is 2\.0, but must be an integer"):
        rank.group(**usual | ({"top_k": 2.0} if odd else {}))

    own = rank.own(rank.batches([8] * rank.count, 6, 64, 2))
    with (
        rank.group(**usual) as group,
        pytest.raises(ew.Error, match=r"(?=.*sends bfloat16)(?=.*sends float16).*rank 1"),
    ):
        there_and_back(group, own | ({"x": own["x"].to(F16)} if odd else {}))
    with (
        rank.group(**usual) as group,
        pytest.raises(ValueError if odd else ew.Error, match=r"9 tokens.*`max_tokens` is 8"),
    ):
        there_and_back(group, rank.own(rank.batches(rank.cycle(8, 9, 8, 8), 6, 64, 2)))


def test_disagreements_are_errors_on_every_rank(device):
    on_ranks(3, device, disagreements)


def bad_arguments(rank):
    own = rank.own(rank.batches([8] * rank.count, 2 * rank.count, 64, 2))
    x, ids, weights = own.values()
    gate_up, down, trained = x.new_zeros(4, 16, 64), x.new_zeros(4, 64, 8), x.clone().requires_grad_()
    calls = [
        (TypeError, "`x` is of type list", lambda group, got: group.dispatch([1.0], ids)),
        (TypeError, "`x` is torch.float64", lambda group, got: group.dispatch(x.double(), ids)),
        (TypeError, "`ids` is float32", lambda group, got: group.dispatch(x, weights)),
        (TypeError, "exactly one of `ids` and `route`", lambda group, got: group.dispatch(x)),
        (ValueError, "`x` has rows of 60 elements", lambda group, got: group.dispatch(x[:, :60], ids)),
        (ValueError, "`x` has shape", lambda group, got: group.dispatch(x[None, None], ids)),
        (ValueError, "`x` is on meta", lambda group, got: group.dispatch(x.to("meta"), ids)),
        (ValueError, r"`ids` has shape \[7, 2\]", lambda group, got: group.dispatch(x, ids[1:])),
        (ValueError, "only FP8 rows have scales", lambda group, got: group.dispatch(x, ids, scales=weights)),
        (ValueError, "`alignment` is 8", lambda group, got: group.dispatch(x, ids, alignment=8)),
        (ValueError, "window has room for", lambda group, got: group.dispatch(x.repeat(1, 999), ids)),
        (ew.Error, "`x` requires a gradient", lambda group, got: group.dispatch(trained, ids, cast=True)),
        (ew.Error, "`out` is given", lambda group, got: group.combine(got.x, got.route, bias=trained, out=x)),
        (TypeError, "`route` is of type Received", lambda group, got: group.combine(got.x, got)),
        (ValueError, "`rows` has shape", lambda group, got: group.combine(got.x[1:], got.route)),
        (ValueError, '`terms` is "all"', lambda group, got: group.combine(got.x, got.route, terms="all")),
        (ValueError, "dispatch `by_expert`", lambda group, got: group.combine(got.x, got.route, terms="slots")),
        (
            ValueError,
            "`topk_weights` is given",
            lambda group, got: group.combine(got.x, got.route, topk_weights=weights),
        ),
        (
            ValueError,
            "must hold this rank's 2",
            lambda group, got: ew.experts(x, ids, weights, gate_up, down, ep=group),
        ),
        (
            TypeError,
            "`down` is of type NoneType",
            lambda group, got: ew.experts(x, ids, weights, gate_up, None, ep=group),
        ),
    ]
    for kind, message, call in calls:
        with rank.group(2 * rank.count, 8, 64, 2) as group:
            received = group.dispatch(**own)
            group.check()
            dist.barrier()
            with pytest.raises(kind if rank.number == 0 else ew.Error, match=message):
                call(group, received) if rank.number == 0 else there_and_back(group, own)
    with pytest.raises(ew.Error, match="has left the group"):
        group.dispatch(**own)


def test_a_bad_argument_is_named_on_every_rank(device):
    on_ranks(2, device, bad_arguments)


def no_room_for_autocast(rank):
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
    on_ranks(2, device, no_room_for_autocast)


def interrupted(rank):
    own = rank.own(rank.batches([4, 4], 2, 64, 1))

    def closes(*_):
        group.close()

    for sizes, handler, raised, reason in [
        ("exact", signal.default_int_handler, KeyboardInterrupt, "rank 0 .*was interrupted"),
        ("worst", signal.default_int_handler, KeyboardInterrupt, "rank 0 .*was interrupted"),
        ("exact", closes, ew.Error, "rank 0 has closed"),
    ]:
        group = rank.group(2, 4, 64, 1, sizes=sizes)
        if rank.number == 0:
            signal.signal(signal.SIGINT, handler)
            threading.Timer(0.7, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(raised):
                there_and_back(group, own)
        dist.barrier()
        with pytest.raises(ew.Error, match=reason):
            for _ in range(2):
                there_and_back(group, own)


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
