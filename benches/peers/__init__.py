"""Other libraries' whole layers. Each has a module here, which only a process of `peer_worker.py` imports."""

from collections.abc import Callable
from typing import NamedTuple

from workloads import Shape


class Peer(NamedTuple):
    formats: tuple[str, ...]
    # A process compiles one kernel at a time. So there is one for each format, mode and value of `kind`.
    modes: tuple[str, ...] = ("",)
    kind: Callable[[Shape], int] = lambda _: 0
    takes: Callable[[Shape], bool] = lambda _: True
    # It times its own kernels to choose among them, and needs the GPU to itself for that.
    tunes: bool = False
    # CUDA's driver compiles all its kernels at the first call. That is slow, but leaves the GPU to the others.
    ships_ptx: bool = False


PEERS = {
    "transformers": Peer(("bf16",)),
    "vllm": Peer(("bf16", "fp8")),
    "marlin": Peer(("int4-symmetric", "mxfp4"), ships_ptx=True),
    "humming": Peer(("fp8", "int4-symmetric", "mxfp4", "fp8-channel", "nvfp4", "int4-a8", "mxfp4-a8")),
    "flashinfer": Peer(("bf16",), modes=("ordered", "atomic"), kind=lambda shape: shape.top_k, tunes=True),
    # Its routing needs top-k to be a power of two.
    "triton_kernels": Peer(
        ("bf16", "mxfp4"), kind=lambda shape: shape.hidden, takes=lambda shape: shape.top_k.bit_count() == 1
    ),
}


class Job(NamedTuple):
    """What one process is to compile, and later to time."""

    peer: str
    format: str
    mode: str
    shapes: list[Shape]
    tokens: list[int]
    # By `time.time()`. A kernel that is not compiled by then is compiled when it is needed.
    compile_until: float
