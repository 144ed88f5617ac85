"""Events that order the communication stream and the caller's."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._checks import require


class EventHandle:
    """The present end of the current stream. Without a GPU there is nothing to wait for."""

    _kept: Sequence[Tensor] = ()

    # Traced, an event would have no tie to the work around it, and could be moved past it.
    @torch.compiler.disable
    def __init__(self) -> None:
        self._event = torch.cuda.current_stream().record_event() if torch.cuda.is_available() else None

    @torch.compiler.disable
    def current_stream_wait(self) -> None:
        """Makes the current stream wait for it. The host does not."""
        if self._event is not None:
            self._event.wait()

    @classmethod
    def _after(cls, stream: torch.cuda.Stream | None, kept: Sequence[Tensor]) -> EventHandle:
        handle = cls.__new__(cls)
        handle._event, handle._kept = None if stream is None else stream.record_event(), kept
        return handle

    def _make_wait(self, stream: torch.cuda.Stream | None) -> None:
        if self._event is not None and stream is not None:
            self._event.wait(stream)


class EventOverlap:
    """An optional event, and tensors to keep alive. Leaving a `with` block waits for the event."""

    def __init__(self, event: EventHandle | None = None, extra_tensors: Sequence[Tensor] | None = None) -> None:
        self.event, self.extra_tensors = event, extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._releases = False

    def current_stream_wait(self, release_handle: bool = False) -> None:
        """Makes the current stream wait for the event, and then runs the hook, once."""
        require(self.event is not None, "there is no event to wait for; only an asynchronous call returns one")
        assert self.event is not None
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        if hook is not None:
            hook()
        if release_handle:
            self.event = None

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        require(self.hook_after_wait is None, "`hook_after_wait` is set already, but an event takes only one")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        """Sets whether the next exit from a `with` block releases the event."""
        self._releases = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        releases, self._releases = self._releases, False
        if self.event is not None:
            self.current_stream_wait(releases)


def _handle_of(event: object) -> EventHandle | None:
    """Either kind of event as a handle. Anything else counts as none."""
    found = event if isinstance(event, EventHandle) else getattr(event, "event", None)
    return found if isinstance(found, EventHandle) else None
