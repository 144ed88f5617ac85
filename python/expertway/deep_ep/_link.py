"""One native group on one device, and the exchanges that it has sent and not yet received."""

import functools
import weakref
from collections import deque
from collections.abc import Callable

import torch

from .. import _native
from .._runtime import _streams, _tensors
from ..distributed import _network
from ..distributed._options import StepOptions
from ._checks import ArgumentError
from ._ranks import Ranks


@functools.cache
def filler_on(index: int) -> torch.Tensor:
    """An int32 whose value means nothing. A link makes it, so that it is in no graph's memory."""
    with torch.inference_mode(False):
        return torch.empty(1, dtype=torch.int32, device="cpu" if index < 0 else torch.device("cuda", index))


class Link:
    """Every rank makes it at once. With `masks`, it goes on without the ranks that are marked in `self.masks`.

    With `within_node`, each node forms a link of its own.
    """

    def __init__(
        self,
        ranks: Ranks,
        device: torch.device,
        size: int,
        timeout: float,
        masks: bool = False,
        *,
        within_node: bool = False,
    ) -> None:
        self.device, self.size = device, size
        self.index = -1 if device.type == "cpu" else device.index
        settings, context = (size, timeout, masks, within_node), _tensors.execution_context(self.index)
        try:
            self.native = _network.join(
                context, settings, ranks.rank, lambda message: b"".join(ranks.all_gather(message)), store=ranks.store
            )
        except ValueError as error:
            # The native module names this option as `ExpertGroup` does.
            raise ArgumentError(str(error).replace("`mask_failed`", "`enable_shrink`")) from None
        self.nodes = self.native.nodes
        weakref.finalize(self, _streams.close_forgotten, self.native, device)
        # Each receives one exchange, oldest first.
        self.pending: deque[Callable[[], None]] = deque()
        with torch.inference_mode(False):
            self.masks = torch.zeros(ranks.count, dtype=torch.int32, device=device) if masks else None
        self.options = StepOptions(None if self.masks is None else _tensors.view_of("masks", self.masks, self.index))
        self.in_one_round = self.options._replace(one_round=True)
        self._stream: torch.cuda.Stream | None = None
        filler_on(self.index)
        _streams.synchronize(device)

    def receive_pending(self, keep: int = 0) -> None:
        while len(self.pending) > keep:
            self.pending.popleft()()

    def move_to(self, stream: torch.cuda.Stream | None) -> None:
        """Puts `stream` after the last call's inside a graph capture. Outside one, the native group does that."""
        last, self._stream = self._stream, stream
        if last is not stream and stream is not None and last is not None and last != stream:
            _streams.follow_in_capture(stream, last)

    def barrier(self) -> None:
        """A barrier on the current stream."""
        context = _tensors.execution_context(self.index)
        _native.Barrier(self.native, context, None, self.options).receive(context)

    def close(self) -> None:
        self.native.close()
        self.pending.clear()
