"""The least time that a layer could take on this GPU: the slower of reading its weights and multiplying its rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import workloads
from timing import Run
from workloads import Problem

BLOCK_WORDS, BLOCK_WARPS = 8192, 8
# With fewer slots, cuBLAS only reads its weights too.
FEWEST_MULTIPLIED_SLOTS = 1024


@triton.jit
def _read(words: tl.tensor, sums: tl.tensor, block: tl.constexpr) -> None:
    places = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + places, eviction_policy="evict_first")))


def reading(size: int) -> Run:
    """A kernel that reads `size` bytes, and does nothing else."""
    blocks = max(1, size // (4 * BLOCK_WORDS))
    words = torch.randint(2**31, (blocks, BLOCK_WORDS), dtype=torch.int32, device=workloads.DEVICE)
    sums = words.new_empty(blocks)

    def run() -> None:
        _read[(blocks,)](words, sums, BLOCK_WORDS, num_warps=BLOCK_WARPS)

    run()
    assert torch.equal(sums, words.sum(dim=1, dtype=torch.int32)), "the limit's kernel does not read every word"
    return run


def multiplying(p: Problem) -> Run:
    """cuBLAS's two dense GEMMs, on a row for each slot. They are in FP8, with one scale, where the layer's are."""
    shapes = [((p.ids.numel(), w.shape[2]), w.shape[1:]) for w in p.weights.stored]
    pairs = [(workloads.normal(*rows), workloads.normal(*weight)) for rows, weight in shapes]
    if not p.weights.multiplies_fp8:
        return lambda: [rows @ weight.T for rows, weight in pairs]
    pairs = [(rows.to(torch.float8_e4m3fn), weight.to(torch.float8_e4m3fn)) for rows, weight in pairs]
    one: Tensor = torch.ones((), device=workloads.DEVICE)
    return lambda: [torch._scaled_mm(rows, weight.T, one, one, out_dtype=torch.bfloat16) for rows, weight in pairs]


def parts(p: Problem) -> dict[str, Run]:
    """The runs of which the slowest is the limit."""
    runs = {"reading": reading(p.weight_bytes())}
    return runs | ({"multiplying": multiplying(p)} if p.ids.numel() >= FEWEST_MULTIPLIED_SLOTS else {})
