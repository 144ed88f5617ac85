"""DeepEP's first interface."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _checks
from .._checks import MIB, require
from .._config import Config
from .._domains import note_domains
from .._low_latency import LOW_LATENCY, LowLatencyMode
from .._normal import NORMAL, NormalMode
from .._ranks import Ranks
from .._runtime import USUAL_SECONDS, Runtime, seconds
from ..utils.event import EventHandle, EventOverlap

__all__ = ["Buffer", "Config"]


class Buffer(NormalMode, LowLatencyMode):
    """The ranks of `group` or of the mpi4py communicator `comm`, which all make it at once, on their current GPUs.

    `num_nvl_bytes` serves normal mode, and `num_rdma_bytes` low-latency mode.
    """

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
    ) -> None:
        ranks = Ranks(group, comm)
        self.group, self.rank, self.group_size = group, ranks.rank, ranks.count
        self.num_nvl_bytes, self.num_rdma_bytes, self.low_latency_mode = num_nvl_bytes, num_rdma_bytes, low_latency_mode
        self.explicitly_destroy, self.enable_shrink = explicitly_destroy, enable_shrink
        self._raw: dict[bool, Tensor] = {}

        def check() -> tuple[dict[str, object], tuple[int, int, float]]:
            nvl = _checks.integer("num_nvl_bytes", num_nvl_bytes, 0, step=128)
            rdma = _checks.integer("num_rdma_bytes", num_rdma_bytes, 0, step=128)
            flags: dict[str, object] = {"`low_latency_mode`": bool(low_latency_mode)}
            return flags | {"`enable_shrink`": bool(enable_shrink)}, (nvl, rdma, seconds("timeout", USUAL_SECONDS))

        nvl, rdma, timeout = map(max, zip(*ranks.agree(check), strict=True))
        stream = torch.cuda.Stream(ranks.home, priority=-1) if ranks.home.type == "cuda" else None
        runtime = Runtime(ranks, timeout, stream)
        if nvl:
            runtime.join(NORMAL, ranks.home, max(nvl, 2 * MIB))
        if low_latency_mode:
            runtime.join(LOW_LATENCY, ranks.home, max(rdma, 2 * MIB), bool(enable_shrink))
        if group is not None:
            note_domains(group, next(iter(runtime.latest.values()), runtime.node_link).nodes)
        self.runtime = runtime

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        """Sets the SMs of configs that are made afterwards, and of calls that have none."""
        Buffer.num_sms = _checks.integer("new_num_sms", new_num_sms, 0, step=2)

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 is supported, which it always is."""
        return True

    @staticmethod
    def capture() -> EventOverlap:
        """The present end of the current stream."""
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        _checks.integer("num_ranks", num_ranks)
        return Config(Buffer.num_sms)

    get_combine_config = get_dispatch_config

    def destroy(self) -> None:
        super().destroy()
        self._raw, self._next_rows = {}, None

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """Memory of the buffer's size, made on first use. Exchanges never touch it, so writing to it is harmless."""
        device, rdma = self._live().ranks.home, bool(use_rdma_buffer)
        total = self.num_rdma_bytes if rdma else self.num_nvl_bytes
        offset = _checks.integer("offset", offset, 0, total, dtype.itemsize)
        capacity = (total - offset) // dtype.itemsize
        count = capacity if size is None else math.prod(size)
        require(count <= capacity, f"`size` has {count} elements, but only {capacity} fit after `offset`")
        if rdma not in self._raw:
            with torch.inference_mode(False):
                self._raw[rdma] = torch.zeros(total, dtype=torch.uint8, device=device)
        return self._raw[rdma][offset : offset + count * dtype.itemsize].view(dtype).view(size or (count,))
