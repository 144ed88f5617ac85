"""What cluster.py sends, the three interfaces that it sends through, and what must come of each."""

import abc
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import expertway as ew

TIMEOUT_SECONDS = 100


class Wrong(Exception):
    pass


def same_bits(what: str, got: Tensor, want: Tensor) -> None:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        raise Wrong(f"{what} are {got.dtype} {list(got.shape)}, but should be {want.dtype} {list(want.shape)}")
    differs = as_bytes(got) != as_bytes(want)
    if differs.any():
        rows = differs.any(dim=1).nonzero().flatten()
        raise Wrong(f"{what} differ from the reference in {len(rows)} of {len(got)} rows, from row {int(rows[0])} on")


def as_bytes(rows: Tensor) -> Tensor:
    return rows.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def cast(x: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 rows, and a scale for each 128 elements."""
    blocks = x.float().unflatten(1, (-1, 128))
    largest = blocks.abs().amax(dim=2, keepdim=True).clamp(min=1e-4)
    rows = (blocks * (torch.full_like(largest, 448) / largest)).clamp(-448, 448)
    return rows.flatten(1).to(torch.float8_e4m3fn), largest.squeeze(2) * torch.tensor(1 / 448)


class Batch:
    """Every rank's tokens, and this rank's in tensors whose addresses never change, as a graph needs."""

    def __init__(self, tokens: int, hidden: int, experts: int, top_k: int, device: str) -> None:
        self.tokens, self.hidden, self.experts, self.top_k = tokens, hidden, experts, top_k
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.held = experts // self.ranks
        self.x = torch.empty(tokens, hidden, dtype=torch.bfloat16, device=device)
        self.fp8 = cast(torch.zeros_like(self.x))
        self.ids = torch.empty(tokens, top_k, dtype=torch.int64, device=device)
        self.weights = torch.empty(tokens, top_k, device=device)
        self.factor = torch.empty((), dtype=torch.bfloat16, device=device)

    def fill(self, seed: int, exact: bool) -> None:
        """With `exact`, every sum is an integer of at most 256, which BF16 holds."""
        shared = torch.Generator().manual_seed(seed)
        own = torch.Generator().manual_seed(((seed + 1) << 16) + self.rank)
        count, device = self.ranks * self.tokens + self.hidden - 1, self.x.device
        weights, ids = torch.rand(self.tokens, self.experts, generator=own).topk(self.top_k)
        if exact:
            values, factors = torch.randint(-2, 3, (count,), generator=shared), 1 + torch.arange(self.ranks) % 2
            weights = torch.randint(1, 3, ids.shape, generator=own).float()
        else:
            values, factors = torch.randn(count, generator=shared), 1 + torch.rand(self.ranks, generator=shared)
        # Rows that overlap let each rank hold those of all ranks.
        self.all_x = values.to(device, torch.bfloat16).unfold(0, self.hidden, 1)
        self.all_ids, self.all_weights = self._gather(ids).to(device), self._gather(weights).to(device)
        self.factors = factors.to(device, torch.bfloat16)
        x = self.all_x[self.rank * self.tokens :][: self.tokens]
        inputs = [self.x, *self.fp8, self.ids, self.weights, self.factor]
        for tensor, new in zip(inputs, [x, *cast(x), ids, weights, self.factors[self.rank]], strict=True):
            tensor.copy_(new)

    def _gather(self, own: Tensor) -> Tensor:
        parts = [torch.empty_like(own) for _ in range(self.ranks)]
        dist.all_gather(parts, own)
        return torch.cat(parts)

    def sent(self, chosen: Tensor, fp8: bool) -> tuple[Tensor, Tensor | None]:
        """The rows of the chosen tokens of all ranks, and their scales."""
        rows = self.all_x[chosen].contiguous()
        return cast(rows) if fp8 else (rows, None)


class Received(NamedTuple):
    rows: Tensor
    scales: Tensor | None
    counts: Any
    handle: Any
    ids: Any = None
    weights: Any = None


class Interface(abc.ABC):
    """The checks here are for a row for each token, ordered by source rank and then by token."""

    batch: Batch
    ours = True

    @abc.abstractmethod
    def dispatch(self, fp8: bool) -> Received: ...

    @abc.abstractmethod
    def combine(self, rows: Tensor, received: Received) -> Tensor: ...

    @abc.abstractmethod
    def finish(self) -> None:
        """Waits for the calls so far, and raises their error."""

    def nodes(self) -> Any:
        return None

    def bytes_moved(self) -> dict[str, int]:
        return {}

    def check_received(self, received: Received, fp8: bool) -> None:
        batch = self.batch
        is_here = batch.all_ids // batch.held == batch.rank
        chosen = is_here.any(dim=1)
        rows, scales = batch.sent(chosen, fp8)
        used = slice(len(rows))
        same_bits("the dispatched rows", received.rows[used], rows)
        if scales is not None and received.scales is not None:
            same_bits("the scales", received.scales[used], scales)
        elif fp8:
            raise Wrong("FP8 rows came without scales")
        same_bits("the ids", received.ids[used], torch.where(is_here, batch.all_ids % batch.held, -1)[chosen])
        same_bits("the weights", received.weights[used], (batch.all_weights * is_here)[chosen])
        if (received.ids[len(rows) :] != -1).any():
            raise Wrong("more rows arrived than were sent")

    def multiples(self) -> Tensor:
        """How many times its row each token gets back."""
        batch = self.batch
        holders = batch.ids[:, :, None] // batch.held == torch.arange(batch.ranks, device=batch.ids.device)
        return (holders.any(dim=1) * batch.factors.float()).sum(dim=1, keepdim=True)

    def check_combined(self, y: Tensor, rows: Tensor) -> None:
        same_bits("the combined rows", y, (rows.float() * self.multiples()).bfloat16())


class Group(Interface):
    def __init__(self, batch: Batch, sizes: Any, sms: int) -> None:
        shape = {"num_experts": batch.experts, "max_tokens": batch.tokens, "hidden": batch.hidden, "top_k": batch.top_k}
        self.batch, self.group = batch, ew.ExpertGroup(**shape, sizes=sizes, sms=sms, timeout=TIMEOUT_SECONDS)

    def dispatch(self, fp8: bool) -> Received:
        got = self.group.dispatch(self.batch.x, self.batch.ids, self.batch.weights, cast=fp8)
        return Received(got.x, got.scales, got.counts, got.route, got.ids, got.topk_weights)

    def combine(self, rows: Tensor, received: Received) -> Tensor:
        return self.group.combine(rows, received.handle)

    def finish(self) -> None:
        self.group.check()

    def nodes(self) -> Any:
        return self.group.statistics().nodes

    def bytes_moved(self) -> dict[str, int]:
        totals = self.group.statistics()
        return {"node_bytes": totals.node_bytes, "network_bytes": totals.network_bytes}


class DeepEp(Interface):
    """A V1 `Buffer`, Expertway's or DeepEP's."""

    def __init__(self, batch: Batch, deep_ep: ModuleType, **options: Any) -> None:
        self.batch, self.ours = batch, deep_ep.__name__ == "expertway.deep_ep"
        self.buffer = deep_ep.Buffer(dist.group.WORLD, **options)

    def finish(self) -> None:
        if self.batch.x.is_cuda:
            torch.cuda.synchronize()
        if self.ours:
            self.buffer.runtime.check()


class Normal(DeepEp):
    def __init__(self, batch: Batch, deep_ep: ModuleType, sms: int) -> None:
        deep_ep.Buffer.set_num_sms(sms)
        configs = [deep_ep.Buffer.get_dispatch_config(batch.ranks), deep_ep.Buffer.get_combine_config(batch.ranks)]
        nvl = max(config.get_nvl_buffer_size_hint(2 * batch.hidden, batch.ranks) for config in configs)
        rdma = max(config.get_rdma_buffer_size_hint(2 * batch.hidden, batch.ranks) for config in configs)
        super().__init__(batch, deep_ep, num_nvl_bytes=nvl, num_rdma_bytes=rdma, num_qps_per_rank=sms)

    def dispatch(self, fp8: bool) -> Received:
        batch = self.batch
        per_rank, per_node, per_expert, in_rank, _ = self.buffer.get_dispatch_layout(batch.ids, batch.experts)
        capturing = batch.x.is_cuda and torch.cuda.is_current_stream_capturing()
        x, ids, weights, counts, handle, _ = self.buffer.dispatch(
            batch.fp8 if fp8 else batch.x,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            topk_idx=batch.ids,
            topk_weights=batch.weights,
            num_worst_tokens=batch.ranks * batch.tokens if capturing else 0,
        )
        rows, scales = x if fp8 else (x, None)
        return Received(rows, scales, counts, handle, ids, weights)

    def combine(self, rows: Tensor, received: Received) -> Tensor:
        return self.buffer.combine(rows, received.handle)[0]


class LowLatency(DeepEp):
    def __init__(self, batch: Batch, deep_ep: ModuleType) -> None:
        rdma = deep_ep.Buffer.get_low_latency_rdma_size_hint(batch.tokens, batch.hidden, batch.ranks, batch.experts)
        super().__init__(batch, deep_ep, num_rdma_bytes=rdma, low_latency_mode=True, num_qps_per_rank=batch.held)

    def dispatch(self, fp8: bool) -> Received:
        batch = self.batch
        x, counts, handle, *_ = self.buffer.low_latency_dispatch(
            batch.x, batch.ids, batch.tokens, batch.experts, use_fp8=fp8
        )
        rows, scales = x if fp8 else (x, None)
        return Received(rows, scales, counts, handle)

    def combine(self, rows: Tensor, received: Received) -> Tensor:
        return self.buffer.low_latency_combine(rows, self.batch.ids, self.batch.weights, received.handle)[0]

    def check_received(self, received: Received, fp8: bool) -> None:
        batch = self.batch
        for local, count in enumerate(received.counts.tolist()):
            chosen = (batch.all_ids == batch.rank * batch.held + local).any(dim=1)
            got = [part[local, :count] for part in (received.rows, received.scales) if part is not None]
            want = [part for part in batch.sent(chosen, fp8) if part is not None]
            same_bits(f"the bytes of local expert {local}", self._in_order(got), self._in_order(want))

    def _in_order(self, parts: list[Tensor]) -> Tensor:
        """DeepEP leaves an expert's rows in the order in which they arrived, so they are sorted by a hash."""
        rows = torch.cat([as_bytes(part) for part in parts], dim=1)
        if self.ours:
            return rows
        mixers = torch.randint(2**30, rows.shape[1:], generator=torch.Generator().manual_seed(0)).to(rows.device)
        return rows[(rows * mixers).sum(dim=1).argsort()]

    def multiples(self) -> Tensor:
        batch = self.batch
        return (batch.weights * batch.factors[batch.ids // batch.held]).sum(dim=1, keepdim=True)
