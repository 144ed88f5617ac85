"""FlashInfer's CuTe DSL layer. It sums either in a fixed order, as in vLLM, or with atomics, as by default."""

import functools
import statistics
import time
import traceback
from typing import Any

import torch
from flashinfer.fused_moe.cute_dsl import sm90_fused_moe
from flashinfer.fused_moe.cute_dsl.sm90_contiguous_gather_grouped_gemm_act_fusion import interleave_up_gate_sm90
from torch import Tensor

import timing
from peers import Job
from peers.base import Base, Batch
from timing import Run
from workloads import Shape

# The rows of a tile, the first GEMM's (tile, swizzle), and the second's (tile, cluster, raster along M).
Tactic = tuple[int, Any, Any]
DEFAULT: Tactic = (128, ((128, 64), 1), ((128, 64), (1, 1), False))
# Tiles of about this width usually win.
LIKELY_WIDTH = 160
# Long enough for the host to queue an eager call.
HOST_CYCLES = 1_200_000

# The GEMMs' tactics that this process has compiled. Of a shape, only top-k is compiled in.
_compiled: set[Any] = set()


def unlikeliness(tactic: Tactic) -> tuple[Any, ...]:
    _, (first_tile, swizzle), (second_tile, cluster, along_m) = tactic
    return swizzle, along_m, cluster, abs(first_tile[1] - LIKELY_WIDTH) + abs(second_tile[1] - LIKELY_WIDTH)


def eager_us(run: Run) -> float:
    run()
    times: list[float] = []
    while len(times) < 3 or (len(times) < 7 and sum(times) < 3000):
        timing.flush()
        torch.cuda._sleep(HOST_CYCLES)
        start = timing.now()
        run()
        times += timing.microseconds([(start, timing.now())])
    return statistics.median(times)


class Layer(Base):
    def __init__(self, job: Job, shape: Shape, weights: list[Tensor]) -> None:
        super().__init__(job, shape, weights)
        self.weights = interleave_up_gate_sm90(weights[0]), weights[1]

    def compile(self, batch: Batch) -> None:
        for tactic in sorted(self._offered(batch), key=unlikeliness):
            if not _compiled.issuperset(tactic[1:]) and time.time() < self.job.compile_until:
                try:
                    self._run(batch, tactic)
                    _compiled.update(tactic[1:])
                except Exception:
                    if not _compiled:
                        raise
                    traceback.print_exc()

    def variants(self, batch: Batch) -> dict[str, Run]:
        """Searches the tactics of its autotuner one GEMM at a time, since every pair would take minutes."""
        offered = self._offered(batch)
        ready = [tactic for tactic in offered if _compiled.issuperset(tactic[1:])] or [DEFAULT]
        cost = functools.cache(lambda tactic: eager_us(lambda: self._run(batch, tactic)))
        winners = []
        for rows in {tactic[0] for tactic in ready}:
            some = [tactic for tactic in ready if tactic[0] == rows]
            first = min((tactic for tactic in some if tactic[2] == some[0][2]), key=cost)[1]
            winners.append(min((tactic for tactic in some if tactic[1] == first), key=cost))
        best = min(winners, key=cost)
        self.notes = {"tactic": best} | ({"caveat": "some tactics were not compiled"} if ready != offered else {})
        return {self.job.mode: lambda: self._run(batch, best)}

    def _offered(self, batch: Batch) -> list[Tactic]:
        _, _, E, k = self.shape
        runner = sm90_fused_moe._get_runner(num_experts=E, top_k=k, num_local_experts=E)
        tactics = runner.get_valid_tactics([*batch, *self.weights], None)
        return [*(tactic for tactic in tactics if tactic != -1), DEFAULT]

    def _run(self, batch: Batch, tactic: Tactic) -> Tensor:
        _, _, E, k = self.shape
        options = {"use_fused_finalize": self.job.mode == "atomic", "tactic": tactic}
        return sm90_fused_moe.cute_dsl_fused_moe_bf16(*batch, *self.weights, E, k, **options)
