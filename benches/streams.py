"""Runs several ranks as streams of one GPU, and times them together."""

import functools
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import timing

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.deep_ep_reference import ThreadRank, on_threads

__all__ = ["ThreadRank", "call_on_threads", "for_ranks", "give_each_stream_a_queue", "on_threads", "replay_together"]

# Long enough for the host to queue every rank's work behind it.
FLUSH_BYTES = 2**30


def give_each_stream_a_queue() -> None:
    """Ranks whose streams share one of the driver's queues would wait for each other. Call this before CUDA starts."""
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")


@functools.cache
def for_ranks(count: int) -> list[torch.cuda.Stream]:
    """The same streams each time, since there are only so many queues."""
    return [torch.cuda.Stream() for _ in range(count)]


def replay_together(
    streams: Sequence[torch.cuda.Stream], replays: Sequence[timing.Run], runs: int, lead_cycles: int = 0
) -> list[float]:
    """Microseconds from when all ranks may start until the last has ended, after a flush of L2, for each run.

    The GPU idles for `lead_cycles` before each flush, which gives the host longer to queue the replays.
    """
    leader, spans = streams[0], []
    torch.cuda.synchronize()
    for _ in range(runs):
        with torch.cuda.stream(leader):
            if lead_cycles:
                torch.cuda._sleep(lead_cycles)
            timing.flush(FLUSH_BYTES)
            start = timing.now()
        for stream, replay in zip(streams, replays, strict=True):
            with torch.cuda.stream(stream):
                start.wait()
                replay()
        for stream in streams[1:]:
            leader.wait_stream(stream)
        with torch.cuda.stream(leader):
            spans.append((start, timing.now()))
    return timing.microseconds(spans)


def call_on_threads(streams: Sequence[torch.cuda.Stream], calls: Sequence[timing.Run], runs: int) -> list[float]:
    """The same for calls in which the host waits. Threads take turns in Python, and the times include that."""
    starts: list[torch.cuda.Event] = []
    ends: list[list[torch.cuda.Event]] = [[] for _ in streams]

    def body(rank: ThreadRank) -> None:
        stream = streams[rank.number]
        with torch.cuda.stream(stream):
            for run in range(runs):
                stream.synchronize()
                rank.barrier.wait()
                if rank.number == 0:
                    timing.flush(FLUSH_BYTES)
                    starts.append(timing.now())
                rank.barrier.wait()
                starts[run].wait()
                calls[rank.number]()
                ends[rank.number].append(timing.now())

    torch.cuda.synchronize()
    on_threads(len(streams), body)
    by_rank = [timing.microseconds(list(zip(starts, own, strict=True))) for own in ends]
    return [max(times) for times in zip(*by_rank, strict=True)]
