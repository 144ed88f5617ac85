"""The peers' side of one point: their variants' turns, and the result of each peer's fastest."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import timing
from peers import PEERS
from peers.pool import Failure, Worker

Result = dict[str, Any]


class Entries:
    """The workers start to capture and check their graphs at once, while the caller does the same with its own."""

    def __init__(self, workers: Sequence[Worker], tokens: int, routing: str) -> None:
        self._request = "prepare", tokens, routing
        self._workers = sorted(workers, key=lambda worker: PEERS[worker.job.peer].tunes)
        self._results: dict[str, dict[str, Result]] = {worker.job.peer: {} for worker in workers}
        for worker in workers:
            if not PEERS[worker.job.peer].tunes:
                worker.send(*self._request)

    def turns(self) -> dict[str, timing.Turn]:
        """Waits for the workers, and lets those that tune do so one by one. The caller must leave the GPU idle."""
        turns: dict[str, timing.Turn] = {}
        for worker in self._workers:
            peer = worker.job.peer
            try:
                results = worker.ask(*self._request) if PEERS[peer].tunes else worker.receive()
            except Failure as failure:
                results = {worker.job.mode or "default": {"failed": str(failure)}}
            self._results[peer] |= results
            for variant, result in results.items():
                turns[f"{peer} {variant}"] = partial(_take_turn, worker, variant, result)
        return turns

    def results(self, times: Mapping[str, Sequence[float]]) -> dict[str, Result]:
        """A peer of which only some variants failed has both a time and a failure."""
        best: dict[str, Result] = {}
        for peer, results in self._results.items():
            failures = {result["failed"]: None for result in results.values() if "failed" in result}
            timed = [
                timing.figures(times[f"{peer} {variant}"]) | {"variant": variant} | result
                for variant, result in results.items()
                if "failed" not in result
            ]
            best[peer] = dict(min(timed, key=lambda result: result["us"], default={}))
            if caveats := [result["caveat"] for result in timed if "caveat" in result]:
                best[peer]["caveat"] = caveats[0]
            if len(timed) > 1:
                best[peer]["variants"] = {result["variant"]: result["us"] for result in timed}
            if failures:
                best[peer]["failed"] = "; ".join(failures)
        return best


def _take_turn(worker: Worker, variant: str, result: Result, seconds: float) -> list[float]:
    if "failed" not in result:
        try:
            return worker.ask("take_turn", variant, seconds)
        except Failure as failure:
            result["failed"] = str(failure)
    return []
