"""What a buffer holds, from its construction to its end."""

import os
import sys
import warnings
from contextlib import suppress

import torch

from .._native import Error
from .._runtime import _streams
from ._checks import CPU, ArgumentError, require
from ._link import Link
from ._ranks import Ranks

# The timeout where the interface has no argument for one.
USUAL_SECONDS = 100
_TIMEOUT_VARIABLE, _MAX_SECONDS = "EXPERTWAY_DEEP_EP_TIMEOUT", 365 * 24 * 3600


def seconds(name: str, value: object) -> float:
    """A timeout, unless the environment replaces it."""
    if _TIMEOUT_VARIABLE in os.environ:
        name, value = _TIMEOUT_VARIABLE, os.environ[_TIMEOUT_VARIABLE]
    with suppress(TypeError, ValueError):
        if 0 < (number := float(value)) <= _MAX_SECONDS:  # type: ignore[arg-type]
            return number
    raise ArgumentError(f"`{name}` is {value!r}, but must be a number of seconds, above 0 and at most a year")


class Runtime:
    """A link for each of a buffer's modes and devices. An error in one ends them all."""

    def __init__(self, ranks: Ranks, timeout: float, stream: torch.cuda.Stream | None) -> None:
        self.ranks, self.stream, self._timeout = ranks, stream, timeout
        # For barriers among a node's processes. Unlike the process group, it notices a rank that has died.
        self.node_link = Link(ranks, CPU, 0, timeout, within_node=True)
        self.links: dict[tuple[str, torch.device], Link] = {}
        # Calls that have no tensor go where the last one of their mode went.
        self.latest: dict[str, Link] = {}

    @property
    def timeout(self) -> float:
        """Seconds to wait for another rank. A change also reaches waits under way, and captured graphs."""
        return self._timeout

    @timeout.setter
    def timeout(self, timeout: float) -> None:
        for link in self._all():
            link.native.set_timeout(timeout)
        self._timeout = timeout

    def check(self) -> None:
        """Waits for the buffer's work and the current stream, and raises any error that has ended the buffer."""
        try:
            if self.stream is not None:
                _streams.synchronize(self.ranks.home)
                with torch.cuda.stream(self.stream):
                    _streams.synchronize(self.ranks.home)
            for link in self.links.values():
                link.native.check()
        except BaseException as error:
            self.end(error)
            raise

    def synchronize(self) -> None:
        """As `check`, for all of the GPU's streams."""
        self.check()
        if self.stream is not None:
            torch.cuda.synchronize(self.ranks.home)

    def join(self, mode: str, device: torch.device, size: int, masks: bool = False) -> Link:
        """Every rank calls this at once."""
        if earlier := self.links.pop((mode, device), None):
            earlier.close()
        link = self.links[mode, device] = self.latest[mode] = Link(self.ranks, device, size, self._timeout, masks)
        return link

    def switch(self, mode: str, device: torch.device) -> Link:
        """The link of a collective call, which joins it if it is the first on that device."""
        last = self.latest[mode]
        if last.device == device:
            return last
        link = self.links.get((mode, device)) or self.join(mode, device, last.size, last.masks is not None)
        if link.masks is not None and last.masks is not None:
            link.masks.copy_(last.masks)
        self.latest[mode] = link
        return link

    def require_one_node(self, call: str) -> None:
        link = max(self._all(), key=lambda link: len(link.nodes))
        nodes = len(link.nodes)
        require(nodes == 1, f"`{call}` needs ranks of one node, but they form {nodes}{link.native.why_split}")

    def device_of(self, first: object) -> torch.device:
        """Where a call with this first argument runs."""
        return CPU if isinstance(first, torch.Tensor) and first.is_cpu else self.ranks.home

    def end(self, error: BaseException) -> None:
        """Leaves, so that no rank waits for a call that will not come."""
        for link in self._all():
            link.native.refuse(str(error) or type(error).__name__)

    def close(self) -> None:
        if internode := next((link for link in self.latest.values() if len(link.nodes) > 1), None):
            with suppress(Error):
                internode.receive_pending()
                internode.barrier()
        # Leaving first releases any rank that still waits for this one in an exchange.
        for link in self.links.values():
            link.close()
        try:
            with suppress(Error):
                self.node_link.barrier()
        finally:
            self.node_link.close()

    def _all(self) -> list[Link]:
        return [self.node_link, *self.links.values()]


_never_destroyed: list[Runtime] = []


class Owner:
    """What both kinds of buffer do with their runtime."""

    runtime: Runtime | None = None
    explicitly_destroy: bool

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        """The high-priority stream that exchanges run on, or None without a GPU."""
        return self._live().stream

    def destroy(self) -> None:
        """Lets queued work finish, waits for the other ranks and frees the memory. A second call does nothing."""
        require(self.explicitly_destroy, "`destroy` needs a buffer that was made with `explicitly_destroy=True`")
        runtime, self.runtime = self.runtime, None
        if runtime is not None:
            runtime.close()

    def __del__(self) -> None:
        if self.runtime is not None and self.explicitly_destroy and not sys.is_finalizing():
            _never_destroyed.append(self.runtime)
            message = "a buffer with `explicitly_destroy=True` was dropped without `destroy()`, and keeps its memory"
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def _live(self) -> Runtime:
        if self.runtime is None:
            raise Error("the buffer is used after `destroy()`; make a new one")
        return self.runtime
