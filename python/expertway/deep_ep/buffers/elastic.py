"""DeepEP's second interface."""

import functools

import torch
import torch.distributed as dist

from .. import _checks, _ranks
from .._call import barrier
from .._checks import MIB, require, up
from .._config import CARRIED_BYTES
from .._domains import get_logical_domain_size, note_domains
from .._elastic_exchange import ELASTIC, ElasticExchange, EPHandle
from .._engram import Engram
from .._gather import Gather
from .._pipeline import Pipeline
from .._runtime import Runtime, seconds
from ..utils.event import EventHandle

__all__ = ["EPHandle", "ElasticBuffer"]

# Beyond this, a larger buffer only saves rounds whose cost is lost among their rows.
_HINT_BYTES = 256 * MIB
# A buffer grows up to this, if a batch then goes in one round.
_ONE_ROUND_BYTES = 64 * MIB
_OVERLAPPING_SMS, _UNSHARED_SMS = 16, 64


@functools.cache
def _comm_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None


def _partial_sums(ranks: int, num_topk: int, allow_multiple_reduction: bool) -> int:
    """The most rows that a combine sends back for one token."""
    top_k = _checks.integer("num_topk", num_topk, 0, _checks.MAX_TOP_K) or _checks.MAX_TOP_K
    return min(ranks, top_k) if allow_multiple_reduction else top_k


class ElasticBuffer(ElasticExchange, Engram, Pipeline, Gather):
    """The ranks of `group`, which all make it at once, on their current GPUs.

    Sizes only set how much goes in one round. `num_max_tokens_per_rank` is also the default of `dispatch`.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
    ) -> None:
        require(group is not None, "`group` is None, but must be a process group")
        ranks = _ranks.Ranks(group)
        self.group, self.rank_idx, self.num_ranks = group, ranks.rank, ranks.count
        self.num_max_tokens_per_rank, self.deterministic = num_max_tokens_per_rank, deterministic
        self.allow_hybrid_mode, self.allow_multiple_reduction = allow_hybrid_mode, allow_multiple_reduction
        self.prefer_overlap_with_compute, self.explicitly_destroy = prefer_overlap_with_compute, explicitly_destroy
        self.num_allocated_qps = num_allocated_qps or (129 if allow_hybrid_mode else 17)
        self.nccl_comm_handle = None

        def check() -> tuple[dict[str, object], tuple[int, int, float]]:
            most = _checks.integer("num_max_tokens_per_rank", num_max_tokens_per_rank, 0)
            row_bytes = 2 * _checks.integer("hidden", hidden, 0)
            cpu = _checks.integer("num_cpu_bytes", num_cpu_bytes, 0, step=2 * MIB)
            if num_bytes is None:
                require(not cpu, f"`num_cpu_bytes` is {cpu}, but needs `num_bytes`, the size of both parts")
                options = num_topk, use_fp8_dispatch, allow_hybrid_mode, allow_multiple_reduction
                self.num_bytes = self.get_buffer_size_hint(group, most, hidden, *options)
            else:
                self.num_bytes = _checks.integer("num_bytes", num_bytes, max(cpu, 2 * MIB), step=2 * MIB)
            one_round = (
                2 * most * _partial_sums(ranks.count, num_topk, allow_multiple_reduction) * (row_bytes + CARRIED_BYTES)
            )
            size = max(self.num_bytes - cpu, min(one_round, _ONE_ROUND_BYTES), 2 * MIB)
            self._host_seconds = seconds("num_cpu_timeout_secs", num_cpu_timeout_secs)
            settings: dict[str, object] = {
                "`allow_multiple_reduction`": bool(allow_multiple_reduction),
                "`allow_hybrid_mode`": bool(allow_hybrid_mode),
            }
            return settings, (size, cpu, seconds("num_gpu_timeout_secs", num_gpu_timeout_secs))

        size, self._table_bytes, timeout = map(max, zip(*ranks.agree(check), strict=True))
        runtime = Runtime(ranks, timeout, _comm_stream(ranks.home))
        self.num_rdma_ranks, self.num_nvlink_ranks = note_domains(group, runtime.join(ELASTIC, ranks.home, size).nodes)
        self.num_scaleout_ranks, self.num_scaleup_ranks = get_logical_domain_size(group, allow_hybrid_mode)
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(ranks.rank, self.num_scaleup_ranks)
        self._usual_sms = _OVERLAPPING_SMS if prefer_overlap_with_compute else _UNSHARED_SMS
        if runtime.stream is not None:
            sms = torch.cuda.get_device_properties(ranks.home).multi_processor_count
            self._usual_sms = min(self._usual_sms, sms // 2 * 2)
        self.runtime = runtime

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """A size that keeps the links busy. Any other works too."""
        sums = _partial_sums(_ranks.group_size(group), num_topk, allow_multiple_reduction)
        rows = _checks.integer("num_max_tokens_per_rank", num_max_tokens_per_rank) * sums
        return up(min(rows * 2 * _checks.integer("hidden", hidden), _HINT_BYTES), 2 * MIB)

    @staticmethod
    def capture() -> EventHandle:
        """The present end of the current stream."""
        return EventHandle()

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """The SMs of a call that names none. It depends only on `prefer_overlap_with_compute` and the GPU."""
        _checks.integer("num_scaleout_topk", num_scaleout_topk, 0, 0)
        return self._usual_sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """DeepEP's number, which has no effect here."""
        return min(16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps)

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    @torch.compiler.disable
    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Makes the current stream wait until every rank's has come this far. With `with_cpu_sync`, the host too."""
        runtime = self._live()
        if with_cpu_sync:
            runtime.synchronize()
        barrier(runtime, ELASTIC, here=not use_comm_stream)
        if with_cpu_sync:
            runtime.synchronize()

    def destroy(self) -> None:
        super().destroy()
        self._close_table()
        self._session_space = None
