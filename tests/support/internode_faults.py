"""Checks of ranks on several nodes that die, freeze, are late, refuse or disagree, for any transport."""

import os
import signal
import time
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist

import expertway as ew
from support import deep_ep_faults as v1_faults
from support import deep_ep_reference as reference
from support.deep_ep_elastic_reference import Elastic, Mode, v2_buffer
from support.deep_ep_reference import LowLatency, Normal, named
from support.exchange_faults import there_and_back
from support.problems import F16
from support.ranks import check_echo, check_received

CULPRIT, TIMEOUT, GRACE, CLOSING = 2, 2, 2.5, 5
EXPERTS, TOKENS, HIDDEN, TOP_K = 8, 16, 64, 3


@contextmanager
def takes(most, least=0):
    began = time.monotonic()
    yield
    seconds = time.monotonic() - began
    assert least <= seconds < most, f"it has taken {seconds:.1f} s, not {least} to {most}"


@contextmanager
def fails(*words, kind=ew.Error, least=0):
    pattern = "(?s)" + "".join(rf"(?=.*\b{word}\b)" for word in words) + "."
    with takes(TIMEOUT + GRACE, least), pytest.raises(kind, match=pattern):
        yield


def healthy(rank, sizes="auto", timeout=TIMEOUT):
    """A group that has served an exchange each way and then been given `timeout`, and this rank's batch."""
    group = rank.group(EXPERTS, TOKENS, HIDDEN, TOP_K, sizes=sizes)
    batches = rank.batches(rank.cycle(TOKENS), EXPERTS, HIDDEN, TOP_K)
    own = rank.own(batches)
    received = group.dispatch(**own)
    check_received(received, group, batches)
    check_echo(group.combine(received.x, received.route), group, own, EXPERTS)
    dist.barrier(rank.process_group)
    group.timeout = timeout
    return group, own


class Doomed:
    """A group whose next call, a dispatch or a combine, the culprit will miss."""

    def __init__(self, rank, sizes, phase):
        self.name, self.phase, self.graph = f"{phase}, {sizes}", phase, None
        self.group, self.own = healthy(rank, "auto" if sizes == "graph" else sizes, timeout=30)
        self.received, self.out = self.group.dispatch(**self.own), torch.zeros_like(self.own["x"])
        if sizes == "graph":
            self.graph, self.result = reference.capture(self.call)
            self.graph.replay()
        self.group.check()
        self.group.timeout = TIMEOUT

    def call(self):
        if self.phase == "dispatch":
            return self.group.dispatch(**self.own)
        return self.group.combine(self.received.x, self.received.route, out=self.out)

    def ends(self, least):
        result = None
        with fails(f"rank {CULPRIT}", least=least):
            if self.graph:
                result = self.result
                self.graph.replay()
            else:
                result = self.call()
            self.group.check()
        if self.phase == "combine":
            assert self.out.isnan().all()
        elif result is not None:
            assert result.x.isnan().all() and (result.ids == -1).all()
        with takes(1), pytest.raises(ew.Error, match=f"rank {CULPRIT}") as error:
            self.group.dispatch(**self.own)
        # Over NCCL, a rank may be able to say only that one of its peers is missing.
        assert error.value.failed_rank == (None if " or rank " in str(error.value) else CULPRIT), error.value
        with takes(CLOSING):
            self.group.close()


def the_others(rank):
    return dist.new_group([r for r in range(rank.count) if r != CULPRIT])


def one_goes_missing(rank, how, calls):
    survivors, pids = the_others(rank), [None] * rank.count
    dist.all_gather_object(pids, os.getpid())
    doomed = [Doomed(rank, *call) for call in calls]
    dist.barrier()
    if rank.number == CULPRIT:
        time.sleep(0.2)  # until the others have left the barrier
        if how == "killed":
            rank.dies()
        if how == "frozen":
            os.kill(os.getpid(), signal.SIGSTOP)
    else:
        try:
            for each in doomed:
                dist.barrier(survivors)
                with named(each.name):
                    each.ends(least=0.8 * TIMEOUT if how == "late" else 0)
            member = rank.within(survivors)
            with healthy(member)[0] as group:
                assert group.statistics().nodes == member.members
        finally:
            if how == "frozen" and rank.number == 0:
                os.kill(pids[CULPRIT], signal.SIGCONT)
    if how != "killed":
        dist.barrier()
    if rank.number == CULPRIT:
        for each in doomed:
            with named(f"{each.name}, after the others have left"):
                with fails():
                    there_and_back(each.group, each.own)
                with takes(CLOSING):
                    each.group.close()


def killed_under_deep_ep(rank):
    survivors = the_others(rank)
    pairs = [(Normal(rank), v1_faults.start(rank)), (LowLatency(rank), v1_faults.start(rank))]
    pairs.append((Elastic(rank), v2_buffer(rank)))
    for case, buffer in pairs:
        case.there_and_back(buffer)
        dist.barrier()
        buffer.runtime.timeout = TIMEOUT
    if rank.number == CULPRIT:
        time.sleep(0.2)
        rank.dies()
    for case, buffer in pairs:
        dist.barrier(survivors)
        with named(type(case).__name__):
            with fails(f"rank {CULPRIT}"):
                case.there_and_back(buffer)
            with takes(CLOSING):
                buffer.destroy()


def one_refuses_or_disagrees(rank):
    odd = rank.number == CULPRIT
    for sizes in ("exact", "worst"):
        for change, words, kind in [
            (lambda x: x[:, :60], ["rows of 60 elements", *[f"rank {CULPRIT}"] * (not odd)], ValueError),
            (lambda x: x.to(F16), ["bfloat16", "float16"], ew.Error),
            (lambda x: x[:, :40], ["(64|128)", "(40|80)"], ew.Error),
        ]:
            group, own = healthy(rank, sizes)
            with named(f"{sizes}, {words}"):
                with fails(*words, kind=kind if odd else ew.Error):
                    there_and_back(group, own | {"x": change(own["x"])} if odd else own)
                with takes(CLOSING):
                    group.close()
            dist.barrier()


def caps_that_differ(rank):
    most = 43 if rank.number == CULPRIT else 37
    for case, make, options in [
        (LowLatency, v1_faults.start, {}),
        (Elastic, v2_buffer, {"mode": Mode(do_cpu_sync=False)}),
    ]:
        buffer = make(rank)
        case(rank, most=37).there_and_back(buffer, **options)
        dist.barrier()
        buffer.runtime.timeout = TIMEOUT
        with named(case.__name__), fails(37, 43, kind=RuntimeError):
            case(rank, most=most).there_and_back(buffer, **options)
        v1_faults.close(rank, buffer)


def exact_beside_fixed(rank):
    """Each rank agrees with its peers on other nodes, and not with those of its own."""
    buffer, case = v2_buffer(rank), Elastic(rank)
    dist.barrier()
    buffer.runtime.timeout = TIMEOUT
    with fails("exact sizes", "pads its batch", kind=RuntimeError):
        case.there_and_back(buffer, Mode(do_cpu_sync=rank.number % 2 == 0))
    v1_faults.close(rank, buffer)
