"""Expertway's own layer. Its processes only fill the kernel cache, while the peers' compile too."""

from torch import Tensor

from peers import Job
from peers.base import Base, Batch
from timing import Run
from workloads import Problem, Shape, Weights


class Layer(Base):
    def __init__(self, job: Job, shape: Shape, weights: list[Tensor]) -> None:
        super().__init__(job, shape, weights)
        self.weights = Weights(weights[0], weights[1], job.format)

    def variants(self, batch: Batch) -> dict[str, Run]:
        p = Problem(batch.x, batch.ids.long(), batch.topk_weights.bfloat16(), self.weights)
        return {"default": lambda: p.run(self.weights.input_format)}
