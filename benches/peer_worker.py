"""One process of a peer, which benches/layer.py starts. Its requests are the methods of `Session`."""

import faulthandler
import functools
import gc
import importlib
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import timing
import workloads
from peers import PEERS, Job
from peers.base import Base, Batch
from workloads import Shape

# As a share of a row's norm. Peers round in their own ways, so only Expertway has a bound for each element.
MOST_ERROR, MOST_ERROR_WITH_FP8_ROWS = 0.02, 0.1
STARTED = time.time()


def draw(shape: Shape, tokens: int, routing: str) -> Batch:
    """The tokens and routing of `workloads.draw`."""
    ids, topk_weights = workloads.draw_routing(shape, tokens, routing)
    shares = topk_weights.float() / topk_weights.float().sum(dim=1, keepdim=True)
    return Batch(workloads.normal(tokens, shape.hidden), ids.int().contiguous(), shares)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Session:
    def __init__(self) -> None:
        self.layer: Base | None = None
        self.weights: list[Tensor] = []
        self.turns: dict[str, timing.Turn] = {}
        self.refusal = ""
        # Work that leaves the GPU idle, and so can follow an answer.
        self.afterwards: Callable[[], None] | None = None

    def start(self, job: Job) -> None:
        """Compiles, while the other processes do."""
        self.job = job
        self.make_layer = importlib.import_module(f"peers.{job.peer}").Layer
        if job.peer in PEERS and PEERS[job.peer].ships_ptx:
            self.load(job.shapes[0])
            self.afterwards = functools.partial(self._compile, draw(job.shapes[0], 1, "uniform"))
            return
        for shape in job.shapes:
            if time.time() < job.compile_until:
                self.load(shape)
                self.weights = []
                for tokens in job.tokens:
                    if time.time() < job.compile_until:
                        self._compile(draw(shape, tokens, "uniform"))
                self.unload()
        # This makes later collections quick.
        gc.freeze()

    def load(self, shape: Shape) -> None:
        self.unload()
        try:
            self.weights = list(workloads.draw_weights(shape))
            self.layer = self.make_layer(self.job, shape, self.weights)
        except Exception as error:
            self.refusal = self.describe(error)
        free_memory()

    def unload(self) -> None:
        self.layer, self.weights, self.turns = None, [], {}
        free_memory()

    def prepare(self, tokens: int, routing: str) -> dict[str, dict[str, Any]]:
        """Captures and checks each variant. The error is that of a graph's replay, against float64."""
        self.turns = {}
        if self.layer is None:
            return {self.job.mode or "default": {"failed": self.refusal}}
        batch, rows = draw(self.layer.shape, tokens, routing), workloads.sample(tokens)
        want = workloads.reference.experts(*(each[rows] for each in batch), *self.weights).to(rows.device)
        casts = self.job.format.startswith("fp8") or self.job.format.endswith("-a8")
        results, stream = {}, torch.cuda.current_stream()
        for variant, run in self.layer.variants(batch).items():
            try:
                run()
                run()
                graph = timing.Graph(run)
                graph.result.fill_(torch.nan)
                assert graph().isfinite().all(), "some results are not finite"
                error = float(((graph.result[rows] - want).norm(dim=1) / want.norm(dim=1)).max())
                assert error <= (MOST_ERROR_WITH_FP8_ROWS if casts else MOST_ERROR), f"a row is off by {error:.1%}"
                self.turns[variant] = timing.turn(graph)
                results[variant] = {"error": error} | self.layer.notes
            except Exception as failure:
                # A failed capture leaves its own stream current.
                torch.cuda.set_stream(stream)
                results[variant] = {"failed": f"{variant}: {self.describe(failure)}"}
        return results

    def take_turn(self, variant: str, seconds: float) -> list[float]:
        return self.turns[variant](seconds)

    def _compile(self, batch: Batch) -> None:
        try:
            if self.layer:
                self.layer.compile(batch)
        except Exception as error:
            # It will fail again at its point, and be recorded there.
            self.describe(error)
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def log(self, text: str) -> None:
        name = " ".join(filter(None, (self.job.peer, self.job.format, self.job.mode)))
        print(f"{name}, {time.time() - STARTED:.0f} s: {text}", file=sys.stderr, flush=True)

    def describe(self, error: Exception) -> str:
        """Logs the traceback, and returns its gist."""
        self.log(traceback.format_exc())
        return timing.failure(error)["failed"][:300]


def serve(connection: Connection) -> None:
    session = Session()
    while True:
        try:
            request, *arguments = connection.recv()
        except EOFError:
            return
        try:
            answer, failure = getattr(session, request)(*arguments), None
        except Exception as error:
            answer, failure = None, session.describe(error)
        # The next process gets an idle GPU. If a kernel has broken the CUDA context, this ends the process.
        torch.cuda.synchronize()
        connection.send((answer, failure))
        if session.afterwards:
            session.afterwards()
            session.afterwards = None
            session.unload()
            gc.freeze()
        if request == "start" and not failure:
            session.log("compiled")


if __name__ == "__main__":
    faulthandler.enable()
    # vLLM would take benches/deep_ep.py for DeepEP.
    root = Path(__file__).resolve().parents[1]
    sys.path[:] = [path for path in sys.path if Path(path).resolve() not in (root / "benches", root / "tests")]
    serve(Connection(int(sys.argv[2])))
