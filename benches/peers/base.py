"""What every peer's module provides."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from peers import Job
from timing import Run
from workloads import Shape


class Batch(NamedTuple):
    """BF16 tokens, int32 ids, and float32 weights that sum to 1."""

    x: Tensor
    ids: Tensor
    topk_weights: Tensor


class Base:
    """A layer of one shape. One that quantises `weights` leaves in them the values that its codes stand for."""

    def __init__(self, job: Job, shape: Shape, weights: list[Tensor]) -> None:
        self.job, self.shape = job, shape
        # What a reader of the latest variants' times needs to know.
        self.notes: dict[str, Any] = {}

    def variants(self, batch: Batch) -> dict[str, Run]:
        """The ways to run the whole layer, by name. The fastest counts."""
        raise NotImplementedError

    def compile(self, batch: Batch) -> None:
        """Runs while other processes use the GPU, and so must time nothing."""
        for run in self.variants(batch).values():
            run()


def interleaved(gate_up: Tensor) -> Tensor:
    return torch.stack(gate_up.chunk(2, dim=1), dim=2).flatten(1, 2)
