"""Times work on a GPU with events, after a flush of L2, and prints the figures."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# As in `triton.testing.do_bench`. It also keeps the GPU busy while the host queues the call that is timed.
FLUSH_BYTES = 256 * 2**20
ROUNDS = 4
FEWEST_CALLS_A_TURN = 2

Run = Callable[[], Any]
# What to time, and a check of what it returns.
Contender = tuple[Run, Callable[[Any], None]]
# Times a run for about that many seconds, and returns each call's microseconds.
Turn = Callable[[float], list[float]]
Span = tuple[torch.cuda.Event, torch.cuda.Event]


class Graph:
    """A call as a CUDA graph. It holds on to the call, and so to the tensors that the graph reads."""

    def __init__(self, run: Run) -> None:
        self._run, self._graph = run, torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph):
            self.result = run()

    def __call__(self) -> Any:
        self._graph.replay()
        return self.result


def checked_graph(contender: Contender) -> Graph:
    run, check = contender
    run()
    graph = Graph(run)
    check(graph())
    return graph


@functools.cache
def _flushed_memory(size: int) -> Tensor:
    return torch.empty(size // 4, dtype=torch.int32, device="cuda")


def flush(size: int = FLUSH_BYTES) -> None:
    _flushed_memory(size).zero_()


def now() -> torch.cuda.Event:
    """An event at the end of the current stream."""
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def span(run: Run) -> Span:
    flush()
    start = now()
    run()
    return start, now()


def microseconds(spans: Sequence[Span]) -> list[float]:
    torch.cuda.synchronize()
    return [1e3 * start.elapsed_time(end) for start, end in spans]


def figures(times: Sequence[float]) -> dict[str, float]:
    return {"us": statistics.median(times), "p95_us": sorted(times)[len(times) * 95 // 100]}


def turns(names: Sequence[str]) -> Iterator[str]:
    """Every name once a round. The order alternates, so that a drift in the GPU's clock favours none."""
    for number in range(ROUNDS):
        yield from reversed(names) if number % 2 else names


def turn(run: Run) -> Turn:
    @functools.cache
    def with_flush_us() -> float:
        (_, start), (_, end) = span(run), span(run)
        return microseconds([(start, end)])[0]

    def take(seconds: float) -> list[float]:
        calls = max(FEWEST_CALLS_A_TURN, math.ceil(1e6 * seconds / with_flush_us()))
        # A turn's first call meets the clock that another run has left, and is not counted.
        return microseconds([span(run) for _ in range(1 + calls)][1:])

    return take


def take_turns(contenders: Mapping[str, Turn], seconds: float) -> dict[str, list[float]]:
    """Spends about `seconds` on each, in turns, so that the power limit treats them alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(list(contenders)):
        times[name] += contenders[name](seconds / ROUNDS)
    return times


def time_in_turns(runs: Mapping[str, Run], seconds: float) -> dict[str, dict[str, float]]:
    times = take_turns({name: turn(run) for name, run in runs.items()}, seconds)
    return {name: figures(own) for name, own in times.items()}


def measure(contender: Contender, seconds: float) -> dict[str, float]:
    return time_in_turns({"alone": checked_graph(contender)}, seconds)["alone"]


def describe_gpu() -> dict[str, Any]:
    return {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__}


def failure(error: Exception) -> dict[str, Any]:
    return {"failed": f"{type(error).__name__}: {error}"}


def print_row(cells: Sequence[Any], label_width: int = 18) -> None:
    print(f"{cells[0]:<{label_width}}" + "".join(f"{cell:>13}" for cell in cells[1:]), flush=True)
