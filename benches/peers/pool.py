"""Starts the peers' processes, and gives each the GPU in turn. One that dies or hangs loses only its own points."""

import contextlib
import itertools
import multiprocessing
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from peers import PEERS, Job
from workloads import Shape

SCRIPT = Path(__file__).resolve().parents[1] / "peer_worker.py"


class Failure(Exception):
    """A worker could not do what it was asked."""


class Worker:
    """A process of `peer_worker.py`. It answers each request once."""

    def __init__(self, job: Job, python: str, timeout: float) -> None:
        self.job, self.timeout, self.lost = job, timeout, ""
        self.connection, theirs = multiprocessing.Pipe()
        with theirs:
            command = [python, str(SCRIPT), job.peer, str(theirs.fileno())]
            self.process = subprocess.Popen(command, stdout=sys.stderr, pass_fds=[theirs.fileno()])
        self.send("start", job)

    def send(self, *request: Any) -> None:
        # If the process has ended, `receive` says so.
        with contextlib.suppress(OSError):
            self.connection.send(request)

    def receive(self, until: float | None = None) -> Any:
        if not self.lost:
            try:
                if self.connection.poll(self.timeout if until is None else max(0, until - time.time())):
                    answer, failure = self.connection.recv()
                    if failure:
                        raise Failure(failure)
                    return answer
                self.stop("its process did not answer in time")
            except (EOFError, OSError):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self.process.wait(5)
                self.stop(f"its process ended with status {self.process.returncode}")
        raise Failure(self.lost)

    def ask(self, *request: Any) -> Any:
        self.send(*request)
        return self.receive()

    def stop(self, reason: str) -> None:
        self.lost = self.lost or reason
        self.process.kill()
        self.process.wait()


def plan(
    peers: Sequence[str], formats: Sequence[str], shapes: list[Shape], tokens: list[int], compile_until: float
) -> list[Job]:
    jobs = []
    for name, format in itertools.product(dict.fromkeys(peers), formats):
        peer = PEERS[name]
        taken = [shape for shape in shapes if peer.takes(shape) and format in peer.formats]
        for mode, kind in itertools.product(peer.modes, dict.fromkeys(map(peer.kind, taken))):
            own = [shape for shape in taken if peer.kind(shape) == kind]
            jobs.append(Job(name, format, mode, own, tokens, compile_until))
    if jobs:
        jobs += [Job("expertway", format, "", shapes, tokens, compile_until) for format in formats]
    # Each starts with another shape, so that they do not all hold the largest weights at once.
    starts = [index % len(job.shapes) for index, job in enumerate(jobs)]
    return [job._replace(shapes=job.shapes[n:] + job.shapes[:n]) for job, n in zip(jobs, starts, strict=True)]


@contextlib.contextmanager
def started(jobs: Sequence[Job], python: str, timeout: float) -> Iterator[list[Worker]]:
    """The peers' workers, once all have compiled their kernels and left the GPU."""
    workers: list[Worker] = []
    try:
        workers.extend(Worker(job, python if job.peer in PEERS else sys.executable, timeout) for job in jobs)
        for worker in sorted(workers, key=lambda worker: worker.job.peer in PEERS):
            try:
                worker.receive(until=worker.job.compile_until + timeout)
            except Failure as failure:
                worker.stop(str(failure))
            if worker.job.peer not in PEERS:
                worker.stop("its kernels are in the cache")
        yield [worker for worker in workers if worker.job.peer in PEERS]
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.wait()


@contextlib.contextmanager
def loaded(workers: Sequence[Worker], shape: Shape, format: str) -> Iterator[list[Worker]]:
    """Those of the workers that have this layer, with its weights on the GPU."""
    own = [worker for worker in workers if worker.job.format == format and shape in worker.job.shapes]
    _ask_all(own, "load", shape)
    yield own
    _ask_all(own, "unload")


def _ask_all(workers: Sequence[Worker], *request: Any) -> None:
    sent = time.time()
    for worker in workers:
        worker.send(*request)
    for worker in workers:
        # A failure shows at the worker's next point. One that ships PTX may still be compiling.
        with contextlib.suppress(Failure):
            busy_until = worker.job.compile_until if PEERS[worker.job.peer].ships_ptx else sent
            worker.receive(until=max(sent, busy_until) + worker.timeout)
