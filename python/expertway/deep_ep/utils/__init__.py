"""Stream ordering."""

from .event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
