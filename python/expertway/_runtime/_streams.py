"""What keeps a group's calls in order and its memory alive, across streams, CUDA graphs and compiled graphs."""

from __future__ import annotations

import atexit
import functools
import time
from collections.abc import Iterable

import torch
from torch import Tensor

from .. import _native

# A wait this short never sleeps, since waking up takes about as long.
_EAGER_SECONDS = 1e-3
_unclosed: list[_native.Group] = []
_known: dict[tuple[int, int], torch.cuda.Stream] = {}


def current(index: int) -> torch.cuda.Stream:
    """As `torch.cuda.current_stream`, which takes several microseconds to make a new object."""
    key = index, torch._C._cuda_getCurrentRawStream(index)
    return _known[key] if key in _known else _known.setdefault(key, torch.cuda.current_stream(index))


def is_capturing(device: torch.device) -> bool:
    # A forked child counts as not having initialised CUDA.
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def follow_in_capture(stream: torch.cuda.Stream, earlier: torch.cuda.Stream) -> None:
    """Puts `stream` after `earlier`, if that and the current stream are both being captured."""
    if is_capturing(stream.device):
        with torch.cuda.stream(earlier):
            is_captured_too = torch.cuda.is_current_stream_capturing()
        if is_captured_too:
            stream.wait_stream(earlier)


def synchronize(device: torch.device) -> None:
    """Waits for the current stream. Unlike the driver's own wait, Ctrl-C ends it."""
    if device.type == "cuda":
        end, start = torch.cuda.current_stream(device).record_event(), time.monotonic()
        while not end.query():
            if (waited := time.monotonic() - start) > _EAGER_SECONDS:
                time.sleep(min(waited / 8, 2e-3))


class Mark:
    """The present end of the current stream."""

    def __init__(self, device: torch.device) -> None:
        self.stream, self.captured = torch.cuda.current_stream(device), is_capturing(device)
        self.event = self.stream.record_event()

    def hand_over(self, tensors: Iterable[object]) -> None:
        """Lets the stream that is current now use tensors that were made before the mark."""
        stream = torch.cuda.current_stream(self.stream.device)
        # An event means nothing across the edge of a capture.
        if stream != self.stream and is_capturing(stream.device) == self.captured:
            stream.wait_event(self.event)
            for tensor in tensors:
                if isinstance(tensor, Tensor):
                    tensor.record_stream(stream)


@functools.cache
def turn(device: torch.device) -> Tensor:
    """A tensor that every layer across ranks claims to write, so that torch.compile neither drops nor reorders them.

    It orders independent calls by their sizes, which differ between ranks.
    """
    with torch.inference_mode(False):
        tensor = torch.empty(1, dtype=torch.uint8, device=device)
    # Writing to any other input would rule out CUDA graphs.
    torch._dynamo.mark_static_address(tensor)
    return tensor


def close_forgotten(group: _native.Group, device: torch.device) -> None:
    """Closes a group that has been garbage collected. That would spoil a capture, so then it is left for later."""
    _unclosed.append(group)
    if not is_capturing(device):
        _close_all()


@atexit.register
def _close_all() -> None:
    while _unclosed:
        _unclosed.pop().close()
