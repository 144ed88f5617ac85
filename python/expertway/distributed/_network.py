"""What a group takes from torch.distributed.

That is the process group to start with, Gloo for CPU ranks of several nodes, and the store for failure notifications
between machines.
"""

from __future__ import annotations

import atexit
import json
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._arguments import require_option
from .._runtime import _tensors

_POLL_SECONDS = 0.02
# Every rank of a cluster may be waiting for the same one, and all ask one store.
_POLLS_PER_LOOK = 8
_START_TIME, _FOREVER = timedelta(seconds=120), timedelta(days=400)
# Gloo resets its connections when it ends, which would drop what is still on its way.
_LINGER_SECONDS = 0.1
# A wait within a node is hidden in a kernel, so ranks on a fabric ask the store all the time, and must do so seldom.
_FABRIC_LOOK_SECONDS, _FABRIC_LOOKS_PER_SECOND = 1.0, 100
_exiting = threading.Event()
_fabric_reporters: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
_reporters: weakref.WeakKeyDictionary[threading.Thread, _native.Group] = weakref.WeakKeyDictionary()


def membership(process_group: dist.ProcessGroup | None, name: str = "process_group") -> tuple[int, int]:
    if not (dist.is_available() and dist.is_initialized()):
        raise ValueError("torch.distributed has not been started; call torch.distributed.init_process_group first")
    require_option(name, process_group, dist.ProcessGroup | None, "a process group that this rank is in")
    return dist.get_rank(process_group), dist.get_world_size(process_group)


def mesh(process_group: dist.ProcessGroup | None, device: torch.device) -> dist.DeviceMesh:
    """The ranks, as a `DTensor` names them."""
    return dist.DeviceMesh.from_group(process_group or dist.distributed_c10d._get_default_group(), device.type)


def gather_objects(value: Any, process_group: dist.ProcessGroup | None, device: torch.device) -> list[Any]:
    """Every rank's `value`."""
    values = [None] * dist.get_world_size(process_group)
    # NCCL sends objects through the current GPU.
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        dist.all_gather_object(values, value, process_group)
    return values


def gather_over(value: Any, mesh: dist.DeviceMesh, process_group: dist.ProcessGroup | None = None) -> list[Any]:
    """The same for the ranks of `mesh`, or for another group of ranks with its kind of device."""
    return gather_objects(value, process_group or mesh.get_group(), torch.empty(0, device=mesh.device_type).device)


def gather_on_first(value: Any, mesh: dist.DeviceMesh) -> list[Any]:
    """Every rank's `value` on the first rank of `mesh`, and none on the others. A GPU holds one value at a time."""
    group, values = mesh.get_group(), [value]
    first, *others = dist.get_process_group_ranks(group)
    if dist.get_rank() != first:
        dist.send_object_list(values, first, group)
        return []
    for rank in others:
        dist.recv_object_list(received := [None], rank, group)
        values += received
    return values


def join(
    context: _native.Context,
    settings: Any,
    rank: int,
    all_gather: Callable[[bytes], bytes],
    *,
    store: dist.Store | None = None,
) -> _native.Group:
    """Every rank calls this at once. `store` is one that they all share, if the default group's may not be."""
    transports: list[GlooTransport] = []

    def make_transport(name: int, ranks: int) -> GlooTransport:
        if (own := _store(name, store)) is None:
            raise ValueError("CPU ranks of several nodes need torch.distributed; call `init_process_group` first")
        transports.append(GlooTransport(own, rank, ranks))
        return transports[0]

    group = _native.Group(context, settings, rank, all_gather, make_transport)
    if group.network is not None and (own := _store(group.network[0], store)) is not None:
        reporter = threading.Thread(
            target=_report, args=(group, own, transports), name="expertway-failures", daemon=True
        )
        _reporters[reporter] = group
        reporter.start()
    if group.uses_fabric() and (own := _store(group.name, store)) is not None:
        watch_fabric(group, own, rank)
    return group


def watch_fabric(group: _native.Group, store: dist.Store, rank: int) -> threading.Thread:
    """Starts a thread that does, for a node that spans machines, what sockets do within a machine."""
    reporter = threading.Thread(
        target=_report_on_fabric, args=(group, store, rank), name="expertway-fabric", daemon=True
    )
    _fabric_reporters.add(reporter)
    reporter.start()
    return reporter


def _store(name: int, shared: dist.Store | None = None) -> dist.Store | None:
    if shared is None and dist.is_available() and dist.is_initialized():
        shared = dist.distributed_c10d._get_default_store()
    return None if shared is None else dist.PrefixStore(f"expertway/{name}", shared)


def _why_left(group: _native.Group) -> tuple[int | None, str] | None:
    try:
        group.check()
    except _native.Error as error:
        return error.failed_rank, str(error)
    return None


def _report(group: _native.Group, store: dist.Store, transports: list[GlooTransport]) -> None:
    """Looks for another node's reason to leave while this rank is kept waiting, and then posts its own.

    Without the store, whose host may be what has failed, waits end at their deadlines.
    """
    stalled_polls = 0
    while (reason := _why_left(group)) is None:
        stalled_polls = stalled_polls + 1 if group.network and group.network[1] else 0
        with suppress(RuntimeError):
            if stalled_polls % _POLLS_PER_LOOK == _POLLS_PER_LOOK - 1 and store.check(["reason"]):
                group.notify_failure(*json.loads(store.get("reason")))
        time.sleep(_POLL_SECONDS)
    for transport in transports:
        transport.close()
    # Other ranks may be slow to finish an exchange after which this one has closed in good order.
    if group.network and not group.network[2]:
        with suppress(RuntimeError):
            store.compare_set("reason", "", json.dumps(reason))


def _report_on_fabric(group: _native.Group, store: dist.Store, rank: int) -> None:
    """Follows the node's list of the ranks that have left, and adds this rank to it in the end.

    A dead rank cannot add itself. So it also adds those that a socket has reported and that the next look misses.
    """
    key = next(f"departed/{node[0]}" for node in group.nodes if rank in node)
    period = max(_FABRIC_LOOK_SECONDS, sum(map(len, group.nodes)) / _FABRIC_LOOKS_PER_SECOND)
    listed, reported, next_look = {rank}, set[int](), time.monotonic() + period

    def post(departed: int, reason: tuple[int | None, str] | None) -> None:
        if reason is None or departed not in (rank, reason[0]):
            reason = departed, f"rank {departed} has left the group, or its process has ended"
        store.append(key, json.dumps([departed, *reason]) + "\n")  # type: ignore[attr-defined]

    with suppress(RuntimeError):
        while _why_left(group) is None and not _exiting.wait(_POLL_SECONDS):
            if time.monotonic() < next_look:
                continue
            for departed, *why in map(json.loads, store.get(key).splitlines() if store.check([key]) else []):
                if departed not in listed:
                    listed.add(departed)
                    group.notify_departure(departed, *why)
            for departed in reported - listed:
                post(departed, None)
            reported, next_look = set(group.departed()), time.monotonic() + period
        reason = _why_left(group)
        for departed in [*(set(group.departed()) - listed), *([rank] if reason else [])]:
            post(departed, reason)


@atexit.register
def _finish_reports() -> None:
    # A thread that is in a call of the store when the interpreter ends would abort the process.
    _exiting.set()
    for reporter in list(_fabric_reporters):
        reporter.join(1)
    for reporter, group in list(_reporters.items()):
        if _why_left(group) is not None:
            reporter.join(1)


class GlooTransport:
    """A Gloo context of the group's own, so that a fault breaks none of the caller's.

    Gloo's waits cannot be polled or interrupted, so a thread does them.
    """

    def __init__(self, store: dist.Store, rank: int, ranks: int) -> None:
        self._gloo: Any = dist.ProcessGroupGloo(store, rank, ranks, _START_TIME)
        # A peer and its transfer, or None for the end of a batch.
        self._queue: queue.SimpleQueue[tuple[int, Any] | None] = queue.SimpleQueue()
        self._changed, self._closing = threading.Condition(), threading.Lock()
        self._started, self._ended, self._ended_at = 0, 0, 0.0
        self._peer, self._broken = rank, False
        self._peers: set[int] = set()
        self._thread = threading.Thread(target=self._wait_for_all, name="expertway-gloo", daemon=True)
        self._thread.start()

    def start(self, transfers: list[tuple[int, bool, int, int]]) -> None:
        with self._closing:
            self._started += 1
            for peer, sends, address, size in transfers:
                work = None
                if self._gloo is not None:
                    with suppress(RuntimeError):
                        work = (self._gloo.send if sends else self._gloo.recv)(
                            [_tensors.host_bytes(address, size)], peer, 0
                        )
                self._peers.add(peer)
                self._queue.put((peer, work))
            self._queue.put(None)

    def wait(self, batches: int) -> tuple[int, bool] | None:
        with self._changed:
            has_ended = self._changed.wait_for(lambda: self._ended >= batches, _POLL_SECONDS)
            return None if has_ended else (self._peer, self._broken)

    def close(self) -> None:
        with self._closing:
            gloo, self._gloo = self._gloo, None
            if gloo is None:
                return
            if self._ended == self._started:
                time.sleep(max(0, self._ended_at + _LINGER_SECONDS - time.monotonic()))
            # A wait that times out ends every transfer of the context, and nothing else does.
            for peer in self._peers:
                with suppress(RuntimeError):
                    gloo.recv([torch.empty(1, device="cpu")], peer, 1).wait(timedelta(milliseconds=1))
            self._queue.put((self._peer, None))
            self._thread.join(1)

    def _wait_for_all(self) -> None:
        with suppress(RuntimeError):
            while (item := self._queue.get()) is None or item[1] is not None:
                if item is None:
                    with self._changed:
                        self._ended, self._ended_at = self._ended + 1, time.monotonic()
                        self._changed.notify_all()
                else:
                    self._peer = item[0]
                    item[1].wait(_FOREVER)
            self._peer = item[0]
        self._broken = True
