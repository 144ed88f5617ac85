"""Expert parallelism between the ranks of one machine or of many."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _native
from .._arguments import require_count, require_option
from .._ops import _experts
from .._runtime import _streams, _tensors
from . import _data_parallel, _exchange_gradients, _expert_tensor, _network
from ._exchange import Combine, Dispatch
from ._layer_ids import LayerIds
from ._member import Member, Pending
from ._route import Received, Route

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Statistics:
    """Totals since a group was made, as one rank has seen them."""

    expert_load: list[int]
    wait_seconds: list[float]
    masked: list[int]
    nodes: list[list[int]]
    node_bytes: int
    network_bytes: int


class ExpertGroup(Member):
    """The ranks of `process_group`, each holding some of a layer's experts. All of them make it at once.

    Every rank must make the same calls in the same order, from one thread at a time. An error in one, even a refused
    argument, ends the group for all. `device` defaults to the current GPU, or to the CPU if there is none.
    """

    def __init__(
        self,
        process_group: dist.ProcessGroup | None = None,
        *,
        num_experts: int,
        max_tokens: int,
        hidden: int,
        top_k: int,
        sizes: str = "auto",
        timeout: float = 600,
        device: torch.device | str | int | None = None,
        sms: int | None = None,
        mask_failed: bool = False,
        transport: str | None = None,
    ) -> None:
        self._rank, self._ranks = _network.membership(process_group)
        refusal: Exception | None = None
        try:
            self._device = _group_device(device)
            self._index, self.sms = -1 if self._device.type == "cpu" else self._device.index, sms
            counts = {"num_experts": num_experts, "max_tokens": max_tokens, "hidden": hidden, "top_k": top_k}
            require_option("sizes", sizes, str)
            require_option("transport", transport, str | None, '"nccl", "nvshmem" or None')
            options = sizes, _seconds(timeout), require_option("mask_failed", mask_failed, bool), transport
            settings: Any = (*(require_count(name, value) for name, value in counts.items()), *options)
        except Exception as error:
            refusal, settings = error, str(error)

        def all_gather(message: bytes) -> bytes:
            try:
                return b"".join(_network.gather_objects(message, process_group, self._device))
            except RuntimeError as error:
                raise _native.Error(f"`process_group` failed while the group was starting: {error}") from error

        try:
            self._start(_network.join(self._place(), settings, self._rank, all_gather))
        except ValueError as error:
            raise refusal or error from None
        self._experts, self._number = operator.index(num_experts), next(_numbers)
        self._mesh = _network.mesh(process_group, self._device)
        self._layers, self._turn = LayerIds(self._device), _streams.turn(self._device)
        _experts.groups[self._number] = self

    @property
    def window_bytes(self) -> int:
        """The memory that this rank holds for the exchange, outside PyTorch's allocator."""
        return self._native.window_bytes

    @property
    def timeout(self) -> float:
        """Seconds to wait for another rank. A change also reaches waits under way, and captured graphs."""
        return self._native.timeout

    @timeout.setter
    def timeout(self, timeout: float) -> None:
        self._native.set_timeout(_seconds(timeout))

    @property
    def sms(self) -> int | None:
        """The most SMs that a dispatch or combine uses, also within a layer, or None for all."""
        return self._sms or None

    @sms.setter
    def sms(self, sms: int | None) -> None:
        self._sms = 0 if sms is None else require_count("sms", sms)

    def shard(self, local: Tensor) -> Tensor:
        """The `DTensor` of all experts whose part on this rank is `local`, [local experts, ...]. Nothing is copied."""
        own = self.local_experts
        if not isinstance(local, Tensor) or hasattr(local, "device_mesh"):
            raise TypeError(f"`local` is of type {type(local).__name__}, but must be a plain tensor")
        if local.shape[:1] != (len(own),):
            raise ValueError(
                f"`local` has shape {list(local.shape)}, but must hold this rank's {len(own)} experts, which are "
                f"{own.start}..{own.stop}"
            )
        self._layers.made(local)
        return self._shard(local)

    @torch.compiler.disable
    def dispatch(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        route: Route | None = None,
        scales: Tensor | None = None,
        cast: bool = False,
        by_expert: bool = False,
        alignment: int = 1,
    ) -> Received:
        """Sends each token of `x`, [T, H], to the ranks of its experts `ids`, [T, k], or along an earlier `route`.

        A token arrives once on each such rank. With `by_expert` each slot gets a row, sorted by expert and padded to
        `alignment`. `scales` goes with an FP8 `x`, and `cast` makes both from 16-bit rows.
        """
        call = Dispatch(x, ids, topk_weights, route, scales, cast, by_expert, alignment)
        return self._exchange(_exchange_gradients.send_dispatch, call)

    @torch.compiler.disable
    def start_dispatch(
        self,
        x: Tensor,
        ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        *,
        route: Route | None = None,
        scales: Tensor | None = None,
        cast: bool = False,
        by_expert: bool = False,
        alignment: int = 1,
    ) -> Pending[Received]:
        """The send phase of `dispatch`. Two exchanges may be in flight at once."""
        call = Dispatch(x, ids, topk_weights, route, scales, cast, by_expert, alignment)
        with self._native:
            return Pending(self, _exchange_gradients.send_dispatch(self, call))

    @torch.compiler.disable
    def combine(
        self,
        rows: Tensor,
        route: Route,
        *,
        terms: str = "ranks",
        row_weights: Tensor | None = None,
        topk_weights: Tensor | None = None,
        bias: Tensor | Sequence[Tensor] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Sends `rows`, one for each that the dispatch received, back along `route`. Returns each token's sum, [T, H].

        `terms` is "ranks", "ranks_by_slot" or "slots". `row_weights`, [rows], multiplies rows that are sorted by expert
        before they are sent, and `topk_weights`, [T, k], the rows of "slots". `bias` is one or two tensors, [T, H].
        """
        call = Combine(rows, route, terms, row_weights, topk_weights, _biases(bias), out)
        return self._exchange(_exchange_gradients.send_combine, call)

    @torch.compiler.disable
    def start_combine(
        self,
        rows: Tensor,
        route: Route,
        *,
        terms: str = "ranks",
        row_weights: Tensor | None = None,
        topk_weights: Tensor | None = None,
        bias: Tensor | Sequence[Tensor] | None = None,
        out: Tensor | None = None,
    ) -> Pending[Tensor]:
        """The send phase of `combine`."""
        call = Combine(rows, route, terms, row_weights, topk_weights, _biases(bias), out)
        with self._native:
            return Pending(self, _exchange_gradients.send_combine(self, call))

    def check(self) -> None:
        """Waits for the current stream, and raises the error that has ended the group, if any."""
        self._synchronize()
        self._native.check()

    def statistics(self) -> Statistics:
        """Waits for the current stream, and reads the totals. This works after a fault too."""
        self._synchronize()
        return Statistics(*self._native.statistics(self._place()))

    def __enter__(self) -> ExpertGroup:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"ExpertGroup(rank {self._rank} of {self._ranks} on {self._device}, experts {self.local_experts})"

    def __reduce__(self) -> Any:
        raise TypeError("an ExpertGroup cannot be copied or saved; save a layer's state_dict instead")

    def _synchronize(self) -> None:
        try:
            _streams.synchronize(self._device)
        except KeyboardInterrupt:
            # Leaving also ends the wait of this rank's kernel.
            self._native.refuse("it was interrupted")
            raise

    def _shard(self, local: Tensor) -> Tensor:
        _data_parallel.watch_wrappers()
        return _expert_tensor.shard(local, self._mesh, self._experts)

    def _agree(self, key: str, value: str) -> str:
        """The first `value` that any rank has given for `key`. No rank waits for another."""
        store = _network._store(self._native.name)
        return value if store is None else store.compare_set(key, "", value).decode()

    def _identify(self, weight: Tensor) -> int:
        """The number that ranks compare for the layer of `weight`."""
        number = self._layers.number(weight)
        _data_parallel.refuse_mixed(weight, self._mesh, is_new=not number)
        return number

    def _run_layer(self, source: Tensor, call: _native.Call, out: Tensor, index: int) -> None:
        if index != self._index:
            raise ValueError(f"`x` is on {out.device}, but the group is on {self._device}; move it there")
        with self._native:
            self._receive_in_flight()
            self._outlive_graphs()
            options, view = (self._identify(source), self.sms), _tensors.view_of("out", out, index)
            call.run_across(self._native, options, view, _tensors.exchange_memory(out, [], []))


def _biases(bias: Any) -> list[Any]:
    return list(bias) if isinstance(bias, (tuple, list)) else [bias]


def _group_device(device: torch.device | str | int | None) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    found = torch.empty(0, device=default if device is None else device).device
    if found.type not in ("cpu", "cuda"):
        raise ValueError(f"`device` is {found}, but must be the CPU or a CUDA device")
    return found


def _seconds(timeout: Any) -> float:
    if isinstance(timeout, bool) or not isinstance(timeout, Real):
        raise TypeError(f"`timeout` is {timeout!r}, but must be a number of seconds")
    return float(timeout)
